from hypothesis import example, given
from hypothesis import strategies as st

from ppc.file_io import escape_csv_formula, read_text, unescape_csv_formula


@given(st.text("'=+-@ \ta"))
@example("'- already escaped")
@example("'quoted'")
def test_csv_formula_escaping_is_safe_and_invertible(cell):
    escaped = escape_csv_formula(cell)
    assert not escaped.lstrip().startswith(tuple("=+-@"))
    assert unescape_csv_formula(escaped) == cell


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
@example("€5 £ Ã©")
@example("# coding: cp1252\né")
def test_unicode_text_is_decoded_exactly(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "decoded.txt"
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        path.write_bytes(text.encode(encoding))
        assert read_text(path, newline="") == text
