"""Every run, in one SQLite file."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import batched
from pathlib import Path

from msgspec import ValidationError, to_builtins
from platformdirs import user_data_path

from ppc.errors import InputError, RunNotFoundError, StoreError
from ppc.evaluation.results import ScoredContinuations
from ppc.storage import search_index
from ppc.storage.records import LIBRARY_KINDS, PairRun, Run, RunSummary
from ppc.validation import validate_text

SCHEMA_VERSION = 2  # the number of migrations
MAX_TITLE_LENGTH = 80
MAX_FULL_QUOTAS = 50  # a user can return as a new owner, so the whole file has a limit too
MAX_SEARCH_LENGTH = 1000
TRIGRAM_LENGTH = 3  # the index cannot match a shorter term
MAX_INDEXED_TERMS, MAX_INDEXED_LENGTH = 8, 12  # a lookup reads one list of positions per trigram
DECODE_ERRORS = AttributeError, KeyError, TypeError, ValueError, ValidationError
SUMMARY_COLUMNS = ", ".join(column.name for column in fields(RunSummary))
USAGE_QUERY = """
select (select total(bytes) from runs where owner = :owner)
     + (select total(length(content)) from contents
        where hash in (select hash from runs join files using (number) where owner = :owner)),
       (page_count - freelist_count) * page_size
from pragma_page_count, pragma_freelist_count, pragma_page_size
"""


def format_title(texts: Iterable[str]) -> str:
    title = " ".join(next((text for text in texts if text.strip()), "").split())
    return title if len(title) <= MAX_TITLE_LENGTH else title[: MAX_TITLE_LENGTH - 1] + "…"


def get_default_path() -> Path:
    return Path(os.environ.get("PPC_DB") or user_data_path("ppc", False) / "ppc.db").expanduser()


@dataclass(frozen=True)
class RunStore:
    """One owner's runs, and by id any shared run. The local user's `owner` is empty.

    Each call opens its own connection, so any thread may use a store. In queries, `+owner`
    keeps SQLite from choosing the owner's index over a more selective one.
    """

    path: Path = field(default_factory=get_default_path)
    owner: str = ""
    quota_bytes: int | None = None

    def add_run(
        self, run: Run, search_texts: Sequence[str], cache_key: str | None = None, name: str = ""
    ) -> None:
        """Store `run` atomically, once. The first nonblank one of `search_texts` is its title."""
        words = "\n".join(["", run.id, run.kind, run.model, run.summary, *search_texts])
        details = json.dumps(run.settings.to_json()), json.dumps(run.result.to_json())
        row = {key: getattr(run, key) for key in ("id", "kind", "created", "model", "summary")}
        row |= {"owner": self.owner, "cache_key": cache_key, "name": "", "shared": 0, "bytes": 0}
        row |= {"title": format_title(search_texts), "words": search_index.normalize_text(words)}
        row["in_library"] = run.kind in LIBRARY_KINDS and "soft" in run.files
        with self._connect(write=True) as db:
            if db.execute("select 1 from runs where id = ?", [run.id]).fetchone():
                return
            query = f"insert into runs ({', '.join(row)}) values (:{', :'.join(row)})"
            number = db.execute(query, row).lastrowid
            assert number is not None
            if name:
                self._set_name(db, number, name)
            db.execute("insert into details values (?, ?, ?)", [number, *details])
            for role, content in run.files.items():
                digest = hashlib.sha256(content).hexdigest()
                db.execute("insert or ignore into contents values (?, ?)", [digest, content])
                db.execute("insert into files values (?, ?, ?)", [number, role, digest])
            self._enforce_quota(db, number, [words, *details])

    def update_run(self, run: Run, shards: Mapping[int, list[ScoredContinuations]]) -> None:
        """Replace the stored summary and result of `run`, and add `shards` by index."""
        with self._connect(write=True) as db:
            number, result = self._get_number(db, run.id), json.dumps(run.result.to_json())
            db.execute("update runs set summary = ? where number = ?", [run.summary, number])
            db.execute("update details set result = ? where number = ?", [result, number])
            search_index.set_indexed_line(db, number, search_index.SUMMARY_LINE, run.summary)
            rows = [
                (number, index, json.dumps(to_builtins(shard))) for index, shard in shards.items()
            ]
            self._enforce_quota(db, number, [content for _, _, content in rows])
            db.executemany("insert or ignore into parts values (?, ?, ?)", rows)

    def rename_run(self, run_id: str, name: str) -> None:
        with self._connect(write=True) as db:
            self._set_name(db, self._get_number(db, run_id), name)

    def set_shared(self, run_id: str, shared: bool = True) -> None:
        with self._connect(write=True) as db:
            number = self._get_number(db, run_id)
            db.execute("update runs set shared = ? where number = ?", [shared, number])

    def delete_run(self, run_id: str) -> None:
        with self._connect(write=True) as db:
            number = self._get_number(db, run_id)
            db.execute(
                "delete from contents where hash in (select hash from files where number = :run) "
                "and not exists "
                "(select 1 from files where hash = contents.hash and number != :run)",
                {"run": number},
            )
            for table in "parts", "files", "details", "runs":
                db.execute(f"delete from {table} where number = ?", [number])
            search_index.purge_deleted_terms(db)

    def get_run(self, run_id: str) -> Run:
        validate_text("run id", run_id)
        for run in self._select_runs("id = ? and (+owner = ? or shared)", run_id):
            return run
        raise RunNotFoundError(run_id)

    def find_cached_run(self, cache_key: str) -> Run | None:
        return next(self._select_runs("cache_key = ? and +owner = ?", cache_key), None)

    def find_id_by_name(self, name: str) -> str | None:
        with self._connect() as db:
            query = "select id from runs where name = ? and owner = ? and name != ''"
            return next((run_id for (run_id,) in db.execute(query, [name, self.owner])), None)

    def find_pair_runs(self, toward: str, away: str, n: int) -> list[PairRun]:
        """Return the runs that compressed these two contexts to `n`, for any model."""
        condition = "cache_key > '' and kind = 'pair' and instr(settings, ?) and +owner = ?"
        return [
            run
            for run in self._select_runs(condition, json.dumps(toward))
            if (run.settings.toward, run.settings.away, run.settings.config.n) == (toward, away, n)
        ]

    def get_summary(self, run_id: str) -> RunSummary:
        with self._connect() as db:
            query = f"select {SUMMARY_COLUMNS} from runs where number = ?"
            return _parse_summary(db.execute(query, [self._get_number(db, run_id)]).fetchone())

    def search_runs(
        self, search: str = "", limit: int = 50, offset: int = 0, library_only: bool = False
    ) -> list[RunSummary]:
        """Return the runs that contain every term of `search`, newest first."""
        if len(search := validate_text("search", search)) > MAX_SEARCH_LENGTH:
            raise InputError(
                f"search has {len(search):,} characters; the limit is {MAX_SEARCH_LENGTH:,}. "
                "Use fewer words."
            )
        terms = sorted(set(search_index.normalize_text(search).split()), key=len, reverse=True)
        source, order, values = "runs", "number", [self.owner]
        conditions = ["owner = ?", *["in_library = 1"] * library_only]
        prefixes = [term[:MAX_INDEXED_LENGTH] for term in terms[:MAX_INDEXED_TERMS]]
        if prefixes := [prefix for prefix in prefixes if len(prefix) >= TRIGRAM_LENGTH]:
            source, order = "runs_fts cross join runs on number = runs_fts.rowid", "runs_fts.rowid"
            conditions.append("runs_fts match ?")
            values.append(" ".join('"' + prefix.replace('"', '""') + '"' for prefix in prefixes))
        scanned_terms = [term for term in terms if term not in prefixes]
        conditions += ["instr(runs.words, ?)"] * len(scanned_terms)
        query = (
            f"select {SUMMARY_COLUMNS} from {source} where {' and '.join(conditions)} "
            f"order by {order} desc limit ? offset ?"
        )
        with self._connect() as db:
            rows = db.execute(query, [*values, *scanned_terms, limit, offset])
            return list(map(_parse_summary, rows))

    def list_shard_indices(self, run_id: str) -> list[int]:
        with self._connect() as db:
            number = self._get_number(db, run_id, allow_shared=True)
            query = "select part from parts where number = ? order by part"
            return [index for (index,) in db.execute(query, [number])]

    def read_shards(self, run_id: str, indices: Iterable[int]) -> Iterator[ScoredContinuations]:
        """Read in batches, which bounds memory and holds no connection across a yield."""
        query = (
            "select content from parts "
            "where number = ? and part in (select value from json_each(?)) order by part"
        )
        for batch in batched(indices, 64):
            with self._connect() as db:
                number = self._get_number(db, run_id, allow_shared=True)
                rows = db.execute(query, [number, json.dumps(batch)]).fetchall()
            for (content,) in rows:
                with _translate_decode_errors(run_id):
                    shard = [ScoredContinuations(**values) for values in json.loads(content)]
                yield from shard

    def _select_runs(self, condition: str, value: str) -> Iterator[Run]:
        """Yield matching runs, newest first. `condition` binds `value` and then the owner."""
        query = (
            "select number, id, kind, created, model, summary, settings, result "
            f"from runs left join details using (number) where {condition} order by +number desc"
        )
        file_query = "select name, content from files join contents using (hash) where number = ?"
        with self._connect() as db:
            rows = list(map(dict, db.execute(query, [value, self.owner])))
            for row in rows:
                row["files"] = dict(db.execute(file_query, [row.pop("number")]))
        for row in rows:
            with _translate_decode_errors(row["id"]):
                run = Run.from_json(row | {k: json.loads(row[k]) for k in ("settings", "result")})
            yield run

    def _get_number(self, db: sqlite3.Connection, run_id: str, allow_shared: bool = False) -> int:
        query = "select number from runs where id = ? and (+owner = ? or shared and ?)"
        for (number,) in db.execute(
            query, [validate_text("run id", run_id), self.owner, allow_shared]
        ):
            return number
        raise RunNotFoundError(run_id)

    def _set_name(self, db: sqlite3.Connection, number: int, name: str) -> None:
        query = "select 1 from runs where owner = ? and name = ? and number != ?"
        if name and db.execute(query, [self.owner, name, number]).fetchone():
            raise InputError(f"name {name!r} is taken by another run. Choose a different name.")
        db.execute("update runs set name = ? where number = ?", [name, number])
        search_index.set_indexed_line(db, number, search_index.NAME_LINE, name)

    def _enforce_quota(self, db: sqlite3.Connection, number: int, texts: Iterable[str]) -> None:
        """Add `texts` to the run's size, and check the quotas. Each file counts once."""
        size = sum(map(len, texts))
        db.execute("update runs set bytes = bytes + ? where number = ?", [size, number])
        if not self.quota_bytes:
            return
        owner_bytes, total_bytes = db.execute(USAGE_QUERY, {"owner": self.owner}).fetchone()
        if total_bytes > self.quota_bytes * MAX_FULL_QUOTAS:
            raise StoreError("This server's storage is full.")
        if owner_bytes > self.quota_bytes:
            raise StoreError(
                f"Your history exceeds this server's limit of {self.quota_bytes / 1e6:g} MB. "
                "Delete some runs."
            )

    @contextmanager
    def _connect(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """With `write`, the block is one transaction, which closing rolls back on an error."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=30, isolation_level=None)) as db:
                db.execute("pragma secure_delete = on")
                (version,) = db.execute("pragma user_version").fetchone()
                if version > SCHEMA_VERSION:
                    raise StoreError(
                        f"The history database {self.path.name} has schema version {version}; this "
                        f"ppc supports {SCHEMA_VERSION}. Upgrade ppc, or use another PPC_DB."
                    )
                if version < SCHEMA_VERSION:
                    _migrate_database(db)
                db.row_factory = sqlite3.Row
                db.text_factory = partial(str, errors="replace")  # a damaged row is still listed
                db.execute("begin immediate" if write else "begin")
                yield db
                db.commit()
        except (OSError, sqlite3.Error) as error:
            raise StoreError(
                f"Cannot use the history database {self.path.name}: {error}. "
                "Check the disk, or set PPC_DB to another file."
            ) from error


def _migrate_database(db: sqlite3.Connection) -> None:
    from ppc.storage.migrations import apply_migrations

    try:
        db.execute("begin immediate")
        apply_migrations(db)
        db.commit()
    except sqlite3.OperationalError:  # on a full or read-only disk, existing runs stay readable
        db.rollback()
        if not db.execute("pragma table_info(runs)").fetchall():
            raise


@contextmanager
def _translate_decode_errors(run_id: str) -> Iterator[None]:
    try:
        yield
    except DECODE_ERRORS as error:
        raise StoreError(
            f"Cannot decode run {run_id}: {error}. It is damaged, or from a newer release. "
            "Delete it, or upgrade ppc."
        ) from None


def _parse_summary(row: sqlite3.Row) -> RunSummary:
    id_, kind, created, model, title, summary, name = (str(text or "") for text in row[:-1])
    return RunSummary(id_, kind, created, model, title, summary, name, bool(row["shared"]))
