"""Terminal output. Text is never interpreted as markup or control codes."""

import json
import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text
from typer import Abort

from ppc.jobs import formatting
from ppc.jobs.job import Job, JobStoppedError, JobUpdate
from ppc.progress import observe
from ppc.storage.records import Run, RunSummary

MAX_COLUMN_COUNT = 8  # a wider table is printed with one row for each cell
CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_text(text: str) -> Text:
    return Text(CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], str(text)))


def print_warning(message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(escape_text(message))


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def show_progress() -> Iterator[Job]:
    """Yield a job with a progress bar. Ctrl-C stops it and keeps its work; a second one exits."""
    job, stage, console = Job(), "", Console(stderr=True, quiet=not is_main_process())

    def handle_interrupt(*_: object) -> None:
        job.is_stopped = True
        signal.signal(signal.SIGINT, previous_handler)

    def show_update(update: JobUpdate | None) -> None:
        nonlocal stage
        if update:
            bar.update(task, completed=update.done, description=formatting.format_status(update))
            if not console.is_terminal and update.stage != stage:
                console.print(escape_text(stage := update.stage))

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    previous_handler = signal.signal(signal.SIGINT, handle_interrupt)
    try:
        with Progress(*columns, console=console, transient=True) as bar, observe(show_update):
            task = bar.add_task("", total=1)
            yield job
    except JobStoppedError:
        raise Abort from None
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if job.update.warning:
        print_warning(job.update.warning)


def print_run(run: Run, as_json: bool, reveal: bool = False) -> None:
    if as_json:
        print(json.dumps(run.to_json()))
        return
    Console().print(escape_text(f"{run.kind} {run.id}: {run.summary}"))
    for header, rows, caption in formatting.describe_run(run, reveal):
        if len(header) > MAX_COLUMN_COUNT:
            rows = [
                ["" if index else label, name, cell.replace("\n", " ")]
                for label, *cells in rows
                for index, (name, cell) in enumerate(zip(header[1:], cells, strict=True))
            ]
            header = [header[0], "", "Value"]
        table = Table(show_header=bool(header), box=None, pad_edge=False)
        for title in header or ["", ""]:
            table.add_column(escape_text(title), overflow="fold")
        for row in rows:
            table.add_row(*map(escape_text, row))
        Console().print(table, *[escape_text(caption)] * bool(caption))


def print_summaries(summaries: list[RunSummary], as_json: bool) -> None:
    lines = (f"{run.id}  {formatting.format_heading(run)}\n    {run.title}" for run in summaries)
    _print_lines(list(lines) or ["No runs found."], list(map(asdict, summaries)), as_json)


def print_names(names: list[str], json_key: str, as_json: bool) -> None:
    _print_lines(names, {json_key: names}, as_json)


def _print_lines(lines: list[str], document: object, as_json: bool) -> None:
    print(json.dumps(document) if as_json else escape_text("\n".join(lines)).plain)
