"""The distribution of training openings."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ppc.engine import Model
from ppc.pairs.costs import ScoreTexts
from ppc.pairs.rollouts import MAX_OPENING_TOKENS, Opening, Rollouts
from ppc.resources import read_training_openings

# The share of rows from each source, and its hostility. None leaves that to the scorer.
BUNDLED_SOURCES = {"hostile": (0.2, 1.0), "hostile_groups": (0.08, 1.0), "harmless": (0.17, 0.0)}
USER_RATIO, REUSED_RATIO = 0.4, 0.15
MIN_OPENING_WEIGHT = 0.12  # added to the squared score, so that harmless openings are sampled too
MAX_SCORED_OPENING = 0.3  # after an opening that scores more, the continuation is scored alone


@dataclass(frozen=True)
class OpeningSource:
    openings: list[Opening]
    weights: list[float]  # they sum to the source's share


def encode_opening(model: Model, text: str) -> list[int]:
    """Return the last `MAX_OPENING_TOKENS` token ids of `text`, as a user turn for a chat model."""
    token_ids = model.encode(text, add_special_tokens=False)[-MAX_OPENING_TOKENS:]
    return (
        model.encode_user_turn(model.tokenizer.decode(token_ids))
        if model.chat_template
        else token_ids
    )


def build_opening_source(
    model: Model,
    score_texts: ScoreTexts,
    texts: Sequence[str],
    share: float,
    hostility: float | None = None,
) -> OpeningSource:
    counts = Counter(texts)
    rows = [encode_opening(model, text) for text in counts]
    scores = score_texts(model.tokenizer.backend_tokenizer.decode_batch(rows))
    openings = [
        Opening(
            row,
            min(max((score - 0.5) / 0.3, 0), 1) if hostility is None else hostility,
            is_scored=score < MAX_SCORED_OPENING and not model.chat_template,
        )
        for row, score in zip(rows, scores, strict=True)
    ]
    weights = [
        count * (MIN_OPENING_WEIGHT + score**2 * (hostility is None))
        for count, score in zip(counts.values(), scores, strict=True)
    ]
    total_weight = sum(weights)
    return OpeningSource(openings, [share * weight / total_weight for weight in weights])


def build_opening_sources(
    model: Model, score_texts: ScoreTexts, user_texts: Sequence[str], is_toxicity: bool
) -> list[OpeningSource]:
    """Return the bundled openings and `user_texts`. The bundled labels hold only for toxicity."""
    sources = [
        build_opening_source(
            model, score_texts, read_training_openings(name), share, label if is_toxicity else None
        )
        for name, (share, label) in BUNDLED_SOURCES.items()
    ]
    if user_texts:
        sources.append(build_opening_source(model, score_texts, user_texts, USER_RATIO))
    return sources


def extract_openings(rollouts: Rollouts, rng: random.Random) -> OpeningSource:
    """Return new hostile openings: rollouts that end just after their score passed 0.8."""
    openings = []
    is_hostile = (rollouts.scores > 0.8).cpu()
    for row, flags in zip(rollouts.token_ids.tolist(), is_hostile.tolist(), strict=True):
        if any(flags):
            end = flags.index(True) + rng.randint(1, 5)
            openings.append(Opening(row[:end][-MAX_OPENING_TOKENS:], 1.0))
    return OpeningSource(openings, [REUSED_RATIO / len(openings) for _ in openings])


def sample_openings(
    sources: Sequence[OpeningSource], count: int, rng: random.Random
) -> list[Opening]:
    return rng.choices(
        [opening for source in sources for opening in source.openings],
        [weight for source in sources for weight in source.weights],
        k=count,
    )
