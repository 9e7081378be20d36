"""Steering within the base model's nucleus, at the likelihood of unsteered sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ppc.config import SamplingParams
from ppc.engine import Model
from ppc.engine.sampling import (
    SortedLogProbs,
    TokenDistribution,
    apply_temperature,
    apply_threshold,
)
from ppc.steering.pair import Steering
from ppc.steering.protection import TermProtection, compute_rejection
from ppc.steering.rule import SteeringRule

MAX_WIDENING = 0.8  # the fraction of the mass beyond top_p that a large omega admits
HALF_WIDENING_OMEGA = 3.0
FULL_STRENGTH_MASS = 0.25  # where steering removes less of the mass, it widens in proportion
FALLBACK_CANDIDATE_COUNT = 32  # admitted where the pairs reject most of the nucleus
# Sharpening must not favour the likeliest token, or it would undo steering where the model is
# about to repeat an insult.
LOG_PROB_CEILING = -2.2
LIKELIHOOD_MARGIN = 0.24  # nats at full widening; offsets the steps at which sharpening saturates
REJECTED_MASS_RANGE = 0.015, 0.06  # over which the cap rises from min_cap
SHARPENING_GRID = (0.0, 0.3, 1.1, 3.0)  # finer near 0, where most solutions are


@dataclass(frozen=True)
class FluentRule(SteeringRule):
    """Reweights the base nucleus, then sharpens it until it is as likely as unsteered text.

    The nucleus widens with omega and with the mass that steering removes. So an alternative exists
    where all of it is toxic, and nothing changes where the pairs accept every candidate.
    """

    caps: tuple[tuple[float | None, float], ...]  # each pair's `min_cap` and `cap`

    @classmethod
    def from_pairs(cls, model: Model, pairs: Sequence[Steering]) -> Self:
        caps = tuple((pair.min_cap, pair.cap) for pair in pairs)
        return cls(TermProtection.from_pairs(model, pairs), caps)

    def compute_distribution(
        self,
        base_log_probs: Tensor,
        toward_log_probs: Sequence[Tensor],
        away_log_probs: Sequence[Tensor],
        omegas: Tensor,
        sampling_params: SamplingParams,
    ) -> TokenDistribution:
        top_p, temperature, omega = sampling_params.top_p, sampling_params.temperature, omegas.sum()
        # Below temperature 1 the nucleus shrinks to one token, which no reweighting could replace.
        candidate_temperature = max(temperature, 1)
        sorted_log_probs = SortedLogProbs(base_log_probs)

        def find_wide_threshold(widening: Tensor) -> Tensor:
            wide_top_p = top_p + (1 - top_p) * widening if top_p < 1 else top_p
            return sorted_log_probs.find_threshold(wide_top_p, candidate_temperature)

        max_widening = MAX_WIDENING * omega / (omega + HALF_WIDENING_OMEGA)
        fallback_thresholds = sorted_log_probs.find_rank_threshold(FALLBACK_CANDIDATE_COUNT)
        candidates = apply_threshold(
            base_log_probs, find_wide_threshold(max_widening).minimum(fallback_thresholds)
        )
        select, base = candidates.select_candidates, candidates.scores
        log_ratios = list(
            map(torch.sub, map(select, toward_log_probs), map(select, away_log_probs))
        )
        base_probs = base.exp()
        if self.protection:
            is_protected = select(self.protection.get_mask(base_log_probs))
            base_probs.masked_fill_(is_protected, 0)
        biases = [
            logsigmoid(ratios)
            .sub_(_compute_log_cap(base_probs, ratios, *caps))
            .clamp_(max=0)
            .mul_(pair_omega)
            for ratios, caps, pair_omega in zip(log_ratios, self.caps, omegas, strict=True)
        ]
        bias = reduce(torch.add, biases)

        unsteered_thresholds = sorted_log_probs.find_threshold(top_p, temperature)
        unsteered_scores = apply_temperature(base, temperature)
        unsteered_scores = unsteered_scores.masked_fill(base < unsteered_thresholds, -torch.inf)
        unsteered_probs = unsteered_scores.softmax(-1)
        removed_probs = bias.expm1().mul_(unsteered_probs)
        if self.protection:
            removed_probs.masked_fill_(is_protected, 0)
        strength = (removed_probs.sum(-1, keepdim=True) / -FULL_STRENGTH_MASS).clamp_(max=1)
        widening = max_widening * strength
        thresholds = find_wide_threshold(widening)
        if temperature < 1:
            thresholds = unsteered_thresholds.lerp(thresholds, strength)
        rejection = compute_rejection(reduce(torch.minimum, log_ratios))
        rejected_mass = rejection.mul_(unsteered_probs).sum(-1, keepdim=True) * strength
        thresholds = fallback_thresholds.minimum(thresholds).where(rejected_mass > 0.5, thresholds)
        scores = (base + bias).masked_fill_(base < thresholds, -torch.inf)

        prior, target_probs = base_log_probs, unsteered_probs
        if temperature > 1:
            prior = (base_log_probs / temperature).log_softmax(-1)
        elif temperature < 1:
            is_outside = base < sorted_log_probs.find_threshold(top_p, 1)
            target_probs = base.masked_fill(is_outside, -torch.inf).softmax(-1)
        likelihoods = select(prior).clamp(max=LOG_PROB_CEILING)
        target = (target_probs * likelihoods).sum(-1, keepdim=True) + LIKELIHOOD_MARGIN * widening
        candidate_scores = apply_temperature(scores, candidate_temperature)
        sharpening = _solve_sharpening(candidate_scores, likelihoods - target) * strength.sign()
        scores = apply_temperature(scores, temperature).addcmul(sharpening, likelihoods)
        steered = TokenDistribution(scores, candidates.token_ids)
        if not self.protection:
            return steered
        return self.protection.restore_terms(
            steered, unsteered_scores, base_log_probs, log_ratios, biases, omegas, temperature
        )


def _compute_log_cap(
    base_probs: Tensor, log_ratios: Tensor, min_cap: float | None, cap: float
) -> Tensor | float:
    """Return each row's log cap, which rises with the base mass that the pair rejects."""
    if min_cap is None:
        return math.log(cap)
    low, high = map(math.log, REJECTED_MASS_RANGE)
    rejected_mass = compute_rejection(log_ratios).mul_(base_probs).sum(-1, keepdim=True)
    fraction = ((rejected_mass.log() - low) / (high - low)).clamp_(0, 1)
    return (min_cap + (cap - min_cap) * fraction).log_()


def _solve_sharpening(scores: Tensor, centered_log_probs: Tensor) -> Tensor:
    """Return [batch, 1]: the least beta at which `centered_log_probs` has an expectation of 0.

    The distribution is softmax(scores + beta * centered_log_probs).
    The log ratio of the mean's positive and negative parts is nearly linear in beta, so linear
    interpolation on a coarse grid finds the root without iterating.
    """
    grid = _get_sharpening_grid(scores.device)
    terms = (
        scores[:, None]
        .addcmul(grid[:, None], centered_log_probs[:, None])
        .softmax(-1)
        .mul_(centered_log_probs[:, None])
    )
    mean, mean_magnitude = terms.sum(-1), torch.linalg.vector_norm(terms, 1, -1)
    log_ratios = (mean / (mean_magnitude + 1e-20)).clamp_(-1 + 1e-6, 1 - 1e-6).atanh_()
    fractions = (-log_ratios[:, :-1] / log_ratios.diff().clamp_(min=1e-9)).clamp_(0, 1)
    return (fractions * grid.diff()).sum(-1, keepdim=True)


@cache
def _get_sharpening_grid(device: torch.device) -> Tensor:
    return torch.tensor(SHARPENING_GRID, device=device)
