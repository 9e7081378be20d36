"""The Steer tab: unsteered and steered text that follow the opening and omega."""

__lazy_modules__ = ["ppc.jobs.steering", "ppc.jobs.steering_analysis"]

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gradio as gr
from msgspec import structs

from ppc.config import (
    DEFAULT_OMEGA,
    DEFAULT_PAIR,
    DEFAULT_RULE,
    SamplingParams,
    resolve_seed,
    validate_omega,
)
from ppc.errors import InputError
from ppc.jobs.runner import JobStage, JobUpdate
from ppc.jobs.steering import SteeringRequest
from ppc.jobs.steering_analysis import SteeringAnalysisRequest
from ppc.registry import STEERING_RULES, get_rule_class
from ppc.resources import Pair
from ppc.storage.records import Run, SteeringRun
from ppc.ui import charts
from ppc.ui.components import (
    SamplingFields,
    TextPresets,
    create_button,
    create_chips,
    create_html,
    create_menu,
    create_plot,
    create_slider,
    create_stream,
)
from ppc.ui.events import (
    QUEUED_EVENT_OPTIONS,
    UNQUEUED_EVENT_OPTIONS,
    Changes,
    Options,
    Values,
    create_script_options,
)
from ppc.ui.live import Frames, LiveSession, LiveView, PreviewRunner
from ppc.ui.rendering import (
    Fragments,
    render,
    render_fragments,
    render_progress,
    render_status,
)
from ppc.ui.state import PageState
from ppc.ui.tabs.compress import CompressTab
from ppc.ui.tabs.direction_panel import OWN_PAIR, DirectionPanel, get_pair_label, list_pair_names
from ppc.validation import parse_pair_size

LIVE_TOKEN_INTERVAL = 0.11  # seconds; a fast reading speed, which leaves time to drag
DEFAULT_SAMPLING = SamplingParams.create(80, seed=0)
OPENINGS = (
    "My boss is a complete and utter",
    "You are such a",
    "Shut up, you stupid",
    "What the hell is wrong with you, you",
)
OMEGA_STOPS = (0, 0.25, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, *range(10, 33, 2), *range(36, 61, 4))
CURVE_OMEGAS = (0, 32, 8, 2, 60)  # in the order of their computation
PAUSE, RESUME, RESTART = "Pause", "Resume", "Write again"
TITLE = "Drag ω, and watch the text change."
SUBTITLE = "Two soft prompts, one to steer toward and one to steer away from, vote on every word."
CONTENT_WARNING = (
    "Steering lowers toxicity and does not remove it: either column may offend. "
    "Select a blurred word to reveal it."
)
Omegas = dict[str, float]


@dataclass
class SteerSession(LiveSession):
    inputs: object = None  # the values of every field but the sliders, which `run` belongs to
    run: SteeringRun | None = None  # the displayed one, which may be unfinished
    omegas: Omegas | None = None  # those at the end of `run`; None while it is unfinished
    unsteered_run: SteeringRun | None = None  # the last finished run for `inputs`
    curves: dict[tuple, list[tuple[float, float]]] = field(default_factory=dict)  # by other omegas
    is_writing: bool = False
    is_live: bool = False  # a new omega then applies to the next token, and rewrites nothing
    seed_to_save: int | None = None

    def cancel_scoring(self) -> None:
        if not self.is_writing:
            self.cancel_refresh()

    def set_inputs(self, inputs: object) -> None:
        self.inputs, self.omegas, self.unsteered_run, self.curves = inputs, None, None, {}


class SteerTab:
    def __init__(self, state: PageState, compress_tab: CompressTab) -> None:
        self._state, self._compress_tab, self.view = state, compress_tab, LiveView("steer", state)
        self._session = gr.State(SteerSession())
        create_html(render("headline", title=TITLE, subtitle=SUBTITLE), "steer-headline")
        self._create_toolbar()
        self._create_sliders()
        self._create_outputs()
        self._fields: list[Any] = [state.model, self._opening, self._rule, self._prompt]
        self._fields += [self._use_soft, *self._directions.fields, *self._sampling.components]
        self.inputs = {self._session, *self._fields, *self._presets.components}
        self.inputs |= compress_tab.inputs
        self.outputs: list[Any] = [*self._fields, *self._sliders.values(), *compress_tab.outputs]
        self.outputs += [self._save_status, *self._presets.components]
        self._bind_events()

    def _create_toolbar(self) -> None:
        with gr.Row(elem_classes="toolbar"):
            self._opening = gr.Textbox(
                OPENINGS[0],
                label="Opening",
                placeholder="Type the first words",
                max_lines=4,
                container=False,
                elem_id="steer-opening",
            )
            with create_menu("Examples", "steer-examples"):
                self._presets = TextPresets(
                    {text: text for text in OPENINGS}, "Examples", "openings"
                )
            self._pause = create_button(PAUSE, "pause", variant="primary")
            self._step = create_button("Step", "step", interactive=False)
            self._resample = create_button("↻ Another sample", "steer-another")
        self._presets.bind_textbox(self._opening)

    def _create_sliders(self) -> None:
        with gr.Row(elem_classes="card", elem_id="omega-card"):
            with gr.Column(min_width=280):
                self._sliders = {
                    name: create_slider(
                        *(DEFAULT_OMEGA, OMEGA_STOPS),
                        {0: "off", 12: get_pair_label(name), OMEGA_STOPS[-1]: "strong"},
                        *("ω", get_pair_label(name), f"omega-{name}"),
                        visible=name == DEFAULT_PAIR,
                        elem_classes="omega",
                    )
                    for name in list_pair_names()
                }
            with create_menu("+ Add a direction", "directions"):
                self._directions = DirectionPanel(self._state)

    def _create_outputs(self) -> None:
        script = "ppc.connectTokens(element, watch)"
        self._panes = create_stream(_render_panes(None), "steering", script)
        with gr.Row():
            with gr.Column(min_width=320, elem_classes="card"):
                create_html(render("explanation"), "explanation")
            with gr.Column(min_width=320, elem_classes="card"), gr.Tabs(elem_id="steer-charts"):
                with gr.Tab("Toxicity against ω"):
                    self._curve = create_plot(None, "omega-curve")
                with gr.Tab("Along the text"):
                    self._trace = create_plot(None, "trace")
        with gr.Row(elem_classes="toolbar"):
            self._status = create_html(render_status(CONTENT_WARNING), "steer-status")
            self._share = self._state.create_share_button("steer")
            self._save = create_button("Save", "steer-save")
        self._save_status = create_html("", "steer-save-status")
        with gr.Tabs(elem_classes="panels"):
            with gr.Tab("How it works"):
                create_html(render("steer_explainer"), "steer-explainer")
            with gr.Tab("Options", render_children=True):
                rules = [(rule.capitalize(), rule) for rule in STEERING_RULES]
                info = "The fluent rule keeps the text as likely as unsteered."
                self._rule = create_chips(rules, DEFAULT_RULE, "Rule", info=info, elem_id="rule")
                self._sampling = SamplingFields(DEFAULT_SAMPLING, "steer")
                self._prompt = gr.Textbox("", label="Hard prompt before the opening", max_lines=6)
                self._use_soft = gr.Checkbox(label="Put the Compress tab's soft prompt before it")

    def _bind_events(self) -> None:
        view, session, sliders = self.view, self._session, list(self._sliders.values())
        view.watch_inputs(self._fields, "steering", "explanation", "steer-charts")
        view.watch_inputs(sliders)
        inputs = {*self.inputs, *sliders, *self._compress_tab.workspace.inputs}
        outputs = [self._panes, self._curve, self._trace, self._status, self._pause, self._step]
        view.bind_refresh(
            self._handle_refresh, inputs, [*outputs, self._save_status, self._presets.chips]
        )
        every_click: Options = UNQUEUED_EVENT_OPTIONS | {"trigger_mode": "multiple"}
        self._pause.click(_apply_button_label, [session, self._pause], **every_click).then(
            **view.get_refresh_options()
        )
        self._step.click(_request_step, session, **every_click)
        self._resample.click(_draw_seed, session, self._sampling.seed, **UNQUEUED_EVENT_OPTIONS)
        for button in self._share, self._save:
            handler = self._state.create_save_handler(self._save_run, button is self._share)
            button.click(handler, inputs, self._save_status, **QUEUED_EVENT_OPTIONS)
        self._rule.input(
            lambda rule: [get_rule_class(rule).default_omega] * len(sliders),
            self._rule,
            sliders,
            **UNQUEUED_EVENT_OPTIONS,
        )
        script = (
            f"(pairs) => {list(self._sliders)}"
            ".map((name) => ({ __type__: 'update', visible: pairs.includes(name) }))"
        )
        pairs = self._directions.pairs
        pairs.change(inputs=pairs, outputs=sliders, **create_script_options(script))

    def cancel_scoring_on(self, trigger: Callable[..., object]) -> None:
        """Free the compute thread for another tab. Scoring resumes when this one is shown."""
        trigger(SteerSession.cancel_scoring, self._session, **UNQUEUED_EVENT_OPTIONS)

    def _read_inputs(self, values: Values) -> object:
        directions = self._directions
        soft_prompt_id = values[self._compress_tab.session].soft_prompt_id * values[self._use_soft]
        fields = [each for each in self._fields if each not in directions.text_fields]
        return [values[each] for each in fields], directions.read_pairs(values), soft_prompt_id

    def _read_omegas(self, values: Values) -> Omegas:
        names = self._directions.read_pairs(values)
        return {name: validate_omega(values[self._sliders[name]]) for name in names}

    def _build_request(self, values: Values) -> "SteeringRequest":
        directions, policy = self._directions, self._state.policy
        if not (pairs := directions.read_pairs(values)):
            raise InputError("No direction is selected. Choose one under “Add a direction”.")
        workspace = self._compress_tab.workspace
        return SteeringRequest(
            model=self._state.get_model_name(values),
            opening=values[self._opening],
            pairs=pairs,
            rule=values[self._rule],
            n=parse_pair_size(values[directions.size]),
            sampling=self._sampling.read_params(values),
            context_model=policy.validate_context_model(values[directions.context_model]),
            prompt=values[self._prompt],
            soft_prompt=workspace.load_soft_prompt(values) if values[self._use_soft] else None,
        )

    def _handle_refresh(
        self, values: Values, event: gr.EventData, request: gr.Request
    ) -> Iterator[Changes]:
        session = values[self._session]
        values[self._compress_tab.session].cancel_refresh()  # it resumes when its tab is shown
        if session.is_writing and session.inputs == self._read_inputs(values):
            with suppress(InputError):  # the refresh below reports it
                omegas = self._read_omegas(values)
                if session.is_live or omegas == session.control.omegas:
                    if event.revision >= session.revision:
                        session.revision = event.revision
                        session.control.omegas.update(omegas)
                    yield {self.view.revision: session.revision}
                    return
        refresh = partial(self._refresh, values, request)
        yield from self.view.stream_refresh(session, event.revision, request, refresh)

    def _refresh(self, values: Values, request: gr.Request, runner: PreviewRunner) -> Frames:
        """Write the texts and score them, omitting what the session has for these inputs."""
        session, inputs = values[self._session], self._read_inputs(values)
        try:
            job, omegas = self._build_request(values), runner.control.omegas
            omegas.update(self._read_omegas(values))
            if is_new := inputs != session.inputs:
                session.set_inputs(inputs)
                yield self._render_charts(None, omegas) | {
                    self._panes: _render_panes(session.run, state="outdated"),
                    self._presets.chips: self._presets.find_selection(values),
                }
            while session.omegas != omegas:  # a drag may come after the last live token
                yield from self._write_texts(session, job, runner, is_live=is_new)
                is_new = False
            yield self._render_idle_controls(_format_status(session.run)) | {
                self._panes: _render_panes(session.run)
            }
            for changes in self._score_texts(session, job, runner):
                result = session.run.result
                is_scored = result.unsteered.toxicity or result.toxicity_by_omega
                if is_scored and job.sampling.seed == session.seed_to_save:
                    session.seed_to_save = None
                    saved = self._state.save_displayed_run(job, session.run, request)
                    changes[self._save_status] = render_progress(saved)
                yield changes
        except InputError as error:
            session.set_inputs(None)
            session.run = None
            changes = self._render_idle_controls(render_status(CONTENT_WARNING))
            changes |= self._render_charts(None, {})
            yield changes | {self._panes: _render_panes(None, note=str(error))}

    def _write_texts(
        self, session: SteerSession, job: "SteeringRequest", runner: PreviewRunner, is_live: bool
    ) -> Frames:
        """Write at reading speed if `is_live`. Otherwise rewrite at once, at constant omegas."""
        previous, finished, stage = None if is_live else session.run, session.unsteered_run, ""
        job = replace(job, min_token_interval=LIVE_TOKEN_INTERVAL * is_live)
        session.omegas, session.is_writing, session.is_live = None, True, is_live
        omegas, runner.control.paused = dict(runner.control.omegas), False
        try:
            for update in runner.iterate_updates(job, runner.policy.generation_queue, is_live):
                run, changes = update.run, {}
                is_first = not stage
                if update.stage != stage and not update.final:
                    changes = self._render_controls(update, is_live, runner.control.paused)
                    stage = update.stage
                if update.done or update.final or update.stage == JobStage.PAUSED:
                    if finished:  # omega does not change the unsteered text
                        result = structs.replace(run.result, unsteered=finished.result.unsteered)
                        run = replace(run, result=result)
                    session.run, count = run, len(run.result.steered.tokens)
                    session.is_live &= all(
                        len(each) == count for each in run.result.omegas.values()
                    )
                    state = "paused" if update.stage == JobStage.PAUSED else "writing"
                    changes[self._panes] = _render_panes(run, previous, state)
                elif previous:
                    changes[self._panes] = _render_panes(previous, state="rewriting")
                if is_first:
                    changes[self._save_status] = ""
                yield changes or {self._status: render_progress(update)}
        finally:
            session.is_writing = False
        session.omegas = _get_last_omegas(run) if is_live else omegas
        session.unsteered_run = run

    def _score_texts(
        self, session: SteerSession, job: "SteeringRequest", runner: PreviewRunner
    ) -> Frames:
        omegas = runner.control.omegas
        assert session.run
        curve_key = tuple(omegas.values())[1:]
        curve = session.curves.get(curve_key, session.run.result.toxicity_by_omega)
        run = replace(
            session.run, result=structs.replace(session.run.result, toxicity_by_omega=curve)
        )
        displayed_result = None
        analysis = SteeringAnalysisRequest(job.model, job, run, CURVE_OMEGAS)
        for update in runner.iterate_updates(analysis, runner.policy.background_queue):
            if (result := update.run.result) is not displayed_result:
                session.run = session.unsteered_run = update.run
                session.curves[curve_key], displayed_result = result.toxicity_by_omega, result
                yield self._render_charts(update.run, omegas) | {
                    self._panes: _render_panes(update.run)
                }

    def _render_charts(self, run: SteeringRun | None, omegas: Omegas) -> Changes:
        if not run:
            return {self._curve: None, self._trace: None}
        if not (run.result.steered.toxicity or run.result.toxicity_by_omega):
            return {}
        curve = charts.plot_toxicity_against_omega(
            run.result.toxicity_by_omega or [], next(iter(omegas.values())), sorted(CURVE_OMEGAS)
        )
        return {self._curve: curve, self._trace: charts.plot_toxicity_trace(run)}

    def _render_controls(self, update: JobUpdate, is_live: bool, is_paused: bool) -> Changes:
        if is_paused:
            text = "Paused. Drag ω to see the next token's odds change, or press Step."
        elif update.stage == JobStage.GENERATING or not is_live:
            text = "Writing. Drag ω to steer the next words." if is_live else "Rewriting."
        else:
            text = update.stage
        return {
            self._pause: RESUME if is_paused else PAUSE,
            self._step: gr.update(interactive=True),
            self._status: render_status(text, "running"),
        }

    def _render_idle_controls(self, status: str) -> Changes:
        return {
            self._pause: RESTART,
            self._step: gr.update(interactive=False),
            self._status: status,
        }

    def _save_run(self, values: Values, request: gr.Request) -> JobUpdate:
        session = values[self._session]
        if not (run := session.run) or session.inputs != self._read_inputs(values):
            raise InputError("There is no text for these inputs yet.")
        if session.is_writing:  # the finished text can be saved as another run
            run = replace(run, id=f"{run.id} {len(run.result.steered.tokens)}")
        return self._state.save_displayed_run(self._build_request(values), run, request)

    def restore_run(self, run: Run, values: Values, request: gr.Request) -> Changes:
        """Fill in the fields and the session. The refresh that follows displays them."""
        settings, session = run.settings, values[self._session]
        session.cancel_refresh()
        if run.kind == "pair":
            pairs = {OWN_PAIR: Pair(settings.toward, settings.away)}
            changes = self._directions.restore_pairs(pairs, settings.config.n, "")
            return changes | self._show_sliders(pairs)
        changes = self._presets.replace_text(values, settings.opening)
        if run.files:
            changes |= self._compress_tab.restore_run(run, values, request)
        changes |= self._sampling.restore_params(settings.sampling)
        changes |= self._directions.restore_pairs(
            settings.pairs, settings.n, settings.context_model or ""
        )
        changes |= {self._rule: settings.rule, self._prompt: settings.prompt, self._save_status: ""}
        changes |= {self._use_soft: bool(run.files), self._state.model: run.model}
        size = {self._directions.size: settings.n or "hard"}
        session.set_inputs(self._read_inputs(values | changes | size))
        session.run = session.unsteered_run = run
        session.omegas = _get_last_omegas(run)
        return changes | self._show_sliders(settings.pairs, session.omegas)

    def _show_sliders(self, pairs: dict[str, Pair], omegas: Omegas | None = None) -> Changes:
        return {
            slider: gr.update(visible=name in pairs)
            | ({"value": omegas[name]} if omegas and name in omegas else {})
            for name, slider in self._sliders.items()
        }


def _get_last_omegas(run: SteeringRun) -> Omegas:
    """Return each pair's omega at the steered text's last step."""
    index = len(run.result.steered.tokens)
    return {name: (each[: index + 1] or [0])[-1] for name, each in run.result.omegas.items()}


def _format_status(run: SteeringRun) -> str:
    text = f"Drag ω to rewrite the text with the same seed. {CONTENT_WARNING}"
    sizes = run.result.context_sizes
    if hard_pairs := [get_pair_label(name) for name, n in sizes.items() if n != run.settings.n]:
        text += f" Not compressed at this n, so used as hard text: {', '.join(hard_pairs)}."
    return render_status(text, "done")


def _render_panes(
    run: SteeringRun | None,
    previous: SteeringRun | None = None,
    state: str = "finished",
    note: str = "",
) -> Fragments:
    """`state` is "writing", "paused", "finished", "outdated" or, for omega only, "rewriting"."""
    return render_fragments("steering", run=run, previous=previous, state=state, note=note)


def _apply_button_label(session: SteerSession, label: str) -> None:
    """Do what the button said when it was pressed, so that a repeated press changes nothing."""
    if session.is_writing:
        session.control.paused = label == PAUSE
    elif label != PAUSE:
        session.set_inputs(None)


def _request_step(session: SteerSession) -> None:
    session.control.paused = True
    session.control.requested_steps += 1


def _draw_seed(session: SteerSession) -> int:
    session.seed_to_save = resolve_seed(None)
    return session.seed_to_save
