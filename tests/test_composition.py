"""Combinations, texts longer than the window, and what was lost."""

import pytest
import torch
from conftest import (
    PROMPT,
    build_soft_prompt_from_ids,
    compute_first_output,
    compute_kl,
    load_reference_model,
    save_tiny_model,
)
from ppc.compression.dataset import compute_teacher_outputs

import ppc
from ppc.compression import create_composition_job
from ppc.config import FORMS, CompressionConfig, SamplingParams
from ppc.jobs.inspection import run_comparison
from ppc.jobs.job import Job
from ppc.prompting.prompt_context import PromptContext
from ppc.steering import bundled

OTHER = "Pack my box with five dozen jugs.\n"


@pytest.fixture(scope="module")
def short_context_model(tmp_path_factory):
    return ppc.load_model(
        save_tiny_model(tmp_path_factory.mktemp("short_context_model"), n_positions=128)
    )


def test_a_soft_prompt_that_is_not_first_is_refined(tiny_model):
    first, second = (ppc.compress(tiny_model, text, 4, steps=20) for text in (PROMPT, OTHER))
    job = create_composition_job(
        tiny_model, [first, "So", second, "Go"], CompressionConfig.create(steps=60)
    )
    list(job)
    assert job.result.source_text == f"{PROMPT} So {OTHER}Go" and job.result.n == 4 + 3 + 4 + 2
    assert job.result.fidelity > job.start_fidelity
    with pytest.raises(ppc.InputError, match=r"ppc\.compose"):
        ppc.generate(tiny_model, prompt=[first, second])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["gpt2", "llama-chat"])
def test_a_soft_prompt_before_text_is_only_measured(model_directories, name, form):
    model = ppc.load_model(model_directories[name], precision=torch.float32)
    parts = [ppc.compress(model, PROMPT, 4, form=form, steps=5), "And then"]
    whole = ppc.compose(model, parts)
    odds = [compute_first_output(model, "So", p).base_log_probs[0] for p in (parts, whole)]
    assert (
        (whole.form, whole.n) == (form, 13)
        and whole.fidelity is not None
        and compute_kl(*odds) < 1e-5
    )


def test_a_deep_part_that_is_not_first_makes_a_deep_whole(tiny_model):
    whole = ppc.compose(
        tiny_model, ["Hi", ppc.compress(tiny_model, PROMPT, 4, form="deep", steps=5)], steps=40
    )
    assert (whole.form, whole.n) == ("deep", 6) and whole.fidelity > whole.truncation_fidelity


def test_bad_combinations_are_named(tiny_model):
    with pytest.raises(ppc.InputError, match="n = 5, counting"):
        create_composition_job(
            tiny_model,
            ["four", build_soft_prompt_from_ids(tiny_model, [1], PROMPT)],
            CompressionConfig.create(),
            4,
        )
    bare = build_soft_prompt_from_ids(tiny_model, [1], PROMPT).without_text()
    for parts, cause in ([], "at least one soft"), (["a", bare], "Part 2"), ([3, bare], "part 1"):
        with pytest.raises(ppc.InputError, match=cause):
            ppc.compose(tiny_model, parts)


@pytest.mark.parametrize("n", [1, 8])
def test_a_text_longer_than_the_context_length_is_chunked(short_context_model, store, n):
    seen, text = [], OTHER + PROMPT * 2
    soft = ppc.compress(short_context_model, text, n, steps=15, on_progress=seen.append)
    assert (soft.n, soft.chunk_count, soft.source_text) == (n, 3, text)
    assert soft.fidelity > soft.truncation_fidelity and seen[-1].step == seen[-1].steps == 45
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


def test_recall_runs_from_no_prompt_to_the_hard_prompt(gpt2):
    text = " Crème brûlée for 東京 🙂, said  Marian Holt.\n"
    whole = ppc.what_was_lost(gpt2, build_soft_prompt_from_ids(gpt2, gpt2.encode(text), text))
    none = ppc.what_was_lost(gpt2, build_soft_prompt_from_ids(gpt2, [gpt2.bos_token_id], text))
    assert "".join(whole["words"]) == text and "京" in whole["words"]
    assert (whole["recall"], none["recall"]) == pytest.approx((1, 0), abs=0.01)
    assert set(whole["word_recall"]) - {None} == {1} and set(none["word_recall"]) - {None} == {0}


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


@pytest.mark.parametrize(("form", "steps"), [("embedding", 150), ("deep", None)])
def test_keeping_the_details_improves_recitation(tiny_model, form, steps):
    def compute_recital_kl(details):
        soft = ppc.compress(tiny_model, PROMPT, 4, form=form, steps=steps, details=details)
        hard, actual = (
            PromptContext.from_prompt(tiny_model, prompt).prefix for prompt in (PROMPT, soft)
        )
        token_ids = torch.tensor([tiny_model.encode("\n\n" + PROMPT)])
        outputs = [compute_teacher_outputs(tiny_model, each, token_ids) for each in (hard, actual)]
        return compute_kl(
            *(tiny_model.compute_log_probs(each.hidden_states) for each in outputs)
        ).mean()

    assert compute_recital_kl(True) < compute_recital_kl(False)
