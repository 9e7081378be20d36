"""One thread that runs the steps of all jobs, and prefers the jobs that have had the least time.

A step's deadline is its arrival plus a multiple of the seconds that its job has used, and the
earliest deadline runs first. So a preview's first word overtakes a long job, which still
progresses. A background job always has the longest delay, so it runs mostly when no other does.
"""

import heapq
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

DELAY_FACTOR, MAX_DELAY_SECONDS = 10, 30.0  # well above one round of steps in a full queue
BACKGROUND_DELAY_SECONDS = MAX_DELAY_SECONDS + 1  # beside a long job, one quantum a second
QUANTUM_SECONDS = 0.1  # steps within it share a deadline, or a job of many short ones would starve
ANTICIPATION_SECONDS = 0.01  # a job submits its next step only after the last one has returned


@dataclass
class JobUsage:
    seconds: float = 0.0
    is_background: bool = False
    _deadline: float = field(default=0.0, init=False)
    _quantum_end: float = field(default=0.0, init=False)  # in used seconds

    def get_deadline(self) -> float:
        """Return the deadline of the job's next step, which is renewed after each quantum."""
        if self.seconds >= self._quantum_end:
            delay = min(DELAY_FACTOR * self.seconds, MAX_DELAY_SECONDS)
            delay = BACKGROUND_DELAY_SECONDS if self.is_background else delay
            self._deadline = time.monotonic() + delay
            self._quantum_end = self.seconds + QUANTUM_SECONDS
        return self._deadline


_current_usage: ContextVar[JobUsage] = ContextVar("usage")


@contextmanager
def track_usage(usage: JobUsage) -> Iterator[None]:
    """Add the time of this block's steps to `usage`. Any other step has no delay."""
    token = _current_usage.set(usage)
    try:
        yield
    finally:
        _current_usage.reset(token)


@dataclass(order=True)
class _Step:
    deadline: float
    function: Callable[[], Any] = field(compare=False)
    usage: JobUsage = field(compare=False)
    future: Future[Any] = field(compare=False, default_factory=Future)


class StepScheduler:
    def __init__(self) -> None:
        self._thread, self._condition = ThreadPoolExecutor(1, "ppc-compute"), threading.Condition()
        self._steps: list[_Step] = []
        self._last_usage = JobUsage(MAX_DELAY_SECONDS)

    def run_step[T](self, function: Callable[[], T]) -> T:
        usage = _current_usage.get(None) or JobUsage()
        with self._condition:
            heapq.heappush(self._steps, step := _Step(usage.get_deadline(), function, usage))
            self._condition.notify()
        self._thread.submit(self._run_earliest_step)
        return step.future.result()

    def _run_earliest_step(self) -> None:
        with self._condition:
            if self._last_usage.get_deadline() < self._steps[0].deadline:
                self._condition.wait(ANTICIPATION_SECONDS)
            step = heapq.heappop(self._steps)
        self._last_usage, start_time = step.usage, time.monotonic()
        try:
            result = step.function()
        except BaseException as error:
            step.future.set_exception(error)
        else:
            step.usage.seconds += time.monotonic() - start_time
            step.future.set_result(result)
