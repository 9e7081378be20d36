"""Progress of a long computation.

Long work is a generator that yields between short steps, so that its caller can report progress,
stop it, or interleave it with other jobs without threads.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

type Task[T] = Generator[float, None, T]
"""Yields the cost of each step, in units of one token's forward pass, and returns a T."""


@dataclass(frozen=True)
class Progress:
    """`fidelity` is the latest held-out estimate. It is None only while sampling."""

    stage: Literal["sampling", "fitting", "checking"] = "sampling"
    step: int = 0
    steps: int = 0
    fidelity: float | None = None
    truncation_fidelity: float | None = None
    done: float = 0  # the completed fraction of the job
    seconds: float = 0

    @property
    def seconds_left(self) -> float | None:
        return self.seconds * (1 - self.done) / self.done if self.done > 0.02 else None
