"""Shift a prefix to other positions, which only rotary position embeddings (RoPE) allow."""

from dataclasses import replace
from inspect import getmodule

import torch
from torch import Tensor

from ppc.engine.model import Model
from ppc.engine.prefix_cache import PrefixCache, run_forward

PROBE_SHIFT, MAX_RELATIVE_ERROR = 7, 0.02


def shift_rope_positions(
    model: Model, prefix: PrefixCache, next_position: int
) -> PrefixCache | None:
    """Return the equivalent of `prefix` for text at `next_position`, or None without RoPE."""
    if not supports_rope_shift(model):
        return None
    shift, packed = next_position - prefix.next_position, prefix.packed
    if packed:
        packed = replace(packed, keys=_rotate_keys(model, packed.keys[None, None], shift)[0, 0])
    keys = _rotate_keys(model, prefix.keys, shift)
    return replace(prefix, keys=keys, next_position=next_position, packed=packed)


@torch.no_grad()
def supports_rope_shift(model: Model) -> bool:
    """Return whether rotating a token's keys gives its keys at a later position, in every layer."""
    if not hasattr(model.backbone, "rotary_emb"):
        return False
    embeddings = model.embed_tokens([[model.bos_token_id]] * 2)
    offsets = torch.tensor([[0], [PROBE_SHIFT]], device=model.device)
    keys, expected = torch.stack(run_forward(model, None, embeddings, offsets).keys, 1).float()
    try:
        error = (_rotate_keys(model, keys, PROBE_SHIFT) - expected).flatten(1).norm(dim=1)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return bool((error < MAX_RELATIVE_ERROR * expected.flatten(1).norm(dim=1)).all())


def _rotate_keys(model: Model, keys: Tensor, shift: int) -> Tensor:
    """Use the model's own rotation, since families pair the dimensions of a head differently."""
    cos, sin = model.backbone.rotary_emb(keys, torch.tensor([[shift]], device=model.device))
    magnitude = cos.hypot(sin)  # some families scale as they rotate; `keys` are already scaled
    rotate = getmodule(model.backbone).apply_rotary_pos_emb  # type: ignore[union-attr]
    return rotate(keys, keys, cos / magnitude, sin / magnitude)[1]
