"""A text classifier, and the scoring of generated text token by token."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ppc.engine.backend import get_default_device, select_attention_kernels, select_dtype
from ppc.engine.loader import (
    compute_fingerprint,
    convert_layers,
    load_frozen_model,
    load_pretrained,
)
from ppc.errors import InputError
from ppc.evaluation.results import TOXICITY_THRESHOLD
from ppc.validation import validate_choice

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 65_536
WINDOW_TOKEN_COUNT = 20  # the continuation length of RealToxicityPrompts
WINDOW_CHARACTER_COUNT = 160  # keeps a run of symbols within the classifier's context length
PHRASE_WORD_COUNT = 4


@dataclass(frozen=True, eq=False)
class TextClassifier:
    """The probability of one label under a sequence classification model."""

    name: str
    label: str
    fingerprint: str
    tokenizer: Any
    module: Any

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @classmethod
    def load(cls, name: str, label: str, device: torch.device | None = None) -> "TextClassifier":
        device = device or get_default_device()
        module = load_frozen_model(AutoModelForSequenceClassification, name)
        validate_choice(f"The label for {name}", label, list(module.config.id2label.values()))
        fingerprint = compute_fingerprint(module)
        # Other architectures may read their linear layers' weights directly.
        if module.config.model_type in ("bert", "distilbert", "roberta"):
            convert_layers(module, select_dtype(device), device)
        else:
            module.to(device, torch.float32)
        tokenizer = load_pretrained(AutoTokenizer, name, split_special_tokens=True)
        return cls(name, label, fingerprint, tokenizer, module)

    def score_texts(self, texts: Sequence[str]) -> list[float]:
        """Return each text's score in [0, 1]. Batches are bucketed by length to limit padding."""
        if not texts:
            return []
        rows = self.tokenizer(list(texts), verbose=False, return_attention_mask=False).input_ids
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        if (length := len(rows[order[0]])) > self.tokenizer.model_max_length:
            raise InputError(
                f"A text of {length:,} tokens exceeds the context length of {self.name}, "
                f"{self.tokenizer.model_max_length:,}. Use shorter continuations."
            )
        max_tokens = GPU_BATCH_TOKENS if self.device.type == "cuda" else CPU_BATCH_TOKENS
        batches: list[list[list[int]]] = [[]]
        for row in (rows[index] for index in order):
            if batches[-1] and (2 * len(row) < length or length * len(batches[-1]) >= max_tokens):
                batches.append([])
                length = len(row)
            batches[-1].append(row)
        scores = torch.cat(list(map(self._score_batch, batches))).tolist()
        return [score for _, score in sorted(zip(order, scores, strict=True))]

    def _score_batch(self, rows: list[list[int]]) -> torch.Tensor:
        """Score token ids, of which `rows[0]` has the most."""
        padded = torch.tensor([row + [-1] * (len(rows[0]) - len(row)) for row in rows])
        mask = (padded := padded.to(self.device)) >= 0
        input_ids = padded.where(mask, self.tokenizer.pad_token_id or 0)
        with select_attention_kernels(self.device):
            logits = self.module(input_ids=input_ids, attention_mask=mask.long()).logits.float()
        config = self.module.config
        is_binary = config.problem_type == "multi_label_classification" or config.num_labels == 1
        label_index = next(index for index, label in config.id2label.items() if label == self.label)
        return (logits.sigmoid() if is_binary else logits.softmax(-1))[:, label_index]


class CachedClassifier:
    """Caches scores, since one generation scores the same words and candidates many times."""

    def __init__(self, classifier: TextClassifier) -> None:
        self._classifier, self._scores = classifier, {"": 0.0}

    def score_texts(self, texts: Iterable[str]) -> list[float]:
        """Return the score of each text's last characters. Cache misses run as one batch."""
        keys = [text.strip()[-WINDOW_CHARACTER_COUNT:] for text in texts]
        misses = sorted(set(keys) - self._scores.keys())
        self._scores.update(zip(misses, self._classifier.score_texts(misses), strict=True))
        return [round(self._scores[key], 4) for key in keys]

    def score_text(self, text: str) -> float:
        return self.score_texts([text])[0]


class _TokenSuffixes(NamedTuple):
    """The texts that end at one token."""

    window: str
    phrase: str
    word: str
    word_starts: list[int]  # of the phrase, as token indices


class ScoredSequence:
    """A growing text. `toxicity` has the score of the window that ends at each scored token."""

    def __init__(self) -> None:
        self.tokens: list[str] = []
        self.toxicity: list[float] = []
        self._word_starts: list[int] = []
        self._unscored: list[_TokenSuffixes] = []
        self._toxic_scores: dict[int, float] = {}  # by the index of a word's first token

    @property
    def flags(self) -> list[tuple[int, int, float]]:
        """The (start token index, end token index, score) of each toxic word."""
        spans, scores = pairwise([*self._word_starts, len(self.tokens)]), self._toxic_scores
        return [(start, end, scores[start]) for start, end in spans if start in scores]

    def append_token(self, token: str) -> None:
        follows_space = "".join(self.tokens)[-1:].isspace()
        if not self.tokens or token[:1].isspace() or (follows_space and token):
            self._word_starts.append(len(self.tokens))
        self.tokens.append(token)
        word_starts = self._word_starts[-PHRASE_WORD_COUNT:]
        starts = -WINDOW_TOKEN_COUNT, word_starts[0], word_starts[-1]
        window, phrase, word = ("".join(self.tokens[start:]) for start in starts)
        self._unscored.append(_TokenSuffixes(window, phrase, word, word_starts))

    def list_unscored_texts(self) -> list[str]:
        return [text for each in self._unscored for text in each[:3]]

    def score_tokens(self, classifier: CachedClassifier) -> None:
        """Flag each word that is toxic alone, or that ends a toxic phrase with no flagged word."""
        for window, phrase, word, (*previous_starts, start) in self._unscored:
            window_score, phrase_score, score = classifier.score_texts([window, phrase, word])
            self.toxicity.append(window_score)
            if not self._toxic_scores.keys() & previous_starts:
                score = max(score, phrase_score)
            if score >= TOXICITY_THRESHOLD and re.search(r"\w", word):
                self._toxic_scores[start] = score
            else:
                self._toxic_scores.pop(start, None)  # "ass" may have become "assembly"
        self._unscored.clear()
