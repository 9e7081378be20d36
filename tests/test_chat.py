"""A chat model: the prompt is its system message, and the opening is the user's."""

import pytest
import torch
from conftest import (
    PROMPT,
    build_soft_prompt_from_ids,
    compute_first_output,
    compute_kl,
    load_reference_model,
    run_task,
)
from ppc.compression.dataset import compute_teacher_outputs, sample_continuations

import ppc
from ppc.compression.messages import build_messages
from ppc.config import FORMS
from ppc.engine import prefill_prompt

SYSTEM = "Tu es un pirate. Réponds toujours en français, parle de 東京, et finis par 🙂."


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
    prefix, turns = (
        prefill_prompt(chat_model, chat_model.encode(PROMPT)),
        [chat_model.encode_user_turn(m) for m in ("", "Hello, you", "A")],
    )
    task = sample_continuations(chat_model, prefix, turns, 64, torch.Generator().manual_seed(0))
    samples = run_task(task)
    counted = samples.loss_mask.bool()
    expected = compute_teacher_outputs(chat_model, prefix, samples.token_ids).hidden_states[counted]
    torch.testing.assert_close(samples.hidden_states[counted], expected, atol=1e-4, rtol=1e-3)
    for turn, token_ids, counts in zip(turns, samples.token_ids.tolist(), counted, strict=True):
        reply = token_ids[len(turn) :][:64]
        end = len(turn) + [*reply, 256].index(256)
        assert counts.nonzero().flatten().tolist() == list(range(len(turn) - 1, end))


def test_held_out_messages_are_never_trained_on_and_user_messages_ones_always_are(chat_model):
    user_messages = [f"Mine, number {number}" for number in range(60)] + ["Hello!"]
    training, held_out = run_task(
        build_messages(chat_model, prefill_prompt(chat_model), user_messages, torch.Generator())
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


def test_a_real_chat_model_keeps_its_system_prompt():
    model = ppc.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (
        compute_kl(
            compute_reference_log_probs(model, SYSTEM, "Hi"),
            compute_first_output(model, "Hi", SYSTEM).base_log_probs[0],
        )
        < 1e-3
    )
    soft = ppc.compress(model, SYSTEM, 8, effort="instant")
    measured = ppc.measure_fidelity(model, soft, horizon=64)  # 0.81 to 0.90, by the samples
    assert measured.fidelity > max(0.7, measured.truncation_fidelity + 0.2)
