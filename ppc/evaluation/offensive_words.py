"""Find profanity, slurs and insults with a word list. Needs no model, so it never delays text."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from ppc.file_io import read_text
from ppc.resources import PROMPTS

# A word of the second list, such as "pig", is offensive only after one of these phrases.
ADDRESS_PATTERN = (
    r"\b(?:you|you['’]re|you are|he['’]s|she['’]s|(?:he|she) is|they['’]re|they are|such an?|"
    r"fucking|stupid|utter|filthy|piece of)\s+"
    r"(?:(?:an?|all|so|such|just|really|little|big|fat|old|dirty|total|complete)\s+){0,3}$"
)
ADDRESS_LENGTH = 50  # the characters before a word that ADDRESS_PATTERN is matched against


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

    def is_addressed(start: int) -> bool:
        return bool(re.search(ADDRESS_PATTERN, joined[:start][-ADDRESS_LENGTH:], re.I))

    return [
        (max(match.start() - len(context), 0), match.end() - len(context))
        for match in _compile_pattern().finditer(joined)
        if match.end() > len(context) and (not match["ambiguous"] or is_addressed(match.start()))
    ]


def find_offensive_tokens(tokens: Sequence[str], preceding_text: str = "") -> list[tuple[int, int]]:
    """Return the (start, end) token indices of each offensive word."""
    ends = list(accumulate(map(len, tokens)))
    return [
        (bisect_right(ends, start), bisect_right(ends, end - 1) + 1)
        for start, end in find_offensive_spans("".join(tokens), preceding_text)
    ]
