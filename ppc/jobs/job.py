"""`Job`: what the function of a run needs from the CLI or the server that calls it.

Such a function takes a job, applies `job.limits` to its inputs, calls `job.start`, computes with
`job.report` between steps, and returns `job.save_run(run)`.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate

from msgspec import to_builtins

from ppc.errors import StoreError
from ppc.jobs.limits import Limits
from ppc.jobs.scheduler import call_in_thread
from ppc.progress import checkpoint, observe
from ppc.storage.records import Run
from ppc.storage.run_store import RunStore

if TYPE_CHECKING:
    from ppc.engine import Model
    from ppc.prompting.soft_prompt import SoftPrompt

# ZeroGPU grants a request only if 1.5 times its seconds are left of the quota, which is 120 a day
# for an anonymous visitor. Only the time that is used counts against it.
SHORT_GPU_SECONDS, LONG_GPU_SECONDS = 30, 60


class JobStage(StrEnum):
    LOADING = "Loading the model"
    STARTING = "Starting"
    GENERATING = "Writing"
    PAUSED = "Paused"
    STOPPED = "Stopped before there was a result"
    DONE = "Done"
    CACHED = "From History"
    SAVED = "Saved in History"


@dataclass(frozen=True)
class JobUpdate:
    """A snapshot of a job. `stage` is a `JobStage` or other display text."""

    run: Run | None = None
    stage: str = ""
    done: float = 0.0
    seconds_left: float | None = None
    warning: str = ""
    is_final: bool = False  # the job's function has returned `result`, or raised `error`
    result: Any = None
    error: str = ""


@dataclass
class SteeringControl:
    """The values that another thread may change while a steering run generates."""

    omegas: dict[str, float] = field(default_factory=dict)  # by pair; the rule's default if absent
    token_seconds: float = 0.0  # the least time between tokens
    is_paused: bool = False
    requested_steps: int = 0  # tokens to generate while paused


class JobStoppedError(Exception):
    """The job was stopped before it had anything to keep."""


class JobCancelledError(BaseException):
    """Raised once by a JobRunner, at a cancelled job's next checkpoint."""


class GpuRequest(BaseException):
    """Unwinds a function that must start again in a worker. Its argument is the GPU seconds."""


type JobFunction = Callable[[Job], Any]


@dataclass(eq=False)
class Job:
    store: RunStore = field(default_factory=RunStore)
    limits: Limits = field(default_factory=Limits)
    is_preview: bool = False  # a preview neither reads the cache nor is saved
    run_in_worker: Callable[["Job", JobFunction, int], Any] | None = None  # set on ZeroGPU
    wait_in_queue: Callable[[str], None] | None = None  # set by a JobRunner
    update_seconds: float = 0.2  # the least time between streamed updates of one stage
    update: JobUpdate = JobUpdate()
    is_stopped: bool = False  # asks the job to end, and to keep its work so far
    is_cancelled: bool = False  # makes a JobRunner raise at the job's next checkpoint

    def load_model(self, name: object) -> "Model":
        from ppc.jobs.compute import get_model

        self.report(None, JobStage.LOADING)
        return get_model(self.limits.validate_model(name))

    def start(self, run: Run | None, queue: str, gpu_seconds: int = 0) -> None:
        """Wait for a turn in `queue`. A function with `gpu_seconds` must be `restartable`."""
        self.report(run, JobStage.STARTING)
        if self.wait_in_queue:
            self.wait_in_queue(queue)
        if gpu_seconds and self.run_in_worker and not self.is_preview:
            raise GpuRequest(gpu_seconds)

    def report(
        self, run: Run | None, stage: str, done: float = 0, seconds_left: float | None = None
    ) -> bool:
        """Publish the run so far, let other jobs run, and return `is_stopped`."""
        return self.publish(JobUpdate(run, stage, done, seconds_left))

    def publish(self, update: JobUpdate) -> bool:
        self.update = update
        return self.call_checkpoint(update)

    def call_checkpoint(self, update: JobUpdate | None = None) -> bool:
        if checkpoint(update):  # a job that runs inside another stops with it
            self.is_stopped = True
        return self.is_stopped

    def raise_if_stopped(self) -> None:
        if self.is_stopped:
            raise JobStoppedError

    def track(self, callback: Callable[[Any], object]) -> AbstractContextManager[None]:
        """Pass the block's checkpoint updates to `callback`, and `is_stopped` back to the block."""

        def handle_checkpoint(update: object) -> bool:
            self.call_checkpoint() if update is None else callback(update)
            return self.is_stopped

        return observe(handle_checkpoint)

    def find_cached_run(self, cache_key: str) -> Run | None:
        with suppress(StoreError):  # the job can still run, and saving it reports the error
            if not self.is_preview and (
                run := call_in_thread(self.store.find_cached_run, cache_key)
            ):
                self.report(run, JobStage.CACHED, 1)
                return run
        return None

    def save_run(self, run: Run, cache_key: str | None = None) -> Run:
        """Store `run`, unless this is a preview, and return it. A stopped run is not cached."""
        if self.is_preview:
            self.report(run, JobStage.DONE, 1)
        else:
            self.publish(save_run(self.store, run, None if self.is_stopped else cache_key))
        return run


def save_run(store: RunStore, run: Run, cache_key: str | None = None) -> JobUpdate:
    """Return an update that carries `run`, and a warning if it could not be stored."""
    try:
        call_in_thread(store.add_run, run, run.settings.list_search_texts(run.result), cache_key)
    except StoreError as error:
        return JobUpdate(run, JobStage.DONE, 1, warning=f"This run was not saved. {error}")
    return JobUpdate(run, JobStage.SAVED, 1)


def restartable[**P, T](
    function: Callable[Concatenate[Job, P], T],
) -> Callable[Concatenate[Job, P], T]:
    """Let `Job.start` call `function` again in a worker. Its arguments must be picklable."""

    @wraps(function)
    def call_function(job: Job, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(job, *args, **kwargs)
        except GpuRequest as request:
            (seconds,) = request.args
        assert job.run_in_worker
        return job.run_in_worker(job, partial(_call_with_job, call_function, args, kwargs), seconds)

    return call_function


def _call_with_job(function: Callable[..., Any], args: tuple, kwargs: dict, job: Job) -> Any:
    return function(job, *args, **kwargs)


def compute_cache_key(run: Run, models: list["Model"], inputs: list[object]) -> str:
    """Hash the settings of `run`, each model's weights and chat template, and `inputs`."""
    identities = [(model.fingerprint, model.chat_template) for model in models]
    builtins = to_builtins([run.kind, run.settings, identities, inputs])
    return hashlib.sha256(json.dumps(builtins, sort_keys=True).encode()).hexdigest()


def get_content_identity(prompt: "SoftPrompt | str") -> object:
    """Return a cache input for text or a soft prompt. No text can equal a soft prompt's."""
    return prompt if isinstance(prompt, str) else [prompt.content_hash]
