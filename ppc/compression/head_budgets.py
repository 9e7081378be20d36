"""Divide a soft prompt's slots among the attention heads.

A few heads copy tokens from the prompt and need most of its keys, while most need a handful. Each
key has a gain: the error that its head makes without it, times that head's effect on the model's
predictions. The keys with the largest gains get the slots.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppc.compression.head_fit import compute_covariance, split_slots

COMPARED_KEY_COUNT = 512  # a key is redundant if it is near one of this many better keys
MIN_VALUE_ENERGY = 0.1  # a key with the mean value still draws attention from the others


def compute_key_gains(slots: Tensor, importance: Tensor, queries: Tensor) -> Tensor:
    """Return [heads, tokens]: about how much each of `slots` lowers its head's error."""
    keys, values, _ = split_slots(slots)
    gains = importance * (values.square().mean(2) + MIN_VALUE_ENERGY)
    ranks = torch.arange(keys.shape[1], device=keys.device)
    worse_key_bias = torch.where(ranks[:, None] > ranks[:COMPARED_KEY_COUNT], 0, torch.inf)
    for head, covariance in enumerate(compute_covariance(queries)):
        order = gains[head].argsort(descending=True)
        ranked = keys[head, order]
        projected = ranked @ covariance
        norms = (projected * ranked).sum(1)
        offsets = worse_key_bias + norms[:COMPARED_KEY_COUNT]
        nearest = offsets.addmm_(projected, ranked[:COMPARED_KEY_COUNT].T, alpha=-2).amin(1) + norms
        gains[head, order] *= 1 - (-nearest.clamp(min=1e-6)).exp()
    return gains


def calibrate_gains(gains: Tensor, errors: Tensor, sizes: list[int]) -> Tensor:
    """Return the gain of each head's second, third, ... slot, in descending order.

    The keys' `gains` are scaled to add up to the `errors` [heads, sizes] that were measured.
    """
    drops = (errors - pad(errors[:, 1:], (0, 1))).clamp(min=1e-30)
    segments = gains.sort(descending=True).values.add_(1e-20).tensor_split(sizes, 1)[1:]
    scaled = [
        each / each.sum(1, keepdim=True) * drop[:, None]
        for each, drop in zip(segments, drops.T, strict=True)
    ]
    return torch.cat(scaled, 1).flip(1).cummax(1).values.flip(1)  # a slot needs the earlier ones


def allocate_budgets(slot_gains: Tensor, n: int) -> Tensor:
    """Give each head one slot, and the rest of n for each head to the largest `slot_gains`."""
    head_count, length = slot_gains.shape
    selected = slot_gains.flatten().topk((n - 1) * head_count, sorted=False).indices
    return 1 + torch.bincount(selected // length, minlength=head_count)
