"""Compress one prompt at several n, with one teacher's data."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch

from ppc.compression.compressor import find_instant_compressor_class
from ppc.compression.teacher import Teacher, reject_paper_effort
from ppc.compression.trainer import CompressionTrainer
from ppc.config import CompressionConfig
from ppc.engine import Model
from ppc.progress import Progress, checkpoint
from ppc.prompting.details import format_details, list_lost_details
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.registry import COMPRESSORS
from ppc.validation import validate_number, validate_soft_token_count

GRID_SIZES = (1, 4, 16, 64, 256)


class Sweep:
    """Each `iterate_` method appends to `results`, and yields a form, an n and a Progress."""

    def __init__(
        self, model: Model, text: str, config: CompressionConfig, max_n: int | None = None
    ) -> None:
        reject_paper_effort(config, "a sweep")
        self._teacher, self._config = Teacher.from_text(model, text, config), config
        validate_soft_token_count(1, self._teacher.length)
        self._max_n = min(self._teacher.length - 1, max_n or self._teacher.length)
        forms = [
            form
            for form in COMPRESSORS
            if config.effort != "instant"
            or find_instant_compressor_class(model, replace(config, form=form))
        ]
        self._grid = [(form, n) for n in GRID_SIZES if n <= self._max_n for form in forms]
        self.grid_job_count, self.max_search_job_count = len(self._grid), self._max_n.bit_length()
        self.results: list[SoftPrompt] = []

    def iterate_grid(self) -> Iterator[tuple[str, int, Progress]]:
        """Compress to every form that the effort can make, at each of GRID_SIZES."""
        for form, n in self._grid:
            yield from self.iterate_job(form, n)

    def iterate_search(self, fidelity: float) -> Iterator[tuple[str, int, Progress]]:
        """Bisect for the least n that reaches `fidelity`, assuming that fidelity rises with n."""
        validate_number("fidelity", fidelity, 0, 1)
        low, high = 0, self._max_n + 1
        while high - low > 1:
            # The geometric mean, since a small n is both likelier and quicker to train.
            n = min(max(round(((low + 1) * high) ** 0.5), low + 1), high - 1)
            yield from self.iterate_job(self._config.form, n)
            low, high = (low, n) if (self.results[-1].fidelity or 0) >= fidelity else (n, high)

    def iterate_job(self, form: str, n: int) -> Iterator[tuple[str, int, Progress]]:
        trainer = CompressionTrainer(
            self._teacher, replace(self._config, form=form, n=n), should_evaluate=True
        )
        for progress in trainer:
            yield form, n, progress
        self.results.append(trainer.result)

    def find_smallest(self, fidelity: float) -> SoftPrompt | None:
        sufficient = [soft for soft in self.results if (soft.fidelity or 0) >= fidelity]
        return min(sufficient, key=lambda soft: soft.n, default=None)


@torch.inference_mode(False)
def smallest(
    model: Model,
    text: str,
    fidelity: float = 0.9,
    *,
    form: str | None = None,
    effort: str = "quick",
    seed: int | None = 0,
) -> SoftPrompt | None:
    """Return the soft prompt with the least n that reaches `fidelity`, or None if no n does.

    If it loses details of `text`, a warning names them.
    """
    sweep = Sweep(model, text, CompressionConfig.create(form=form, effort=effort, seed=seed))
    for _ in sweep.iterate_search(fidelity):
        pass
    soft = sweep.find_smallest(fidelity)
    if soft and list_lost_details(soft.details):
        warnings.warn(f"Details at n = {soft.n}: {format_details(soft.details)}.", stacklevel=3)
    return soft


def sweep_sizes(
    model: Model,
    text: str,
    config: CompressionConfig,
    target_fidelity: float | None = None,
    max_n: int | None = None,
) -> list[SoftPrompt]:
    """Search for the least n with `target_fidelity` or, without one, fit every form on a grid."""
    sweep, reported_count = Sweep(model, text, config, max_n), 0
    if target_fidelity is None:
        steps, fit_count = sweep.iterate_grid(), sweep.grid_job_count
    else:
        steps, fit_count = sweep.iterate_search(target_fidelity), sweep.max_search_job_count
    for _, _, progress in steps:
        if len(sweep.results) > reported_count:
            reported_count += 1
            checkpoint(sweep.results[-1])
        if checkpoint(replace(progress, done=min((reported_count + progress.done) / fit_count, 1))):
            break
    return sweep.results


def find_smallest(results: list[SoftPrompt], fidelity: float) -> SoftPrompt | None:
    sufficient = [soft for soft in results if (soft.fidelity or 0) >= fidelity]
    return min(sufficient, key=lambda soft: soft.n, default=None)
