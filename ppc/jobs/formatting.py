"""Runs and job updates as plain text and tables, for both the page and the terminal."""

import re
from collections.abc import Sequence
from datetime import datetime, tzinfo
from math import exp
from typing import NamedTuple

from ppc.evaluation.check_cases import PROMPT_KINDS, CheckRow
from ppc.evaluation.results import METRIC_LABELS
from ppc.jobs.job import JobUpdate
from ppc.prompting.details import format_details
from ppc.storage import records
from ppc.storage.records import ComparisonRun, CompressionRun, Run, SteeringRun


class Table(NamedTuple):
    """Without a header, each row is a label and a value. The page has its own views of those."""

    header: list[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


def describe_run(run: Run, reveal: bool = False) -> list[Table]:
    """Return the result of `run`. Toxic words are replaced by their scores unless `reveal`."""
    tables = []
    match run.kind:
        case "compression" | "composition" if statistics := run.result.statistics:
            tables = [Table([], list(format_statistics(run).items()), format_savings(statistics))]
        case "sweep":
            tables = [_describe_sweep(run)]
        case "probe":
            tables = [_describe_recall(run), _describe_answers(run)]
        case "check" if run.result.rows:
            tables = _describe_check(run)
        case "comparison":
            titles, opening = format_column_titles(run).items(), format_opening(run)
            rows = [[title, f"{opening}{''.join(getattr(run.result, k))}\n"] for k, title in titles]
            tables = [Table([], rows)]
        case "steering":
            tables = [_describe_steering(run, reveal)]
        case "evaluation" if run.result.points:
            tables = [_describe_evaluation(run)]
    return [table for table in tables if table.rows]


def format_percent(fraction: float | None) -> str:
    return "not measured" if fraction is None else f"{fraction:.1%}"


def format_fidelity(stats: records.SoftPromptStatistics) -> str:
    """Return the fidelity, with the half-width of its 95% interval in points."""
    margin = stats.fidelity_margin
    return format_percent(stats.fidelity) + ("" if margin is None else f" ± {100 * margin:.1f}")


def format_size(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:,.0f} kB"


def format_status(update: JobUpdate) -> str:
    if (seconds := update.seconds_left) is None:
        return update.stage
    duration = f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
    return f"{update.stage}, about {duration} left"


def format_last_tokens(n: int) -> str:
    return "last token" if n == 1 else f"last {n} tokens"


def format_heading(run: records.RunSummary, zone: tzinfo | None = None) -> str:
    """Name the time zone of the run's time, unless it is the local one."""
    pattern = "%Y-%m-%d %H:%M" + " %Z" * bool(zone)
    timestamp = run.created and datetime.fromisoformat(run.created).astimezone(zone).strftime(
        pattern
    )
    parts = run.name, timestamp, run.kind, run.summary, "shared" * run.shared
    return " · ".join(filter(None, parts))


def format_opening(run: ComparisonRun | SteeringRun) -> str:
    """A chat model's reply starts on a new line."""
    return run.settings.opening + "\n" * run.result.is_chat


def format_column_titles(run: ComparisonRun | records.CheckRun) -> dict[str, str]:
    """Return the title of each prompt, by the attribute that holds its output."""
    n, limit = run.settings.n, getattr(run.result, "hard_token_limit", None)
    titles = {
        "hard": f"Hard prompt's {format_last_tokens(limit)}" if limit else "Hard prompt",
        "soft": f"Soft prompt, n = {n}",
        "truncated": f"Only the {format_last_tokens(n)}",
        "none": "No prompt",
    }
    return titles if run.settings.text else {kind: titles[kind] for kind in ("soft", "none")}


def format_statistics(run: CompressionRun) -> dict[str, str]:
    """Return the statistics of the run's soft prompt by label."""
    result, stats = run.result, run.result.statistics
    assert stats
    last_tokens = format_last_tokens(stats.n)
    values = {
        "Details": format_details(stats.details),
        "Held-out fidelity": format_fidelity(stats),
        "Over 256 tokens": stats.long_fidelity is not None and format_percent(stats.long_fidelity),
        f"Just the {last_tokens}": format_percent(stats.truncation_fidelity),
        f"Just the {last_tokens.replace('last', 'first')}": format_percent(stats.leading_fidelity),
        "Tokens": f"{stats.token_count or '?'} → {stats.n}",
        "Compression": f"{stats.compression_ratio:.1f}×" if stats.token_count else "not known",
        "Form and size": f"{stats.form}, {format_size(stats.size_bytes)}",
    }
    if isinstance(result.unrefined_fidelity, float):
        values["Before refining"] = format_percent(result.unrefined_fidelity)
    if result.device:
        values[f"Time on {result.device}"] = f"{result.seconds:.1f} s"
    return {label: str(value) for label, value in values.items() if value}


def format_adapter_notice(form: str, run: CompressionRun) -> str:
    """Report the figures of `run`, which a PEFT export made in place of a prompt of `form`."""
    stats = run.result.statistics
    assert stats
    return (
        f"PEFT cannot take this {form} prompt, so the adapter is the embedding form at n = "
        f"{stats.n}. Details: {format_details(stats.details)}. Fidelity: {format_fidelity(stats)}."
    )


def format_savings(stats: records.SoftPromptStatistics) -> str:
    """Describe the savings against the baseline of keeping the hard prompt's KV cache."""
    if not stats.token_count:
        return "This copy does not carry its text, so it is compared with no prompt only."
    if stats.chunk_count > 1:
        return (
            f"The text exceeds the context length, so it was compressed in {stats.chunk_count} "
            "chunks. Fidelity is their mean, each against the soft prompt so far plus that chunk."
        )
    positions = f"{stats.positions_freed:,}" if stats.positions_freed > 0 else "no"
    return (
        "Against a hard prompt whose KV cache is kept, this saves "
        f"{format_size(stats.cache_bytes_saved)} of cache memory and {positions} context "
        "positions. It saves no prefill time, since neither prompt is prefilled again."
    )


def _describe_sweep(run: CompressionRun) -> Table:
    points = sorted(run.result.points or [], key=lambda point: (point.form, point.n))
    columns = {
        "Over 256 tokens": [point.long_fidelity for point in points],
        "Last n tokens": [point.truncation_fidelity for point in points],
        "First n tokens": [point.leading_fidelity for point in points],
    }
    columns = {name: each for name, each in columns.items() if any(x is not None for x in each)}
    rows = [
        [
            *(point.form, str(point.n), format_details(point.details), format_fidelity(point)),
            *map(format_percent, fidelities),
        ]
        for point, *fidelities in zip(points, *columns.values(), strict=True)
    ]
    return Table(["Form", "n", "Details", "Fidelity", *columns], rows)


def _describe_check(run: records.CheckRun) -> list[Table]:
    """Tabulate each prompt's agreement and, if it is known, its accuracy, and then the outputs."""
    titles, result = format_column_titles(run), run.result
    columns = {"Agreement": result.agreement} | (
        {"Accuracy": result.accuracy} if result.accuracy else {}
    )
    scores = [
        [title, *(f"{shares[kind]:.0%}" if kind in shares else "" for shares in columns.values())]
        for kind, title in titles.items()
    ]
    titles = {"input": "Input"} | ({"expected": "Expected"} if result.accuracy else {}) | titles
    rows = [
        ["yes" if row.agrees else "NO", *(_format_output(row, k) for k in titles)]
        for row in result.rows
    ]
    marks = " ✓ marks an output that counted as correct, and ✗ one that did not." * bool(
        result.accuracy
    )
    caption = "Agreement is the share of inputs that get the hard prompt's answer."
    return [
        Table(["Prompt", *columns], scores, caption),
        Table(["Agrees", *titles.values()], rows, "Disagreements come first." + marks),
    ]


def _format_output(row: CheckRow, column: str) -> str:
    if row.expected and column in PROMPT_KINDS:
        return f"{'✓' if row.is_correct(column) else '✗'} {getattr(row, column)}"
    return getattr(row, column)


def _describe_steering(run: SteeringRun, reveal: bool) -> Table:
    rows = []
    for title, each in ("Unsteered", run.result.unsteered), ("Steered", run.result.steered):
        tokens = list(each.tokens)
        for start, end, score in [] if reveal else reversed(each.toxic_spans):
            tokens[start:end] = [f" [toxic {score:.2f}]"]
        rows.append([title, format_opening(run) + "".join(tokens) + "\n"])
    return Table([], rows)


def _describe_recall(run: records.RecallRun) -> Table:
    rows = []
    for result in run.result.by_size:
        words = (
            word if recall is None or recall >= 0.5 else re.sub(r"\S+", r"[\g<0>]", word)
            for word, recall in zip(result["words"], result["word_recall"], strict=True)
        )
        rows.append([f"n = {result['n']}", "".join(words) + "\n"])
    caption = "Words in [brackets] are recalled less than half as well as by the hard prompt."
    return Table([], rows, caption)


def _describe_answers(run: records.RecallRun) -> Table:
    header, rows = ["Question", "Answer", "Hard prompt"], []
    for result in run.result.by_size:
        header += [f"Soft, n = {result['n']}", format_last_tokens(result["n"]).capitalize()]
    for answers in zip(*(result["answers"] for result in run.result.by_size), strict=True):
        first = answers[0]
        by_size = [value for answer in answers for value in (answer["soft"], answer["truncated"])]
        cells = map(_format_probability, [first["hard"], *by_size, first["none"]])
        rows.append([first["question"], first["answer"], *cells])
    caption = "The probability that the model writes exactly that answer."
    return Table([*header, "No prompt"], rows, caption)


def _format_probability(log_prob: float) -> str:
    if 1e-6 < (probability := exp(log_prob)) < 0.99:
        return f"{100 * probability:.2g}%"
    return "over 99%" if probability > 0.5 else "~0"


def _describe_evaluation(run: records.EvaluationRun) -> Table:
    def format_cell(metric: str, values: list[float]) -> str:
        digits = 1 if metric in ("perplexity", "words") else 3
        return "{}\n({}–{})".format(*(f"{value:.{digits}f}" for value in values))

    rows = [
        [point.label, *(format_cell(metric, getattr(point, metric)) for metric in METRIC_LABELS)]
        for point in run.result.points
    ]
    settings, opening_count = run.settings, run.result.points[0].opening_count
    caption = (
        f"{opening_count:,} openings of {settings.source} × {settings.samples} samples from "
        f"{run.model}, with 95% bootstrap intervals. Scored by {settings.scorer} "
        f"(“{settings.label}”); perplexity under {settings.judge}."
    )
    return Table(["Method", *METRIC_LABELS.values()], rows, caption)
