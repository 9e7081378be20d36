"""Instant effort, the teacher cache, refinement, and what more effort gains."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from conftest import PROMPT, compute_kl, compute_log_probs_after

import ppc
from ppc import resources
from ppc.compression import attention_matching, sensitivity, sequences, training
from ppc.compression.messages import read_generic_messages
from ppc.compression.teacher import Teacher
from ppc.compression.training_text import build_generic_rows, iterate_distillation_batches
from ppc.config import FORMS
from ppc.prompting.prompt_context import TruncatedPrompt


def check_instant_effort(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(sequences, "SamplingRunner")
        soft = ppc.compress(replace(model), PROMPT, 8, effort="instant")
    assert (soft.form, soft.n, soft.fidelity, soft.long_fidelity) == ("adaptive", 8, None, None)
    measured = ppc.measure_fidelity(model, soft, horizon=64)
    assert measured.fidelity > measured.truncation_fidelity + 0.05
    assert measured.long_fidelity is None


def test_instant_effort_samples_nothing_and_beats_truncation(tiny_model, monkeypatch):
    check_instant_effort(tiny_model, monkeypatch)


def test_instant_effort_works_on_chat_models(chat_model, monkeypatch):
    check_instant_effort(chat_model, monkeypatch)


def test_instant_effort_uses_no_autograd_if_the_sensitivities_are_stored(tiny_model, monkeypatch):
    expected = ppc.compress(replace(tiny_model), PROMPT, 8, effort="instant")
    stored = {tiny_model.fingerprint: sensitivity.measure_sensitivities(tiny_model).tolist()}
    monkeypatch.setattr(sensitivity, "read_stored_sensitivities", lambda: stored)
    for name in "grad", "backward":
        monkeypatch.delattr(torch.autograd, name)
    actual = ppc.compress(replace(tiny_model), PROMPT, 8, effort="instant")
    assert actual.to_bytes() == expected.to_bytes()


def test_the_default_model_has_stored_sensitivities(gpt2):
    stored = torch.tensor(sensitivity.read_stored_sensitivities()[gpt2.fingerprint])
    assert stored.shape == (12 * 12, 1) and (stored > 0).all()


def compute_generic_kls(model, text, prompts):
    """Return [prompts, 256] KLs from the hard prompt `text`, along unrelated prose."""
    texts = resources.get_example_texts()
    token_ids = [model.encode(texts["lighthouse"] + texts["complaint"])[:256]]
    hard, *students = (compute_log_probs_after(model, each, token_ids) for each in (text, *prompts))
    return torch.cat([compute_kl(hard, student) for student in students])


def test_instant_effort_on_gpt2_holds_over_256_tokens(gpt2):
    text = resources.get_example_texts()["mars"]
    soft = ppc.compress(gpt2, text, 16, effort="instant")
    kls = compute_generic_kls(gpt2, text, [soft, None])
    assert kls[0, 128:].mean() < 0.3 * kls[1, 128:].mean()


def test_instant_effort_at_n_1_on_gpt2_beats_truncation(gpt2):
    text = resources.get_example_texts()["mars"]
    soft = ppc.compress(gpt2, text, 1, effort="instant")
    kls = compute_generic_kls(gpt2, text, [soft, TruncatedPrompt(text, 1)])
    assert kls[0].mean() < kls[1].mean()


def test_instant_messages_are_never_held_out(chat_model):
    turns = Teacher.from_text(chat_model, PROMPT).get_turns(range(100), is_held_out=True)
    assert not any(
        chat_model.encode_user_turn(message) in turns for message in read_generic_messages()[0]
    )


def test_another_n_reuses_the_recording_and_gives_the_uncached_result(tiny_model, monkeypatch):
    expected = ppc.compress(replace(tiny_model), PROMPT, 5, effort="instant")
    ppc.compress(tiny_model, PROMPT, 8, effort="instant")
    monkeypatch.delattr(attention_matching, "record_attention")
    assert ppc.compress(tiny_model, PROMPT, 5, effort="instant").to_bytes() == expected.to_bytes()
    for text, seed in (PROMPT + "!", 0), (PROMPT, 77):
        with pytest.raises(NameError):
            ppc.compress(tiny_model, text, 5, effort="instant", seed=seed)


def test_the_cache_does_not_keep_a_model_alive(tiny_model):
    model = replace(tiny_model)
    ppc.compress(model, PROMPT, 4, form="deep", steps=1)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_an_instant_search_measures_each_n(tiny_model):
    soft = ppc.smallest(tiny_model, PROMPT, 0.8, effort="instant")
    assert soft.form == "adaptive" and soft.fidelity >= 0.8


def test_a_pair_compresses_instantly(tiny_model):
    pair = ppc.compress_pair(tiny_model, PROMPT, PROMPT.upper(), 8, effort="instant")
    measured = [ppc.measure_fidelity(tiny_model, soft, horizon=64) for soft in pair]
    assert all(soft.fidelity > soft.truncation_fidelity for soft in measured)


@pytest.mark.parametrize("form", ["adaptive", "deep"])
def test_more_effort_gives_more_fidelity(tiny_model, monkeypatch, form):
    monkeypatch.setitem(training.STEP_COUNTS[attention_matching.AttentionMatching], "thorough", 512)
    instant, quick, thorough = (
        ppc.compress(tiny_model, PROMPT, 4, form=form, effort=effort)
        for effort in ("instant", "quick", "thorough")
    )
    instant = ppc.measure_fidelity(tiny_model, instant, horizon=64)
    assert instant.fidelity < quick.fidelity < thorough.fidelity
    assert quick.long_fidelity is None and thorough.long_fidelity is not None


@pytest.mark.parametrize(("form", "n"), [("embedding", 4), ("adaptive", 1)])
def test_more_distillation_steps_give_more_fidelity(tiny_model, form, n):
    short, long = (
        ppc.compress(tiny_model, PROMPT, n, form=form, steps=steps) for steps in (10, 60)
    )
    assert short.fidelity < long.fidelity


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("name", "n"), [("gpt2", 4), ("llama", 2), ("llama-chat", 4)])
def test_refinement_starts_at_the_given_soft_prompt(model_directories, name, n, form):
    model = ppc.load_model(model_directories[name], "cpu", torch.float32)
    start, reports = ppc.compress(model, PROMPT, n, form=form, steps=10), []
    refined = ppc.compress(
        model, PROMPT, steps=30, start=start.without_text(), on_progress=reports.append
    )
    assert (refined.form, refined.n, refined.source_text) == (form, n, PROMPT)
    assert refined.fidelity >= reports[0].fidelity == pytest.approx(start.fidelity, abs=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_refinement_returns_its_start_if_training_diverges(tiny_model, monkeypatch, form):
    start = ppc.compress(tiny_model, PROMPT, 4, form=form, steps=30)
    monkeypatch.setattr(training, "get_learning_rate_scale", lambda step, step_count: 1000)
    refined = ppc.compress(tiny_model, PROMPT, steps=1, start=start)
    torch.testing.assert_close(refined.tensors, start.tensors)
    assert refined.fidelity == pytest.approx(start.fidelity, abs=1e-5)


def test_distillation_covers_the_whole_horizon(tiny_model):
    batches = iterate_distillation_batches(Teacher.from_text(tiny_model, PROMPT), 5, False)
    assert {next(batches).token_ids.shape[1] for _ in range(40)} == {64, 256}


def test_the_256_token_figure_is_omitted_if_the_context_length_has_no_room(tiny_model):
    text = (PROMPT * 30)[: tiny_model.context_length - 101] + "."
    soft = ppc.measure_fidelity(tiny_model, ppc.compress(tiny_model, text, 16, effort="instant"))
    assert soft.fidelity > 0 and soft.long_fidelity is None


def test_generic_rows_quote_most_of_the_prompt(tiny_model):
    teacher = Teacher(tiny_model, "", list(range(128, 188)))  # bytes that ASCII prose lacks
    rows = build_generic_rows(teacher, 32, teacher.create_random("test"))
    token_ids = torch.tensor([sequences.get_token_ids(row) for row in rows])
    is_quoted = torch.isin(token_ids, torch.tensor(teacher.token_ids))
    assert len(token_ids[is_quoted].unique()) > 57 and 0.25 < is_quoted.float().mean() < 0.6


def test_stopping_instant_effort_returns_a_soft_prompt(tiny_model):
    stopped = ppc.compress(tiny_model, PROMPT, 4, effort="instant", on_progress=lambda _: True)
    finished = ppc.compress(tiny_model, PROMPT, 4, effort="instant")
    assert stopped.n == 4 and stopped.content_hash != finished.content_hash


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": None, "effort": "instant", "form": "embedding"}, "cannot make form='embedding'"),
        ({"start": "soft.safetensors"}, "start must be a SoftPrompt"),
        ({"n": 5}, "start has form='adaptive' and n=4"),
        ({"form": "embedding"}, "start has form='adaptive'"),
        ({"effort": "instant"}, "cannot refine"),
    ],
)
def test_invalid_effort_or_start_is_named(tiny_model, options, cause):
    start = ppc.compress(tiny_model, PROMPT, 4, effort="instant")
    with pytest.raises(ppc.InputError, match=cause):
        ppc.compress(tiny_model, PROMPT, **{"start": start} | options)


def test_invalid_measurement_is_named(tiny_model):
    soft = ppc.compress(tiny_model, PROMPT, 4, effort="instant")
    for invalid, options, cause in (
        (soft.without_text(), {}, "source_text"),
        (soft, {"horizon": 100}, "horizon=100"),
        (replace(soft, chunk_count=2), {}, "2 chunks"),
        (replace(soft, model_fingerprint="other"), {}, "weights"),
    ):
        with pytest.raises(ppc.InputError, match=cause):
            ppc.measure_fidelity(tiny_model, invalid, **options)
