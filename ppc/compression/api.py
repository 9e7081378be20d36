"""Compress one text: the choice between one pass and chunks, and the public function."""

from collections.abc import Sequence
from dataclasses import replace

from ppc.compression.chunking import ChunkedTrainer, count_chunks
from ppc.compression.teacher import Teacher
from ppc.compression.trainer import (
    CompressionJob,
    CompressionTrainer,
    ProgressCallback,
    run_compression_job,
)
from ppc.config import CompressionConfig, resolve_n_and_form
from ppc.engine import Model
from ppc.errors import InputError
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_prompt


def create_compression_job(
    model: Model,
    text: str,
    config: CompressionConfig,
    corpus: str | None = None,
    start: SoftPrompt | None = None,
) -> CompressionJob:
    text = validate_prompt(text)
    config.validate_corpus(corpus)
    chunk_count = count_chunks(model, len(model.encode_prompt(text)), config)
    if start is not None:
        _validate_start(model, start, config, chunk_count)
        start = replace(start, source_text=text, ends_in_space=False, chunk_count=1, details=None)
    if chunk_count > 1:
        return ChunkedTrainer(model, text, config, chunk_count)
    return CompressionTrainer(Teacher.from_text(model, text, config, corpus), config, start)


def _validate_start(
    model: Model, start: SoftPrompt, config: CompressionConfig, chunk_count: int
) -> None:
    start.validate_model(model)
    if (start.form, start.n) != (config.form, config.n):
        raise InputError(
            f"start has form={start.form!r} and n={start.n}, but form={config.form!r} and "
            f"n={config.n} were requested. Omit form and n, or omit start."
        )
    if config.effort not in ("quick", "thorough"):
        raise InputError(
            f"effort={config.effort!r} cannot refine a soft prompt. Use quick or thorough."
        )
    if chunk_count > 1:
        raise InputError(
            f"start cannot be refined, because the prompt needs {chunk_count} chunks on "
            f"{model.name}. Omit start."
        )


def compress(
    model: Model,
    text: str,
    n: int | None = None,
    *,
    form: str | None = None,
    effort: str = "quick",
    steps: int | None = None,
    seed: int | None = 0,
    details: bool = False,
    messages: Sequence[str] = (),
    corpus: str | None = None,
    start: SoftPrompt | None = None,
    on_progress: ProgressCallback = None,
) -> SoftPrompt:
    """Compress the hard prompt `text` to `n` soft tokens.

    `n` defaults to 16, and `form` to "embedding", or to "deep" at `effort="instant"`, which does
    not measure fidelity. `start` is a soft prompt to refine: it sets both defaults, and the result
    is never worse than it. `on_progress` is called at each training step; returning True stops and
    keeps the best result. `details` also trains on reciting the prompt. `messages` are samples of
    what a chat model's users will send. `corpus` is the training text for `effort="paper"`.
    """
    if start is not None and not isinstance(start, SoftPrompt):
        raise InputError(f"start must be a SoftPrompt, not {type(start).__name__}.")
    config = CompressionConfig.create(
        *resolve_n_and_form(n, form, start), effort, steps, seed, details, messages
    )
    job = create_compression_job(model, text, config, corpus, start)
    return run_compression_job(job, on_progress)
