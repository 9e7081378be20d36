"""The jobs that the Compress tab's buttons start on the current prompt."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from ppc import jobs, resources
from ppc.config import CompressionConfig
from ppc.errors import InputError
from ppc.evaluation.check_cases import parse_check_cases, read_check_cases
from ppc.file_io import split_nonempty_lines
from ppc.jobs.formatting import format_adapter_notice
from ppc.jobs.job import JobUpdate
from ppc.jobs.scheduler import call_in_thread
from ppc.storage.records import Run
from ppc.ui import components, downloads, sharing
from ppc.ui.components import create_chips, create_html
from ppc.ui.page import Changes, Event, LiveView, clear_error_on_change, create_script_options
from ppc.ui.panel import JobPanel
from ppc.ui.rendering import render, render_progress, render_tables
from ppc.ui.tabs.prompt_editor import PromptEditor
from ppc.validation import validate_number

EXPORT_LABELS = {  # by file name
    "soft.safetensors": "Soft prompt file",
    "without-text.safetensors": "Copy without its text",
    "peft-adapter.zip": "PEFT adapter",
}


def create_refine_panel(editor: PromptEditor, view: LiveView) -> JobPanel:
    def refine_prompt(event: Event) -> None:
        state, inputs = event.workspace.compress, editor.read_inputs(event)
        state.refined_inputs, state.refine_job = inputs, event.job
        n = jobs.compression.limit_n(event.job, inputs.model, inputs.text, inputs.n)
        start = editor.load_soft_prompt(event)[1] if editor.find_run(event) else None
        if start and (start.form, start.n, start.chunk_count) != (inputs.form, n, 1):
            start = None
        arguments, options = (inputs.model, inputs.text, n, inputs.form), editor.read_options(event)
        run = jobs.compression.run_compression(event.job, *arguments, start=start, **options)
        event.workspace.cancel_job("compress")
        state.set_run(inputs, run)

    containers = {"toolbar": editor.toolbar, "container": editor.footer}
    panel = JobPanel(
        editor.page, "refine", chart_ids=["refine-curve"], render=lambda _: "", **containers
    )
    clear_error_on_change(panel.status, editor.inputs)
    buttons = {"refine": ("Refine", refine_prompt)}
    panel.add_buttons(buttons, editor.inputs, then=view.get_refresh_options())
    return panel


def create_export_menu(editor: PromptEditor) -> gr.HTML:
    """Add Export, Share and Save, each of which stores its run. Return their status line."""

    def export_file(name: str, event: Event) -> Changes:
        """Write the file only now, so that its URL cannot have expired."""
        event.send({file: None})
        run, (model_name, soft) = editor.get_run(event), editor.load_soft_prompt(event)
        content, notice = run.files["soft"], ""
        if name == "without-text.safetensors":
            content = soft.without_text().to_bytes()
        elif name == "peft-adapter.zip":
            adapter_run, files = jobs.compression.run_peft_export(event.job, model_name, soft)
            content = jobs.compression.build_archive(files)
            if adapter_run.settings.form != soft.form:
                run, notice = adapter_run, format_adapter_notice(soft.form, adapter_run)
        update, path = sharing.save_displayed_run(event, run), None
        update = replace(update, stage=notice or update.stage, is_final=True)
        try:
            path = downloads.write_file(update.run or run, name, content)
        except InputError as error:  # the disk is full, so the status line holds the file
            update = JobUpdate(update.run, warning=str(error))
        return {file: path, status: render_progress(update)}

    def get_comparison(event: Event) -> Run:
        """Return the displayed texts with the soft prompt or, before them, the prompt alone."""
        state, run = event.workspace.compress, editor.get_run(event)
        comparison, is_finished = state.comparison, state.comparison_inputs is not None
        if not comparison or (not is_finished and comparison is state.previous_comparison):
            return run
        # The finished texts can be saved as another run.
        suffix = "" if is_finished else f" {len(comparison.result.soft)}"
        return replace(comparison, files=run.files, id=comparison.id + suffix)

    page, file = editor.page, gr.File(visible=False)
    with editor.footer:
        status = create_html("", "export-status")
    with editor.toolbar:
        with components.create_menu("Export", "export"):
            for name, label in EXPORT_LABELS.items():
                click = components.create_button(label, name.partition(".")[0]).click
                job = page.bind_job(
                    click, name, partial(export_file, name), editor.fields, [file], status
                )
                job.then(inputs=file, **create_script_options("(file) => ppc.download(file)"))
            create_html(render("export_note"), "export-note")
        for label, elem_id in ("Share", "compress-share"), ("Save", "save"):
            sharing.add_save_button(page, label, elem_id, get_comparison, editor.fields, status)
    return status


def create_snippets() -> None:
    """Show the scripts that run the selected form."""
    text = "Export the soft prompt, and run it without ppc. vLLM takes only the embedding form."
    create_html(render("note", text=text), "snippets-note")
    options: dict[str, Any] = {"interactive": False, "show_line_numbers": False}
    for name, label in ("transformers", "Plain transformers"), ("vllm", "vLLM (untested)"):
        code = resources.read_snippet(name)  # the stylesheet hides vLLM's for the other forms
        gr.Code(code, "python", label=label, elem_id=f"{name}-snippet", **options)


def create_recall_panel(editor: PromptEditor, view: LiveView) -> tuple[JobPanel, gr.Textbox]:
    """Return the panel, and its field of questions."""

    def measure_recall(event: Event) -> None:
        lists = event[sizes], split_nonempty_lines(event[questions])
        jobs.inspection.run_recall(event.job, *editor.load_soft_prompt(event), *lists)

    def measure_fidelity(event: Event) -> None:
        soft_prompt_id = (state := event.workspace.compress).soft_prompt_id
        run = jobs.compression.run_measurement(event.job, *editor.load_soft_prompt(event))
        if state.soft_prompt_id == soft_prompt_id:
            event.workspace.cancel_job("compress")
            state.run, state.needs_measurement = run, False

    def render_recall(run: Run) -> str:
        has_result = run.kind == "probe" and run.result.by_size
        return render("recall", run=run) + render_tables(run) if has_result else ""

    with gr.Row():
        example = "One on each line, as in: What was the ship called? | the Merriweather"
        label = "Questions and their answers (optional)"
        questions = components.create_lines(label, "questions", placeholder=example, scale=2)
        sizes = create_chips(
            [*resources.EXAMPLE_SIZES], [], "Also refine to these n", min_width=260
        )
    fields = [*editor.fields, editor.soft_prompt_id, questions, sizes]
    editor.page.fields.update(questions=questions)
    panel = JobPanel(editor.page, "recall", fields, render=render_recall)
    buttons = {
        "probe": ("Show recall word by word", measure_recall),
        "measure": ("Measure fidelity over 256 tokens", measure_fidelity),
    }
    panel.add_buttons(buttons, then=view.get_refresh_options())
    return panel, questions


def create_sweep_panel(editor: PromptEditor, view: LiveView) -> JobPanel:
    def sweep_sizes(has_target: bool, event: Event) -> Changes:
        state, inputs = event.workspace.compress, editor.read_inputs(event)
        options = editor.read_options(event) | {"effort": event[effort], "form": inputs.form}
        if event[effort] == "instant":
            options |= {"form": jobs.compression.get_instant_form(inputs.form), "details": False}
        target = validate_number(str(keep.label), event[keep], 1, 100) / 100 if has_target else None
        config = CompressionConfig.create(1, **options)
        run = jobs.compression.run_sweep(event.job, inputs.model, inputs.text, config, target)
        changes = panel.render_outcome(event, run.summary[0].upper() + run.summary[1:])
        if (best := run.result.statistics) and state.inputs == inputs:
            event.workspace.cancel_job("compress")
            state.set_run(inputs._replace(n=best.n, form=best.form), run)
            changes |= {editor.n: best.n, editor.form: best.form}
        return changes

    page = editor.page
    with gr.Row():
        efforts = components.capitalize_choices(page.policy.efforts)
        effort = create_chips(efforts, "instant", "Effort", min_width=280)
        keep = gr.Number(90, label="Fidelity to keep, in %", elem_id="keep")
    text = (
        "Both compress the prompt at several n and check each result. Instant takes the least time."
    )
    fields = [page.model, editor.text, editor.messages, effort, keep]
    panel = JobPanel(page, "sweep", fields, text, chart_ids=["fidelity"])
    buttons = {
        "sweep": ("Chart fidelity against n", partial(sweep_sizes, False)),
        "search-n": ("Find the smallest n", partial(sweep_sizes, True)),
    }
    panel.add_buttons(buttons, editor.inputs, [editor.n, editor.form], view.get_refresh_options())
    return panel


def create_check_panel(editor: PromptEditor) -> JobPanel:
    def check_prompt(event: Event) -> None:
        lines, path = split_nonempty_lines(event[typed_cases]), event[file]
        names = [event[field] for field in columns]
        cases = call_in_thread(read_check_cases, Path(path), *names) if path else []
        if not (lines or path):
            raise InputError("Type at least one input, or choose a file.")
        cases += parse_check_cases(lines) if lines else []
        jobs.inspection.run_check(event.job, *editor.load_soft_prompt(event), cases)

    with gr.Row():
        label = "Your inputs, one a line. An expected answer may follow a |"
        example = "How much is an electric bike? | $42\nWhen do you close?"
        typed_cases = components.create_lines(label, "cases", 4, placeholder=example, scale=2)
        file = gr.File(label="Or a text, CSV, JSON or YAML file", height=140)
    with gr.Row():
        columns = list(map(components.create_column_field, ("Text column", "Expected column")))
    text = (
        "Each input runs after the hard prompt, the soft prompt, the last n tokens and no prompt."
    )
    fields = [*editor.fields, editor.soft_prompt_id, typed_cases, file, *columns]
    editor.page.fields.update(cases=typed_cases)
    panel = JobPanel(editor.page, "check", fields, text)
    panel.add_buttons({"check": ("Run the test", check_prompt)})
    return panel
