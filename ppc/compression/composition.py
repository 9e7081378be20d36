"""Combine soft prompts and text into one soft prompt."""

from collections.abc import Sequence

import torch

from ppc.compression.chunking import count_chunks
from ppc.compression.fidelity import measure_fidelity
from ppc.compression.operations import (
    ProgressCallback,
    compress_text,
    reject_paper_effort,
    run_compression,
)
from ppc.compression.sequences import CONTINUATION_LENGTH
from ppc.config import MAX_NEW_TOKENS, CompressionConfig
from ppc.engine import Model, PackedKV, extend_prefix
from ppc.errors import InputError
from ppc.progress import Progress, checkpoint, observe
from ppc.prompting.prompt_context import add_leading_space, ends_in_word
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_text

type Part = SoftPrompt | str


def compose(
    model: Model,
    parts: Sequence[Part],
    *,
    effort: str = "quick",
    steps: int | None = None,
    seed: int | None = 0,
    on_progress: ProgressCallback = None,
) -> SoftPrompt:
    """Combine soft prompts and text, in order. The fidelity is against the joined hard prompts.

    The result has as many tokens as `parts`. A soft prompt is valid only where it was trained, at
    the start. So one that is followed by text is only measured, and any other order of embeddings
    is trained further. Any other order with fitted keys is compressed again, in their form.
    """
    reject_paper_effort(effort, "compose")
    text, pieces = _join_parts(model, parts)
    forms = {piece.form for piece in pieces if isinstance(piece, SoftPrompt)}
    form = next(form for form in ("adaptive", "deep", "embedding") if form in forms)
    is_kept = not any(isinstance(piece, SoftPrompt) for piece in pieces[1:])
    n, is_untrained = count_composed_tokens(model, parts), is_kept and effort == "instant"
    config = CompressionConfig.create(n, form, "quick" if is_untrained else effort, steps, seed)
    with run_compression(on_progress):
        is_chunked = count_chunks(model, len(model.encode_prompt(text)), config) > 1
        if is_chunked or (form != "embedding" and not is_kept):
            return compress_text(model, text, config)
        start = _concatenate_pieces(model, text, pieces)
        if not is_kept:
            return compress_text(model, text, config, start)
        horizon = MAX_NEW_TOKENS if effort == "thorough" else CONTINUATION_LENGTH
        with observe(lambda _: checkpoint(Progress("checking"))):
            soft = measure_fidelity(model, start, horizon=horizon, seed=config.seed)
        checkpoint(Progress("checking", done=1, curve=[(0, soft.fidelity or 0)]))
        return soft


def count_composed_tokens(model: Model, parts: Sequence[Part]) -> int:
    """Return the n of the composition of `parts`."""
    pieces = _join_parts(model, parts)[1]
    return sum(piece.n if isinstance(piece, SoftPrompt) else len(piece) for piece in pieces)


def _join_parts(model: Model, parts: Sequence[Part]) -> tuple[str, list[SoftPrompt | list[int]]]:
    """Return the joined hard prompt, and `parts` with each text as its token ids."""
    if all(isinstance(part, str) for part in parts):
        raise InputError("parts must be a list with at least one soft prompt.")
    text = ""
    pieces: list[SoftPrompt | list[int]] = []
    for number, part in enumerate(parts, 1):
        if isinstance(part, SoftPrompt):
            part.validate_model(model)
            if not part.source_text:
                raise InputError(
                    f"Part {number} has no source_text, which a combination is trained on. "
                    "Use the copy that does."
                )
            pieces.append(part)
            text += add_leading_space(ends_in_word(text), part.source_text)
        elif addition := validate_text(f"combination's part {number}", part):
            addition = add_leading_space(ends_in_word(text), addition)
            pieces.append(model.encode_prompt(addition, is_mid_sequence=bool(text)))
            text += addition
    return text, pieces


def _concatenate_pieces(
    model: Model, text: str, pieces: Sequence[SoftPrompt | list[int]]
) -> SoftPrompt:
    """Return embeddings in any order, or fitted keys and then text, as one soft prompt."""
    first = pieces[0]
    if not isinstance(first, SoftPrompt) or first.form == "embedding":
        embeddings = [
            piece.tensors["embeddings"].to(model.device)
            if isinstance(piece, SoftPrompt)
            else model.embed_tokens(piece)
            for piece in pieces
        ]
        return SoftPrompt.from_embeddings(model, text, torch.cat(embeddings))
    token_ids = [token_id for piece in pieces if isinstance(piece, list) for token_id in piece]
    prefix = extend_prefix(model, first.build_prefix_cache(model), model.embed_tokens(token_ids))
    if not prefix.packed:
        return SoftPrompt.from_prefix_cache(model, text, prefix)
    layers, start = (
        map(prefix.unpack_layer, range(len(prefix.keys))),
        len(model.template_prefix_ids),
    )
    keys, values, biases = (
        torch.stack(tensors)[:, :, start:] for tensors in zip(*layers, strict=True)
    )
    is_slot = biases.isfinite()
    packed = PackedKV(keys[is_slot], values[is_slot], biases[is_slot], is_slot.sum(2))
    return SoftPrompt.from_packed_kv(model, text, packed, prefix.next_position, prefix.last_hidden)
