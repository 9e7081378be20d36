"""Combine soft prompts from the library, and text, into a new one."""

__lazy_modules__ = ["ppc.jobs.compression", "ppc.jobs.compute", "ppc.prompting.soft_prompt"]

from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from ppc.config import CompressionConfig
from ppc.errors import InputError
from ppc.jobs import formatting
from ppc.jobs.compression import CompositionRequest
from ppc.jobs.compute import call_on_compute_thread
from ppc.jobs.runner import JobRequest, JobUpdate
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.storage.prompt_library import Library, load_soft_prompt
from ppc.storage.records import CompressionRun
from ppc.storage.run_store import format_title
from ppc.ui.components import create_button, create_html
from ppc.ui.events import JOB_EVENT_OPTIONS, QUEUED_EVENT_OPTIONS, Changes, Values
from ppc.ui.rendering import render, render_error, render_status
from ppc.ui.state import JobPanel, PageState
from ppc.validation import validate_prompt

MAX_PART_COUNT = 20
IDLE_TEXT = "Parts are refined together, and measured against their texts set end to end."
type Parts = list[tuple[str, SoftPrompt | str]]  # a label, and a soft prompt or text


class CompositionPanel:
    def __init__(self, state: PageState, selected_run: gr.Radio) -> None:
        self._state, self._parts = state, gr.State([])
        with gr.Accordion("Combine soft prompts and text", open=False, elem_id="composition"):
            self._list = create_html(render("parts", labels=[]), "parts")
            add_soft = gr.Button("Add the chosen soft prompt", size="md", elem_id="add-soft")
            text = gr.Textbox("", label="Text", lines=2, elem_id="part-text")
            with gr.Row(elem_classes="toolbar"):
                add_text = create_button("Add this text", "add-text")
                clear = create_button("Clear", "clear-parts")
                start = create_button("Combine", "combine", variant="primary")
                stop = create_button("Stop", "combine-stop", interactive=False)
            self._job = JobPanel("combine", state, IDLE_TEXT)
        self._job.bind_buttons([start], stop)
        list_outputs = [self._parts, self._list, self._job.status]
        add_soft.click(
            self._append_soft_prompt,
            [self._parts, selected_run],
            list_outputs,
            **QUEUED_EVENT_OPTIONS,
        )
        add_text.click(self._append_text, [self._parts, text], list_outputs, **QUEUED_EVENT_OPTIONS)
        clear.click(lambda: self._set_parts([]), None, list_outputs, **QUEUED_EVENT_OPTIONS)
        inputs: set[Any] = {state.model, self._parts, self._job.session}
        self.completion = start.click(
            self._run_composition, inputs, self._job.outputs, **JOB_EVENT_OPTIONS
        )

    def _append_soft_prompt(self, parts: Parts, run_id: str | None, request: gr.Request) -> Changes:
        def load_part() -> tuple[str, SoftPrompt]:
            if run_id is None:
                raise InputError("Choose a soft prompt in the list first.")
            store = self._state.policy.get_store(request)
            run = Library(store).get_run(run_id)
            soft = call_on_compute_thread(load_soft_prompt, run)
            return f"{run.summary}: {format_title([soft.source_text])}", soft

        return self._append_part(parts, load_part)

    def _append_text(self, parts: Parts, text: str) -> Changes:
        return self._append_part(
            parts, lambda: (f"Text: {format_title([text])}", validate_prompt(text, "text"))
        )

    def _append_part(
        self, parts: Parts, load_part: Callable[[], tuple[str, SoftPrompt | str]]
    ) -> Changes:
        try:
            if len(parts) == MAX_PART_COUNT:
                raise InputError(f"The page combines at most {MAX_PART_COUNT} parts at once.")
            return self._set_parts([*parts, load_part()])
        except InputError as error:
            return {self._job.status: render_error(error)}

    def _set_parts(self, parts: Parts) -> Changes:
        html = render("parts", labels=[label for label, _ in parts])
        return {self._parts: parts, self._list: html, self._job.status: render_status(IDLE_TEXT)}

    def _run_composition(self, values: Values, request: gr.Request) -> Iterator[Changes]:
        def build_request() -> JobRequest:
            model = self._state.get_model_name(values)
            parts = [part for _, part in values[self._parts]]
            config, max_n = CompressionConfig.create(), self._state.policy.max_n
            return CompositionRequest(model, parts, config, max_n)

        def render_update(update: JobUpdate) -> Changes:
            if not update.run.files or update.warning:
                return {}
            return {self._job.status: render_status(_format_result(update.run), "done")}

        yield from self._job.stream_job(values, request, build_request, render_update)


def _format_result(run: CompressionRun) -> str:
    assert run.result.statistics
    fidelity, unrefined_fidelity = (
        run.result.statistics.fidelity,
        run.result.unrefined_fidelity or None,
    )
    suffix = f", from {formatting.format_percent(unrefined_fidelity)} unrefined" * bool(
        unrefined_fidelity and run.result.steps
    )
    fidelity_text = f"fidelity {formatting.format_percent(fidelity)}{suffix}"
    return f"In the library, with n = {run.settings.n}: {fidelity_text}."
