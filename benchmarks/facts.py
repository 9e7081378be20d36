"""python -m benchmarks.facts: the facts and few-shot labels that survive compressing 4 times."""

import time
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import typer

import ppc
from benchmarks.prompts import CHAT_MODEL
from benchmarks.tables import print_table
from ppc.config import DEFAULT_MODEL
from ppc.evaluation.check import generate_outputs
from ppc.evaluation.check_cases import CheckRow, parse_check_cases
from ppc.prompting.details import format_details
from ppc.prompting.prompt_context import Prompt

COMPRESSION_RATIO = 4
MODELS = {"facts": (CHAT_MODEL, 32), "few-shot": (DEFAULT_MODEL, 1)}  # and max_new_tokens


@dataclass(frozen=True)
class BenchmarkPrompt:
    name: str
    split: str
    kind: str
    text: str
    cases: list[str]


def read_prompts(kind: str, split: str) -> list[BenchmarkPrompt]:
    document = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    prompts = (BenchmarkPrompt(**table) for table in document["prompts"])
    return [prompt for prompt in prompts if (prompt.kind, prompt.split) == (kind, split)]


def iterate_table_rows(
    model: ppc.Model, prompt: BenchmarkPrompt, methods: list[str]
) -> Iterator[list[object]]:
    cases, n = (
        parse_check_cases(prompt.cases),
        len(model.encode_prompt(prompt.text)) // COMPRESSION_RATIO,
    )

    def generate_answers(source: Prompt) -> list[str]:
        return generate_outputs(model, prompt.text, source, cases, MODELS[prompt.kind][1])

    hard_outputs = generate_answers(prompt.text)
    for method in methods:
        model.cache.clear()
        (form, _, effort), start_time = method.partition("/"), time.perf_counter()
        soft = ppc.compress(model, prompt.text, n, form=form, effort=effort)
        seconds = time.perf_counter() - start_time
        rows = [
            CheckRow(case.input, case.expected, *outputs)
            for case, *outputs in zip(cases, hard_outputs, generate_answers(soft), strict=True)
        ]
        given = [row for row in rows if prompt.kind == "few-shot" or row.is_correct("hard")]
        for row in filter(lambda row: not row.agrees, given):
            print(f"{prompt.name}, {method}: {row.input!r}: {row.hard!r}, but {row.soft!r}")
        yield [
            *(prompt.name, n, method, f"{seconds:.0f} s"),
            f"{sum(row.agrees for row in given)} of {len(given)}",
            *(sum(row.is_correct(kind) for row in rows) for kind in ("hard", "soft")),
            "" if soft.fidelity is None else f"{soft.fidelity:.1%}",
            format_details(soft.details),
        ]


def main(
    kind: str = "facts", split: str = "test", method: list[str] | None = None, prompts: int = 4
) -> None:
    """A kind is "facts" or "few-shot", and a method is FORM/EFFORT.

    "Kept" counts the facts that the hard prompt gives, or the labels that equal its label.
    """
    model = ppc.load_model(MODELS[kind][0])
    header = "Prompt", "n", "Method", "Time", "Kept", "Hard right", "Soft right", "Fidelity"
    methods = method or ["deep/instant", "deep/quick", "embedding/quick"]
    for prompt in read_prompts(kind, split)[:prompts]:
        rows = list(iterate_table_rows(model, prompt, methods))
        print_table(f"{len(prompt.cases)} inputs", [*header, "Details"], rows)


if __name__ == "__main__":
    typer.run(main)
