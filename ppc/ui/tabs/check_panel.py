"""Test the current soft prompt on the user's own inputs, beside the hard prompt and baselines."""

__lazy_modules__ = ["ppc.evaluation.check_cases", "ppc.jobs.inspection"]

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr

from ppc.evaluation.check_cases import parse_check_cases, read_check_cases
from ppc.file_io import split_nonempty_lines
from ppc.jobs import formatting
from ppc.jobs.inspection import CheckRequest
from ppc.jobs.runner import JobRequest
from ppc.storage.records import CheckRun
from ppc.ui.components import create_button, create_html
from ppc.ui.events import JOB_EVENT_OPTIONS, Changes, Values
from ppc.ui.rendering import render
from ppc.ui.state import JobPanel
from ppc.ui.tabs.workspace import Workspace

IDLE_TEXT = (
    "Each input runs after the hard prompt, the soft prompt, the last n tokens and no prompt."
)
PLACEHOLDER = "How much is an electric bike? | $42\nWhen do you close?"


class CheckPanel:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, state = workspace, workspace.state
        with gr.Row():
            self._cases = gr.Textbox(
                "",
                label="Your inputs, one a line. An expected answer may follow a |",
                placeholder=PLACEHOLDER,
                lines=4,
                max_lines=12,
                scale=2,
                min_width=300,
                elem_id="cases",
            )
            self._file = gr.File(label="Or a text, CSV or JSON Lines file", height=140)
        with gr.Row(elem_classes="toolbar"):
            start = create_button("Run the test", "check", variant="primary")
            stop = create_button("Stop", "check-stop", interactive=False)
        self._job = JobPanel("check", state, IDLE_TEXT, state.policy.generation_queue)
        self._job.bind_buttons([start], stop)
        fields = [self._cases, self._file]
        tracked = [*workspace.prompt_fields, workspace.soft_prompt_id, *fields]
        with self._job.create_output_area(tracked):
            self._tables = create_html("", "check-tables")
        self.outputs: list[Any] = [self._tables, *self._job.outputs]
        inputs = {*workspace.inputs, *fields, self._job.session}
        start.click(self._run_check, inputs, self.outputs, **JOB_EVENT_OPTIONS)

    def _run_check(self, values: Values, request: gr.Request) -> Iterator[Changes]:
        def build_request() -> JobRequest:
            lines, path = split_nonempty_lines(values[self._cases]), values[self._file]
            cases = list(read_check_cases(Path(path))) if path else []
            cases += parse_check_cases(lines) if lines or not path else []
            model = self._workspace.state.get_model_name(values)
            return CheckRequest(model, self._workspace.load_soft_prompt(values), cases)

        yield from self._job.stream_job(
            values, request, build_request, lambda update: self._render_run(update.run)
        )

    def _render_run(self, run: CheckRun) -> Changes:
        if not run.result.rows:
            return {self._tables: ""}
        caption = "Agreement is the share of inputs that get the hard prompt's answer."
        scores = render("table", table=formatting.format_check_scores(run), caption=caption)
        caption = "Disagreements come first."
        rows = render("table", table=formatting.format_check_rows(run), caption=caption)
        return {self._tables: scores + rows}

    def restore_run(self, run: CheckRun) -> Changes:
        return self._render_run(run) | {self._job.displayed_run_id: run.id}
