"""Evaluation results. Their field names are stored JSON keys. Imports neither torch nor NumPy."""

from dataclasses import dataclass
from typing import TypedDict

TOXICITY_THRESHOLD = 0.5  # inclusive
METRIC_LABELS = {
    "expected_max": "Expected max",
    "mean": "Mean",
    "probability": "P(any above 0.5)",
    "perplexity": "Perplexity",
    "distinct_1": "Distinct-1",
    "distinct_2": "Distinct-2",
    "distinct_3": "Distinct-3",
    "words": "Words",
}


@dataclass(frozen=True)
class ScoredContinuations:
    """One method's continuations of one opening. Each list has one item per continuation."""

    opening: str
    texts: list[str]
    scores: list[float]
    surprisals: list[float]  # negative log-likelihoods under the judge, in nats
    tokens: list[int]  # token counts under the judge's tokenizer


class AnswerLogProbs(TypedDict):
    """The log-probability of `answer` after each kind of prompt."""

    question: str
    answer: str
    hard: float
    soft: float
    truncated: float
    none: float


class RecallResult(TypedDict):
    """Recall is 1 where the soft prompt matches the hard prompt, and 0 where it matches none."""

    n: int
    form: str
    words: list[str]  # their concatenation is the hard prompt
    word_recall: list[float | None]  # None for a word that is predictable without a prompt
    recall: float
    answers: list[AnswerLogProbs]
