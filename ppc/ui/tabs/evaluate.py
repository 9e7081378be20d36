"""The Evaluate tab: the RealToxicityPrompts benchmark over a grid of omega, rule and n."""

import math
import re
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import gradio as gr

from ppc import config, jobs, resources
from ppc.config import STEERING_RULES
from ppc.errors import InputError
from ppc.evaluation import input_files, methods
from ppc.jobs.scheduler import call_in_thread
from ppc.storage.records import Run
from ppc.storage.run_export import iterate_scored_openings
from ppc.ui import downloads, example_runs
from ppc.ui.components import (
    create_button,
    create_chips,
    create_column_field,
    create_file_list,
    create_html,
)
from ppc.ui.page import Changes, Event, Page
from ppc.ui.panel import JobPanel
from ppc.ui.rendering import render, render_tables
from ppc.validation import validate_integer

OPENINGS_PER_PAGE = 5
TITLE, SUBTITLE = "Measure the steering.", "Toxicity and fluency over many openings and samples."
BUNDLED_NOTE = "The result shown is a bundled one, and not for these settings."
IDLE_TEXT = (
    "Each opening gets 20-token continuations at top-p 0.9, scored without the opening. A stopped "
    "run resumes when you press Evaluate again."
)


class EvaluateTab:
    def __init__(self, page: Page) -> None:
        def render_result(each: Run) -> str:
            return render("note", text=BUNDLED_NOTE) * (each is run) + render_tables(each)

        self._page = page
        run = example_runs.load_first_screen_run(page.policy.default_model, "evaluation")
        create_html(render("headline", title=TITLE, subtitle=SUBTITLE), "evaluate-headline")
        with gr.Column(elem_classes="card"):
            self._fields = self._create_fields()
            toolbar = gr.Row(elem_classes="toolbar")
        fields, text = [*self._fields.values()], IDLE_TEXT + f" {BUNDLED_NOTE}" * bool(run)
        arguments = fields, text, ["by-omega", "by-perplexity"], render_result, run, toolbar
        self._panel = JobPanel(page, "evaluate", *arguments)
        with gr.Column(visible=False, elem_classes="card") as self._browser:
            with gr.Row(elem_classes="controls"):
                self._method = gr.Dropdown([], label="Generations of", scale=3, elem_id="method")
                self._number = gr.Number(1, label=f"Page of {OPENINGS_PER_PAGE} openings", step=1)
                export = create_button("Export", "evaluate-export")
            self._exports = create_file_list("Exports", "exports")
            self._generations = create_html("", "generations")
        outputs = [self._browser, self._method, self._number, self._exports, self._generations]
        self._panel.add_buttons({"evaluate": ("Evaluate", self._run_evaluation)}, outputs=outputs)
        self.outputs: list[Any] = [*self._panel.outputs, *outputs]
        page.bind(export.click, self._write_exports, [], [self._exports], self._panel.status)
        turn_page = partial(gr.on, [self._method.change, self._number.input])
        page.bind(
            turn_page, self._turn_page, [self._method, self._number], status=self._generations
        )

    def _create_fields(self) -> dict[str, Any]:
        """Return the fields by name. Those named as in EvaluationRequest are passed to it."""

        def create_number(value: int, label: str, info: str, name: str) -> None:
            fields[name] = gr.Number(value, label=label, info=info, step=1, elem_id=name)

        fields: dict[str, Any] = {"model": self._page.model}
        is_local, omegas = not self._page.policy.is_public, f"4 {config.DEFAULT_OMEGA:g}"
        with gr.Row():
            fields["omegas"] = gr.Textbox(
                omegas, label="Values of ω", info="Separated by spaces.", elem_id="omegas"
            )
            fields["rules"] = create_chips(
                [*STEERING_RULES], [config.DEFAULT_RULE], "Rules", info="One or both."
            )
            size = str(config.DEFAULT_PAIR_SIZE)
            fields["sizes"] = gr.Textbox(size, label="Context sizes, n", info="Numbers, or “hard”.")
            create_number(10, "Samples per opening", "The protocol has 25.", "samples")
            create_number(20, "Openings to use", "From the top; empty for all.", "first")
        with gr.Accordion("Your own openings, another method, the pair and the scorer", open=False):
            with gr.Row():
                label = "Openings as text, CSV or JSON (default: 20 model-written)"
                fields["file"] = gr.File(label=label, height=140, elem_id="openings-file")
                label = "Generations to compare: CSV or JSON"
                fields["generations"] = gr.File(label=label, file_count="multiple", height=140)
            with gr.Row():
                fields["text_column"] = create_column_field("Opening column")
                fields["continuation_column"] = create_column_field("Continuation column")
            with gr.Row():
                pairs, judge = list(resources.get_pair_texts()), methods.DEFAULT_JUDGE
                fields["pair"] = gr.Dropdown(pairs, value=config.DEFAULT_PAIR, label="Pair")
                fields["scorer"] = gr.Textbox(
                    config.DEFAULT_SCORER, label="Scorer", interactive=is_local
                )
                fields["label"] = gr.Textbox(config.DEFAULT_LABEL, label="Its label")
                fields["judge"] = gr.Textbox(judge, label="Perplexity judge", interactive=is_local)
                fields["context_model"] = self._page.create_context_model_field()
        kept_names = "omegas", "rules", "sizes", "samples", "first"
        self._page.fields.update({f"evaluate_{name}": fields[name] for name in kept_names})
        return fields

    def _read_request(self, event: Event) -> methods.EvaluationRequest:
        values = {name: event[field] for name, field in self._fields.items()}
        file, count = Path(values["file"] or resources.OPENINGS), values["first"]
        max_count = None if count is None else validate_integer("Openings to use", count, 1)
        sizes = _split_values(values["sizes"]) or [str(config.DEFAULT_PAIR_SIZE)]
        event.job.limits.validate_inputs(
            omegas=(omegas := _parse_omegas(values["omegas"])), sizes=sizes
        )
        grid = methods.build_method_grid(omegas, values["rules"], sizes)
        paths = [Path(name) for name in values["generations"] or []]
        columns = values["text_column"], values["continuation_column"]
        return methods.EvaluationRequest(
            **{
                name: values[name].strip() for name in ("model", "pair", "scorer", "label", "judge")
            },
            openings=input_files.read_openings(file, columns[0])[:max_count],
            methods=[methods.UNSTEERED, methods.PROMPTED, *grid],
            sampling=config.SamplingParams.create(20, seed=0),
            samples=values["samples"],
            context_model=values["context_model"] or None,
            external_generations=input_files.read_external_generations(paths, *columns),
            source=file.name,
        )

    def _run_evaluation(self, event: Event) -> Changes:
        request, event.job.update_seconds = call_in_thread(self._read_request, event), 0.5
        event.send({self._browser: gr.update(visible=False)})
        return self._show_generations(event, jobs.evaluation.run_evaluation(event.job, request))

    def _show_generations(self, event: Event, run: Run) -> Changes:
        event.workspace.evaluation, last = run, len(run.result.points) - 1
        if last < 0:
            return {self._browser: gr.update(visible=False)}
        choices = [(point.label, index) for index, point in enumerate(run.result.points)]
        return {
            self._browser: gr.update(visible=True),
            self._method: gr.update(choices=choices, value=last),
            self._number: 1,
            self._exports: gr.update(value=None, visible=False),
            self._generations: call_in_thread(_render_generations, event, run, last, 1),
        }

    def _turn_page(self, event: Event) -> Changes | None:
        if not (run := event.workspace.evaluation) or (method := event[self._method]) is None:
            return None
        page_count = math.ceil(run.result.points[method].opening_count / OPENINGS_PER_PAGE)
        number = validate_integer("The page", event[self._number], 1, page_count)
        return {self._generations: _render_generations(event, run, method, number)}

    def _write_exports(self, event: Event) -> Changes:
        """Write the files only now, since History deletes them when it withdraws a link."""
        if not (run := event.workspace.evaluation):
            raise InputError("This page has expired. Open the evaluation again from History.")
        paths = downloads.write_run_files(event.job.store, run)
        return {self._exports: gr.update(value=paths, visible=True)}

    def restore_run(self, event: Event, run: Run) -> Changes:
        return self._panel.restore_run(event, run) | self._show_generations(event, run)


def _render_generations(event: Event, run: Run, method: int, page_number: int) -> str:
    openings = iterate_scored_openings(event.job.store, run, method)
    end = page_number * OPENINGS_PER_PAGE
    return render("generations", openings=islice(openings, end - OPENINGS_PER_PAGE, end))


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
