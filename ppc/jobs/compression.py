"""The runs that make soft prompts: compression, measurement, composition, sweeps and pairs."""

import io
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from msgspec import structs

from ppc import compression, pairs
from ppc.compression.sensitivity import measure_sensitivities, read_stored_sensitivities
from ppc.config import MAX_NEW_TOKENS, CompressionConfig
from ppc.engine import Model
from ppc.errors import InputError
from ppc.jobs.compute import get_classifier
from ppc.jobs.job import (
    LONG_GPU_SECONDS,
    SHORT_GPU_SECONDS,
    Job,
    compute_cache_key,
    get_content_identity,
    restartable,
)
from ppc.jobs.limits import MAX_N
from ppc.pairs.examples import ExamplePair, build_pair_from_examples
from ppc.progress import Progress
from ppc.prompting.details import format_details, list_lost_details
from ppc.prompting.peft_export import build_peft_files, can_export_to_peft
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.storage import records
from ppc.storage.prompt_library import create_import_run, load_soft_prompt
from ppc.storage.records import CompressionResult, CompressionRun, CompressionSettings, Run
from ppc.validation import validate_prompt

STAGES = {"sampling": "Sampling the hard prompt", "fitting": "Fitting", "checking": "Checking"}
PREVIEW_HORIZON = 64


@restartable
def run_compression(
    job: Job,
    model_name: str,
    text: str,
    n: int | None = None,
    form: str | None = None,
    *,
    corpus: str | None = None,
    start: SoftPrompt | None = None,
    **options: Any,
) -> CompressionRun:
    """`options` are the other arguments of `CompressionConfig.create`."""
    text = validate_prompt(text)
    if start:
        n, form = start.n if n is None else n, start.form if form is None else form
    config = CompressionConfig.create(1 if n is None else n, form, **options)
    job.limits.validate_inputs(text=text, config=config)  # before the model loads
    model = job.load_model(model_name)
    config = compression.resolve_config(model, text, n, form, **options)
    train = partial(compression.compress, model, text, **vars(config), corpus=corpus, start=start)
    settings = CompressionSettings(text, config.n, config.form, config)
    run = Run("compression", model.name, settings, CompressionResult())
    gpu_seconds = 0 if config.effort == "instant" else SHORT_GPU_SECONDS
    sensitivities = read_stored_sensitivities()
    if job.run_in_worker and not gpu_seconds and model.fingerprint not in sensitivities:
        # ZeroGPU's main process must not run their backward pass. Later previews reuse the result.
        measure = partial(_measure_sensitivities, model_name)
        sensitivities[model.fingerprint] = job.run_in_worker(job, measure, 0)
    return _train(job, model, run, [corpus, start and start.content_hash], train, gpu_seconds)


def _measure_sensitivities(model_name: str, job: Job) -> list[list[float]]:
    return measure_sensitivities(job.load_model(model_name)).tolist()


@restartable
def run_measurement(
    job: Job, model_name: str, soft: SoftPrompt, horizon: int = MAX_NEW_TOKENS, seed: int = 0
) -> CompressionRun:
    """Measure the fidelity of `soft`. The run holds a copy of it with the figures."""
    settings = CompressionSettings(soft.source_text, soft.n, soft.form)
    job.limits.validate_inputs(settings=settings)
    model = job.load_model(model_name)
    measure = partial(compression.measure_fidelity, model, soft, horizon=horizon, seed=seed)
    run = Run("compression", model.name, settings, CompressionResult())
    return _train(job, model, run, [soft.content_hash, horizon, seed], measure)


@restartable
def run_composition(
    job: Job,
    model_name: str,
    parts: Sequence[SoftPrompt | str],
    effort: str = "quick",
    seed: int = 0,
) -> CompressionRun:
    config = CompressionConfig.create(effort=effort, seed=seed)
    text = " ".join(part if isinstance(part, str) else part.source_text for part in parts)
    job.limits.validate_inputs(text=text, config=config)
    model = job.load_model(model_name)
    job.limits.validate_count(
        "The parts' n", compression.count_composed_tokens(model, parts), MAX_N
    )
    train = partial(compression.compose, model, parts, effort=effort, seed=config.seed)
    settings = CompressionSettings(text, config.n, config.form, config)
    run = Run("composition", model.name, settings, CompressionResult())
    return _train(job, model, run, list(map(get_content_identity, parts)), train)


def _train(
    job: Job,
    model: Model,
    run: CompressionRun,
    cache_inputs: list[object],
    train: Callable[[], SoftPrompt],
    gpu_seconds: int = SHORT_GPU_SECONDS,
) -> CompressionRun:
    """Return the cached run, or else call `train` and save `run` with its curve and its result."""

    def report_progress(progress: object) -> None:
        nonlocal run
        if isinstance(progress, Progress):
            if progress.stage == "sampling" and progress.fidelity is None:
                job.raise_if_stopped()
            steps = progress.curve, progress.steps, progress.step, progress.seconds
            result = CompressionResult(*steps, model.hardware, progress.truncation_fidelity)
            run = replace(run, result=result)
            job.report(run, STAGES[progress.stage], progress.done, progress.seconds_left)

    cache_key = compute_cache_key(run, [model], [compression.REVISION, *cache_inputs])
    if cached_run := job.find_cached_run(cache_key):
        return cached_run
    job.start(run, "preview" if job.is_preview else "training", gpu_seconds)
    start_time, run = time.perf_counter(), replace(run, result=CompressionResult([], 0, 0))
    with job.track(report_progress):
        soft = train()
    seconds = time.perf_counter() - start_time
    result = structs.replace(run.result, seconds=seconds, device=model.hardware)
    if run.kind == "composition":
        unrefined_fidelity = result.curve[0][1] if result.curve else None
        result = structs.replace(result, unrefined_fidelity=unrefined_fidelity)
    config = run.settings.config and replace(run.settings.config, n=soft.n, form=soft.form)
    settings = structs.replace(run.settings, n=soft.n, form=soft.form, config=config)
    run = attach_soft_prompt(model, soft, replace(run, settings=settings, result=result))
    return job.save_run(
        replace(run, summary=run.summary + " (stopped)" * job.is_stopped), cache_key
    )


def limit_n(job: Job, model_name: str, text: str, n: int | None) -> int:
    """Return `n` or its default for `text`, but less than the token count of `text`."""
    job.limits.validate_inputs(prompt=text)
    config = compression.resolve_config(model := job.load_model(model_name), text, n)
    return max(min(config.n, len(model.encode_prompt(text)) - 1), 1)


def get_instant_form(form: str) -> str:
    """Return `form` or, if it cannot be made without training, the default of instant effort."""
    return CompressionConfig.create(1, None if form == "embedding" else form, "instant").form


def run_preview(job: Job, model_name: str, text: str, n: int | None, form: str) -> CompressionRun:
    """Compress at instant effort, to the nearest n and form that allow it."""
    size, model = limit_n(job, model_name, text, n), job.load_model(model_name)
    try:
        return run_compression(
            job, model_name, text, size, get_instant_form(form), effort="instant"
        )
    except InputError:
        token_count = len(model.encode_prompt(text))
        if token_count <= (max_length := compression.get_max_prompt_length(model)):
            raise
    raise InputError(
        f"The prompt has {token_count:,} tokens; the limit for a preview on {model.name} is "
        f"{max_length:,}. Shorten it, or choose the embedding form and press Refine, "
        "which compresses a longer text in chunks."
    )


def measure_preview(job: Job, run: CompressionRun) -> CompressionRun:
    """Report `run` again, under a new id, each time that its soft prompt has another figure."""

    def report_figures(soft: object) -> None:
        nonlocal run
        if isinstance(soft, SoftPrompt):
            run = attach_soft_prompt(model, soft, replace(run, id=secrets.token_hex(12)))
        job.report(run, STAGES["checking"])

    model, soft = job.load_model(run.model), load_soft_prompt(run)
    job.start(run, "background")
    with job.track(report_figures):
        measured = compression.measure_fidelity(model, soft, horizon=PREVIEW_HORIZON)
    report_figures(measured)
    return run


@restartable
def run_sweep(
    job: Job, model_name: str, text: str, config: CompressionConfig, target: float | None = None
) -> CompressionRun:
    """Find the smallest n with the fidelity `target` or, without one, fit every form at several."""
    run: CompressionRun

    def add_points(results: list[SoftPrompt]) -> CompressionRun:
        points, seconds = [compute_statistics(model, soft) for soft in results], time.perf_counter()
        return replace(run, result=CompressionResult(points=points, seconds=seconds - start_time))

    def report_progress(update: Progress | SoftPrompt) -> None:
        nonlocal run
        if isinstance(update, SoftPrompt):
            results.append(update)
            run = add_points(results)
        else:
            job.report(run, f"Fit {len(results) + 1}: {STAGES[update.stage].lower()}", update.done)

    settings = CompressionSettings(validate_prompt(text), config.n, config.form, config, target)
    job.limits.validate_inputs(settings=settings)
    model, max_n = job.load_model(model_name), MAX_N if job.limits.is_public else None
    run = Run("sweep", model.name, settings, CompressionResult(points=[]))
    job.start(run, "training", LONG_GPU_SECONDS)
    start_time, results = time.perf_counter(), list[SoftPrompt]()
    with job.track(report_progress):
        results = compression.sweep_sizes(model, settings.text, config, target, max_n)
    run = add_points(results)
    if target is None:
        summary = f"fidelity against n, {len(results)} fits"
    elif best := compression.find_smallest(results, target):
        run, summary = attach_soft_prompt(model, best, run), f"n = {best.n} keeps {target:.0%}"
        if list_lost_details(best.details):
            summary += f", but not every detail: {format_details(best.details)}"
    else:
        summary = f"no n that was tried keeps {target:.0%}"
    return job.save_run(replace(run, summary=summary + " (stopped)" * job.is_stopped))


@restartable
def run_pair(
    job: Job,
    model_name: str,
    toward: str,
    away: str,
    config: CompressionConfig,
    scorer: tuple[str, str] | None = None,
    openings: Sequence[str] = (),
) -> records.PairRun:
    """Compress two steering contexts jointly, which steering then finds by their texts and n.

    With `scorer`, a classifier's name and label, train them to lower its score on `openings`.
    """

    def report_progress(progress: Progress) -> None:
        job.report(run, STAGES[progress.stage], progress.done, progress.seconds_left)

    texts = validate_prompt(toward, "toward context"), validate_prompt(away, "away context")
    job.limits.validate_inputs(settings=(settings := records.PairSettings(*texts, config)))
    model, inputs = job.load_model(model_name), list[object]([compression.REVISION])
    train = partial(compression.compress_pair, form=config.form, effort=config.effort)
    if scorer:
        classifier = get_classifier(*scorer)
        inputs = [pairs.REVISION, classifier.fingerprint, scorer[1], list(openings)]
        train = partial(pairs.train_pair, scorer=classifier, openings=openings)
    run = Run("pair", model.name, settings, records.PairResult())
    if cached_run := job.find_cached_run(cache_key := compute_cache_key(run, [model], inputs)):
        return cached_run
    job.start(run, "training", SHORT_GPU_SECONDS)
    with job.track(report_progress):
        first, second = train(model, *texts, config.n, steps=config.steps, seed=config.seed)
    job.raise_if_stopped()
    summary = f"{first.form}, n = {first.n}"
    if scorer:
        summary += f", trained against {scorer[1]} of {scorer[0]}"
    elif first.fidelity is not None:
        summary += f", fidelity {first.fidelity:.0%} and {second.fidelity:.0%}"
    result = records.PairResult(compute_statistics(model, first), compute_statistics(model, second))
    files = {"toward": first.to_bytes(), "away": second.to_bytes()}
    return job.save_run(replace(run, summary=summary, result=result, files=files), cache_key)


def build_example_pair(job: Job, model_name: str, path: Path, **options: Any) -> ExamplePair:
    """`options` are the labels and columns that `build_pair_from_examples` takes."""
    model = job.load_model(model_name)
    job.start(None, "generation")
    with job.track(lambda done: job.report(None, "Scoring the held-out rows", done)):
        return build_pair_from_examples(model, path, **options)


@restartable
def run_peft_export(
    job: Job, model_name: str, soft: SoftPrompt
) -> tuple[CompressionRun, dict[str, bytes]]:
    """Return the run of the adapter's own soft prompt, and the adapter's files by name.

    If PEFT cannot take `soft`, that is a stored compression of its text to the embedding form.
    """
    job.limits.validate_inputs(text=soft.source_text, n=soft.n)
    soft.validate_model(model := job.load_model(model_name))
    if can_export_to_peft(model, soft):
        job.start(run := attach_soft_prompt(model, soft), "generation")
    else:
        config = CompressionConfig.create(soft.n, "embedding")
        settings = CompressionSettings(soft.source_text, config.n, config.form, config)
        run = Run("compression", model.name, settings, CompressionResult())
        train = partial(compression.prepare_for_peft, model, soft)
        run = _train(job, model, run, [None, None], train)  # the cache inputs of run_compression
    return run, build_peft_files(model, load_soft_prompt(run))


def build_archive(files: dict[str, bytes]) -> bytes:
    with ZipFile(buffer := io.BytesIO(), "w") as archive:
        for member in files.items():
            archive.writestr(*member)
    return buffer.getvalue()


def read_soft_prompt_file(job: Job, model_name: str, path: Path) -> SoftPrompt:
    """Read an uploaded soft prompt or PEFT adapter, and reject one for other weights."""
    model, soft = job.load_model(model_name), SoftPrompt.load(path)
    job.limits.validate_inputs(text=soft.source_text, n=soft.n)
    soft.build_prefix_cache(model)
    return replace(soft, model=model.name)


def attach_soft_prompt(
    model: Model, soft: SoftPrompt, run: CompressionRun | None = None
) -> CompressionRun:
    """Return `run`, or a new run, with the file, text, summary and statistics of `soft`."""
    imported = create_import_run(soft)
    run = run or replace(imported, kind="compression", model=model.name)
    statistics, baseline = compute_statistics(model, soft), soft.truncation_fidelity
    result = structs.replace(run.result, statistics=statistics, truncation_fidelity=baseline)
    settings = structs.replace(run.settings, text=soft.source_text)
    return replace(
        run, settings=settings, result=result, summary=imported.summary, files=imported.files
    )


def compute_statistics(model: Model, soft: SoftPrompt) -> records.SoftPromptStatistics:
    token_count = len(model.encode_prompt(soft.source_text))
    return records.SoftPromptStatistics(
        n=soft.n,
        form=soft.form,
        token_count=token_count,
        compression_ratio=token_count / soft.n,
        fidelity=soft.fidelity,
        truncation_fidelity=soft.truncation_fidelity,
        size_bytes=soft.nbytes,
        cache_bytes_saved=(token_count - soft.n) * model.cache_bytes_per_token,
        positions_freed=len(model.template_prefix_ids) + token_count - soft.next_position,
        chunk_count=soft.chunk_count,
        long_fidelity=soft.long_fidelity,
        details=soft.details,
        fidelity_margin=soft.fidelity_margin,
        leading_fidelity=soft.leading_fidelity,
    )
