"""Jobs on ZeroGPU, against a mock scheduler. `make test-zero-gpu` uses the real `spaces`."""

import os
import runpy
import signal
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from conftest import PROMPT
from gradio_client import Client
from stubs import zero_gpu_platform

import ppc
from ppc import resources
from ppc.config import DEFAULT_RULE, SamplingParams
from ppc.evaluation.methods import UNSTEERED, EvaluationRequest
from ppc.jobs import compute, inspection
from ppc.jobs.compression import run_compression
from ppc.jobs.evaluation import run_evaluation
from ppc.jobs.job import SteeringControl, restartable
from ppc.jobs.steering import run_steering
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import SteeringSettings
from ppc.ui.access_policy import AccessPolicy
from scripts import browser

HAS_SPACES = bool(find_spec("spaces"))
STUB_DIRECTORY = Path(__file__).parent / "stubs"
SAMPLING = SamplingParams.create(3, seed=0)

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="ZeroGPU forks"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


@pytest.fixture(scope="module")
def model_name(model_directories):
    return model_directories["gpt2"]


@pytest.fixture(scope="module")
def platform(model_name, tmp_path_factory):
    """As on ZeroGPU, torch reports a GPU, and the main process must not run a backward pass."""
    main_pid, run_backward = os.getpid(), torch.autograd._engine_run_backward

    def run_backward_in_workers(*arguments, **options):
        assert os.getpid() != main_pid
        return run_backward(*arguments, **options)

    with zero_gpu_platform.run_scheduler() as scheduler, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPACES_ZERO_GPU", "true")
        patch.setenv("SPACES_ZERO_DEVICE_API_URL", f"http://127.0.0.1:{scheduler.server_port}")
        patch.setenv("ZEROGPU_OFFLOAD_DIR", str(tmp_path_factory.mktemp("tensors")))
        patch.setattr(torch.autograd, "_engine_run_backward", run_backward_in_workers)
        if HAS_SPACES:
            zero_gpu_platform.replace_gpu_with_cpu()
        else:
            stub = mock.Mock(**runpy.run_path(STUB_DIRECTORY / "spaces.py"))
            patch.setitem(sys.modules, "spaces", stub)
            patch.setattr("ppc.jobs.zero_gpu.GPU", torch.device("cpu"))
        from ppc.jobs import zero_gpu

        compute.get_model(model_name), compute.get_classifier()
        zero_gpu.load_gpu_models([model_name])
        patch.setattr(torch.cuda, "is_available", lambda: True)
        yield scheduler


@pytest.fixture
def scheduler(platform):
    platform.reset()
    return platform


@pytest.fixture
def start_job(scheduler, store):
    def start(function, *arguments, is_preview=False, **options):
        """Return the job, and the stream of its updates."""
        (job := (policy := AccessPolicy(is_public=False)).create_job(None)).is_preview = is_preview
        return job, policy.runner.stream_job(job, lambda job: function(job, *arguments, **options))

    return start


@pytest.fixture
def compress(start_job, model_name):
    def compress(text=PROMPT, steps=5, **options):
        return start_job(run_compression, model_name, text, 4, "embedding", steps=steps, **options)

    return compress


def wait_for_stage(updates, prefix):
    return next(update for update in updates if update.stage.startswith(prefix))


def test_training_uses_the_gpu_then_the_cpu_then_the_gpu_again(compress, scheduler, store):
    for seed, quota_seconds in enumerate([120, 0, 120]):
        scheduler.quota_seconds = quota_seconds
        *updates, final = compress(seed=seed)[1]
        assert load_soft_prompt(store.get_run(final.result.id)).fidelity is not None
        assert any("on the CPU" in update.stage for update in updates) == (quota_seconds == 0)
    assert list(compress(seed=0)[1])[-1].stage == "From History"
    assert scheduler.decisions == ["granted", "refused", "granted"]


@restartable
def run_adam_step(job):
    job.start(None, "training", gpu_seconds=30)
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    torch.optim.Adam([weight], lr=0.5).step()
    return round(weight.item(), 1)


def test_an_optimizer_steps_without_quota(start_job, scheduler):
    scheduler.quota_seconds = 0
    assert list(start_job(run_adam_step)[1])[-1].result == 0.5


def test_previews_and_generation_use_no_quota_unless_the_model_is_large(
    start_job, scheduler, model_name
):
    def get_result(*arguments, **options):
        final = list(start_job(*arguments, **options)[1])[-1]
        assert not final.error
        return final.result

    compute.get_model(model_name).cache.clear()  # so that the sensitivities need a backward pass
    for is_preview in True, False:
        options = {"effort": "instant", "details": True, "is_preview": is_preview}
        soft = load_soft_prompt(get_result(run_compression, model_name, PROMPT, 2, **options))
    pairs, texts = resources.select_pair_texts(["cats"]), []
    settings = SteeringSettings(model_name, "So", pairs, DEFAULT_RULE, 16, None, "", SAMPLING)
    for large_models, decisions in ([], []), ([model_name], ["granted"]):
        with mock.patch.object(inspection, "LARGE_MODELS", large_models):
            get_result(run_steering, settings, SteeringControl())
            run = get_result(inspection.run_comparison, model_name, soft, "So", SAMPLING)
        texts.append(run.result.hard)
        assert scheduler.decisions == decisions
    assert texts[0] == texts[1]


def test_an_evaluation_stores_its_shards_and_loads_nothing(start_job, scheduler, store, model_name):
    evaluation = EvaluationRequest(model_name, ["So", "We"], [UNSTEERED], SAMPLING, samples=2)
    scheduler.is_worker_idle = False
    with mock.patch("ppc.jobs.compute._load_cached_classifier", side_effect=AssertionError):
        *updates, final = start_job(run_evaluation, replace(evaluation, judge=model_name))[1]
    assert scheduler.decisions == ["granted"]
    assert not any("on the CPU" in update.stage for update in updates)
    assert store.get_run(final.run.id).result.points[0].opening_count == 2


def test_stop_and_input_errors_cross_the_process_boundary(compress, scheduler, store):
    job, updates = compress(steps=100_000)
    wait_for_stage(updates, "Fitting")
    job.is_stopped = True
    assert store.get_run(list(updates)[-1].result.id).result.step < 100_000
    assert "Choose n from 1 to 2" in list(compress("abc")[1])[-1].error
    assert scheduler.decisions == ["granted", "granted"]


def test_closing_a_job_releases_the_gpu(compress, scheduler):
    wait_for_stage(updates := compress(steps=100_000)[1], "Fitting")
    scheduler.released.clear()
    updates.close()
    assert scheduler.released.wait(60)


def test_a_revoked_gpu_moves_the_job_to_the_cpu(compress, scheduler):
    job, updates = compress(steps=100_000)
    wait_for_stage(updates, "Fitting")
    os.kill(scheduler.worker_pid, signal.SIGKILL)
    wait_for_stage(updates, "Fitting (on the CPU")
    job.is_stopped = True
    assert list(updates)[-1].result.files


@pytest.mark.skipif(not HAS_SPACES, reason="tests the hooks that `spaces` puts into Gradio")
def test_the_server_charges_the_visitor_and_outlasts_the_quota(scheduler, model_name, tmp_path):
    environment = {"SPACE_ID": "a/b", "PPC_MODEL": model_name}
    with (
        mock.patch.object(browser, "APP_PATH", STUB_DIRECTORY / "zero_gpu_platform.py"),
        browser.run_server(tmp_path / "db", **environment) as url,
    ):
        client = Client(url, headers={"X-IP-Token": "e30.e30.e30"}, verbose=False)
        for n, scheduler.quota_seconds in (4, 120), (5, 0):
            run, path = client.predict(PROMPT, n=n, api_name="/compress")
            assert ppc.SoftPrompt.load(path).n == n
        client.predict("You", max_new_tokens=3, api_name="/steer")
        client.predict(run["id"], max_new_tokens=3, api_name="/compare")
        assert len(client.predict(api_name="/history")) == 4
    assert scheduler.decisions == ["granted", "refused"]
    assert scheduler.tokens == ["e30.e30.e30"] * 2
