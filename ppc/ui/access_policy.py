"""Who owns a run, and which limits apply. Loopback has one user; any other server is public."""

import hashlib
import os
import secrets
from dataclasses import dataclass, field

import gradio as gr

from ppc.config import DEFAULT_MODEL, get_default_model_name, is_zero_gpu
from ppc.jobs.job import Job
from ppc.jobs.limits import LARGE_MODELS, PUBLIC_EFFORTS, Limits
from ppc.jobs.runner import JobRunner
from ppc.storage.run_store import RunStore

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLIC_MODELS = (
    DEFAULT_MODEL,
    "distilbert/distilgpt2",
    "openai-community/gpt2-medium",
    CHAT_MODEL,
)
QUOTA_BYTES = 100_000_000  # for each user of a public server
USER_HEADER, USER_COOKIE = "x-ppc-visitor", "ppc_visitor"  # set by static/visitor.js


def is_tunnel_enabled() -> bool:
    return os.environ.get("GRADIO_SHARE", "").lower() == "true"


def has_mounted_storage() -> bool:
    """A Space's disk is erased on restart, unless PPC_DB names a file on a mounted volume."""
    return "SPACE_ID" in os.environ and bool(os.environ.get("PPC_DB"))


def _is_public_server() -> bool:
    address = os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1")
    is_loopback = address in ("127.0.0.1", "localhost", "[::1]")
    return "SPACE_ID" in os.environ or is_tunnel_enabled() or not is_loopback


@dataclass(frozen=True)
class AccessPolicy:
    is_public: bool = field(default_factory=_is_public_server)
    local_store: RunStore = field(default_factory=RunStore)
    default_model: str = field(default_factory=get_default_model_name)
    runner: JobRunner = field(default_factory=JobRunner)

    @property
    def can_share(self) -> bool:
        return "SPACE_ID" not in os.environ or has_mounted_storage()

    @property
    def efforts(self) -> list[str]:
        return [*PUBLIC_EFFORTS] if self.is_public else [*PUBLIC_EFFORTS, "thorough"]

    @property
    def model_names(self) -> list[str]:
        public_large_models = LARGE_MODELS[:1] if is_zero_gpu() else ()
        large_models = public_large_models if self.is_public else LARGE_MODELS
        return list(dict.fromkeys([self.default_model, *PUBLIC_MODELS, *large_models]))

    def create_job(self, request: gr.Request) -> Job:
        """Return a job with the store and the limits of the request's user."""
        job = Job(self.get_store(request), Limits(self.is_public, self.model_names))
        if is_zero_gpu():
            from ppc.jobs.zero_gpu import run_in_worker  # only ZeroGPU has the `spaces` package

            job.run_in_worker = run_in_worker
        return job

    def get_store(self, request: gr.Request) -> RunStore:
        """Return the local user's store or, on a public server, that of the request's user."""
        if not self.is_public:
            return self.local_store
        secret = request.headers.get(USER_HEADER) or dict(request.cookies).get(USER_COOKIE)
        return self.get_owner_store(secret or request.session_hash)

    def get_owner_store(self, secret: str | None) -> RunStore:
        """Without `secret`, the store owns nothing, and reads only the shared runs."""
        owner = hashlib.sha256((secret or secrets.token_hex()).encode()).hexdigest()
        return RunStore(self.local_store.path, owner, QUOTA_BYTES)
