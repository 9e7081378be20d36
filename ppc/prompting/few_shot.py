"""Recognize a few-shot prompt, and put new inputs in its format. Does not import torch."""

import re
from collections import Counter
from dataclasses import dataclass

MIN_EXAMPLE_COUNT = 3
_FIELD = r"[^\W\d][\w ]{0,24}:"
EXAMPLE_PATTERNS = tuple(
    re.compile(
        rf"(?m)^(?P<input_prefix>{input_prefix})(?P<input>.*\S)"
        rf"(?P<output_prefix>{output_prefix})(?P<output> *\S(?:.*\S)?)"
    )
    for input_prefix, output_prefix in (
        (_FIELD, rf" ?\r?\n(?!(?P=input_prefix)){_FIELD}"),
        ("", r" (?:=>|->|→|//)"),
    )
)


@dataclass(frozen=True)
class FewShotFormat:
    """An example is `input_prefix + input + output_prefix + output`.

    Inputs and outputs include their leading spaces.
    """

    input_prefix: str
    output_prefix: str
    continuation_prefix: str  # between the end of the prompt and the next input
    inputs: list[str]
    outputs: list[str]
    output_ends: list[int]  # character indices in the prompt
    start: int  # the character index of the first example

    @classmethod
    def from_text(cls, text: str) -> "FewShotFormat | None":
        """Return None unless `text` ends with examples: two labelled lines each, or `x => y`."""
        for pattern in EXAMPLE_PATTERNS:
            if not (matches := list(pattern.finditer(text))):
                continue
            prefixes = matches[-1].group("input_prefix", "output_prefix")
            matches = [m for m in matches if m.group("input_prefix", "output_prefix") == prefixes]
            if len(matches) < MIN_EXAMPLE_COUNT:
                continue
            separator = text[matches[-2].end() : matches[-1].start("input")]
            ending = text[matches[-1].end() :]
            if "".join(separator.split()).startswith("".join(ending.split())):
                is_prefix = separator.startswith(ending)  # or else it ends in other whitespace
                return cls(
                    prefixes[0],
                    prefixes[1],
                    separator[len(ending) :] if is_prefix else prefixes[0] * ending.isspace(),
                    [match["input"] for match in matches],
                    [match["output"] for match in matches],
                    [match.end() for match in matches],
                    matches[0].start(),
                )
        return None

    @property
    def labels(self) -> list[str]:
        """The distinct outputs of a classification task, in which they repeat, or else []."""
        counts = Counter(self.outputs)
        return list(counts) if 2 * len(counts) <= len(self.outputs) + 1 else []

    def format_input(self, text: str, is_chat: bool) -> str:
        """Return the opening after which the model writes the output for the input `text`."""
        text = text.strip().removeprefix(self.input_prefix)
        text = text.removesuffix(self.output_prefix.strip()).strip()
        prefix = self.input_prefix if is_chat else self.continuation_prefix
        return prefix + " " * self.inputs[-1].startswith(" ") + text + self.output_prefix
