"""python -m benchmarks.history: listing and searching a large history."""

import random
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from os import environ
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from benchmarks.tables import measure_min_duration, print_table
from ppc import resources
from ppc.storage.prompt_library import Library
from ppc.storage.records import CompressionResult, CompressionSettings, Run
from ppc.storage.run_store import MAX_SEARCH_LENGTH, RunStore


def run_command(database: Path, *arguments: object) -> None:
    command_line = [sys.executable, "-m", "ppc", *map(str, arguments)]
    environment = environ | {"PPC_DB": str(database)}
    subprocess.run(command_line, env=environment, check=True, capture_output=True)


def create_run() -> Run:
    return Run("import", "model", CompressionSettings("text", 1, "embedding"), CompressionResult())


def main(runs: int = 100_000) -> None:
    words, generator = (
        " ".join(resources.get_example_texts().values()).lower().split(),
        random.Random(0),
    )
    with TemporaryDirectory() as directory:
        store = RunStore(Path(directory, "db"))
        store.add_run(first := create_run(), ["zebra"])
        with closing(sqlite3.connect(store.path)) as db, db:
            db.executemany(
                "insert into runs (id, owner, kind, created, name, summary, shared, words) "
                "values (?, '', 'steering', ?, '', '', 0, ?)",
                (
                    (i, first.created, " ".join(generator.choices(words, k=150)))
                    for i in range(runs)
                ),
            )
        actions: dict[str, Callable[[], object]] = {
            f"search for {text!r}": partial(store.search_runs, text)
            for text in ("", "the storm", "zebra", "lemon mars hotel", "zq")
        }
        longest_search = " ".join(words)[:MAX_SEARCH_LENGTH]
        actions["the longest search"] = partial(store.search_runs, longest_search)
        actions["the library"] = Library(store).search
        actions["open a run"] = partial(store.get_run, first.id)
        actions["save a run"] = lambda: store.add_run(create_run(), ["text"])
        actions |= {
            f"`ppc {name}`": partial(run_command, store.path, name)
            for name in ("--help", "history")
        }
        arguments = "compare", "lighthouse-16", "--max-new-tokens", 1
        actions["`ppc compare`, 1 token"] = partial(run_command, store.path, *arguments)
        rows = [
            [name, f"{1000 * measure_min_duration(action):.0f} ms"]
            for name, action in actions.items()
        ]
    print_table(f"{runs:,} runs", ["Action", "Time"], rows)


if __name__ == "__main__":
    typer.run(main)
