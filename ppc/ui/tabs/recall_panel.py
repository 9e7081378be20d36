"""Further checks of the current soft prompt: recall word by word, and fidelity over 256 tokens."""

__lazy_modules__ = ["ppc.jobs.compression", "ppc.jobs.inspection"]

from collections.abc import Iterator
from typing import Any

import gradio as gr

from ppc import resources
from ppc.file_io import split_nonempty_lines
from ppc.jobs import formatting
from ppc.jobs.compression import MeasurementRequest
from ppc.jobs.inspection import RecallRequest
from ppc.jobs.runner import JobRequest, JobUpdate
from ppc.storage.records import RecallRun
from ppc.ui.components import create_button, create_chips, create_html
from ppc.ui.events import JOB_EVENT_OPTIONS, Changes, Values
from ppc.ui.rendering import render
from ppc.ui.state import JobPanel
from ppc.ui.tabs.workspace import Workspace

QUESTIONS_PLACEHOLDER = "One on each line, as in: What was the ship called? | the Merriweather"


class RecallPanel:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, state = workspace, workspace.state
        with gr.Row():
            self._questions = gr.Textbox(
                "",
                label="Questions and their answers (optional)",
                placeholder=QUESTIONS_PLACEHOLDER,
                lines=2,
                scale=2,
                min_width=300,
                elem_id="questions",
            )
            self._sizes = create_chips(
                list(resources.EXAMPLE_SIZES), [], "Also refine to these n", min_width=260
            )
        with gr.Row(elem_classes="toolbar"):
            start = create_button("Show recall word by word", "probe", variant="primary")
            measure = create_button("Measure fidelity over 256 tokens", "measure")
            stop = create_button("Stop", "probe-stop", interactive=False)
        self._job = JobPanel("recall", state)
        self._job.bind_buttons([start, measure], stop)
        fields = [self._questions, self._sizes]
        with self._job.create_output_area(
            [*workspace.prompt_fields, workspace.soft_prompt_id, *fields]
        ):
            self._heat_map = create_html("", "recall")
        job_outputs = [self._heat_map, *self._job.outputs]
        self.outputs: list[Any] = [*job_outputs, *fields]
        inputs = {*workspace.inputs, *fields, self._job.session}
        start.click(self._run_recall, inputs, job_outputs, **JOB_EVENT_OPTIONS)
        measure.click(self._run_measurement, inputs, job_outputs, **JOB_EVENT_OPTIONS).then(
            **workspace.view.get_refresh_options()
        )

    def _run_recall(self, values: Values, request: gr.Request) -> Iterator[Changes]:
        def build_request() -> JobRequest:
            model = self._workspace.state.get_model_name(values)
            soft_prompt = self._workspace.load_soft_prompt(values)
            questions = split_nonempty_lines(values[self._questions])
            return RecallRequest(model, soft_prompt, values[self._sizes], questions)

        yield from self._job.stream_job(
            values, request, build_request, lambda update: self._render_run(update.run)
        )

    def _run_measurement(self, values: Values, request: gr.Request) -> Iterator[Changes]:
        workspace = self._workspace
        session = values[workspace.session]
        soft_prompt_id = session.soft_prompt_id

        def build_request() -> JobRequest:
            model = workspace.state.get_model_name(values)
            return MeasurementRequest(model, workspace.load_soft_prompt(values))

        def render_update(update: JobUpdate) -> Changes:
            if update.run.files and session.soft_prompt_id == soft_prompt_id:
                session.run = update.run
            return {self._heat_map: ""}

        yield from self._job.stream_job(values, request, build_request, render_update)

    def _render_run(self, run: RecallRun) -> Changes:
        if not run.result.by_size:
            return {self._heat_map: ""}
        html = render("recall", run=run)
        if run.settings.questions:
            caption = "The probability that the model writes exactly that answer."
            html += render("table", table=formatting.format_answers_table(run), caption=caption)
        return {self._heat_map: html}

    def restore_run(self, run: RecallRun) -> Changes:
        return self._render_run(run) | {
            self._questions: "\n".join(" | ".join(pair) for pair in run.settings.questions),
            self._job.displayed_run_id: run.id,
        }
