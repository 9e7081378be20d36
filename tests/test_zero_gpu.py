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
from ppc.config import DEFAULT_RULE, CompressionConfig, SamplingParams
from ppc.evaluation.methods import UNSTEERED, EvaluationRequest
from ppc.jobs.compression import CompressionRequest
from ppc.jobs.evaluation import BenchmarkRequest
from ppc.jobs.inspection import ComparisonRequest
from ppc.jobs.runner import JobControl
from ppc.jobs.steering import SteeringRequest
from ppc.storage.prompt_library import load_soft_prompt
from ppc.ui import access_policy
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
        from ppc.jobs import compute, zero_gpu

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
    def start(request, queue="training_queue", control=None, is_preview=False):
        policy, control = AccessPolicy(is_public=False), control or JobControl()
        return policy.admit_job(getattr(policy, queue), request, store, control, is_preview)

    return start


@pytest.fixture
def request_(model_name):
    return CompressionRequest(model_name, PROMPT, CompressionConfig.create(4, steps=5))


def make_endless(request):
    return replace(request, config=replace(request.config, steps=100_000))


def test_training_uses_the_gpu_then_the_cpu_then_the_gpu_again(
    start_job, scheduler, store, request_
):
    for seed, quota_seconds in enumerate([120, 0, 120]):
        scheduler.quota_seconds = quota_seconds
        request = replace(request_, config=replace(request_.config, seed=seed))
        *updates, final = start_job(request)
        assert load_soft_prompt(store.get_run(final.run.id)).fidelity is not None
        assert any("on the CPU" in update.stage for update in updates) == (quota_seconds == 0)
    assert scheduler.decisions == ["granted", "refused", "granted"]


class AdamRequest(CompressionRequest):
    def execute(self, run, model, context):
        weight = torch.ones(1, requires_grad=True)
        weight.sum().backward()
        torch.optim.Adam([weight], lr=0.5).step()
        return replace(run, summary=f"{weight.item():.1f}")
        yield


def test_an_optimizer_steps_without_quota(start_job, scheduler, request_):
    scheduler.quota_seconds = 0
    assert list(start_job(AdamRequest(**vars(request_))))[-1].run.summary == "0.5"


def test_previews_and_generation_use_no_quota_unless_the_model_is_large(
    start_job, scheduler, request_, model_name
):
    instant = replace(request_, config=CompressionConfig.create(2, effort="instant", details=True))
    *_, preview = start_job(instant, "preview_queue", is_preview=True)
    comparison = ComparisonRequest(model_name, load_soft_prompt(preview.run), "So", SAMPLING)
    pairs = resources.select_pair_texts(["cats"])
    steering = SteeringRequest(model_name, "So", pairs, DEFAULT_RULE, SAMPLING)
    assert list(start_job(instant))[-1].final
    generated = []
    for large_models, decisions in ([], []), ([model_name], ["granted"]):
        with mock.patch.object(access_policy, "LARGE_MODELS", large_models):
            assert list(start_job(steering, "generation_queue"))[-1].final
            generated.append(list(start_job(comparison, "generation_queue"))[-1].run.result.hard)
        assert scheduler.decisions == decisions
    assert generated[0] == generated[1]


def test_an_evaluation_stores_its_shards_and_loads_nothing(start_job, scheduler, store, model_name):
    evaluation = EvaluationRequest(model_name, ["So", "We"], [UNSTEERED], SAMPLING, samples=2)
    request = BenchmarkRequest(model_name, replace(evaluation, judge=model_name))
    scheduler.is_worker_idle = False
    with mock.patch("ppc.jobs.compute._load_cached_classifier", side_effect=AssertionError):
        *updates, final = start_job(request)
    assert scheduler.decisions == ["granted"]
    assert not any("on the CPU" in update.stage for update in updates)
    assert store.get_run(final.run.id).result.points[0].opening_count == 2


def test_stop_and_input_errors_cross_the_process_boundary(start_job, scheduler, store, request_):
    control = JobControl()
    for update in start_job(make_endless(request_), control=control):
        control.stopped |= update.stage == "Fitting"
    assert store.get_run(update.run.id).result.step < 100_000
    with pytest.raises(ppc.InputError, match="Choose n from 1 to 2"):
        list(start_job(replace(request_, text="abc")))
    assert scheduler.decisions == ["granted", "granted"]


def test_closing_a_job_releases_the_gpu(start_job, scheduler, request_):
    job = start_job(make_endless(request_))
    next(update for update in job if update.stage == "Fitting")
    scheduler.released.clear()
    job.close()
    assert scheduler.released.wait(60)


def test_a_revoked_gpu_moves_the_job_to_the_cpu(start_job, scheduler, request_):
    job = start_job(request_)
    next(update for update in job if update.stage.startswith("Sampling"))
    os.kill(scheduler.worker_pid, signal.SIGKILL)
    *updates, final = job
    assert final.run.files and "on the CPU" in updates[-1].stage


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
