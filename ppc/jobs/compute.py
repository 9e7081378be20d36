"""The model cache and the compute thread."""

import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

from greenlet import getcurrent, greenlet
from transformers.utils import logging

from ppc.config import DEFAULT_LABEL, DEFAULT_SCORER
from ppc.engine import Model, load_model
from ppc.evaluation.classifier import TextClassifier
from ppc.jobs.scheduler import StepScheduler
from ppc.progress import observe

# Each computing thread starts its own OpenMP team, and teams that outnumber the cores slow each
# other. So all jobs interleave short steps on one thread.
_scheduler = StepScheduler()
_load_cached_model = lru_cache(maxsize=3)(load_model)  # a base model, a context model and a judge
_load_cached_classifier = lru_cache(maxsize=2)(TextClassifier.load)
_load_locks: dict[str, threading.Lock] = {}
_preloaded: dict[tuple[str, ...], Any] = {}

logging.disable_progress_bar()


def _reset_after_fork() -> None:
    """A forked process has none of its parent's threads, and would wait for them forever."""
    global _scheduler
    _scheduler = StepScheduler()
    _load_locks.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)


def use_preloaded(models: Mapping[tuple[str, ...], Model | TextClassifier]) -> None:
    """Make `get_model` and `get_classifier` return `models`, whose keys are their arguments."""
    _preloaded.update(models)


def get_model(name: str) -> Model:
    return _call_loader(_load_cached_model, name)


def get_classifier(name: str = DEFAULT_SCORER, label: str = DEFAULT_LABEL) -> TextClassifier:
    return _call_loader(_load_cached_classifier, name, label)


def _call_loader[T](loader: Callable[..., T], name: str, *arguments: str) -> T:
    """Load on a temporary thread, so that a download blocks no job and leaves no OpenMP team."""
    if preloaded := _preloaded.get((name, *arguments)):
        return preloaded
    with _load_locks.setdefault(name, threading.Lock()), ThreadPoolExecutor(1) as thread:
        return thread.submit(loader, name, *arguments).result()


def call_on_compute_thread[T](function: Callable[..., T], *arguments: object) -> T:
    return _scheduler.run_step(partial(function, *arguments))


def iterate_on_compute_thread[T](iterable: Iterable[T]) -> Iterator[T]:
    """Compute each item on the compute thread. `iterable` must not yield None."""
    iterator = iter(iterable)
    while (item := call_on_compute_thread(next, iterator, None)) is not None:
        yield item


def iterate_checkpoints[T](function: Callable[[], T]) -> Generator[Any, bool | None, T]:
    """Run `function` on the compute thread, yield each checkpoint's update, and return its result.

    A value that is sent to the generator is the result of that checkpoint.
    """

    def run_function() -> T:
        with observe(lambda update: getcurrent().parent.switch(update)):  # type: ignore[union-attr]
            return function()

    task = call_on_compute_thread(greenlet, run_function)
    value = call_on_compute_thread(task.switch)
    while not task.dead:
        value = call_on_compute_thread(task.switch, (yield value))
    return value


class CheckpointIterator[T]:
    """Iterating calls `function` and yields its checkpoints' updates, and then sets `result`."""

    result: T

    def __init__(self, function: Callable[..., T], *arguments: object, **options: object) -> None:
        self._function = partial(function, *arguments, **options)

    def __iter__(self) -> Iterator[Any]:
        def run_function() -> None:
            with observe(lambda update: getcurrent().parent.switch(update or 0.0)):  # type: ignore[union-attr]
                self.result = self._function()

        task = greenlet(run_function)
        while (update := task.switch()) is not None:
            yield update
