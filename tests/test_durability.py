"""Kills, damaged files, and an install outside the checkout."""

import json
import os
import random
import sqlite3
import struct
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from conftest import build_soft_prompt_from_ids

import ppc

ROOT = Path(__file__).parents[1]

WRITER = """
import os
from ppc.storage.records import CompressionResult, CompressionSettings, Run
from ppc.storage.run_store import RunStore
while True:
    file = os.urandom(200_000)
    settings = CompressionSettings(file[:8].hex(), 1, "embedding")
    run = Run("compression", "model", settings, CompressionResult(), files={"soft": file})
    RunStore().add_run(run, ["text"])
    print(run.id, flush=True)
"""

LOADER = """
import pathlib, resource, sys, ppc
from ppc import SoftPrompt
SoftPrompt.load(sys.argv[1] + "/whole")
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        SoftPrompt.load(path)
        print(path.name)
    except ppc.InputError:
        pass
"""


def test_every_run_reported_as_saved_survives_a_kill(store):
    generator, saved = random.Random(0), []
    for _ in range(50):
        with subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) as writer:
            saved.append(writer.stdout.readline().decode().strip())
            time.sleep(generator.uniform(0, 0.05))
            writer.kill()
            saved += writer.stdout.read().decode().split()
    runs = [store.get_run(entry.id) for entry in store.search_runs("text", 10**6)]
    assert saved and set(saved) <= {run.id for run in runs}
    assert all(run.files["soft"][:8].hex() == run.settings.text for run in runs)
    with closing(sqlite3.connect(store.path)) as db:
        assert db.execute("pragma integrity_check").fetchall() == [("ok",)]


def test_damaged_headers_are_refused_under_a_memory_cap(model_directories, tmp_path):
    model = ppc.load_model(model_directories["gpt2"])
    content = build_soft_prompt_from_ids(model, [1, 2]).to_bytes()
    size = struct.unpack("<Q", content[:8])[0]
    header, data = json.loads(content[8 : 8 + size]), content[8 + size :]
    changes = [{"shape": shape} for shape in ([2**20, 2**20], [2**62, 4], [-2, 32], [], [64, 1])]
    changes += [{"dtype": dtype} for dtype in ("I32", "F64", "pickle")]
    changes += [{"dtype": "F4", "shape": [2, 256]}, {"dtype": "C64", "shape": [2, 16]}]
    changes += [{"shape": [2**18, 2**18], "data_offsets": [0, 2**38]}, {"data_offsets": [9, 0]}]
    headers = [header | {"embeddings": header["embeddings"] | change} for change in changes]
    for key, value in ("next_position", "9" * 5000), ("pieces", "-1"), ("placement", "<b>"):
        headers.append(header | {"__metadata__": header["__metadata__"] | {key: value}})
    files = [struct.pack("<Q", len(h)) + h.encode() + data for h in map(json.dumps, headers)]
    files += [struct.pack("<Q", size) + content[8:] for size in (0, 2**26, 2**40, 2**64 - 1)]
    for name, file in [("whole", content), *enumerate(files)]:
        (tmp_path / str(name)).write_bytes(file)
    assert subprocess.check_output([sys.executable, "-c", LOADER, tmp_path]).split() == [b"whole"]


def test_the_wheel_works_outside_the_checkout(tmp_path):
    install = ["-m", "uv", "pip", "install", "--no-deps", "--target", tmp_path / "site", ROOT]
    subprocess.run([sys.executable, *install], cwd=ROOT, check=True)
    check = (
        "import ppc, ppc.resources as s, ppc.ui.app as a; a.build_page(a.AccessPolicy()); "
        "print(s.ASSETS, ppc.Library().load('mars-16').n, len(s.get_pair_texts()))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    out = subprocess.check_output(
        [sys.executable, "-c", check], cwd=tmp_path, env=environment, text=True
    )
    assert out.split() == [str(tmp_path / "site" / "ppc" / "assets"), "16", "5"]
