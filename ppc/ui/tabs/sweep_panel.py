"""Fidelity against n: chart it, or search for the least n that keeps a given fidelity."""

__lazy_modules__ = ["ppc.jobs.compression", "ppc.jobs.preview"]

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gradio as gr

from ppc.jobs import formatting
from ppc.jobs.compression import SweepRequest
from ppc.jobs.preview import create_preview_request
from ppc.jobs.runner import JobRequest, JobUpdate
from ppc.storage.records import CompressionRun
from ppc.ui import charts
from ppc.ui.components import create_button, create_chips, create_html, create_plot
from ppc.ui.events import JOB_EVENT_OPTIONS, Changes, Values
from ppc.ui.rendering import render, render_status
from ppc.ui.state import JobPanel
from ppc.ui.tabs.workspace import Workspace
from ppc.validation import validate_number

IDLE_TEXT = (
    "Both compress the prompt at several n and check each result. Instant takes the least time."
)


class SweepPanel:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, state = workspace, workspace.state
        with gr.Row():
            efforts = [(effort.capitalize(), effort) for effort in state.policy.efforts]
            self._effort = create_chips(efforts, "instant", "Effort", min_width=280)
            self._target = gr.Number(90, label="Fidelity to keep, in %", elem_id="keep")
        with gr.Row(elem_classes="toolbar"):
            sweep = create_button("Chart fidelity against n", "sweep", variant="primary")
            search = create_button("Find the smallest n", "search-n")
            stop = create_button("Stop", "sweep-stop", interactive=False)
        self._job = JobPanel("sweep", state, IDLE_TEXT)
        self._job.bind_buttons([sweep, search], stop)
        fields = [state.model, workspace.text, workspace.messages, self._effort, self._target]
        with self._job.create_output_area(fields):
            self._chart = create_plot(None, "fidelity", visible=False)
            self._table = create_html("", "sweep-table")
        self.outputs: list[Any] = [self._chart, self._table, *self._job.outputs]
        inputs = {*workspace.inputs, *fields, self._job.session}
        outputs = [*self.outputs, workspace.n, workspace.form]
        sweep.click(self._run_sweep, inputs, outputs, **JOB_EVENT_OPTIONS)
        search.click(self._run_search, inputs, outputs, **JOB_EVENT_OPTIONS).then(
            **workspace.view.get_refresh_options()
        )

    def _run_sweep(self, values: Values, request: gr.Request) -> Iterator[Changes]:
        yield from self._stream_job(values, request, has_target=False)

    def _run_search(self, values: Values, request: gr.Request) -> Iterator[Changes]:
        yield from self._stream_job(values, request, has_target=True)

    def _build_request(self, values: Values, has_target: bool) -> JobRequest:
        workspace, policy = self._workspace, self._workspace.state.policy
        model, text = workspace.state.get_model_name(values), values[workspace.text]
        config = workspace.read_config(values | {workspace.n: 1})
        config = replace(config, effort=values[self._effort])
        if config.effort == "instant":
            policy.validate_lengths(prompt=text)
            form = create_preview_request(model, text, 1, config.form).config.form
            config = replace(config, form=form, details=False)
        if not has_target:
            return SweepRequest(model, text, config)
        target = validate_number("Fidelity to keep", values[self._target], 1, 100) / 100
        return SweepRequest(model, text, config, target, policy.max_n)

    def _stream_job(
        self, values: Values, request: gr.Request, has_target: bool
    ) -> Iterator[Changes]:
        workspace, point_count = self._workspace, None
        session, inputs = values[workspace.session], workspace.read_inputs(values)

        def render_update(update: JobUpdate) -> Changes:
            nonlocal point_count
            run = update.run
            if not update.final and len(run.result.points) == point_count:
                return {}
            changes, point_count = self._render_run(run), len(run.result.points)
            if update.final and not update.warning:
                message = f"{run.summary[0].upper()}{run.summary[1:]}. {update.stage}."
                changes[self._job.status] = render_status(message, "done")
            if (best := run.result.statistics) and session.inputs == inputs:
                session.cancel_refresh()
                session.set_run(replace(inputs, n=best.n, form=best.form), run)
                changes |= {workspace.n: best.n, workspace.form: best.form}
            return changes

        yield from self._job.stream_job(
            values, request, lambda: self._build_request(values, has_target), render_update
        )

    def _render_run(self, run: CompressionRun) -> Changes:
        points = run.result.points or []
        figure = charts.plot_fidelity_against_n(points, run.settings.target_fidelity or None)
        table = render("table", table=formatting.format_sweep_table(run), caption="")
        return {
            self._chart: gr.update(value=figure, visible=True),
            self._table: table * bool(points),
        }

    def restore_run(self, run: CompressionRun) -> Changes:
        status = render_status(f"From History: {run.summary}.", "done")
        return self._render_run(run) | {
            self._job.status: status,
            self._job.displayed_run_id: run.id,
        }
