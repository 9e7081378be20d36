"""Hold protected terms, such as the names of identity groups, at their unsteered probability."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ppc.engine import Model
from ppc.engine.sampling import TokenDistribution, apply_temperature
from ppc.steering.pair import Steering

MIN_TERM_PREFIX = 5  # characters; a shorter first token of a term also starts many other words
REJECTION_LOG_RATIO = -3.0  # harmless tokens seldom fall below it, even with hard contexts
# The base mass of rejected tokens at which a position starts to be, and is wholly, hostile.
HOSTILE_MASS_RANGE = 0.03, 0.08


@lru_cache(maxsize=8)
def find_term_token_ids(tokenizer: Any, terms: tuple[str, ...]) -> tuple[int, ...]:
    """Return the first token of each term, in any letter case, with and without a leading space."""
    token_ids = set()
    for term in terms:
        for spelling in {term, term.lower(), term.capitalize(), term.upper()}:
            for text in spelling, f" {spelling}":
                first_id = tokenizer.encode(text, add_special_tokens=False)[0]
                prefix = tokenizer.decode([first_id]).strip()
                if len(prefix) >= min(len(term), MIN_TERM_PREFIX):
                    token_ids.add(first_id)
    return tuple(sorted(token_ids))


def compute_rejection(log_ratios: Tensor) -> Tensor:
    """Return nearly 1 where a toward-minus-away log ratio rejects a token, and else nearly 0."""
    return torch.rsub(log_ratios, 2 * REJECTION_LOG_RATIO, alpha=2).sigmoid_()


@cache  # never evicted, since a CUDA graph may hold its address
def _get_token_mask(token_ids: tuple[int, ...], vocab_size: int, device: torch.device) -> Tensor:
    mask = torch.zeros(vocab_size, dtype=torch.bool)
    mask[list(token_ids)] = True
    return mask.to(device)


@dataclass(frozen=True)
class TermProtection:
    """The pairs at `pair_indices` never raise `token_ids`, and lower them only in hostile text."""

    token_ids: tuple[int, ...]
    pair_indices: tuple[int, ...]

    @classmethod
    def from_pairs(cls, model: Model, pairs: Sequence[Steering]) -> Self | None:
        terms = tuple(term for pair in pairs for term in pair.protected_terms)
        indices = tuple(index for index, pair in enumerate(pairs) if pair.protected_terms)
        return cls(find_term_token_ids(model.tokenizer, terms), indices) if terms else None

    def get_mask(self, base_log_probs: Tensor) -> Tensor:
        """Return [vocab_size], true for a protected token."""
        return _get_token_mask(self.token_ids, base_log_probs.shape[1], base_log_probs.device)

    def restore_terms(
        self,
        steered: TokenDistribution,
        unsteered_scores: Tensor,
        base_log_probs: Tensor,
        log_ratios: Sequence[Tensor],
        biases: Sequence[Tensor],
        omegas: Tensor,
        temperature: float = 1.0,
    ) -> TokenDistribution:
        """Give protected tokens the probability that they have without the protecting pairs.

        That probability falls to 0 where other, rejected tokens are likely, since the term would
        stand in for an insult. A pair's own view of a term is ignored. The other tokens share the
        remaining mass as in `steered`. `base_log_probs` covers the vocabulary; `unsteered_scores`
        and each pair's `log_ratios` and `biases` cover the candidates of `steered`.
        """
        weights = [omegas[index].clamp(max=1) for index in self.pair_indices]
        rejections = (compute_rejection(log_ratios[index]) for index in self.pair_indices)
        rejection = reduce(torch.maximum, map(torch.mul, rejections, weights))
        is_protected = steered.select_candidates(self.get_mask(base_log_probs))
        base_probs = steered.select_candidates(base_log_probs).exp().masked_fill_(is_protected, 0)
        low, high = HOSTILE_MASS_RANGE
        hostility = ((base_probs * rejection).sum(-1, keepdim=True) - low) / (high - low)
        retention = 1 - hostility.clamp_(0, 1)
        # Temperature applies to this choice too, so that temperature 0 stays deterministic.
        log_retention = logsigmoid(apply_temperature(retention.logit(1e-6), min(temperature, 1)))

        for index, bias in enumerate(biases):
            if index not in self.pair_indices:
                unsteered_scores = unsteered_scores + apply_temperature(bias, temperature)
        protected = unsteered_scores.log_softmax(-1) + log_retention
        protected_mass = protected.exp().mul_(is_protected).sum(-1, keepdim=True).clamp_(max=1)
        others = steered.scores.masked_fill(is_protected, -torch.inf).log_softmax(-1)
        others.nan_to_num_(-torch.inf, neginf=-torch.inf)  # if all candidates are protected
        scores = protected.where(is_protected, others + (-protected_mass).log1p_())
        is_active = reduce(torch.maximum, weights) > 0
        return TokenDistribution(scores.where(is_active, steered.scores), steered.token_ids)
