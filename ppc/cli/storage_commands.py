"""The commands for stored data: history, library, export and download."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from ppc import jobs
from ppc.cli import options, terminal
from ppc.config import DEFAULT_SCORER, get_default_model_name
from ppc.errors import InputError
from ppc.evaluation.methods import DEFAULT_JUDGE
from ppc.file_io import create_directory, write_file_atomically
from ppc.jobs.formatting import format_adapter_notice
from ppc.storage.prompt_library import MAX_ROW_COUNT, Library
from ppc.storage.run_export import export_run
from ppc.validation import validate_integer

app = Typer()


@app.command("history")
def browse_history(
    search: Annotated[str, Argument(help="Words that a run must contain.")] = "",
    show: Annotated[str | None, Option(metavar="ID", help="Print this run.")] = None,
    output: options.OutputDirectory = None,
    delete: Annotated[str | None, Option(metavar="ID", help="Delete this run.")] = None,
    limit: int = 20,
    reveal: options.Reveal = False,
    as_json: options.Json = False,
) -> None:
    """List, search, show, download or delete stored runs."""
    library = Library()
    if output and not show:
        raise InputError("--output saves one run's files, so it requires --show ID.")
    if delete:
        library.store.delete_run(run_id := library.get_stored_id(delete))
        print(json.dumps({"deleted": run_id}) if as_json else f"Deleted {run_id}.")
    elif show:
        run = library.get_run(show)
        if output:
            export_run(library.store, run, output)
        terminal.print_run(run, as_json, reveal)
    else:
        limit = validate_integer("--limit", limit, 1, MAX_ROW_COUNT)
        terminal.print_summaries(library.store.search_runs(search, limit), as_json)


@app.command("library")
def browse_library(
    search: Annotated[str, Argument(help="Words that a soft prompt must contain.")] = "",
    add: Annotated[
        Path | None, Option(metavar="FILE", help="A soft prompt or PEFT adapter.")
    ] = None,
    rename: Annotated[str | None, Option(metavar="ID", help="Give this one --name.")] = None,
    name: Annotated[str | None, Option(help="For --add or --rename.")] = None,
    limit: int = 50,
    as_json: options.Json = False,
) -> None:
    """List, search, import or name soft prompts. Other commands accept a name instead of a file."""
    library = Library()
    if (add and rename) or (not add and bool(rename) != (name is not None)):
        raise InputError("Use --add FILE, with or without --name, or --rename ID with --name.")
    if add:
        from ppc.prompting.soft_prompt import SoftPrompt

        run_id = library.add(SoftPrompt.load(add), name or "", add.name)
        summaries = [library.store.get_summary(run_id)]
    elif rename:
        library.rename(run_id := library.get_stored_id(rename), name or "")
        summaries = [library.store.get_summary(run_id)]
    else:
        summaries = library.search(search, validate_integer("--limit", limit, 1, MAX_ROW_COUNT))
    terminal.print_summaries(summaries, as_json)


@app.command("export")
def export_soft_prompt(
    file: options.SoftFile,
    peft: Annotated[Path | None, Option(metavar="DIR", help="Write a PEFT adapter.")] = None,
    output: options.Output = None,
    text: Annotated[bool, Option(help="Whether -o's copy includes the prompt's text.")] = True,
    model: options.ModelOverride = None,
    as_json: options.Json = False,
) -> None:
    """Write a soft prompt as a PEFT adapter, or as a file with or without its text."""
    if not (peft or output):
        raise InputError("No output was specified. Pass --peft DIR, -o FILE, or both.")
    soft, paths = options.load_soft_prompt_argument(file), []
    if peft:
        create_directory(peft)
        with terminal.show_progress() as job:
            run, files = jobs.compression.run_peft_export(job, model or soft.model, soft)
        if run.settings.form != soft.form:
            terminal.print_warning(format_adapter_notice(soft.form, run))
        for name, content in files.items():
            write_file_atomically(peft / name, [content])
            paths.append(peft / name)
    if output:
        (soft if text else soft.without_text()).save(output)
        paths.append(output)
    terminal.print_names(list(map(str, paths)), "files", as_json)


@app.command("download")
def download_models(
    more: Annotated[list[str] | None, Argument(help="Other language models to fetch.")] = None,
    as_json: options.Json = False,
) -> None:
    """Fetch the default model, the scorer and the perplexity judge, to work offline afterwards."""
    names = list(dict.fromkeys([get_default_model_name(), DEFAULT_JUDGE, *(more or [])]))
    for name in names:  # loading fetches only the files that are needed, and verifies them
        terminal.print_warning(f"Fetching {name}")
        jobs.compute.get_model(name)
    terminal.print_warning(f"Fetching {DEFAULT_SCORER}")
    terminal.print_names([*names, jobs.compute.get_classifier().name], "models", as_json)
