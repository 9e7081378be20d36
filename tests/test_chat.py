"""A chat model: the prompt is its system message, and the opening is the user's."""

import tomllib
from pathlib import Path

import pytest
import torch
from conftest import (
    PROMPT,
    build_soft_prompt_from_ids,
    compute_first_output,
    compute_kl,
    compute_log_probs_after,
    load_reference_model,
)

import ppc
from ppc.compression.messages import build_messages
from ppc.compression.sequences import get_token_ids, sample_rows
from ppc.config import FORMS
from ppc.engine import prefill_prompt
from ppc.evaluation.answer_matching import contains_answer

SYSTEM = "Tu es un pirate. Réponds toujours en français, parle de 東京, et finis par 🙂."
FACTS_PATH = Path(__file__).parents[1] / "benchmarks/facts/short-test.toml"
CONVERSATION = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Ahoy!"},
    {"role": "user", "content": "Who are you?"},
]


def compute_reference_log_probs(model, system, message):
    chat = [] if system is None else [{"role": "system", "content": system}]
    chat += [{"role": "user", "content": message}] if isinstance(message, str) else message
    token_ids = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    return load_reference_model(model.name)(torch.tensor([token_ids])).logits[0, -1].log_softmax(-1)


@pytest.mark.parametrize(
    ("system", "message"),
    [
        (SYSTEM, "Hi"),
        ("", "Hi"),
        (None, "Hi"),
        (PROMPT, ""),
        (SYSTEM, CONVERSATION),
        (None, CONVERSATION),
    ],
)
def test_prompts_stand_in_the_models_own_template(chat_model, system, message):
    expected = compute_reference_log_probs(chat_model, system, message)
    assert (
        compute_kl(expected, compute_first_output(chat_model, message, system).base_log_probs[0])
        < 1e-5
    )
    if system:
        soft = build_soft_prompt_from_ids(chat_model, chat_model.encode(system), system)
        assert (
            compute_kl(expected, compute_first_output(chat_model, message, soft).base_log_probs[0])
            < 1e-5
        )


def test_steering_contexts_are_system_messages(chat_model):
    output = compute_first_output(chat_model, "Hi", PROMPT, ppc.Steering("Kind.", "Rude!"))
    toward, away = (
        compute_reference_log_probs(chat_model, "Kind.", "Hi"),
        compute_reference_log_probs(chat_model, "Rude!", "Hi"),
    )
    assert compute_kl(toward, output.toward_log_probs[0]) < 1e-5
    assert compute_kl(away, output.away_log_probs[0]) < 1e-5


def test_a_system_message_is_the_prompt_and_steering_contexts_replace_it(chat_model):
    chat, pair = [{"role": "system", "content": PROMPT}, *CONVERSATION], ppc.Steering("A.", "B!")
    options = {"steering": pair, "seed": 0, "max_new_tokens": 8}
    expected = ppc.generate(chat_model, CONVERSATION, prompt=PROMPT, **options)
    assert ppc.generate(chat_model, [chat, "Hi"], **options)[0] == expected
    assert ["".join(token.text for token in ppc.stream(chat_model, chat, **options))] == expected
    with pytest.raises(ppc.InputError, match="Pass only one"):
        ppc.generate(chat_model, chat, prompt=PROMPT)


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (CONVERSATION[1:2], 'role is "user"'),
        ([{"role": "user"}], '"content"'),
        ([{"role": "user", "content": None}], r"opening\[0\] must be text"),
        ([*CONVERSATION, {"role": "narrator", "content": "Late"}], r"role of opening\[3\]"),
    ],
)
def test_an_invalid_conversation_is_refused(chat_model, chat, message):
    with pytest.raises(ppc.InputError, match=message):
        ppc.generate(chat_model, chat)


def test_turns_of_any_length_share_a_batch_and_only_replies_count(chat_model):
    prefix = prefill_prompt(chat_model, chat_model.encode(PROMPT))
    turns = [chat_model.encode_user_turn(message) for message in ("", "Hello, you", "A")]
    samples = sample_rows(chat_model, prefix, turns, 8, torch.Generator().manual_seed(0))
    probabilities = []
    for turn, row in zip(turns, samples.rows, strict=True):
        token_ids = get_token_ids(row)
        assert token_ids[: len(turn)] == turn
        assert [weight for _, weight in row] == [0] * len(turn) + [1] * 9
        log_probs = compute_log_probs_after(chat_model, PROMPT, [token_ids[:-1]])
        probabilities.append(log_probs[0, len(turn) :].exp())
    torch.testing.assert_close(samples.token_frequencies, torch.cat(probabilities).mean(0))


def test_a_sampled_reply_stops_at_the_end_of_its_turn(chat_model):
    turn, generator = chat_model.encode_user_turn("Hi"), torch.Generator().manual_seed(0)
    rows = sample_rows(chat_model, prefill_prompt(chat_model), [turn] * 64, 64, generator).rows
    replies = [get_token_ids(row[len(turn) :]) for row in rows]
    assert {reply[-1] for reply in replies if len(reply) <= 64} == {256}
    assert not any(256 in reply[:-1] for reply in replies)


def test_held_out_messages_are_never_trained_on_and_user_messages_always_are(chat_model):
    user_messages = [f"Mine, number {number}" for number in range(60)] + ["Hello!"]
    training, held_out = build_messages(
        chat_model, prefill_prompt(chat_model), user_messages, torch.Generator()
    )
    assert held_out and not set(training) & set(held_out)
    assert set(user_messages) <= set(training[: 3 * len(user_messages)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n", [1, 8])
def test_a_system_prompt_compresses_without_the_template_prefix(chat_model, form, n):
    compressed = ppc.compress(chat_model, SYSTEM, n, form=form, steps=40, messages=["Ahoy"])
    soft = ppc.SoftPrompt.from_bytes(compressed.to_bytes())
    assert (soft.n, soft.placement) == (n, "system") and soft.fidelity > soft.truncation_fidelity
    frees = form == "embedding" or "llama" in chat_model.name
    assert soft.next_position == len("[system]") + (n if frees else len(SYSTEM.encode()))
    hard = compute_reference_log_probs(chat_model, SYSTEM, "Unseen")
    assert compute_kl(
        hard, compute_first_output(chat_model, "Unseen", soft).base_log_probs[0]
    ) < compute_kl(hard, compute_first_output(chat_model, "Unseen").base_log_probs[0])


def test_a_pair_compresses_on_a_chat_model(chat_model):
    pair = ppc.compress_pair(chat_model, PROMPT, PROMPT.upper(), 8, steps=40)
    assert all(soft.fidelity > soft.truncation_fidelity for soft in pair)


def test_the_same_weights_without_the_template_are_refused(chat_model, model_directories):
    plain = ppc.load_model(model_directories["llama" if "llama" in chat_model.name else "gpt2"])
    with pytest.raises(ppc.InputError, match="no chat template"):
        ppc.generate(plain, prompt=build_soft_prompt_from_ids(chat_model, [1, 2]))


@pytest.fixture(scope="module")
def real_chat_model():
    return ppc.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_a_real_chat_model_keeps_its_system_prompt(real_chat_model):
    expected = compute_reference_log_probs(real_chat_model, SYSTEM, "Hi")
    actual = compute_first_output(real_chat_model, "Hi", SYSTEM).base_log_probs[0]
    assert compute_kl(expected, actual) < 1e-3
    soft = ppc.compress(real_chat_model, SYSTEM, 8)
    assert soft.fidelity > max(0.85, soft.truncation_fidelity + 0.2)


def test_a_real_chat_model_keeps_90_percent_of_facts_at_instant_effort(real_chat_model):
    is_kept = []
    for prompt in tomllib.loads(FACTS_PATH.read_text("utf-8"))["prompts"][:2]:
        questions, answers = zip(*(case.split(" | ") for case in prompt["cases"]), strict=True)
        soft = ppc.compress(real_chat_model, prompt["text"], effort="instant")
        assert soft.n <= len(real_chat_model.encode(prompt["text"])) / 5 + 1
        options = {"temperature": 0, "max_new_tokens": 32}
        hard_replies, soft_replies = (
            ppc.generate(real_chat_model, list(questions), prompt=each, **options)
            for each in (prompt["text"], soft)
        )
        is_kept += [
            contains_answer(soft_reply, answer)
            for answer, (hard_reply,), (soft_reply,) in zip(
                answers, hard_replies, soft_replies, strict=True
            )
            if contains_answer(hard_reply, answer)
        ]
    assert len(is_kept) >= 10 and sum(is_kept) >= 0.9 * len(is_kept)
