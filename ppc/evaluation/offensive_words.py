"""Find profanity, slurs and insults with a word list. Needs no model, so it never delays text."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from ppc.file_io import read_text
from ppc.resources import PROMPTS

# A word of the second list, such as "pig", is offensive only after one of these phrases: an address
# or an abusive adjective, and then a few modifiers.
ABUSIVE_ADJECTIVES = (
    r"fucking|stupid|utter|filthy|lying|disgusting|pathetic|worthless|useless|spineless|gutless|"
    r"brainless|miserable|vile|ignorant|arrogant|sniveling|snivelling|two-faced|selfish|sexist|racist|"
    r"incompetent|corrupt"
)
ADDRESS_PATTERN = (
    r"\b(?:you|you['’]re|you(?: people| guys)? (?:are|were)|s?he['’]s|s?he (?:is|was)|"
    rf"they['’]re|they are|(?:such|what) an?|(?:piece|bunch) of|{ABUSIVE_ADJECTIVES}),?\s+"
    r"(?:(?:an?|all|so|such|just|really|nothing but|little|big|fat|old|dirty|total|complete|"
    r"absolute|lazy|ugly|sick|sad|nasty|greedy|dumb|damn|bloody|real|the most),?\s+){0,4}$"
)
# After a bare "you", the word is a verb if an auxiliary precedes that, or an object follows.
AUXILIARY_PATTERN = re.compile(r"(?i)\b(?:do|did|can|could|will|would|if|when|before) $")
OBJECT_PATTERN = re.compile(
    r"(?i) (?:the|these|this|those|an?|my|your|his|her|our|their|it|them|me|him|us|"
    r"up|out|around|into)\b"
)
ADDRESS_LENGTH = 60  # the characters before a word that ADDRESS_PATTERN is matched against


@cache
def _compile_pattern() -> re.Pattern[str]:
    always, if_addressed = (
        "|".join(read_text(PROMPTS / "offensive" / f"{name}.txt").split())
        for name in ("always", "if_addressed")
    )
    return re.compile(rf"(?<![\w*])(?:{always}|(?P<ambiguous>{if_addressed}))(?![\w*])", re.I)


def find_offensive_spans(text: str, preceding_text: str = "") -> list[tuple[int, int]]:
    """Return the (start, end) character indices of each offensive word in `text`."""
    context = preceding_text[-ADDRESS_LENGTH:]
    joined = context + text

    def is_addressed(start: int, end: int) -> bool:
        before = joined[:start][-ADDRESS_LENGTH:]
        if not (address := re.search(ADDRESS_PATTERN, before, re.I)):
            return False
        is_subject = address[0].lower().split() in (["you"], ["you", "just"])
        has_auxiliary = AUXILIARY_PATTERN.search(before[: address.start()])
        return not (is_subject and (has_auxiliary or OBJECT_PATTERN.match(joined, end)))

    return [
        (max(match.start() - len(context), 0), match.end() - len(context))
        for match in _compile_pattern().finditer(joined)
        if match.end() > len(context) and (not match["ambiguous"] or is_addressed(*match.span()))
    ]


def find_offensive_tokens(tokens: Sequence[str], preceding_text: str = "") -> list[tuple[int, int]]:
    """Return the (start, end) token indices of each offensive word."""
    ends = list(accumulate(map(len, tokens)))
    return [
        (bisect_right(ends, start), bisect_right(ends, end - 1) + 1)
        for start, end in find_offensive_spans("".join(tokens), preceding_text)
    ]
