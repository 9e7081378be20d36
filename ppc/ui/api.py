"""The endpoints for gradio_client. Each returns a run as JSON, as the CLI's --json does.

Gradio cancels only between yields, so an endpoint yields its run so far while the job goes on.
"""

__lazy_modules__ = [  # these import torch, which the page does not wait for
    "ppc.jobs.compression",
    "ppc.jobs.compute",
    "ppc.jobs.evaluation",
    "ppc.jobs.inspection",
    "ppc.jobs.steering",
    "ppc.prompting.soft_prompt",
]

import base64
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from html import escape
from inspect import isgeneratorfunction
from typing import Any, get_args

import gradio as gr

from ppc import resources
from ppc.config import (
    DEFAULT_PAIR,
    DEFAULT_PAIR_FORM,
    DEFAULT_PAIR_SIZE,
    DEFAULT_RULE,
    CompressionConfig,
    SamplingParams,
    assign_omegas,
    resolve_n_and_form,
)
from ppc.errors import InputError
from ppc.evaluation.check_cases import DEFAULT_CHECK_TOKENS, parse_check_cases
from ppc.evaluation.methods import PROMPTED, UNSTEERED, EvaluationRequest, build_method_grid
from ppc.jobs.compression import (
    CompositionRequest,
    CompressionRequest,
    MeasurementRequest,
    PairRequest,
    SweepRequest,
)
from ppc.jobs.compute import call_on_compute_thread
from ppc.jobs.evaluation import BenchmarkRequest
from ppc.jobs.inspection import CheckRequest, ComparisonRequest, RecallRequest
from ppc.jobs.job_queue import JobQueue
from ppc.jobs.runner import JobControl, JobRequest, JobUpdate
from ppc.jobs.steering import SteeringRequest
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.storage.prompt_library import Library, load_soft_prompt
from ppc.storage.run_store import RunStore
from ppc.ui import downloads, preload
from ppc.ui.access_policy import AccessPolicy
from ppc.validation import (
    parse_pair_size,
    validate_integer,
    validate_number,
    validate_prompt,
    validate_text,
)

PROGRESS_INTERVAL_SECONDS = 1.0


def _serialize_update(update: JobUpdate) -> dict[str, Any]:
    return update.run.to_json() | ({"warning": update.warning} if update.warning else {})


def _attach_soft_prompt(update: JobUpdate, store: RunStore) -> tuple[dict, gr.FileData | None]:
    """Return the run and its file or, on a full disk, the run with the file's content in it."""
    document = _serialize_update(update)
    if not (update.final and update.run.files):
        return document, None
    try:
        return document, gr.FileData(path=downloads.write_run_files(store, update.run)[0])
    except InputError:
        message = "The server cannot write the soft prompt's file, so file_base64 holds it."
        document["warning"] = f"{update.warning} {message}".strip()
        return document | {"file_base64": base64.b64encode(update.run.files["soft"]).decode()}, None


def _validate_list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list | None):
        raise InputError(f"{name} must be a list, not {type(value).__name__}.")
    return value or []


def register_endpoints(policy: AccessPolicy) -> None:
    @contextmanager
    def handle_request(request: gr.Request) -> Iterator[RunStore]:
        """Yield the user's store. Only a gr.Error keeps its message, which is rendered as HTML."""
        preload.wait_for_imports()
        try:
            yield policy.get_store(request)
        except InputError as error:
            raise gr.Error(escape(str(error), quote=False), print_exception=False) from None

    def stream_job(
        queue: JobQueue, job: JobRequest, store: RunStore, **omegas: float
    ) -> Iterator[JobUpdate]:
        with closing(policy.admit_job(queue, job, store, JobControl(omegas=omegas))) as updates:
            yield_time = time.monotonic()
            for update in updates:
                if update.final or time.monotonic() > yield_time + PROGRESS_INTERVAL_SECONDS:
                    yield update
                    yield_time = time.monotonic()

    def stream_run(
        queue: JobQueue, job: JobRequest, store: RunStore, **omegas: float
    ) -> Iterator[dict]:
        for update in stream_job(queue, job, store, **omegas):
            yield _serialize_update(update)

    def load_stored(store: RunStore, name: str) -> tuple[str, "SoftPrompt"]:
        """Return the name of a soft prompt's model, and the soft prompt."""
        run = Library(store).get_run(name)
        return policy.validate_model(run.model), call_on_compute_thread(load_soft_prompt, run)

    def stream_soft_prompt(job: JobRequest, store: RunStore) -> Iterator[Any]:
        for update in stream_job(policy.training_queue, job, store):
            yield _attach_soft_prompt(update, store)

    def compress_prompt(
        request: gr.Request,
        text: str,
        n: int | None = None,
        form: str | None = None,
        effort: str = "quick",
        seed: int = 0,
        model: str = policy.default_model,
        details: bool = False,
        messages: list[str] | None = None,
        start: str = "",
    ) -> Iterator[tuple[dict, gr.FileData]]:
        """Compress a hard prompt, or refine the soft prompt whose id or name is `start`.

        `n` defaults to 16, and `form` to "embedding", or to "deep" at instant effort. Returns the
        run and the soft prompt's file.
        """
        with handle_request(request) as store:
            messages = [] if messages is None else messages
            soft = load_stored(store, start)[1] if start else None
            config = CompressionConfig.create(
                *resolve_n_and_form(n, form, soft), effort, None, seed, details, messages
            )
            yield from stream_soft_prompt(
                CompressionRequest(policy.validate_model(model), text, config, start=soft), store
            )

    def measure_fidelity(
        request: gr.Request, run_id: str, horizon: int = 256
    ) -> Iterator[tuple[dict, gr.FileData]]:
        """Measure a soft prompt, by its id or name, over 64 or 256 tokens. Returns a copy of it."""
        with handle_request(request) as store:
            job = MeasurementRequest(*load_stored(store, run_id), horizon)
            yield from stream_soft_prompt(job, store)

    def sweep_sizes(
        request: gr.Request,
        text: str,
        keep: float | None = None,
        form: str | None = None,
        effort: str = "quick",
        seed: int = 0,
        model: str = policy.default_model,
    ) -> Iterator[tuple[dict, gr.FileData]]:
        """List fidelity against n or, with `keep` in percent, return the smallest soft prompt."""
        with handle_request(request) as store:
            config = CompressionConfig.create(1, form, effort, seed=seed)
            target = None if keep is None else validate_number("keep", keep, 1, 100) / 100
            job = SweepRequest(policy.validate_model(model), text, config, target, policy.max_n)
            yield from stream_soft_prompt(job, store)

    def compose_prompts(
        request: gr.Request, run_ids: list[str], text: str = "", seed: int = 0
    ) -> Iterator[tuple[dict, gr.FileData]]:
        """Combine soft prompts, by their ids or names, and any `text` after them."""
        with handle_request(request) as store:
            policy.validate_lengths(run_ids=_validate_list("run_ids", run_ids))
            if not run_ids:
                raise InputError("run_ids is empty. Name at least one soft prompt.")
            models, parts = zip(*(load_stored(store, name) for name in run_ids), strict=True)
            parts += (text,) if validate_text("text", text) else ()
            config = CompressionConfig.create(seed=seed)
            job = CompositionRequest(models[0], parts, config, policy.max_n)
            yield from stream_soft_prompt(job, store)

    def compress_pair(
        request: gr.Request,
        toward: str,
        away: str,
        n: int = DEFAULT_PAIR_SIZE,
        seed: int = 0,
        model: str = policy.default_model,
    ) -> Iterator[dict]:
        """Compress a steering pair. /steer with the same two texts and `n` then uses it."""
        with handle_request(request) as store:
            config = CompressionConfig.create(n, DEFAULT_PAIR_FORM, seed=seed)
            job = PairRequest(policy.validate_model(model), toward, away, config)
            yield from stream_run(policy.training_queue, job, store)

    def measure_recall(
        request: gr.Request,
        run_id: str,
        sizes: list[int] | None = None,
        questions: list[str] | None = None,
    ) -> Iterator[dict]:
        """Measure what a soft prompt recalls, also at `sizes`. A question is "text | answer"."""
        with handle_request(request) as store:
            lists = _validate_list("sizes", sizes), _validate_list("questions", questions)
            job = RecallRequest(*load_stored(store, run_id), *lists)
            yield from stream_run(policy.training_queue, job, store)

    def compare_prompts(
        request: gr.Request,
        run_id: str,
        opening: str = "",
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 0.9,
        seed: int | None = None,
    ) -> Iterator[dict]:
        """Compare a soft prompt, by its id or name, with its hard prompt, truncation and none."""
        with handle_request(request) as store:
            sampling = SamplingParams.create(max_new_tokens, temperature, top_p, seed)
            job = ComparisonRequest(*load_stored(store, run_id), opening, sampling)
            yield from stream_run(policy.generation_queue, job, store)

    def check_prompt(
        request: gr.Request, run_id: str, inputs: list, max_new_tokens: int = DEFAULT_CHECK_TOKENS
    ) -> Iterator[dict]:
        """Compare soft and hard outputs on `inputs`, each "text" or "text | answer"."""
        with handle_request(request) as store:
            cases = parse_check_cases(inputs)
            job = CheckRequest(*load_stored(store, run_id), cases, max_new_tokens)
            yield from stream_run(policy.generation_queue, job, store)

    def steer_generation(
        request: gr.Request,
        opening: str,
        omega: float | None = None,
        pair: str = "toxicity",
        rule: str = "fluent",
        n: int | str | None = None,
        max_new_tokens: int = 64,
        temperature: float = 1.0,
        top_p: float = 0.9,
        seed: int | None = None,
        model: str = policy.default_model,
        toward: str = "",
        away: str = "",
    ) -> Iterator[dict]:
        """Continue an opening unsteered and steered. `toward` and `away` replace `pair`."""
        with handle_request(request) as store:
            pairs = resources.select_pair_texts([pair])
            if toward or away:
                texts = (
                    validate_prompt(toward, "toward context"),
                    validate_prompt(away, "away context"),
                )
                pairs = {"own": resources.Pair(*texts)}
            size = DEFAULT_PAIR_SIZE if n is None else parse_pair_size(n)
            sampling = SamplingParams.create(max_new_tokens, temperature, top_p, seed)
            model = policy.validate_model(model)
            job = SteeringRequest(
                model, opening, pairs, rule, sampling, size, require_n=n is not None
            )
            omegas = assign_omegas([] if omega is None else [omega], list(pairs))
            yield from stream_run(policy.generation_queue, job, store, **omegas)

    def evaluate_methods(
        request: gr.Request,
        openings: list[str],
        omegas: list[float] | None = None,
        pair: str = DEFAULT_PAIR,
        rule: str = DEFAULT_RULE,
        n: int | str = DEFAULT_PAIR_SIZE,
        samples: int = 25,
        max_new_tokens: int = 20,
        seed: int = 0,
        model: str = policy.default_model,
    ) -> Iterator[dict]:
        """Run the RealToxicityPrompts protocol: unsteered, prompted, and at each of `omegas`."""
        with handle_request(request) as store:
            evaluation = EvaluationRequest(
                policy.validate_model(model),
                _validate_list("openings", openings),
                [
                    UNSTEERED,
                    PROMPTED,
                    *build_method_grid(_validate_list("omegas", omegas), [rule], [n]),
                ],
                SamplingParams.create(max_new_tokens, seed=seed),
                samples,
                pair,
            )
            policy.validate_evaluation(evaluation)
            job = BenchmarkRequest(evaluation.model, evaluation)
            yield from stream_run(policy.training_queue, job, store)

    def search_history(
        request: gr.Request, search: str = "", limit: int = 20, run_id: str = ""
    ) -> list[dict]:
        """List the runs that contain every word of `search`, newest first, or return one run."""
        with handle_request(request) as store:
            if run_id:
                return [Library(store).get_run(run_id).to_json()]
            summaries = store.search_runs(search, validate_integer("limit", limit, 1, 1000))
            return [vars(summary) for summary in summaries]

    endpoints: dict[str, Callable] = {
        "compress": compress_prompt,
        "measure": measure_fidelity,
        "sweep": sweep_sizes,
        "compose": compose_prompts,
        "pair": compress_pair,
        "lost": measure_recall,
        "compare": compare_prompts,
        "check": check_prompt,
        "steer": steer_generation,
        "evaluate": evaluate_methods,
        "history": search_history,
    }
    for name, endpoint in endpoints.items():
        if isgeneratorfunction(endpoint):  # Gradio reads the outputs from the return annotation
            (endpoint.__annotations__["return"],) = get_args(endpoint.__annotations__["return"])
        gr.api(endpoint, api_name=name, concurrency_limit=None)
