"""Temporary download files, which Gradio deletes in time only if an event has returned them."""

import hmac
import secrets
import shutil
from pathlib import Path

from gradio.utils import get_upload_folder

from ppc.file_io import create_directory, write_file_atomically
from ppc.storage.records import Run
from ppc.storage.run_export import export_run
from ppc.storage.run_store import RunStore

_HMAC_KEY = secrets.token_bytes()


def _get_run_directory(run_id: str) -> Path:
    return Path(get_upload_folder(), hmac.new(_HMAC_KEY, run_id.encode(), "sha256").hexdigest())


def _get_directory(run_id: str) -> Path:
    """Return a directory with a random name, which `revoke_files` makes invalid for ever."""
    parent = _get_run_directory(run_id)
    return next(parent.glob("*"), parent / secrets.token_hex(16))


def write_run_files(store: RunStore, run: Run) -> list[str]:
    return [str(path) for path in export_run(store, run, _get_directory(run.id))]


def write_file(run: Run, name: str, content: bytes) -> str:
    create_directory(directory := _get_directory(run.id))
    write_file_atomically(directory / name, [content])
    return str(directory / name)


def revoke_files(run_id: str) -> None:
    shutil.rmtree(_get_run_directory(run_id), ignore_errors=True)
