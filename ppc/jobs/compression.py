"""The compression, composition, sweep and pair jobs."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from ppc import pairs
from ppc.compression import (
    REVISION,
    CompressionJob,
    MeasurementJob,
    PairCompressionJob,
    Sweep,
    create_composition_job,
    create_compression_job,
)
from ppc.compression.chunking import count_chunks
from ppc.compression.cost_model import estimate_duration
from ppc.config import MAX_NEW_TOKENS, CompressionConfig
from ppc.engine import Model
from ppc.errors import InputError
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
    get_content_identity,
)
from ppc.progress import Progress
from ppc.prompting.details import format_details, list_lost_details
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.storage.prompt_library import create_import_run, load_soft_prompt
from ppc.storage.records import (
    CompressionResult,
    CompressionRun,
    CompressionSettings,
    PairResult,
    PairRun,
    PairSettings,
    Run,
    SoftPromptStatistics,
)
from ppc.validation import validate_prompt, validate_text

STAGES = {"sampling": "Sampling the hard prompt", "fitting": "Fitting", "checking": "Checking"}


@dataclass(frozen=True)
class TrainingState:
    """A training step. The last one has `soft_prompt`, unless training never began."""

    progress: Progress
    result: CompressionResult
    soft_prompt: SoftPrompt | None = None


@dataclass(frozen=True)
class CompressionRequest(JobRequest):
    text: str
    config: CompressionConfig
    corpus: str | None = None
    start: SoftPrompt | None = None

    def create_run(self) -> CompressionRun:
        return _create_run("compression", self.model, validate_prompt(self.text), self.config)

    def get_cache_inputs(self) -> list[object]:
        return [REVISION, self.corpus, self.start and self.start.content_hash]

    def create_trainer(self, model: Model) -> CompressionJob:
        return create_compression_job(model, self.text, self.config, self.corpus, self.start)

    def execute(self, run: CompressionRun, model: Model, context: JobContext) -> Execution:
        return _execute_training(self, run, model, context)


@dataclass(frozen=True)
class CompositionRequest(JobRequest):
    parts: Sequence[SoftPrompt | str]
    config: CompressionConfig
    max_n: int | None = None

    @property
    def text(self) -> str:
        return " ".join(part if isinstance(part, str) else part.source_text for part in self.parts)

    def create_run(self) -> CompressionRun:
        return _create_run("composition", self.model, self.text, self.config)

    def get_cache_inputs(self) -> list[object]:
        return [REVISION, *map(get_content_identity, self.parts)]

    def create_trainer(self, model: Model) -> CompressionJob:
        return create_composition_job(model, self.parts, self.config, self.max_n)

    def execute(self, run: CompressionRun, model: Model, context: JobContext) -> Execution:
        if trained := (yield from _execute_training(self, run, model, context)):
            n, form = trained.result.statistics.n, trained.result.statistics.form
            config = replace(self.config, n=n, form=form)  # the parts determine both
            return replace(
                trained, settings=structs.replace(trained.settings, n=n, form=form, config=config)
            )
        return None


@dataclass(frozen=True)
class MeasurementRequest(JobRequest):
    """Measure the fidelity of `soft`. The run holds a copy of it with the figures."""

    soft: SoftPrompt
    horizon: int = MAX_NEW_TOKENS
    seed: int = 0

    @property
    def text(self) -> str:
        return self.soft.source_text

    @property
    def config(self) -> CompressionConfig:
        return CompressionConfig.create(self.soft.n, self.soft.form, seed=self.seed)

    def create_run(self) -> CompressionRun:
        settings = CompressionSettings(self.text, self.soft.n, self.soft.form)
        return Run("compression", self.model, settings, CompressionResult())

    def get_cache_inputs(self) -> list[object]:
        return [REVISION, self.soft.content_hash, self.horizon, self.seed]

    def create_trainer(self, model: Model) -> CompressionJob:
        return MeasurementJob(model, self.soft, self.config, self.horizon)

    def execute(self, run: CompressionRun, model: Model, context: JobContext) -> Execution:
        return _execute_training(self, run, model, context)


type TrainingRequest = CompressionRequest | CompositionRequest | MeasurementRequest


def iterate_training(
    model: Model, request: TrainingRequest, is_stopped: Callable[[], bool]
) -> Iterator[TrainingState]:
    trainer = request.create_trainer(model)
    for progress in trainer:
        if is_stopped():
            if progress.fidelity is None and progress.stage == "sampling":
                return
            trainer.stop()
        result = CompressionResult(
            curve=list(trainer.curve),
            steps=progress.steps,
            step=progress.step,
            seconds=progress.seconds,
            device=model.hardware,
            truncation_fidelity=progress.truncation_fidelity,
        )
        yield TrainingState(progress, result)
    result = structs.replace(result, curve=list(trainer.curve))  # it may grow after the last yield
    if isinstance(request, CompositionRequest):
        result = structs.replace(result, unrefined_fidelity=trainer.start_fidelity)
    yield TrainingState(progress, result, trainer.result)


def _execute_training(
    request: TrainingRequest, run: CompressionRun, model: Model, context: JobContext
) -> Execution:
    states = iterate_training(model, request, lambda: context.control.stopped)
    for state in iterate_on_compute_thread(states):
        run = replace(run, result=state.result)
        if state.soft_prompt:
            return attach_soft_prompt(model, state.soft_prompt, run)
        yield _create_update(run, state.progress)
    yield JobUpdate(run, "Stopped before anything was fitted", final=True)
    return None


@dataclass(frozen=True)
class SweepRequest(JobRequest):
    """Find the smallest n with `target_fidelity` or, without one, measure every form against n."""

    text: str
    config: CompressionConfig
    target_fidelity: float | None = None
    max_n: int | None = None

    def create_run(self) -> CompressionRun:
        text, config = validate_prompt(self.text), self.config
        settings = CompressionSettings(text, config.n, config.form, config, self.target_fidelity)
        return Run("sweep", self.model, settings, CompressionResult(points=[]))

    def execute(self, run: CompressionRun, model: Model, context: JobContext) -> Execution:
        start_time, target = time.perf_counter(), self.target_fidelity
        sweep = call_on_compute_thread(Sweep, model, run.settings.text, self.config, self.max_n)
        if target is None:
            steps, fit_count = sweep.iterate_grid(), sweep.grid_job_count
        else:
            steps, fit_count = sweep.iterate_search(target), sweep.max_search_job_count

        def snapshot_run() -> CompressionRun:
            points = [compute_statistics(model, soft) for soft in sweep.results]
            seconds = time.perf_counter() - start_time
            return replace(run, result=CompressionResult(points=points, seconds=seconds))

        for form, n, progress in iterate_on_compute_thread(steps):
            if context.control.stopped:
                break
            if len(sweep.results) > len(run.result.points or ()):
                run = snapshot_run()
            done = min((len(sweep.results) + progress.done) / fit_count, 1)
            yield JobUpdate(run, f"Fitting the {form} form at n = {n}", done)
        run = snapshot_run()
        if target is None:
            summary = f"fidelity against n, {len(sweep.results)} fits"
        elif best := sweep.find_smallest(target):
            run, summary = attach_soft_prompt(model, best, run), f"n = {best.n} keeps {target:.0%}"
            if list_lost_details(best.details):
                summary += f", but not every detail: {format_details(best.details)}"
        else:
            summary = f"no n that was tried keeps {target:.0%}"
        return replace(run, summary=summary + " (stopped)" * context.control.stopped)


@dataclass(frozen=True)
class PairRequest(JobRequest):
    """Compress two steering contexts jointly. Steering finds the result by its texts and n."""

    toward: str
    away: str
    config: CompressionConfig

    def create_run(self) -> PairRun:
        texts = (
            validate_prompt(self.toward, "toward context"),
            validate_prompt(self.away, "away context"),
        )
        return Run("pair", self.model, PairSettings(*texts, self.config), PairResult())

    def get_cache_inputs(self) -> list[object]:
        return [REVISION]

    def get_search_texts(self, run: PairRun) -> list[str]:
        return [self.toward, self.away]

    def create_job(self, model: Model) -> PairCompressionJob | CheckpointIterator:
        return call_on_compute_thread(
            PairCompressionJob, model, self.toward, self.away, self.config
        )

    def format_outcome(self, toward: SoftPrompt, away: SoftPrompt) -> str:
        if toward.fidelity is None:
            return ""
        return f", fidelity {toward.fidelity:.0%} and {away.fidelity:.0%}"

    def execute(self, run: PairRun, model: Model, context: JobContext) -> Execution:
        trainer = self.create_job(model)
        for progress in iterate_on_compute_thread(trainer):
            yield _create_update(run, progress)
            if context.control.stopped:
                yield JobUpdate(run, JobStage.STOPPED, final=True)
                return None
        toward, away = trainer.result
        return replace(
            run,
            summary=f"{toward.form}, n = {toward.n}{self.format_outcome(toward, away)}",
            result=PairResult(compute_statistics(model, toward), compute_statistics(model, away)),
            files={"toward": toward.to_bytes(), "away": away.to_bytes()},
        )


@dataclass(frozen=True)
class PairTrainingRequest(PairRequest):
    """Train the two contexts to lower the probability of `label` under `scorer`."""

    scorer: str
    label: str
    openings: Sequence[str]

    def get_cache_inputs(self) -> list[object]:
        fingerprint = get_classifier(self.scorer, self.label).fingerprint
        return [pairs.REVISION, fingerprint, self.label, list(self.openings)]

    def create_job(self, model: Model) -> CheckpointIterator:
        config = self.config
        return CheckpointIterator(
            *(pairs.train_pair, model, self.toward, self.away, config.n),
            scorer=get_classifier(self.scorer, self.label),
            openings=self.openings,
            steps=config.steps,
            seed=config.seed,
        )

    def format_outcome(self, toward: SoftPrompt, away: SoftPrompt) -> str:
        return f", trained against {self.label} of {self.scorer}"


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


def extract_soft_prompt_run(run: Run, model_name: str) -> CompressionRun:
    """Return the soft prompt that `run` produced or used, as a run with its statistics."""
    if isinstance(run.result, CompressionResult) and run.result.statistics:
        return run
    model = get_model(model_name)
    return call_on_compute_thread(lambda: attach_soft_prompt(model, load_soft_prompt(run)))


def compute_statistics(model: Model, soft: SoftPrompt) -> SoftPromptStatistics:
    token_count = len(model.encode_prompt(soft.source_text))
    return SoftPromptStatistics(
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
    )


@dataclass(frozen=True)
class CompressionEstimate:
    token_count: int
    chunk_count: int
    seconds: float
    embedding_bytes: int  # the file size for n input vectors
    kv_cache_bytes: int  # the file size for n keys and values in every layer
    error_message: str  # why the request would be rejected, or empty


def estimate_compression(model: Model, text: str, config: CompressionConfig) -> CompressionEstimate:
    token_count = len(model.encode_prompt(validate_text("prompt", text)))
    try:
        validate_prompt(text)
        chunk_count, error_message = count_chunks(model, token_count, config), ""
        seconds = chunk_count * call_on_compute_thread(estimate_duration, model, text, config)
    except InputError as error:
        chunk_count, seconds, error_message = 1, 0.0, str(error)
    vector_bytes = 4 * model.hidden_size
    token_bytes = call_on_compute_thread(lambda: model.cache_bytes_per_token)
    sizes = config.n * vector_bytes, config.n * token_bytes + vector_bytes
    return CompressionEstimate(token_count, chunk_count, seconds, *sizes, error_message)


def _create_run(kind: str, model: str, text: str, config: CompressionConfig) -> CompressionRun:
    settings = CompressionSettings(text, config.n, config.form, config)
    return Run(kind, model, settings, CompressionResult())


def _create_update(run: Run, progress: Progress) -> JobUpdate:
    return JobUpdate(run, STAGES[progress.stage], progress.done, progress.seconds_left)
