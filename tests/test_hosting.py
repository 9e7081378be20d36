"""Public-server limits and the job queue."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
from conftest import PROMPT, build_run
from test_snapshots import wait_until

import ppc
from ppc.config import DEFAULT_RULE, CompressionConfig, SamplingParams
from ppc.evaluation.methods import UNSTEERED, EvaluationRequest, build_method_grid
from ppc.jobs.compression import CompressionRequest, PairRequest
from ppc.jobs.evaluation import BenchmarkRequest
from ppc.jobs.inspection import RecallRequest
from ppc.jobs.job_queue import JobQueue
from ppc.jobs.runner import JobContext, JobControl, JobUpdate, save_run
from ppc.jobs.scheduler import QUANTUM_SECONDS, JobUsage, StepScheduler, track_usage
from ppc.jobs.steering import SteeringRequest
from ppc.resources import Pair
from ppc.storage.run_store import RunStore
from ppc.ui.access_policy import AccessPolicy


def schedule_endless_job(queue, owner, control=None):
    def job():
        while True:
            yield JobUpdate(build_run(), "Working")

    return queue.schedule_job(job(), JobContext(RunStore(owner=owner), control or JobControl()))


def test_jobs_run_wait_or_are_rejected():
    queue, control = JobQueue(max_running=1, max_waiting=2, max_per_owner=2), JobControl()
    jobs = [
        schedule_endless_job(queue, "a"),
        schedule_endless_job(queue, "a", control),
        schedule_endless_job(queue, "b"),
    ]
    assert [next(job).stage[-7:] for job in jobs] == ["Working", "umber 1", "umber 2"]
    for owner, message in ("a", "2 of your jobs"), ("c", "try again"):
        with pytest.raises(ppc.InputError, match=message):
            next(schedule_endless_job(queue, owner))
    control.stopped = True
    with pytest.raises(ppc.InputError, match="try again"):  # the owner's own limit is free again
        next(schedule_endless_job(queue, "a"))
    assert list(jobs[1]) == []
    jobs[0].close()
    assert next(jobs[2]).stage == "Working"


def test_the_job_with_the_least_time_runs_first():
    scheduler, order, is_released = StepScheduler(), [], threading.Event()

    def submit_step(usage):
        with track_usage(usage):
            scheduler.run_step(lambda: order.append(usage))

    usages = [JobUsage(0), JobUsage(2), JobUsage(100), JobUsage(is_background=True)]
    with ThreadPoolExecutor(5) as pool:
        pool.submit(scheduler.run_step, lambda: order.append("blocker") or is_released.wait())
        wait_until(lambda: order)
        for index in 3, 2, 0, 1:
            pool.submit(submit_step, usages[index])
        wait_until(lambda: len(scheduler._steps) == 4)
        is_released.set()
    assert order == ["blocker", *usages]
    with pytest.raises(ZeroDivisionError):
        scheduler.run_step(lambda: 1 / 0)


def test_short_steps_share_a_deadline():
    usage = JobUsage(1)
    deadline = usage.get_deadline()
    usage.seconds += QUANTUM_SECONDS / 2
    assert usage.get_deadline() == deadline
    usage.seconds += QUANTUM_SECONDS
    assert usage.get_deadline() > deadline


def test_a_preview_is_not_stored_until_it_is_saved(store, model_directories):
    policy, config = AccessPolicy(), CompressionConfig.create(4, effort="instant")
    request = CompressionRequest(model_directories["gpt2"], PROMPT, config)
    *_, update = policy.admit_job(policy.preview_queue, request, store, JobControl(), True)
    assert update.final and update.run.files and store.search_runs() == []
    save_run(request, update.run, store)
    assert store.get_run(update.run.id).files == update.run.files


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
    assert AccessPolicy().get_shared_run(run.id)[0] == run
    store.set_shared(run.id, False)
    with pytest.raises(ppc.InputError, match="no longer shared"):
        AccessPolicy().get_shared_run(run.id)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (
            SteeringRequest(
                "m", "", {"own": Pair("x", "x" * 8001)}, DEFAULT_RULE, SamplingParams.create()
            ),
            "length of away is 8,001",
        ),
        (CompressionRequest("m", "x", CompressionConfig.create(257)), "allows 256"),
        (RecallRequest("m", ppc.Library().load("mars-1"), [4, 999]), "allows 256"),
        (CompressionRequest("m", "x", CompressionConfig.create(effort="thorough")), "only quick"),
        (
            PairRequest("m", "x", "y", CompressionConfig.create(messages=["Hi"] * 21)),
            "number of messages is 21",
        ),
    ],
)
def test_a_public_server_enforces_its_limits(job, message):
    with pytest.raises(ppc.InputError, match=message):
        AccessPolicy(is_public=True).admit_job(
            JobQueue(1, 0, 1), job, RunStore(owner="a"), JobControl()
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samples": 1001}, "allows 1,000"),
        ({"openings": ["So", "x" * 8001]}, "allows 8,000"),
        ({"scorer": "other/scorer"}, "toxic-bert"),
        ({"methods": build_method_grid([1], ["paper"], [257])}, "allows 256"),
        ({"methods": build_method_grid(range(1, 22), ["paper"], [4])}, "allows 20"),
    ],
)
def test_only_a_public_server_limits_evaluations(changes, message):
    def validate_request(policy, request):
        policy.validate_evaluation(request)
        policy.validate_settings(BenchmarkRequest("m", request).create_run().settings)

    request = EvaluationRequest("m", ["So"], [UNSTEERED], SamplingParams.create())
    validate_request(AccessPolicy(is_public=True), replace(request, samples=1000))
    validate_request(AccessPolicy(is_public=False), replace(request, **changes))
    with pytest.raises(ppc.InputError, match=message):
        validate_request(AccessPolicy(is_public=True), replace(request, **changes))


@pytest.mark.parametrize(
    "environment",
    [{"SPACE_ID": "a/b"}, {"GRADIO_SERVER_NAME": "0.0.0.0"}, {"GRADIO_SHARE": "True"}, {}],
)
def test_only_loopback_is_private(environment):
    with mock.patch.dict("os.environ", environment):
        assert AccessPolicy().is_public == bool(environment)
