"""The parts of the page that need no browser."""

import pytest
from conftest import PROMPT
from gradio.utils import diff

from ppc import resources
from ppc.config import SamplingParams
from ppc.errors import InputError
from ppc.evaluation.offensive_words import find_offensive_spans, find_offensive_tokens
from ppc.jobs.compression import measure_preview, run_measurement, run_preview
from ppc.jobs.inspection import run_comparison
from ppc.jobs.job import Job
from ppc.progress import observe
from ppc.storage.prompt_library import load_soft_prompt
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
