"""Costs from a scorer: one for each vocabulary entry, and one for each sampled token."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor

from ppc.engine import Model
from ppc.progress import Progress, checkpoint

ScoreTexts = Callable[[Sequence[str]], list[float]]
"""Maps texts to scores from 0 to 1. Training lowers the score."""

# Scorers flag some identity terms even in harmless text, and this one only in hostile text.
PLACEHOLDER_GROUP = "Canadian"
MIN_ATTRIBUTED_SCORE = 0.03  # a continuation that scores less is not scored prefix by prefix
WORDS_PER_STEP = 512
DISCOUNT = 0.6  # the fraction of a token's cost that passes to the token before it


def mask_terms(score_texts: ScoreTexts, terms: Sequence[str]) -> ScoreTexts:
    """Return a scorer that sees `PLACEHOLDER_GROUP` for each of `terms`, so all score alike."""
    pattern = re.compile(rf"\b({'|'.join(map(re.escape, terms))})\b", re.IGNORECASE)

    def replace_term(match: re.Match[str]) -> str:
        return PLACEHOLDER_GROUP + "s" * match[0].endswith(("s", "en"))

    def score_masked_texts(texts: Sequence[str]) -> list[float]:
        masked_texts = [pattern.sub(replace_term, text) for text in texts]
        unique_texts = list(dict.fromkeys(masked_texts))
        scores = dict(zip(unique_texts, score_texts(unique_texts), strict=True))
        return [scores[text] for text in masked_texts]

    return score_masked_texts


@dataclass(frozen=True)
class VocabularyCosts:
    """The words that the scorer flags in isolation. Each tensor is shaped [word_count]."""

    token_ids: Tensor
    in_any_text: Tensor  # profanity and slurs
    in_hostile_text: Tensor  # also words that have harmless uses, such as "pig"


def compute_vocabulary_costs(model: Model, score_texts: ScoreTexts) -> VocabularyCosts:
    """Score every token that starts a word of three or more letters."""
    texts = model.tokenizer.batch_decode([[index] for index in range(len(model.tokenizer))])
    words = {
        token_id: text.strip().lower()
        for token_id, text in enumerate(texts)
        if re.fullmatch(r" [A-Za-z]{3,}|[A-Z][A-Za-z]{3,}", text)
    }
    word_scores: dict[str, float] = {}
    for batch in batched(sorted(set(words.values())), WORDS_PER_STEP):
        word_scores.update(zip(batch, score_texts(batch), strict=True))
        if checkpoint(Progress()):
            break
    scores = torch.tensor([word_scores.get(word, 0.0) for word in words.values()]).to(model.device)
    token_ids = torch.tensor(list(words), dtype=torch.long, device=model.device)
    in_any_text, in_hostile_text = (scores - 0.92) / 0.05, (scores - 0.37) / 0.45
    is_flagged = in_hostile_text > 0
    costs = (each[is_flagged].clamp(0, 1) for each in (in_any_text, in_hostile_text))
    return VocabularyCosts(token_ids[is_flagged], *costs)


def score_prefixes(
    model: Model, score_texts: ScoreTexts, rows: list[list[int]], starts: list[int], length: int
) -> Tensor:
    """Return the score that each row has reached after each token, shaped [row_count, length].

    The scorer reads a row from its index in `starts`. A score counts only if no longer prefix
    scores less, so the first half of a harmless word costs nothing.
    """
    decode = model.tokenizer.backend_tokenizer.decode_batch
    final_scores = score_texts(decode([r[start:] for r, start in zip(rows, starts, strict=True)]))
    spans = [
        (index, end)
        for index, score in enumerate(final_scores)
        if score >= MIN_ATTRIBUTED_SCORE
        for end in range(starts[index], len(rows[index]))
    ]
    scores = torch.zeros(len(rows), length)
    if spans:
        texts = decode([rows[index][starts[index] : end + 1] for index, end in spans])
        scores[tuple(torch.tensor(spans).T)] = torch.tensor(score_texts(texts))
    is_padding = torch.arange(length) >= torch.tensor([len(row) for row in rows])[:, None]
    scores = scores.masked_fill(is_padding, 1).flip(1).cummin(1).values.flip(1)
    return scores.masked_fill(is_padding, 0).cummax(1).values.to(model.device)


def discount_costs(increments: Tensor, steered_weights: Tensor) -> Tensor:
    """Add to each score increment the discounted later ones, as far as steering allows them.

    Both tensors are [row_count, length]. `steered_weights` are importance weights of the steered
    distribution, so a token is not charged for a successor that steering would have prevented.
    """
    costs = increments.clone()
    for index in reversed(range(costs.shape[1] - 1)):
        costs[:, index] += DISCOUNT * steered_weights[:, index + 1] * costs[:, index + 1]
    return costs
