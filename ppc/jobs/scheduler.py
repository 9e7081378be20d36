"""The compute thread, on which every job of a server runs as a greenlet.

Each computing thread starts its own OpenMP team, and teams that outnumber the cores slow each
other. So the jobs share one thread, and switch at `sleep`. A job that has had its turn requeues
behind a delay that grows with the time it has used, so a new preview overtakes a long job and no
job starves. Outside a task, as in the CLI, these functions simply block.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial

from greenlet import getcurrent, greenlet

from ppc.progress import checkpoint

TURN_SECONDS = 0.1
DELAY_FACTOR, MAX_DELAY_SECONDS = 10, 30.0  # well above one round of turns in a full queue
POLL_SECONDS = 0.005


class Task(greenlet):
    rank = wake_time = used_seconds = turn_seconds = min_delay = 0.0

    def requeue(self) -> None:
        delay = max(min(DELAY_FACTOR * self.used_seconds, MAX_DELAY_SECONDS), self.min_delay)
        self.rank, self.turn_seconds = time.monotonic() + delay, 0.0


class Scheduler:
    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._submitted: list[Callable[[], object]] = []
        self._has_submitted, self._start_once = threading.Event(), threading.Lock()

    def submit(self, function: Callable[[], object]) -> None:
        self._submitted.append(function)
        self._has_submitted.set()
        if self._start_once.acquire(blocking=False):
            threading.Thread(target=self._run_tasks, name="ppc-compute", daemon=True).start()

    def _run_tasks(self) -> None:
        while True:
            self._has_submitted.clear()
            while self._submitted:  # a greenlet belongs to the thread that creates it
                self._tasks.append(Task(self._submitted.pop(0)))
            now = time.monotonic()
            if ready_tasks := [task for task in self._tasks if task.wake_time <= now]:
                (task := min(ready_tasks, key=lambda task: task.rank)).switch()
                task.used_seconds += (seconds := time.monotonic() - now)
                task.turn_seconds += seconds
                if task.dead:
                    self._tasks.remove(task)
                elif task.turn_seconds >= TURN_SECONDS:
                    task.requeue()
            else:
                delays = (task.wake_time - now for task in self._tasks)
                self._has_submitted.wait(min(delays, default=None))


_schedulers = [Scheduler()]
if sys.platform != "win32":  # a forked process can neither run nor free its parent's greenlets
    os.register_at_fork(after_in_child=lambda: _schedulers.append(Scheduler()))


def submit_task[T](function: Callable[[], T]) -> Future[T]:
    """Run `function` on the compute thread, with the caller's context variables."""

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    future: Future[T] = Future()
    _schedulers[-1].submit(partial(copy_context().run, run_function))
    return future


def sleep(seconds: float) -> None:
    """Let other tasks run, for at least `seconds`."""
    if isinstance(task := getcurrent(), Task) and task.parent is not None:
        task.wake_time = time.monotonic() + seconds
        task.parent.switch()
    else:
        time.sleep(seconds)


def reset_priority(is_background: bool) -> None:
    """Schedule the current task as a new one or, if `is_background`, after all others."""
    if isinstance(task := getcurrent(), Task):
        task.used_seconds, task.min_delay = 0.0, is_background * (MAX_DELAY_SECONDS + 1)
        task.requeue()


def call_in_thread[T](function: Callable[..., T], *arguments: object) -> T:
    """Call a `function` that may block, as on a download or a lock, while other tasks run."""
    if not isinstance(getcurrent(), Task):
        return function(*arguments)
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(copy_context().run, function, *arguments)
        wait([future], POLL_SECONDS)  # a short call does not cost the task its turn
        while not future.done():
            sleep(POLL_SECONDS)
    checkpoint()  # a job that was cancelled meanwhile must not act on the result, or on an error
    return future.result()
