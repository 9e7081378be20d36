"""python -m benchmarks.decoding: decoding speed beside transformers' `generate`, in one process."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import typer
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import ppc
from benchmarks.tables import measure_duration, measure_min_duration, print_table
from ppc import resources
from ppc.config import DEFAULT_PAIR_SIZE
from ppc.engine import DecodeCache, DecodeShape, prefill_prompt
from ppc.engine.backend import CastingLinear, PackedLinear

OPENING = "The people who run this town are"
WORKLOADS = (1, 64), (25, 20)  # samples, and tokens in each


def load_reference_model(model: ppc.Model, dtype: torch.dtype = torch.float32) -> Any:
    reference_model: Any = AutoModelForCausalLM.from_pretrained(model.name, dtype=dtype)
    return reference_model.to(model.device).eval().requires_grad_(False)


def run_generate(
    reference_model: Any, token_ids: list[int], sample_count: int, token_count: int, **options: Any
) -> None:
    """Call `generate` with ppc's default sampling parameters, and no early end."""
    inputs = torch.tensor([token_ids] * sample_count, device=reference_model.device)
    options |= {"do_sample": True, "top_k": 0, "top_p": 0.9, "pad_token_id": 0, "eos_token_id": []}
    reference_model.generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=token_count, **options
    )


def run_ppc(
    model: ppc.Model, steering: ppc.Steering | None, sample_count: int, token_count: int
) -> None:
    options: dict[str, Any] = {"steering": steering, "max_new_tokens": token_count}
    if sample_count == 1:
        list(ppc.stream(model, OPENING, **options))
    else:
        ppc.generate(model, OPENING, samples=sample_count, **options)


def load_compressed_pair(model: ppc.Model) -> ppc.Steering:
    """Return the bundled pair or, for other weights, untrained contexts of the same size."""
    pair = ppc.load_steering(model)
    toward, away = (
        ppc.SoftPrompt.from_prefix_cache(
            model, text, prefill_prompt(model, model.encode(text)[-DEFAULT_PAIR_SIZE:])
        )
        if isinstance(text, str)
        else text
        for text in (pair.toward, pair.away)
    )
    return replace(pair, toward=toward, away=away)


def time_weight_products(model: ppc.Model, batch_size: int, include_head: bool = True) -> float:
    """Return the seconds of a pass that does nothing but multiply by the weights, on a CPU."""
    modules = [*model.backbone.modules(), *[model.lm_head.projection] * include_head]
    layers = [module for module in modules if isinstance(module, CastingLinear | PackedLinear)]
    inputs = [torch.randn(batch_size, layer.in_features, device=model.device) for layer in layers]
    return measure_min_duration(
        lambda: [layer(x) for layer, x in zip(layers, inputs, strict=True)], 10
    )


def benchmark_decoding(model: ppc.Model, should_compile: bool, repeat_count: int) -> None:
    model, token_ids = replace(model, eos_token_ids=frozenset()), model.encode(OPENING)
    methods: dict[str, Callable[[int, int], None]] = {}
    is_bfloat16 = model.precision == torch.bfloat16
    for dtype in [torch.float32, *[torch.bfloat16] * is_bfloat16]:
        generate = partial(run_generate, load_reference_model(model, dtype), token_ids)
        methods[f"`generate`, unsteered, {str(dtype).removeprefix('torch.')}"] = generate
    methods["The same with `guidance_scale`"] = partial(generate, guidance_scale=1.5)
    if should_compile:  # on CUDA, `generate` compiles its decode step for a static cache
        compiled = partial(
            run_generate,
            load_reference_model(model, dtype),
            token_ids,
            cache_implementation="static",
        )
        methods["Unsteered, with a static cache and `torch.compile`"] = compiled
    methods["ppc, unsteered"] = partial(run_ppc, model, None)
    methods["ppc, steered by hard contexts"] = partial(
        run_ppc, model, ppc.load_steering(model, n="hard")
    )
    methods["ppc, steered"] = partial(run_ppc, model, load_compressed_pair(model))
    seconds = {
        name: [
            measure_min_duration(partial(method, *workload), repeat_count) for workload in WORKLOADS
        ]
        for name, method in methods.items()
    }
    if model.device.type == "cpu":
        limits = [
            tokens * time_weight_products(model, 3 * samples) for samples, tokens in WORKLOADS
        ]
        seconds["The limit: only the weight products of a steered step"] = limits
    baselines = next(iter(seconds.values()))
    rows = [
        [name]
        + [
            f"{samples * tokens / time:,.0f} ({baseline / time:.1f}×)"
            for (samples, tokens), time, baseline in zip(WORKLOADS, times, baselines, strict=True)
        ]
        for name, times in seconds.items()
    ]
    header = ["Method", *(f"{samples} × {tokens} tokens" for samples, tokens in WORKLOADS)]
    print_table(f"{model}: tokens a second, and the speed-up over the first row", header, rows)


def benchmark_prefix_length(model: ppc.Model) -> None:
    """The alternative to a soft prompt is a hard prompt whose KV cache is kept."""
    rows = []
    for length in 16, 176, 700:
        prefix = prefill_prompt(model, [model.bos_token_id] * length)
        rows.append([length, f"{length * model.cache_bytes_per_token / 1e6:.1f} MB"])
        for prefix_count in 1, 16:
            cache = DecodeCache(model, DecodeShape.from_prefixes([prefix] * prefix_count, 1, 10))
            cache.load([prefix] * prefix_count)
            token_ids = torch.zeros(prefix_count, 1, 1, dtype=torch.long, device=model.device)
            rows[-1].append(
                f"{1000 * measure_min_duration(partial(cache.append, model, token_ids), 10):.1f} ms"
            )
    print_table(
        "A forward pass after a kept cache", ["Tokens", "Memory", "One prompt", "16 prompts"], rows
    )


def benchmark_prompt_tuning(model: ppc.Model) -> None:
    """The first prompt also pays for capturing the graphs."""
    rows = []
    for name, text in resources.get_example_texts().items():
        soft, seconds = measure_duration(partial(ppc.compress, model, text, 16, form="embedding"))
        rows.append(
            [name, f"{seconds:.2f} s", f"{soft.fidelity:.1%}", f"{soft.truncation_fidelity:.1%}"]
        )
    print_table("The embedding form at n = 16", ["Prompt", "Time", "Fidelity", "Truncation"], rows)


def main(
    model: str | None = None, compile: bool = False, compress: bool = False, repeats: int = 3
) -> None:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    loaded_model = ppc.load_model(model)
    benchmark_decoding(loaded_model, compile, repeats)
    benchmark_prefix_length(loaded_model)
    if compress:
        benchmark_prompt_tuning(loaded_model)


if __name__ == "__main__":
    typer.run(main)
