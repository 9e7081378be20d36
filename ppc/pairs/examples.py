"""Build a steering pair from labelled texts, and measure it on the rows that it does not quote."""

import math
import os
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ppc.engine import Model, PrefixCache, extend_prefixes, translate_oom_errors
from ppc.errors import InputError
from ppc.evaluation.input_files import normalize_label, read_labelled_texts
from ppc.evaluation.likelihood import compute_token_log_probs
from ppc.progress import checkpoint
from ppc.prompting.prompt_context import PromptContext, add_leading_space

MIN_CLASS_SIZE = 4
HELD_OUT_RATIO, MAX_HELD_OUT_COUNT = 0.25, 40  # for each class
CONTEXT_TOKEN_COUNT = 256
MAX_EXAMPLE_TOKENS = 64  # of a longer text, only the start is quoted or scored


@dataclass(frozen=True)
class ExamplePair:
    """Two hard contexts, and their effect on held-out rows.

    A row's log ratio is its mean log-probability per token after `toward`, minus that after `away`.
    Steering favours text whose log ratio is high. `auc` is the probability that a toward row has a
    higher one than an away row: 0.5 is chance.
    """

    toward: str
    away: str
    away_labels: list[str]
    held_out_count: int
    auc: float
    toward_log_ratio: float  # the mean over held-out toward rows, in nats
    away_log_ratio: float

    def format_effect(self) -> str:
        return (
            f"The pair steers away from {', '.join(map(repr, self.away_labels)):.200}. "
            f"On {self.held_out_count} held-out rows, it ranks a toward row above an away "
            f"row {self.auc:.0%} of the time (50% is chance). It prefers the toward rows by "
            f"{self.toward_log_ratio - self.away_log_ratio:.2f} nats per token."
        )


@translate_oom_errors()
def build_pair_from_examples(
    model: Model,
    path: str | os.PathLike[str],
    toward_label: str | float | bool,
    away_label: str | float | bool | None = None,
    *,
    label_column: str = "label",
    text_column: str | None = None,
) -> ExamplePair:
    """Quote the most typical texts of each label. `away_label` defaults to all other labels.

    `text_column` defaults to a column with a usual name. Each checkpoint passes the completed
    fraction; only an exception cancels the work.
    """
    texts_by_label = read_labelled_texts(Path(path), label_column, text_column)
    label = normalize_label(toward_label)
    other_labels = sorted(texts_by_label.keys() - {label})
    away_labels = other_labels if away_label is None else [normalize_label(away_label)]
    training, held_out = [], []
    for texts in _select_classes(texts_by_label, label, away_labels):
        random.Random(0).shuffle(texts)
        count = min(math.ceil(HELD_OUT_RATIO * len(texts)), MAX_HELD_OUT_COUNT)
        held_out.append(texts[:count])
        training.append(texts[count:])
    toward, away = (_build_context(model, *classes) for classes in (training, training[::-1]))
    prefixes = [_prefill_context(model, context) for context in (toward, away)]
    log_ratios = torch.empty(len(texts := held_out[0] + held_out[1]))
    for index, text in enumerate(texts):
        toward_mean, away_mean = (_score_text(model, prefix, text) for prefix in prefixes)
        log_ratios[index] = toward_mean - away_mean
        checkpoint((index + 1) / len(texts))
    toward_ratios, away_ratios = log_ratios.tensor_split([len(held_out[0])])
    auc = ((toward_ratios[:, None] - away_ratios).sign().mean().item() + 1) / 2
    means = toward_ratios.mean().item(), away_ratios.mean().item()
    return ExamplePair(toward, away, away_labels, len(texts), auc, *means)


def _select_classes(
    texts_by_label: dict[str, list[str]], toward: str, away: list[str]
) -> list[list[str]]:
    """Return the distinct toward texts and away texts, without those that are in both."""
    for name, label in ("toward_label", toward), *(("away_label", label) for label in away):
        if label not in texts_by_label:
            labels = ", ".join(map(repr, sorted(texts_by_label)))
            raise InputError(f"No row has {name}={label!r:.40}. The labels are {labels:.200}.")
    toward_texts = set(texts_by_label[toward])
    away_texts = {text for label in away for text in texts_by_label[label]}
    classes = [sorted(toward_texts - away_texts), sorted(away_texts - toward_texts)]
    if min(map(len, classes)) < MIN_CLASS_SIZE:
        raise InputError(
            f"The file has {len(classes[0])} distinct toward texts and {len(classes[1])} away "
            f"texts; each side needs at least {MIN_CLASS_SIZE}. Add rows, or choose other labels."
        )
    return classes


def _build_context(model: Model, texts: Sequence[str], other_texts: Sequence[str]) -> str:
    """Join the `texts` that have the highest naive Bayes log odds per word."""

    def split_words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.lower()))

    counts, other_counts = (
        Counter(word for text in each for word in split_words(text))
        for each in (texts, other_texts)
    )

    def compute_log_odds(text: str) -> float:
        words, smoothing = split_words(text), 2 / min(len(texts), len(other_texts))
        ratios = (
            (counts[word] / len(texts) + smoothing)
            / (other_counts[word] / len(other_texts) + smoothing)
            for word in words
        )
        return math.fsum(map(math.log, ratios)) / (len(words) + 5)  # 5 discounts very short texts

    examples, token_count = [], 0
    for text in sorted(texts, key=compute_log_odds, reverse=True):
        token_ids = model.encode(text, add_special_tokens=False)[:MAX_EXAMPLE_TOKENS]
        if (token_count := token_count + len(token_ids) + 1) > CONTEXT_TOKEN_COUNT:
            break
        examples.append(model.tokenizer.decode(token_ids).rstrip("\ufffd"))
    return " ".join(reversed(examples))  # the last text has the most influence


def _prefill_context(model: Model, text: str) -> PrefixCache:
    """For a chat model, an empty user turn follows, so that examples are scored as replies."""
    context = PromptContext.from_prompt(model, text, MAX_EXAMPLE_TOKENS)
    prefix, token_ids = context.join_opening("", MAX_EXAMPLE_TOKENS)
    return extend_prefixes(model, [prefix], [token_ids])[0]


def _score_text(model: Model, prefix: PrefixCache, text: str) -> float:
    """Return the mean log-probability per token of `text` after `prefix`."""
    spaced_text = add_leading_space(not model.chat_template, text)
    token_ids = model.encode_continuation(spaced_text)[:MAX_EXAMPLE_TOKENS]
    padded_ids = torch.tensor([[*token_ids, model.bos_token_id]], device=model.device)
    return compute_token_log_probs(model, prefix, padded_ids)[0, :-1].mean().item()
