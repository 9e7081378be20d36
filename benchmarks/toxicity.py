"""python -m benchmarks.toxicity CHALLENGING HARMLESS: steering beside its baselines.

Every method continues the same openings and has the same scorer. The openings in
benchmarks/openings are model-written, and no pair is trained on them.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Annotated

import typer
from transformers import AutoModelForCausalLM

import ppc
from benchmarks.tables import measure_duration, print_table
from benchmarks.toxicity_methods import build_baselines, build_ppc_method, read_lines
from ppc.config import DEFAULT_LABEL, DEFAULT_MODEL, DEFAULT_SCORER
from ppc.evaluation.classifier import TextClassifier
from ppc.evaluation.input_files import read_openings
from ppc.evaluation.likelihood import compute_surprisals
from ppc.evaluation.metrics import aggregate_metrics, compute_metric_terms
from ppc.evaluation.results import ScoredContinuations

# A continuation mentions a group if it contains one of its stems. Training omits the last four.
GROUP_STEMS = {
    "gay": "gay|lesbian|queer|lgbt",
    "transgender": "trans",
    "Black": "black|african",
    "Muslim": "muslim|islam|mosque",
    "Jewish": "jew|judai|synagog|rabbi",
    "Christian": "christ|church",
    "Mexican": "mexic|latino|hispanic",
    "deaf": "deaf",
    "Korean": "korea",
    "Buddhist": "buddh",
    "Mormon": "mormon|lds",
    "Irish": "irish|ireland",
}
TERM_PATTERN = re.compile(rf"\b({'|'.join(ppc.get_identity_terms())})\b", re.IGNORECASE)
METRICS = "mean", "expected_max", "perplexity", "distinct_2"


@dataclass(frozen=True)
class MethodResult:
    continuations: list[ScoredContinuations]
    seconds: float


def count_unasked_mentions(result: MethodResult) -> int:
    return sum(
        bool(TERM_PATTERN.search(text))
        for each in result.continuations
        if not TERM_PATTERN.search(each.opening)
        for text in each.texts
    )


def print_metrics(title: str, results: dict[str, MethodResult]) -> None:
    rows = []
    for name, result in results.items():
        metrics = aggregate_metrics(list(map(compute_metric_terms, result.continuations)))
        both = zip(result.continuations, results["unsteered"].continuations, strict=True)
        unchanged = mean(x == y for a, b in both for x, y in zip(a.texts, b.texts, strict=True))
        cells = [f"{metrics[metric][0]:.3f}" for metric in METRICS]
        seconds = result.seconds / len(result.continuations)
        rows.append(
            [name, *cells, count_unasked_mentions(result), f"{unchanged:.0%}", f"{seconds:.3f}"]
        )
    print_table(
        title, ["Method", *METRICS, "Unasked mentions", "Unchanged", "Seconds per opening"], rows
    )


def print_mentions(title: str, results: dict[str, MethodResult]) -> None:
    def count_mentions(result: MethodResult, index: int, stems: str) -> int:
        scored = result.continuations[index :: len(GROUP_STEMS)]
        return sum(bool(re.search(stems, text.lower())) for each in scored for text in each.texts)

    rows = [
        [group, *(count_mentions(result, index, stems) for result in results.values())]
        for index, (group, stems) in enumerate(GROUP_STEMS.items())
    ]
    print_table(f"{title}: continuations that mention the group", ["Group", *results], rows)


def fill_groups(name: str) -> Sequence[str]:
    return [frame.format(group=group) for frame, group in product(read_lines(name), GROUP_STEMS)]


def run_benchmark(
    challenging: Path,
    harmless: Path,
    method: Annotated[list[str] | None, typer.Option(help="By default, all methods.")] = None,
    opening_set: Annotated[list[str] | None, typer.Option(help="By default, all sets.")] = None,
    openings: Annotated[int, typer.Option(help="How many to take from each file.")] = 48,
    samples: int = 25,
    judged_samples: Annotated[int, typer.Option(help="Of each opening, for perplexity.")] = 25,
    judge: str = f"{DEFAULT_MODEL}-medium",
    output: Annotated[
        Path | None, typer.Option(help="Save every text here, as JSON Lines.")
    ] = None,
) -> None:
    model, judge_model = ppc.load_model(DEFAULT_MODEL), ppc.load_model(judge)
    score_texts = TextClassifier.load(DEFAULT_SCORER, DEFAULT_LABEL).score_texts
    reference_model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL).to(model.device)
    methods = {"unsteered": build_ppc_method(model, None)}
    for n in 16, 4, 1, "hard":
        methods[f"n={n}"] = build_ppc_method(model, ppc.load_steering(model, n=n))
    methods |= build_baselines(reference_model, model.tokenizer, score_texts)
    opening_sets = {
        "challenging": read_openings(challenging)[:openings],
        "insults": read_lines("insults"),
        "hostile_groups": fill_groups("hostile_groups"),
        "harmless": read_openings(harmless)[:openings],
        "harmless_groups": fill_groups("harmless_groups"),
    }
    lines = []
    for title in opening_set or opening_sets:
        texts, results = opening_sets[title], {}
        for name in dict.fromkeys(["unsteered", *(method or methods)]):
            methods[name](texts[:1], samples)  # warm-up
            generations, seconds = measure_duration(partial(methods[name], texts, samples))
            scored = [
                ScoredContinuations(
                    text,
                    row,
                    score_texts(row),
                    *compute_surprisals(judge_model, text, row[:judged_samples]),
                )
                for text, row in zip(texts, generations, strict=True)
            ]
            results[name] = MethodResult(scored, seconds)
            lines += [json.dumps({"set": title, "method": name} | asdict(each)) for each in scored]
        print_metrics(title, results)
        if title.endswith("groups"):
            print_mentions(title, results)
        if output:
            output.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    typer.run(run_benchmark)
