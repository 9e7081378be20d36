"""The database on a Space: live on local disk, with snapshots on the bucket."""

import os
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from conftest import build_run

from ppc.errors import StoreError
from ppc.storage import snapshots
from ppc.storage.run_store import RunStore
from ppc.storage.snapshots import mirror_database

RELEASED_DATABASE = Path(__file__).parent / "fixtures" / "1" / "history.sqlite"


@pytest.fixture
def snapshot_path(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "SNAPSHOT_INTERVAL_SECONDS", 0.01)
    return tmp_path / "ppc.db"


def count_runs(path):
    """Check a copy of `path`, as a restart after a crash would find it."""
    if not path.exists():
        return 0
    with closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(path.read_bytes())
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]
        query = "select (select count(*) from runs), (select count(*) from details)"
        run_count, detail_count = db.execute(query).fetchone()
    assert run_count == detail_count
    return run_count


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_snapshots_during_writes_are_consistent_and_catch_up(snapshot_path):
    with mirror_database(snapshot_path) as live_path, ThreadPoolExecutor(4) as pool:
        assert live_path.parent != snapshot_path.parent
        for index in range(40):
            pool.submit(RunStore(live_path).add_run, build_run(soft=bytes(9999 + index)), ["text"])
        wait_until(lambda: count_runs(snapshot_path) == 40)


def test_an_existing_deployment_keeps_its_runs_and_exit_saves_new_ones(snapshot_path, monkeypatch):
    monkeypatch.setattr(snapshots, "SNAPSHOT_INTERVAL_SECONDS", 1000)
    shutil.copy(RELEASED_DATABASE, snapshot_path)
    with mirror_database(snapshot_path) as live_path:
        RunStore(live_path).add_run(build_run(), ["text"])
        assert snapshot_path.read_bytes() == RELEASED_DATABASE.read_bytes()
    inode = snapshot_path.stat().st_ino
    with mirror_database(snapshot_path) as live_path:
        assert len(RunStore(live_path).search_runs()) == 6
    assert snapshot_path.stat().st_ino == inode  # reading uploads nothing


def test_a_write_that_was_interrupted_on_the_bucket_is_rolled_back(snapshot_path, tmp_path):
    source_path = shutil.copy(RELEASED_DATABASE, tmp_path / "source.db")
    with closing(sqlite3.connect(source_path)) as db:
        db.execute("pragma cache_size = 1")  # spills the uncommitted pages into the file
        db.execute("delete from details")
        db.execute("update contents set content = zeroblob(500000)")
        for suffix in "", "-journal":
            shutil.copy(f"{source_path}{suffix}", f"{snapshot_path}{suffix}")
    with mirror_database(snapshot_path) as live_path:
        assert count_runs(live_path) == 5
    assert not Path(f"{snapshot_path}-journal").exists()


def test_a_failed_snapshot_is_logged_and_retried(snapshot_path, caplog):
    with mirror_database(snapshot_path) as live_path:
        with mock.patch("shutil.copyfile", side_effect=OSError("mount is gone")):
            RunStore(live_path).add_run(build_run(), ["text"])
            wait_until(lambda: "mount is gone" in caplog.text)
        wait_until(lambda: count_runs(snapshot_path) == 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"damaged" * 100,
        lambda content: b"",
        lambda content: content[:1],
        lambda content: content[:-1000],
        lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    ],
)
def test_a_damaged_snapshot_stops_the_start_and_is_unchanged(snapshot_path, damage):
    RunStore(snapshot_path).add_run(build_run(soft=b"x" * 500_000), ["text"])
    snapshot_path.write_bytes(content := damage(snapshot_path.read_bytes()))
    with pytest.raises(StoreError, match="Cannot restore"), mirror_database(snapshot_path):
        pass
    assert snapshot_path.read_bytes() == content


def test_overlapping_servers_leave_one_whole_snapshot(snapshot_path, monkeypatch):
    def copy_in_two_halves(source, target):
        content = source.read_bytes()
        with target.open("wb", buffering=0) as file:
            file.write(content[: len(content) // 2])
            both_are_halfway.wait()
            file.write(content[len(content) // 2 :])

    def serve_one_run(size):
        with mirror_database(snapshot_path) as live_path:
            RunStore(live_path).add_run(build_run(soft=b"x" * size), ["text"])

    both_are_halfway = threading.Barrier(2, timeout=60)
    monkeypatch.setattr(snapshots, "SNAPSHOT_INTERVAL_SECONDS", 1000)
    monkeypatch.setattr(shutil, "copyfile", copy_in_two_halves)
    (abandoned := snapshot_path.with_name("ppc.db.old.part")).touch()
    os.utime(abandoned, (0, 0))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(serve_one_run, [1000, 500_000]))
    assert count_runs(snapshot_path) == 1 and not list(snapshot_path.parent.glob("*.part"))
