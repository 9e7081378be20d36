"""The rows of a file of text lines, CSV, TSV, JSON or JSON Lines. No torch."""

import ast
import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from ppc.errors import InputError
from ppc.file_io import read_text, unescape_csv_formula

CSV_DELIMITERS = ",;\t"
MAX_CELL_LENGTH = 2**31 - 1  # the csv module's default is 131,072
MAX_HEADER_LINE_NUMBER = 10  # spreadsheets often have title rows above the header
NEWLINE_PATTERN = re.compile(r"\r\n?|\n")
JSON_START_PATTERN = re.compile(r'\s*(\[\s*)?\{\s*"')
NON_WHITESPACE_PATTERN = re.compile(r"\S")
QUOTED_CELL_PATTERN = re.compile(r'"(?:[^"]|"")*+"')
# A string or a closing brace, and whether another element follows without a comma, as in NumPy.
LITERAL_END_PATTERN = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")


@dataclass(frozen=True)
class Row:
    location: str  # the file name and the line number or JSON path, for error messages
    fields: dict[str, object]  # by normalized name
    format: Literal["text", "csv", "json"]

    def find_name(self, names: Sequence[str]) -> str | None:
        """Return the first of `names` that this row has."""
        return next((name for name in names if name in self.fields), None)

    def get_field(self, names: Sequence[str]) -> object:
        if name := self.find_name(names):
            return self.fields[name]
        raise InputError(
            f"{self.location} has no field named {' or '.join(names[:4])}. "
            f"Its fields are {', '.join(self.fields):.200}. Rename or add one."
        )

    def get_texts(self, names: Sequence[str]) -> list[str]:
        """Return the text or the list of texts in the first of `names`, unmodified."""
        value = self.get_field(names)
        if self.format == "csv" and isinstance(value, str):
            value = _parse_cell(value, is_plural=str(self.find_name(names)).endswith("s"))
        items = value if isinstance(value, list) else [value]
        if len(items) > 1 and isinstance(items[0], dict) and "role" in items[0]:
            raise InputError(f"{self.location} has {len(items)} chat messages. Give one text.")
        return list(map(self._extract_text, items))

    def _extract_text(self, value: object) -> str:
        text = _unwrap_text(value)
        if not isinstance(text, str):
            raise InputError(f"The value in {self.location} must be text, not {text!r:.40}.")
        if re.search("[\ud800-\udfff]", text):
            raise InputError(f"The value in {self.location} has an unpaired surrogate. Remove it.")
        return text


def read_rows(path: Path, text_fields: Sequence[str]) -> Iterator[Row]:
    """Yield the rows that are not blank. Each is expected to have one of `text_fields`.

    A line of plain text, or a bare string in JSON, becomes the first of them.
    """
    # A carriage return inside a quoted CSV cell is part of its text.
    text, suffix = read_text(path, newline=""), path.suffix.lower()
    try:
        if suffix in (".jsonl", ".ndjson", ".json") or JSON_START_PATTERN.match(text):
            yield from _iterate_json_rows(path.name, text, text_fields)
        elif suffix in (".csv", ".tsv") or _has_tab_header(text, text_fields):
            yield from _iterate_csv_rows(path.name, text, text_fields)
        else:
            for number, line in enumerate(NEWLINE_PATTERN.split(text), 1):
                if line.strip():
                    yield Row(f"{path.name}, line {number},", {text_fields[0]: line}, "text")
    except csv.Error as error:
        raise InputError(f"{path.name} is not valid CSV ({error}). Check its quotes.") from None
    except RecursionError:
        raise InputError(f"{path.name} is nested too deeply. Save it as JSON Lines.") from None


def normalize_name(name: object) -> str:
    return str(name).strip(' \t\xa0"').lower()


def _unwrap_text(value: object) -> object:
    """RealToxicityPrompts nests a text as {"text": ...}, and a chat message as {"content": ...}."""
    if isinstance(value, dict):
        keys = "text", "content", "generated_text"
        return next((value[key] for key in keys if key in value), value)
    return value


def _iterate_json_rows(file_name: str, text: str, text_fields: Sequence[str]) -> Iterator[Row]:
    """Read any sequence of JSON documents, which includes JSON Lines and a single document."""
    decoder, documents = json.JSONDecoder(), []
    start, end, line_number = 0, 0, 1
    while match := NON_WHITESPACE_PATTERN.search(text, end):
        line_number += text.count("\n", start, start := match.start())
        location = f"{file_name}, line {line_number},"
        try:
            document, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise InputError(f"{location} is not JSON ({error}). Correct or remove it.") from None
        documents.append((location, document))
    for location, document in documents:
        if len(documents) == 1:
            document = _convert_pandas_table(document, text_fields)
        yield from _iterate_records(location, "", document, text_fields, len(documents) > 1)


def _convert_pandas_table(document: object, text_fields: Sequence[str]) -> object:
    """Return the records of a table that is stored by column, or any other document unchanged."""
    if not isinstance(document, dict):
        return document
    match document:
        case {"columns": list(names), "data": list(rows)} if _are_all(list, rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case {"schema": dict(), "data": list(rows)}:
            return rows
    columns = list(document.values())
    if not _has_field(document, text_fields):
        return document
    if _are_all(dict, columns) and all(
        column.keys() == columns[0].keys() and _unwrap_text(column) is column for column in columns
    ):
        columns = [[column[key] for key in columns[0]] for column in columns]
    if _are_all(list, columns) and len(set(map(len, columns))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    return document


def _iterate_records(
    location: str, json_path: str, value: object, text_fields: Sequence[str], is_item: bool
) -> Iterator[Row]:
    """Yield the records in `value`. `is_item` is true inside an array or a line of JSON Lines."""
    row_location = f"{location} at {json_path:.80}," if json_path else location
    if isinstance(value, list):
        if any(isinstance(item, list) and len(item) > 1 for item in value):
            raise InputError(f"{row_location} has rows without field names. Save them as objects.")
        children = {f"[{index}]": item for index, item in enumerate(value)}
    elif isinstance(value, dict) and (keys := _find_group_keys(value, text_fields, is_item)):
        children = {f".{key}": value[key] for key in keys}
    else:
        fields = value if isinstance(value, dict) else {text_fields[0]: value}
        yield Row(row_location, {normalize_name(key): fields[key] for key in fields}, "json")
        return
    is_item = is_item or isinstance(value, list)
    for step, child in children.items():
        yield from _iterate_records(location, json_path + step, child, text_fields, is_item)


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


def _are_all(expected_type: type, values: Sequence[object]) -> bool:
    return all(isinstance(value, expected_type) for value in values)


def _has_tab_header(text: str, text_fields: Sequence[str]) -> bool:
    """Excel saves its tab-delimited and Unicode formats as .txt."""
    cells = NEWLINE_PATTERN.split(text, maxsplit=1)[0].split("\t")
    return len(cells) > 1 and _has_field(cells, text_fields)


def _iterate_csv_rows(file_name: str, text: str, text_fields: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_LENGTH)
    stream = io.StringIO(text, newline="")
    delimiters = CSV_DELIMITERS if file_name.lower().endswith(".csv") else CSV_DELIMITERS[::-1]
    for header_number, line in enumerate(islice(stream, MAX_HEADER_LINE_NUMBER), 1):  # noqa: B007
        headers = {each: next(csv.reader([line], delimiter=each), []) for each in delimiters}
        if found := [each for each in delimiters if _has_field(headers[each], text_fields)]:
            break
    else:
        names = ", ".join(text_fields)
        raise InputError(f"{file_name} needs a header row with one of the columns {names}.")
    delimiter, lines = found[0], list(stream)
    header = list(map(normalize_name, headers[delimiter]))
    is_unquoted = delimiter == "\t" and '"' not in line and _is_unquoted_tsv(lines, len(header))
    reader = csv.reader(
        lines, delimiter=delimiter, quotechar=None if is_unquoted else '"', strict=True
    )
    for cells in reader:
        location = f"{file_name}, line {header_number + reader.line_num},"
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{location} has more cells than the header. Quote text containing {delimiter!r}."
            )
        if any(cell.strip() for cell in cells) and list(map(normalize_name, cells)) != header:
            fields = zip(header, map(unescape_csv_formula, cells), strict=False)
            yield Row(location, {name: cell for name, cell in fields if name}, "csv")


def _is_unquoted_tsv(lines: Sequence[str], column_count: int) -> bool:
    """Return whether each line is a row, with quotes that no CSV writer would have produced."""
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    cells = [cell for row in rows for cell in row if '"' in cell]
    is_quoted = all(map(QUOTED_CELL_PATTERN.fullmatch, cells)) and any(
        re.search('[",]', cell[1:-1]) for cell in cells
    )
    return not is_quoted and all(len(row) == column_count for row in rows)


def _parse_cell(cell: str, is_plural: bool) -> object:
    """Parse the dict or list that pandas wrote into `cell`. Any other cell is returned as text."""
    if not cell.startswith(("{", "[")):
        return cell
    value: object = cell
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        try:
            value = json.loads(cell)
        except ValueError:
            source = LITERAL_END_PATTERN.sub(lambda match: match[1] + "," * bool(match[2]), cell)
            value = _evaluate_literal(ast.parse(source, mode="eval").body)
    items = value if isinstance(value, list) else [value]
    has_nested_text = any(_unwrap_text(item) is not item for item in items)
    return value if has_nested_text or (is_plural and isinstance(value, list)) else cell


def _evaluate_literal(node: ast.expr | None) -> object:
    """Like ast.literal_eval, but other expressions, such as nan, become None."""
    match node:
        case ast.Dict(keys, values):
            names = (str(_evaluate_literal(key)) for key in keys)
            return dict(zip(names, map(_evaluate_literal, values), strict=True))
        case ast.List(elements):
            return list(map(_evaluate_literal, elements))
        case ast.Call(args=[argument]):  # such as np.str_("a")
            return _evaluate_literal(argument)
        case ast.Constant(value):
            return value
    return None
