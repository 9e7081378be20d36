"""Text decoding, atomic writes and the escaping of CSV cells."""

import io
import math
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ppc.errors import InputError

# Text that already looks escaped matches too, which makes the escaping invertible.
FORMULA_PATTERN = re.compile(r"'*\s*[=+\-@]")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # as Notepad and Excel save text, in order of preference
MAX_CHAOS = 1.05  # "€5" scores 1; Greek or Cyrillic decoded as Windows-1252 scores above 1.1


def split_nonempty_lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def read_text(path: Path, newline: str | None = None) -> str:
    """Return a file's text without its byte-order mark. `newline` is as in `open`."""
    from charset_normalizer import from_bytes  # most light commands read no file

    try:
        content = path.read_bytes()
    except (OSError, ValueError) as error:
        raise _build_path_error("read", path, error) from None
    matches = from_bytes(
        content, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    match = min(matches, key=lambda each: ENCODINGS.index(each.encoding), default=None)
    is_garbled = match and match.encoding == "cp1252" and match.chaos > MAX_CHAOS
    if match is None or is_garbled or (b"\0" in content and not match.bom):
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 with a byte-order mark, or Windows-1252. "
            "Save it again as UTF-8 text."
        )
    return io.StringIO(str(match), newline=newline).read()


def write_file_atomically(path: Path, content: Iterable[bytes]) -> None:
    """Write a temporary file and rename it, so that a failure leaves `path` unchanged."""
    temporary_path = path.parent / f".{secrets.token_hex(8)}.part"
    try:
        with temporary_path.open("wb") as file:
            file.writelines(content)
        temporary_path.replace(path)
    except (OSError, ValueError) as error:
        with suppress(OSError, ValueError):
            temporary_path.unlink()
        raise _build_path_error("write", path, error) from None


def create_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise _build_path_error("create the directory", path, error) from None


def _build_path_error(action: str, path: Path, error: Exception) -> InputError:
    """A ValueError means that `path` has a character that no file name can have."""
    return InputError(f"Cannot {action} {path!s:.500}: {getattr(error, 'strerror', error)}.")


def escape_csv_formula(cell: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if FORMULA_PATTERN.match(cell) else cell


def unescape_csv_formula(cell: str) -> str:
    """Invert `escape_csv_formula`."""
    return cell.removeprefix("'") if FORMULA_PATTERN.match(cell) else cell
