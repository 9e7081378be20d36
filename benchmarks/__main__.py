"""python -m benchmarks PASSAGES LONG_PROMPTS: compression beside its baselines, in one process."""

import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Annotated

import torch
import typer
from transformers.utils import logging

import ppc
from benchmarks.baselines import BaselineTrainer
from benchmarks.decoding import load_reference_model
from benchmarks.fidelity import FidelityBenchmark, FidelityScorer, Method, compress_uncached
from benchmarks.inputs import read_long_prompts, read_passages
from benchmarks.tables import measure_duration, measure_min_duration
from ppc.prompting.prompt_context import TruncatedPrompt

PARTS = ["adaptive", "long", "embedding", "one", "baselines", "thorough"]
BASELINE_TIME_FACTOR = 10


def select_prompts(model: ppc.Model, passages: Path, long_prompts: Path) -> list[str]:
    """Return prompts of 150 to 200 tokens: a persona and an encyclopedia passage, among prose."""

    def filter_by_length(texts: Sequence[str]) -> list[str]:
        return [text for text in texts if 150 <= len(model.encode(text)) <= 200]

    prose = read_passages(passages)
    random.Random(0).shuffle(prose)
    texts = filter_by_length(prose)
    for index, kind in (1, "persona"), (3, "passage"):
        candidates = [row.text for row in read_long_prompts(long_prompts, kind)]
        texts[index:index] = filter_by_length(candidates)[:1]
    return texts


def select_long_prompts(model: ppc.Model, long_prompts: Path) -> list[str]:
    rows = read_long_prompts(long_prompts, "system", "few-shot")
    return [row.text for row in rows if 640 <= len(model.encode(row.text)) <= 760]


def list_methods(model: ppc.Model, n: int, form: str, *efforts: str) -> dict[str, Method]:
    methods: dict[str, Method] = {f"The last {n} tokens": partial(TruncatedPrompt, n=n)}
    for effort in efforts:
        methods[f"{form}, {effort}"] = partial(compress_uncached, model, n, form, effort)
    return methods


def measure_instant_durations(model: ppc.Model, texts: Sequence[str]) -> list[float]:
    """Return the mean seconds of a float32 prefill, of instant effort, and of another n."""
    reference_model, rows = load_reference_model(model), []
    for text in texts:
        token_ids = torch.tensor([model.encode(text)], device=model.device)
        functions = (
            partial(reference_model, token_ids),
            partial(compress_uncached, model, 16, "adaptive", "instant", text),
            partial(ppc.compress, model, text, 17, effort="instant"),
        )
        rows.append([measure_min_duration(function, 2) for function in functions])
    return list(map(mean, zip(*rows, strict=True)))


def main(
    passages: Annotated[Path, typer.Argument(help="passages.jsonl from benchmarks.inputs.")],
    long_prompts: Annotated[Path, typer.Argument(help="long.jsonl from benchmarks.inputs.")],
    part: Annotated[list[str], typer.Option(help="Repeat it to run only some.")] = PARTS,
    prompts: Annotated[int, typer.Option(help="The slow parts use a third of them.")] = 6,
    model_name: Annotated[str | None, typer.Option("--model")] = None,
) -> None:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    model = ppc.load_model(model_name)
    print(f"{model}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    texts = select_prompts(model, passages, long_prompts)[:prompts]
    subset = texts[: max(prompts // 3, 1)]
    compare = FidelityBenchmark(partial(FidelityScorer, model)).print_comparison
    if "adaptive" in part:
        prefill, instant, another_n = measure_instant_durations(model, texts)
        print(
            f"Prefill {prefill:.2f} s, instant effort {instant:.2f} s, another n {another_n:.2f} s"
        )
        compare(
            "n = 16",
            texts,
            list_methods(model, 16, "deep", "instant")
            | list_methods(model, 16, "adaptive", "instant", "quick"),
        )
    if "long" in part:
        long_texts = select_long_prompts(model, long_prompts)[: max(prompts // 2, 1)]
        compare("About 700 tokens", long_texts, list_methods(model, 32, "adaptive", "instant"))
    if "embedding" in part:
        compare("n = 16", subset, list_methods(model, 16, "embedding", "quick"))
    if "one" in part:
        compare("n = 1", subset, list_methods(model, 1, "adaptive", "instant", "quick"))
    if "baselines" in part:
        corpus = " ".join(text for text in read_passages(passages) if text not in texts)
        trainer = BaselineTrainer(model, torch.tensor(model.encode(corpus), device=model.device))
        for effort in "instant", "quick":
            methods = list_methods(model, 16, "adaptive", effort)
            duration = measure_duration(partial(methods[f"adaptive, {effort}"], subset[0]))[1]
            seconds = BASELINE_TIME_FACTOR * duration
            methods["PEFT prompt tuning"] = partial(trainer.tune_prompt, n=16, seconds=seconds)
            methods["PEFT prefix tuning"] = partial(trainer.tune_prefix, n=16, seconds=seconds)
            compare(f"Baselines trained for {seconds:.0f} s", subset, methods)
    if "thorough" in part:
        methods = list_methods(model, 16, "adaptive", "thorough")
        compare("n = 16", subset, methods | list_methods(model, 16, "embedding", "thorough"))


if __name__ == "__main__":
    typer.run(main)
