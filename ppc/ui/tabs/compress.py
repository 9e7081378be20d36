"""The Compress tab: a preview and a comparison that follow the prompt and n."""

from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

import gradio as gr

from ppc import jobs
from ppc.errors import InputError
from ppc.jobs.job import JobUpdate
from ppc.jobs.scheduler import call_in_thread
from ppc.storage.prompt_library import Library, load_soft_prompt
from ppc.storage.records import ComparisonSettings, CompressionRun, Run
from ppc.ui import components, example_runs
from ppc.ui.components import create_html
from ppc.ui.page import Changes, Event, LiveView, Page
from ppc.ui.rendering import render, render_fragments, render_progress
from ppc.ui.sharing import save_displayed_run
from ppc.ui.tabs import compress_panels
from ppc.ui.tabs.prompt_editor import PromptEditor
from ppc.ui.workspace import CompressState, PromptInputs

DERIVED_ID_SUFFIX = " soft"  # of the soft prompt in a stored run of another kind
OPENING_HINT = "Optional: type the first words for the model to continue"


class CompressTab:
    def __init__(self, page: Page) -> None:
        self.view = view = LiveView(page, "compress")
        self.editor = editor = PromptEditor(page)
        with gr.Row(elem_classes="toolbar"):
            placeholder = example_runs.DEFAULT_EXAMPLE.opening
            self._opening = components.create_opening("", placeholder, "compare-opening")
            editor.sampling.add_resample_button(page, "compare-another")
        page.fields.update(opening=self._opening)
        editor.bind_examples(self._opening)
        self._panes = components.create_stream({}, "comparison")
        self._refine = compress_panels.create_refine_panel(editor, view)
        self._save_status = compress_panels.create_export_menu(editor)
        self._create_panels()
        initial_values = self._render_state(page.workspace.value.compress, editor.n.value)
        for component, value in initial_values.items():
            component.value = value
        sample_fields = [self._opening, *editor.sampling.components]
        view.watch_inputs(editor.fields, "compress-tab")
        view.watch_inputs(sample_fields, "comparison")
        outputs = [self._opening, self._save_status, *self._refine.outputs]
        inputs = [*editor.fields, *sample_fields, editor.soft_prompt_id]
        view.bind_refresh(self._refresh, self._render_frame, inputs, [*initial_values, *outputs])
        self.outputs: list[Any] = [*outputs, *editor.inputs, *sample_fields, editor.soft_prompt_id]
        self.outputs += [self._tabs, self._questions]
        self.outputs += [each for panel in self._panels.values() for each in panel.outputs]

    def _create_panels(self) -> None:
        editor, self._panels = self.editor, {}  # by the kind of run, which is also the tab's id
        with gr.Tabs(elem_classes="panels", overflow_behavior="wrap") as self._tabs:
            with gr.Tab("What survived", id="probe"):
                editor.views["statistics"] = create_html("", "statistics")
                recall, self._questions = compress_panels.create_recall_panel(editor, self.view)
                self._panels["probe"] = recall
            with gr.Tab("Fidelity against n", id="sweep"):
                self._panels["sweep"] = compress_panels.create_sweep_panel(editor, self.view)
            with gr.Tab("Test it on your task", id="check"):
                self._panels["check"] = compress_panels.create_check_panel(editor)
            with gr.Tab("Use it in code", id="snippets"):
                compress_panels.create_snippets()
            with gr.Tab("How it works", id="method"):
                create_html(render("compress_explainer"), "compress-explainer")

    def _refresh(self, event: Event) -> None:
        """Compress, compare and measure, omitting what the workspace has for these inputs."""
        state, inputs = event.workspace.compress, self.editor.read_inputs(event)
        if not state.is_reloaded:
            self._reload_soft_prompt(event)
        if inputs != state.inputs:
            has_model = not state.inputs or state.inputs.model == inputs.model
            state.pending_stage = "Compressing…" if has_model else "Loading the model…"
            state.set_run(None, None)
            event.send({self._save_status: ""})
            is_starting = event.workspace.jobs.get("refine") is not state.refine_job
            if inputs != state.refined_inputs and not is_starting:
                event.workspace.cancel_job("refine")
                event.send(self._refine.render_run(None) | {self._refine.status: ""})
                state.refined_inputs = None
            self._compress_prompt(event, inputs)
        assert state.run
        try:
            self._compare_prompts(event, state.run)
        except InputError as error:
            state.comparison = state.comparison_inputs = None
            state.comparison_error = str(error)
        if state.needs_measurement:
            with event.follow_runs(lambda update: setattr(state, "run", update.run)):
                jobs.compression.measure_preview(event.job, state.run)
            state.needs_measurement = False
            if state.is_preview and example_runs.is_example(inputs.text):
                example_runs.share_result(inputs, state.run)

    def _reload_soft_prompt(self, event: Event) -> None:
        """Load the stored soft prompt that this browser tab showed before the page was loaded."""
        state, library = event.workspace.compress, Library(event.job.store)
        with suppress(InputError):  # a preview is not stored
            run_id = str(event[self.editor.soft_prompt_id]).removesuffix(DERIVED_ID_SUFFIX)
            run = call_in_thread(library.get_run, run_id)
            state.set_run(None, _get_soft_prompt_run(event, run))
        state.is_reloaded = True

    def _compress_prompt(self, event: Event, inputs: PromptInputs) -> None:
        """Set the run that was kept or shared for `inputs`, or else a new preview."""
        state, job = event.workspace.compress, event.job
        job.limits.validate_model(inputs.model)
        n = jobs.compression.limit_n(job, *inputs[:3]) if inputs.text else inputs.n
        if run := state.kept_runs.get(inputs._replace(n=n)):
            return state.set_run(inputs, run)
        if not (run := example_runs.shared_runs.get(inputs)):
            shown = state.comparison and (state.comparison.model, state.comparison.settings.text)
            if inputs.text and shown != inputs[:2]:
                with suppress(InputError):  # the preview or the comparison reports it
                    opening = self._read_opening(event, inputs.model, inputs.text)
                    sampling = self.editor.sampling.read_params(event)
                    settings = ComparisonSettings(inputs.text, n, inputs.form, opening, sampling)
                    state.comparison = jobs.inspection.start_comparison(job, inputs.model, settings)
            run = jobs.compression.run_preview(job, *inputs)
        state.set_run(inputs, run, is_preview=True)

    def _read_opening(self, event: Event, model_name: str, text: str) -> str:
        """Return the typed opening, or else the default one, which becomes the placeholder."""
        is_chat = bool(event.job.load_model(model_name).chat_template)
        opening = example_runs.get_default_opening(text, is_chat)
        placeholder = " ".join(opening.split()) or OPENING_HINT
        event.send({self._opening: gr.update(placeholder=placeholder)})
        return event[self._opening] or opening

    def _compare_prompts(self, event: Event, run: CompressionRun) -> None:
        def show_tokens(update: JobUpdate) -> None:
            state.comparison = update.run if update.done else state.comparison

        state, text = event.workspace.compress, run.settings.text
        typed_opening, sampling = event[self._opening], self.editor.sampling.read_params(event)
        if state.comparison_inputs == (typed_opening, sampling):
            return
        state.discard_comparison()
        event.send({self._save_status: ""})
        opening = self._read_opening(event, run.model, text)
        is_shared = state.is_preview and not typed_opening and example_runs.is_example(text)
        key = state.inputs, sampling
        if not (comparison := example_runs.shared_runs.get(key) if is_shared else None):
            with event.follow_runs(show_tokens):
                arguments = run.model, load_soft_prompt(run), opening, sampling
                comparison = jobs.inspection.run_comparison(event.job, *arguments)
            if is_shared and sampling == example_runs.COMPARISON_SAMPLING:
                example_runs.share_result(key, comparison)
        state.comparison, state.comparison_inputs = comparison, (typed_opening, sampling)
        if sampling.seed == event.workspace.seed_to_save:
            event.workspace.seed_to_save = None
            event.send({self._save_status: render_progress(save_displayed_run(event, comparison))})

    def _render_frame(self, event: Event, update: JobUpdate) -> Changes:
        state, views = copy(event.workspace.compress), self.editor.views
        changes = self._render_state(state, event[self.editor.n], update.error)
        if not (state.run or update.error):  # the stylesheet dims the previous figures
            del changes[views["compress_headline"]], changes[views["token_count"]]
        return changes

    def _render_state(self, state: CompressState, n: object, error: str = "") -> Changes:
        context = {"state": state, "run": state.run, "n": n, "error": error}
        context["is_measuring"] = state.needs_measurement and not error
        changes: Changes = {
            view: render(name, **context) for name, view in self.editor.views.items()
        }
        panes = render_fragments("comparison", **context)
        return changes | {self._panes: panes, self.editor.soft_prompt_id: state.soft_prompt_id}

    def restore_run(self, event: Event, run: Run) -> Changes:
        """Fill in the fields and the workspace. The refresh that follows displays them."""
        editor, state, settings = self.editor, event.workspace.compress, run.settings
        event.job.limits.validate_model(run.model)
        soft_run = _get_soft_prompt_run(event, run)
        shape = (soft_run.result.statistics if soft_run else None) or settings
        text = soft_run.settings.text if soft_run else settings.text
        for name in "compress", "refine":
            event.workspace.cancel_job(name)
        if soft_run:
            inputs = PromptInputs(run.model, text, shape.n, shape.form)
            state.set_run(inputs, soft_run)
        changes: Changes = {editor.text: text, editor.n: shape.n, editor.form: shape.form}
        changes |= self._refine.render_run(
            run if run.kind in ("compression", "composition") else None
        )
        changes |= {self._refine.status: "", self._save_status: ""}
        changes[editor.soft_prompt_id] = state.soft_prompt_id
        if config := getattr(settings, "config", None):
            effort = config.effort if config.effort in editor.page.policy.efforts[1:] else "quick"
            changes |= {editor.details: config.details, editor.effort: effort}
            changes |= {editor.messages: "\n".join(config.messages)} if config.messages else {}
        if run.kind == "comparison":
            state.comparison, state.comparison_inputs = run, (settings.opening, settings.sampling)
            changes[self._opening] = gr.update(value=settings.opening, placeholder=OPENING_HINT)
            changes |= editor.sampling.restore_params(settings.sampling)
        if run.kind == "probe":
            changes[self._questions] = "\n".join(map(" | ".join, settings.questions))
        if panel := self._panels.get(run.kind):
            changes |= panel.restore_run(event, run) | {self._tabs: gr.update(selected=run.kind)}
        return changes


def _get_soft_prompt_run(event: Event, run: Run) -> CompressionRun | None:
    """Return a run with the soft prompt of `run`, and that prompt's statistics."""
    if getattr(run.result, "statistics", None):
        return run
    if "soft" not in run.files:
        return None
    model, soft = event.job.load_model(run.model), load_soft_prompt(run)
    soft_run = jobs.compression.attach_soft_prompt(model, soft)
    return replace(soft_run, id=run.id + DERIVED_ID_SUFFIX, model=run.model)
