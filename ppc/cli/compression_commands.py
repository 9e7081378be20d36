"""The commands compress, measure, check, sweep, compose and pair."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Abort, Argument, Exit, Option, Typer

from ppc import config, jobs
from ppc.cli import options, terminal
from ppc.config import CompressionConfig
from ppc.errors import InputError
from ppc.evaluation.check_cases import DEFAULT_CHECK_TOKENS, read_check_cases
from ppc.evaluation.input_files import read_labelled_texts, read_openings
from ppc.file_io import create_directory, read_text, split_nonempty_lines, write_file_atomically
from ppc.storage.records import Run
from ppc.validation import validate_number, validate_prompt

app = Typer()


@app.command("compress")
def compress_prompt(
    file: Annotated[list[Path], Argument(help="The hard prompt as text, or several.")],
    n: Annotated[int | None, Option("-n", help="By default, a fifth of its tokens.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="A file, or a directory.")] = None,
    form: options.OptionalForm = None,
    effort: Annotated[str, Option(help="instant, quick, thorough; paper with --corpus.")] = "quick",
    steps: Annotated[int | None, Option(help="Overrides the effort's step count.")] = None,
    corpus: Annotated[Path | None, Option(help="Training text for --effort paper.")] = None,
    details: Annotated[bool, Option("--details", help="Also train on reciting it.")] = False,
    messages: Annotated[Path | None, Option(help="Sample chat messages, one per line.")] = None,
    start: Annotated[str | None, Option(help="The soft prompt to refine: a file or name.")] = None,
    seed: int = 0,
    model: options.Model = config.DEFAULT_MODEL,
    as_json: options.Json = False,
) -> None:
    """Compress hard prompts to n soft tokens each. Ctrl-C keeps the best result so far."""
    texts = [validate_prompt(read_text(path), f"prompt in {path.name}") for path in file]
    if start is not None and len(file) > 1:
        raise InputError(f"--start refines one prompt, but {len(file)} files were given.")
    samples = split_nonempty_lines(read_text(messages)) if messages else []
    settings = {"effort": effort, "steps": steps, "seed": seed, "details": details}
    arguments: dict[str, Any] = settings | {"messages": samples}
    corpus_text = read_text(corpus) if corpus else None
    CompressionConfig.create(1 if n is None else n, form, **arguments).validate_corpus(corpus_text)
    arguments["start"] = None if start is None else options.load_soft_prompt_argument(start)
    for path, text, output_path in zip(
        file, texts, _resolve_output_paths(file, output), strict=True
    ):
        if len(file) > 1:
            terminal.print_warning(f"{path}:")
        with terminal.show_progress() as job:
            run = jobs.compression.run_compression(
                job, model, text, n, form, corpus=corpus_text, **arguments
            )
        _save_and_print(run, {"soft": output_path}, as_json)
        if job.is_stopped:  # Ctrl-C also skips the other files
            break


def _resolve_output_paths(files: list[Path], output: Path | None) -> list[Path | None]:
    """For several `files`, `output` is a directory, and each soft prompt is named like its file."""
    if not output or len(files) == 1:
        options.validate_writable(output)
        return [output] * len(files)
    if output.suffix == ".safetensors":
        raise InputError(f"--output must be a directory for {len(files)} files, not {output}.")
    if len({file.stem.casefold() for file in files}) < len(files):
        raise InputError("Two files have the same name, which names their output. Rename one.")
    create_directory(output)
    return [output / f"{file.stem}.safetensors" for file in files]


@app.command("measure")
def measure_fidelity(
    soft: options.SoftFile,
    horizon: Annotated[int, Option(help="256 tokens, or the faster 64.")] = config.MAX_NEW_TOKENS,
    output: options.Output = None,
    seed: int = 0,
    model: options.ModelOverride = None,
    as_json: options.Json = False,
) -> None:
    """Measure a soft prompt's fidelity on held-out samples."""
    options.validate_writable(output)
    prompt = options.load_soft_prompt_argument(soft)
    with terminal.show_progress() as job:
        run = jobs.compression.run_measurement(job, model or prompt.model, prompt, horizon, seed)
    _save_and_print(run, {"soft": output}, as_json)


@app.command("check")
def check_prompt(
    soft: options.SoftFile,
    file: Annotated[Path, Argument(help="Inputs, with optional expected answers.")],
    text_column: options.TextColumn = None,
    expected_column: Annotated[str | None, Option(help="The column of expected answers.")] = None,
    min_agreement: Annotated[float, Option(help="In %. Below it, exit with status 1.")] = 0,
    max_new_tokens: options.MaxNewTokens = DEFAULT_CHECK_TOKENS,
    model: options.ModelOverride = None,
    as_json: options.Json = False,
) -> None:
    """Compare a soft prompt's outputs with its hard prompt's, on your own inputs."""
    if 0 < validate_number("--min-agreement, in percent,", min_agreement, 0, 100) <= 1:
        raise InputError(
            f"--min-agreement is in percent. Use {100 * min_agreement:g}, not {min_agreement:g}."
        )
    cases = read_check_cases(file, text_column, expected_column)
    prompt = options.load_soft_prompt_argument(soft)
    with terminal.show_progress() as job:
        run = jobs.inspection.run_check(job, model or prompt.model, prompt, cases, max_new_tokens)
    terminal.print_run(run, as_json)
    if len(run.result.rows) < len(cases):
        raise Abort
    if 100 * sum(row.agrees for row in run.result.rows) < min_agreement * len(cases):
        terminal.print_warning(f"ppc: {run.summary}, below --min-agreement {min_agreement:g}%.")
        raise Exit(1)


@app.command("sweep")
def sweep_sizes(
    file: options.PromptFile,
    keep: Annotated[float | None, Option(help="Find the least n with this fidelity, in %.")] = None,
    output: options.Output = None,
    form: options.OptionalForm = None,
    effort: options.Effort = "quick",
    seed: int = 0,
    model: options.Model = config.DEFAULT_MODEL,
    as_json: options.Json = False,
) -> None:
    """List fidelity against n for every form or, with --keep, find the smallest n."""
    text = validate_prompt(read_text(file))
    settings = CompressionConfig.create(1, form, effort, seed=seed)
    target = None if keep is None else validate_number("--keep, in percent,", keep, 1, 100) / 100
    if output and target is None:
        raise InputError("--output saves the smallest soft prompt, so it requires --keep.")
    options.validate_writable(output)
    with terminal.show_progress() as job:
        run = jobs.compression.run_sweep(job, model, text, settings, target)
    terminal.print_run(run, as_json)
    if output and not run.files:
        raise InputError(f"Nothing was saved: {run.summary}. Lower --keep.")
    if output:
        write_file_atomically(output, [run.files["soft"]])


@app.command("compose")
def compose_prompts(
    parts: Annotated[list[str], Argument(help="Soft prompts and text files, in order.")],
    output: options.Output = None,
    effort: options.Effort = "quick",
    seed: int = 0,
    model: options.ModelOverride = None,
    as_json: options.Json = False,
) -> None:
    """Combine soft prompts and text into one soft prompt, and measure it against the originals."""
    options.validate_writable(output)
    prompts = [
        read_text(Path(part))
        if os.path.isfile(part) and not part.endswith(".safetensors")  # noqa: PTH113
        else options.load_soft_prompt_argument(part)
        for part in parts
    ]
    own_models = (prompt.model for prompt in prompts if not isinstance(prompt, str))
    model = model or next(own_models, config.get_default_model_name())
    with terminal.show_progress() as job:
        run = jobs.compression.run_composition(job, model, prompts, effort, seed)
    _save_and_print(run, {"soft": output}, as_json)


@app.command("pair")
def compress_pair(
    toward: Annotated[Path, Argument(help="The context to steer toward, as UTF-8 text.")],
    away: Annotated[Path, Argument(help="The context to steer away from.")],
    n: options.SoftTokenCount = config.DEFAULT_PAIR_SIZE,
    output: options.OutputDirectory = None,
    form: options.Form = config.DEFAULT_PAIR_FORM,
    effort: options.Effort = "quick",
    seed: int = 0,
    model: options.Model = config.DEFAULT_MODEL,
    steps: Annotated[int | None, Option(help="Overrides the default step count.")] = None,
    train: Annotated[bool, Option("--train", help="Train it to lower --scorer's score.")] = False,
    scorer: Annotated[str, Option(help="A text classifier, for --train.")] = config.DEFAULT_SCORER,
    label: Annotated[str, Option(help="The scorer's label to avoid.")] = config.DEFAULT_LABEL,
    openings: Annotated[Path | None, Option(help="More openings for --train.")] = None,
    text_column: options.TextColumn = None,
    as_json: options.Json = False,
) -> None:
    """Compress or train a steering pair. `ppc steer` with the same two texts then uses it."""
    texts = read_text(toward), read_text(away)
    settings = CompressionConfig.create(n, form, effort, steps, seed)
    if train and (form, effort) != ("deep", "quick"):
        raise InputError("--train makes only the deep form. Omit --form and --effort; set --steps.")
    if not train and (openings or (scorer, label) != (config.DEFAULT_SCORER, config.DEFAULT_LABEL)):
        raise InputError("--scorer, --label and --openings require --train.")
    opening_texts = read_openings(openings, text_column) if openings else []
    if output:
        create_directory(output)
    with terminal.show_progress() as job:
        training = ((scorer, label), opening_texts) if train else (None, [])
        run = jobs.compression.run_pair(job, model, *texts, settings, *training)
    paths = {role: output and output / f"{role}.safetensors" for role in run.files}
    _save_and_print(run, paths, as_json)


@app.command("pair-from-examples")
def write_example_pair(
    file: Annotated[Path, Argument(help="CSV or JSON Lines, with a text and a label in each row.")],
    toward_label: Annotated[str, Option(help="The label to steer toward.")],
    output: Annotated[Path, Option("--output", "-o", help="Save toward.txt and away.txt here.")],
    away_label: Annotated[str | None, Option(help="By default, all other labels.")] = None,
    label_column: str = "label",
    text_column: options.TextColumn = None,
    model: options.Model = config.DEFAULT_MODEL,
    as_json: options.Json = False,
) -> None:
    """Build a pair's two texts from labelled examples, and report its effect on held-out rows."""
    read_labelled_texts(file, label_column, text_column)  # fail before the model loads
    create_directory(output)
    labels = {"toward_label": toward_label, "away_label": away_label}
    columns = {"label_column": label_column, "text_column": text_column}
    with terminal.show_progress() as job:
        pair = jobs.compression.build_example_pair(job, model, file, **labels, **columns)
    for side, text in ("toward", pair.toward), ("away", pair.away):
        write_file_atomically(output / f"{side}.txt", [text.encode()])
    print(json.dumps(asdict(pair)) if as_json else pair.format_effect())


def _save_and_print(run: Run, paths_by_role: dict[str, Path | None], as_json: bool) -> None:
    for role, path in paths_by_role.items():
        if path:
            write_file_atomically(path, [run.files[role]])
    terminal.print_run(run, as_json)
