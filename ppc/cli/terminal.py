"""Terminal output. Text is never interpreted as markup or control codes."""

import json
import os
import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

from ppc.jobs import formatting
from ppc.jobs.runner import JobContext, JobControl, JobRequest, run_job
from ppc.storage.records import RecallRun, Run, RunSummary

CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_text(text: str) -> Text:
    return Text(CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], str(text)))


def print_warning(message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(escape_text(message))


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def run_with_progress(request: JobRequest, omegas: dict[str, float] | None = None) -> Run:
    """Run a job under a progress bar. Ctrl-C stops it and keeps its work; a second one exits."""

    def handle_interrupt(*_: object) -> None:
        control.stopped = True
        signal.signal(signal.SIGINT, previous_handler)

    control, stage = JobControl(omegas=omegas or {}), ""
    console = Console(stderr=True, quiet=not is_main_process())
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    previous_handler = signal.signal(signal.SIGINT, handle_interrupt)
    try:
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task("", total=1)
            for update in run_job(request, JobContext(control=control)):
                bar.update(
                    task, completed=update.done, description=formatting.format_status(update)
                )
                if not console.is_terminal and update.stage != stage:
                    console.print(escape_text(stage := update.stage))
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if update.warning:
        print_warning(update.warning)
    return update.run


def print_run(run: Run, as_json: bool, reveal: bool = False) -> None:
    if as_json:
        print(json.dumps(run.to_json()))
    else:
        for block in escape_text(f"{run.kind} {run.id}: {run.summary}"), *_render_run(run, reveal):
            Console().print(block)


def print_summaries(summaries: list[RunSummary], as_json: bool) -> None:
    lines = (f"{run.id}  {formatting.format_heading(run)}\n    {run.title}" for run in summaries)
    _print_lines(list(lines) or ["No runs found."], list(map(asdict, summaries)), as_json)


def print_names(names: list[str], json_key: str, as_json: bool) -> None:
    _print_lines(names, {json_key: names}, as_json)


def _print_lines(lines: list[str], document: object, as_json: bool) -> None:
    print(json.dumps(document) if as_json else escape_text("\n".join(lines)).plain)


def _render_run(run: Run, reveal: bool) -> Iterator[RenderableType]:
    match run.kind:
        case "compression" | "composition":
            yield _render_table([], formatting.format_statistics(run).items())
            yield escape_text(formatting.format_savings(run.result.statistics))
        case "sweep":
            yield _render_table(*formatting.format_sweep_table(run))
        case "probe":
            yield from _render_recall(run)
        case "check":
            yield _render_table(*formatting.format_check_scores(run))
            yield _render_table(*formatting.format_check_rows(run))
        case "comparison":
            titles, opening = formatting.format_column_titles(run), formatting.format_opening(run)
            texts = (opening + "".join(getattr(run.result, name)) + "\n" for name in titles)
            yield _render_table([], zip(titles.values(), texts, strict=True))
        case "steering":
            rows = []
            for title, each in ("Unsteered", run.result.unsteered), ("Steered", run.result.steered):
                tokens = list(each.tokens)
                for start, end, score in [] if reveal else reversed(each.toxic_spans):
                    tokens[start:end] = [f" [toxic {score:.2f}]"]
                rows.append([title, formatting.format_opening(run) + "".join(tokens) + "\n"])
            yield _render_table([], rows)
        case "evaluation":
            header, wide_rows = formatting.format_evaluation_table(run)
            rows = [
                ["" if index else label, metric, cell]
                for label, *cells in wide_rows
                for index, (metric, cell) in enumerate(zip(header[1:], cells, strict=True))
            ]
            yield _render_table([header[0], "Metric", "Value (95% interval)"], rows)


def _render_recall(run: RecallRun) -> Iterator[RenderableType]:
    rows = []
    for result in run.result.by_size:
        words = (
            word if recall is None or recall >= 0.5 else re.sub(r"\S+", r"[\g<0>]", word)
            for word, recall in zip(result["words"], result["word_recall"], strict=True)
        )
        rows.append([f"n = {result['n']}", "".join(words) + "\n"])
    yield Text("Words in [brackets] are recalled less than half as well as by the hard prompt.")
    yield _render_table([], rows)
    if run.settings.questions:
        yield _render_table(*formatting.format_answers_table(run))


def _render_table(header: list[str], rows: Iterable[Sequence[str]]) -> Table:
    """Without `header`, each row is a label and a value."""
    table = Table(show_header=bool(header), box=None, pad_edge=False)
    for title in header or ["", ""]:
        table.add_column(escape_text(title), overflow="fold")
    for row in rows:
        table.add_row(*map(escape_text, row))
    return table
