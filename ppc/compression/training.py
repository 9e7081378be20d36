"""The one training loop. An effort is a number of its steps."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from ppc.compression.attention_matching import AttentionMatching
from ppc.compression.distillation import DistillationBatch, get_learning_rate_scale
from ppc.compression.fidelity import (
    attach_fidelities,
    compute_held_out_kls,
    compute_row_losses,
    estimate_fidelity,
)
from ppc.compression.kv_distillation import KVDistillation
from ppc.compression.paper_recipe import PaperRecipe
from ppc.compression.prompt_tuning import PromptTuning, build_truncation
from ppc.compression.sequences import CONTINUATION_LENGTH
from ppc.compression.teacher import Teacher
from ppc.config import MAX_NEW_TOKENS, CompressionConfig
from ppc.progress import Progress, checkpoint, observe
from ppc.prompting.soft_prompt import SoftPrompt


class Compressor(Protocol):
    """Trains soft tokens to imitate a teacher. Its constructor prepares the data and step 0."""

    def run_step(self, learning_rate_scale: float) -> None: ...

    def build_soft_prompt(self) -> SoftPrompt: ...


STEP_COUNTS: dict[Callable[..., Compressor], dict[str, int]] = {
    AttentionMatching: {"instant": 64, "quick": 192, "thorough": 1536},
    KVDistillation: {"quick": 120, "thorough": 600},
    PromptTuning: {"quick": 240, "thorough": 1800},
    PaperRecipe: {"paper": 75_000},
}
CHAT_TUNING_FACTOR = 1.7  # a chat row spends many of its tokens on the user's turn
MAX_DISTILLED_N = 3  # up to this n, fitting each head separately fails, and the KL does the work
HELD_OUT_STUDY_ROW_COUNT = 8
MATCHING_STEPS_PER_KL_STEP = 32  # in equal time
FITTING_RATIO = 0.9  # of the reported progress; the final measurement is the rest


def select_compressor(config: CompressionConfig) -> Callable[..., Compressor]:
    if config.form == "embedding":
        return PaperRecipe if config.effort == "paper" else PromptTuning
    is_distilled = config.n <= MAX_DISTILLED_N and config.effort != "instant"
    return KVDistillation if is_distilled else AttentionMatching


def count_steps(teacher: Teacher, config: CompressionConfig) -> int:
    compressor_class = select_compressor(config)
    is_chat_tuning = compressor_class is PromptTuning and teacher.model.chat_template
    factor = CHAT_TUNING_FACTOR if is_chat_tuning else 1
    return config.steps or round(factor * STEP_COUNTS[compressor_class][config.effort])


def train_soft_prompt(
    teacher: Teacher, config: CompressionConfig, start: SoftPrompt | None = None
) -> SoftPrompt:
    """Return the step with the least held-out loss, with its fidelity.

    Instant effort samples nothing, so it returns its last step without figures.
    """
    start_time, step_count = time.perf_counter(), count_steps(teacher, config)
    progress, is_measured = Progress(steps=step_count), config.effort != "instant"
    best: tuple[float, SoftPrompt] | None = None

    def report(**changes: Any) -> bool:
        nonlocal progress
        progress = replace(progress, seconds=time.perf_counter() - start_time, **changes)
        return checkpoint(progress)

    def evaluate(step: int) -> None:
        nonlocal best, progress
        soft = compressor.build_soft_prompt()
        loss, fidelity = compute_held_out_loss(teacher, soft), estimate_fidelity(teacher, soft)
        best = best if best and best[0] <= loss else (loss, soft)
        progress = replace(progress, fidelity=fidelity, curve=[*progress.curve, (step, fidelity)])

    report()
    compressor = select_compressor(config)(teacher, config, step_count, start)
    evaluated_steps = _list_evaluated_steps(compressor, step_count) if is_measured else set()
    if is_measured:
        last_ids = teacher.get_truncated_ids(config.n + teacher.model.bos_count)
        report(truncation_fidelity=estimate_fidelity(teacher, last_ids))
    if isinstance(compressor, PromptTuning) and not start:  # its step 0 can be worse than this
        truncation = build_truncation(teacher, config.n)
        best = compute_held_out_loss(teacher, truncation), truncation
    for step in range(step_count + 1):
        if step:
            compressor.run_step(get_learning_rate_scale(step - 1, step_count))
        if step in evaluated_steps:
            evaluate(step)
        if report(stage="fitting", step=step, done=FITTING_RATIO * step / step_count):
            break
    if is_measured and step not in evaluated_steps:
        evaluate(step)
    if not best:
        report(stage="checking", done=1)
        return compressor.build_soft_prompt()
    horizon = CONTINUATION_LENGTH if config.effort == "quick" else MAX_NEW_TOKENS
    with observe(lambda _: report(stage="checking")):
        soft = attach_fidelities(teacher, best[1], horizon)
    report(done=1, fidelity=soft.fidelity, truncation_fidelity=soft.truncation_fidelity)
    return soft


def compute_held_out_loss(teacher: Teacher, soft: SoftPrompt) -> float:
    """Return the training loss on new rows: samples, and questions weighted on their details."""

    def label_rows() -> list[DistillationBatch]:
        random = teacher.create_random("held-out study")
        rows = teacher.detail_set.build_rows(teacher.model, HELD_OUT_STUDY_ROW_COUNT, random)
        return teacher.label_rows(rows)

    loss = compute_held_out_kls(teacher, soft).sum()
    if batches := teacher.memoize("held_out_study", label_rows):
        prefix = soft.build_prefix_cache(teacher.model)
        loss = loss + compute_row_losses(teacher.model, prefix, batches).sum()
    return loss.item()


def _list_evaluated_steps(compressor: Compressor, step_count: int) -> set[int]:
    """Return the steps of the live curve, which are denser at the start, where it is steepest."""
    cost = step_count / (
        MATCHING_STEPS_PER_KL_STEP if isinstance(compressor, AttentionMatching) else 1
    )
    count = math.ceil(cost**0.5 / 4)
    return {step_count * index**2 // count**2 for index in range(count + 1)}


@contextmanager
def report_part(
    index: int, part_count: int, start_time: float, first_step: int = 0
) -> Iterator[None]:
    """Report this block's progress as one of `part_count` equal parts of a job."""

    def rescale(update: object) -> bool:
        if isinstance(update, Progress):
            update = replace(
                update,
                step=first_step + update.step,
                steps=first_step + (part_count - index) * update.steps,
                done=min((index + update.done) / part_count, 1),
                seconds=time.perf_counter() - start_time,
                curve=[(first_step + step, fidelity) for step, fidelity in update.curve],
            )
        return checkpoint(update)

    with observe(rescale):
        yield
