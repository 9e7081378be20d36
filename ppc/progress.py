"""Progress and cancellation of long computations.

Numerical code is plain functions that call `checkpoint` between short steps. A caller that wants to
show progress, stop the work or interleave it with other work installs a callback with `observe`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

_observer: ContextVar[Callable[[Any], object] | None] = ContextVar("observer", default=None)


@dataclass(frozen=True)
class Progress:
    """The state of a compression. A fidelity is None until it is measured."""

    stage: Literal["sampling", "fitting", "checking"] = "sampling"
    step: int = 0
    steps: int = 0
    fidelity: float | None = None
    truncation_fidelity: float | None = None
    done: float = 0  # the completed fraction of the job
    seconds: float = 0
    curve: list[tuple[int, float]] = field(default_factory=list)  # (step, fidelity)

    @property
    def seconds_left(self) -> float | None:
        return self.seconds * (1 - self.done) / self.done if self.done > 0.02 else None


def checkpoint(update: object = None) -> bool:
    """Pass `update` to the observer, and return True if the work should end with what it has.

    The observer may raise to cancel the work, or switch to another job. So a checkpoint must not
    be inside a change of grad mode, a lock or a CUDA graph capture.
    """
    observer = _observer.get()
    return bool(observer and observer(update))


@contextmanager
def observe(callback: Callable[[Any], object]) -> Iterator[None]:
    """Send this block's checkpoints to `callback`, whose own go to the enclosing observer."""
    outer = _observer.get()

    def call_with_outer_observer(update: object) -> object:
        token = _observer.set(outer)
        try:
            return callback(update)
        finally:
            _observer.reset(token)

    token = _observer.set(call_with_outer_observer)
    try:
        yield
    finally:
        _observer.reset(token)
