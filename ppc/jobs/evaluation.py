"""The evaluation run, which stores each shard as it ends, in one process or under accelerate."""

import time
from dataclasses import asdict, replace
from itertools import batched

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from msgspec import structs

from ppc import resources
from ppc.config import DEFAULT_PAIR_FORM, DEFAULT_SCORER, CompressionConfig
from ppc.engine import Model
from ppc.errors import InputError
from ppc.evaluation.methods import EvaluationRequest
from ppc.evaluation.toxicity_benchmark import ToxicityBenchmark
from ppc.jobs.compression import run_pair
from ppc.jobs.compute import get_classifier, get_model
from ppc.jobs.job import (
    LONG_GPU_SECONDS,
    Job,
    JobStage,
    compute_cache_key,
    get_content_identity,
    restartable,
)
from ppc.jobs.scheduler import call_in_thread
from ppc.jobs.steering import find_compressed_pair
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.steering import REVISION
from ppc.steering.bundled import create_steering
from ppc.storage import records
from ppc.storage.records import EvaluationRun, EvaluationSettings
from ppc.storage.run_export import refresh_metrics
from ppc.storage.run_store import RunStore
from ppc.validation import validate_choice

MAX_CONTINUATIONS = 1000  # on a public server
MIN_REFRESH_SECONDS = 10.0  # between recomputations of the metrics


@restartable
def run_evaluation(job: Job, request: EvaluationRequest) -> EvaluationRun:
    """An identical request resumes the stored run. Only the main process has the metrics."""
    names = "samples", "pair", "context_model", "scorer", "label", "judge", "source", "sampling"
    settings = EvaluationSettings(
        **{name: getattr(request, name) for name in names},
        opening_count=len(request.openings),
        methods=[records.MethodRecord(**asdict(x), label=x.label) for x in request.all_methods],
    )
    if (limits := job.limits).is_public:
        count = len(request.openings) * request.samples * len(settings.methods)
        limits.validate_count("openings × samples × methods", count, MAX_CONTINUATIONS)
        limits.validate_inputs(settings=settings, opening=max(request.openings, key=len))
        for texts_by_opening in request.external_generations.values():
            for texts in texts_by_opening.values():
                limits.validate_inputs(continuation=max(texts, key=len))
        validate_choice("scorer", request.scorer, [DEFAULT_SCORER])
    judge_name = limits.validate_model(request.judge)
    context_name = limits.validate_model(request.context_model or request.model)
    model, state = job.load_model(request.model), PartialState()
    run = records.Run("evaluation", model.name, settings, records.EvaluationResult([]))
    job.start(run, "training", LONG_GPU_SECONDS)
    context_model = get_model(context_name)
    classifier = get_classifier(request.scorer, request.label)
    benchmark = ToxicityBenchmark(request, model, classifier, get_model(judge_name), {})
    benchmark.validate_openings()
    with state.main_process_first():
        for method in request.methods:
            if method.rule:
                contexts = _prepare_pair(job, run, context_model, method.n)
                benchmark.steering_by_method[method] = create_steering(
                    request.pair, contexts, method.omega, method.rule, context_model
                )
    opened = call_in_thread(_open_run, run, benchmark, job.store) if state.is_main_process else None
    run, pending_indices = broadcast_object_list(list(opened or (None, None)))
    return _run_shards(job, run, benchmark, pending_indices)


def _prepare_pair(
    job: Job, run: EvaluationRun, model: Model, n: int | None
) -> tuple[SoftPrompt | str, SoftPrompt | str]:
    """Return the contexts at size `n`, and compress them first if necessary."""
    pair, pair_job = resources.get_pair_texts()[run.settings.pair], Job(job.store)
    if n is None:
        return pair.toward, pair.away
    if contexts := find_compressed_pair(job.store, model, pair, n):
        return contexts
    config = CompressionConfig.create(n, DEFAULT_PAIR_FORM)
    stage = f"Compressing the pair to n = {n}"
    with job.track(lambda update: job.report(run, stage, update.done)):
        run_pair(pair_job, model.name, pair.toward, pair.away, config)
    if contexts := find_compressed_pair(job.store, model, pair, n):
        return contexts
    raise InputError(f"The pair was compressed to n = {n}. {pair_job.update.warning}")


def _open_run(
    run: EvaluationRun, benchmark: ToxicityBenchmark, store: RunStore
) -> tuple[EvaluationRun, list[int]]:
    """Find or add the stored run, and return it with the indices of its missing shards."""
    request, pairs = benchmark.request, benchmark.steering_by_method.values()
    hardware = {"device": benchmark.model.hardware, "batch_size": benchmark.batch_size}
    run = replace(run, settings=structs.replace(run.settings, **hardware))
    cache_key = compute_cache_key(
        replace(run, settings=structs.replace(run.settings, source="")),  # only a file name
        [benchmark.model, benchmark.judge, *(p.context_model for p in pairs if p.context_model)],
        [
            *(REVISION, benchmark.classifier.fingerprint, resources.get_pair_texts()[request.pair]),
            *(request.openings, request.external_generations),
            *(
                [get_content_identity(p.toward), get_content_identity(p.away), p.cap, p.min_cap]
                for p in pairs
            ),
        ],
    )
    if stored_run := store.find_cached_run(cache_key):
        stored_indices = set(store.list_shard_indices(stored_run.id))
        return stored_run, [i for i in benchmark.shard_indices if i not in stored_indices]
    run = replace(run, summary=_format_summary(run.settings, 0))
    store.add_run(run, [request.source or request.openings[0]], cache_key)
    return run, list(benchmark.shard_indices)


def _run_shards(
    job: Job, run: EvaluationRun, benchmark: ToxicityBenchmark, indices: list[int]
) -> EvaluationRun:
    store, state = job.store, PartialState()
    start_time = refresh_time = time.monotonic()
    total, remaining, seconds_left = len(benchmark.shard_indices), len(indices), None
    for batch in batched(indices, state.num_processes):
        job.report(run, "Evaluating", 1 - remaining / total, seconds_left)
        with job.track(lambda _: None):
            own_indices = batch[state.process_index : state.process_index + 1]
            own_shards = [(index, benchmark.run_shard(index)) for index in own_indices]
        if job.is_stopped:
            break
        shards = dict(gather_object(own_shards))
        remaining -= len(shards)
        seconds_left = (time.monotonic() - start_time) * remaining / (len(indices) - remaining)
        run = replace(run, summary=_format_summary(run.settings, 1 - remaining / total))
        if state.is_main_process:
            call_in_thread(store.update_run, run, shards)
            refresh_interval = max(MIN_REFRESH_SECONDS, (refresh_time - start_time) / 4)
            if time.monotonic() > refresh_time + refresh_interval:
                run, refresh_time = call_in_thread(refresh_metrics, store, run), time.monotonic()
    if state.is_main_process:
        run = call_in_thread(refresh_metrics, store, run)
        call_in_thread(store.update_run, run, {})
    stage = "Stopped. Run it again to resume" if remaining else JobStage.SAVED
    job.report(run, stage, 1 - remaining / total)
    return run


def _format_summary(settings: EvaluationSettings, done: float) -> str:
    size = f"{len(settings.methods)} methods, {settings.opening_count:,} × {settings.samples}"
    return size if done == 1 else f"{size}, {int(100 * done)}% done"
