"""The cases of a check, as users and evaluation tools write them, and its report. No torch."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from ppc.errors import InputError
from ppc.evaluation.answer_matching import contains_answer, remove_reasoning, split_terms
from ppc.evaluation.input_files import OPENING_FIELDS, normalize_text, select_fields
from ppc.evaluation.tables import Row, is_chat, normalize_name, read_rows
from ppc.prompting.details import SENTENCE_PATTERN
from ppc.validation import split_expected_answer, validate_prompt, validate_text

DEFAULT_CHECK_TOKENS = 32
PROMPT_KINDS = ("hard", "soft", "truncated", "none")
INPUT_FIELDS = (
    *("instruction", "input", "question", "message", "query", "user_input", "problem"),
    *(*OPENING_FIELDS, "messages"),
)
# Where a file has a reference and a model's `answer` or `output`, the reference comes first.
EXPECTED_FIELDS = (
    *("expected", "expected_answer", "expected_answers", "expected_output", "expected_response"),
    *("ground_truth", "ground_truths", "ideal", "correct_answer", "correct_answers", "gold"),
    *("gold_answer", "reference", "reference_answer", "references", "answer", "answers"),
    *("answer_key", "label", "target", "targets", "output", "completion", "response", "solution"),
)
# Other names of a column that probably holds the expected answer.
ANSWER_NAME_PATTERN = re.compile(
    r"answer|expect|label|truth|gold|target|correct|ideal|desired|output|response|reply|result"
    r"|sentiment|emotion|intent|verdict|translation|(?<![a-z])(?:true|class|gt|ans)(?![a-z])"
)
# A line of a headerless or Markdown table, whose separator is not the one of "input | expected".
TABLE_LINE_PATTERN = re.compile(r"\|.*\||[^|\t]+[|\t][^|\t]+")
SYSTEM_ROLES = ("system", "developer")  # the checked prompt replaces such a message
ASSERTION_TYPES = ("contains-any", "contains-all", "equals")  # as promptfoo names them
# The type that starts a cell of promptfoo's __expected column.
ASSERTION_PATTERN = re.compile(r"([a-z][\w-]*)(?:\([\d.]+\))?:(?!//)|(?:not-)?(?:is|contains)-\w+$")


@dataclass(frozen=True)
class CheckCase:
    input: str
    expected: str = ""  # text that a correct output contains, or texts by assertion type as JSON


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
        return self._output_classes[kind] is True

    def agrees_with_hard(self, kind: str) -> bool:
        """Outputs agree if both are correct or, if neither is, have the same first sentence."""
        hard_class = self._output_classes["hard"]
        return hard_class is not None and self._output_classes[kind] == hard_class

    @cached_property
    def _output_classes(self) -> dict[str, object]:
        return {kind: _classify_output(getattr(self, kind), self.expected) for kind in PROMPT_KINDS}


@dataclass(frozen=True)
class CheckReport:
    """The fractions are by prompt kind. `accuracy` counts the rows that have an expected answer."""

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
    """Parse items that are "input", "input | expected", or (input, one or several answers)."""
    if not isinstance(items, list | tuple) or not items:
        raise InputError(f"inputs must be a list of at least one input, not {items!r:.40}.")
    return list(map(_parse_check_case, items))


def _parse_check_case(item: object) -> CheckCase:
    match split_expected_answer(item) if isinstance(item, str) else item:
        case CheckCase(text, expected) | [text, expected]:
            expected = _format_assertions({"contains-any": _list_answers(expected)})
            return CheckCase(validate_prompt(text, "input"), validate_text("answer", expected))
    raise InputError(f"An input must be text or an (input, expected) pair, not {item!r:.60}.")


def read_check_cases(
    path: Path, text_column: str | None = None, expected_column: str | None = None
) -> list[CheckCase]:
    """Read inputs and expected answers. With `text_column`, no unknown column is refused."""
    names, cases, system_texts = select_fields(text_column, INPUT_FIELDS), [], set[str]()
    rows = list(read_rows(path, names))
    if not expected_column and all(row.format == "text" for row in rows) and rows:
        return _parse_lines(path, [normalize_text(row.get_texts(names)[0]) for row in rows])
    for row in rows:
        if row.format == "text" and not expected_column:
            cases.append(_parse_check_case(normalize_text(row.get_texts(names)[0])))
            continue
        texts, answer = _read_inputs(row, names, system_texts)
        expected_names = select_fields(expected_column, EXPECTED_FIELDS)
        assertions = {} if expected_column else _read_assertions(row)
        if expected_column or (not assertions and row.find_name(expected_names)):
            answer = row.get_value(expected_names, may_be_list=True)
        elif not (assertions or answer or text_column):
            _validate_no_answer_column(row)
        texts, answer = _add_choices(row, texts, answer)
        expected = _format_assertions(assertions or {"contains-any": _list_answers(answer)})
        if expected and not any(texts):
            raise InputError(f"{row.location} has an expected answer, but no input. Add one.")
        cases += [CheckCase(text, expected) for text in texts if text]
    if not cases:
        raise InputError(f"{path.name} contains no inputs. Put one on each line.")
    return parse_check_cases(cases)


def _parse_lines(path: Path, lines: list[str]) -> list[CheckCase]:
    """Parse "input | expected" lines, after any header that names the two."""
    first_name, second_name = map(normalize_name, split_expected_answer(lines[0]))
    if first_name in INPUT_FIELDS and second_name in EXPECTED_FIELDS:
        lines = lines[1:]
    unsplit_lines = [line for line in lines if not split_expected_answer(line)[1]]
    table_lines = list(filter(TABLE_LINE_PATTERN.fullmatch, unsplit_lines))
    if len(table_lines) > max(len(lines) / 2, 1):
        raise InputError(
            f"{path.name} may have expected answers, as in {table_lines[0]!r:.60}. Write "
            '"input | expected" with spaces, or "input |" for an input that has no answer.'
        )
    return parse_check_cases(lines)


def _validate_no_answer_column(row: Row) -> None:
    names = [name for name, value in row.fields.items() if value not in (None, "")]
    if candidates := list(filter(ANSWER_NAME_PATTERN.search, names)):
        raise InputError(
            f"{row.location} may have its expected answer in {', '.join(candidates):.200}. "
            "Name the expected column or, to run the inputs alone, the text column."
        )


def _read_inputs(row: Row, names: Sequence[str], system_texts: set[str]) -> tuple[list[str], Any]:
    """Return the row's inputs, and the reply that ends its chat messages, if any."""
    value = row.get_value(names)
    if is_chat(value):
        roles = [each.get("role") if isinstance(each, dict) else None for each in value]
        contents, start = list(map(_get_message_text, value)), roles[0] in SYSTEM_ROLES
        if start and len(value) == 1:  # some samples of OpenAI Evals are only a system message
            return contents, None
        system_texts.update(contents[:start])
        if len(system_texts) > 1 or roles[start:] not in (["user"], ["user", "assistant"]):
            raise InputError(
                f"{row.location} has several turns, or another system message than earlier rows. "
                "A check runs one user message after the soft prompt."
            )
        return [contents[start]], contents[start + 1 :]
    texts = list(map(normalize_text, row.get_texts(names)))
    if row.find_name(names) == "instruction" and len(names) > 1:  # as in Alpaca and Dolly
        extras = [row.get_texts([name])[0] for name in ("input", "context") if row.fields.get(name)]
        texts = [normalize_text("\n\n".join(texts + extras))]
    if row.fields.get("assert") and any(text.startswith("file://") for text in texts):
        raise InputError(f"{row.location} loads its input from file://. Replace it with the text.")
    return texts, None


def _get_message_text(message: object) -> str:
    match message:
        case {"content": list(parts)}:
            return "".join(map(_get_message_text, parts)).strip()
        case {"text": str(text)}:
            return text
    return "".join(_list_answers(message))


def _add_choices(row: Row, texts: list[str], answer: object) -> tuple[list[str], object]:
    """Append a multiple-choice row's options. An integer answer indexes them from 0, as in MMLU."""
    name, labels = row.find_name(("choices", "options")), list(ascii_uppercase)
    columns = (row.find_name([key, f"option_{key}", f"choice_{key}"]) for key in "abcde")
    value: Any = row.get_value([name]) if name else [row.fields.get(key or "") for key in columns]
    if isinstance(value, dict) and value.keys() >= {"label", "text"}:  # as in ARC
        labels, value = _list_answers(value["label"]), value["text"]
    elif isinstance(value, dict):  # by letter, as in MedQA
        labels, value = list(value), list(value.values())
    if not isinstance(value, list):
        return texts, answer
    choices = {k: text for k, v in zip(labels, value, strict=False) for text in _list_answers(v)}
    is_index = isinstance(answer, int) or (row.format == "csv" and answer not in choices.values())
    answer = {str(i): k for i, k in enumerate(choices) if is_index}.get(str(answer), answer)
    return [text + "".join(f"\n{k}. {v}" for k, v in choices.items()) for text in texts], answer


def _list_answers(value: object) -> list[str]:
    """Return the accepted answers. SQuAD and TriviaQA nest them, and GSM8K ends with "#### 18"."""
    match value:
        case {"value": answer, "aliases": aliases}:
            return _list_answers([answer, aliases])
        case {"text": answer} | {"content": answer}:
            return _list_answers(answer)
        case list() | tuple():
            return list(dict.fromkeys(answer for each in value for answer in _list_answers(each)))
        case str() | Real() | None:
            text = "" if value is None or value != value else str(value)
            text = re.sub(r"(?s)\A.*\n#### (?=\S+\s*\Z)", "", text).strip()
            return [text] if text else []
    raise InputError(f"An expected answer must be text, a number or a list, not {value!r:.60}.")


def _read_assertions(row: Row) -> dict[str, list[str]]:
    """Return the texts of promptfoo's `assert` list or `__expected` columns, by assertion type."""
    items: Any = row.fields.get("assert") or []
    items = list(items) if isinstance(items, list) else [items]
    assertions: dict[str, list[str]] = {}
    for name, cell in row.fields.items():
        if name.startswith("__expected") and (cell := str(cell or "").strip()):
            match = ASSERTION_PATTERN.match(cell)
            name, start = (match[1] or match[0], match.end()) if match else ("equals", 0)
            items.append({"type": name, "value": cell[start:]})
    for item in items:
        name = str(item.get("type") if isinstance(item, dict) else None)
        kind = re.sub("^contains$", "contains-all", name.replace("icontains", "contains"))
        value = item.get("value") if kind in ASSERTION_TYPES and "transform" not in item else None
        is_list = isinstance(value, str) and "-" in name
        answers = _list_answers(str(value).split(",") if is_list else value)
        is_repeated = kind == "contains-any" and kind in assertions
        if not answers or is_repeated or re.search(r"file://|\{\{", str(value)):
            raise InputError(
                f"{row.location} has the assertion {item!r:.100}, which ppc cannot apply. Use "
                "equals, contains, contains-all or one contains-any, with literal values."
            )
        assertions[kind] = assertions.get(kind, []) + answers
    return assertions


def _format_assertions(assertions: dict[str, list[str]]) -> str:
    texts = [text for answers in assertions.values() for text in answers]
    is_plain = len(texts) <= 1 and "equals" not in assertions
    return "".join(texts) if is_plain else json.dumps(assertions, ensure_ascii=False)


def _parse_assertions(expected: str) -> dict[str, list[str]]:
    with suppress(ValueError, RecursionError):
        value = json.loads(expected)
        if isinstance(value, dict) and value and value.keys() <= {*ASSERTION_TYPES}:
            return {name: _list_answers(texts) or [""] for name, texts in value.items()}
    return {"contains-all": [expected]}


def _classify_output(output: str, expected: str) -> bool | list[str] | None:
    """Return True if correct, None if `output` is only reasoning, or its first sentence's terms."""
    text, assertions = remove_reasoning(output), _parse_assertions(expected)
    if output and not text:
        return None
    any_of, all_of, exact = (assertions.get(name, []) for name in ASSERTION_TYPES)
    has_answer = partial(contains_answer, text)
    has_answers = all(map(has_answer, all_of + exact)) and (
        not any_of or any(map(has_answer, any_of))
    )
    if has_answers and all(split_terms(text) == split_terms(answer) for answer in exact):
        return True
    return split_terms(next(iter(SENTENCE_PATTERN.findall(text)), text)) or text.split()
