"""The state that the tabs share, and the streaming of a job that a button starts."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import gradio as gr

from ppc.errors import InputError
from ppc.jobs.job_queue import JobQueue
from ppc.jobs.runner import JobControl, JobRequest, JobStage, JobUpdate, save_run
from ppc.storage.records import Run
from ppc.ui.access_policy import AccessPolicy, render_share_link
from ppc.ui.components import create_button, create_html
from ppc.ui.events import UNQUEUED_EVENT_OPTIONS, Changes, Values, create_script_options
from ppc.ui.rendering import render_error, render_progress, render_status


@dataclass(frozen=True)
class PageState:
    policy: AccessPolicy
    page: gr.Blocks
    model: gr.Dropdown
    hidden_area: gr.Column  # outside the tabs, whose content Gradio mounts only when it is shown

    def get_model_name(self, values: Values) -> str:
        return self.policy.validate_model(values[self.model])

    def create_hidden_value(self, value: object, script: str | None = None) -> gr.HTML:
        """Create a component whose value, unlike that of a gr.State, the browser knows."""
        with self.hidden_area:
            return gr.HTML(value, html_template="", js_on_load=script)

    def create_share_button(self, name: str) -> gr.Button:
        is_enabled = not self.policy.has_ephemeral_storage
        return create_button("Share", f"{name}-share", interactive=is_enabled)

    def create_context_model_field(self) -> gr.Dropdown:
        choices = [("The same model", ""), *((name, name) for name in self.policy.model_names)]
        label, is_local = "Model that runs the contexts", not self.policy.is_public
        return gr.Dropdown(choices, value="", label=label, allow_custom_value=is_local)

    def save_displayed_run(self, job: JobRequest, run: Run, request: gr.Request) -> JobUpdate:
        """Store `run` once. A preview, or a run that is not the user's, gets an id of theirs."""
        store = self.policy.get_store(request)
        with suppress(InputError):
            store.get_summary(run.id)
            return JobUpdate(run, JobStage.SAVED, 1, final=True)
        run_id = hashlib.sha256(f"{store.owner} {run.id}".encode()).hexdigest()[:24]
        copy = Run(run.kind, run.model, run.settings, run.result, run.summary, run.files, run_id)
        return save_run(job, copy, store)

    def create_save_handler(
        self, save_run: Callable[[Values, gr.Request], JobUpdate], should_share: bool = False
    ) -> Callable[[Values, gr.Request], str]:
        """Return a handler that calls `save_run`, and renders the outcome or the share link."""

        def handle_event(values: Values, request: gr.Request) -> str:
            try:
                if (update := save_run(values, request)).warning or not should_share:
                    return render_progress(update)
                self.policy.share_run(update.run.id, request)
            except InputError as error:
                return render_error(error)
            return render_share_link(update.run.id, request)

        return handle_event


@dataclass
class JobSession:
    """The control of one browser tab's current job in one panel."""

    control: JobControl = field(default_factory=JobControl)
    is_cancelled: bool = False

    def stop_job(self) -> None:
        self.control.stopped = True

    def cancel_job(self) -> None:
        """End the job without a result."""
        self.is_cancelled = True


class JobPanel:
    """The status line and the buttons of one kind of job. A new job cancels the previous one."""

    def __init__(
        self,
        name: str,
        state: PageState,
        idle_text: str = "",
        queue: JobQueue | None = None,
        refresh_seconds: float = 0.3,
    ) -> None:
        self._name, self._policy = name, state.policy
        self._queue, self._refresh_seconds = queue or state.policy.training_queue, refresh_seconds
        self.status = create_html(render_status(idle_text), f"{name}-status")
        self.session = gr.State(JobSession())
        self.displayed_run_id = state.create_hidden_value("")
        self._enabled_while_running: dict[gr.Button, bool] = {}

    def bind_buttons(self, start_buttons: list[gr.Button], stop_button: gr.Button) -> None:
        """`start_buttons` are enabled while no job runs, and `stop_button` while one does."""
        self._enabled_while_running = dict.fromkeys(start_buttons, False) | {stop_button: True}
        stop_button.click(JobSession.stop_job, self.session, **UNQUEUED_EVENT_OPTIONS)

    def create_output_area(self, inputs: list[Any]) -> gr.Column:
        """Create a container that is marked as outdated while `inputs` differ from its run's."""
        elem_id = f"{self._name}-output"
        for triggers, function in (
            ([self.displayed_run_id.change], "recordInputs"),
            ([each.change for each in inputs], "compareInputs"),
        ):
            script = f"(...values) => ppc.{function}('{elem_id}', values.slice(0, {len(inputs)}))"
            gr.on(triggers, inputs=inputs, **create_script_options(script))
        return gr.Column(elem_id=elem_id, elem_classes="job-output")

    @property
    def outputs(self) -> list[Any]:
        return [self.status, self.displayed_run_id, *self._enabled_while_running]

    def stream_job(
        self,
        values: Values,
        request: gr.Request,
        build_request: Callable[[], JobRequest],
        render_update: Callable[[JobUpdate], Changes],
    ) -> Iterator[Changes]:
        """Run a job. Yield changes at each new stage, and at most every `refresh_seconds`."""
        session, store = values[self.session], self._policy.get_store(request)
        session.stop_job()
        session.control, session.is_cancelled = (control := JobControl()), False
        idle_buttons, stage, next_refresh_time = self._update_buttons(is_running=False), "", 0.0
        try:
            job = self._policy.admit_job(self._queue, build_request(), store, control)
            with closing(job):
                for update in job:
                    if session.control is not control:
                        return
                    if session.is_cancelled:
                        message = "Cancelled, because its inputs changed."
                        yield idle_buttons | {self.status: render_status(message)}
                        return
                    changes: Changes = {self.status: render_progress(update)}
                    if not stage:
                        changes |= self._update_buttons(is_running=True)
                        changes[self.displayed_run_id] = update.run.id
                    if update.final:
                        changes |= idle_buttons
                    elif update.stage == stage and time.monotonic() < next_refresh_time:
                        continue
                    yield changes | render_update(update)
                    stage, next_refresh_time = (
                        update.stage,
                        time.monotonic() + self._refresh_seconds,
                    )
            if session.control is control and not update.final:
                yield idle_buttons | {self.status: render_status("Stopped before it began.")}
        except InputError as error:
            yield idle_buttons | {self.status: render_error(error)}
        except Exception:
            message = "Internal error in ppc. The server's log has the traceback."
            yield idle_buttons | {self.status: render_error(message)}
            raise

    def _update_buttons(self, is_running: bool) -> Changes:
        buttons = self._enabled_while_running
        return {button: gr.update(interactive=buttons[button] == is_running) for button in buttons}
