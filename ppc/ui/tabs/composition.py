"""Combine soft prompts from the library, and text, into a new one."""

from typing import Any

import gradio as gr

from ppc import jobs
from ppc.errors import InputError
from ppc.jobs.formatting import format_percent
from ppc.jobs.limits import MAX_LIST_LENGTH
from ppc.jobs.scheduler import call_in_thread
from ppc.storage.prompt_library import Library, load_soft_prompt
from ppc.storage.run_store import format_title
from ppc.ui.components import create_button, create_html
from ppc.ui.page import Changes, Event, Page, clear_error_on_change
from ppc.ui.panel import JobPanel
from ppc.ui.rendering import render, render_status
from ppc.validation import validate_prompt

IDLE_TEXT = "Parts are refined together, and measured against their texts set end to end."


def create_composition_panel(page: Page, selected_run: gr.Radio) -> JobPanel:
    def set_parts(event: Event, parts: list[Any]) -> Changes:
        if len(parts) > MAX_LIST_LENGTH:
            raise InputError(f"The page combines at most {MAX_LIST_LENGTH} parts at once.")
        event.workspace.parts, labels = parts, [label for label, _, _ in parts]
        return {part_list: render("parts", labels=labels), panel.status: render_status(IDLE_TEXT)}

    def add_soft_prompt(event: Event) -> Changes:
        run = event[selected_run] and Library(event.job.store).get_run(event[selected_run])
        if not run or "soft" not in run.files:
            raise InputError("Choose a soft prompt in the list first.")
        label = f"{run.summary}: {format_title(run.settings.list_search_texts(run.result))}"
        return set_parts(event, [*event.workspace.parts, (label, run.id, True)])

    def add_text(event: Event) -> Changes:
        event.job.limits.validate_inputs(text=(value := validate_prompt(event[text], "text")))
        return set_parts(
            event, [*event.workspace.parts, (f"Text: {format_title([value])}", value, False)]
        )

    def compose_parts(event: Event) -> Changes:
        get_run = Library(event.job.store).get_run
        parts = [
            load_soft_prompt(call_in_thread(get_run, value)) if is_run_id else value
            for _, value, is_run_id in event.workspace.parts
        ]
        run = jobs.compression.run_composition(event.job, event[page.model], parts)
        outcome = f"In the library: {run.summary}"
        if run.result.steps and isinstance(unrefined := run.result.unrefined_fidelity, float):
            outcome += f", from {format_percent(unrefined)} unrefined"
        return panel.render_outcome(event, outcome)

    with gr.Accordion("Combine soft prompts and text", open=False, elem_id="composition"):
        part_list = create_html(render("parts", labels=[]), "parts")
        add_soft = gr.Button("Add the chosen soft prompt", size="md", elem_id="add-soft")
        text = gr.Textbox("", label="Text", lines=2, elem_id="part-text")
        with gr.Row(elem_classes="toolbar") as toolbar:
            add = create_button("Add this text", "add-text")
            clear = create_button("Clear", "clear-parts")
        panel = JobPanel(page, "combine", idle_text=IDLE_TEXT, toolbar=toolbar)
    page.fields.update(part_text=text)
    clear_error_on_change(panel.status, [text, selected_run])
    panel.add_buttons({"combine": ("Combine", compose_parts)})
    page.bind(add_soft.click, add_soft_prompt, [selected_run], [part_list], panel.status)
    page.bind(add.click, add_text, [text], [part_list], panel.status)
    page.bind(clear.click, lambda event: set_parts(event, []), [], [part_list], panel.status)
    return panel
