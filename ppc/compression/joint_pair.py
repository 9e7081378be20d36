"""Compress the two contexts of a steering pair jointly.

Steering uses only the difference between the contexts. So both are trained on the same text,
sampled from each of them and from no prompt, and the errors that they share cancel.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch

from ppc.compression.compressor import plan_stages
from ppc.compression.dataset import TrainingDataset
from ppc.compression.teacher import Teacher, reject_paper_effort
from ppc.compression.trainer import CompressionTrainer, rescale_progress
from ppc.config import CompressionConfig
from ppc.engine import Model, prefill_prompt, translate_oom_errors
from ppc.progress import Progress, Task, checkpoint
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_prompt, validate_soft_token_count

SAMPLING_RATIO = 0.15  # of the job's duration


class PairCompressionJob:
    """Iterating does the work, after which `result` holds the toward and away contexts."""

    result: tuple[SoftPrompt, SoftPrompt]

    def __init__(self, model: Model, toward: str, away: str, config: CompressionConfig) -> None:
        reject_paper_effort(config, "compress_pair")
        texts = validate_prompt(toward, "toward context"), validate_prompt(away, "away context")
        self._model, self._config = model, config
        self._teachers = [Teacher.from_text(model, text, config) for text in texts]
        for teacher in self._teachers:
            validate_soft_token_count(config.n, teacher.length)
        self._preset = plan_stages(model, config)[-1].preset
        self._progress = Progress()

    def __iter__(self) -> Iterator[Progress]:
        start_time = time.perf_counter()
        with translate_oom_errors():
            for _ in self._run(start_time):
                yield replace(self._progress, seconds=time.perf_counter() - start_time)

    def _run(self, start_time: float) -> Task[None]:
        dataset = (yield from self._sample_dataset()) if self._preset.sampled_sequences else None
        span_source_ids = [token_id for teacher in self._teachers for token_id in teacher.token_ids]
        middle, results = (1 + SAMPLING_RATIO) / 2, []
        for teacher, fractions in zip(
            self._teachers, pairwise((SAMPLING_RATIO, middle, 1)), strict=True
        ):
            teacher = replace(
                teacher, shared_dataset=dataset, shared_span_source_ids=span_source_ids
            )
            trainer = CompressionTrainer(teacher, self._config)
            for progress in trainer:
                self._progress = rescale_progress(progress, *fractions, start_time)
                yield 0
            results.append(trainer.result)
        self.result = results[0], results[1]

    def _sample_dataset(self) -> Task[TrainingDataset]:
        model, (toward, away) = self._model, self._teachers
        dataset = yield from toward.sample_dataset(
            [toward.prefix, away.prefix, prefill_prompt(model)], self._preset
        )
        order = torch.randperm(
            len(dataset.samples.token_ids), generator=toward.create_generator("batches")
        )
        return replace(dataset, samples=dataset.samples.select(order))


@torch.inference_mode(False)
def compress_pair(
    model: Model,
    toward: str,
    away: str,
    n: int = 16,
    *,
    form: str = "deep",
    effort: str = "quick",
    steps: int | None = None,
    seed: int | None = 0,
) -> tuple[SoftPrompt, SoftPrompt]:
    """Return the `toward` and `away` contexts as `n` soft tokens each, for `ppc.Steering`."""
    job = PairCompressionJob(
        model, toward, away, CompressionConfig.create(n, form, effort, steps, seed)
    )
    for progress in job:
        checkpoint(progress)
    return job.result
