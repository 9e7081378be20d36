"""Execute a job in a forked worker, whose store and control stay in the parent.

The worker connects to the parent's socket, sends one message at a time, and waits for each reply.
Messages use plain pickle, because multiprocessing's would share a tensor's memory with a process
that may have exited.
"""

import gc
import logging
import pickle
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from contextvars import copy_context
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from ppc.errors import InputError
from ppc.jobs.compute import get_model
from ppc.jobs.runner import Execution, JobContext, JobControl, JobRequest, JobStage, JobUpdate
from ppc.storage.records import Run
from ppc.storage.run_store import RunStore

POLL_SECONDS = 0.1
UPDATE_INTERVAL_SECONDS = 0.1  # the worker is idle while the parent handles an update

logger = logging.getLogger(__name__)


class WorkerError(Exception):
    """The worker did not start, or ended before its job did."""


@dataclass(frozen=True)
class StoreCall:
    method: str
    arguments: tuple[object, ...]
    options: dict[str, object]


def execute_in_worker(
    start_worker: Callable[[str], object], request: JobRequest, run: Run, context: JobContext
) -> Execution:
    """`start_worker(address)` must call `serve_job(address)` in a new process, and wait for it."""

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
        while True:
            with suppress(TimeoutError):
                connection = Connection(listener.accept()[0].detach())
                break
            if context.control.stopped:
                yield JobUpdate(run, JobStage.STOPPED, final=True)
                return None
            if not thread.is_alive():
                raise WorkerError
            yield JobUpdate(run, JobStage.STARTING)
    with connection:
        try:
            _send(connection, (request, run, context.control))
            return (yield from _handle_messages(connection, context))
        except (EOFError, ConnectionError):
            raise WorkerError from None
        finally:
            # Later workers inherit this end of the socket, so closing it would not end the worker.
            with suppress(OSError):
                _send(connection, EOFError())


def _handle_messages(connection: Connection, context: JobContext) -> Execution:
    while True:
        match message := _receive(connection):
            case JobUpdate():
                yield message
                _send(connection, context.control.stopped)
            case StoreCall():
                _send(connection, _call_store(context.store, message))
            case _:
                return message


def _call_store(store: RunStore, call: StoreCall) -> object:
    try:
        result = getattr(store, call.method)(*call.arguments, **call.options)
        return list(result) if isinstance(result, Iterator) else result
    except InputError as error:
        return error


def serve_job(address: str) -> None:
    """Run the parent's job. Does nothing more once the parent has cancelled it."""
    gc.freeze()  # collecting the parent's garbage would run the cleanup of its other jobs
    with suppress(EOFError, ConnectionError, FileNotFoundError), Client(address) as connection:
        request, run, control = _receive(connection)
        context = JobContext(cast(RunStore, _RemoteStore(connection)), control)
        try:
            result = _send_updates(
                connection, request.execute(run, get_model(request.model), context), control
            )
        except InputError as error:
            _send(connection, error)
        else:
            _send(connection, result)


def _send_updates(connection: Connection, execution: Execution, control: JobControl) -> Run | None:
    stage, next_update_time = "", 0.0
    with closing(execution):
        while True:
            try:
                update = next(execution)
            except StopIteration as stop:
                return stop.value
            if update.final or update.stage != stage or time.monotonic() > next_update_time:
                _send(connection, update)
                control.stopped |= _receive(connection)
                stage, next_update_time = update.stage, time.monotonic() + UPDATE_INTERVAL_SECONDS


@dataclass(frozen=True)
class _RemoteStore:
    """Forwards a RunStore's methods. SQLite's locks are not valid in a forked process."""

    connection: Connection

    def __getattr__(self, method: str) -> Callable[..., object]:
        def call_parent(*arguments: object, **options: object) -> object:
            _send(self.connection, StoreCall(method, arguments, options))
            return _receive(self.connection)

        return call_parent


def _send(connection: Connection, message: object) -> None:
    connection.send_bytes(pickle.dumps(message))


def _receive(connection: Connection) -> Any:
    """Return the next message, or raise it if it is an exception."""
    if isinstance(message := pickle.loads(connection.recv_bytes()), Exception):
        raise message
    return message
