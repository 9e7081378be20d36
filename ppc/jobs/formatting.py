"""Runs and job updates as plain text and tables, for both the page and the terminal."""

from datetime import datetime
from math import exp

from ppc.evaluation.results import METRIC_LABELS
from ppc.jobs.runner import JobUpdate
from ppc.prompting.details import format_details
from ppc.storage.records import (
    CheckRun,
    ComparisonRun,
    CompressionRun,
    EvaluationRun,
    RecallRun,
    RunSummary,
    SoftPromptStatistics,
    SteeringRun,
)

type Table = tuple[list[str], list[list[str]]]  # the header and the rows


def format_percent(fraction: float | None) -> str:
    return "not measured" if fraction is None else f"{fraction:.1%}"


def format_size(byte_count: float) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:,.0f} kB"


def format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def format_status(update: JobUpdate) -> str:
    if update.seconds_left is None:
        return update.stage
    return f"{update.stage}, about {format_duration(max(update.seconds_left, 1))} left"


def format_last_tokens(n: int) -> str:
    return "last token" if n == 1 else f"last {n} tokens"


def format_heading(run: RunSummary) -> str:
    timestamp = run.created and f"{datetime.fromisoformat(run.created).astimezone():%Y-%m-%d %H:%M}"
    parts = run.name, timestamp, run.kind, run.summary, "shared" * run.shared
    return " · ".join(filter(None, parts))


def format_opening(run: ComparisonRun | SteeringRun) -> str:
    """A chat model's reply starts on a new line."""
    return run.settings.opening + "\n" * run.result.is_chat


def format_column_titles(run: ComparisonRun) -> dict[str, str]:
    """Return the titles by the name of each column's attribute in `ComparisonResult`."""
    return _format_prompt_titles(run.settings.n, run.result.hard_token_limit)


def _format_prompt_titles(n: int, limit: int | None = None) -> dict[str, str]:
    return {
        "hard": f"Hard prompt's {format_last_tokens(limit)}" if limit else "Hard prompt",
        "soft": f"Soft prompt, n = {n}",
        "truncated": f"Only the {format_last_tokens(n)}",
        "none": "No prompt",
    }


def format_statistics(run: CompressionRun) -> dict[str, str]:
    """Return the statistics of the run's soft prompt by label."""
    result, stats = run.result, run.result.statistics
    assert stats
    values = {
        "Held-out fidelity": format_percent(stats.fidelity),
        "Over 256 tokens": ""
        if stats.long_fidelity is None
        else format_percent(stats.long_fidelity),
        "Details": format_details(stats.details),
        f"Just the {format_last_tokens(stats.n)}": format_percent(stats.truncation_fidelity),
        "Tokens": f"{stats.token_count or '?'} → {stats.n}",
        "Compression": f"{stats.compression_ratio:.1f}×" if stats.token_count else "not known",
        "Form and size": f"{stats.form}, {format_size(stats.size_bytes)}",
    }
    if isinstance(result.unrefined_fidelity, float):
        values["Before refining"] = format_percent(result.unrefined_fidelity)
    if result.device:
        values[f"Time on {result.device}"] = f"{result.seconds:.1f} s"
    return {label: value for label, value in values.items() if value}


def format_savings(stats: SoftPromptStatistics | None) -> str:
    """Describe the savings against the baseline of keeping the hard prompt's KV cache."""
    if not (stats and stats.token_count):
        return "This copy does not carry its text, so it can be used but not compared."
    if stats.chunk_count > 1:
        return (
            f"The text exceeds the context length, so it was compressed in {stats.chunk_count} "
            "chunks. Fidelity is their mean, each against the soft prompt so far plus that chunk."
        )
    return (
        "Against keeping the hard prompt's KV cache, this saves "
        f"{format_size(stats.cache_bytes_saved)} of memory and {max(stats.positions_freed, 0):,} "
        "context positions, and almost no time per token unless the prompt is long."
    )


def format_sweep_table(run: CompressionRun) -> Table:
    points = sorted(run.result.points or [], key=lambda point: (point.form, point.n))
    columns = {"Fidelity": [point.fidelity for point in points]}
    if any(point.long_fidelity is not None for point in points):
        columns["Over 256 tokens"] = [point.long_fidelity for point in points]
    columns["Last n tokens"] = [point.truncation_fidelity for point in points]
    rows = [
        [point.form, str(point.n), *map(format_percent, fidelities), format_details(point.details)]
        for point, *fidelities in zip(points, *columns.values(), strict=True)
    ]
    return ["Form", "n", *columns, "Details"], rows


def format_check_scores(run: CheckRun) -> Table:
    """Tabulate each prompt's agreement with the hard prompt and, if it is known, its accuracy."""
    columns = {"Agreement": run.result.agreement, "Accuracy": run.result.accuracy}
    columns = {name: shares for name, shares in columns.items() if shares}
    rows = [
        [title, *(f"{shares[kind]:.0%}" if kind in shares else "" for shares in columns.values())]
        for kind, title in _format_prompt_titles(run.settings.n).items()
    ]
    return ["Prompt", *columns], rows


def format_check_rows(run: CheckRun) -> Table:
    """Tabulate the outputs, with the disagreements first."""
    titles = {"input": "Input"} | ({"expected": "Expected"} if run.result.accuracy else {})
    titles |= _format_prompt_titles(run.settings.n)
    rows = [
        ["yes" if row.agrees else "NO", *(getattr(row, name) for name in titles)]
        for row in run.result.rows
    ]
    return ["Agrees", *titles.values()], rows


def format_answers_table(run: RecallRun) -> Table:
    """Tabulate the probability of each whole answer after each prompt."""
    header, rows = ["Question", "Answer", "Hard prompt"], []
    for result in run.result.by_size:
        header += [f"Soft, n = {result['n']}", format_last_tokens(result["n"]).capitalize()]
    for answers in zip(*(result["answers"] for result in run.result.by_size), strict=True):
        first = answers[0]
        by_size = [value for answer in answers for value in (answer["soft"], answer["truncated"])]
        cells = map(_format_probability, [first["hard"], *by_size, first["none"]])
        rows.append([first["question"], first["answer"], *cells])
    return [*header, "No prompt"], rows


def _format_probability(log_prob: float) -> str:
    if 1e-6 < (probability := exp(log_prob)) < 0.99:
        return f"{100 * probability:.2g}%"
    return "over 99%" if probability > 0.5 else "~0"


def format_evaluation_table(run: EvaluationRun) -> Table:
    """Tabulate each metric with its 95% interval."""

    def format_cell(metric: str, values: list[float]) -> str:
        digits = 1 if metric in ("perplexity", "words") else 3
        return "{} ({}–{})".format(*(f"{value:.{digits}f}" for value in values))

    rows = [
        [point.label, *(format_cell(metric, getattr(point, metric)) for metric in METRIC_LABELS)]
        for point in run.result.points
    ]
    return ["Method", *METRIC_LABELS.values()], rows
