"""The compute thread, the queues, cancellation and the stream of updates."""

import threading
from contextlib import closing

import pytest
from test_snapshots import wait_until

import ppc
from ppc.jobs import scheduler
from ppc.jobs.job import Job, JobStage
from ppc.jobs.runner import INTERNAL_ERROR, JobQueue, JobRunner
from ppc.storage.run_store import RunStore


def work_until_stopped(job):
    job.start(None, "training")
    while not job.report(None, "Working"):
        scheduler.sleep(0.01)
    return "stopped"


def wait_for_stage(updates, suffix):
    return next(update for update in updates if update.stage.endswith(suffix) or update.is_final)


def test_jobs_run_wait_or_are_rejected():
    def start_job(owner):
        job = Job(RunStore(owner=owner))
        return job, runner.stream_job(job, work_until_stopped)

    runner = JobRunner({"training": JobQueue(max_running=1, max_waiting=2, max_per_owner=2)})
    jobs, streams = zip(*map(start_job, "aab"), strict=True)
    for updates, stage in zip(streams, ["Working", "number 1", "number 2"], strict=True):
        assert not wait_for_stage(updates, stage).is_final
    for owner, message in ("a", "2 of your jobs"), ("c", "try again"):
        assert message in list(start_job(owner)[1])[-1].error
    jobs[1].is_stopped = True
    assert list(streams[1])[-1].stage == JobStage.STOPPED
    streams[0].close()
    assert not wait_for_stage(streams[2], "Working").is_final
    jobs[2].is_stopped = True
    assert list(streams[2])[-1].result == "stopped" and runner.queues["training"].jobs == []


def test_a_new_task_runs_before_a_long_one_and_that_before_a_background_one():
    def create_task(name, used_seconds, is_background=False):
        def run_task():
            scheduler.reset_priority(is_background)
            scheduler.getcurrent().used_seconds = used_seconds
            scheduler.getcurrent().requeue()
            scheduler.sleep(0)
            order.append(name)

        return scheduler.submit_task(run_task)

    order, is_submitted = [], threading.Event()
    scheduler.submit_task(is_submitted.wait)
    futures = [create_task("background", 0, True), create_task("long", 100)]
    futures += [create_task("short", 2), create_task("new", 0)]
    is_submitted.set()
    assert [future.result(60) for future in futures] == [None] * 4
    assert order == ["new", "short", "long", "background"]


def test_a_blocking_call_does_not_stall_other_tasks():
    is_released = threading.Event()
    blocked = scheduler.submit_task(lambda: scheduler.call_in_thread(is_released.wait, 60))
    scheduler.submit_task(is_released.set)
    assert blocked.result() is True


def test_a_cancelled_job_may_use_checkpoints_to_clean_up():
    def work_and_clean_up(job):
        try:
            work_until_stopped(job)
        finally:
            job.report(None, "Saving")
            events.append("saved")

    events = []
    with closing(JobRunner().stream_job(Job(), work_and_clean_up)) as updates:
        wait_for_stage(updates, "Working")
    wait_until(lambda: events)


def test_a_stream_skips_updates_but_ends_with_the_last():
    def report_steps(job):
        for step in range(1, 1001):
            job.report(None, "Working", step / 1000)

    updates = list(JobRunner().stream_job(Job(update_seconds=60), report_steps))
    assert len(updates) <= 2 and (updates[-1].done, updates[-1].is_final) == (1, True)


@pytest.mark.parametrize(
    ("error", "expected"),
    [(ppc.InputError("Too long."), "Too long."), (KeyError(), INTERNAL_ERROR)],
)
def test_only_an_input_error_reaches_the_user(error, expected):
    def raise_error(job):
        raise error

    assert list(JobRunner().stream_job(Job(), raise_error))[-1].error == expected
