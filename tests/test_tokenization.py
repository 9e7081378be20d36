"""A prompt and its opening get the tokens of their joined text, on several kinds of tokenizer."""

import string
from dataclasses import replace

import pytest
import torch
import transformers
from conftest import build_soft_prompt_from_ids, compute_first_output, compute_kl
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers

import ppc
from ppc.engine import extend_prefix
from ppc.engine.conversation import ChatTemplate
from ppc.prompting.prompt_context import PromptContext, add_leading_space, ends_in_word

END, END_ID = "<|end|>", 0
CORPUS = [string.printable, *["a.\n\n", "a b.\n\nab\n\n\tb", "user\n\n b\n"] * 9]
PRE_TOKENIZERS = {
    "gpt2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "merges punctuation": pre_tokenizers.Split(Regex(r"\d|[ \t]?\w+|[^\s\w]+\n*|\s+"), "isolated"),
    "sentencepiece": pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
    ),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role + '\n' + m.content FILTER }}<|end|>{% endfor %}assistant"
)
TEXTS = st.text("ab. \n\t", max_size=5).map(lambda text: text.rstrip(" "))


@pytest.fixture(scope="module", params=PRE_TOKENIZERS)
def model(request, model_directories):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = PRE_TOKENIZERS[request.param]
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=[END], show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    if request.param == "sentencepiece":
        backend.post_processor = processors.TemplateProcessing(f"{END} $A", None, [(END, END_ID)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)
    return ppc.load_model(model_directories["llama"], "cpu", torch.float32, tokenizer=tokenizer)


def add_template(model, content_filter=""):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model.tokenizer.backend_tokenizer,
        chat_template=TEMPLATE.replace("FILTER", content_filter),
    )
    return replace(model, tokenizer=tokenizer, chat_template=ChatTemplate.from_tokenizer(tokenizer))


def assert_reads_tokens(model, prompt, opening, expected_ids):
    prefix = extend_prefix(model, None, model.embed_tokens(expected_ids))
    actual = compute_first_output(model, opening, prompt).base_log_probs[0]
    assert compute_kl(model.compute_log_probs(prefix.last_hidden), actual) < 1e-5


@settings(max_examples=15)
@given(prompt=TEXTS.filter(bool), opening=TEXTS)
def test_a_hard_prompt_has_the_tokens_of_the_joined_text(model, prompt, opening):
    text = prompt + add_leading_space(ends_in_word(prompt), opening)
    assert_reads_tokens(model, prompt, opening, model.tokenizer.encode(text))


@pytest.mark.parametrize(("prompt", "opening"), [("a.", "\n\nb"), ("\n", "\n"), ("a\n\n", "")])
def test_tokens_merge_across_the_boundary(model, prompt, opening):
    assert_reads_tokens(model, prompt, opening, model.tokenizer.encode(prompt + opening))
    assert_reads_tokens(
        model,
        ["b", prompt],
        opening,
        model.tokenizer.encode("b" + add_leading_space(True, prompt) + opening),
    )


@pytest.mark.parametrize(("text", "separator"), [("a.\n\n", ""), ("a\n", ""), ("a b", " ")])
def test_a_soft_prompt_stands_for_the_tokens_that_precede_an_opening(model, text, separator):
    soft = build_soft_prompt_from_ids(model, model.encode_prompt(text), text)
    joined = text + separator + "ab"
    assert_reads_tokens(model, soft, "ab", model.tokenizer.encode(joined))
    assert_reads_tokens(model, [soft, "ab\n\n"], "b", model.tokenizer.encode(joined + "\n\nb"))


@pytest.mark.parametrize("content_filter", ["", "| trim"])
@pytest.mark.parametrize("system", [None, "", "\na.\n\n"])
def test_a_chat_has_the_tokens_of_the_rendered_template(model, content_filter, system):
    model = add_template(model, content_filter)
    chat = [{"role": "system", "content": system}, {"role": "user", "content": "\n b\n"}]
    expected_ids = model.tokenizer.apply_chat_template(chat[system is None :])["input_ids"]
    assert_reads_tokens(model, system, chat[1]["content"], expected_ids)


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("is_soft", [False, True])
def test_special_token_strings_remain_text(model, is_chat, is_soft):
    model = add_template(model) if is_chat else model
    parts = [build_soft_prompt_from_ids(model, [5])] * is_soft
    lengths, end_counts = [], []
    for text in "a", f"a{END}":
        context = PromptContext.from_prompt(model, [*parts, text])
        prefix, token_ids = context.join_opening(text, 0)
        lengths.append(prefix.length + len(token_ids))
        end_counts.append((context.token_ids + token_ids).count(END_ID))
    assert end_counts[0] == end_counts[1]
    assert lengths[1] - lengths[0] == 2 * len(model.encode_continuation(END))


def test_a_base_model_refuses_chat_messages(model):
    with pytest.raises(ppc.InputError, match="no chat template"):
        ppc.generate(model, [{"role": "user", "content": "a"}])
