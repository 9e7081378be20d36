"""`run_job`: validate a request, look it up in the cache, execute it and save its run."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from msgspec import to_builtins

from ppc.errors import StoreError
from ppc.storage.records import Run
from ppc.storage.run_store import RunStore

if TYPE_CHECKING:
    from ppc.engine import Model
    from ppc.prompting.soft_prompt import SoftPrompt


class JobStage(StrEnum):
    LOADING = "Loading the model"
    STARTING = "Waiting for a worker"
    GENERATING = "Writing"
    PAUSED = "Paused"
    STOPPED = "Stopped"
    DONE = "Done"
    CACHED = "From History"
    SAVED = "Saved in History"


@dataclass(frozen=True)
class JobUpdate:
    """A snapshot of a job's run. `stage` is a `JobStage` or other display text."""

    run: Run
    stage: str
    done: float = 0.0
    seconds_left: float | None = None
    final: bool = False
    warning: str = ""


@dataclass
class JobControl:
    """Mutable state that another thread sets while a job runs."""

    stopped: bool = False
    paused: bool = False
    requested_steps: int = 0  # tokens to generate while paused
    omegas: dict[str, float] = field(default_factory=dict)  # by pair; the rule's default if absent


type Job = Generator[JobUpdate, None, None]  # closing it cancels the work
type Execution = Generator[JobUpdate, None, Run | None]
type Executor = Callable[[JobRequest, Run, Model, JobContext], Execution]


@dataclass(frozen=True)
class JobContext:
    store: RunStore = field(default_factory=RunStore)
    control: JobControl = field(default_factory=JobControl)
    executor: Executor | None = None  # replaces `JobRequest.execute`, to run it in another process
    is_preview: bool = False  # a preview neither reads the cache nor is saved


@dataclass(frozen=True)
class JobRequest(ABC):
    model: str

    @abstractmethod
    def create_run(self) -> Run:
        """Validate what needs no model, and return a run with its settings and an empty result."""

    @abstractmethod
    def execute(self, run: Run, model: "Model", context: JobContext) -> Execution:
        """Yield progress. Return the run to save, or None after yielding a final update."""

    def get_cache_inputs(self) -> list[object] | None:
        """Return the inputs other than the settings and the model. None disables caching."""
        return None

    def get_search_texts(self, run: Run) -> list[str]:
        return [run.settings.text]


def run_job(request: JobRequest, context: JobContext) -> Job:
    """Yield the job's updates. The last one is `final`."""
    run = request.create_run()
    yield JobUpdate(run, JobStage.LOADING)
    from ppc.jobs.compute import get_model  # the CLI imports this module without torch

    model, inputs = get_model(request.model), request.get_cache_inputs()
    execute = context.executor or type(request).execute
    cache_key = cached_run = None
    if inputs is not None and not context.is_preview:
        cache_key = compute_cache_key(run, [model], inputs)
        with suppress(StoreError):  # the job can still run, and saving it reports the error
            cached_run = context.store.find_cached_run(cache_key)
    if cached_run:
        yield JobUpdate(cached_run, JobStage.CACHED, 1, final=True)
    elif finished_run := (yield from execute(request, run, model, context)):
        cache_key = None if context.control.stopped else cache_key
        if context.is_preview:
            yield JobUpdate(finished_run, JobStage.DONE, 1, final=True)
        else:
            yield save_run(request, finished_run, context.store, cache_key)


def save_run(
    request: JobRequest, run: Run, store: RunStore, cache_key: str | None = None
) -> JobUpdate:
    """Return the final update. It carries the run even if saving fails."""
    try:
        store.add_run(run, request.get_search_texts(run), cache_key)
    except StoreError as error:
        warning = f"This run was not saved. {error}"
        return JobUpdate(run, JobStage.DONE, 1, final=True, warning=warning)
    return JobUpdate(run, JobStage.SAVED, 1, final=True)


def compute_cache_key(run: Run, models: list["Model"], inputs: list[object]) -> str:
    """Hash the settings of `run`, each model's weights and chat template, and `inputs`."""
    identities = [(model.fingerprint, model.chat_template) for model in models]
    builtins = to_builtins([run.kind, run.settings, identities, inputs])
    return hashlib.sha256(json.dumps(builtins, sort_keys=True).encode()).hexdigest()


def get_content_identity(prompt: "SoftPrompt | str") -> object:
    """Return a cache input for text or a soft prompt. No text can equal a soft prompt's."""
    return prompt if isinstance(prompt, str) else [prompt.content_hash]
