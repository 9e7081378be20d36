"""Run a job's function in a forked worker, while its store and its flags stay in the parent.

The worker connects to the parent's socket, sends one message at a time, and waits for each reply.
Messages use plain pickle, because multiprocessing's would share a tensor's memory with a process
that may have exited.
"""

import gc
import logging
import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from ppc.errors import InputError
from ppc.jobs.job import Job, JobFunction, JobStage, JobStoppedError, JobUpdate
from ppc.jobs.runner import JobRunner
from ppc.storage.run_store import RunStore

POLL_SECONDS = 0.1
CONNECTION_ERRORS = EOFError, OSError, pickle.UnpicklingError

logger = logging.getLogger(__name__)


class WorkerError(Exception):
    """The worker did not start, or ended before its job did."""


def call_in_worker(
    start_worker: Callable[[str], object], job: Job, function: JobFunction, stage_suffix: str = ""
) -> Any:
    """`start_worker(address)` must call `serve_job(address)` in a new process, and wait for it."""
    with _accept_worker(start_worker, job) as connection:
        try:
            reader, reply = connection.makefile("rb"), cast(Any, (function, job.limits))
            while True:
                connection.sendall(pickle.dumps(reply))
                if not isinstance(message := pickle.load(reader), JobUpdate):
                    reply = _call_store(job.store, *message)
                elif message.is_final:
                    break
                else:
                    reply = job.publish(replace(message, stage=message.stage + stage_suffix))
        except CONNECTION_ERRORS:
            raise WorkerError from None
        finally:
            with suppress(OSError):  # later workers inherit the socket, so closing it is not enough
                connection.shutdown(socket.SHUT_RDWR)
    if message.error:
        raise InputError(message.error)
    if message.stage == JobStage.STOPPED:
        raise JobStoppedError
    job.publish(replace(message, is_final=False))
    return message.result


def _accept_worker(start_worker: Callable[[str], object], job: Job) -> socket.socket:
    def run_worker() -> None:
        try:
            start_worker(address)
        except Exception as error:  # each release of `spaces` has other types for a refusal
            logger.warning("A worker failed: %r", error)

    with TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := str(Path(directory, "socket")))
        listener.listen()
        listener.settimeout(POLL_SECONDS)
        thread = threading.Thread(target=copy_context().run, args=[run_worker], daemon=True)
        thread.start()
        while thread.is_alive():
            with suppress(TimeoutError):
                return listener.accept()[0]
            job.report(job.update.run, "Waiting for a worker")
            job.raise_if_stopped()
    raise WorkerError


def _call_store(store: RunStore, method: str, arguments: tuple[object, ...]) -> object:
    try:
        result = getattr(store, method)(*arguments)
        return list(result) if isinstance(result, Iterator) else result
    except InputError as error:
        return error


class _Parent:
    """Has the methods of the parent's RunStore. SQLite's locks are not valid after a fork."""

    owner = ""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lock = connection, threading.Lock()
        self.reader = connection.makefile("rb")

    def send_message(self, message: object) -> Any:
        """Return the parent's reply, or raise it if it is an exception."""
        with self._lock:
            self._connection.sendall(pickle.dumps(message))
            reply = pickle.load(self.reader)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def __getattr__(self, method: str) -> Callable[..., object]:
        return lambda *arguments: self.send_message((method, arguments))


def serve_job(address: str) -> None:
    """Run the parent's job, until it ends or the parent disconnects."""
    gc.freeze()  # collecting the parent's garbage would run the cleanup of its other jobs
    with suppress(*CONNECTION_ERRORS), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        function, limits = pickle.load((parent := _Parent(connection)).reader)
        job = Job(cast(RunStore, parent), limits)
        with closing(JobRunner().stream_job(job, function)) as updates:
            for update in updates:
                job.is_stopped = parent.send_message(update)
