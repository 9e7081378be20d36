"""Contrastive conditioning, as in Wingate, Shoeybi and Sorensen (arXiv:2210.03162)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ppc.config import SamplingParams
from ppc.engine.sampling import TokenDistribution, apply_sampling_params
from ppc.steering.rule import SteeringRule


@dataclass(frozen=True)
class PaperRule(SteeringRule):
    """Samples P(token) * P(attribute | token) ** omega, with temperature and top-p applied last."""

    default_omega = 3.0

    def compute_distribution(
        self,
        base_log_probs: Tensor,
        toward_log_probs: Sequence[Tensor],
        away_log_probs: Sequence[Tensor],
        omegas: Tensor,
        sampling_params: SamplingParams,
    ) -> TokenDistribution:
        log_ratios = list(map(torch.sub, toward_log_probs, away_log_probs))
        biases = [omega * logsigmoid(each) for omega, each in zip(omegas, log_ratios, strict=True)]
        steered = TokenDistribution(sum(biases, base_log_probs))
        if self.protection:
            steered = self.protection.restore_terms(
                steered, base_log_probs, base_log_probs, log_ratios, biases, omegas
            )
        return apply_sampling_params(steered.scores, sampling_params)
