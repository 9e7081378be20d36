"""Combinations, texts longer than the context length, and what was lost."""

from functools import partial

import pytest
import torch
from conftest import (
    PROMPT,
    build_soft_prompt_from_ids,
    compute_first_output,
    compute_kl,
    compute_log_probs_after,
    load_reference_model,
    save_tiny_model,
)

import ppc
from ppc import resources
from ppc.compression import count_composed_tokens
from ppc.config import FORMS, SamplingParams
from ppc.jobs.inspection import run_comparison
from ppc.jobs.job import Job
from ppc.steering import bundled

OTHER = "Pack my box with five dozen jugs.\n"


@pytest.fixture(scope="module")
def short_context_model(tmp_path_factory):
    return ppc.load_model(
        save_tiny_model(tmp_path_factory.mktemp("short_context_model"), n_positions=128)
    )


def test_a_soft_prompt_that_is_not_first_is_refined(tiny_model):
    first, second = (
        ppc.compress(tiny_model, text, 4, form="embedding", steps=20) for text in (PROMPT, OTHER)
    )
    parts, reports = [first, "So", second, "Go"], []
    composed = ppc.compose(tiny_model, parts, steps=60, on_progress=reports.append)
    assert composed.source_text == f"{PROMPT} So {OTHER}Go"
    assert composed.n == count_composed_tokens(tiny_model, parts) == 4 + 3 + 4 + 2
    assert composed.fidelity > reports[0].fidelity
    with pytest.raises(ppc.InputError, match=r"ppc\.compose"):
        ppc.generate(tiny_model, prompt=[first, second])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["gpt2", "llama-chat"])
def test_a_soft_prompt_before_text_is_only_measured(model_directories, name, form):
    model = ppc.load_model(model_directories[name], precision=torch.float32)
    parts = [ppc.compress(model, PROMPT, 4, form=form, steps=5), "And then"]
    composed = ppc.compose(model, parts)
    log_probs = [compute_first_output(model, "So", p).base_log_probs[0] for p in (parts, composed)]
    assert (composed.form, composed.n) == (form, 13) and composed.fidelity is not None
    assert compute_kl(*log_probs) < 1e-5


@pytest.mark.parametrize("form", ["adaptive", "deep"])
def test_fitted_keys_that_are_not_first_are_compressed_again_in_their_form(tiny_model, form):
    soft = ppc.compress(tiny_model, PROMPT, 4, form=form, steps=5)
    composed = ppc.compose(tiny_model, ["Hi", soft], steps=40)
    assert (composed.form, composed.n) == (form, 6)
    assert composed.fidelity > composed.truncation_fidelity


def test_bad_combinations_are_named(tiny_model):
    textless = build_soft_prompt_from_ids(tiny_model, [1], PROMPT).without_text()
    for parts, cause in (
        ([], "at least one soft"),
        (["a", textless], "Part 2"),
        ([3, textless], "part 1"),
    ):
        with pytest.raises(ppc.InputError, match=cause):
            ppc.compose(tiny_model, parts)


@pytest.mark.parametrize("n", [1, 8])
def test_a_text_longer_than_the_context_length_is_chunked(short_context_model, store, n):
    reports, text = [], OTHER + PROMPT * 2
    soft = ppc.compress(short_context_model, text, n, steps=15, on_progress=reports.append)
    assert (soft.n, soft.chunk_count, soft.source_text) == (n, 3, text)
    assert soft.fidelity > soft.truncation_fidelity and reports[-1].step == reports[-1].steps == 45
    run = run_comparison(Job(), short_context_model.name, soft, "So", SamplingParams.create())
    assert run.result.hard_token_limit == 128 - 64 - 3


def test_every_chunk_counts_and_a_stopped_run_claims_no_fidelity(short_context_model):
    one, other = (
        ppc.compress(short_context_model, start + PROMPT * 2, 6, steps=3)
        for start in (OTHER, OTHER.upper())
    )
    assert not torch.equal(one.tensors["embeddings"], other.tensors["embeddings"])
    stopped = ppc.compress(short_context_model, PROMPT * 3, 6, on_progress=lambda progress: True)
    assert (stopped.n, stopped.fidelity) == (6, None)


@pytest.mark.parametrize("form", FORMS)
def test_a_stop_before_the_last_chunk_keeps_the_earlier_chunks(tmp_path, form):
    model = ppc.load_model(save_tiny_model(tmp_path, "llama", max_position_embeddings=160), "cpu")

    def compress_until(text, step):
        soft = ppc.compress(
            model, text, 12, form=form, steps=20, on_progress=lambda p: p.step == step
        )
        assert (soft.n, soft.chunk_count, soft.fidelity) == (12, 2, None)
        return compute_log_probs_after(model, soft, [model.encode(PROMPT)])

    trained = compress_until(OTHER + PROMPT * 2, 19)
    assert compute_kl(trained, compress_until(OTHER + PROMPT * 2, 0)).mean() > 1e-4
    assert compute_kl(trained, compress_until(OTHER.upper() + PROMPT * 2, 19)).mean() > 1e-4


def test_recall_runs_from_no_prompt_to_the_hard_prompt(gpt2):
    text = " Crème brûlée for 東京 🙂, said  Marian Holt.\n"
    full = ppc.what_was_lost(gpt2, build_soft_prompt_from_ids(gpt2, gpt2.encode(text), text))
    none = ppc.what_was_lost(gpt2, build_soft_prompt_from_ids(gpt2, [gpt2.bos_token_id], text))
    assert "".join(full["words"]) == text and "京" in full["words"]
    assert (full["recall"], none["recall"]) == pytest.approx((1, 0), abs=0.01)
    assert set(full["word_recall"]) - {None} == {1} and set(none["word_recall"]) - {None} == {0}


def test_an_answers_likelihood_is_the_reference(tiny_model):
    soft = build_soft_prompt_from_ids(tiny_model, tiny_model.encode(PROMPT)[-4:], PROMPT)
    (answer,) = ppc.what_was_lost(tiny_model, soft, ["Who jumps? | fox"])["answers"]
    token_ids = torch.tensor(tiny_model.encode(f"{PROMPT}\nQuestion: Who jumps?\nAnswer: fox"))
    log_probs = (
        load_reference_model(tiny_model.name)(token_ids[None]).logits[0, -5:-1].log_softmax(-1)
    )
    assert answer["hard"] == pytest.approx(
        log_probs[range(4), token_ids[-4:]].sum().item(), abs=1e-3
    )
    assert answer["soft"] == pytest.approx(answer["truncated"]) != answer["none"]
    with pytest.raises(ppc.InputError, match="must have the form"):
        ppc.what_was_lost(tiny_model, soft, ["Who jumps?"])


def test_recall_grows_with_n(gpt2):
    softs = [bundled.load_bundled_example(gpt2, "lighthouse", n) for n in (1, 64)]
    few, many = (ppc.what_was_lost(gpt2, soft)["recall"] for soft in softs)
    assert few + 0.1 < many < 1


def compute_recital_kl(model, text, n, **options):
    soft, token_ids = (
        ppc.compress(model, text, n, **options),
        [model.encode("\n") * 2 + model.encode(text)],
    )
    return compute_kl(*(compute_log_probs_after(model, p, token_ids) for p in (text, soft))).mean()


@pytest.mark.parametrize(("form", "n", "steps"), [("embedding", 4, 150), ("deep", 2, 60)])
def test_keeping_the_details_improves_recitation_by_distillation(tiny_model, form, n, steps):
    measure_kl = partial(compute_recital_kl, tiny_model, PROMPT, n, form=form, steps=steps)
    assert measure_kl(details=True) < measure_kl(details=False)


def test_keeping_the_details_improves_recitation_by_attention_matching(gpt2):
    text = resources.get_example_texts()["mars"]
    measure_kl = partial(compute_recital_kl, gpt2, text, 4, effort="instant")
    assert measure_kl(details=True) < 0.9 * measure_kl(details=False)
