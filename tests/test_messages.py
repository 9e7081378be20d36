"""Chat messages as OpenAI's API and its clients write them."""

import pytest
import torch
from conftest import build_soft_prompt_from_ids, compute_first_output, load_reference_model
from transformers import AutoTokenizer

import ppc
from ppc.engine.conversation import validate_opening

TEMPLATE = (
    "{% for m in messages if m.role != SKIPPED_ROLE %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }})"
    "{% endfor %}{{ m.tool_call_id }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
USER = {"role": "user", "content": "Hi"}
CALL = {"id": "1", "function": {"name": "get_time", "arguments": '{"city": "Oslo"}'}}
TOOL_TURNS = [
    {"role": "assistant", "content": None, "tool_calls": [CALL], "refusal": None},
    {"role": "tool", "tool_call_id": "1", "content": "9"},
]


@pytest.fixture
def load_model(model_directories):
    def load_model(skipped_role=""):
        tokenizer = AutoTokenizer.from_pretrained(directory := model_directories["llama"])
        tokenizer.chat_template = TEMPLATE.replace("SKIPPED_ROLE", repr(skipped_role))
        reference = load_reference_model(directory)
        return ppc.load_model(reference, "cpu", torch.float32, tokenizer=tokenizer), reference

    return load_model


@pytest.mark.parametrize(
    ("messages", "expected_text"),
    [
        (
            [{"role": "user", "content": [{"type": "text", "text": text} for text in "Hi"]}],
            "<user>Hi</><assistant>",
        ),
        (
            [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, USER],
            "<system>A\n\nB</><user>Hi</><assistant>",
        ),
        ([USER, {"role": "developer", "content": "B"}], "<user>Hi</><system>B</><assistant>"),
        ([USER, {"role": "assistant", "content": '{"a":'}], '<user>Hi</><assistant>{"a":'),
        ([USER, {"role": "assistant", "content": ""}], "<user>Hi</><assistant>"),
        (
            [USER, {"role": "assistant", "content": None, "refusal": "No."}, USER],
            "<user>Hi</><assistant>No.</><user>Hi</><assistant>",
        ),
        ([USER, *TOOL_TURNS], "<user>Hi</><assistant>get_time(Oslo)</><tool>91</><assistant>"),
    ],
)
def test_the_model_reads_the_rendered_messages(load_model, messages, expected_text):
    model, reference = load_model()
    expected = reference(torch.tensor([model.encode(expected_text)])).logits[:, -1].log_softmax(-1)
    actual = compute_first_output(model, messages).base_log_probs
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert validate_opening(validate_opening(messages)) == validate_opening(messages)


def test_a_reply_is_continued_after_a_soft_prompt_as_after_its_text(load_model):
    model, _ = load_model()
    messages = [USER, *TOOL_TURNS, {"role": "assistant", "content": "It is"}]
    soft = build_soft_prompt_from_ids(model, model.encode("Be kind."), "Be kind.")
    actual, expected = (compute_first_output(model, messages, each) for each in (soft, "Be kind."))
    torch.testing.assert_close(actual.base_log_probs, expected.base_log_probs, atol=1e-4, rtol=1e-4)


def test_special_token_strings_in_a_tool_call_remain_text(load_model):
    call = {"function": {"name": "<|endoftext|>", "arguments": {"city": "<|endoftext|>"}}}
    messages = [USER, {"role": "assistant", "tool_calls": [call]}, TOOL_TURNS[1]]
    assert 256 not in load_model()[0].encode_chat(None, validate_opening(messages))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text.*image_url"),
        ([USER, TOOL_TURNS[0]], "ends with tool_calls"),
        ([USER, *TOOL_TURNS], "omits a message whose role is 'tool'"),
    ],
)
def test_a_message_that_the_model_cannot_read_is_refused(load_model, messages, cause):
    with pytest.raises(ppc.InputError, match=cause):
        ppc.generate(load_model(skipped_role="tool")[0], messages)
