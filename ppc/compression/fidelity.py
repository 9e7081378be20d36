"""Fidelity = 1 - KL(hard || soft) / KL(hard || no prompt), on held-out continuations."""

import hashlib
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import pairwise, starmap

import torch
from torch import Tensor

from ppc.compression.detail_probes import probe_details
from ppc.compression.distillation import (
    DistillationBatch,
    build_sampled_softmax,
    compute_token_losses,
)
from ppc.compression.sequences import CONTINUATION_LENGTH, sample_rows
from ppc.compression.teacher import Teacher
from ppc.config import MAX_NEW_TOKENS, resolve_seed
from ppc.engine import Model, PrefixCache, prefill_prompt, translate_oom_errors
from ppc.errors import InputError
from ppc.progress import checkpoint
from ppc.prompting.soft_prompt import SoftPrompt

SAMPLE_COUNTS = (8, 16, 32, 64, 96, 128, 192, 256)  # the interval is checked at each of these
LONG_SAMPLE_COUNT, MAX_RIVAL_SAMPLE_COUNT = 4, 32
MAX_MARGIN = 0.03
MIN_RELATIVE_DEVIATION = 0.75  # a few samples hold most of the loss, and a small set can lack them
UNIFORM_RATIO = 0.125  # of the sampled softmax, for tokens that only a student predicts


def get_held_out_batches(teacher: Teacher, indices: range, length: int) -> list[DistillationBatch]:
    """Return the held-out samples with these `indices`, each of `length` tokens."""

    def sample() -> list[DistillationBatch]:
        model, turns = teacher.model, teacher.get_turns(indices, is_held_out=True)
        generator = teacher.create_generator(f"held out {indices} {length}")
        samples = sample_rows(model, teacher.prefix, turns, length, generator)
        # Fidelity starts at the second token of a continuation or a reply.
        for turn, row in zip(turns, samples.rows, strict=True):
            row[len(turn)] = row[len(turn)][0], 0
        frequencies = samples.token_frequencies + UNIFORM_RATIO / model.vocab_size
        frequencies[teacher.token_ids] = 1
        return teacher.label_rows(
            samples.rows, build_sampled_softmax(model, frequencies, generator)
        )

    return teacher.memoize(("held_out", indices, length), sample)


def compute_row_losses(
    model: Model, prefix: PrefixCache, batches: list[DistillationBatch]
) -> Tensor:
    """Return the weighted sum of KL(teacher || `prefix`) along each row of `batches`."""
    sums = []
    for batch in batches:
        sums.append(compute_token_losses(model, prefix, batch).sum(1).cpu())
        checkpoint()
    if not (losses := torch.cat(sums)).isfinite().all():
        raise InputError("The model produced a NaN or infinite logit; its weights are damaged.")
    return losses


def compute_held_out_kls(
    teacher: Teacher,
    prompt: SoftPrompt | list[int],
    sample_count: int | None = None,
    length: int = CONTINUATION_LENGTH,
) -> Tensor:
    """Return each sample's KL after a soft prompt or token ids. The default count is the least."""
    model, sample_count = teacher.model, sample_count or SAMPLE_COUNTS[0]
    identity = _hash_tensors(prompt) if isinstance(prompt, SoftPrompt) else tuple(prompt)

    def compute_kls(indices: range) -> Tensor:
        batches = get_held_out_batches(teacher, indices, length)
        if isinstance(prompt, SoftPrompt):
            return compute_row_losses(model, prompt.build_prefix_cache(model), batches)
        return compute_row_losses(model, prefill_prompt(model, prompt), batches)

    bounds = [0, *(count for count in SAMPLE_COUNTS if count < sample_count), sample_count]
    parts = [
        teacher.memoize(("kls", identity, indices, length), partial(compute_kls, indices))
        for indices in starmap(range, pairwise(bounds))
    ]
    return torch.cat(parts)


def _hash_tensors(soft: SoftPrompt) -> Hashable:
    """Return a key that is equal for soft prompts that differ only in their figures."""
    digests = (hashlib.sha256(tensor.numpy().data).digest() for tensor in soft.tensors.values())
    return soft.placement, soft.next_position, *digests


def compute_fidelity(kls: Tensor, no_prompt_kls: Tensor) -> tuple[float, float]:
    """Return the fidelity of some samples, and half the width of its 95% interval."""
    scale = no_prompt_kls.mean().clamp(min=1e-7)
    loss = (kls.mean() / scale).item()
    deviation = ((kls - loss * no_prompt_kls) / scale).std().item()  # by the delta method
    t_quantile = 1.96 + 2.8 / (len(kls) - 1)  # Student's, to within 0.03 from 8 samples up
    return 1 - loss, t_quantile * max(deviation, MIN_RELATIVE_DEVIATION * loss) / len(kls) ** 0.5


def estimate_fidelity(
    teacher: Teacher,
    prompt: SoftPrompt | list[int],
    sample_count: int | None = None,
    length: int = CONTINUATION_LENGTH,
) -> float:
    kls = (compute_held_out_kls(teacher, each, sample_count, length) for each in (prompt, []))
    return compute_fidelity(*kls)[0]


def attach_fidelities(teacher: Teacher, soft: SoftPrompt, horizon: int) -> SoftPrompt:
    """Return `soft` with its fidelity, sampled until it is within MAX_MARGIN, and its rivals'.

    Each checkpoint with a SoftPrompt has the figures so far, and ends the sampling if it is True.
    """
    length = soft.n + teacher.model.bos_count
    last_ids, first_ids = teacher.get_truncated_ids(length), teacher.token_ids[:length]
    for count in SAMPLE_COUNTS:
        no_prompt_kls = compute_held_out_kls(teacher, [], count)
        kls = compute_held_out_kls(teacher, soft, count)
        fidelity, margin = compute_fidelity(kls, no_prompt_kls)
        checkpoint(soft := replace(soft, fidelity=fidelity, fidelity_margin=margin))
        rival_count = min(count, MAX_RIVAL_SAMPLE_COUNT)
        soft = replace(
            soft,
            truncation_fidelity=estimate_fidelity(teacher, last_ids, rival_count),
            leading_fidelity=estimate_fidelity(teacher, first_ids, rival_count),
            long_fidelity=None,
        )
        if (is_stopped := checkpoint(soft)) or margin <= MAX_MARGIN:
            break
    if horizon == CONTINUATION_LENGTH or is_stopped:
        return soft
    turns = teacher.get_turns(range(LONG_SAMPLE_COUNT), is_held_out=True)
    if max(map(len, turns)) + horizon > teacher.free_length:
        return soft
    return replace(soft, long_fidelity=estimate_fidelity(teacher, soft, len(turns), horizon))


@translate_oom_errors()
def measure_fidelity(
    model: Model, soft: SoftPrompt, *, horizon: int = MAX_NEW_TOKENS, seed: int | None = 0
) -> SoftPrompt:
    """Return `soft` with `details`, `fidelity` and its margin, and the fidelities of its rivals.

    They are measured on samples that no compression trains on. `horizon=64` is several times
    faster, and leaves `long_fidelity` as None.
    """
    if not soft.source_text:
        raise InputError("soft must be a SoftPrompt with its source_text, to measure against.")
    if horizon not in (CONTINUATION_LENGTH, MAX_NEW_TOKENS):
        raise InputError(f"horizon={horizon!r:.40} is not supported. Use 64 or 256.")
    if soft.chunk_count > 1:
        raise InputError(
            f"The source text of soft has {soft.chunk_count} chunks, and {model.name} cannot "
            "read it whole. Compress it at quick effort, which measures each chunk."
        )
    soft.validate_model(model)
    teacher = Teacher.from_text(model, soft.source_text, resolve_seed(seed))
    checkpoint(soft := replace(soft, details=probe_details(model, soft)))
    return attach_fidelities(teacher, soft, horizon)
