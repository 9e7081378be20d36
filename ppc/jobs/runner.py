"""A server's job runner: its queues, cancellation, and the throttled stream of a job's updates."""

import logging
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from functools import partial

from ppc.errors import InputError
from ppc.jobs import scheduler
from ppc.jobs.job import Job, JobCancelledError, JobFunction, JobStage, JobStoppedError, JobUpdate
from ppc.progress import checkpoint, observe

POLL_SECONDS = 0.05
HEARTBEAT_SECONDS = 1.0  # a server notices that a client has gone only when its stream yields
INTERNAL_ERROR = "Internal error in ppc. The server's log has the traceback."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobQueue:
    """A few jobs run, more wait in order, and the rest are rejected."""

    max_running: int
    max_waiting: int
    max_per_owner: int  # counts neither the local user's jobs nor those that are ending
    is_background: bool = False  # its jobs give the compute thread to those of other queues
    jobs: list[Job] = field(default_factory=list)  # only the compute thread changes it

    def add_job(self, job: Job) -> None:
        owners = [
            each.store.owner for each in self.jobs if not (each.is_stopped or each.is_cancelled)
        ]
        if job.store.owner and owners.count(job.store.owner) >= self.max_per_owner:
            raise InputError(
                f"The server is busy with {self.max_per_owner} of your jobs. "
                "Stop one, or wait for it."
            )
        if len(self.jobs) >= self.max_running + self.max_waiting:
            raise InputError("The server is busy. Please try again in a minute.")
        self.jobs.append(job)


def create_queues() -> dict[str, JobQueue]:
    return {
        "training": JobQueue(max_running=2, max_waiting=10, max_per_owner=2),
        "generation": JobQueue(max_running=12, max_waiting=48, max_per_owner=3),
        "preview": JobQueue(max_running=24, max_waiting=48, max_per_owner=4),
        "background": JobQueue(max_running=4, max_waiting=96, max_per_owner=4, is_background=True),
    }


@dataclass(frozen=True)
class JobRunner:
    queues: dict[str, JobQueue] = field(default_factory=create_queues)
    _queue_by_job: dict[Job, JobQueue] = field(default_factory=dict)

    def stream_job(self, job: Job, function: JobFunction) -> Generator[JobUpdate, None, None]:
        """Run `function(job)` on the compute thread, and yield its latest update until the last.

        A new stage is yielded at once, and other updates every `job.update_seconds` for each
        running job of the queue, since rendering competes with the model. Closing cancels the job.
        """
        is_due, update, yield_time = threading.Event(), job.update, time.monotonic()
        scheduler.submit_task(partial(self._run_job, job, function, is_due))
        try:
            while not update.is_final:
                queue = self._queue_by_job.get(job)
                running_count = len(queue.jobs[: queue.max_running]) if queue else 1
                is_due.wait(job.update_seconds * running_count or HEARTBEAT_SECONDS)
                is_due.clear()
                if job.update != update or time.monotonic() > yield_time + HEARTBEAT_SECONDS:
                    yield (update := job.update)
                    yield_time = time.monotonic()
        finally:
            job.is_cancelled |= not update.is_final

    def _run_job(self, job: Job, function: JobFunction, is_due: threading.Event) -> None:
        stage, is_unwinding = "", False

        def handle_checkpoint(update: JobUpdate | None) -> None:
            nonlocal stage, is_unwinding
            if update and (update.stage != stage or not job.update_seconds):
                stage = update.stage
                is_due.set()
            scheduler.sleep(0)
            if job.is_cancelled and not is_unwinding:
                is_unwinding = True
                raise JobCancelledError

        job.wait_in_queue = partial(self._wait_in_queue, job)
        try:
            with observe(handle_checkpoint):
                checkpoint()
                result = function(job)
            update = replace(job.update, result=result)
        except (JobStoppedError, JobCancelledError):
            update = JobUpdate(stage=JobStage.STOPPED)
        except InputError as error:
            update = JobUpdate(error=str(error))
        except BaseException:
            logger.exception("A job failed")
            update = JobUpdate(error=INTERNAL_ERROR)
        self._leave_queue(job)
        job.update, job.wait_in_queue = replace(update, is_final=True), None
        is_due.set()

    def _wait_in_queue(self, job: Job, name: str) -> None:
        if (queue := self.queues[name]) is not self._queue_by_job.get(job):
            self._leave_queue(job)
            queue.add_job(job)
            self._queue_by_job[job] = queue
        while (position := queue.jobs.index(job) + 1 - queue.max_running) > 0:
            job.report(job.update.run, f"Waiting for other jobs; yours is number {position}")
            job.raise_if_stopped()
            scheduler.sleep(POLL_SECONDS)
        scheduler.reset_priority(queue.is_background)

    def _leave_queue(self, job: Job) -> None:
        if queue := self._queue_by_job.pop(job, None):
            queue.jobs.remove(job)
