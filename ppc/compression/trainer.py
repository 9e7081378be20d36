"""The training loop of every compressor: sample, train, track the held-out fidelity, evaluate."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import torch

from ppc.compression.compressor import (
    Stage,
    add_study,
    estimate_stages_cost,
    get_compressor_class,
    plan_stages,
)
from ppc.compression.detail_probes import probe_details
from ppc.compression.fidelity import Divergence, FidelityEvaluator
from ppc.compression.teacher import Teacher
from ppc.config import CompressionConfig
from ppc.engine import translate_oom_errors
from ppc.progress import Progress, Task, checkpoint
from ppc.prompting.details import list_lost_details
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_soft_token_count

FIDELITY_PER_DETAILS = 0.2  # a repair that restores a tenth of the details may cost 2 points

ProgressCallback = Callable[[Progress], object] | None


class CompressionJob(Protocol):
    """Iterating does the work, after which `result` is set."""

    result: SoftPrompt
    curve: list[tuple[int, float]]  # steps, and the fidelity estimated at each
    start_fidelity: float | None
    stopped_early: bool

    def __iter__(self) -> Iterator[Progress]: ...

    def stop(self) -> None:
        """Skip to the final evaluation of the best soft prompt so far."""


class CompressionTrainer:
    """A CompressionJob for one teacher, which runs the stages of an effort in order.

    The result begins as `start`, or as the compressor's baseline. A stage's soft prompt replaces it
    only if that is no worse on held-out text at either horizon, or if it repairs lost details.
    Instant effort has no held-out text, unless `should_evaluate` is set.
    """

    result: SoftPrompt

    def __init__(
        self,
        teacher: Teacher,
        config: CompressionConfig,
        start: SoftPrompt | None = None,
        should_evaluate: bool = False,
    ) -> None:
        self._n = validate_soft_token_count(config.n, teacher.length)
        self._teacher, self._form, self._start = teacher, config.form, start
        stages = plan_stages(teacher.model, config, has_start=start is not None)
        self._stages = add_study(stages, teacher.material)
        self._should_evaluate = should_evaluate or config.effort != "instant"
        self._evaluation = self._stages[-1].preset.evaluation
        self._total_cost = estimate_stages_cost(self._stages, self._should_evaluate)
        reported = [stage.preset for stage in self._stages if not stage.is_initialization]
        self._progress = Progress(steps=sum(preset.step_count for preset in reported))
        self._evaluator: FidelityEvaluator | None = None
        self._is_stop_requested = self.stopped_early = False
        self.start_fidelity: float | None = None
        self.curve: list[tuple[int, float]] = []

    def stop(self) -> None:
        self._is_stop_requested = True

    def build_baseline(self) -> SoftPrompt:
        preset = self._stages[-1].preset
        return get_compressor_class(self._form)(self._teacher, self._n, preset).build_baseline()

    def __iter__(self) -> Iterator[Progress]:
        return report_progress(self._run(), self._total_cost, lambda: self._progress)

    def _run(self) -> Task[None]:
        if not self._should_evaluate:
            self.result = yield from self._train(self._stages[0], None)
            return
        teacher, latest = self._teacher, self._start
        evaluator = self._evaluator = yield from teacher.get_evaluator(self._evaluation)
        self._truncation = yield from teacher.get_truncation_divergence(self._evaluation, self._n)
        truncation_fidelity = evaluator.compute_fidelity(self._truncation.short)
        self._progress = replace(self._progress, truncation_fidelity=truncation_fidelity)
        best, least = self.build_baseline(), self._truncation
        if teacher.preceding or teacher.model.bos_count:  # the baseline is not the truncation
            least = yield from self._evaluate(evaluator, best)
        self.start_fidelity = evaluator.compute_fidelity(least.short)
        if latest:
            divergence = yield from self._evaluate(evaluator, latest)
            self.start_fidelity = evaluator.compute_fidelity(divergence.short)
            if not least.is_at_most(divergence):
                best, least = latest, divergence
        self._extend_curve(self.start_fidelity)
        limit = least
        for stage in self._stages:
            if stage.is_repair:
                best, least = yield from self._repair_details(stage, evaluator, best, least, limit)
                break
            latest = yield from self._train(stage, latest)
            if is_finished := self.stopped_early or stage is self._stages[-1]:
                self._progress = replace(self._progress, stage="checking")
            divergence = yield from self._evaluate(evaluator, latest)
            self._extend_curve(evaluator.compute_fidelity(divergence.short))
            # The paper's recipe is a baseline, so its result is returned as it is.
            if divergence.is_at_most(least) or teacher.corpus is not None:
                best, least = latest, divergence
            if is_finished:
                break
        best = yield from self._add_details(best)
        self.result = evaluator.annotate(best, least, self._truncation)
        self._progress = replace(self._progress, fidelity=self.result.fidelity)

    def _repair_details(
        self,
        stage: Stage,
        evaluator: FidelityEvaluator,
        best: SoftPrompt,
        least: Divergence,
        limit: Divergence,
    ) -> Task[tuple[SoftPrompt, Divergence]]:
        """Train `best` further if it loses details, and return the better trade for fidelity.

        The result's divergence is at most `limit`. If the whole repair exceeds that, it is tried
        without its KL steps, which cost most of the fidelity.
        """

        def compute_loss(soft: SoftPrompt, divergence: Divergence) -> float:
            lost_share = len(list_lost_details(soft.details)) / len(soft.details or [])
            return FIDELITY_PER_DETAILS * lost_share - evaluator.compute_fidelity(divergence.short)

        best = yield from self._add_details(best)
        if not list_lost_details(best.details):
            self._progress = replace(self._progress, stage="checking", steps=self._progress.step)
            return best, least
        for preset in stage.preset, replace(stage.preset, kl_steps=0):
            repaired = yield from self._train(replace(stage, preset=preset), best)
            self._progress = replace(self._progress, stage="checking")
            if (divergence := (yield from self._evaluate(evaluator, repaired))).is_at_most(limit):
                repaired = yield from self._add_details(repaired)
                if compute_loss(repaired, divergence) < compute_loss(best, least):
                    best, least = repaired, divergence
                break
        self._extend_curve(evaluator.compute_fidelity(least.short))
        return best, least

    def _add_details(self, soft: SoftPrompt) -> Task[SoftPrompt]:
        """A chunk's result is probed at the end, and a steering context is not probed."""
        teacher = self._teacher
        if soft.details is not None or teacher.is_chunk or teacher.shared_span_source_ids:
            return soft
        return replace(soft, details=(yield from probe_details(teacher.model, soft)))

    def _train(self, stage: Stage, start: SoftPrompt | None) -> Task[SoftPrompt]:
        """Return the last step's soft prompt or, if stopped, the best one that was evaluated."""
        model, preset, first_step = self._teacher.model, stage.preset, self._progress.step
        compressor = stage.compressor_class(self._teacher, self._n, preset)
        state = yield from compressor.initialize_state(start, 1 - (self._progress.fidelity or 0))
        evaluated_steps, best = preset.get_evaluated_steps(), None
        for step in range(preset.step_count + 1):
            state = compressor.run_step(state, step - 1) if step else state
            if not stage.is_initialization:
                self._progress = replace(self._progress, stage="fitting", step=first_step + step)
            self.stopped_early = (
                self._is_stop_requested and self._progress.step < self._progress.steps
            )
            if self._evaluator and (step in evaluated_steps or self.stopped_early):
                soft = compressor.build_soft_prompt(state)
                prefix = soft.build_prefix_cache(model)
                fidelity = yield from self._evaluator.estimate_fidelity(
                    model, prefix, self._truncation
                )
                if all(fidelity > earlier for _, earlier in self.curve):
                    best = soft
                self._extend_curve(fidelity)
            if self.stopped_early:
                return best or compressor.build_soft_prompt(state)
            yield preset.get_step_cost(step - 1) if step else 0
        return compressor.build_soft_prompt(state)

    def _evaluate(self, evaluator: FidelityEvaluator, soft: SoftPrompt) -> Task[Divergence]:
        return evaluator.evaluate(self._teacher.model, soft.build_prefix_cache(self._teacher.model))

    def _extend_curve(self, fidelity: float) -> None:
        """Add a point at the current step, in place of any earlier estimate there."""
        step = self._progress.step
        self.curve = [*(point for point in self.curve if point[0] < step), (step, fidelity)]
        self._progress = replace(self._progress, fidelity=fidelity)


def report_progress(
    task: Task[None], total_cost: float, get_progress: Callable[[], Progress]
) -> Iterator[Progress]:
    """Run `task`, and yield its progress with the completed fraction and the elapsed time."""
    start_time, cost = time.perf_counter(), 0.0
    with translate_oom_errors():
        for step_cost in task:
            cost += step_cost
            done = min(cost / total_cost, 0.99)
            yield replace(get_progress(), done=done, seconds=time.perf_counter() - start_time)
    yield replace(get_progress(), done=1, seconds=time.perf_counter() - start_time)


def rescale_progress(progress: Progress, start: float, end: float, start_time: float) -> Progress:
    """Return the progress of a job, whose fraction from `start` to `end` reported `progress`."""
    done = start + (end - start) * progress.done
    return replace(progress, done=done, seconds=time.perf_counter() - start_time)


@torch.inference_mode(False)
def run_compression_job(job: CompressionJob, on_progress: ProgressCallback) -> SoftPrompt:
    """Call `on_progress` once for each training step, and stop `job` if it returns a true value."""
    reported_step = -1
    for progress in job:
        if checkpoint(replace(progress, curve=list(job.curve))):
            job.stop()
        if on_progress and progress.stage == "fitting" and progress.step > reported_step:
            reported_step = progress.step
            if on_progress(progress):
                job.stop()
                on_progress = None
    checkpoint(replace(progress, curve=list(job.curve)))
    return job.result
