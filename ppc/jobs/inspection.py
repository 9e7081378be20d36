"""The runs that show what a soft prompt kept and lost: comparison, check and recall."""

from collections.abc import Sequence
from dataclasses import replace

from ppc import resources
from ppc.compression import get_max_prompt_length
from ppc.config import SamplingParams
from ppc.engine import Model
from ppc.evaluation.check import check_prompt
from ppc.evaluation.check_cases import DEFAULT_CHECK_TOKENS, CheckCase, CheckReport
from ppc.evaluation.likelihood import what_was_lost
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.jobs.batching import join_batch
from ppc.jobs.compression import run_compression
from ppc.jobs.job import (
    LONG_GPU_SECONDS,
    SHORT_GPU_SECONDS,
    Job,
    JobStage,
    JobStoppedError,
    restartable,
)
from ppc.jobs.limits import LARGE_MODELS
from ppc.prompting.prompt_context import Prompt, TruncatedPrompt
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.steering import bundled
from ppc.storage import records
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import Run
from ppc.validation import parse_questions, validate_integer, validate_text

MAX_CHECKED_INPUTS = 100  # on a public server
HEAD_START_TOKENS = 3  # each one delays the soft prompt by a decode step


@restartable
def run_comparison(
    job: Job, model_name: str, soft: SoftPrompt, opening: str, sampling: SamplingParams
) -> records.ComparisonRun:
    """Generate after the hard, soft, truncated and empty prompts, with the same sampling noise.

    A soft prompt without its text is compared with the empty prompt only.
    """
    text, opening = soft.source_text, validate_text("opening", opening)
    settings = records.ComparisonSettings(text, soft.n, soft.form, opening, sampling)
    job.limits.validate_inputs(settings=settings)
    model, max_new_tokens = job.load_model(model_name), sampling.max_new_tokens
    result = records.ComparisonResult([], [], [], [], [], divergence_index=None, is_chat=False)
    summary = f"{soft.form}, n = {soft.n}, seed {sampling.seed}"
    run = Run("comparison", model.name, settings, result, summary, {"soft": soft.to_bytes()})
    job.start(run, "preview" if job.is_preview else "generation", _get_gpu_seconds(model))
    hard: Prompt = text
    token_limit, divergence_index = None, None if text else 0
    if text and soft.chunk_count > 1:  # the whole text exceeds the context length
        token_limit = min(get_max_prompt_length(model), model.context_length - max_new_tokens)
        token_limit = max(token_limit - len(model.encode(f" {opening}")), 1)
        hard = TruncatedPrompt(text, token_limit)
    requests = [GenerationRequest(opening, soft, reference_prompt=hard), GenerationRequest(opening)]
    for prompt in (hard, TruncatedPrompt(text, soft.n)) if text else ():
        requests.append(GenerationRequest(opening, prompt))
    decoder, kl = Decoder(model, requests, sampling), []

    def write_token() -> None:
        nonlocal run, divergence_index
        output = decoder.decode_step()[0]
        teacher, student = output.reference_log_probs, output.base_log_probs
        teacher = student if teacher is None else teacher
        kl.append(max((teacher.exp() * (teacher - student)).sum().item(), 0.0))
        rows = [samples[0] for samples in decoder.read_tokens()]
        if divergence_index is None and rows[0] != rows[2]:
            divergence_index = decoder.step - 1
        texts = [[token.text for token in row] for row in [*rows, [], []]]
        columns = texts[2], texts[0], texts[3], texts[1], kl[: len(rows[0])]
        is_chat = bool(model.chat_template)
        result = records.ComparisonResult(*columns, divergence_index, is_chat, token_limit)
        run = replace(run, result=result)

    with join_batch(job, decoder, write_token) as run_step:
        while not decoder.is_finished:
            run_step()
            if job.report(run, JobStage.GENERATING, decoder.step / max_new_tokens):
                break
    return job.save_run(run)


def start_comparison(
    job: Job, model_name: str, settings: records.ComparisonSettings
) -> records.ComparisonRun:
    """Return the hard prompt's first tokens, to show while the soft prompt is being made.

    The compression then finds the hard prompt's prefill in `model.cache`.
    """
    job.limits.validate_inputs(settings=settings)
    model, request = job.load_model(model_name), GenerationRequest(settings.opening, settings.text)
    job.start(None, "preview")
    token_count = min(settings.sampling.max_new_tokens, HEAD_START_TOKENS)
    decoder = Decoder(model, [request], replace(settings.sampling, max_new_tokens=token_count))
    decoder.generate_texts()
    hard = [token.text for token in decoder.read_tokens()[0][0]]
    result = records.ComparisonResult(hard, [], [], [], [], 0, bool(model.chat_template))
    return Run("comparison", model.name, settings, result)


@restartable
def run_check(
    job: Job,
    model_name: str,
    soft: SoftPrompt,
    cases: Sequence[CheckCase],
    max_new_tokens: int = DEFAULT_CHECK_TOKENS,
) -> records.CheckRun:
    """Run `cases` after the hard, soft, truncated and empty prompts."""
    run: records.CheckRun

    def report_rows(report: CheckReport) -> None:
        nonlocal run
        if len(rows := report.rows) > len(run.result.rows):
            summary = f"{sum(row.agrees for row in rows)} of {len(rows)} outputs agree"
            run = replace(run, summary=summary, result=records.CheckResult(**vars(report)))
        job.report(run, JobStage.GENERATING, len(rows) / len(cases))

    token_count = SamplingParams.create(max_new_tokens).max_new_tokens
    settings = records.CheckSettings(soft.source_text, soft.n, soft.form, len(cases), token_count)
    job.limits.validate_count("The number of inputs", len(cases), MAX_CHECKED_INPUTS)
    for each in settings, *cases:
        job.limits.validate_inputs(input=each)
    model, files = job.load_model(model_name), {"soft": soft.to_bytes()}
    run = Run("check", model.name, settings, records.CheckResult([], {}, {}), files=files)
    job.start(run, "generation", _get_gpu_seconds(model))
    with job.track(report_rows):
        report = check_prompt(model, soft, cases, max_new_tokens=token_count)
    report_rows(report)
    if not report.rows:
        raise JobStoppedError
    return job.save_run(
        replace(run, summary=run.summary + " (stopped)" * (len(report.rows) < len(cases)))
    )


@restartable
def run_recall(
    job: Job,
    model_name: str,
    soft: SoftPrompt,
    other_sizes: Sequence[object] = (),
    questions: Sequence[object] = (),
) -> records.RecallRun:
    """Measure the recall of `soft`, and of its text at each of `other_sizes` that fits."""

    def add_result(each: SoftPrompt) -> records.RecallRun:
        results = [*run.result.by_size, what_was_lost(model, each, settings.questions)]
        results.sort(key=lambda result: result["n"])
        recalls = ", ".join(f"{each['recall']:.0%} at n = {each['n']}" for each in results)
        return replace(run, summary=f"recall {recalls}", result=records.RecallResults(results))

    def compress_text(n: int) -> SoftPrompt:
        stage, index = f"Compressing to n = {n}", sizes.index(n)
        with job.track(lambda update: job.report(run, stage, (index + update.done) / len(sizes))):
            return load_soft_prompt(run_compression(Job(job.store), model.name, text, n, soft.form))

    text, sizes = soft.source_text, sorted({validate_integer("n", n, 1) for n in other_sizes})
    sizes = [n for n in sizes if n != soft.n]
    settings = records.RecallSettings(text, soft.n, soft.form, sizes, parse_questions(questions))
    job.limits.validate_inputs(settings=settings, n=sizes)
    model, files = job.load_model(model_name), {"soft": soft.to_bytes()}
    run = Run("probe", model.name, settings, records.RecallResults([]), files=files)
    job.start(run, "training", LONG_GPU_SECONDS if sizes else 0)
    run, sizes = add_result(soft), [n for n in sizes if n < len(model.encode_prompt(text))]
    for n in sizes:
        try:
            other = _load_bundled_example(model, soft, n) or compress_text(n)
            job.raise_if_stopped()
        except JobStoppedError:
            break
        run = add_result(other)
    return job.save_run(run)


def _load_bundled_example(model: Model, soft: SoftPrompt, n: int) -> SoftPrompt | None:
    """Return the bundled soft prompt of `n` that has the text and the form of `soft`."""
    names = {text: name for name, text in resources.get_example_texts().items()}
    name = names.get(soft.source_text)
    example = bundled.load_bundled_example(model, name, n) if name else None
    return example if example and example.form == soft.form else None


def _get_gpu_seconds(model: Model) -> int:
    return SHORT_GPU_SECONDS if model.name in LARGE_MODELS else 0
