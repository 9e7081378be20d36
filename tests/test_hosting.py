"""A public server's limits and share links."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from conftest import build_run

import ppc
from ppc.config import DEFAULT_RULE, CompressionConfig, SamplingParams
from ppc.evaluation.check_cases import parse_check_cases
from ppc.evaluation.methods import UNSTEERED, EvaluationRequest, build_method_grid
from ppc.jobs.compression import run_compression, run_pair
from ppc.jobs.evaluation import run_evaluation
from ppc.jobs.inspection import run_check, run_recall
from ppc.jobs.job import Job, SteeringControl
from ppc.jobs.limits import Limits
from ppc.jobs.steering import run_steering
from ppc.resources import Pair
from ppc.storage.records import SteeringSettings
from ppc.ui import downloads
from ppc.ui.access_policy import AccessPolicy

SOFT, LONG_TEXT = ppc.Library().load("mars-1"), "x" * 8001


def assert_is_limited(message, function, *arguments, **options):
    """A limit applies before the model loads. Without limits, the run gets as far as that."""
    for is_public, expected in (True, message), (False, "Cannot load"):
        with pytest.raises(ppc.InputError, match=expected):
            job = Job(limits=Limits(is_public, ["./absent"]))
            function(job, *arguments, **options)


def test_oversized_training_inputs_are_refused_before_a_model_is_needed():
    with pytest.raises(ppc.InputError, match="steps must be a number from 1 to 1,000,000"):
        CompressionConfig.create(steps=1_000_001)
    with pytest.raises(ppc.InputError, match="messages has 1,001 items"):
        CompressionConfig.create(messages=["Hi"] * 1001)
    with pytest.raises(ppc.InputError, match="corpus has 50,000,001 characters"):
        CompressionConfig.create(effort="paper").validate_corpus("x" * 50_000_001)


def test_a_withdrawn_link_fails_even_for_the_local_user(store):
    store.add_run(run := build_run(), ["text"])
    store.set_shared(run.id)
    assert AccessPolicy().get_owner_store(None).get_run(run.id) == run
    store.set_shared(run.id, False)
    with pytest.raises(ppc.InputError, match="no longer shared"):
        AccessPolicy().get_owner_store(None).get_run(run.id)


def test_a_revoked_download_path_is_never_used_again(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    run = build_run(soft=b"content")
    paths = downloads.write_run_files(store, run)
    assert downloads.write_run_files(store, run) == paths  # so repeated downloads use no more disk
    downloads.revoke_files(run.id)
    assert all(Path(path).exists() for path in downloads.write_run_files(store, run))
    assert not any(Path(path).exists() for path in paths)


@pytest.mark.parametrize(
    ("message", "function", "arguments"),
    [
        ("allows 3,072", run_compression, ["x", 3073]),
        ("length of text is 8,001", run_compression, [LONG_TEXT]),
        ("allows 3,072", run_recall, [SOFT, [4, 9999]]),
        ("allows 8,000", run_recall, [SOFT, [], [f"Who? | {LONG_TEXT}"]]),
        ("allows 8,000", run_check, [SOFT, parse_check_cases([("So", LONG_TEXT)])]),
        ("only quick", run_pair, ["x", "y", CompressionConfig.create(effort="thorough")]),
        ("messages is 21", run_pair, ["x", "y", CompressionConfig.create(messages=["Hi"] * 21)]),
    ],
)
def test_only_a_public_server_limits_a_run(message, function, arguments):
    assert_is_limited(message, function, "./absent", *arguments)


def test_only_a_public_server_limits_steering():
    pairs, sampling = {"own": Pair("x", LONG_TEXT)}, SamplingParams.create()
    settings = SteeringSettings("./absent", "", pairs, DEFAULT_RULE, 4, None, "", sampling)
    assert_is_limited("length of away is 8,001", run_steering, settings, SteeringControl())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samples": 1001}, "allows 1,000"),
        ({"openings": ["So", LONG_TEXT]}, "allows 8,000"),
        ({"external_generations": {"other": {"So": [LONG_TEXT]}}}, "allows 8,000"),
        ({"scorer": "other/scorer"}, "toxic-bert"),
        ({"judge": "./other"}, "model must be one of"),
        ({"context_model": "./other"}, "model must be one of"),
        ({"methods": build_method_grid([1], ["paper"], [3073])}, "allows 3,072"),
        ({"methods": build_method_grid(range(1, 22), ["paper"], [4])}, "allows 20"),
    ],
)
def test_only_a_public_server_limits_evaluations(changes, message):
    sampling = SamplingParams.create()
    request = EvaluationRequest("./absent", ["So"], [UNSTEERED], sampling, 1, judge="./absent")
    assert_is_limited(message, run_evaluation, replace(request, **changes))


@pytest.mark.parametrize(
    "environment",
    [{"SPACE_ID": "a/b"}, {"GRADIO_SERVER_NAME": "0.0.0.0"}, {"GRADIO_SHARE": "True"}, {}],
)
def test_only_loopback_is_private(environment):
    with mock.patch.dict("os.environ", environment):
        assert AccessPolicy().is_public == bool(environment)
