"""The instant compression that the page shows while its user types, and its measurement."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ppc.compression.compressor import find_instant_compressor_class, get_compressor_class
from ppc.compression.detail_probes import probe_details
from ppc.compression.measurement import PRESETS
from ppc.compression.presets import CONTINUATION_LENGTH
from ppc.compression.teacher import Teacher, get_max_prompt_length
from ppc.config import CompressionConfig, SamplingParams
from ppc.engine import Model
from ppc.errors import InputError
from ppc.jobs.compression import CompressionRequest, attach_soft_prompt
from ppc.jobs.compute import call_on_compute_thread, get_model, iterate_on_compute_thread
from ppc.jobs.inspection import ComparisonRequest
from ppc.jobs.runner import Execution, JobContext, JobRequest, JobUpdate
from ppc.prompting.prompt_context import PromptContext, ends_in_word
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import CompressionRun
from ppc.validation import validate_prompt

FALLBACK_FORM = "deep"  # every model has an instant compressor for it


def limit_n(model: Model, text: str, config: CompressionConfig) -> CompressionConfig:
    """Reduce `config.n` to one less than the token count of `text`, if it is greater."""
    token_count = len(model.encode_prompt(validate_prompt(text)))
    return replace(config, n=max(min(config.n, token_count - 1), 1))


def create_preview_request(model_name: str, text: str, n: object, form: str) -> CompressionRequest:
    """Request `form` at instant effort, or FALLBACK_FORM if the model cannot make it so."""
    config = CompressionConfig.create(n, form, "instant")
    config = limit_n(model := get_model(model_name), text, config)
    if not find_instant_compressor_class(model, config):
        config = replace(config, form=FALLBACK_FORM)
    token_count, max_length = len(model.encode_prompt(text)), get_max_prompt_length(model)
    if token_count > max_length and not get_compressor_class(config.form).supports_chunking(model):
        raise InputError(
            f"The prompt has {token_count:,} tokens; the limit for a preview on {model.name} is "
            f"{max_length:,}. Shorten it, or press Refine with the embedding form (under Options), "
            "which compresses a longer text in chunks."
        )
    return CompressionRequest(model_name, text, config)


def create_comparison_request(
    run: CompressionRun, opening: str, sampling: SamplingParams
) -> ComparisonRequest:
    """Request a comparison that reuses the KV cache which compression made of the hard prompt."""
    model = get_model(run.model)

    def create_request() -> ComparisonRequest:
        soft, prefilled = load_soft_prompt(run), None
        if soft.source_text and soft.chunk_count == 1:
            teacher = Teacher.from_text(model, soft.source_text, CompressionConfig.create())
            text, token_ids = teacher.text, model.template_prefix_ids + teacher.token_ids
            prefilled = PromptContext(
                model, teacher.prefix, "prompt", text, token_ids, False, ends_in_word(text)
            )
        return ComparisonRequest(run.model, soft, opening, sampling, prefilled)

    return call_on_compute_thread(create_request)


@dataclass(frozen=True)
class PreviewMeasurementRequest(JobRequest):
    """Add to `preview` the figures of a measurement over 64 tokens that it lacks.

    An update follows each figure, as a run with a new id. The truncation baseline comes last.
    """

    preview: CompressionRun

    def create_run(self) -> CompressionRun:
        return self.preview

    def execute(self, run: CompressionRun, model: Model, context: JobContext) -> Execution:
        for step in iterate_on_compute_thread(self._measure(model)):
            if isinstance(step, SoftPrompt):
                copy = replace(run, id=secrets.token_hex(12))
                run = call_on_compute_thread(attach_soft_prompt, model, step, copy)
            yield JobUpdate(run, f"Checking {run.id}")  # a new stage is never throttled
        return run

    def _measure(self, model: Model) -> Iterator[SoftPrompt | float]:
        """Yield the cost of each step, and the soft prompt whenever it has another figure."""
        soft = load_soft_prompt(self.preview)
        teacher = Teacher.from_text(model, soft.source_text, CompressionConfig.create())
        preset = PRESETS[CONTINUATION_LENGTH].for_device(model.device)
        evaluator = yield from teacher.get_evaluator(preset)
        if soft.fidelity is None:
            prefix = soft.build_prefix_cache(model)
            kls = yield from evaluator.compute_kls(model, prefix, evaluator.short_outputs)
            yield (soft := replace(soft, fidelity=evaluator.compute_fidelity(kls.mean().item())))
        if soft.details is None:
            yield (soft := replace(soft, details=(yield from probe_details(model, soft))))
        truncation = yield from teacher.get_truncation_divergence(preset, soft.n)
        yield replace(soft, truncation_fidelity=evaluator.compute_fidelity(truncation.short))
