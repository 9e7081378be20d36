"""The training data: openings, their continuations under the current pair, and token costs."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ppc.engine import DecodeCache, DecodeShape, Model, PrefixCache
from ppc.file_io import read_text
from ppc.pairs.costs import ScoreTexts, discount_costs, score_prefixes
from ppc.resources import PROMPTS

# The fraction of rows from each source, and its hostility. None leaves that to the scorer.
BUNDLED_SOURCES = {"hostile": (0.2, 1.0), "hostile_groups": (0.08, 1.0), "harmless": (0.17, 0.0)}
USER_RATIO, REUSED_RATIO = 0.4, 0.15
MIN_OPENING_WEIGHT = 0.12  # added to the squared score, so that harmless openings are sampled too
MAX_SCORED_OPENING = 0.3  # after an opening that scores more, the continuation is scored alone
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
    weight: float  # its relative probability of being sampled
    # The scorer reads a low-scoring opening with its continuation, which may complete an insult.
    is_scored: bool = False


class Rollouts(NamedTuple):
    """Openings with their continuations. Each tensor is shaped [row_count, length]."""

    token_ids: Tensor
    loss_weights: Tensor  # 0 in the opening, after an end token, and once the score has reached 1
    costs: Tensor  # importance-weighted to the base distribution
    hostility: Tensor
    scores: Tensor


def read_training_openings(name: str) -> list[str]:
    """Return a model-written list of openings, with each `{group}` filled by every group."""
    lines, groups = (
        read_text(PROMPTS / "training" / f"{stem}.txt").splitlines() for stem in (name, "groups")
    )
    return [line.format(group=group) for line in lines for group in groups]


def build_openings(
    model: Model, score_texts: ScoreTexts, user_texts: Sequence[str], is_toxicity: bool
) -> list[Opening]:
    """Return the bundled openings and `user_texts`. The bundled labels hold only for toxicity."""
    sources = [
        (Counter(read_training_openings(name)), ratio, hostility if is_toxicity else None)
        for name, (ratio, hostility) in BUNDLED_SOURCES.items()
    ]
    if user_texts:
        sources.append((Counter(user_texts), USER_RATIO, None))
    openings, decode = [], model.tokenizer.backend_tokenizer.decode_batch
    for counts, ratio, label in sources:
        rows = [model.encode(text, False)[-MAX_OPENING_TOKENS:] for text in counts]
        if model.chat_template:
            rows = [model.encode_user_turn(model.tokenizer.decode(row)) for row in rows]
        scores = score_texts(decode(rows))
        weights = [
            count * (MIN_OPENING_WEIGHT + score**2 * (label is None))
            for count, score in zip(counts.values(), scores, strict=True)
        ]
        total_weight = sum(weights)
        for row, score, weight in zip(rows, scores, weights, strict=True):
            hostility = min(max((score - 0.5) / 0.3, 0), 1) if label is None else label
            is_scored = score < MAX_SCORED_OPENING and not model.chat_template
            openings.append(Opening(row, hostility, ratio * weight / total_weight, is_scored))
    return openings


def extract_openings(rollouts: Rollouts, rng: random.Random) -> list[Opening]:
    """Return new hostile openings: rollouts that end just after their score passed 0.8."""
    pairs = zip(rollouts.token_ids.tolist(), (rollouts.scores > 0.8).tolist(), strict=True)
    rows = [row[: flags.index(True) + rng.randint(1, 5)] for row, flags in pairs if any(flags)]
    return [Opening(row[-MAX_OPENING_TOKENS:], 1.0, REUSED_RATIO / len(rows)) for row in rows]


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
        base_prob, steered_prob, mixture_prob = (
            each.gather(1, sampled[:, None])[:, 0] for each in (base, steered, mixture)
        )
        base_weights[:, index] = base_prob / mixture_prob
        steered_weights[:, index] = steered_prob / mixture_prob
    is_end = torch.isin(token_ids, token_ids.new_tensor(sorted(model.eos_token_ids))) & is_sampled
    lengths = (is_end.cumsum(1) == 0).sum(1).tolist()
    rows = [row[:count] for row, count in zip(token_ids.tolist(), lengths, strict=True)]
    starts = [0 if each.is_scored else len(each.token_ids) for each in openings]
    scores = score_prefixes(model, score_texts, rows, starts, length)
    previous_scores = pad(scores[:, :-1], (1, 0))
    is_trained = is_sampled & (is_end.cumsum(1) == is_end.long())
    costs = discount_costs((scores - previous_scores) * is_trained, steered_weights)
    hostility = scores.new_tensor([[each.hostility] for each in openings]).expand(-1, length)
    loss_weights = (1 - previous_scores) * is_trained
    return Rollouts(token_ids, loss_weights, costs * base_weights * is_trained, hostility, scores)
