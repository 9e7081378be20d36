"""Refine: train the current soft prompt further, with a live curve."""

__lazy_modules__ = ["ppc.jobs.compression", "ppc.jobs.compute", "ppc.jobs.preview"]

from collections.abc import Iterator
from typing import Any

import gradio as gr

from ppc.errors import InputError
from ppc.jobs import formatting
from ppc.jobs.compression import CompressionRequest, estimate_compression
from ppc.jobs.compute import get_model
from ppc.jobs.preview import limit_n
from ppc.jobs.runner import JobUpdate
from ppc.storage.records import CompressionResult, Run
from ppc.ui import charts
from ppc.ui.components import create_button, create_html, create_plot
from ppc.ui.events import JOB_EVENT_OPTIONS, QUEUED_EVENT_OPTIONS, Changes, Values
from ppc.ui.rendering import render, render_error
from ppc.ui.state import JobPanel
from ppc.ui.tabs.workspace import Workspace


class RefinePanel:
    def __init__(
        self, workspace: Workspace, toolbar: gr.Row, options: gr.Accordion, footer: gr.Column
    ) -> None:
        self._workspace = workspace
        with toolbar:
            start = create_button("Refine", "refine", variant="primary")
            stop = create_button("Stop", "refine-stop", variant="primary", interactive=False)
        with options:
            estimate = create_html(render("estimate", estimate=None), "estimate")
        with footer:
            self._chart = create_plot(None, "refine-curve", visible=False)
            self._job = JobPanel("refine", workspace.state)
        self._job.bind_buttons([start], stop)
        self.session = self._job.session
        self.result_outputs: list[Any] = [self._chart, self._job.status]
        self.outputs = [self._chart, *self._job.outputs]
        start.click(
            self._refine, {*workspace.inputs, self.session}, self.outputs, **JOB_EVENT_OPTIONS
        ).then(**workspace.view.get_refresh_options())
        triggers: list[Any] = [options.expand, workspace.details.input]
        triggers += [workspace.form.input, workspace.effort.input]
        gr.on(triggers, self._render_estimate, workspace.inputs, estimate, **QUEUED_EVENT_OPTIONS)

    def _build_request(self, values: Values) -> "CompressionRequest":
        workspace = self._workspace
        model_name, text = workspace.state.get_model_name(values), values[workspace.text]
        workspace.state.policy.validate_lengths(prompt=text)
        config = limit_n(get_model(model_name), text, workspace.read_config(values))
        start = workspace.load_soft_prompt(values) if workspace.find_run(values) else None
        if start and (start.form, start.n, start.chunk_count) != (config.form, config.n, 1):
            start = None
        return CompressionRequest(model_name, text, config, start=start)

    def _render_estimate(self, values: Values) -> str:
        try:
            job = self._build_request(values)
            estimate = estimate_compression(get_model(job.model), job.text, job.config)
        except InputError as error:
            return render_error(error)
        duration = formatting.format_duration(max(estimate.seconds, 1))
        return render("estimate", estimate=estimate, duration=duration)

    def _refine(self, values: Values, request: gr.Request) -> Iterator[Changes]:
        session, plotted_curve = values[self._workspace.session], None
        session.refined_inputs = inputs = self._workspace.read_inputs(values)

        def render_update(update: JobUpdate) -> Changes:
            nonlocal plotted_curve
            if update.final and update.run.files:
                session.cancel_refresh()
                session.set_run(inputs, update.run)
            elif update.run.result.curve == plotted_curve:
                return {}
            plotted_curve = update.run.result.curve
            return {self._chart: self.render_run(update.run)[self._chart]}

        yield from self._job.stream_job(
            values, request, lambda: self._build_request(values), render_update
        )

    def render_run(self, run: Run | None) -> Changes:
        """Show the training curve of `run` if it has one, and clear the status line."""
        has_curve = run and isinstance(run.result, CompressionResult) and run.result.curve
        figure = charts.plot_fidelity_curve(run) if run and has_curve else None
        return {self._chart: gr.update(value=figure, visible=bool(figure)), self._job.status: ""}
