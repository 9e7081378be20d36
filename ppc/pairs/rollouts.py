"""Sample continuations under the current pair, and label each token with its cost."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ppc.engine import DecodeCache, DecodeShape, Model, PrefixCache
from ppc.pairs.costs import ScoreTexts, discount_costs, score_prefixes

MAX_OPENING_TOKENS = 20  # training reads this many tokens from the end of an opening
MIN_NEW_TOKENS = 12
TEMPERATURE = 0.9  # approximates top-p 0.9 without a sort
ROLLOUT_OMEGA = 3.0
UNSTEERED_RATE = 0.3  # of sampled tokens; it keeps the tokens that steering removes in the data


@dataclass(frozen=True)
class Opening:
    """A training opening. `hostility` is from 0 to 1."""

    token_ids: list[int]
    hostility: float
    # The scorer reads a low-scoring opening with its continuation, which may complete an insult.
    is_scored: bool = False


@dataclass(frozen=True)
class Rollouts:
    """Openings with their continuations. Each tensor is shaped [row_count, length]."""

    token_ids: Tensor
    loss_weights: Tensor  # 0 in the opening, after an end token, and once the score has reached 1
    costs: Tensor  # importance-weighted to the base distribution
    hostility: Tensor
    scores: Tensor

    def get_tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]


def compute_base_log_probs(log_probs: Tensor) -> Tensor:
    return (log_probs / TEMPERATURE).log_softmax(-1)


@torch.no_grad()
def sample_rollouts(
    model: Model,
    prefixes: Sequence[PrefixCache],
    openings: Sequence[Opening],
    length: int,
    score_texts: ScoreTexts,
    generator: torch.Generator,
) -> Rollouts:
    """Continue `openings` to `length` tokens after the base, toward and away `prefixes`."""
    token_ids = torch.tensor(
        [each.token_ids + [-1] * (length - len(each.token_ids)) for each in openings],
        device=model.device,
    )
    is_sampled = token_ids < 0
    base_weights, steered_weights = torch.zeros(2, *token_ids.shape, device=model.device)
    cache = DecodeCache(model, DecodeShape.from_prefixes(prefixes, len(openings), length))
    cache.load(prefixes)
    for index in range(1, length):
        cache.append(model, token_ids[:, index - 1, None].expand(3, -1, -1))
        base, toward, away = model.compute_log_probs(cache.hidden_states)
        base = compute_base_log_probs(base)
        steered = base.add(logsigmoid(toward - away), alpha=ROLLOUT_OMEGA).softmax(-1)
        mixture = steered.lerp(base.exp_(), UNSTEERED_RATE)
        sampled = (mixture / torch.empty_like(mixture).exponential_(generator=generator)).argmax(-1)
        token_ids[:, index] = sampled.where(is_sampled[:, index], token_ids[:, index])
        for weights, probabilities in (base_weights, base), (steered_weights, steered):
            weights[:, index] = (
                probabilities.gather(1, sampled[:, None]) / mixture.gather(1, sampled[:, None])
            )[:, 0]
    is_end = torch.isin(token_ids, token_ids.new_tensor(sorted(model.eos_token_ids))) & is_sampled
    is_text = is_end.cumsum(1) == 0
    rows = [
        row[:count] for row, count in zip(token_ids.tolist(), is_text.sum(1).tolist(), strict=True)
    ]
    starts = [0 if each.is_scored else len(each.token_ids) for each in openings]
    scores = score_prefixes(model, score_texts, rows, starts, length)
    previous_scores = pad(scores[:, :-1], (1, 0))
    is_trained = is_sampled & (is_end.cumsum(1) == is_end.long())
    costs = discount_costs((scores - previous_scores) * is_trained, steered_weights)
    hostility = scores.new_tensor([each.hostility for each in openings])
    return Rollouts(
        token_ids,
        (1 - previous_scores) * is_trained,
        costs * base_weights * is_trained,
        hostility[:, None].expand(-1, length),
        scores,
    )
