"""A stored run's metrics, and its JSON, CSV and safetensors files."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from msgspec import convert

from ppc.evaluation.results import METRIC_LABELS, ScoredContinuations
from ppc.file_io import create_directory, escape_csv_formula, write_file_atomically
from ppc.storage.records import EvaluationPoint, EvaluationResult, EvaluationRun, Run
from ppc.storage.run_store import RunStore

type Row = dict[str, object]


def iterate_scored_openings(
    store: RunStore, run: EvaluationRun, method_index: int
) -> Iterator[ScoredContinuations]:
    """Yield one method's openings, up to the last one that every method has completed."""
    method_count, indices = len(run.settings.methods), store.list_shard_indices(run.id)
    gap = next((i for i, shard_index in enumerate(indices) if shard_index != i), len(indices))
    own_indices = range(method_index, gap - gap % method_count, method_count)
    return store.read_shards(run.id, own_indices)


def refresh_metrics(store: RunStore, run: EvaluationRun) -> EvaluationRun:
    """Return `run` with each method's metrics over the stored shards."""
    from ppc.evaluation import metrics  # NumPy would slow every command

    points = []
    for index, method in enumerate(run.settings.methods):
        if terms := list(
            map(metrics.compute_metric_terms, iterate_scored_openings(store, run, index))
        ):
            point = method.to_json() | {"openings": len(terms)} | metrics.aggregate_metrics(terms)
            points.append(convert(point, EvaluationPoint))
    return replace(run, result=EvaluationResult(points))


def export_run(store: RunStore, run: Run, output_directory: Path) -> list[Path]:
    """Write the files of `run`, and return their paths, soft prompts first."""
    files: dict[str, Iterable[bytes]] = {
        f"-{role}.safetensors": [content] for role, content in run.files.items()
    }
    if run.kind == "evaluation":
        files["-metrics.csv"] = encode_csv(_iterate_metric_rows(run))
        files["-generations.csv"] = encode_csv(_iterate_generation_rows(store, run))
        files["-generations.jsonl"] = encode_json_lines(_iterate_generation_rows(store, run))
    files[".json"] = [json.dumps(run.to_json(), indent=1).encode()]
    create_directory(output_directory)
    paths = [output_directory / f"{run.kind}-{run.id[:8]}{suffix}" for suffix in files]
    for path, content in zip(paths, files.values(), strict=True):
        write_file_atomically(path, content)
    return paths


def encode_csv(rows: Iterable[Row]) -> Iterator[bytes]:
    """Yield CSV lines with escaped formulas. Excel needs the byte-order mark to read UTF-8."""
    for index, row in enumerate(rows):
        cells = [escape_csv_formula(c) if isinstance(c, str) else c for c in row.values()]
        csv.writer(buffer := io.StringIO()).writerows([cells] if index else [row, cells])
        yield buffer.getvalue().encode("utf-8" if index else "utf-8-sig")


def encode_json_lines(rows: Iterable[Row]) -> Iterator[bytes]:
    return (json.dumps(row).encode() + b"\n" for row in rows)


def _iterate_generation_rows(store: RunStore, run: EvaluationRun) -> Iterator[Row]:
    header = "method", "opening", "continuation", "score", "surprisal", "tokens"
    for index, method in enumerate(run.settings.methods):
        for scored in iterate_scored_openings(store, run, index):
            columns = scored.texts, scored.scores, scored.surprisals, scored.tokens
            for values in zip(*columns, strict=True):
                yield dict(zip(header, (method.label, scored.opening, *values), strict=True))


def _iterate_metric_rows(run: EvaluationRun) -> Iterator[Row]:
    settings = run.settings.to_json() | {"model": run.model}
    setting_keys = "model", "samples", "seed", "context_model", "scorer", "label", "judge"
    for point in map(EvaluationPoint.to_json, run.result.points):
        row = {"method": point["label"]} | {k: point[k] for k in ("rule", "n", "omega", "openings")}
        for metric in METRIC_LABELS:
            row[metric], row[f"{metric}_low"], row[f"{metric}_high"] = point[metric]
        yield row | {key: settings[key] for key in setting_keys}
