"""Compress a text that exceeds the context length, one chunk at a time, with any compressor.

Each chunk's teacher reads the soft prompt so far and then the chunk, and the soft prompt grows to
stand for both. Fidelity is the mean over the chunks, each against its own teacher.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import mean

import torch

from ppc.compression.compressor import get_compressor_class
from ppc.compression.detail_probes import probe_details
from ppc.compression.teacher import Teacher, get_max_prompt_length
from ppc.compression.trainer import CompressionTrainer, rescale_progress
from ppc.config import CompressionConfig
from ppc.engine import Model
from ppc.errors import InputError
from ppc.progress import Progress, Task
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_soft_token_count


def count_chunks(model: Model, token_count: int, config: CompressionConfig) -> int:
    """Return the number of chunks, or raise InputError if `config` cannot compress the prompt."""
    validate_soft_token_count(config.n, token_count)
    if token_count <= (max_length := max(get_max_prompt_length(model), 0)):
        return 1
    message = f"The prompt is {token_count:,} tokens; the limit for {model.name} is {max_length:,}."
    if config.effort == "paper" or not get_compressor_class(config.form).supports_chunking(model):
        raise InputError(
            f"{message} Shorten it, or choose the embedding form at quick or thorough effort, "
            "which compresses a longer text in chunks."
        )
    if config.n > max_length // 3:
        raise InputError(f"{message} To compress it in chunks, choose n up to {max_length // 3:,}.")
    return -(-token_count // (max_length - config.n))


class ChunkedTrainer:
    """A CompressionJob. After `stop`, the remaining chunks get the compressor's baseline."""

    result: SoftPrompt

    def __init__(
        self, model: Model, text: str, config: CompressionConfig, chunk_count: int
    ) -> None:
        self._model, self._text, self._config = model, text, config
        self._chunks = torch.tensor(model.encode_prompt(text)).tensor_split(chunk_count)
        self._trainer: CompressionTrainer | None = None
        self.start_fidelity: float | None = None
        self.stopped_early = False
        self.curve: list[tuple[int, float]] = []

    def stop(self) -> None:
        self.stopped_early = True
        if self._trainer:
            self._trainer.stop()

    def __iter__(self) -> Iterator[Progress]:
        config, chunk_count, start_time = self._config, len(self._chunks), time.perf_counter()
        results: list[SoftPrompt] = []
        first_step = 0
        for index, token_ids in enumerate(self._chunks):
            teacher = Teacher(
                self._model,
                self._text,
                token_ids.tolist(),
                config.seed,
                config.messages,
                is_chunk=True,
                preceding=results[-1] if results else None,
            )
            n = -(-config.n * (index + 1) // chunk_count)
            trainer = self._trainer = CompressionTrainer(teacher, replace(config, n=n))
            if self.stopped_early:
                results.append(trainer.build_baseline())
                continue
            earlier_curve, fractions = self.curve, (index / chunk_count, (index + 1) / chunk_count)
            for progress in trainer:
                self.curve = earlier_curve + [
                    (first_step + step, value) for step, value in trainer.curve
                ]
                job_progress = replace(
                    rescale_progress(progress, *fractions, start_time),
                    step=first_step + progress.step,
                    steps=first_step + (chunk_count - index) * progress.steps,
                    fidelity=self.curve[-1][1] if self.curve else None,
                )
                yield job_progress
            first_step += progress.steps
            results.append(trainer.result)
        self.result = replace(results[-1], chunk_count=chunk_count)
        if self.result.fidelity is not None:
            checking = replace(job_progress, stage="checking")
            for _ in self._probe_details():
                yield checking
            self.result = replace(
                self.result,
                fidelity=mean(soft.fidelity or 0 for soft in results),
                truncation_fidelity=mean(soft.truncation_fidelity or 0 for soft in results),
                long_fidelity=None,
            )

    def _probe_details(self) -> Task[None]:
        details = yield from probe_details(self._model, self.result)
        self.result = replace(self.result, details=details)
