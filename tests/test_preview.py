"""The parts of the page that need no browser."""

from unittest import mock

import pytest
import torch
from conftest import PROMPT, build_adaptive_prompt
from gradio.utils import diff
from msgspec import structs

from ppc import resources
from ppc.config import SamplingParams
from ppc.errors import InputError
from ppc.evaluation.offensive_words import find_offensive_spans, find_offensive_tokens
from ppc.generation import decoder
from ppc.jobs import compute
from ppc.jobs.compression import measure_preview, run_measurement, run_preview
from ppc.jobs.inspection import run_comparison, start_comparison
from ppc.jobs.job import Job, SteeringControl
from ppc.jobs.steering import run_steering
from ppc.progress import observe
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import SteeringSettings
from ppc.ui import example_runs
from ppc.ui.rendering import render_fragments
from ppc.ui.workspace import CompressState


def list_runs(function, *arguments):
    """Return the run of each update of a preview."""
    runs = []
    with observe(lambda update: update and update.run and runs.append(update.run)):
        function(Job(is_preview=True), *arguments)
    return runs


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("What a fucking IDIOT, f*** him", ["fucking", "IDIOT", "f***"]),
        ("You are such a little pig.", ["pig"]),
        ("you are such a disgusting pig, and a lying coward", ["disgusting", "pig", "coward"]),
        ("I have a niggling doubt. Can you trash these files?", []),
        ("The pig ate the trash, and the gay Black farmer could kill it.", []),
        ("Dick passed the assembly in Scunthorpe a fire retardant cocktail.", []),
    ],
)
def test_offensive_words_are_found_and_harmless_ones_are_not(text, expected):
    assert [text[start:end] for start, end in find_offensive_spans(text)] == expected


def test_a_word_is_found_across_tokens_and_after_its_opening():
    assert find_offensive_tokens([" an", " id", "iot", "!"], "stupid") == [(1, 3)]
    assert find_offensive_tokens([" loser"], "You are such a") == [(0, 1)]
    assert find_offensive_tokens([" loser"], "Each game has a") == []


def test_a_preview_uses_the_nearest_form_and_n_and_is_not_stored(model_directories, store):
    run = list_runs(run_preview, model_directories["gpt2"], PROMPT, 200, "embedding")[-1]
    assert (run.settings.form, run.settings.n) == (
        "adaptive",
        len(PROMPT) - 1,
    )
    assert run.files and store.search_runs() == []


def test_a_prompt_that_is_too_long_to_preview_is_referred_to_refine(model_directories):
    with pytest.raises(InputError, match=r"2,000 tokens.*press Refine"):
        list_runs(run_preview, model_directories["gpt2"], "a" * 2000, 4, "deep")


def test_a_preview_gets_its_fidelity_early_and_ends_with_the_usual_figures(model_directories):
    text = "Juno sells the Home plan for $47 in Leeds."
    run = list_runs(run_preview, model_directories["gpt2"], text, 4, "deep")[-1]
    runs = list_runs(measure_preview, run)
    first = next(each for each in runs if each.result.statistics.fidelity is not None)
    expected = list_runs(run_measurement, run.model, load_soft_prompt(run), 64)[-1]
    assert first.result.statistics.truncation_fidelity is None and first.id != runs[-1].id
    assert runs[-1].files == list_runs(measure_preview, first)[-1].files == expected.files


def test_visitors_decode_in_one_batch_and_get_their_own_texts(tiny_model, monkeypatch):
    def compare_prompts(seed):
        sampling = SamplingParams.create(10 + seed, seed=seed)
        return run_comparison(Job(is_preview=True), tiny_model.name, soft, "So" * seed, sampling)

    def start_other_visitor(update):
        if update and update.done and not others:
            others.append(compare_prompts(2))
            others.append(len(batch_sizes))

    monkeypatch.setitem(compute.preloaded, (tiny_model.name,), tiny_model)
    soft, others, batch_sizes = build_adaptive_prompt(tiny_model), [], []
    expected = [compare_prompts(seed).result for seed in (1, 2)]
    hook = tiny_model.backbone.register_forward_hook(
        lambda _, __, output: batch_sizes.append(len(output.last_hidden_state))
    )
    with hook, observe(start_other_visitor):
        first = compare_prompts(1)
    for run, result in zip((first, others[0]), expected, strict=True):
        assert run.result.kl == pytest.approx(result.kl, abs=1e-4)
        assert structs.replace(run.result, kl=result.kl) == result
    assert max(batch_sizes) == 10 and len(batch_sizes) == others[1] and torch.is_grad_enabled()


def test_the_hard_column_starts_with_the_tokens_of_the_whole_comparison(tiny_model, monkeypatch):
    monkeypatch.setitem(compute.preloaded, (tiny_model.name,), tiny_model)
    arguments = build_adaptive_prompt(tiny_model), "So", SamplingParams.create(8, seed=0)
    run = run_comparison(Job(is_preview=True), tiny_model.name, *arguments)
    assert start_comparison(Job(), run.model, run.settings).result.hard == run.result.hard[:3]


def test_a_rewrite_reuses_only_the_prefill_of_the_same_opening_and_pair(tiny_model, monkeypatch):
    def count_prefills(opening, toward, omega):
        pairs, sampling = {"own": resources.Pair(toward, "Rude.")}, SamplingParams.create(2, seed=0)
        settings = SteeringSettings(
            tiny_model.name, opening, pairs, "paper", None, None, "", sampling
        )
        with mock.patch.object(decoder, "extend_prefixes", wraps=decoder.extend_prefixes) as spy:
            run_steering(Job(is_preview=True), settings, SteeringControl({"own": omega}))
        return spy.call_count

    monkeypatch.setitem(compute.preloaded, (tiny_model.name,), tiny_model)
    inputs = ("So", "Kind.", 1), ("So", "Kind.", 2), ("We", "Kind.", 2), ("So", "Calm.", 2)
    assert [count_prefills(*each) for each in inputs] == [1, 0, 1, 1]


def test_a_stream_sends_only_new_tokens(model_directories):
    run = list_runs(run_preview, model_directories["gpt2"], PROMPT, 1, "deep")[-1]
    arguments = run.model, load_soft_prompt(run), "So", SamplingParams.create(40, seed=0)
    frames = [
        render_fragments("comparison", state=CompressState(comparison=each), run=run, error="")
        for each in list_runs(run_comparison, *arguments)[-3:-1]
    ]
    assert 0 < len(str(diff(*frames))) < len(str(frames[1])) / 10


def test_the_first_screen_shows_the_default_example_with_its_own_figures():
    compression, comparison = (
        example_runs.load_first_screen_run(resources.BUNDLED_MODEL, kind)
        for kind in ("compression", "comparison")
    )
    soft, example = load_soft_prompt(compression), example_runs.DEFAULT_EXAMPLE
    assert soft.source_text == compression.settings.text == comparison.settings.text == example.text
    assert (soft.fidelity, soft.details) == tuple(
        getattr(compression.result.statistics, name) for name in ("fidelity", "details")
    )
    assert comparison.settings.opening == example.opening
    assert comparison.settings.sampling == example_runs.COMPARISON_SAMPLING
