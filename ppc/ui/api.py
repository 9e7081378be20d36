"""The endpoints for gradio_client. Each returns a run as JSON, as the CLI's --json does.

`register_endpoints` replaces each function's `job` parameter with the request, and its default
`model` with the server's.
"""

import base64
import inspect
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from html import escape
from typing import TYPE_CHECKING, Any

import gradio as gr

from ppc import config, jobs, resources
from ppc.config import DEFAULT_MODEL, CompressionConfig, SamplingParams
from ppc.errors import InputError
from ppc.evaluation import methods
from ppc.evaluation.check_cases import DEFAULT_CHECK_TOKENS, parse_check_cases
from ppc.jobs.job import Job, JobUpdate, SteeringControl
from ppc.jobs.scheduler import call_in_thread
from ppc.storage.prompt_library import Library, load_soft_prompt
from ppc.storage.records import Run, SteeringSettings
from ppc.ui import downloads
from ppc.ui.access_policy import AccessPolicy
from ppc.validation import (
    parse_pair_size,
    validate_integer,
    validate_number,
    validate_prompt,
    validate_text,
)

if TYPE_CHECKING:
    from ppc.prompting.soft_prompt import SoftPrompt

UPDATE_SECONDS = 1.0
ADAPTER_ROLE = "peft-adapter"
FILE_SUFFIXES = {"soft": ".safetensors", ADAPTER_ROLE: ".zip"}  # by role


def compress_prompt(
    job: Job,
    text: str,
    n: int | None = None,
    form: str | None = None,
    effort: str = "quick",
    seed: int = 0,
    model: str = DEFAULT_MODEL,
    details: bool = False,
    messages: list[str] | None = None,
    start: str = "",
) -> Run:
    """Compress a hard prompt, or refine the soft prompt whose id or name is `start`."""
    options: dict[str, Any] = {"effort": effort, "seed": seed, "details": details}
    options["messages"] = _validate_list("messages", messages)
    options["start"] = _load_stored(job, start)[1] if start else None
    return jobs.compression.run_compression(job, model, text, n, form, **options)


def measure_fidelity(job: Job, run_id: str, horizon: int = 256) -> Run:
    """Measure a soft prompt, by its id or name, over 64 or 256 tokens. Returns a copy of it."""
    return jobs.compression.run_measurement(job, *_load_stored(job, run_id), horizon)


def export_adapter(job: Job, run_id: str) -> Run:
    """Return a soft prompt, by its id or name, as a PEFT adapter with its own figures."""
    run, files = jobs.compression.run_peft_export(job, *_load_stored(job, run_id))
    run = replace(run, files={ADAPTER_ROLE: jobs.compression.build_archive(files)})
    job.publish(replace(job.update, run=run))
    return run


def sweep_sizes(
    job: Job,
    text: str,
    keep: float | None = None,
    form: str | None = None,
    effort: str = "quick",
    seed: int = 0,
    model: str = DEFAULT_MODEL,
) -> Run:
    """List fidelity against n or, with `keep` in percent, return the smallest soft prompt."""
    settings = CompressionConfig.create(1, form, effort, seed=seed)
    target = None if keep is None else validate_number("keep", keep, 1, 100) / 100
    return jobs.compression.run_sweep(job, model, text, settings, target)


def compose_prompts(job: Job, run_ids: list[str], text: str = "", seed: int = 0) -> Run:
    """Combine soft prompts, by their ids or names, and any `text` after them."""
    job.limits.validate_inputs(run_ids=_validate_list("run_ids", run_ids))
    if not run_ids:
        raise InputError("run_ids is empty. Name at least one soft prompt.")
    models, parts = zip(*(_load_stored(job, name) for name in run_ids), strict=True)
    parts += (text,) if validate_text("text", text) else ()
    return jobs.compression.run_composition(job, models[0], parts, seed=seed)


def compress_pair(
    job: Job,
    toward: str,
    away: str,
    n: int = config.DEFAULT_PAIR_SIZE,
    seed: int = 0,
    model: str = DEFAULT_MODEL,
) -> Run:
    """Compress a steering pair. /steer with the same two texts and `n` then uses it."""
    settings = CompressionConfig.create(n, config.DEFAULT_PAIR_FORM, seed=seed)
    return jobs.compression.run_pair(job, model, toward, away, settings)


def measure_recall(
    job: Job, run_id: str, sizes: list[int] | None = None, questions: list[str] | None = None
) -> Run:
    """Measure what a soft prompt recalls, also at `sizes`. A question is "text | answer"."""
    lists = _validate_list("sizes", sizes), _validate_list("questions", questions)
    return jobs.inspection.run_recall(job, *_load_stored(job, run_id), *lists)


def compare_prompts(
    job: Job,
    run_id: str,
    opening: str = "",
    max_new_tokens: int = config.DEFAULT_MAX_NEW_TOKENS,
    temperature: float = config.DEFAULT_TEMPERATURE,
    top_p: float = config.DEFAULT_TOP_P,
    seed: int | None = None,
) -> Run:
    """Compare a soft prompt, by its id or name, with its hard prompt, truncation and none."""
    sampling = SamplingParams.create(max_new_tokens, temperature, top_p, seed)
    return jobs.inspection.run_comparison(job, *_load_stored(job, run_id), opening, sampling)


def check_prompt(
    job: Job, run_id: str, inputs: list, max_new_tokens: int = DEFAULT_CHECK_TOKENS
) -> Run:
    """Compare soft and hard outputs on `inputs`, each "text" or "text | answer"."""
    cases = call_in_thread(parse_check_cases, inputs)
    return jobs.inspection.run_check(job, *_load_stored(job, run_id), cases, max_new_tokens)


def steer_generation(
    job: Job,
    opening: str,
    omega: float | None = None,
    pair: str = config.DEFAULT_PAIR,
    rule: str = config.DEFAULT_RULE,
    n: int | str | None = None,
    max_new_tokens: int = config.DEFAULT_MAX_NEW_TOKENS,
    temperature: float = config.DEFAULT_TEMPERATURE,
    top_p: float = config.DEFAULT_TOP_P,
    seed: int | None = None,
    model: str = DEFAULT_MODEL,
    toward: str = "",
    away: str = "",
) -> Run:
    """Continue an opening unsteered and steered. `toward` and `away` replace `pair`."""
    pairs = resources.select_pair_texts([pair])
    if toward or away:
        texts = validate_prompt(toward, "toward context"), validate_prompt(away, "away context")
        pairs = {"own": resources.Pair(*texts)}
    size = config.DEFAULT_PAIR_SIZE if n is None else parse_pair_size(n)
    sampling = SamplingParams.create(max_new_tokens, temperature, top_p, seed)
    settings = SteeringSettings(model, opening, pairs, rule, size, None, "", sampling)
    control = SteeringControl(config.assign_omegas([] if omega is None else [omega], list(pairs)))
    return jobs.steering.run_steering(job, settings, control, require_n=n is not None)


def evaluate_methods(
    job: Job,
    openings: list[str],
    omegas: list[float] | None = None,
    pair: str = config.DEFAULT_PAIR,
    rule: str = config.DEFAULT_RULE,
    n: int | str = config.DEFAULT_PAIR_SIZE,
    samples: int = 25,
    max_new_tokens: int = 20,
    seed: int = 0,
    model: str = DEFAULT_MODEL,
) -> Run:
    """Run the RealToxicityPrompts protocol: unsteered, prompted, and at each of `omegas`."""
    job.limits.validate_inputs(omegas=(omegas := _validate_list("omegas", omegas)))
    grid = [methods.UNSTEERED, methods.PROMPTED, *methods.build_method_grid(omegas, [rule], [n])]
    texts = _validate_list("openings", openings)
    sampling = SamplingParams.create(max_new_tokens, seed=seed)
    request = methods.EvaluationRequest(model, texts, grid, sampling, samples, pair)
    return jobs.evaluation.run_evaluation(job, request)


FILE_ENDPOINTS: dict[str, Callable[..., Run]] = {  # these also return the soft prompt's file
    "compress": compress_prompt,
    "measure": measure_fidelity,
    "sweep": sweep_sizes,
    "compose": compose_prompts,
    "export": export_adapter,
}
ENDPOINTS: dict[str, Callable[..., Run]] = FILE_ENDPOINTS | {
    "pair": compress_pair,
    "lost": measure_recall,
    "compare": compare_prompts,
    "check": check_prompt,
    "steer": steer_generation,
    "evaluate": evaluate_methods,
}


def register_endpoints(policy: AccessPolicy) -> None:
    def search_history(
        request: gr.Request, search: str = "", limit: int = 20, run_id: str = ""
    ) -> list[dict]:
        """List the runs that contain every word of `search`, newest first, or return one run."""
        store = policy.get_store(request)
        try:
            if run_id:
                return [Library(store).get_run(run_id).to_json()]
            summaries = store.search_runs(search, validate_integer("limit", limit, 1, 1000))
        except InputError as error:
            raise _create_error(str(error)) from None
        return [vars(summary) for summary in summaries]

    for name, function in ENDPOINTS.items():
        endpoint = _create_endpoint(policy, function, name in FILE_ENDPOINTS)
        gr.api(endpoint, api_name=name, concurrency_limit=None)
    gr.api(search_history, api_name="history", concurrency_limit=None)


def _create_endpoint(policy: AccessPolicy, function: Callable[..., Run], has_file: bool) -> Any:
    """Gradio cancels only between yields, so an endpoint yields its run so far."""

    def stream_run(job: gr.Request, *arguments: object) -> Iterator[object]:
        (new_job := policy.create_job(job)).update_seconds = UPDATE_SECONDS
        updates = policy.runner.stream_job(new_job, lambda job: function(job, *arguments))
        with closing(updates):
            for update in updates:
                if update.error:
                    raise _create_error(update.error)
                if update.run:
                    yield _serialize_update(update, update.run, has_file)

    parameters = dict(inspect.signature(function).parameters)
    parameters["job"] = parameters["job"].replace(annotation=gr.Request)
    if "model" in parameters:
        parameters["model"] = parameters["model"].replace(default=policy.default_model)
    outputs = tuple[dict, gr.FileData] if has_file else dict
    endpoint: Any = stream_run
    endpoint.__signature__ = inspect.Signature(list(parameters.values()), return_annotation=outputs)
    endpoint.__annotations__ = function.__annotations__ | {"job": gr.Request, "return": outputs}
    endpoint.__doc__ = function.__doc__
    return endpoint


def _serialize_update(update: JobUpdate, run: Run, has_file: bool) -> object:
    """Return the run, and its file if `has_file`. On a full disk the run holds the content."""
    document, file = run.to_json() | ({"warning": update.warning} if update.warning else {}), None
    for role, content in run.files.items() if has_file and update.is_final else ():
        try:
            name = f"{run.kind}-{run.id[:8]}-{role}{FILE_SUFFIXES[role]}"
            file = gr.FileData(path=downloads.write_file(run, name, content))
        except InputError:
            message = "The server cannot write the soft prompt's file, so file_base64 holds it."
            document["warning"] = f"{update.warning} {message}".strip()
            document["file_base64"] = base64.b64encode(content).decode()
    return (document, file) if has_file else document


def _create_error(message: str) -> gr.Error:
    """Only a gr.Error keeps its message, which is rendered as HTML."""
    return gr.Error(escape(message, quote=False), print_exception=False)


def _load_stored(job: Job, name: str) -> tuple[str, "SoftPrompt"]:
    """Return the name of a soft prompt's model, and the soft prompt."""
    run = call_in_thread(Library(job.store).get_run, name)
    return run.model, load_soft_prompt(run)


def _validate_list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list | None):
        raise InputError(f"{name} must be a list, not {type(value).__name__}.")
    return value or []
