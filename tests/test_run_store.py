import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import build_run
from hypothesis import given
from hypothesis import strategies as st

from ppc.cli.storage_commands import browse_history
from ppc.errors import InputError, RunNotFoundError, StoreError
from ppc.storage import migrations
from ppc.storage.run_store import SCHEMA_VERSION, RunStore

RELEASED_DATABASE = Path(__file__).parent / "fixtures" / "1" / "history.sqlite"
SECRET = "ζξψωφθ"  # no two trigrams share a first letter, so the index stores each nearly whole


def add_run(store, text="text", cache_key=None, **files):
    run = build_run(text, **files)
    store.add_run(run, [text], cache_key)
    return run


def execute_sql(store, query, *parameters):
    with closing(sqlite3.connect(store.path)) as db, db:
        db.execute("pragma secure_delete = on")
        return db.execute(query, parameters).fetchall()


def find_secret_fragments(store):
    content = store.path.read_bytes()
    bigrams = (SECRET[index : index + 2] for index in range(len(SECRET) - 1))
    return [bigram for bigram in bigrams if bigram.encode() in content]


@pytest.fixture
def released_store(store):
    shutil.copy(RELEASED_DATABASE, store.path)
    return store


def test_a_run_round_trips(store):
    run = add_run(store, "naïve 東京", "key", soft=b"\x00\xff")
    assert store.get_run(run.id) == run == store.find_cached_run("key")
    assert execute_sql(store, "pragma user_version") == [(SCHEMA_VERSION,)]


@pytest.mark.parametrize(
    ("search", "expected_indices"),
    [
        ("", [2, 1, 0]),
        ("house", [1, 0]),
        ("light keep", [0]),
        ("東京", [1]),
        ("éCOUTE", [2]),
        ("%", [2]),
    ],
)
def test_search_matches_every_term_in_any_case_newest_first(store, search, expected_indices):
    texts = ["The Lighthouse keeper", "A LIGHTHOUSE at 東京", "Écoute 100%"]
    for text in texts:
        add_run(store, text)
    expected = [texts[index] for index in expected_indices]
    assert [run.title for run in store.search_runs(search)] == expected
    assert [run.title for run in store.search_runs(search, limit=1, offset=1)] == expected[1:2]


@given(
    text=st.text(
        st.sampled_from("ab \"'*%_-:;()\\\0é🙂") | st.characters(codec="utf-8"), max_size=12
    )
)
def test_any_text_matches_itself(tmp_path_factory, text):
    store = RunStore(tmp_path_factory.mktemp("db") / "history.db")
    assert [add_run(store, text).id] == [run.id for run in store.search_runs(text)]


def test_search_follows_an_updated_summary(store):
    run = replace(build_run(), summary="0% done")
    store.add_run(run, ["first text", "second text"], name="my name")
    store.update_run(replace(run, summary="complete"), {})
    assert store.search_runs("0% done") == []
    assert len(store.search_runs("complete my name first second")) == 1


def test_a_shared_file_is_deleted_with_its_last_run(store):
    first, second = (add_run(store, soft=b"secret vectors") for _ in range(2))
    store.delete_run(first.id)
    assert store.get_run(second.id) == second
    store.delete_run(second.id)
    assert b"secret vectors" not in store.path.read_bytes()
    with pytest.raises(RunNotFoundError):
        store.delete_run(second.id)


@pytest.mark.parametrize("other_run_count", [0, 40])
def test_deleted_text_and_names_leave_the_file(store, other_run_count):
    run = add_run(store, SECRET[:4])
    for name in SECRET[2:], "renamed":
        store.rename_run(run.id, name)
    for index in range(other_run_count):
        add_run(store, f"other text {index}")
    assert find_secret_fragments(store)
    store.delete_run(run.id)
    assert find_secret_fragments(store) == []
    assert len(store.search_runs("other text")) == other_run_count
    # SQLite before 3.42 opens only version 4 of the index format.
    assert execute_sql(store, "select v from runs_fts_config where k = 'version'") == [(4,)]


def test_migration_purges_text_that_the_released_version_deleted(released_store):
    execute_sql(released_store, "insert into runs (id, words) values ('deleted', ?)", SECRET)
    execute_sql(released_store, "delete from runs where id = 'deleted'")
    assert find_secret_fragments(released_store)
    assert len(released_store.search_runs()) == 5
    assert find_secret_fragments(released_store) == []


def test_migration_reindexes_finished_evaluations(released_store):
    assert execute_sql(released_store, "select 1 from runs where instr(words, '0% done')")
    assert released_store.search_runs("0% done") == []
    assert [run.kind for run in released_store.search_runs("methods")] == ["evaluation"]


def test_a_database_that_cannot_be_migrated_stays_readable(released_store, monkeypatch):
    apply_migrations = migrations.apply_migrations

    def apply_read_only(connection):
        connection.execute("pragma query_only = on")
        apply_migrations(connection)

    monkeypatch.setattr(migrations, "apply_migrations", apply_read_only)
    assert len(released_store.search_runs()) == 5
    assert released_store.path.read_bytes() == RELEASED_DATABASE.read_bytes()


@pytest.mark.parametrize(
    "damage",
    [
        "update details set settings = '{}'",
        "update details set settings = '[1'",
        "update details set result = null",
        "update details set result = cast(x'ff00' as text)",
        "delete from details",
        "update runs set kind = 'unknown', title = null, summary = cast(x'ff' as text)",
    ],
)
def test_a_damaged_run_is_listed_and_reported_and_can_be_deleted(store, damage):
    store.add_run(run := build_run(), ["text"], name="mine")
    execute_sql(store, damage)
    assert [summary.id for summary in store.search_runs()] == [run.id]
    with pytest.raises(StoreError, match=f"Cannot decode run {run.id}"):
        store.get_run(run.id)
    browse_history(delete="mine")
    assert store.search_runs() == []


def test_a_database_from_a_newer_release_is_refused_and_unchanged(store):
    add_run(store)
    execute_sql(store, f"pragma user_version = {SCHEMA_VERSION + 1}")
    content = store.path.read_bytes()
    for action in store.search_runs, lambda: add_run(store):
        with pytest.raises(StoreError, match="Upgrade ppc"):
            action()
    assert store.path.read_bytes() == content


def test_a_long_search_is_exact_up_to_its_limit_and_refused_past_it(store):
    words = [f"incomprehensibility{index:02}" for index in range(45)]
    add_run(store, " ".join(words))
    assert len(store.search_runs(" ".join(words))) == 1
    assert store.search_runs(" ".join([*words[1:], "incomprehensibility99"])) == []
    with pytest.raises(InputError, match="196,000 characters; the limit is 1,000"):
        store.search_runs("a" * 196_000)


def test_saving_a_run_again_changes_nothing(store):
    run = add_run(store, soft=b"vectors")
    store.add_run(run, ["text"])
    assert len(store.search_runs()) == 1


def test_owners_see_only_their_own_runs(store):
    run, other = add_run(store, cache_key="key"), RunStore(store.path, "other")
    assert other.search_runs() == other.search_runs("text") == []
    assert other.find_cached_run("key") is None
    for method in other.get_run, other.delete_run, other.list_shard_indices:
        with pytest.raises(RunNotFoundError):
            method(run.id)


def test_a_shared_run_can_be_read_but_not_listed_or_changed(store):
    run, other = build_run(), RunStore(store.path, "other")
    store.add_run(run, ["text"], "key", name="mine")
    store.set_shared(run.id)
    assert other.get_run(run.id) == run and other.list_shard_indices(run.id) == []
    assert other.search_runs() == []
    assert other.find_cached_run("key") is other.find_id_by_name("mine") is None
    for method in other.delete_run, other.set_shared, lambda id: other.rename_run(id, "x"):
        with pytest.raises(RunNotFoundError):
            method(run.id)
    store.set_shared(run.id, False)
    with pytest.raises(InputError, match="no longer shared"):
        other.get_run(run.id)


def test_each_owner_has_a_quota(store):
    one, other = (RunStore(store.path, owner, quota_bytes=10**6) for owner in ("one", "other"))
    runs_sharing_a_file = [add_run(one, soft=bytes(600_000)) for _ in range(2)]
    with pytest.raises(StoreError, match="limit of 1 MB"):
        add_run(one, soft=bytes(600_001))
    add_run(other, soft=bytes(600_002))
    for run in runs_sharing_a_file:
        one.delete_run(run.id)
    add_run(one, soft=bytes(600_001))
    with pytest.raises(StoreError, match="storage is full"):
        add_run(RunStore(store.path, "new", quota_bytes=1000))


def test_concurrent_writers_lose_nothing(store):
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda index: add_run(store, str(index)), range(40)))
    assert {summary.id for summary in store.search_runs()} == {run.id for run in runs}


def test_a_failed_write_leaves_no_partial_run(store):
    add_run(store)
    execute_sql(
        store, "create trigger f before insert on files begin select raise(abort, 'full'); end"
    )
    with pytest.raises(StoreError, match="full"):
        add_run(store, soft=b"x")
    assert len(store.search_runs()) == 1


def test_a_file_that_is_not_a_database_is_reported_and_unchanged(store):
    store.path.write_text("my notes" * 100)
    with pytest.raises(StoreError, match="not a database"):
        add_run(store)
    assert store.path.read_text() == "my notes" * 100
