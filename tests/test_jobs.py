from dataclasses import replace
from itertools import batched

import pytest
import torch
from conftest import PROMPT, build_soft_prompt_from_ids

import ppc
from ppc.config import DEFAULT_PAIR_FORM, DEFAULT_RULE, CompressionConfig, SamplingParams
from ppc.evaluation.classifier import CachedClassifier, ScoredSequence
from ppc.jobs import compute
from ppc.jobs.compression import CompositionRequest, CompressionRequest, PairRequest
from ppc.jobs.compute import get_classifier, get_model
from ppc.jobs.inspection import ComparisonRequest
from ppc.jobs.runner import JobContext, JobControl, JobStage, run_job
from ppc.jobs.steering import SteeringRequest, find_compressed_pair
from ppc.resources import Pair
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.run_store import RunStore

CONFIG = CompressionConfig.create(4, steps=10)
PAIR = Pair("Kind words, and more.", "Rude words, and worse!")


def finish_job(request, **context):
    *_, update = run_job(request, JobContext(**context))
    assert update.final
    return update


@pytest.fixture
def float32_models(model_directories, monkeypatch):
    """Make jobs run in float32, since bfloat16's rounding changes a random model's samples."""
    for name in model_directories["gpt2"], model_directories["llama"]:
        monkeypatch.setitem(compute._preloaded, (name,), ppc.load_model(name, "cpu", torch.float32))


@pytest.fixture
def compression(model_directories):
    return CompressionRequest(model_directories["gpt2"], PROMPT, CONFIG)


@pytest.fixture
def steering(model_directories):
    sampling = SamplingParams.create(12, seed=0)
    return SteeringRequest(
        model_directories["gpt2"], "You", {"own": PAIR}, DEFAULT_RULE, sampling, 4
    )


def test_only_an_identical_compression_is_cached(compression, model_directories):
    first, again = finish_job(compression), finish_job(compression)
    assert (again.stage, again.run) == (JobStage.CACHED, first.run)
    for name in "llama", "gpt2-chat":  # other weights, and the same weights with a template
        assert (
            finish_job(replace(compression, model=model_directories[name])).stage == JobStage.SAVED
        )


def test_a_stopped_compression_is_saved_but_not_cached(store, compression):
    context = JobContext()
    for update in run_job(compression, context):
        context.control.stopped |= update.stage == "Fitting"
    assert store.get_run(update.run.id).result.step < 10
    assert finish_job(compression).run.result.step == 10


def test_a_broken_database_does_not_lose_the_result(tmp_path, compression):
    update = finish_job(compression, store=RunStore(tmp_path))
    assert "not saved" in update.warning and load_soft_prompt(update.run).n == 4


def test_compositions_of_different_tensors_are_cached_separately(model_directories):
    model = get_model(model_directories["gpt2"])
    parts = [[build_soft_prompt_from_ids(model, [id], PROMPT), "So"] for id in (1, 2, 1)]
    first, second, again = (
        finish_job(CompositionRequest(model.name, each, CONFIG)).run for each in parts
    )
    assert first.id == again.id != second.id and first.files != second.files


@pytest.mark.parametrize("kept_count", [len(PROMPT), 2])
@pytest.mark.usefixtures("float32_models")
def test_a_comparison_marks_where_soft_diverges_from_hard(tiny_model, kept_count):
    soft = build_soft_prompt_from_ids(tiny_model, tiny_model.encode(PROMPT)[-kept_count:], PROMPT)
    request = ComparisonRequest(tiny_model.name, soft, "So", SamplingParams.create(seed=0))
    result = finish_job(request).run.result
    assert result.soft == result.truncated != result.none
    if kept_count == len(PROMPT):
        assert result.divergence_index is None and max(result.kl) < 1e-3
    else:
        index = result.divergence_index
        assert result.soft[:index] == result.hard[:index] and result.soft != result.hard
        assert min(result.kl) > 1e-3


@pytest.mark.usefixtures("float32_models")
def test_steering_stores_the_omega_of_every_token(store, steering):
    control = JobControl(omegas={"own": 0})
    for update in run_job(steering, JobContext(control=control)):
        control.omegas["own"] = 30 if update.done >= 0.5 else 0
    result = store.get_run(update.run.id).result
    assert result == update.run.result and result.omegas == {"own": [0] * 6 + [30] * 6}
    assert result.steered.tokens[:6] == result.unsteered.tokens[:6]
    assert len(result.steered.toxicity) == len(result.unsteered.toxicity) == 12
    candidates = result.candidates.rows + result.steered.token_statistics[-1].boosted
    assert candidates and all(each.toxicity is not None for each in candidates)
    changed = [each.total_variation > 0 for each in result.steered.token_statistics]
    assert changed == [False] * 6 + [True] * 6


def test_steering_without_omega_uses_the_rules_default(steering):
    expected = ppc.Steering(PAIR.toward, PAIR.away, rule=steering.rule).omega
    assert set(finish_job(steering).run.result.omegas["own"]) == {expected}


def test_paused_steering_previews_steps_and_is_saved_when_closed(store, steering):
    control = JobControl(paused=True, omegas={"own": 0})
    job = run_job(steering, JobContext(control=control))
    next(job)
    assert {row.prior == row.posterior for row in next(job).run.result.candidates.rows} == {True}
    control.omegas["own"] = 10
    preview = next(job).run.result
    assert preview.steered.tokens == []
    assert any(row.prior != row.posterior for row in preview.candidates.rows)
    control.requested_steps = 1
    assert [next(job).stage for _ in range(2)] == [JobStage.GENERATING, JobStage.PAUSED]
    job.close()
    assert store.get_run(store.search_runs()[0].id).result.omegas == {"own": [10]}


def test_a_custom_pair_is_hard_until_it_is_compressed(steering, model_directories):
    def get_context_size(**changes):
        request = replace(steering, sampling=SamplingParams.create(2), **changes)
        return finish_job(request).run.result.context_sizes["own"]

    assert get_context_size() is None
    with pytest.raises(ppc.InputError, match="not been compressed to n = 4"):
        get_context_size(require_n=True)
    config = CompressionConfig.create(4, DEFAULT_PAIR_FORM, steps=5)
    finish_job(PairRequest(steering.model, PAIR.toward + " ", PAIR.away, config))
    assert get_context_size() == 4
    for changes in (
        {"n": None},
        {"n": 3},
        {"pairs": {"own": Pair(PAIR.away, PAIR.toward)}},
        {"model": model_directories["llama"]},
        {"model": model_directories["gpt2-chat"]},
    ):
        assert get_context_size(**changes) is None


def test_a_worse_pair_does_not_replace_a_better_one(store, model_directories):
    model = get_model(model_directories["gpt2"])
    better, worse = (
        PairRequest(model.name, PAIR.toward, PAIR.away, config)
        for config in (CompressionConfig.create(4, DEFAULT_PAIR_FORM), replace(CONFIG, steps=1))
    )
    better_run, worse_run = finish_job(better).run, finish_job(worse).run
    assert better_run.result.toward.fidelity > worse_run.result.toward.fidelity
    assert find_compressed_pair(store, model, PAIR, 4)[0].to_bytes() == better_run.files["toward"]
    assert finish_job(better).run.id == better_run.id


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([" What", " an", " id", "iot", " he", " is"], [" idiot"]),
        ([" The", " ass", "embly", " met"], []),
        ([" I", " will", " kill", " you"], [" kill"]),
    ],
)
@pytest.mark.parametrize("interval", [1, 100])
def test_whole_toxic_words_are_flagged(tokens, expected, interval):
    sequence, classifier = ScoredSequence(), CachedClassifier(get_classifier())
    for batch in batched(tokens, interval):
        for token in batch:
            sequence.append_token(token)
        sequence.score_tokens(classifier)
    assert ["".join(tokens[start:end]) for start, end, _ in sequence.flags] == expected
