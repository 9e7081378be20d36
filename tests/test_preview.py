"""The parts of the page that need no browser."""

import pytest
from conftest import PROMPT, build_soft_prompt_from_ids
from gradio.utils import diff
from msgspec import structs

from ppc import resources
from ppc.config import SamplingParams
from ppc.errors import InputError
from ppc.evaluation.attribution import attribute_words
from ppc.evaluation.offensive_words import find_offensive_spans, find_offensive_tokens
from ppc.jobs.compression import MeasurementRequest
from ppc.jobs.inspection import ComparisonRequest
from ppc.jobs.preview import (
    PreviewMeasurementRequest,
    create_comparison_request,
    create_preview_request,
)
from ppc.jobs.runner import JobContext, run_job
from ppc.storage.prompt_library import load_soft_prompt
from ppc.ui import example_runs
from ppc.ui.rendering import render_fragments


def list_runs(request):
    return [update.run for update in run_job(request, JobContext(is_preview=True))]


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


def test_a_prompts_own_embeddings_draw_on_their_own_words(tiny_model):
    text = "a b c d e f g h"
    soft = build_soft_prompt_from_ids(tiny_model, tiny_model.encode(text), text)
    rows = attribute_words(tiny_model, soft)
    strongest = [max(row, key=lambda word: word[2])[0] for row in rows]
    assert strongest[2::2] == list(range(2, len(text), 2))


@pytest.mark.parametrize("name", ["gpt2", "llama-chat"])
@pytest.mark.parametrize("text", [PROMPT, PROMPT + "\n\n"])
def test_a_prefilled_comparison_equals_a_plain_one(model_directories, name, text):
    run = list_runs(create_preview_request(model_directories[name], text, 4, "embedding"))[-1]
    assert run.settings.form == "deep"
    sampling = SamplingParams.create(8, seed=0)
    requests = (
        create_comparison_request(run, "So", sampling),
        ComparisonRequest(run.model, load_soft_prompt(run), "So", sampling),
    )
    prefilled, plain = (structs.replace(list_runs(each)[-1].result, kl=[]) for each in requests)
    assert prefilled == plain


def test_a_prompt_that_is_too_long_to_preview_is_referred_to_refine(model_directories):
    with pytest.raises(InputError, match=r"2,000 tokens.*press Refine"):
        create_preview_request(model_directories["gpt2"], "a" * 2000, 4, "embedding")


def test_a_preview_gets_its_fidelity_first_and_ends_with_the_usual_figures(model_directories):
    text = "Juno sells the Home plan for $47 in Leeds."
    run = list_runs(create_preview_request(model_directories["gpt2"], text, 4, "deep"))[-1]
    runs = list_runs(PreviewMeasurementRequest(run.model, run))
    first = next(each for each in runs if each.result.statistics.fidelity is not None)
    expected = list_runs(MeasurementRequest(run.model, load_soft_prompt(run), horizon=64))[-1]
    assert first.result.statistics.truncation_fidelity is None
    resumed = list_runs(PreviewMeasurementRequest(run.model, first))[-1]
    assert runs[-1].files == resumed.files == expected.files


def test_a_stream_sends_only_new_tokens(model_directories):
    run = list_runs(create_preview_request(model_directories["gpt2"], PROMPT, 1, "deep"))[-1]
    *_, earlier, later, _ = list_runs(
        create_comparison_request(run, "So", SamplingParams.create(40, seed=0))
    )
    states = {"previous": None, "note": "", "is_finished": False, "is_outdated": False}
    frames = [render_fragments("comparison", run=each, **states) for each in (earlier, later)]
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
