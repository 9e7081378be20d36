"""The database schema. Imported only when one is pending, because sqlite-utils loads pandas."""

import sqlite3

from sqlite_utils import Database, Migrations

from ppc.storage.search_index import SUMMARY_LINE, purge_deleted_terms, set_indexed_line

migrations = Migrations("ppc")


@migrations(name="create_runs")
def create_tables(db: Database) -> None:
    runs = db.table("runs")
    texts = ["id", "owner", "kind", "created", "model", "name", "title", "summary", "cache_key"]
    integers = ["number", "in_library", "shared", "bytes"]
    runs.create(dict.fromkeys(integers, int) | dict.fromkeys([*texts, "words"], str), pk="number")
    runs.create_index(["id"], unique=True)
    for columns in ["owner", "name"], ["owner", "in_library"], ["owner"], ["cache_key"]:
        runs.create_index(columns)
    runs.enable_fts(["words"], tokenize="trigram", create_triggers=True)
    db.table("details").create({"number": int, "settings": str, "result": str}, pk="number")
    # Many comparisons use one soft prompt, so a file is stored once, under its hash.
    db.table("contents").create({"hash": str, "content": bytes}, pk="hash")
    db.table("files").create({"number": int, "name": str, "hash": str}, pk=("number", "name"))
    db.table("files").create_index(["hash"])
    db.table("parts").create({"number": int, "part": int, "content": str}, pk=("number", "part"))


@migrations(name="repair_search_index")
def repair_search_index(db: Database) -> None:
    """Version 0.1 kept the terms of deleted runs, and each evaluation's first summary."""
    query = "select number, summary from runs where kind = 'evaluation'"
    for number, summary in db.execute(query).fetchall():
        set_indexed_line(db.conn, number, SUMMARY_LINE, summary)
    purge_deleted_terms(db.conn)


def apply_migrations(connection: sqlite3.Connection) -> None:
    db = Database(connection, execute_plugins=False)
    migrations.apply(db)
    db.execute(f"pragma user_version = {len(migrations.applied(db))}")
