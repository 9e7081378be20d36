"""Run ownership, limits and share links. Loopback has one user; any other server is public."""

import hashlib
import os
import secrets
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

import gradio as gr
from msgspec import to_builtins

from ppc.config import (
    DEFAULT_MODEL,
    DEFAULT_SCORER,
    CompressionConfig,
    get_default_model_name,
    is_zero_gpu,
)
from ppc.errors import InputError
from ppc.evaluation.methods import EvaluationRequest
from ppc.jobs.job_queue import JobQueue
from ppc.jobs.runner import Executor, Job, JobContext, JobControl, JobRequest, run_job
from ppc.storage import records
from ppc.storage.prompt_library import Library
from ppc.storage.run_store import RunStore
from ppc.ui.rendering import render_status
from ppc.validation import validate_choice, validate_prompt

PUBLIC_MODELS = (
    DEFAULT_MODEL,
    "distilbert/distilgpt2",
    "openai-community/gpt2-medium",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
LARGE_MODELS = ("openai-community/gpt2-large", "openai-community/gpt2-xl")

# The limits of a public server, as docs/deployment.md states them.
MAX_TEXT_LENGTH = 8000
MAX_N = 256
MAX_LIST_LENGTH = 20  # sample messages, questions, sizes or methods
MAX_CHECKED_INPUTS = 100
MAX_CONTINUATIONS = 1000  # in one evaluation
QUOTA_BYTES = 100_000_000  # for each user
LIMIT_REMEDY = "Reduce it, or run ppc on your own machine."

USER_HEADER, USER_COOKIE = "x-ppc-visitor", "ppc_visitor"  # set by static/visitor.js
SHARE_PARAMETER = "run"
EPHEMERAL_STORAGE_MESSAGE = (
    "This Space has no persistent storage: History is lost when it restarts, and Share is off."
)


def is_tunnel_enabled() -> bool:
    return os.environ.get("GRADIO_SHARE", "").lower() == "true"


def has_mounted_storage() -> bool:
    """A Space's disk is erased on restart, unless PPC_DB names a file on a mounted volume."""
    return "SPACE_ID" in os.environ and bool(os.environ.get("PPC_DB"))


def _is_public_server() -> bool:
    address = os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1")
    is_loopback = address in ("127.0.0.1", "localhost", "[::1]")
    return "SPACE_ID" in os.environ or is_tunnel_enabled() or not is_loopback


def _select_executor() -> Executor | None:
    if not is_zero_gpu():
        return None
    from ppc.jobs.zero_gpu import execute_job  # ZeroGPU must register it before the launch

    return execute_job


@dataclass(frozen=True)
class AccessPolicy:
    is_public: bool = field(default_factory=_is_public_server)
    local_store: RunStore = field(default_factory=RunStore)
    default_model: str = field(default_factory=get_default_model_name)
    executor: Executor | None = field(default_factory=_select_executor)
    training_queue: JobQueue = field(
        default_factory=partial(JobQueue, max_running=2, max_waiting=10, max_per_owner=2)
    )
    generation_queue: JobQueue = field(
        default_factory=partial(JobQueue, max_running=12, max_waiting=48, max_per_owner=3)
    )
    preview_queue: JobQueue = field(
        default_factory=partial(JobQueue, max_running=24, max_waiting=48, max_per_owner=4)
    )
    background_queue: JobQueue = field(  # for the figures that the page adds to a finished preview
        default_factory=partial(
            JobQueue, max_running=4, max_waiting=96, max_per_owner=4, is_background=True
        )
    )

    @property
    def has_ephemeral_storage(self) -> bool:
        return "SPACE_ID" in os.environ and not has_mounted_storage()

    @property
    def max_n(self) -> int | None:
        return MAX_N if self.is_public else None

    @property
    def efforts(self) -> list[str]:
        return ["instant", "quick"] if self.is_public else ["instant", "quick", "thorough"]

    @property
    def model_names(self) -> list[str]:
        public_large_models = LARGE_MODELS[:1] if self.executor else ()
        large_models = public_large_models if self.is_public else LARGE_MODELS
        return list(dict.fromkeys([self.default_model, *PUBLIC_MODELS, *large_models]))

    def validate_model(self, name: object) -> str:
        if self.is_public:
            return validate_choice("model", name, self.model_names)
        return validate_prompt(name, "model name").strip()

    def validate_context_model(self, name: object) -> str | None:
        return self.validate_model(name) if name else None

    def validate_lengths(self, **values: object) -> None:
        """Limit the length of every text and list in `values`, at any depth."""
        for name, value in values.items() if self.is_public else ():
            if isinstance(value, str):
                self._enforce_limit(f"The length of {name}", len(value), MAX_TEXT_LENGTH)
            elif isinstance(value, dict):
                for key, item in value.items():
                    self.validate_lengths(**{key: item})
            elif isinstance(value, list | tuple):
                self._enforce_limit(f"The number of {name}", len(value), MAX_LIST_LENGTH)
                for item in value:
                    self.validate_lengths(**{name: item})

    def validate_settings(self, settings: records.Record) -> None:
        self.validate_lengths(settings=to_builtins(settings))
        sizes: list[int | None] = []
        if isinstance(settings, records.PromptSettings | records.SteeringSettings):
            sizes.append(settings.n)
        if isinstance(settings, records.CheckSettings):
            self._enforce_limit("The number of inputs", settings.input_count, MAX_CHECKED_INPUTS)
        if isinstance(settings, records.RecallSettings):
            sizes += settings.other_sizes
        if isinstance(settings, records.EvaluationSettings):
            sizes += [method.n for method in settings.methods]
        if isinstance(settings, records.CompressionSettings | records.PairSettings):
            config = settings.config or CompressionConfig.create()
            sizes.append(config.n)
            if self.is_public and config.effort not in self.efforts:
                raise InputError(
                    f"effort is {config.effort!r}; this server allows only quick or instant."
                )
        self._enforce_limit("n", max(filter(None, sizes), default=0), MAX_N)

    def validate_evaluation(self, request: EvaluationRequest) -> None:
        count = len(request.openings) * request.samples * len(request.all_methods)
        self._enforce_limit("openings × samples × methods", count, MAX_CONTINUATIONS)
        self.validate_lengths(opening=max(request.openings, key=len))
        if self.is_public:
            validate_choice("scorer", request.scorer, [DEFAULT_SCORER])

    def _enforce_limit(self, name: str, value: int, limit: int) -> None:
        if self.is_public and value > limit:
            raise InputError(f"{name} is {value:,}; this server allows {limit:,}. {LIMIT_REMEDY}")

    def admit_job(
        self,
        queue: JobQueue,
        request: JobRequest,
        store: RunStore,
        control: JobControl,
        is_preview: bool = False,
    ) -> Job:
        """Validate `request` against the limits, and run it when `queue` allows."""
        self.validate_settings((run := request.create_run()).settings)
        if run.kind == "check":  # its inputs are not among its settings
            self.validate_lengths(input=max(request.get_search_texts(run), key=len))
        # Steering is paced and may pause, so it would spend GPU time on waiting.
        is_large = request.model in LARGE_MODELS and run.kind != "steering"
        needs_gpu = not is_preview and (queue is self.training_queue or is_large)
        context = JobContext(store, control, self.executor if needs_gpu else None, is_preview)
        return queue.schedule_job(run_job(request, context), context)

    def get_store(self, request: gr.Request) -> RunStore:
        """Return the local user's store or, on a public server, that of the request's user."""
        if not self.is_public:
            return self.local_store
        secret = request.headers.get(USER_HEADER) or dict(request.cookies).get(USER_COOKIE)
        return self._get_owner_store(secret or request.session_hash)

    def get_shared_run(self, run_id: str) -> tuple[records.Run, RunStore]:
        """Return a run as its link shows it, even to its owner, and a store that can read it."""
        store = self._get_owner_store(None)
        return Library(store).get_run(run_id), store

    def _get_owner_store(self, secret: str | None) -> RunStore:
        owner = hashlib.sha256((secret or secrets.token_hex()).encode()).hexdigest()
        return RunStore(self.local_store.path, owner, QUOTA_BYTES)

    def share_run(self, run_id: str, request: gr.Request) -> None:
        """Let anyone who knows `run_id` read the run."""
        if self.has_ephemeral_storage:
            raise InputError(EPHEMERAL_STORAGE_MESSAGE)
        self.get_store(request).set_shared(run_id)


def render_share_link(run_id: str, request: gr.Request) -> str:
    page_url = urlsplit(request.headers.get("referer") or str(request.base_url))
    link = page_url._replace(query=f"{SHARE_PARAMETER}={run_id}", fragment="").geturl()
    text = "Anyone with this link sees the run, and its prompt, until you withdraw it in History."
    return render_status(text, "done", link=link)
