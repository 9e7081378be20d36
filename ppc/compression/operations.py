"""Compress one text or a pair of them: defaults, validation, and the report of details."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ppc.compression.chunking import (
    MAX_SOFT_RATIO,
    compress_chunks,
    count_chunks,
    supports_chunking,
)
from ppc.compression.detail_probes import probe_details
from ppc.compression.teacher import Teacher, get_max_prompt_length
from ppc.compression.training import count_steps, report_part, train_soft_prompt
from ppc.config import (
    DEFAULT_FORM,
    DEFAULT_PAIR_FORM,
    DEFAULT_PAIR_SIZE,
    CompressionConfig,
    get_default_n,
)
from ppc.engine import Model, translate_oom_errors
from ppc.errors import InputError
from ppc.file_io import create_directory, write_file_atomically
from ppc.progress import Progress, checkpoint, observe
from ppc.prompting import peft_export
from ppc.prompting.details import format_details
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_prompt, validate_soft_token_count

type ProgressCallback = Callable[[Progress], object] | None


@contextmanager
def run_compression(on_progress: ProgressCallback = None) -> Iterator[None]:
    """Allow gradients, and call `on_progress` at each training step until it returns True."""
    is_stopped = False

    def report(update: object) -> bool:
        nonlocal is_stopped
        if on_progress and isinstance(update, Progress) and update.stage == "fitting":
            is_stopped = is_stopped or bool(on_progress(update))
        return checkpoint(update) or is_stopped

    with translate_oom_errors(), torch.inference_mode(False), observe(report):
        yield


def resolve_config(
    model: Model,
    text: str,
    n: int | None = None,
    form: str | None = None,
    effort: str = "quick",
    **options: Any,
) -> CompressionConfig:
    """Return the validated options of `compress`, with the default `n` and `form` for `text`."""
    token_count, max_length = (
        len(model.encode_prompt(validate_prompt(text))),
        get_max_prompt_length(model),
    )
    is_chunked = token_count > max_length
    if form is None:
        cannot_chunk = (
            is_chunked and effort != "instant" and not supports_chunking(model, DEFAULT_FORM)
        )
        form = "embedding" if effort == "paper" or cannot_chunk else DEFAULT_FORM
    if n is None:
        n = min(get_default_n(token_count), max(max_length // MAX_SOFT_RATIO, 1))
    return CompressionConfig.create(n, form, effort, **options)


def compress(
    model: Model,
    text: str,
    n: int | None = None,
    *,
    form: str | None = None,
    effort: str = "quick",
    steps: int | None = None,
    seed: int | None = 0,
    details: bool = False,
    messages: Sequence[str] = (),
    corpus: str | None = None,
    start: SoftPrompt | None = None,
    on_progress: ProgressCallback = None,
) -> SoftPrompt:
    """Compress the hard prompt `text` to the cache memory of `n` tokens.

    `n` defaults to a fifth of the prompt's tokens, and `form` to "adaptive". `effort="instant"`
    measures neither details nor fidelity. `start` is a soft prompt to refine: it sets both
    defaults, and the result is never worse than it. `on_progress` is called at each training step;
    returning True stops and keeps the best result. `details` puts more weight on reciting the
    prompt. `messages` are samples of what a chat model's users will send. `corpus` is the training
    text for `effort="paper"`.
    """
    if start:
        n, form = start.n if n is None else n, start.form if form is None else form
    options = {"steps": steps, "seed": seed, "details": details, "messages": messages}
    config = resolve_config(model, text, n, form, effort, **options)
    config.validate_corpus(corpus)
    with run_compression(on_progress):
        return compress_text(model, validate_prompt(text), config, start, corpus or "")


def compress_text(
    model: Model,
    text: str,
    config: CompressionConfig,
    start: SoftPrompt | None = None,
    corpus: str = "",
) -> SoftPrompt:
    """Train in one pass or in chunks, and probe the details of a measured result."""
    token_ids = model.encode_prompt(text)
    chunk_count = count_chunks(model, len(token_ids), config)
    if start:
        _validate_start(model, start, config, chunk_count)
    if chunk_count > 1:
        soft = compress_chunks(model, text, config, chunk_count)
    else:
        teacher = Teacher(model, text, token_ids, config.seed, config.messages, corpus)
        soft = train_soft_prompt(teacher, config, start)
    return soft if soft.fidelity is None else replace(soft, details=probe_details(model, soft))


def _validate_start(
    model: Model, start: SoftPrompt, config: CompressionConfig, chunk_count: int
) -> None:
    start.validate_model(model)
    if (start.form, start.n) != (config.form, config.n):
        raise InputError(
            f"start has form={start.form!r} and n={start.n}, but form={config.form!r} and "
            f"n={config.n} were requested. Omit form and n, or omit start."
        )
    if config.effort not in ("quick", "thorough"):
        raise InputError(
            f"effort={config.effort!r} cannot refine a soft prompt. Use quick or thorough."
        )
    if chunk_count > 1:
        raise InputError(
            f"start cannot be refined, because the prompt needs {chunk_count} chunks on "
            f"{model.name}. Omit start."
        )


def reject_paper_effort(effort: str, operation: str) -> None:
    """Raise InputError for the paper's recipe in an `operation` that takes no corpus."""
    if effort == "paper":
        raise InputError(f"effort='paper' is not available for {operation}. Use quick or thorough.")


def compress_pair(
    model: Model,
    toward: str,
    away: str,
    n: int = DEFAULT_PAIR_SIZE,
    *,
    form: str = DEFAULT_PAIR_FORM,
    effort: str = "quick",
    steps: int | None = None,
    seed: int | None = 0,
) -> tuple[SoftPrompt, SoftPrompt]:
    """Return the `toward` and `away` contexts as `n` soft tokens each, for `ppc.Steering`.

    Steering uses only the difference between the contexts. So both are trained on the same text,
    and the errors that they share cancel.
    """
    reject_paper_effort(effort, "compress_pair")
    config, start_time = CompressionConfig.create(n, form, effort, steps, seed), time.perf_counter()
    texts = validate_prompt(toward, "toward context"), validate_prompt(away, "away context")
    pair_ids, results = list(map(model.encode_prompt, texts)), []
    teachers = [
        Teacher(model, text, token_ids, config.seed, pair_ids=pair_ids)
        for text, token_ids in zip(texts, pair_ids, strict=True)
    ]
    validate_soft_token_count(config.n, min(map(len, pair_ids)))
    for index, teacher in enumerate(teachers):
        with (
            run_compression(),
            report_part(index, 2, start_time, index * count_steps(teacher, config)),
        ):
            results.append(train_soft_prompt(teacher, config))
    return results[0], results[1]


def prepare_for_peft(
    model: Model, soft: SoftPrompt, on_progress: ProgressCallback = None
) -> SoftPrompt:
    """Return `soft` if PEFT can take it, or else its source text in the embedding form."""
    if peft_export.can_export_to_peft(model, soft):
        return soft
    if not soft.source_text:
        raise InputError(
            f"PEFT cannot take this {soft.form} prompt, and it has no source_text to compress to "
            "the embedding form. Use the copy that has its text, or the transformers snippet."
        )
    return compress(model, soft.source_text, soft.n, form="embedding", on_progress=on_progress)


def export_peft(
    model: Model,
    soft: SoftPrompt,
    output_directory: str | os.PathLike[str],
    *,
    on_progress: ProgressCallback = None,
) -> list[Path]:
    """Write an adapter that `peft.PeftModel.from_pretrained` loads, and return its files.

    If PEFT cannot take `soft`, its source text is compressed to the embedding form first, and a
    warning gives that adapter's own figures.
    """
    if soft.source_text:  # so that a bad path fails before any training
        create_directory(Path(output_directory))
    exported = prepare_for_peft(model, soft, on_progress)
    if exported is not soft:
        fidelity = "not measured" if exported.fidelity is None else f"{exported.fidelity:.1%}"
        warnings.warn(
            f"PEFT cannot take the {soft.form} form, so the adapter is the embedding form at n = "
            f"{soft.n}. Details: {format_details(exported.details)}. Fidelity: {fidelity}.",
            stacklevel=3,
        )
    create_directory(Path(output_directory))
    paths = []
    for name, content in peft_export.build_peft_files(model, exported).items():
        paths.append(Path(output_directory, name))
        write_file_atomically(paths[-1], [content])
    return paths
