"""Combine soft prompts and text into one soft prompt."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ppc.compression.api import create_compression_job
from ppc.compression.chunking import count_chunks
from ppc.compression.measurement import MeasurementJob
from ppc.compression.presets import CONTINUATION_LENGTH
from ppc.compression.teacher import reject_paper_effort
from ppc.compression.trainer import (
    CompressionJob,
    ProgressCallback,
    run_compression_job,
)
from ppc.config import MAX_NEW_TOKENS, CompressionConfig
from ppc.engine import Model, translate_oom_errors
from ppc.errors import InputError
from ppc.prompting.prompt_context import PromptContext, add_leading_space, ends_in_word
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_text

Part = SoftPrompt | str


@translate_oom_errors()
def create_composition_job(
    model: Model, parts: Sequence[Part], config: CompressionConfig, max_n: int | None = None
) -> CompressionJob:
    """Return a job for one soft prompt, with as many tokens as `parts`, for their joined texts.

    A soft prompt is valid only where it was trained, at the start. So one that is followed by text
    is only evaluated, and any other order of embeddings is trained further. Deep parts cannot be
    concatenated, so any other order that has one is compressed again in the deep form.
    """
    reject_paper_effort(config, "compose")
    parts = _validate_parts(model, parts)
    text, n, embeddings = "", 0, []
    for part in parts:
        addition = add_leading_space(
            ends_in_word(text), part if isinstance(part, str) else part.source_text
        )
        if isinstance(part, str):
            token_ids = model.encode_prompt(addition, is_mid_sequence=bool(text))
            embeddings.append(model.embed_tokens(token_ids))
        elif part.form == "embedding":
            embeddings.append(part.tensors["embeddings"].to(model.device))
        n += len(embeddings[-1]) if isinstance(part, str) else part.n
        text += addition
    if max_n and n > max_n:
        raise InputError(f"The parts make n = {n:,}, counting text tokens; the limit is {max_n}.")
    is_deep = len(embeddings) < len(parts)
    should_train = not all(isinstance(part, str) for part in parts[1:])
    config = replace(config, n=n, form="deep" if is_deep else "embedding")
    if (is_deep and should_train) or count_chunks(
        model, len(model.encode_prompt(text)), config
    ) > 1:
        return create_compression_job(model, text, config)
    if is_deep:
        start = SoftPrompt.from_prefix_cache(
            model, text, PromptContext.from_prompt(model, parts).prefix
        )
    else:
        start = SoftPrompt.from_embeddings(model, text, torch.cat(embeddings))
    if not should_train:
        horizon = MAX_NEW_TOKENS if config.effort == "thorough" else CONTINUATION_LENGTH
        return MeasurementJob(model, start, config, horizon)
    return create_compression_job(model, text, config, start=start)


def _validate_parts(model: Model, parts: Sequence[Part]) -> list[Part]:
    if not isinstance(parts, list | tuple) or all(isinstance(part, str) for part in parts):
        raise InputError("parts must be a list with at least one soft prompt.")
    valid_parts: list[Part] = []
    for number, part in enumerate(parts, 1):
        if not isinstance(part, SoftPrompt):
            valid_parts += filter(None, [validate_text(f"combination's part {number}", part)])
            continue
        part.validate_model(model)
        if not part.source_text:
            raise InputError(
                f"Part {number} has no source_text, which a combination is trained on. "
                "Use the copy that does."
            )
        valid_parts.append(part)
    return valid_parts


def compose(
    model: Model,
    parts: Sequence[Part],
    *,
    effort: str = "quick",
    steps: int | None = None,
    seed: int | None = 0,
    on_progress: ProgressCallback = None,
) -> SoftPrompt:
    """Combine soft prompts and text, in order. The fidelity is against the joined hard prompts."""
    config = CompressionConfig.create(effort=effort, steps=steps, seed=seed)
    return run_compression_job(create_composition_job(model, parts, config), on_progress)


def count_composed_tokens(model: Model, parts: Sequence[Part]) -> int:
    """Return the n of the composition of `parts`."""
    text, n = "", 0
    for part in _validate_parts(model, parts):
        addition = add_leading_space(
            ends_in_word(text), part if isinstance(part, str) else part.source_text
        )
        is_text = isinstance(part, str)
        n += (
            part.n
            if not is_text
            else len(model.encode_prompt(addition, is_mid_sequence=bool(text)))
        )  # type: ignore[union-attr]
        text += addition
    return n
