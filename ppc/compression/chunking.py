"""Compress a text that exceeds the context length, one chunk at a time.

Each chunk's teacher reads the soft prompt so far and then the chunk, and the soft prompt grows to
stand for both. Fidelity is the mean over the chunks, each against its own teacher.
"""

import time
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from ppc.compression.teacher import Teacher, get_max_prompt_length
from ppc.compression.training import count_steps, report_part, select_compressor, train_soft_prompt
from ppc.config import CompressionConfig
from ppc.engine import Model
from ppc.engine.rotary import supports_rope_shift
from ppc.errors import InputError
from ppc.progress import checkpoint
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_soft_token_count

MAX_SOFT_RATIO = 3  # the soft prompt so far takes at most a third of a teacher's context
AVERAGED_FIGURES = "fidelity", "fidelity_margin", "truncation_fidelity", "leading_fidelity"


def supports_chunking(model: Model, form: str) -> bool:
    """Text must keep its distance from fitted keys, so they have to move with it."""
    return form == "embedding" or supports_rope_shift(model)


def count_chunks(model: Model, token_count: int, config: CompressionConfig) -> int:
    """Return the number of chunks, or raise InputError if `config` cannot compress the prompt."""
    validate_soft_token_count(config.n, token_count)
    if token_count <= (max_length := max(get_max_prompt_length(model), 0)):
        return 1
    message = f"The prompt is {token_count:,} tokens; the limit for {model.name} is {max_length:,}."
    if config.effort == "paper" or not supports_chunking(model, config.form):
        raise InputError(
            f"{message} Shorten it, or choose the embedding form at quick or thorough effort, "
            "which compresses a longer text in chunks."
        )
    if config.n > (max_n := max_length // MAX_SOFT_RATIO):
        raise InputError(f"{message} To compress it in chunks, choose n up to {max_n:,}.")
    return -(-token_count // (max_length - config.n))


def compress_chunks(
    model: Model, text: str, config: CompressionConfig, chunk_count: int
) -> SoftPrompt:
    """After a stop, each remaining chunk gets its form's start, and the result has no figures."""
    start_time, soft, results = time.perf_counter(), None, []
    read_ids: list[int] = []
    for index, chunk in enumerate(
        torch.tensor(model.encode_prompt(text)).tensor_split(chunk_count)
    ):
        teacher = Teacher(
            model, text, chunk.tolist(), config.seed, config.messages, "", soft, tuple(read_ids)
        )
        chunk_config = replace(config, n=-(-config.n * (index + 1) // chunk_count))
        with report_part(index, chunk_count, start_time, index * count_steps(teacher, config)):
            if checkpoint():
                soft = select_compressor(chunk_config)(
                    teacher, chunk_config, 0, None
                ).build_soft_prompt()
            else:
                soft = train_soft_prompt(teacher, chunk_config)
        read_ids += teacher.token_ids
        results.append(soft)
    soft = replace(results[-1], chunk_count=chunk_count, long_fidelity=None)
    if soft.fidelity is None:
        return soft
    means: dict[str, Any] = {
        name: fmean(getattr(each, name) for each in results) for name in AVERAGED_FIGURES
    }
    return replace(soft, **means)
