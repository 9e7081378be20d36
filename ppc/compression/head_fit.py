"""Fit a group of heads' slots to the recorded outputs: in closed form first, and then by Adam.

Slots are [heads, length, 2 * head_dim + 1]: a key, a standardized value and a bias for the score.
The first of them are a chat template's prefix, which is not trained.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ppc.compression.attention_targets import AttentionTargets
from ppc.engine.attention import apply_softcap

PADDING_BIAS = -1e4  # finite, so that a query with no other key has no NaN
MAX_LOG_MASS_GAP, MIN_LOG_MASS_GAP = 8, -2
KEY_RIDGE_PENALTY = 0.01  # relative to the mean eigenvalue of the queries' second moment
VALUE_RIDGE_PENALTY = 1e-4


@dataclass(frozen=True)
class HeadLayout:
    """What all heads of one compression have in common."""

    frozen_count: int  # the chat template's slots
    softcap: float | None
    has_biases: bool  # the deep form's file has none


def join_slots(keys: Tensor, values: Tensor, biases: Tensor) -> Tensor:
    return torch.cat([keys, values, biases[..., None]], -1)


def split_slots(slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = slots[..., :-1].chunk(2, -1)
    return keys, values, slots[..., -1]


def compute_scores(slots: Tensor, queries: Tensor, softcap: float | None) -> Tensor:
    keys, _, biases = split_slots(slots)
    return apply_softcap(queries @ keys.mT, softcap).add_(biases[:, None])


def compute_outputs(
    slots: Tensor, targets: AttentionTargets, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Return the student's attention weights [heads, queries, length] and its outputs."""
    return targets.attend(compute_scores(slots, targets.queries, softcap), split_slots(slots)[1])


def compute_covariance(queries: Tensor) -> Tensor:
    """Return the metric in which the distance of two keys is their score difference's variance."""
    centred = queries - queries.mean(1, keepdim=True)
    return centred.mT @ centred / queries.shape[1]


class SlotMerger:
    """Merges the slots `hard` of some heads into fewer, around the keys with the largest gains."""

    def __init__(
        self,
        hard: Tensor,
        gains: Tensor,
        importance: Tensor,
        targets: AttentionTargets,
        layout: HeadLayout,
    ) -> None:
        self._frozen, slots = hard.tensor_split([layout.frozen_count], 1)
        self._keys, self._values, _ = split_slots(slots)
        self._gains, self._importance = gains, importance[:, None, layout.frozen_count :].sqrt()
        self._targets, self._layout = targets, layout
        self._covariance = compute_covariance(targets.queries)
        scores = compute_scores(hard, targets.queries, layout.softcap)
        weights = torch.cat([scores, targets.local_logsumexp], 2).softmax(2)
        peaks = scores.amax(2, keepdim=True).maximum(targets.local_logsumexp)
        self._logsumexp = (peaks - weights.amax(2, keepdim=True).log()).mT
        self._weights = weights[..., layout.frozen_count : -1].mT  # [heads, keys, queries]

    def merge(self, budgets: Tensor, length: int) -> Tensor:
        """Return each head's `budgets` slots in position order, padded to `length`.

        A cluster's mean key draws less attention than the cluster does. The gap becomes its bias
        or, in a form without biases, is regressed on the queries and added to the key.
        """
        queries, last_index = self._targets.queries, self._keys.shape[1] - 1
        is_padding = torch.arange(length, device=budgets.device) >= budgets[:, None]
        seeds = self._gains.topk(length).indices.masked_fill(is_padding, last_index).sort().values
        seed_keys = self._keys.take_along_dim(seeds[..., None], 1)
        projected = seed_keys @ self._covariance
        norms = (projected * seed_keys).sum(2).masked_fill(is_padding, torch.inf)
        distances = torch.baddbmm(norms[:, None], self._keys, projected.mT, alpha=-2)
        members = torch.zeros_like(distances).scatter_(2, distances.argmin(2, keepdim=True), 1.0).mT
        shares = members * self._importance + 1e-20
        shares /= shares.sum(2, keepdim=True)
        keys, values, masses = (
            shares @ self._keys,
            shares @ self._values,
            members @ self._weights + 1e-30,
        )
        scores = apply_softcap(keys @ queries.mT, self._layout.softcap)
        gaps = (masses.log() + self._logsumexp - scores).clamp(MIN_LOG_MASS_GAP, MAX_LOG_MASS_GAP)
        biases = (gaps * masses).sum(2) / masses.sum(2)
        if not self._layout.has_biases:
            gram = queries.mT @ queries
            diagonal = gram.diagonal(dim1=1, dim2=2)
            diagonal += KEY_RIDGE_PENALTY * diagonal.mean(1, keepdim=True) + 1e-12
            keys = keys + torch.linalg.solve(gram, (gaps.clamp(min=0) @ queries).mT).mT
            biases = torch.zeros_like(biases)
        merged = join_slots(keys, values, biases.masked_fill(is_padding, PADDING_BIAS))
        return torch.cat([self._frozen, merged], 1)

    def measure_error(self, size: int) -> Tensor:
        """Return each head's mean squared error with `size` slots, whose values are regressed."""
        slots = self.merge(self._gains.new_full((len(self._gains),), size), size)
        return regress_values(slots, self._targets, self._layout, VALUE_RIDGE_PENALTY)[1]


def regress_values(
    slots: Tensor, targets: AttentionTargets, layout: HeadLayout, penalty: float
) -> tuple[Tensor, Tensor]:
    """Return the ridge solution's change to the trained values, and each head's error after it."""
    weights, outputs = compute_outputs(slots, targets, layout.softcap)
    weights, residuals = weights[..., layout.frozen_count :], targets.outputs - outputs
    gram = weights.mT @ weights
    gram.diagonal(dim1=1, dim2=2).add_(penalty * weights.shape[1])
    shifts = torch.linalg.solve(gram, weights.mT @ residuals)
    return shifts, residuals.baddbmm_(weights, shifts, alpha=-1).square_().mean((1, 2))


def compute_gradient(slots: Tensor, targets: AttentionTargets, layout: HeadLayout) -> Tensor:
    """Return the gradient of half the squared error. ZeroGPU's main process forbids autograd."""
    (keys, values, _), queries = split_slots(slots), targets.queries
    weights, outputs = compute_outputs(slots, targets, layout.softcap)
    errors = outputs - targets.outputs
    baselines = torch.linalg.vecdot(errors, outputs)[..., None]
    score_gradient = torch.baddbmm(baselines, errors, values.mT, beta=-1).mul_(weights)
    bias_gradient = score_gradient.sum(1)
    if layout.softcap:
        score_gradient *= 1 - (queries @ keys.mT / layout.softcap).tanh().square()
    gradient = join_slots(score_gradient.mT @ queries, weights.mT @ errors, bias_gradient)
    gradient[:, : layout.frozen_count] = 0
    return gradient
