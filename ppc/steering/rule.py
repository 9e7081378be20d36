"""The interface of a steering rule, and the rule of Wingate et al. (arXiv:2210.03162)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ppc.config import SamplingParams
from ppc.engine import Model
from ppc.engine.sampling import TokenDistribution, apply_sampling_params
from ppc.steering.pair import Steering
from ppc.steering.protection import TermProtection

MIN_LOG_PROB = -1e4  # replaces -inf, which a rule cannot multiply by 0


@dataclass(frozen=True)
class SteeringRule:
    """A rule's parameters. Equal rules share a CUDA graph. RULE_CLASSES lists the subclasses."""

    protection: TermProtection | None

    @classmethod
    def from_pairs(cls, model: Model, pairs: Sequence[Steering]) -> Self:
        """Return the rule for steering `model` with `pairs`."""
        return cls(TermProtection.from_pairs(model, pairs))

    def compute_distribution(
        self,
        base_log_probs: Tensor,
        toward_log_probs: Sequence[Tensor],
        away_log_probs: Sequence[Tensor],
        omegas: Tensor,
        sampling_params: SamplingParams,
    ) -> TokenDistribution:
        """Return the distribution to sample, after temperature and top-p.

        Log-probabilities are [batch, vocab_size], with one toward and one away tensor for each
        element of `omegas`. If all omegas are 0, the result is exactly the unsteered distribution.
        This runs inside a CUDA graph, so it must not read tensor values on the host.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class PaperRule(SteeringRule):
    """Samples P(token) * P(attribute | token) ** omega, with temperature and top-p applied last."""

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


def compute_attribute_log_probs(toward_log_probs: Tensor, away_log_probs: Tensor) -> Tensor:
    """Return log P(attribute | token), by Bayes' rule with equal priors."""
    return logsigmoid(toward_log_probs - away_log_probs)


def resize_log_probs(log_probs: Tensor, vocab_size: int) -> Tensor:
    """Return [batch, vocab_size]. Models with one tokenizer may pad their logits differently."""
    if log_probs.shape[1] == vocab_size:
        return log_probs
    return pad(log_probs, (0, vocab_size - log_probs.shape[1]), value=MIN_LOG_PROB).log_softmax(-1)
