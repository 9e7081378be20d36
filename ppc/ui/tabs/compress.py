"""The Compress tab: a preview and a comparison that follow the prompt and n."""

__lazy_modules__ = [
    "ppc.evaluation.attribution",
    "ppc.jobs.compression",
    "ppc.jobs.compute",
    "ppc.jobs.preview",
    "ppc.prompting.soft_prompt",
]

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import gradio as gr

from ppc.config import DEFAULT_SOFT_TOKEN_COUNT, resolve_seed
from ppc.errors import InputError
from ppc.evaluation.attribution import attribute_words
from ppc.jobs.compression import extract_soft_prompt_run
from ppc.jobs.compute import call_on_compute_thread, get_model
from ppc.jobs.preview import (
    PreviewMeasurementRequest,
    create_comparison_request,
    create_preview_request,
)
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.storage.records import ComparisonRun, CompressionRun, Run
from ppc.ui import example_runs
from ppc.ui.components import (
    SamplingFields,
    TextPresets,
    create_button,
    create_chips,
    create_html,
    create_menu,
    create_slider,
    create_stream,
)
from ppc.ui.events import (
    QUEUED_EVENT_OPTIONS,
    UNQUEUED_EVENT_OPTIONS,
    Changes,
    Values,
    create_script_options,
)
from ppc.ui.live import Frames, LiveView, PreviewRunner
from ppc.ui.rendering import Fragments, render, render_error, render_fragments, render_progress
from ppc.ui.state import PageState
from ppc.ui.tabs.check_panel import CheckPanel
from ppc.ui.tabs.export_panel import ExportPanel, create_snippets
from ppc.ui.tabs.recall_panel import RecallPanel
from ppc.ui.tabs.refine_panel import RefinePanel
from ppc.ui.tabs.sweep_panel import SweepPanel
from ppc.ui.tabs.workspace import CompressSession, PromptInputs, Workspace

N_STOPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
MARKED_WORD_COUNT = 8  # for each soft token
FORM_CHOICES = [("Deep", "deep"), ("Embedding", "embedding")]
OPENING_HINT = "Optional: type the first words for the model to continue"
SELECT_SCRIPT = "ppc.connectSoftTokens(element, (index) => trigger('select', { index }))"


class CompressTab:
    def __init__(self, state: PageState) -> None:
        self._state, self.view = state, LiveView("compress", state)
        self._create_layout(session := self._create_session())
        self.session = gr.State(session)
        self.workspace = workspace = Workspace(
            state,
            self.view,
            self.session,
            self._soft_prompt_id,
            text=self._text,
            n=self._n,
            form=self._form,
            effort=self._effort,
            details=self._details,
            messages=self._messages,
        )
        self._refine = RefinePanel(workspace, self._actions, self._options, self._card_footer)
        self._export = ExportPanel(workspace, self._actions, self._card_footer)
        self._create_panels(session)
        self._result: list[Any] = list(self._render_result(session))
        self.inputs = {*self._presets.components, self.session, self._refine.session}
        self.outputs: list[Any] = [*self._presets.components, self._n, self._form, self._effort]
        self.outputs += [self._details, self._messages, self._opening, *self._sampling.components]
        self.outputs += [self._panels, self._attribution, self._export.status]
        for panel in self._refine, self._recall, self._sweep, self._check:
            self.outputs += panel.outputs
        self._bind_events()

    def _create_session(self) -> CompressSession:
        session, model = CompressSession(), self._state.policy.default_model
        if run := example_runs.load_first_screen_run(model, "compression"):
            settings = run.settings
            session.set_run(PromptInputs(model, settings.text, settings.n, settings.form), run)
            session.comparison = example_runs.load_first_screen_run(model, "comparison")
            assert session.comparison
            session.comparison_inputs = "", session.comparison.settings.sampling
        return session

    def _create_layout(self, session: CompressSession) -> None:
        self._headline = create_html(render("compress_headline", run=session.run), "headline")
        self._soft_prompt_id = self._state.create_hidden_value(session.soft_prompt_id)
        with gr.Row(elem_id="editor"):
            with gr.Column(scale=3, min_width=320, elem_classes="card"):
                self._create_editor(session.run)
            with gr.Column(scale=2, min_width=320, elem_classes="card", elem_id="result-card"):
                self._card = create_html(_render_card(session), "result", SELECT_SCRIPT)
                ticks: dict[float, str] = {n: str(n) for n in N_STOPS if n.bit_count() == 1}
                self._n = create_slider(
                    DEFAULT_SOFT_TOKEN_COUNT, N_STOPS, ticks, "n", "soft tokens", "n"
                )
                with gr.Row(elem_classes="toolbar") as self._actions:
                    self._create_options()
                self._card_footer = gr.Column(elem_id="card-footer", min_width=0)
        with gr.Row(elem_classes="toolbar"):
            self._opening = gr.Textbox(
                label="Opening",
                placeholder=example_runs.DEFAULT_EXAMPLE.opening,
                max_lines=4,
                container=False,
                elem_id="compare-opening",
            )
            self._resample = create_button("↻ Another sample", "compare-another")
        self._panes = create_stream(_render_comparison(session.comparison), "comparison")

    def _create_editor(self, run: CompressionRun | None) -> None:
        with gr.Row(elem_classes="toolbar"):
            self._token_count = create_html(render("token_count", run=run), "token-count")
            texts = {label: example.text for label, example in example_runs.EXAMPLES.items()}
            self._presets = TextPresets(texts, "Examples", "examples")
        with gr.Column(elem_id="marked-prompt"):
            script = "ppc.connectMarks(element, watch, {})"
            self._attribution = create_html("", "attribution", script.format("true"))
            lost_details = _render_lost_details(run)
            self._lost = create_html(lost_details, "lost-details", script.format("false"))
            self._text = gr.Textbox(
                example_runs.DEFAULT_EXAMPLE.text,
                label="Hard prompt",
                placeholder="Type or paste a prompt",
                lines=7,
                max_lines=7,
                container=False,
                autoscroll=False,
                elem_id="prompt",
            )
        self._presets.bind_textbox(self._text)
        create_html(render("prompt_legend"), "prompt-legend")

    def _create_options(self) -> None:
        with create_menu("Options", "compress-options") as self._options:
            self._form = create_chips(
                FORM_CHOICES, example_runs.DEFAULT_PREVIEW_FORM, "Form", elem_id="form"
            )
            efforts = [(each.capitalize(), each) for each in self._state.policy.efforts]
            self._effort = create_chips(efforts[1:], "quick", "Effort of Refine", elem_id="effort")
            self._details = gr.Checkbox(label="Refine also trains on reciting the prompt")
            self._messages = gr.Textbox(
                "", label="For a chat model: messages that users will send, one a line", lines=2
            )
            self._sampling = SamplingFields(example_runs.COMPARISON_SAMPLING, "compare")

    def _create_panels(self, session: CompressSession) -> None:
        with gr.Tabs(elem_classes="panels", overflow_behavior="wrap") as self._panels:
            with gr.Tab("What survived", id="probe"):
                self._statistics = create_html(render("statistics", run=session.run), "statistics")
                self._recall = RecallPanel(self.workspace)
            with gr.Tab("Fidelity against n", id="sweep"):
                self._sweep = SweepPanel(self.workspace)
            with gr.Tab("Test it on your task", id="check"):
                self._check = CheckPanel(self.workspace)
            with gr.Tab("Use it in code", id="snippets"):
                create_snippets()
            with gr.Tab("How it works", id="method"):
                create_html(render("compress_explainer"), "compress-explainer")

    def _bind_events(self) -> None:
        view, workspace = self.view, self.workspace
        sample_fields = [self._opening, *self._sampling.components]
        view.watch_inputs(workspace.prompt_fields, "compress-tab")
        self._text.change(
            inputs=self._text, **create_script_options("(text) => ppc.savePrompt(text)")
        )
        self._state.page.load(
            inputs=self._text,
            outputs=self._text,
            **create_script_options("(text) => ppc.loadPrompt(text)"),
        )
        view.watch_inputs(sample_fields, "comparison")
        inputs = {*workspace.inputs, *sample_fields, *self.inputs}
        outputs = [*self._result, self._panes, self._presets.chips, self._opening]
        outputs += [self._attribution, self._export.status, *self._refine.result_outputs]
        view.bind_refresh(self._handle_refresh, inputs, outputs)
        self._resample.click(
            _draw_seed, self.session, self._sampling.seed, **UNQUEUED_EVENT_OPTIONS
        )
        self._card.select(
            _render_attribution, self.session, self._attribution, **QUEUED_EVENT_OPTIONS
        )

    def _handle_refresh(
        self, values: Values, event: gr.EventData, request: gr.Request
    ) -> Iterator[Changes]:
        refresh = partial(self._refresh, values, request)
        yield from self.view.stream_refresh(values[self.session], event.revision, request, refresh)

    def _refresh(self, values: Values, request: gr.Request, runner: PreviewRunner) -> Frames:
        """Compress, compare and measure, omitting what the session has for these inputs."""
        session, inputs = values[self.session], self.workspace.read_inputs(values)
        try:
            model_name = self._state.get_model_name(values)
            if inputs != session.inputs:
                yield self._discard_run(values, inputs)
                self._state.policy.validate_lengths(prompt=inputs.text)
                job = create_preview_request(model_name, inputs.text, inputs.n, inputs.form)
                session.set_run(inputs, runner.run_to_completion(job))
            yield from self._compare(values, request, runner)
            yield from self._measure(session, runner)
        except InputError as error:
            changes = self._render_result(session, error=error)
            if not session.run:
                session.comparison = None
                note = "There is nothing to compare until the prompt is compressed."
                changes[self._panes] = _render_comparison(None, note=note)
            yield changes

    def _discard_run(self, values: Values, inputs: PromptInputs) -> Changes:
        session = values[self.session]
        has_model = not session.inputs or session.inputs.model == inputs.model
        session.set_run(None, None)
        stage = "Compressing…" if has_model else "Loading the model…"
        changes = self._render_result(session, stage=stage, n=inputs.n)
        del changes[self._headline], changes[self._token_count]  # the stylesheet dims them
        if inputs != session.refined_inputs:
            values[self._refine.session].cancel_job()
            session.refined_inputs = None
            changes |= self._refine.render_run(None)
        return changes | {
            self._panes: _render_comparison(session.comparison, is_outdated=True),
            self._presets.chips: self._presets.find_selection(values),
            self._attribution: "",
            self._export.status: "",
        }

    def _compare(self, values: Values, request: gr.Request, runner: PreviewRunner) -> Frames:
        session = values[self.session]
        run, previous, changes = session.run, session.comparison, self._render_result(session)
        try:
            sampling, typed_opening = self._sampling.read_params(values), values[self._opening]
            if session.comparison_inputs == (typed_opening, sampling):
                yield changes | {self._panes: _render_comparison(previous)}
                return
            session.comparison_inputs, is_chat = None, bool(get_model(run.model).chat_template)
            default_opening = example_runs.get_default_opening(run.settings.text, is_chat)
            placeholder = " ".join(default_opening.split()) or OPENING_HINT
            changes[self._opening] = gr.update(placeholder=placeholder)
            job = create_comparison_request(run, typed_opening or default_opening, sampling)
            yield changes | {self._panes: _render_comparison(previous, is_outdated=True)}
            for update in runner.iterate_updates(job):
                if update.done or update.final:
                    session.comparison = update.run
                    earlier = None if update.final else previous
                    panes = _render_comparison(update.run, earlier, is_finished=update.final)
                    yield {self._panes: panes}
            session.comparison_inputs = typed_opening, sampling
            if sampling.seed == session.seed_to_save:
                session.seed_to_save = None
                saved = self._state.save_displayed_run(job, update.run, request)
                yield {self._export.status: render_progress(saved)}
        except InputError as error:
            session.comparison = session.comparison_inputs = None
            yield changes | {self._panes: _render_comparison(None, note=str(error))}

    def _measure(self, session: CompressSession, runner: PreviewRunner) -> Frames:
        if not ((run := session.run) and _can_measure(run)):
            return
        job = PreviewMeasurementRequest(run.model, run)
        for update in runner.iterate_updates(job, runner.policy.background_queue):
            if session.run is not run:  # a longer measurement has replaced it
                return
            if update.run is not run:
                session.run = run = update.run
                yield self._render_result(session)

    def _render_result(self, session: CompressSession, **card_options: Any) -> Changes:
        run = session.run
        return {
            self._headline: render("compress_headline", run=run),
            self._token_count: render("token_count", run=run),
            self._card: _render_card(session, **card_options),
            self._lost: _render_lost_details(run),
            self._statistics: render("statistics", run=run),
            self._soft_prompt_id: session.soft_prompt_id,
        }

    def restore_run(self, run: Run, values: Values, request: gr.Request) -> Changes:
        """Fill in the fields and the session. The refresh that follows displays them."""
        policy, session, settings = self._state.policy, values[self.session], run.settings
        model = policy.validate_model(run.model)
        soft_run = extract_soft_prompt_run(run, model) if run.files else None
        statistics = soft_run.result.statistics if soft_run else None
        shape = statistics or settings
        inputs = PromptInputs(model, settings.text, shape.n, shape.form)
        changes = self._presets.replace_text(values, inputs.text) | self._refine.render_run(run)
        changes |= {self._n: inputs.n, self._form: inputs.form}
        changes |= {self._attribution: "", self._export.status: ""}
        session.cancel_refresh()
        values[self._refine.session].cancel_job()
        if soft_run:
            session.set_run(inputs, replace(soft_run, model=model))
        if config := getattr(settings, "config", None):
            changes[self._details] = config.details
            if config.messages:
                changes[self._messages] = "\n".join(config.messages)
            changes[self._effort] = (
                config.effort if config.effort in policy.efforts[1:] else "quick"
            )
        if run.kind == "comparison":
            session.comparison, session.comparison_inputs = (
                run,
                (settings.opening, settings.sampling),
            )
            changes[self._opening] = gr.update(value=settings.opening, placeholder=OPENING_HINT)
            changes |= self._sampling.restore_params(settings.sampling)
        panels: dict[str, Any] = {"probe": self._recall, "sweep": self._sweep, "check": self._check}
        if panel := panels.get(run.kind):
            changes |= panel.restore_run(run) | {self._panels: gr.Tabs(selected=run.kind)}
        return changes


def _draw_seed(session: CompressSession) -> int:
    session.seed_to_save = resolve_seed(None)
    return session.seed_to_save


def _can_measure(run: CompressionRun | None) -> bool:
    """Return whether `run` lacks the last figure that a measurement can give."""
    if not (run and run.settings.text and (statistics := run.result.statistics)):
        return False
    return statistics.chunk_count == 1 and statistics.truncation_fidelity is None


def _render_card(
    session: CompressSession, stage: str = "Compressing…", n: object = None, error: object = None
) -> str:
    """`n` and `stage` are shown while there is no run."""
    pending_n = n if isinstance(n, int) else DEFAULT_SOFT_TOKEN_COUNT
    is_measuring = _can_measure(session.run) and not error
    return render(
        "result", session=session, stage=stage, n=pending_n, error=error, is_measuring=is_measuring
    )


def _render_lost_details(run: CompressionRun | None) -> str:
    details = run.result.statistics.details if run and run.result.statistics else None
    marks = [(detail.start, detail.end, 1) for detail in details or () if not detail.is_kept]
    return render("marks", text=run.settings.text, marks=marks) if run and marks else ""


def _render_attribution(session: CompressSession, event: gr.EventData) -> str:
    if not (run := session.run):
        return ""
    soft_prompt_id = session.soft_prompt_id
    try:
        rows = _attribute_words(run.model, run.files["soft"])
    except InputError as error:
        return render_error(error)
    if session.soft_prompt_id != soft_prompt_id:
        return gr.skip()
    words = sorted(rows[int(event.index) % len(rows)], key=lambda word: -word[2])
    return render("marks", text=run.settings.text, marks=words[:MARKED_WORD_COUNT])


@lru_cache(maxsize=4)
def _attribute_words(model_name: str, content: bytes) -> list[list[tuple[int, int, float]]]:
    model = get_model(model_name)
    return call_on_compute_thread(lambda: attribute_words(model, SoftPrompt.from_bytes(content)))


def _render_comparison(
    run: ComparisonRun | None,
    previous: ComparisonRun | None = None,
    is_finished: bool = True,
    is_outdated: bool = False,
    note: str = "",
) -> Fragments:
    """The rest of the `previous` texts stays in view, dimmed, while `run` repeats them."""
    if not (run and previous and previous.settings.opening == run.settings.opening):
        previous = None
    states = {"is_finished": is_finished and not is_outdated, "is_outdated": is_outdated}
    return render_fragments("comparison", run=run, previous=previous, note=note, **states)
