"""Views that follow their inputs without a start button.

A change of an input makes static/page.js dim the view and, after a debounce, request a refresh with
a new revision number. A refresh cancels the one before it, computes only what its session lacks for
the current inputs, and acknowledges the revision. So a redundant refresh changes nothing.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import gradio as gr

from ppc.jobs.job_queue import JobQueue
from ppc.jobs.runner import JobControl, JobRequest, JobUpdate
from ppc.storage.records import Run
from ppc.storage.run_store import RunStore
from ppc.ui.access_policy import AccessPolicy
from ppc.ui.events import LIVE_EVENT_OPTIONS, Changes, Options, create_script_options
from ppc.ui.state import PageState

FRAME_SECONDS = 0.2  # between the updates of a queue, since rendering competes with the model
POLL_SECONDS, CANCEL_TIMEOUT_SECONDS = 0.002, 3.0

type Frames = Generator[Changes, None, None]


@dataclass
class LiveSession:
    """One browser tab's state of one view. Its handlers change it in place."""

    control: JobControl = field(default_factory=JobControl)
    revision: int = 0
    running_count: int = 0

    def cancel_refresh(self) -> None:
        self.control.stopped = True


@dataclass(frozen=True)
class PreviewRunner:
    """Runs the unsaved jobs of one refresh. Raises CancelledError when that is superseded."""

    policy: AccessPolicy
    store: RunStore
    control: JobControl

    def iterate_updates(
        self, request: JobRequest, queue: JobQueue | None = None, is_paced: bool = False
    ) -> Iterator[JobUpdate]:
        """Yield each new stage, the final update, and some of the others or, if paced, all."""
        self.raise_if_cancelled()
        queue, stage, frame_time = queue or self.policy.preview_queue, "", 0.0
        job = self.policy.admit_job(queue, request, self.store, self.control, is_preview=True)
        with closing(job):
            for update in job:
                self.raise_if_cancelled()
                if update.final or update.stage != stage or time.monotonic() >= frame_time:
                    interval = 0 if is_paced else FRAME_SECONDS * queue.running_count
                    stage, frame_time = update.stage, time.monotonic() + interval
                    yield update
        self.raise_if_cancelled()

    def run_to_completion(self, request: JobRequest) -> Run:
        *_, update = self.iterate_updates(request)
        return update.run

    def raise_if_cancelled(self) -> None:
        if self.control.stopped:
            raise CancelledError


class LiveView:
    def __init__(self, name: str, state: PageState) -> None:
        self._name, self._policy = name, state.policy
        script = f"ppc.connectView('{name}', (data) => trigger('submit', data), props, watch)"
        self.revision = state.create_hidden_value(0, script)

    def bind_refresh(self, handler: Callable[..., Any], inputs: set[Any], outputs: list) -> None:
        self.revision.submit(handler, inputs, [self.revision, *outputs], **LIVE_EVENT_OPTIONS)

    def get_refresh_options(self, *outdated_ids: str) -> Options:
        """Return the options of a listener that dims `outdated_ids` and requests a refresh."""
        return create_script_options(f"() => ppc.refresh('{self._name}', {list(outdated_ids)})")

    def watch_inputs(self, inputs: Sequence[Any], *outdated_ids: str) -> None:
        gr.on([each.change for each in inputs], **self.get_refresh_options(*outdated_ids))

    def stream_refresh(
        self,
        session: LiveSession,
        revision: int,
        request: gr.Request,
        refresh: Callable[[PreviewRunner], Frames],
    ) -> Iterator[Changes]:
        """Cancel the running refresh, wait for its end, and yield the changes of `refresh`."""
        if revision >= session.revision:
            session.cancel_refresh()
            session.revision, session.control = revision, (control := JobControl())
            runner = PreviewRunner(self._policy, self._policy.get_store(request), control)
            deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
            while session.running_count and not control.stopped and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            acknowledgement = {self.revision: revision}
            session.running_count += 1
            try:
                with suppress(CancelledError), closing(refresh(runner)) as frames:
                    runner.raise_if_cancelled()
                    for changes in frames:
                        runner.raise_if_cancelled()
                        yield changes | acknowledgement
                        acknowledgement = {}
            finally:
                session.running_count -= 1
        yield gr.skip()  # Gradio repeats a stream's last value, which may be outdated by then
