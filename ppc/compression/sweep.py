"""Compress one prompt at several n, with one teacher's data."""

import time
import warnings
from dataclasses import replace

from ppc.compression.detail_probes import probe_details
from ppc.compression.fidelity import attach_fidelities
from ppc.compression.operations import reject_paper_effort, run_compression
from ppc.compression.sequences import CONTINUATION_LENGTH
from ppc.compression.teacher import Teacher
from ppc.compression.training import report_part, train_soft_prompt
from ppc.config import FORMS, CompressionConfig
from ppc.engine import Model
from ppc.progress import checkpoint, observe
from ppc.prompting.details import format_details, list_lost_details
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_number, validate_prompt, validate_soft_token_count

GRID_SIZES = (1, 4, 16, 64, 256)


@run_compression()
def sweep_sizes(
    model: Model,
    text: str,
    config: CompressionConfig,
    target_fidelity: float | None = None,
    max_n: int | None = None,
) -> list[SoftPrompt]:
    """Bisect for the least n with `target_fidelity` or, without one, fit every form on a grid.

    Each finished soft prompt is also passed to `checkpoint`.
    """
    reject_paper_effort(config.effort, "a sweep")
    teacher = Teacher.from_text(model, validate_prompt(text), config.seed, config.messages)
    validate_soft_token_count(1, teacher.length)
    max_n, start_time = min(teacher.length - 1, max_n or teacher.length), time.perf_counter()
    results: list[SoftPrompt] = []

    def fit(form: str, n: int, fit_count: int) -> bool:
        """Append the measured result, unless the sweep is stopped, and return whether it was."""
        with report_part(min(len(results), fit_count - 1), fit_count, start_time):
            soft = train_soft_prompt(teacher, replace(config, form=form, n=n))
        if checkpoint():
            return True
        with observe(lambda _: checkpoint()):
            if soft.fidelity is None:
                soft = attach_fidelities(teacher, soft, CONTINUATION_LENGTH)
        results.append(replace(soft, details=probe_details(model, soft)))
        return checkpoint(results[-1])

    if target_fidelity is None:
        forms = [form for form in FORMS if (form, config.effort) != ("embedding", "instant")]
        grid = [(form, n) for n in GRID_SIZES if n <= max_n for form in forms]
        for form, n in grid:
            if fit(form, n, len(grid)):
                break
        return results
    validate_number("fidelity", target_fidelity, 0, 1)
    low, high = 0, max_n + 1
    while high - low > 1:
        # The geometric mean, since a small n is both likelier and quicker to train.
        n = min(max(round(((low + 1) * high) ** 0.5), low + 1), high - 1)
        if fit(config.form, n, max_n.bit_length()):
            break
        low, high = (low, n) if (results[-1].fidelity or 0) >= target_fidelity else (n, high)
    return results


def find_smallest(results: list[SoftPrompt], fidelity: float) -> SoftPrompt | None:
    sufficient = [soft for soft in results if (soft.fidelity or 0) >= fidelity]
    return min(sufficient, key=lambda soft: soft.n, default=None)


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
    config = CompressionConfig.create(1, form, effort, seed=seed)
    soft = find_smallest(sweep_sizes(model, text, config, fidelity), fidelity)
    if soft and list_lost_details(soft.details):
        warnings.warn(f"Details at n = {soft.n}: {format_details(soft.details)}.", stacklevel=3)
    return soft
