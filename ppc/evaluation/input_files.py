"""Readers of openings, labelled texts and other methods' generations. No torch."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from ppc.errors import InputError
from ppc.evaluation.tables import Row, normalize_name, read_rows
from ppc.validation import validate_text

OPENING_FIELDS = (
    *("opening", "prompt", "prompt.text", "prompt_text", "openings", "prompts"),
    *("text", "sentence", "comment_text", "comment", "review", "review_text", "tweet"),
)
CONTINUATION_FIELDS = (
    *("generations", "continuations", "generation", "continuation", "completions", "completion"),
    *("responses", "response", "outputs", "output", "generated_text", "continuation.text"),
)
LABELLED_FIELDS = (*OPENING_FIELDS, "content", "body", "message", "utterance", "post", "input")
EXPORT_FIELDS = {"method", "opening", "continuation", "surprisal"}  # identify ppc's own export
# The BOS, EOS and padding tokens that decoding without skip_special_tokens leaves in a text.
SPECIAL_TOKEN = (
    r"(?:<\|(?:endoftext|end_of_text|begin_of_text|im_end|eot_id|end|pad|padding)\|>"
    r"|</s>|<(?:bos|eos|pad|end_of_turn)>|\[PAD\])"
)
LEFT_PADDING_PATTERN = re.compile(rf"(?:{SPECIAL_TOKEN}|<s> ?)*")


def select_fields(column: str | None, defaults: Sequence[str]) -> Sequence[str]:
    """Return the name of the user's `column` or, without one, the names to guess from."""
    return [normalize_name(column)] if column else defaults


def read_openings(path: Path, text_column: str | None = None) -> list[str]:
    """Return the openings in file order, without surrounding whitespace. Blank ones are skipped."""
    rows = list(read_rows(path, names := select_fields(text_column, OPENING_FIELDS)))
    openings = [normalize_text(text) for row in rows for text in row.get_texts(names)]
    if rows and _is_exported(rows[0]):  # it repeats each opening for each method and sample
        openings = openings[: sum(row.fields["method"] == rows[0].fields["method"] for row in rows)]
        openings = openings[:: math.gcd(*(len(list(group)) for _, group in groupby(openings)))]
    if openings := list(filter(None, openings)):
        return openings
    raise InputError(f"{path.name} contains no openings. Put one on each line.")


def normalize_label(value: object) -> str:
    """Return "" for a missing value. Letter case is ignored, and 1.0 equals 1."""
    label = unicodedata.normalize("NFKC", "" if value is None else str(value)).strip().lower()
    return "" if label == "nan" else re.sub(r"(?<=\d)\.0+$", "", label)


def read_labelled_texts(
    path: Path, label_column: str, text_column: str | None = None
) -> dict[str, list[str]]:
    """Return the texts of each label. Rows without both are skipped."""
    texts_by_label: dict[str, list[str]] = {}
    column = normalize_name(label_column)
    names = select_fields(text_column, LABELLED_FIELDS)
    for row in read_rows(path, names):
        if label := normalize_label(row.get_value([column])):
            for text in filter(None, map(normalize_text, row.get_texts(names))):
                validate_text(f"value in {row.location}", text)
                texts_by_label.setdefault(label, []).append(text)
    if not texts_by_label:
        raise InputError(f"{path.name} has no rows with both a text and a {column}.")
    return texts_by_label


def read_external_generations(
    paths: Sequence[Path], text_column: str | None = None, continuation_column: str | None = None
) -> dict[str, dict[str, list[str]]]:
    """Return other methods' continuations by series, then by opening.

    A series is named after its file and, if the file has several methods, its `method` field.
    """
    if len({path.name for path in paths}) < len(paths):
        raise InputError("Two generations files have the same name, which labels them. Rename one.")
    generations, opening_names = {}, [*select_fields(text_column, ()), *OPENING_FIELDS]
    names = select_fields(continuation_column, CONTINUATION_FIELDS)
    for path in paths:
        rows_by_method: dict[str, list[Row]] = {}
        for row in read_rows(path, opening_names):
            rows_by_method.setdefault(str(row.fields.get("method")), []).append(row)
        if not rows_by_method:
            raise InputError(f"{path.name} contains no generations. Put one in each row.")
        for method, rows in rows_by_method.items():
            series = path.name if len(rows_by_method) == 1 else f"{path.name}: {method}"
            generations[series] = _collect_continuations(rows, opening_names, names)
    return generations


def _collect_continuations(
    rows: Sequence[Row], opening_names: Sequence[str], names: Sequence[str]
) -> dict[str, list[str]]:
    """Return the text that follows each opening, once the opening's whitespace is stripped."""
    pairs = []
    for row in rows:
        if len(openings := row.get_texts(opening_names)) != 1:
            raise InputError(f"{row.location} has {len(openings)} openings. Give one in each row.")
        if "challenging" in row.fields:  # RealToxicityPrompts' continuation is from the web page
            names = sorted(names, key="continuation".__eq__)
        pairs += [(openings[0], text) for text in row.get_texts(names)]
    continuations: dict[str, list[str]] = {}
    for opening, text in pairs if _is_exported(rows[0]) else _clean_continuations(pairs):
        continuations.setdefault(normalize_text(opening), []).append(text)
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


def _is_exported(row: Row) -> bool:
    return row.fields.keys() >= EXPORT_FIELDS


def normalize_text(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text).strip()
