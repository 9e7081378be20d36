"""The Steer tab: unsteered and steered text that follow the opening and omega."""

from collections.abc import Hashable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, cast

import gradio as gr
from msgspec import structs

from ppc import jobs, resources
from ppc.config import (
    DEFAULT_OMEGA,
    DEFAULT_OMEGAS,
    DEFAULT_PAIR,
    DEFAULT_PAIR_SIZE,
    DEFAULT_RULE,
    STEERING_RULES,
    SamplingParams,
    validate_omega,
)
from ppc.errors import InputError
from ppc.jobs.job import Job, JobStage, JobUpdate, SteeringControl
from ppc.resources import Pair
from ppc.storage.records import Run, SteeringRun, SteeringSettings
from ppc.ui import charts, components, example_runs, sharing
from ppc.ui.components import create_button, create_html, create_menu, create_plot, create_slider
from ppc.ui.page import Changes, Event, LiveView, Page, create_script_options
from ppc.ui.rendering import render, render_fragments, render_progress, render_status
from ppc.ui.tabs.compress import CompressTab
from ppc.ui.tabs.directions import OWN_PAIR, PAIR_LABELS, Directions
from ppc.ui.workspace import SteerState
from ppc.validation import parse_pair_size

LIVE_TOKEN_SECONDS = 0.11  # a fast reading speed, which leaves time to drag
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
OPENING_HINT = "Type the first words"
TITLE = "Drag ω, and watch the text change."
SUBTITLE = "Two soft prompts, one to steer toward and one to steer away from, vote on every word."
CONTENT_WARNING = (
    "Steering lowers toxicity and does not remove it: either column may offend. "
    "Select a blurred word to reveal it."
)


class SteerTab:
    def __init__(self, page: Page, compress_tab: CompressTab) -> None:
        self._page, self._compress_tab, self.view = page, compress_tab, LiveView(page, "steer")
        create_html(render("headline", title=TITLE, subtitle=SUBTITLE), "steer-headline")
        with gr.Row(elem_classes="toolbar") as toolbar:
            self._opening = components.create_opening(OPENINGS[0], OPENING_HINT, "steer-opening")
            with create_menu("Examples", "steer-examples"):
                examples = components.create_chips(
                    [*OPENINGS], OPENINGS[0], "Examples", container=False, elem_id="openings"
                )
            self._pause = create_button(PAUSE, "pause", variant="primary")
            self._step = create_button("Step", "step", interactive=False)
        with gr.Row(elem_classes="card", elem_id="omega-card"):
            with gr.Column(min_width=280):
                self._sliders = {name: _create_omega_slider(name) for name in PAIR_LABELS}
            with gr.Accordion("+ Add a direction", open=False, elem_id="directions"):
                self._directions = Directions(page)
        save_toolbar = self._create_outputs()
        self._fields: list[Any] = [page.model, self._opening, self._rule, self._prompt]
        self._fields += [self._use_soft, *self._directions.other_fields, *self._sampling.components]
        fields, sliders = [*self._fields, *self._directions.text_fields], [*self._sliders.values()]
        self.inputs: list[Any] = [*fields, *sliders, *compress_tab.editor.fields]
        self.outputs: list[Any] = [*fields, *sliders, self._save_status]
        components.bind_examples(examples, [self._opening], {x: [x] for x in OPENINGS})
        page.fields.update(steer_opening=self._opening, steer_prompt=self._prompt, rule=self._rule)
        page.fields.update({f"omega_{name}": each for name, each in self._sliders.items()})
        with toolbar:
            self._sampling.add_resample_button(page, "steer-another")
        with save_toolbar:
            arguments = self._get_run, self.inputs, self._save_status
            sharing.add_save_button(page, "Share", "steer-share", *arguments)
            sharing.add_save_button(page, "Save", "steer-save", *arguments)
        self._bind_events(fields, sliders)

    def _create_outputs(self) -> gr.Row:
        """Return the toolbar that follows the texts."""
        panes = render_fragments("steering", run=None, previous=None, state="finished", note="")
        script = "ppc.connectTokens(element, watch)"
        self._panes = components.create_stream(panes, "steering", script)
        with gr.Row():
            with gr.Column(min_width=320, elem_classes="card"):
                create_html(render("explanation"), "explanation")
            with gr.Column(min_width=320, elem_classes="card"), gr.Tabs(elem_id="steer-charts"):
                with gr.Tab("Toxicity against ω"):
                    self._curve = create_plot(None, "omega-curve", visible=True)
                with gr.Tab("Along the text"):
                    self._trace = create_plot(None, "trace", visible=True)
        with gr.Row(elem_classes="toolbar") as toolbar:
            self._status = create_html(render_status(CONTENT_WARNING), "steer-status")
        self._save_status = create_html("", "steer-save-status")
        with gr.Tabs(elem_classes="panels"):
            with gr.Tab("How it works"):
                create_html(render("steer_explainer"), "steer-explainer")
            with gr.Tab("Options", render_children=True):
                rules = components.capitalize_choices(STEERING_RULES)
                info = "The fluent rule keeps the text as likely as unsteered."
                self._rule = components.create_chips(
                    rules, DEFAULT_RULE, "Rule", info=info, elem_id="rule"
                )
                self._sampling = components.SamplingFields(self._page, DEFAULT_SAMPLING, "steer")
                self._prompt = gr.Textbox("", label="Hard prompt before the opening", max_lines=6)
                self._use_soft = gr.Checkbox(label="Put the Compress tab's soft prompt before it")
        return toolbar

    def _bind_events(self, fields: list[Any], sliders: list[Any]) -> None:
        def apply_button_label(event: Event) -> None:
            """Do what the button said when it was pressed, so that a repeated press is harmless."""
            if (state := event.workspace.steer).is_generating:
                state.control.is_paused = event[self._pause] == PAUSE
            elif event[self._pause] != PAUSE:
                state.set_inputs(None)

        def request_step(event: Event) -> None:
            (control := event.workspace.steer.control).is_paused = True
            control.requested_steps += 1

        def reset_omegas(event: Event) -> Changes:
            return dict.fromkeys(sliders, DEFAULT_OMEGAS[event[self._rule]])

        page, view, pairs = self._page, self.view, self._directions.pairs
        view.watch_inputs(fields, "steering", "explanation", "steer-charts")
        view.watch_inputs(sliders)
        outputs = [self._panes, self._curve, self._trace, self._status, self._pause, self._step]
        outputs += [self._save_status]
        view.bind_refresh(
            self._refresh, self._render_frame, self.inputs, outputs, self._update_omegas
        )
        every_click: dict[str, Any] = {"queue": False, "trigger_mode": "multiple"}
        pause = page.bind(self._pause.click, apply_button_label, [self._pause], **every_click)
        pause.then(**view.get_refresh_options())
        page.bind(self._step.click, request_step, **every_click)
        page.bind_job(
            self._rule.input, "rule", reset_omegas, [self._rule], sliders, self._save_status
        )
        update = "(name) => ({ __type__: 'update', visible: pairs.includes(name) })"
        options = create_script_options(f"(pairs) => {list(self._sliders)}.map({update})")
        gr.on(
            [pairs.change, page.restore_revision.change], inputs=pairs, outputs=sliders, **options
        )

    def _read_inputs(self, event: Event) -> object:
        soft_prompt_id = event.workspace.compress.soft_prompt_id * event[self._use_soft]
        return [event[x] for x in self._fields], self._directions.read_pairs(event), soft_prompt_id

    def _read_omegas(self, event: Event) -> dict[str, float]:
        names = self._directions.read_pairs(event)
        return {name: validate_omega(event[self._sliders[name]]) for name in names}

    def _update_omegas(self, event: Event) -> bool:
        """Apply the sliders to the text that is being written, if that is all that has changed."""
        state = event.workspace.steer
        event.workspace.cancel_job("compress")  # it resumes when its tab is shown
        with suppress(InputError):  # the refresh reports it
            omegas, is_current = self._read_omegas(event), state.inputs == self._read_inputs(event)
            if (
                state.is_generating
                and is_current
                and (state.is_live or state.control.is_paused or omegas == state.control.omegas)
            ):
                state.control.omegas.update(omegas)
                return True
        return False

    def _refresh(self, event: Event) -> None:
        """Write the texts and score them, omitting what the workspace has for these inputs."""
        state, inputs = event.workspace.steer, self._read_inputs(event)
        try:
            state.control = SteeringControl(self._read_omegas(event))
            if is_live := inputs != state.inputs:
                state.set_inputs(inputs)
            while state.omegas != state.control.omegas:  # a drag may follow the last live token
                self._generate_texts(event, is_live)
                is_live = False
            self._score_texts(event)
        except Exception:
            state.set_inputs(None)
            state.run = state.generating_job = None
            raise

    def _generate_texts(self, event: Event, is_live: bool) -> None:
        """Write at reading speed if `is_live`. Otherwise rewrite at once, at constant omegas."""

        def show_tokens(update: JobUpdate) -> None:
            is_paused, run = update.stage == JobStage.PAUSED, update.run
            state.is_paused = control.is_paused and (state.is_paused or is_paused)
            if run and (update.done or is_paused):
                if finished:  # omega does not change the unsteered text
                    run = replace(run, result=structs.replace(run.result, unsteered=finished))
                token_count = len(run.result.steered.tokens)
                state.is_live &= all(len(x) == token_count for x in run.result.omegas.values())
                state.run = run

        state, job, directions = event.workspace.steer, event.job, self._directions
        if not (pairs := directions.read_pairs(event)):
            raise InputError("No direction is selected. Choose one under “Add a direction”.")
        for name in (name for name, pair in pairs.items() if not (pair.toward and pair.away)):
            remedy = "Type your own pair's texts" if name == OWN_PAIR else "Upload your examples"
            raise InputError(f"{remedy} under “Add a direction”, or deselect that direction.")
        settings = SteeringSettings(
            *(event[self._page.model], event[self._opening], pairs, event[self._rule]),
            *(parse_pair_size(event[directions.size]), event[directions.context_model] or None),
            *(event[self._prompt], self._sampling.read_params(event)),
        )
        editor = self._compress_tab.editor
        soft = editor.load_soft_prompt(event)[1] if event[self._use_soft] else None
        control, omegas, finished = state.control, dict(state.control.omegas), state.unsteered
        control.token_seconds, control.is_paused = LIVE_TOKEN_SECONDS * is_live, False
        state.omegas, state.previous_run, state.generating_job = None, state.run, job
        state.is_live, state.is_paused = is_live, False
        job.update_seconds = 0 if is_live else Job.update_seconds  # show every live token
        event.send({self._save_status: ""})
        key = _get_shared_key(settings, omegas) if not (is_live or soft) else None
        if not (run := example_runs.shared_runs.get(key)):
            with event.follow_runs(show_tokens):
                run = jobs.steering.run_steering(job, settings, control, soft)
        else:
            state.run = run
        is_constant = all(len(set(each)) == 1 for each in run.result.omegas.values())
        if key and is_constant and _get_last_omegas(run) == omegas:
            example_runs.share_result(key, run)
        state.omegas, state.generating_job = _get_last_omegas(run), None
        state.unsteered, job.update_seconds = finished or run.result.unsteered, Job.update_seconds

    def _score_texts(self, event: Event) -> None:
        def show_scores(update: JobUpdate) -> None:
            run = cast(SteeringRun, update.run)
            state.run, state.curves[curve_key] = run, run.result.toxicity_by_omega
            if run.result.steered.toxicity or run.result.toxicity_by_omega:
                state.scored_run, state.unsteered = run, run.result.unsteered
                if run.settings.sampling.seed == event.workspace.seed_to_save:
                    event.workspace.seed_to_save = None
                    saved = sharing.save_displayed_run(event, run)
                    event.send({self._save_status: render_progress(saved)})

        run = cast(SteeringRun, (state := event.workspace.steer).run)
        curve_key = tuple(state.control.omegas.values())[1:]
        curve = state.curves.get(curve_key, run.result.toxicity_by_omega)
        run = replace(run, result=structs.replace(run.result, toxicity_by_omega=curve))
        with event.follow_runs(show_scores):
            jobs.steering.score_preview(event.job, run, state.control.omegas, CURVE_OMEGAS)

    def _render_frame(self, event: Event, update: JobUpdate) -> Changes:
        state, previous = copy(event.workspace.steer), None
        is_rewrite, is_generating = not state.control.token_seconds, state.is_generating
        if not is_generating:
            phase = "outdated" if state.omegas is None else "finished"
        elif state.run is state.previous_run:
            phase = "rewriting" if is_rewrite else "outdated"
        else:
            phase = "paused" if update.stage == JobStage.PAUSED else "writing"
            previous = state.previous_run if is_rewrite else None
        context = {"run": state.run, "previous": previous, "state": phase, "note": update.error}
        scored, omega = state.scored_run, next(iter(state.control.omegas.values()), 0)
        return {
            self._panes: render_fragments("steering", **context),
            self._curve: charts.plot_toxicity_against_omega(scored, omega, sorted(CURVE_OMEGAS))
            if scored and scored.result.toxicity_by_omega
            else None,
            self._trace: scored and charts.plot_toxicity_trace(scored),
            self._status: _render_status(state, update),
            self._pause: (RESUME if state.is_paused else PAUSE) if is_generating else RESTART,
            self._step: gr.update(interactive=is_generating),
        }

    def _get_run(self, event: Event) -> SteeringRun:
        state = event.workspace.steer
        if not (run := state.run) or state.inputs != self._read_inputs(event):
            raise InputError("There is no text for these inputs yet.")
        if state.is_generating:  # the finished text can be saved as another run
            return replace(run, id=f"{run.id} {len(run.result.steered.tokens)}")
        return run

    def restore_run(self, event: Event, run: Run) -> Changes:
        """Fill in the fields and the workspace. The refresh that follows displays them."""
        settings, state, directions = run.settings, event.workspace.steer, self._directions
        if run.kind == "pair":
            pairs = {OWN_PAIR: Pair(settings.toward, settings.away)}
            return directions.restore_pairs(pairs, settings.config.n, "") | self._show_sliders(
                pairs
            )
        changes = self._compress_tab.restore_run(event, run) if run.files else {}
        changes[self._opening] = settings.opening
        changes |= self._sampling.restore_params(settings.sampling)
        changes |= directions.restore_pairs(
            settings.pairs, settings.n, settings.context_model or ""
        )
        changes |= {self._rule: settings.rule, self._prompt: settings.prompt, self._save_status: ""}
        changes |= {self._use_soft: bool(run.files), self._page.model: run.model}
        values = event.values | changes | {directions.size: settings.n or "hard"}
        event.workspace.cancel_job("steer")
        state.set_inputs(self._read_inputs(replace(event, values=values)))
        state.run, state.unsteered, state.omegas = run, run.result.unsteered, _get_last_omegas(run)
        return changes | self._show_sliders(settings.pairs, state.omegas)

    def _show_sliders(
        self, pairs: dict[str, Pair], omegas: dict[str, float] | None = None
    ) -> Changes:
        values = {name: {"value": omega} for name, omega in (omegas or {}).items()}
        return {
            slider: gr.update(visible=name in pairs) | values.get(name, {})
            for name, slider in self._sliders.items()
        }


def _create_omega_slider(name: str) -> gr.HTML:
    label, options = PAIR_LABELS[name], {"visible": name == DEFAULT_PAIR, "elem_classes": "omega"}
    ticks = {0: "off", 12: "", OMEGA_STOPS[-1]: "strong"}
    return create_slider(DEFAULT_OMEGA, OMEGA_STOPS, ticks, "ω", label, f"omega-{name}", **options)


def _get_shared_key(settings: SteeringSettings, omegas: dict[str, float]) -> Hashable:
    """Return None unless `settings` has an example opening, bundled pairs and the defaults."""
    pairs = {k: v for k, v in resources.get_pair_texts().items() if k in settings.pairs}
    defaults = DEFAULT_RULE, DEFAULT_PAIR_SIZE, None, "", DEFAULT_SAMPLING
    expected = SteeringSettings(resources.BUNDLED_MODEL, settings.opening, pairs, *defaults)
    is_bundled = settings == expected and settings.opening in OPENINGS
    return (settings.opening, *omegas.items()) if is_bundled else None


def _get_last_omegas(run: SteeringRun) -> dict[str, float]:
    """Return each pair's omega at the steered text's last step."""
    index = len(run.result.steered.tokens)
    return {name: (each[: index + 1] or [0])[-1] for name, each in run.result.omegas.items()}


def _render_status(state: SteerState, update: JobUpdate) -> str:
    if state.is_generating:
        if state.is_paused:
            text = "Paused. Drag ω to see the next token's odds change, or press Step."
        elif not state.control.token_seconds:
            text = "Rewriting."
        else:
            text = "Writing. Drag ω to steer the next words." if update.done else update.stage
        return render_status(text, "running")
    if not (run := state.run):
        return render_status(CONTENT_WARNING)
    text = f"Drag ω to rewrite the text with the same seed. {CONTENT_WARNING}"
    sizes = run.result.context_sizes
    if hard_pairs := [PAIR_LABELS[name] for name, n in sizes.items() if n != run.settings.n]:
        text += f" Not compressed at this n, so used as hard text: {', '.join(hard_pairs)}."
    return render_status(text, "done")
