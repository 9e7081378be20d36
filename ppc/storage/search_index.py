"""The `runs.words` column and its FTS5 index.

The column's lines are the run's name, id, kind, model and summary, followed by its texts.
"""

from sqlite3 import Connection

NAME_LINE, SUMMARY_LINE = 0, 4


def normalize_text(text: str) -> str:
    return text.casefold().replace("\0", " ")


def set_indexed_line(db: Connection, number: int, line_index: int, text: str) -> None:
    (words,) = db.execute("select words from runs where number = ?", [number]).fetchone()
    lines = words.split("\n")
    lines[line_index] = normalize_text(text)
    db.execute("update runs set words = ? where number = ?", ["\n".join(lines), number])


def purge_deleted_terms(db: Connection) -> None:
    """Merge the index into one segment, which drops the terms of deleted rows.

    FTS5's `secure-delete` option is faster, but SQLite before 3.42 cannot open such an index.
    """
    db.execute("insert into runs_fts (runs_fts) values ('optimize')")
