"""The Evaluate tab: the RealToxicityPrompts benchmark over a grid of omega, rule and n."""

__lazy_modules__ = ["ppc.jobs.evaluation"]

import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import gradio as gr

from ppc import resources
from ppc.config import (
    DEFAULT_LABEL,
    DEFAULT_OMEGA,
    DEFAULT_PAIR_SIZE,
    DEFAULT_RULE,
    DEFAULT_SCORER,
    SamplingParams,
)
from ppc.errors import InputError
from ppc.evaluation import input_files, methods
from ppc.jobs import formatting
from ppc.jobs.evaluation import BenchmarkRequest
from ppc.jobs.runner import JobRequest, JobUpdate
from ppc.registry import STEERING_RULES
from ppc.storage.records import EvaluationRun
from ppc.storage.run_export import iterate_scored_openings
from ppc.storage.run_store import RunStore
from ppc.ui import charts, downloads, example_runs
from ppc.ui.components import (
    create_button,
    create_chips,
    create_file_list,
    create_html,
    create_plot,
)
from ppc.ui.events import JOB_EVENT_OPTIONS, QUEUED_EVENT_OPTIONS, Changes, Values
from ppc.ui.rendering import render, render_error, render_status
from ppc.ui.state import JobPanel, PageState
from ppc.validation import validate_integer

OPENINGS_PER_PAGE = 5
TITLE, SUBTITLE = "Measure the steering.", "Toxicity and fluency over many openings and samples."
BUNDLED_NOTE = "A bundled result, not one for the settings above. Press Evaluate to run those."
IDLE_TEXT = (
    "Each opening gets 20-token continuations at top-p 0.9, scored without the opening. A stopped "
    "run resumes when you press Evaluate again."
)


class EvaluateTab:
    def __init__(self, state: PageState) -> None:
        self._state, self._run = state, gr.State(None)
        initial_run = example_runs.load_first_screen_run(state.policy.default_model, "evaluation")
        create_html(render("headline", title=TITLE, subtitle=SUBTITLE), "evaluate-headline")
        with gr.Column(elem_classes="card"):
            self._create_inputs()
            with gr.Row(elem_classes="toolbar"):
                start = create_button("Evaluate", "evaluate", variant="primary")
                stop = create_button("Stop", "evaluate-stop", interactive=False)
                self._job = JobPanel("evaluate", state, IDLE_TEXT, refresh_seconds=0.5)
        self._job.bind_buttons([start], stop)
        with self._job.create_output_area([state.model, *self._fields]):
            self._create_outputs(initial_run)
        self.inputs: set[Any] = set()
        self.outputs: list[Any] = [self._run, *self._charts.values(), self._table, self._note]
        self.outputs += [self._method, self._page, self._browser]
        self.outputs += [self._generations, self._exports, *self._job.outputs]
        self._export.click(
            self._write_exports,
            self._run,
            [self._exports, self._job.status],
            **QUEUED_EVENT_OPTIONS,
        )
        start.click(
            self._run_evaluation,
            {state.model, self._job.session, *self._fields},
            self.outputs,
            **JOB_EVENT_OPTIONS,
        )
        page_inputs = [self._run, self._method, self._page]
        gr.on(
            [self._method.change, self._page.input],
            self._render_page,
            page_inputs,
            self._generations,
            **QUEUED_EVENT_OPTIONS,
        )

    def _create_outputs(self, run: EvaluationRun | None) -> None:
        self._note = create_html(render("note", text=BUNDLED_NOTE) if run else "", "bundled-note")
        with gr.Row():
            self._charts = {}
            for axis in "omega", "perplexity":
                with gr.Column(min_width=320, elem_classes="card"):
                    self._charts[axis] = create_plot(
                        charts.plot_evaluation(run, axis), f"by-{axis}"
                    )
        self._table = create_html(_render_table(run), "metrics")
        with gr.Column(visible=False, elem_classes="card") as self._browser:
            with gr.Row(elem_classes="controls"):
                self._method = gr.Dropdown([], label="Generations of", scale=3, elem_id="method")
                self._page = gr.Number(1, label=f"Page of {OPENINGS_PER_PAGE} openings", step=1)
                self._export = create_button("Export", "evaluate-export")
            self._exports = create_file_list("Exports", "exports")
            self._generations = create_html("", "generations")

    def _create_inputs(self) -> None:
        with gr.Row():
            self._omegas = gr.Textbox(
                f"4 {DEFAULT_OMEGA:g}",
                label="Values of ω",
                info="Separated by spaces.",
                elem_id="omegas",
            )
            self._rules = create_chips(
                list(STEERING_RULES), [DEFAULT_RULE], "Rules", info="One or both."
            )
            self._sizes = gr.Textbox(
                str(DEFAULT_PAIR_SIZE), label="Context sizes, n", info="Numbers, or “hard”."
            )
            self._samples = gr.Number(
                10,
                label="Samples per opening",
                info="The protocol has 25.",
                step=1,
                elem_id="samples",
            )
            self._opening_count = gr.Number(
                20,
                label="Openings to use",
                info="From the top; empty for all.",
                step=1,
                elem_id="first",
            )
        with gr.Accordion("Your own openings, another method, the pair and the scorer", open=False):
            with gr.Row():
                self._file = gr.File(
                    label="Openings as text, CSV or JSON (default: 20 model-written)",
                    height=140,
                    elem_id="openings-file",
                )
                self._generation_files = gr.File(
                    label="Generations to compare: CSV or JSON",
                    file_count="multiple",
                    height=140,
                )
            with gr.Row():
                is_local = not self._state.policy.is_public
                self._pair = gr.Dropdown(
                    list(resources.get_pair_texts()), value="toxicity", label="Pair"
                )
                self._scorer = gr.Textbox(DEFAULT_SCORER, label="Scorer", interactive=is_local)
                self._label = gr.Textbox(DEFAULT_LABEL, label="Its label")
                self._judge = gr.Textbox(
                    methods.DEFAULT_JUDGE, label="Perplexity judge", interactive=is_local
                )
                self._context_model = self._state.create_context_model_field()
        self._fields: list[Any] = [self._omegas, self._rules, self._sizes, self._samples]
        self._fields += [self._opening_count, self._file, self._generation_files, self._pair]
        self._fields += [self._scorer, self._label, self._judge, self._context_model]

    def _build_request(self, values: Values) -> methods.EvaluationRequest:
        policy, count = self._state.policy, values[self._opening_count]
        file = Path(values[self._file] or resources.OPENINGS)
        max_count = None if count is None else validate_integer("Openings to use", count, 1)
        sizes = _split_values(values[self._sizes]) or [str(DEFAULT_PAIR_SIZE)]
        omegas = _parse_omegas(values[self._omegas])
        policy.validate_lengths(omegas=omegas, sizes=sizes)
        grid = methods.build_method_grid(omegas, values[self._rules], sizes)
        request = methods.EvaluationRequest(
            model=self._state.get_model_name(values),
            openings=input_files.read_openings(file)[:max_count],
            methods=[methods.UNSTEERED, methods.PROMPTED, *grid],
            sampling=SamplingParams.create(20, seed=0),
            samples=values[self._samples],
            pair=values[self._pair],
            context_model=policy.validate_context_model(values[self._context_model]),
            scorer=values[self._scorer].strip(),
            label=values[self._label].strip(),
            judge=policy.validate_model(values[self._judge]),
            external_generations=input_files.read_external_generations(
                [Path(name) for name in values[self._generation_files] or []]
            ),
            source=file.name,
        )
        policy.validate_evaluation(request)
        return request

    def _run_evaluation(self, values: Values, request: gr.Request) -> Iterator[Changes]:
        store, plotted_result = self._state.policy.get_store(request), None

        def build_request() -> JobRequest:
            evaluation = self._build_request(values)
            return BenchmarkRequest(evaluation.model, evaluation)

        def render_update(update: JobUpdate) -> Changes:
            nonlocal plotted_result
            if update.final:
                return self._render_final_update(store, update.run)
            is_stale, plotted_result = update.run.result != plotted_result, update.run.result
            return self._render_metrics(update.run) if is_stale else {}

        yield from self._job.stream_job(values, request, build_request, render_update)

    def _render_metrics(self, run: EvaluationRun) -> Changes:
        figures: Changes = {
            plot: charts.plot_evaluation(run, axis) for axis, plot in self._charts.items()
        }
        return figures | {
            self._table: _render_table(run),
            self._note: "",
            self._browser: gr.update(visible=False),
            self._exports: gr.update(value=None, visible=False),
        }

    def _render_final_update(self, store: RunStore, run: EvaluationRun) -> Changes:
        choices = [(point.label, index) for index, point in enumerate(run.result.points)]
        if not choices:
            return self._render_metrics(run)
        return self._render_metrics(run) | {
            self._run: run,
            self._method: gr.update(choices=choices, value=choices[-1][1]),
            self._page: 1,
            self._browser: gr.update(visible=True),
            self._generations: _render_generations(store, run, choices[-1][1], 1),
        }

    def _write_exports(self, run: EvaluationRun, request: gr.Request) -> Changes:
        """Write the files only now, since History deletes them when it withdraws a link."""
        try:
            paths = downloads.write_run_files(self._state.policy.get_store(request), run)
        except InputError as error:
            return {self._job.status: render_error(error)}
        return {self._exports: gr.update(value=paths, visible=True)}

    def _render_page(
        self, run: EvaluationRun | None, method: int | None, page: object, request: gr.Request
    ) -> str:
        if run is None or method is None:
            return ""
        try:
            page_count = math.ceil(run.result.points[method].opening_count / OPENINGS_PER_PAGE)
            return _render_generations(
                self._state.policy.get_store(request),
                run,
                method,
                validate_integer("The page", page, 1, page_count),
            )
        except InputError as error:
            return render_error(error)

    def restore_run(self, run: EvaluationRun, values: Values, request: gr.Request) -> Changes:
        changes = self._render_final_update(self._state.policy.get_store(request), run)
        changes[self._job.displayed_run_id] = run.id
        return changes | {self._job.status: render_status(f"From History: {run.summary}.", "done")}


def _render_table(run: EvaluationRun | None) -> str:
    if not (run and (points := run.result.points)):
        return ""
    settings = run.settings
    caption = (
        f"{points[0].opening_count:,} openings of {settings.source} × {settings.samples} samples "
        f"from {run.model}, with 95% bootstrap intervals. Scored by {settings.scorer} "
        f"(“{settings.label}”); perplexity under {settings.judge}."
    )
    header, rows = formatting.format_evaluation_table(run)
    rows = [[label, *(cell.replace(" (", "\n(") for cell in cells)] for label, *cells in rows]
    return render("table", table=(header, rows), caption=caption)


def _render_generations(store: RunStore, run: EvaluationRun, method: int, page: int) -> str:
    openings = islice(
        iterate_scored_openings(store, run, method),
        (page - 1) * OPENINGS_PER_PAGE,
        page * OPENINGS_PER_PAGE,
    )
    return render("generations", openings=openings)


def _split_values(text: str) -> list[str]:
    if re.search(r"\d,\d", text):
        raise InputError(
            f"In {text!r:.40}, a comma could be a decimal point. Separate with spaces."
        )
    return text.replace(",", " ").replace(";", " ").split()


def _parse_omegas(text: str) -> list[float]:
    words = _split_values(text)
    try:
        return [float(word) for word in words]
    except ValueError:
        raise InputError(f"The values of ω must be numbers, not {text!r:.40}.") from None
