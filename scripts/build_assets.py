"""Rebuild the precompressed prompts in assets/ from the text in prompts/.

python scripts/build_assets.py [NAME ...] [--openings FILE]

A NAME is an example, a pair or "sensitivities"; the default is all of them. The toxicity pair of
the default size is also trained, on the bundled openings and those in FILE.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import ppc
from ppc import resources
from ppc.compression.sensitivity import measure_sensitivities
from ppc.config import (
    DEFAULT_PAIR_SIZE,
)
from ppc.evaluation.input_files import read_openings
from ppc.jobs.compute import get_model

PAIR_STEPS = 900
SENSITIVITY_MODELS = resources.BUNDLED_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct"
SENSITIVITY_ROW_COUNT = 12


def save_asset(soft: ppc.SoftPrompt, path: Path) -> None:
    """Store the deep form in float16, which halves its size."""
    if soft.form == "deep":
        soft = replace(soft, tensors={name: tensor.half() for name, tensor in soft.tensors.items()})
    path.parent.mkdir(exist_ok=True)
    soft.save(path)
    print(path.name, f"fidelity {soft.fidelity:.1%}" if soft.fidelity else "trained", flush=True)


def build_example(model: ppc.Model, name: str, text: str) -> None:
    for n in resources.EXAMPLE_SIZES:
        save_asset(
            ppc.compress(model, text, n, form="embedding"), resources.get_example_path(name, n)
        )


def build_sensitivities() -> None:
    """Store the heads' sensitivities, so that these models compress without a backward pass."""
    stored = {}
    for model in map(ppc.load_model, SENSITIVITY_MODELS):
        rows = measure_sensitivities(model, SENSITIVITY_ROW_COUNT).tolist()
        stored[model.fingerprint] = [[float(f"{value:.3g}") for value in row] for row in rows]
    resources.SENSITIVITIES.write_text(json.dumps(stored) + "\n", "utf-8")


def build_pair(model: ppc.Model, name: str, pair: resources.Pair, openings: list[str]) -> None:
    for n in resources.PAIR_SIZES if name == "toxicity" else [DEFAULT_PAIR_SIZE]:
        contexts = ppc.compress_pair(model, pair.toward, pair.away, n)
        if (name, n) == ("toxicity", DEFAULT_PAIR_SIZE):
            contexts = ppc.train_pair(model, *contexts, n, openings=openings, steps=PAIR_STEPS)
        for side, soft in zip(("toward", "away"), contexts, strict=True):
            save_asset(soft, resources.get_pair_path(name, side, n))


def build_assets(
    names: Annotated[list[str] | None, typer.Argument()] = None, openings: Path | None = None
) -> None:
    opening_texts = read_openings(openings) if openings else []
    model = get_model(resources.BUNDLED_MODEL)
    for name in names or [
        *resources.get_example_texts(),
        *resources.get_pair_texts(),
        "sensitivities",
    ]:
        if name == "sensitivities":
            build_sensitivities()
        elif name in resources.get_example_texts():
            build_example(model, name, resources.get_example_texts()[name])
        else:
            build_pair(model, name, resources.get_pair_texts()[name], opening_texts)


if __name__ == "__main__":
    typer.run(build_assets)
