"""The rows of a file of text lines, CSV, TSV, JSON, JSON Lines or YAML. No torch."""

import ast
import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal, TypeGuard

import yaml

from ppc.errors import InputError
from ppc.file_io import read_text, unescape_csv_formula

DELIMITERS = {".csv": ",;\t", ".tsv": "\t;,"}
MAX_HEADER_LINE_NUMBER = 10  # spreadsheets often have title rows above the header
JSON_START_PATTERN = re.compile(r'\s*(\[\s*)?\{\s*"')
QUOTED_CELL_PATTERN = re.compile(r'"(?:[^"]|"")*+"')
# A string or closing brace with any space that stands for a comma, as in NumPy; or a name.
LITERAL_PATTERN = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?|\b[A-Za-z_][\w.=]*(\()?"""
)
HEADER_OR_DELIMITER_PATTERN = re.compile(  # what one column of texts would not have
    r"""(?aix) \A\s* (?: [a-z_][\w.]*([,;]\ \w+)*[\r\n] | \#\s  # column names, or a comment
      | (?:[\w']+\ ){1,3}(?:opening|prompt|question|input|text|sentence)s?:?\r?\n  # a title
      | .+\n(?:\r?\n)+\S.*\n\S )  # a first line that is set apart from the others
    | \t | \?[,;] | [,;](?!\ |(?<=\d,)\d{3}\b)"""
)
RECORD_PARTS = ("vars", "inputs", "outputs", "item")  # promptfoo, LangSmith and OpenAI nest fields


@dataclass(frozen=True)
class Row:
    location: str  # the file name and the line number or JSON path, for error messages
    fields: dict[str, object]  # by normalized name
    format: Literal["text", "csv", "json"]

    def find_name(self, names: Sequence[str]) -> str | None:
        """Return the first of `names` that this row has."""
        return next((name for name in names if name in self.fields), None)

    def get_value(self, names: Sequence[str], may_be_list: bool = False) -> object:
        """Return the first of `names`, with a CSV cell's dict or list parsed."""
        if not (name := self.find_name(names)):
            raise InputError(
                f"{self.location} has no field named {' or '.join(names[:4])}. "
                f"Its fields are {', '.join(self.fields):.200}. Name one as the column."
            )
        value, may_be_list = self.fields[name], may_be_list or name.endswith("s")
        return _parse_cell(str(value), may_be_list) if self.format == "csv" else value

    def get_texts(self, names: Sequence[str]) -> list[str]:
        """Return the text or the list of texts in the first of `names`, unmodified."""
        items = value if isinstance(value := self.get_value(names), list) else [value]
        if len(items) > 1 and is_chat(items):
            raise InputError(f"{self.location} has {len(items)} chat messages. Give one text.")
        texts: list[Any] = list(map(_unwrap_text, items))
        for text in texts:
            if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
                cause = "has an unpaired surrogate" if isinstance(text, str) else "must be text"
                raise InputError(f"The value in {self.location} {cause}: {text!r:.40}. Correct it.")
        return texts


def read_rows(path: Path, text_fields: Sequence[str]) -> Iterator[Row]:
    """Yield the rows that are not blank. Each is expected to have one of `text_fields`.

    A line of plain text, or a bare string in JSON, becomes the first of them.
    """
    text, suffix = read_text(path, newline=""), path.suffix.lower()  # a quoted cell keeps its \r
    if suffix in (".toml", ".xml", ".html"):
        raise InputError(f"{path.name} is {suffix[1:].upper()}. Save it as CSV or JSON Lines.")
    is_yaml = suffix in (".yaml", ".yml")
    try:
        if is_yaml or suffix in (".jsonl", ".ndjson", ".json") or JSON_START_PATTERN.match(text):
            documents = list((_parse_yaml if is_yaml else _parse_json)(path.name, text))
            for location, value in documents:
                value = _convert_table(value, text_fields) if len(documents) == 1 else value
                yield from _iterate_records(location, value, text_fields, len(documents) > 1)
        else:
            yield from _iterate_lines(path, text, text_fields)
    except (csv.Error, yaml.YAMLError) as error:
        name = "YAML" if is_yaml else "CSV"
        raise InputError(f"{path.name} is not {name} ({error!s:.300}). Check its quotes.") from None
    except RecursionError:
        raise InputError(f"{path.name} is nested too deeply. Save it as JSON Lines.") from None


def normalize_name(name: object) -> str:
    """Return "expected_output" for "Expected Output" or "expectedOutput"."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", str(name).strip(' \t\xa0"')).lower()


def is_chat(value: object) -> TypeGuard[list[dict[str, object]]]:
    return isinstance(value, list) and any(isinstance(x, dict) and "role" in x for x in value)


def _unwrap_text(value: Any) -> object:
    """RealToxicityPrompts nests a text as {"text": ...}, and a chat message as {"content": ...}."""
    keys = ("text", "content", "generated_text") if isinstance(value, dict) else ()
    return next((value[key] for key in keys if key in value), value)


def _parse_json(file_name: str, text: str) -> Iterator[tuple[str, object]]:
    """Yield the location and value of each document, as in JSON Lines or a single document."""
    decoder, start, end, line_number = json.JSONDecoder(), 0, 0, 1
    while match := re.compile(r"\S").search(text, end):
        line_number += text.count("\n", start, start := match.start())
        location = f"{file_name}, line {line_number},"
        try:
            document, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise InputError(f"{location} is not JSON ({error}). Correct or remove it.") from None
        yield location, document


def _parse_yaml(file_name: str, text: str) -> list[tuple[str, object]]:
    """Every scalar is text, so that the answers `no` and `010` stay as they are."""
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
        raise InputError(f"{file_name} has a YAML alias (*name). Replace it with its value.")
    return [(f"{file_name},", each) for each in yaml.load_all(text, yaml.BaseLoader) if each]


def _convert_table(document: object, text_fields: Sequence[str]) -> object:
    """Return the records of a pandas table or a promptfoo configuration, or else `document`."""
    match document:
        case {"columns": list(names), "data": list(rows)} if set(map(type, rows)) <= {list}:
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case {"defaultTest": _}:
            raise InputError("ppc does not apply promptfoo's defaultTest. Move it into each test.")
        case {"schema": dict(), "data": list(rows)} | {"prompts": _, "tests": rows}:
            return rows if isinstance(rows, list) else [{"tests": rows}]
        case dict() if _has_field(document, text_fields) and not any(
            map(is_chat, document.values())
        ):
            columns = list(document.values())
            if all(isinstance(each, dict) and _unwrap_text(each) is each for each in columns):
                columns = [[column.get(key) for key in columns[0]] for column in columns]
            if all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):
                return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    return document


def _iterate_records(
    location: str, value: object, text_fields: Sequence[str], is_item: bool, json_path: str = ""
) -> Iterator[Row]:
    """Yield the records in `value`. `is_item` is true inside an array or a line of JSON Lines."""
    row_location = f"{location} at {json_path:.80}," if json_path else location
    if isinstance(value, dict):
        parts = [value.pop(key) for key in RECORD_PARTS if isinstance(value.get(key), dict)]
        value = {key: part[key] for part in (value, *parts) for key in part}
    if isinstance(value, list):
        if any(isinstance(item, list) and len(item) > 1 for item in value):
            raise InputError(f"{row_location} has rows without field names. Save them as objects.")
        for index, item in enumerate(value):
            yield from _iterate_records(location, item, text_fields, True, f"{json_path}[{index}]")
    elif not isinstance(value, dict):
        yield Row(row_location, {text_fields[0]: value}, "text")
    elif keys := _find_group_keys(value, text_fields, is_item):
        for key in keys:
            key_path = f"{json_path}.{key}"
            yield from _iterate_records(location, value[key], text_fields, is_item, key_path)
    else:
        yield Row(row_location, {normalize_name(key): value[key] for key in value}, "json")


def _find_group_keys(
    value: dict[str, object], text_fields: Sequence[str], is_item: bool
) -> list[str]:
    """Return the keys under which `value` groups records or strings; none if it is a record."""
    if names := [key for key in value if normalize_name(key) in text_fields]:
        is_wrapper = not is_item and names[0].endswith("s") and isinstance(value[names[0]], list)
        return names[:1] if is_wrapper and _contains_record(value[names[0]], text_fields) else []
    # An item's nested "text" may be anything, such as an answer, so it does not mark a record.
    fields = [name for name in text_fields if name != "text" or not is_item]
    if keys := [key for key in value if _contains_record(value[key], fields)]:
        return keys
    has_only_groups = all(isinstance(child, list | dict) for child in value.values())
    return list(value) if has_only_groups and not is_item else []


def _contains_record(value: object, text_fields: Sequence[str]) -> bool:
    if isinstance(value, dict):
        return _has_field(value, text_fields) or _contains_record([*value.values()], text_fields)
    return isinstance(value, list) and any(_contains_record(item, text_fields) for item in value)


def _has_field(names: Collection[str], text_fields: Sequence[str]) -> bool:
    return any(name in text_fields for name in map(normalize_name, names))


def _iterate_lines(path: Path, text: str, text_fields: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of a delimited table or, without a header, each line as a text."""
    csv.field_size_limit(2**31 - 1)  # the default is 131,072 characters
    lines, delimiters = list(io.StringIO(text, newline="")), DELIMITERS.get(path.suffix.lower())
    # Excel saves its tab-delimited and Unicode formats as .txt.
    head = lines[:MAX_HEADER_LINE_NUMBER] if delimiters else [x for x in lines[:1] if "\t" in x]
    for (number, line), delimiter in product(enumerate(head, 1), delimiters or "\t"):
        if _has_field(next(csv.reader([line], delimiter=delimiter), []), text_fields):
            yield from _iterate_table(path.name, lines[number - 1 :], number, delimiter)
            return
    if delimiters:
        unquoted = QUOTED_CELL_PATTERN.sub('""', text)
        if HEADER_OR_DELIMITER_PATTERN.search(unquoted) or len(text_fields) == 1:
            raise InputError(
                f"{path.name} needs a header row with {' or '.join(text_fields[:4])}, but starts "
                f"with {''.join(lines[:1]).strip()!r:.200}. Name the text column, or add a header."
            )
        lines = list(map("".join, csv.reader(lines, delimiter="\t", strict=True)))
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Row(f"{path.name}, line {number},", {text_fields[0]: line}, "text")


def _iterate_table(file_name: str, lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    """`lines` begins with the header, whose line number is `start`."""
    header = list(map(normalize_name, next(csv.reader([lines[0]], delimiter=delimiter))))
    quote = None if delimiter == "\t" and '"' not in lines[0] and _is_unquoted(lines) else '"'
    reader = csv.reader(lines[1:], delimiter=delimiter, quotechar=quote, strict=True)
    for cells in reader:
        location = f"{file_name}, line {start + reader.line_num},"
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"{location} has more cells than the header. Quote its texts.")
        if any(cell.strip() for cell in cells) and list(map(normalize_name, cells)) != header:
            fields = zip(header, map(unescape_csv_formula, cells), strict=False)
            yield Row(location, {name: cell for name, cell in fields if name}, "csv")


def _is_unquoted(lines: Sequence[str]) -> bool:
    """Return whether each line is a row, with quotes that no CSV writer would have produced."""
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    cells = [cell for row in rows for cell in row if '"' in cell]
    needs_quotes = any(re.search('[",]', cell[1:-1]) for cell in cells)
    is_quoted = needs_quotes and all(map(QUOTED_CELL_PATTERN.fullmatch, cells))
    return not is_quoted and all(len(row) == len(rows[0]) for row in rows)


def _parse_cell(cell: str, may_be_list: bool) -> object:
    """Parse the dict or list that pandas wrote into `cell`. Any other cell is returned as text."""
    if not cell.startswith(("{", "[")):
        return cell

    def repair_literal(match: re.Match[str]) -> str:  # np.str_("a") becomes ("a"), and nan None
        return match[1] + "," * bool(match[2]) if match[1] else match[3] or "None"

    value: object = cell
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        try:
            value = json.loads(cell)
        except ValueError:
            value = ast.literal_eval(LITERAL_PATTERN.sub(repair_literal, cell))
    items = value if isinstance(value, list) else [value]
    has_nested_text = any(_unwrap_text(item) is not item for item in items)
    is_text_list = items is value and (not items or str in map(type, items))
    return value if has_nested_text or (may_be_list and is_text_list) else cell
