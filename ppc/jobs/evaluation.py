"""The evaluation job, which stores each shard as it ends, in one process or under accelerate."""

import time
from collections.abc import Generator
from dataclasses import asdict, dataclass, replace
from itertools import batched

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from msgspec import structs

from ppc import resources
from ppc.config import DEFAULT_PAIR_FORM, CompressionConfig
from ppc.engine import Model
from ppc.errors import InputError
from ppc.evaluation.methods import EvaluationRequest
from ppc.evaluation.results import ScoredContinuations
from ppc.evaluation.toxicity_benchmark import ToxicityBenchmark
from ppc.jobs.compression import PairRequest
from ppc.jobs.compute import (
    CheckpointIterator,
    call_on_compute_thread,
    get_classifier,
    get_model,
    iterate_on_compute_thread,
)
from ppc.jobs.runner import (
    Execution,
    JobContext,
    JobRequest,
    JobStage,
    JobUpdate,
    compute_cache_key,
    get_content_identity,
    run_job,
)
from ppc.jobs.steering import find_compressed_pair
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.steering import REVISION
from ppc.steering.bundled import create_steering
from ppc.storage.records import (
    EvaluationResult,
    EvaluationRun,
    EvaluationSettings,
    MethodRecord,
    Run,
)
from ppc.storage.run_export import refresh_metrics
from ppc.storage.run_store import RunStore

MIN_REFRESH_SECONDS = 10.0  # between recomputations of the metrics


@dataclass(frozen=True)
class BenchmarkRequest(JobRequest):
    """An identical request resumes the stored run. Only the main process yields a final update."""

    evaluation: EvaluationRequest

    def create_run(self) -> EvaluationRun:
        request = self.evaluation
        names = "samples", "pair", "context_model", "scorer", "label", "judge", "source", "sampling"
        settings = EvaluationSettings(
            **{name: getattr(request, name) for name in names},
            opening_count=len(request.openings),
            methods=[
                MethodRecord(**asdict(each), label=each.label) for each in request.all_methods
            ],
        )
        return Run("evaluation", self.model, settings, EvaluationResult([]))

    def execute(self, run: EvaluationRun, model: Model, context: JobContext) -> Execution:
        request, state = self.evaluation, PartialState()
        context_model = get_model(request.context_model) if request.context_model else model
        classifier, judge = get_classifier(request.scorer, request.label), get_model(request.judge)
        benchmark = ToxicityBenchmark(request, model, classifier, judge, {})
        call_on_compute_thread(benchmark.validate_openings)
        with state.main_process_first():
            for method in request.methods:
                if method.rule:
                    contexts = yield from self._prepare_pair(run, context_model, method.n, context)
                    if not contexts:
                        yield JobUpdate(run, JobStage.STOPPED, final=True)
                        return None
                    benchmark.steering_by_method[method] = create_steering(
                        request.pair, contexts, method.omega, method.rule, context_model
                    )
        opened = _open_run(run, benchmark, context.store) if state.is_main_process else (None, None)
        run, pending_indices = broadcast_object_list(list(opened))
        yield from _run_shards(run, benchmark, pending_indices, context)
        return None

    def _prepare_pair(
        self, run: Run, model: Model, n: int | None, context: JobContext
    ) -> Generator[JobUpdate, None, tuple[SoftPrompt | str, SoftPrompt | str] | None]:
        """Return the contexts at size `n`, compressing them if necessary; None if stopped."""
        pair, warning = resources.get_pair_texts()[self.evaluation.pair], ""
        if n is None:
            return pair.toward, pair.away
        lookup = find_compressed_pair, context.store, model, pair, n
        if not (contexts := call_on_compute_thread(*lookup)):
            config = CompressionConfig.create(n, DEFAULT_PAIR_FORM)
            for update in run_job(PairRequest(model.name, pair.toward, pair.away, config), context):
                yield JobUpdate(run, f"Compressing the pair to n = {n}", update.done)
            contexts, warning = call_on_compute_thread(*lookup), update.warning
        if warning:
            raise InputError(f"The pair was compressed to n = {n}. {warning}")
        return contexts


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
    run: EvaluationRun, benchmark: ToxicityBenchmark, indices: list[int], context: JobContext
) -> Generator[JobUpdate, None, None]:
    store, control, state = context.store, context.control, PartialState()
    start_time = refresh_time = time.monotonic()
    total, remaining, seconds_left = len(benchmark.shard_indices), len(indices), None
    for batch in batched(indices, state.num_processes):
        own_shards: dict[int, list[ScoredContinuations]] = {}
        for index in batch[state.process_index : state.process_index + 1]:
            for _ in iterate_on_compute_thread(
                job := CheckpointIterator(benchmark.run_shard, index)
            ):
                if control.stopped:
                    break
                yield JobUpdate(run, "Evaluating", 1 - remaining / total, seconds_left)
            else:
                own_shards[index] = job.result or []
        if control.stopped:
            break
        shards = dict(gather_object(list(own_shards.items())))
        remaining -= len(shards)
        seconds_left = (time.monotonic() - start_time) * remaining / (len(indices) - remaining)
        run = replace(run, summary=_format_summary(run.settings, 1 - remaining / total))
        if state.is_main_process:
            store.update_run(run, shards)
            refresh_interval = max(MIN_REFRESH_SECONDS, (refresh_time - start_time) / 4)
            if time.monotonic() > refresh_time + refresh_interval:
                run, refresh_time = refresh_metrics(store, run), time.monotonic()
    if state.is_main_process:
        store.update_run(run := refresh_metrics(store, run), {})
        stage = "Stopped. Run it again to resume" if remaining else JobStage.SAVED
        yield JobUpdate(run, stage, 1 - remaining / total, final=True)


def _format_summary(settings: EvaluationSettings, done: float) -> str:
    size = f"{len(settings.methods)} methods, {settings.opening_count:,} × {settings.samples}"
    return size if done == 1 else f"{size}, {int(100 * done)}% done"
