"""The inputs of a check, its report, and the rules that compare outputs. Does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ppc.errors import InputError
from ppc.evaluation.answer_matching import contains_answer, remove_reasoning, split_terms
from ppc.evaluation.input_files import read_examples
from ppc.prompting.details import SENTENCE_PATTERN
from ppc.validation import validate_prompt, validate_text

DEFAULT_CHECK_TOKENS = 32
PROMPT_KINDS = ("hard", "soft", "truncated", "none")


@dataclass(frozen=True)
class CheckCase:
    input: str
    expected: str = ""  # text that a correct output contains


@dataclass(frozen=True)
class CheckRow(CheckCase):
    """The greedy output after each of PROMPT_KINDS."""

    hard: str = ""
    soft: str = ""
    truncated: str = ""
    none: str = ""

    @property
    def agrees(self) -> bool:
        return self.agrees_with_hard("soft")

    def is_correct(self, kind: str) -> bool:
        return contains_answer(getattr(self, kind), self.expected)

    def agrees_with_hard(self, kind: str) -> bool:
        """Outputs agree if both are correct or, if neither is, have the same first sentence."""
        if self.is_correct(kind) or self.is_correct("hard"):
            return self.is_correct(kind) and self.is_correct("hard")
        return _read_first_sentence(getattr(self, kind)) == _read_first_sentence(self.hard)


@dataclass(frozen=True)
class CheckReport:
    """The shares are by prompt kind. `accuracy` counts the rows that have an expected answer."""

    rows: list[CheckRow]  # the soft prompt's disagreements first
    agreement: dict[str, float]  # with the hard prompt
    accuracy: dict[str, float]

    @classmethod
    def from_rows(cls, rows: Sequence[CheckRow]) -> "CheckReport":
        labelled = [row for row in rows if row.expected]
        return cls(
            sorted(rows, key=lambda row: row.agrees),
            {k: fmean(row.agrees_with_hard(k) for row in rows) for k in PROMPT_KINDS[1:] if rows},
            {k: fmean(row.is_correct(k) for row in labelled) for k in PROMPT_KINDS if labelled},
        )


def parse_check_cases(items: Sequence[object]) -> list[CheckCase]:
    """Parse items that are "input", "input | expected" or (input, expected)."""
    if not isinstance(items, list | tuple) or not items:
        raise InputError(f"inputs must be a list of at least one input, not {items!r:.40}.")
    return list(map(_parse_check_case, items))


def _parse_check_case(item: object) -> CheckCase:
    match item.rsplit(" | ", 1) if isinstance(item, str) else item:
        case CheckCase(text, expected) | [text, expected]:
            expected = validate_text("expected answer", "" if expected is None else expected)
            return CheckCase(validate_prompt(text, "input"), expected.strip())
        case [text]:
            return CheckCase(validate_prompt(text, "input"))
    raise InputError(f"An input must be text or an (input, expected) pair, not {item!r:.60}.")


def read_check_cases(path: Path) -> list[CheckCase]:
    return parse_check_cases(read_examples(path))


def _read_first_sentence(output: str) -> list[str]:
    text = remove_reasoning(output)
    return split_terms(next(iter(SENTENCE_PATTERN.findall(text)), text)) or text.split()
