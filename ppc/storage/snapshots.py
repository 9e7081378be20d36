"""A live database on local disk, with snapshots on a mounted bucket.

A bucket uploads a file some seconds after it changes, whatever `fsync` returns, and downloads all
of it for each edit. So SQLite never writes there, and the bucket receives only whole files.
"""

import glob
import logging
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ppc.errors import StoreError

SNAPSHOT_INTERVAL_SECONDS, ABANDONED_SECONDS = 10.0, 3600.0

logger = logging.getLogger(__name__)


@contextmanager
def mirror_database(snapshot_path: Path) -> Iterator[Path]:
    """Yield a local copy of `snapshot_path`. Write its changes back periodically, and on exit."""
    with TemporaryDirectory(prefix="ppc-") as directory:
        live_path, is_closing = Path(directory, snapshot_path.name), threading.Event()
        _restore_snapshot(snapshot_path, live_path)
        with closing(sqlite3.connect(live_path, timeout=30, check_same_thread=False)) as live:
            arguments = live, _get_data_version(live), live_path, snapshot_path, is_closing
            thread = threading.Thread(target=_write_snapshots, args=arguments, name="ppc-snapshots")
            thread.start()
            try:
                yield live_path
            finally:
                is_closing.set()
                thread.join()


def _restore_snapshot(snapshot_path: Path, live_path: Path) -> None:
    """Raise rather than start empty, because the next snapshot would replace the stored runs."""
    try:
        snapshot_path.parent.mkdir(parents=True, exist_ok=True)
        for path in snapshot_path.parent.glob(f"{glob.escape(snapshot_path.name)}*.part"):
            with suppress(FileNotFoundError):  # a running server has just renamed it
                if path.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                    path.unlink()
        if snapshot_path.exists():
            # Unlike a file copy, this rolls back the journal of a database that was live there.
            with closing(sqlite3.connect(snapshot_path)) as snapshot:
                _copy_database(snapshot, live_path)
            if snapshot_path.stat().st_size < live_path.stat().st_size:  # SQLite pads with zeros
                raise sqlite3.DatabaseError("the file is truncated")
    except (OSError, sqlite3.Error) as error:
        raise StoreError(
            f"Cannot restore the history from {snapshot_path}: {error}. "
            "Check the mount, or set PPC_DB to another file."
        ) from error


def _write_snapshots(
    live: sqlite3.Connection,
    saved_version: int,
    live_path: Path,
    snapshot_path: Path,
    is_closing: threading.Event,
) -> None:
    copy_path, is_last = live_path.with_name(f"{live_path.name}.copy"), False
    # During a restart two servers may write at once, so each has its own temporary file.
    partial_path = snapshot_path.with_name(f"{snapshot_path.name}.{secrets.token_hex(16)}.part")
    while not is_last:
        is_last = is_closing.wait(SNAPSHOT_INTERVAL_SECONDS)
        try:
            if (version := _get_data_version(live)) != saved_version:
                _copy_database(live, copy_path)  # writers wait for this, and not for the bucket
                shutil.copyfile(copy_path, partial_path)
                partial_path.replace(snapshot_path)
                saved_version = version
        except (OSError, sqlite3.Error) as error:
            logger.error("Cannot write the snapshot %s: %s", snapshot_path, error)
        for path in copy_path, partial_path:
            with suppress(OSError):
                path.unlink()


def _get_data_version(connection: sqlite3.Connection) -> int:
    """Return a number that changes when another connection commits."""
    return connection.execute("pragma data_version").fetchone()[0]


def _copy_database(source: sqlite3.Connection, target_path: Path) -> None:
    """Raise if the copy is damaged, so that it is neither served nor replaces a snapshot."""
    with closing(sqlite3.connect(target_path)) as target:
        source.backup(target)
        if (result := target.execute("pragma integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(result)
        target.execute("select 1 from runs")  # an empty file is a valid database
