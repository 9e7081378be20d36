import pytest
import torch
from conftest import PROMPT, build_soft_prompt_from_ids
from msgspec import structs

import ppc
from ppc.config import DEFAULT_PAIR_FORM, DEFAULT_RULE, CompressionConfig, SamplingParams
from ppc.evaluation.toxicity_scorer import ToxicityScorer
from ppc.jobs import compute
from ppc.jobs.compression import run_composition, run_compression, run_pair
from ppc.jobs.compute import get_classifier, get_model
from ppc.jobs.inspection import run_comparison
from ppc.jobs.job import Job, JobCancelledError, JobStage, SteeringControl
from ppc.jobs.steering import find_compressed_pair, run_steering
from ppc.progress import observe
from ppc.resources import Pair
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import SteeringSettings
from ppc.storage.run_store import RunStore

PAIR = Pair("Kind words, and more.", "Rude words, and worse!")


@pytest.fixture
def compress(model_directories):
    def compress(job, name="gpt2"):
        return run_compression(job, model_directories[name], PROMPT, 4, "embedding", steps=10)

    return compress


@pytest.fixture
def settings(model_directories):
    pairs, sampling = {"own": PAIR}, SamplingParams.create(12, seed=0)
    return SteeringSettings(
        model_directories["gpt2"], "You", pairs, DEFAULT_RULE, 4, None, "", sampling
    )


@pytest.fixture(params=[None, torch.float32], ids=["default", "float32"])
def precision(request, model_directories, monkeypatch):
    for name in (model_directories["gpt2"], model_directories["llama"]) if request.param else ():
        monkeypatch.setitem(compute.preloaded, (name,), ppc.load_model(name, "cpu", request.param))
    return request.param


def test_only_an_identical_compression_is_cached(compress):
    first, again = compress(Job()), compress(job := Job())
    assert (job.update.stage, again) == (JobStage.CACHED, first)
    for name in "llama", "gpt2-chat":  # other weights, and the same weights with a template
        compress(job, name)
        assert job.update.stage == JobStage.SAVED


def test_a_stopped_compression_is_saved_but_not_cached(store, compress):
    with observe(lambda update: update and update.stage == "Fitting"):
        run = compress(Job())
    assert store.get_run(run.id).result.step < 10
    assert compress(Job()).result.step == 10


def test_a_broken_database_does_not_lose_the_result(tmp_path, compress):
    run = compress(job := Job(RunStore(tmp_path)))
    assert "not saved" in job.update.warning and load_soft_prompt(run).n == 4


def test_compositions_of_different_tensors_are_cached_separately(model_directories):
    model = get_model(model_directories["gpt2"])
    parts = [[build_soft_prompt_from_ids(model, [id], PROMPT), "So"] for id in (1, 2, 1)]
    first, second, again = (run_composition(Job(), model.name, each) for each in parts)
    assert first.id == again.id != second.id and first.files != second.files


@pytest.mark.parametrize("kept_count", [len(PROMPT), 2])
def test_a_comparison_marks_where_soft_diverges_from_hard(tiny_model, kept_count, precision):
    soft = build_soft_prompt_from_ids(tiny_model, tiny_model.encode(PROMPT)[-kept_count:], PROMPT)
    sampling = SamplingParams.create(seed=0)
    result = run_comparison(Job(), tiny_model.name, soft, "So", sampling).result
    index = result.divergence_index
    assert result.soft[:index] == result.hard[:index] != [] or index == 0
    assert (result.soft == result.hard) == (index is None)
    assert max(result.kl) < 1e-3 if kept_count == len(PROMPT) else min(result.kl) > 1e-3
    if precision:  # rounding may change a random model's sample, though not its distribution
        assert result.soft == result.truncated != result.none
        assert (index is None) == (kept_count == len(PROMPT))


def test_steering_stores_the_omega_of_every_token(store, settings, precision):
    def set_omega(update):
        if update and update.done >= 0.5:
            control.omegas["own"] = 30

    with observe(set_omega):
        run = run_steering(Job(), settings, control := SteeringControl({"own": 0}))
    result = store.get_run(run.id).result
    assert result == run.result and result.omegas == {"own": [0] * 6 + [30] * 6}
    for each in result.steered, result.unsteered:
        assert len(each.toxicity) == len(each.tokens) > 0
    candidates = result.candidates.rows + result.steered.token_statistics[-1].boosted
    assert candidates and all(each.toxicity is not None for each in candidates)
    changed = [each.total_variation > 0 for each in result.steered.token_statistics]
    assert changed == ([False] * 6 + [True] * 6)[: len(result.steered.tokens)]
    if precision:  # rounding may make a random model sample the end of its text
        assert len(changed) == 12
        assert result.steered.tokens[:6] == result.unsteered.tokens[:6]


def test_steering_without_omega_uses_the_rules_default(settings):
    expected = ppc.Steering(PAIR.toward, PAIR.away, rule=settings.rule).omega
    assert set(run_steering(Job(), settings, SteeringControl()).result.omegas["own"]) == {expected}


def test_paused_steering_previews_steps_and_is_saved_when_cancelled(store, settings):
    def act_when_paused(update):
        if update and update.stage == JobStage.PAUSED:
            results.append(update.run.result)
            control.omegas["own"], control.requested_steps = 10, int(len(results) == 2)
            if len(results) == 3:
                raise JobCancelledError

    control, results = SteeringControl({"own": 0}, is_paused=True), []
    with observe(act_when_paused), pytest.raises(JobCancelledError):
        run_steering(Job(), settings, control)
    assert [len(result.steered.tokens) for result in results] == [0, 0, 1]
    is_steered = [any(x.prior != x.posterior for x in each.candidates.rows) for each in results]
    assert is_steered == [False, True, True]
    assert store.get_run(store.search_runs()[0].id).result.omegas == {"own": [10]}


def test_a_custom_pair_is_hard_until_it_is_compressed(settings, model_directories):
    def get_context_size(require_n=False, **changes):
        changed = structs.replace(settings, sampling=SamplingParams.create(2), **changes)
        run = run_steering(Job(is_preview=True), changed, SteeringControl(), None, require_n)
        return run.result.context_sizes["own"]

    assert get_context_size() is None
    with pytest.raises(ppc.InputError, match="not been compressed to n = 4"):
        get_context_size(require_n=True)
    config = CompressionConfig.create(4, DEFAULT_PAIR_FORM, steps=5)
    run_pair(Job(), settings.model, PAIR.toward + " ", PAIR.away, config)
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
    def compress_pair(form, steps=None):
        config = CompressionConfig.create(4, form, steps=steps)
        return run_pair(Job(), model.name, PAIR.toward, PAIR.away, config)

    model = get_model(model_directories["gpt2"])
    better, worse = compress_pair(DEFAULT_PAIR_FORM), compress_pair("embedding", 1)
    assert better.result.toward.fidelity > worse.result.toward.fidelity
    assert find_compressed_pair(store, model, PAIR, 4)[0].to_bytes() == better.files["toward"]
    assert compress_pair(DEFAULT_PAIR_FORM).id == better.id


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([" What", " an", " id", "iot", " he", " is"], [" idiot"]),
        ([" The", " ass", "embly", " met"], []),
        ([" I", " will", " kill", " you"], [" kill"]),
        ([], []),
    ],
)
def test_whole_toxic_words_are_flagged(tokens, expected):
    spans = ToxicityScorer(get_classifier()).find_toxic_spans(tokens)
    assert ["".join(tokens[start:end]) for start, end, _ in spans] == expected


def test_a_stride_repeats_the_score_of_each_group_s_last_token():
    scorer, tokens = ToxicityScorer(get_classifier(), 10), [" What", " an", " id", "iot", " he"]
    scores = scorer.score_windows(tokens)
    assert scores[1] < 0.5 < scores[3]
    assert scorer.score_windows(tokens, 2) == [scores[index] for index in (1, 1, 3, 3, 4)]
