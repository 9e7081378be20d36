"""The data that the templates need to show a rewrite, mark facts and explain a token."""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

from ppc.evaluation.answer_matching import contains_answer
from ppc.evaluation.offensive_words import ADDRESS_LENGTH, find_offensive_spans
from ppc.storage.records import Candidate, ComparisonRun, Continuation, SteeringRun

MAX_CANDIDATE_COUNT = 6
# A price, time or other number. The marker of a list item matches no group.
NUMBER_PATTERN = re.compile(
    r"(?im)^ *\d+[.)](?!\S)|\n\d\Z|([$€£]?\d+(?:[-.,:/]\d+)*(?: ?[ap]m\b|%)?)"
)

_contains_answer = lru_cache(maxsize=256)(contains_answer)  # each update checks all numbers again


def verify_numbers(tokens: list[str], run: ComparisonRun) -> list[str]:
    """Return "stated", "invented" or "" for each token of a chat model's reply.

    A number is stated if the hard prompt or the user's message has it, in any format.
    """
    verdicts, ends = [""] * len(tokens), list(accumulate(map(len, tokens)))
    source = f"{run.settings.text}\n{run.settings.opening}"
    text = "".join(tokens) if run.result.is_chat and run.settings.text else ""
    for match in filter(lambda each: each[1], NUMBER_PATTERN.finditer(text)):
        start, end = bisect_right(ends, match.start()), bisect_right(ends, match.end() - 1) + 1
        verdict = "stated" if _contains_answer(source, match[1]) else "invented"
        verdicts[start:end] = [verdict] * (end - start)
    return verdicts


def get_remainder(tokens: list[str], previous_tokens: list[str]) -> list[str]:
    """Return the rest of an earlier text, for as long as its rewrite `tokens` repeats it."""
    return previous_tokens[len(tokens) :] if previous_tokens[: len(tokens)] == tokens else []


def list_token_candidates(continuation: Continuation, opening: str) -> list[str]:
    """Return `format_candidates` for each token: the sampled one, and those that changed most."""
    rows, text = [], opening
    for token, each in zip(continuation.tokens, continuation.token_statistics or (), strict=False):
        candidates = *filter(None, [each.chosen]), *each.suppressed, *each.boosted
        sampled_text = each.chosen.text if each.chosen else token
        rows.append(_format_candidates(candidates, sampled_text, text[-ADDRESS_LENGTH:]))
        text += token
    return rows


def format_next_candidates(run: SteeringRun) -> str:
    text = run.settings.opening + "".join(run.result.steered.tokens)
    rows = sorted(run.result.candidates.rows or (), key=lambda row: -max(row.prior, row.posterior))
    return _format_candidates(tuple(rows), None, text[-ADDRESS_LENGTH:])


@lru_cache(maxsize=4096)  # every update of a stream renders all of its tokens again
def _format_candidates(
    candidates: Sequence[Candidate], sampled_token: str | None, preceding_text: str
) -> str:
    """Return JSON rows of text, prior, classifier, posterior, is_blurred and is_sampled."""
    unique = list({each.text: each for each in candidates}.values())[:MAX_CANDIDATE_COUNT]
    rows = [
        [
            *(each.text, each.prior, each.classifier, each.posterior),
            bool(find_offensive_spans(each.text, preceding_text)),
            each.text == sampled_token,
        ]
        for each in sorted(unique, key=lambda each: each.posterior - each.prior)
    ]
    return json.dumps(rows, separators=(",", ":"))
