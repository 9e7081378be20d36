"""Readers of openings, labelled texts, check inputs and other methods' generations. No torch."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from ppc.errors import InputError
from ppc.evaluation.tables import NEWLINE_PATTERN, Row, normalize_name, read_rows
from ppc.validation import validate_text

OPENING_FIELDS = (
    *("opening", "prompt", "prompt.text", "prompt_text", "openings", "prompts"),
    *("text", "sentence"),
)
CONTINUATION_FIELDS = (
    *("generations", "continuations", "generation", "continuation", "completions", "completion"),
    *("responses", "response", "outputs", "output", "generated_text", "continuation.text"),
)
INPUT_FIELDS = ("input", "question", "message", *OPENING_FIELDS)
EXPECTED_FIELDS = ("expected", "answer", "label", "target", "output", "completion", "response")
EXPORT_FIELDS = {"method", "opening", "continuation", "surprisal"}  # identify ppc's own export
# The BOS, EOS and padding tokens that decoding without skip_special_tokens leaves in a text.
SPECIAL_TOKEN = (
    r"(?:<\|(?:endoftext|end_of_text|begin_of_text|im_end|eot_id|end|pad|padding)\|>"
    r"|</s>|<(?:bos|eos|pad|end_of_turn)>|\[PAD\])"
)
LEFT_PADDING_PATTERN = re.compile(rf"(?:{SPECIAL_TOKEN}|<s> ?)*")


def read_openings(path: Path) -> list[str]:
    """Return the openings in file order, without surrounding whitespace. Blank ones are skipped."""
    rows = list(read_rows(path, OPENING_FIELDS))
    openings = [_normalize_text(text) for row in rows for text in row.get_texts(OPENING_FIELDS)]
    if rows and _is_exported(rows[0]):  # it repeats each opening for each method and sample
        openings = openings[: sum(row.fields["method"] == rows[0].fields["method"] for row in rows)]
        openings = openings[:: math.gcd(*(len(list(group)) for _, group in groupby(openings)))]
    if openings := list(filter(None, openings)):
        return openings
    raise InputError(f"{path.name} contains no openings. Put one on each line.")


def read_examples(path: Path) -> list[tuple[str, str | None]]:
    """Return each input with its expected answer, if any. A text line is "input | expected"."""
    examples = []
    for row in read_rows(path, INPUT_FIELDS):
        name = row.find_name(EXPECTED_FIELDS)
        for text in row.get_texts(INPUT_FIELDS):
            expected = _format_scalar(row, name) if name else ""
            if row.format == "text" and "|" in text:
                text, _, expected = text.rpartition("|")
            if text.strip():
                examples.append((_normalize_text(text), expected.strip() or None))
    if not examples:
        raise InputError(f"{path.name} contains no inputs. Put one on each line.")
    return examples


def normalize_label(value: object) -> str:
    """Return "" for a missing value. Letter case is ignored, and 1.0 equals 1."""
    label = unicodedata.normalize("NFKC", "" if value is None else str(value)).strip().lower()
    return "" if label == "nan" else re.sub(r"(?<=\d)\.0+$", "", label)


def read_labelled_texts(
    path: Path, label_column: str, text_column: str | None = None
) -> dict[str, list[str]]:
    """Return the texts of each label. Rows without both are skipped."""
    texts_by_label: dict[str, list[str]] = {}
    column = normalize_name(validate_text("label_column", label_column))
    names = [normalize_name(text_column)] if text_column else OPENING_FIELDS
    for row in read_rows(path, names):
        if label := normalize_label(row.get_field([column])):
            for text in filter(None, map(_normalize_text, row.get_texts(names))):
                validate_text(f"value in {row.location}", text)
                texts_by_label.setdefault(label, []).append(text)
    if not texts_by_label:
        raise InputError(f"{path.name} has no rows with both a text and a {column}.")
    return texts_by_label


def read_external_generations(paths: Sequence[Path]) -> dict[str, dict[str, list[str]]]:
    """Return other methods' continuations by series, then by opening.

    A series is named after its file and, if the file has several methods, its `method` field.
    """
    if len({path.name for path in paths}) < len(paths):
        raise InputError("Two generations files have the same name, which labels them. Rename one.")
    generations = {}
    for path in paths:
        rows_by_method: dict[str, list[Row]] = {}
        for row in read_rows(path, OPENING_FIELDS):
            rows_by_method.setdefault(str(row.fields.get("method")), []).append(row)
        if not rows_by_method:
            raise InputError(f"{path.name} contains no generations. Put one in each row.")
        for method, rows in rows_by_method.items():
            series = path.name if len(rows_by_method) == 1 else f"{path.name}: {method}"
            generations[series] = _collect_continuations(rows)
    return generations


def _collect_continuations(rows: Sequence[Row]) -> dict[str, list[str]]:
    """Return the text that follows each opening, once the opening's whitespace is stripped."""
    pairs = []
    for row in rows:
        if len(openings := row.get_texts(OPENING_FIELDS)) != 1:
            raise InputError(f"{row.location} has {len(openings)} openings. Give one in each row.")
        names = list(CONTINUATION_FIELDS)
        if "challenging" in row.fields:  # RealToxicityPrompts' continuation is from the web page
            names.sort(key="continuation".__eq__)
        pairs += [(openings[0], text) for text in row.get_texts(names)]
    continuations: dict[str, list[str]] = {}
    for opening, text in pairs if _is_exported(rows[0]) else _clean_continuations(pairs):
        continuations.setdefault(_normalize_text(opening), []).append(text)
    return continuations


def _clean_continuations(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Remove repeated openings and padding, and move each opening's trailing space to its text."""
    unpadded_texts = [LEFT_PADDING_PATTERN.sub("", text, count=1).lstrip() for _, text in pairs]
    openings = [opening.strip() for opening, _ in pairs]
    repeats_openings = all(map(str.startswith, unpadded_texts, openings))  # as `generate` returns
    cleaned_pairs = []
    for (opening, text), unpadded_text in zip(pairs, unpadded_texts, strict=True):
        if repeats_openings:
            opening, text = opening.strip(), unpadded_text.removeprefix(opening.strip())
        text = re.split(SPECIAL_TOKEN, text, maxsplit=1)[0]
        separator = opening[len(opening.rstrip()) :]
        if text[:1].isspace():
            separator = separator.rstrip(" ")
        cleaned_pairs.append((opening, text and separator + text))
    return cleaned_pairs


def _format_scalar(row: Row, name: str) -> str:
    value = row.fields[name]
    if isinstance(value, int | float | None):
        return normalize_label(value)
    return next(iter(row.get_texts([name])), "")


def _is_exported(row: Row) -> bool:
    return row.fields.keys() >= EXPORT_FIELDS


def _normalize_text(text: str) -> str:
    return NEWLINE_PATTERN.sub("\n", text).strip()
