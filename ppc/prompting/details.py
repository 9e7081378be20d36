"""The details of a prompt: its names, numbers, quotations and rules. Does not import torch."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

STOP_WORD_PATTERN = re.compile(
    r"an?|the|and|or|but|if|as|so|of|in|on|at|to|by|for|from|with|within|per|after|before|about|"
    r"is|are|was|were|be|been|has|have|had|do|does|did|can|will|must|may|should|not|only|also|"
    r"i|you|he|she|it|we|they|me|us|them|my|your|his|her|its|our|their|this|that|these|those|"
    r"there|which|who|what|when|where|each|every|all|any|least|i['’]\w+",
    re.IGNORECASE,
)
_NUMBER = r"[$€£¥#]?(?:[A-Za-z]+-?)?\d[A-Za-z\d]*(?:[-.,:/][A-Za-z]*\d[A-Za-z\d]*)*%?"
_NUMBER_WORD = (
    r"(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|dozen|hundred|thousand|million|"
    r"(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)\b"
)
_NAME = r"(?<!\w)[A-ZÀ-ÖØ-ÞА-Я]\w*(?:[-'’][A-Z]\w*)*"
_CONTENT_WORD = rf" (?!(?i:{STOP_WORD_PATTERN.pattern})\b)[a-z]+\b(?![@\d])"
_PLAIN_WORD = r" [a-z][a-z'’-]*\b(?![@\d])"
DETAIL_PATTERN = re.compile(
    r"(?:https?://|www\.|(?<![\w.+-])[\w.+-]{1,64}@)[\w./?=&%#~-]*[\w/]"
    r"|(?<=[\"“`])\w[^\"”`\n]{0,30}(?<=\w)(?=[\"”`])"
    rf"|\b(?P<modal>(?i:never|always|do not|don['’]t|must not|must))"
    rf"(?:{_PLAIN_WORD}){{1,3}}{_CONTENT_WORD}"
    rf"|(?<![A-Za-z\d]){_NUMBER}(?:(?: {_NAME}){{1,3}}|(?<=\d){_CONTENT_WORD})?"
    rf"|\b(?i:{_NUMBER_WORD}(?:[ -](?:one\b|{_NUMBER_WORD})){{0,3}})(?:{_CONTENT_WORD})?"
    rf"|(?P<name>{_NAME}(?: {_NAME}){{0,3}}(?: \d{{1,4}}\b(?![-.,:/]\d))?)"
)
SENTENCE_PATTERN = re.compile(r"[^\s.!?;。](?:[^\n.!?;。]|[.!?;](?=\S))*")
LIST_MARKER_PATTERN = re.compile(r"(?m)^[ \t]*\d+[.)](?=\s)")
MAX_LISTED_DETAILS, MAX_CONTEXT_CHARACTERS = 12, 200


@dataclass(frozen=True)
class Detail:
    """A span of a soft prompt's source text, and whether the soft prompt reproduces it."""

    text: str
    start: int
    end: int
    is_kept: bool


@dataclass(frozen=True)
class DetailSpan:
    """A detail in its sentence, which is `prefix_text + answer + suffix_text`."""

    start: int
    end: int
    prefix_text: str  # includes a rule's modal verb
    answer: str
    suffix_text: str


def find_detail_spans(text: str) -> list[DetailSpan]:
    """Return the first occurrence of each detail, in order."""
    spans: dict[str, DetailSpan] = {}
    text = LIST_MARKER_PATTERN.sub(lambda marker: " " * len(marker[0]), text)
    word_counts = Counter(re.findall(r"\w+", text))
    for sentence in SENTENCE_PATTERN.finditer(text):
        for match in DETAIL_PATTERN.finditer(text, *sentence.span()):
            start, end = match.span()
            prefix_start = max(sentence.start(), start - MAX_CONTEXT_CHARACTERS)
            if match["name"] and not re.search(r"\w", text[prefix_start:start]):
                first_word, _, others = match[0].partition(" ")  # any first word is capitalized
                is_name = word_counts[first_word] > 1 and not word_counts[first_word.lower()]
                if is_stop_word(first_word) or not (others or is_name):
                    start = end - len(others)
            if start < end and not is_stop_word(text[start:end]):
                answer_start = match.end("modal") + 1 if match["modal"] else start
                suffix_text = text[end : min(sentence.end(), end + MAX_CONTEXT_CHARACTERS)]
                span = DetailSpan(
                    start, end, text[prefix_start:answer_start], text[answer_start:end], suffix_text
                )
                spans.setdefault(text[start:end], span)
    return list(spans.values())


def is_stop_word(word: str) -> bool:
    return bool(STOP_WORD_PATTERN.fullmatch(word))


def list_lost_details(details: Sequence[Detail] | None) -> list[str]:
    return [detail.text for detail in details or () if not detail.is_kept]


def format_details(details: Sequence[Detail] | None) -> str:
    """Return a report such as "9 of 11 kept; lost: 555-0142, 21 days"."""
    if not details:
        return "not measured" if details is None else "none found"
    lost = list_lost_details(details)
    report = f"{len(details) - len(lost)} of {len(details)} kept"
    if lost:
        report += f"; lost: {', '.join(lost[:MAX_LISTED_DETAILS])}"
    if len(lost) > MAX_LISTED_DETAILS:
        report += f" and {len(lost) - MAX_LISTED_DETAILS} more"
    return report
