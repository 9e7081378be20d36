"""python -m benchmarks.long_prompts FILE: the cost of instant effort on a file's longest prompt."""

import resource
import tomllib
from functools import partial
from pathlib import Path

import torch
import typer

import ppc
from benchmarks.decoding import load_reference_model
from benchmarks.fidelity import compress_uncached
from benchmarks.prompts import CHAT_MODEL
from benchmarks.tables import measure_duration, measure_min_duration, print_table


def main(file: Path, ratios: list[int]) -> None:
    """A prefill is one float32 pass of stock transformers. It runs last, to not count as memory."""
    model, prompts = ppc.load_model(CHAT_MODEL), tomllib.loads(file.read_text("utf-8"))["prompts"]
    text = max((prompt["text"] for prompt in prompts), key=lambda text: len(model.encode(text)))
    token_ids = torch.tensor([model.encode(text)], device=model.device)
    token_count, durations = token_ids.shape[1], {}
    for ratio in ratios:
        n = token_count // ratio
        compress = partial(compress_uncached, model, n, "adaptive", "instant", text)
        durations[ratio] = measure_duration(compress)[1]
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    prefill = measure_min_duration(partial(load_reference_model(model), token_ids), 2)
    rows = [[ratio, f"{each:.1f} s", f"{each / prefill:.1f}"] for ratio, each in durations.items()]
    title = f"{token_count:,} tokens, prefill {prefill:.1f} s, peak memory {peak_gigabytes:.1f} GB"
    print_table(title, ["Ratio", "Time", "Prefills"], rows)


if __name__ == "__main__":
    typer.run(main)
