"""Export, share and save the current soft prompt. Each of these stores its run."""

__lazy_modules__ = [
    "ppc.prompting.peft_export",
    "ppc.jobs.compute",
    "ppc.jobs.inspection",
    "ppc.jobs.compression",
]

import io
from collections.abc import Callable
from dataclasses import replace
from zipfile import ZipFile

import gradio as gr

from ppc import resources
from ppc.config import CompressionConfig
from ppc.errors import InputError
from ppc.jobs.compression import CompressionRequest
from ppc.jobs.compute import call_on_compute_thread, get_model
from ppc.jobs.inspection import ComparisonRequest
from ppc.jobs.runner import JobUpdate
from ppc.prompting.peft_export import build_peft_files
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import Run
from ppc.ui import downloads
from ppc.ui.components import create_button, create_html, create_menu
from ppc.ui.events import QUEUED_EVENT_OPTIONS, Changes, Values, create_script_options
from ppc.ui.rendering import render, render_error, render_progress
from ppc.ui.tabs.workspace import Workspace

NOTE = (
    "These work only with this model's weights, never with a text-only API. The first file carries "
    "the prompt's text. The others do not, though their vectors may still reveal it."
)


def _build_copy_without_text(run: Run) -> bytes:
    return call_on_compute_thread(lambda: load_soft_prompt(run).without_text().to_bytes())


def _build_peft_archive(run: Run) -> bytes:
    model = get_model(run.model)
    files = call_on_compute_thread(lambda: build_peft_files(model, load_soft_prompt(run)))
    with ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


EXPORTS: dict[str, tuple[str, Callable[[Run], bytes]]] = {  # by file name
    "soft.safetensors": ("Soft prompt file", lambda run: run.files["soft"]),
    "without-text.safetensors": ("Copy without its text", _build_copy_without_text),
    "peft-adapter.zip": ("PEFT adapter", _build_peft_archive),
}


class ExportPanel:
    def __init__(self, workspace: Workspace, toolbar: gr.Row, footer: gr.Column) -> None:
        self._workspace, state = workspace, workspace.state
        with toolbar:
            with create_menu("Export", "export"):
                buttons = {
                    name: create_button(label, name.partition(".")[0])
                    for name, (label, _) in EXPORTS.items()
                }
                create_html(render("note", text=NOTE), "export-note")
            share, save = state.create_share_button("compress"), create_button("Save", "save")
        with footer:
            self.status = create_html("", "export-status")
        self._file = gr.File(visible=False)
        for name, button in buttons.items():
            button.click(
                self._create_export_handler(name),
                workspace.inputs,
                [self._file, self.status],
                **QUEUED_EVENT_OPTIONS,
            ).then(inputs=self._file, **create_script_options("(file) => ppc.download(file)"))
        for button, handler in (
            (share, state.create_save_handler(self._save_comparison, should_share=True)),
            (save, state.create_save_handler(self._save_run)),
        ):
            button.click(handler, workspace.inputs, self.status, **QUEUED_EVENT_OPTIONS)

    def _create_export_handler(self, name: str) -> Callable[[Values, gr.Request], Changes]:
        def export_file(values: Values, request: gr.Request) -> Changes:
            """Write the file only now, so that its URL cannot have expired."""
            try:
                content = EXPORTS[name][1](self._workspace.get_run(values))
                update = self._save_run(values, request)
            except InputError as error:
                return {self._file: None, self.status: render_error(error)}
            try:
                path = downloads.write_file(update.run, name, content)
            except InputError as error:  # the disk is full, so the status line holds the file
                path, update = None, JobUpdate(update.run, "", warning=str(error))
            return {self._file: path, self.status: render_progress(update)}

        return export_file

    def _save_run(self, values: Values, request: gr.Request) -> JobUpdate:
        run = self._workspace.get_run(values)
        job = CompressionRequest(run.model, run.settings.text, CompressionConfig.create())
        return self._workspace.state.save_displayed_run(job, run, request)

    def _save_comparison(self, values: Values, request: gr.Request) -> JobUpdate:
        """Save the comparison, which holds the soft prompt too, or else the soft prompt alone."""
        session, soft = values[self._workspace.session], self._workspace.load_soft_prompt(values)
        if not (session.comparison_inputs and (run := session.comparison)):
            return self._save_run(values, request)
        job = ComparisonRequest(run.model, soft, run.settings.opening, run.settings.sampling)
        run = replace(run, files=session.run.files)  # the copy with its measured fidelity
        return self._workspace.state.save_displayed_run(job, run, request)


def create_snippets() -> None:
    text = "Export the soft prompt, and run it with one of these scripts. Neither needs ppc."
    create_html(render("note", text=text), "snippets-note")
    for name, label in ("transformers", "Plain transformers"), ("vllm", "vLLM (untested)"):
        code = resources.read_snippet(name)
        gr.Code(code, "python", label=label, interactive=False, show_line_numbers=False)
