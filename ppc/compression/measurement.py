"""Measure the fidelity of an existing soft prompt."""

from collections.abc import Iterator
from dataclasses import replace

from ppc.compression.detail_probes import probe_details
from ppc.compression.presets import CONTINUATION_LENGTH, EvaluationPreset
from ppc.compression.teacher import Teacher
from ppc.compression.trainer import report_progress, run_compression_job
from ppc.config import MAX_NEW_TOKENS, CompressionConfig
from ppc.engine import Model
from ppc.errors import InputError
from ppc.progress import Progress, Task, checkpoint
from ppc.prompting.soft_prompt import SoftPrompt

PRESETS = {CONTINUATION_LENGTH: EvaluationPreset(8), MAX_NEW_TOKENS: EvaluationPreset(16, 3)}


class MeasurementJob:
    """A CompressionJob that only evaluates `soft` against its source text."""

    result: SoftPrompt

    def __init__(
        self, model: Model, soft: SoftPrompt, config: CompressionConfig, horizon: int
    ) -> None:
        if not isinstance(soft, SoftPrompt) or not soft.source_text:
            raise InputError("soft must be a SoftPrompt with its source_text, to measure against.")
        if not isinstance(horizon, int) or horizon not in PRESETS:
            raise InputError(f"horizon={horizon!r:.40} is not supported. Use 64 or 256.")
        if soft.chunk_count > 1:
            raise InputError(
                f"The source text of soft has {soft.chunk_count} chunks, and {model.name} cannot "
                "read it whole. Compress it at quick effort, which measures each chunk."
            )
        soft.validate_model(model)
        self._soft, self._teacher = soft, Teacher.from_text(model, soft.source_text, config)
        self._preset = PRESETS[horizon].for_device(model.device)
        self._progress = Progress()
        self.start_fidelity: float | None = None
        self.stopped_early = False
        self.curve: list[tuple[int, float]] = []

    def stop(self) -> None:
        """There is no training to stop."""

    def __iter__(self) -> Iterator[Progress]:
        return report_progress(self._run(), self._preset.estimate_cost(1), lambda: self._progress)

    def _run(self) -> Task[None]:
        teacher, model = self._teacher, self._teacher.model
        evaluator = yield from teacher.get_evaluator(self._preset)
        divergence = yield from evaluator.evaluate(model, self._soft.build_prefix_cache(model))
        checkpoint(replace(self._soft, fidelity=evaluator.compute_fidelity(divergence.short)))
        details = yield from probe_details(model, self._soft)
        truncation = yield from teacher.get_truncation_divergence(self._preset, self._soft.n)
        self.result = replace(
            evaluator.annotate(self._soft, divergence, truncation), details=details
        )
        self.start_fidelity = evaluator.compute_fidelity(divergence.short)
        self.curve = [(0, self.start_fidelity)]
        self._progress = Progress(
            "checking", 0, 0, self.result.fidelity, self.result.truncation_fidelity
        )


def measure_fidelity(
    model: Model, soft: SoftPrompt, *, horizon: int = MAX_NEW_TOKENS, seed: int | None = 0
) -> SoftPrompt:
    """Return `soft` with `fidelity`, `long_fidelity`, `truncation_fidelity` and `details`.

    They are measured on samples that no compression trains on. `horizon=64` is several times
    faster, and leaves `long_fidelity` as None.
    """
    job = MeasurementJob(model, soft, CompressionConfig.create(seed=seed), horizon)
    return run_compression_job(job, None)
