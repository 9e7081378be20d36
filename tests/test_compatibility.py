"""Files and databases written by ppc 0.1 open whole. Never regenerate tests/fixtures/1."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

import ppc
from ppc.cli import app

FIXTURES = Path(__file__).parent / "fixtures" / "1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text("utf-8"))


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Run the CLI beside the model that the fixtures' runs name by a relative path."""
    (tmp_path / "tiny-chat-model").symlink_to(FIXTURES / "tiny-chat-model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PPC_DB", shutil.copy(FIXTURES / "all-kinds.sqlite", str(tmp_path)))

    def run_command(*arguments):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run_command


def query_fixture(database, query, *parameters):
    uri = f"{(FIXTURES / database).as_uri()}?immutable=1"
    with closing(sqlite3.connect(uri, uri=True)) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(query, parameters)]


@pytest.fixture(scope="module")
def models():
    return {
        "": ppc.load_model("openai-community/gpt2", "cpu", torch.float32),
        "chat": ppc.load_model(FIXTURES / "tiny-chat-model", "cpu", torch.float32),
    }


@pytest.mark.parametrize("name", EXPECTED["soft_prompts"])
def test_soft_prompt_files_keep_their_attributes_and_log_probs(models, name):
    expected, model = EXPECTED["soft_prompts"][name], models[name.rpartition("-")[0]]
    soft = ppc.SoftPrompt.load(FIXTURES / f"{name}.safetensors")
    assert {key: getattr(soft, key) for key in expected["attributes"]} == expected["attributes"]
    questions = [("Who jumps?", answer) for answer in expected["log_probs"]]
    answers = ppc.what_was_lost(model, soft, questions)["answers"]
    actual = {answer["answer"]: answer["soft"] for answer in answers}
    assert actual == pytest.approx(expected["log_probs"], abs=0.005)
    texts = ppc.generate(model, "So", prompt=soft, max_new_tokens=6, temperature=0)
    assert texts == [expected["greedy_text"]]


@pytest.mark.parametrize("database", ["history.sqlite", "all-kinds.sqlite"])
def test_every_stored_run_opens_whole(run_command, tmp_path, monkeypatch, database):
    monkeypatch.setenv("PPC_DB", shutil.copy(FIXTURES / database, str(tmp_path)))
    query = "select * from runs join details using (number) where owner = '' order by number desc"
    rows = query_fixture(database, query)
    summaries = run_command("history", "--json")
    assert summaries == [{key: row[key] for key in summaries[0]} for row in rows]
    for row in rows:
        expected = {key: row[key] for key in ("id", "kind", "created", "model", "summary")}
        expected |= {key: json.loads(row[key]) for key in ("settings", "result")}
        actual = run_command("history", "--show", row["id"], "-o", row["id"], "--json")
        if row["kind"] == "evaluation":  # the metrics are recomputed from the stored shards
            points = actual["result"].pop("points"), expected["result"].pop("points")
            for actual_point, expected_point in zip(*points, strict=True):
                assert actual_point == {k: pytest.approx(v) for k, v in expected_point.items()}
        assert actual == expected
        assert run_command("history", "--show", row["id"]).strip()
        query = "select name, content from files join contents using (hash) where number = ?"
        for file in query_fixture(database, query, row["number"]):
            (path,) = (tmp_path / row["id"]).glob(f"*-{file['name']}.safetensors")
            torch.testing.assert_close(
                safetensors.torch.load_file(path), safetensors.torch.load(file["content"])
            )


def test_stored_generations_export_unchanged(run_command, tmp_path):
    run_command("history", "--show", EXPECTED["evaluation_id"], "-o", "out")
    paths = (tmp_path / "out").glob("*-generations.*")
    actual = {path.suffix: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    assert actual == EXPECTED["generations_sha256"]


def test_search_names_and_owners_are_preserved(run_command):
    for words, expected_ids in EXPECTED["search"].items():
        assert [run["id"] for run in run_command("history", words, "--json")] == expected_ids
    assert [summary.id for summary in ppc.Library().search()] == EXPECTED["library_ids"]
    assert ppc.Library().load("fox").source_text == "A red fox"
    assert run_command("history", "--show", EXPECTED["shared_id"], "--json")["kind"] == "import"
    with pytest.raises(ppc.InputError):
        run_command("history", "--show", EXPECTED["private_id"])


def test_stored_soft_prompts_and_pairs_remain_usable(run_command, tmp_path):
    (tmp_path / "a.txt").write_text("A red fox")
    (tmp_path / "b.txt").write_text("Hi!")
    pair = "--toward", "a.txt", "--away", "b.txt", "-n", "1"
    options = "--model", "tiny-chat-model", "--max-new-tokens", "2", "--json"
    assert run_command("steer", "So", *pair, *options)["result"]["sizes"] == {"own": 1}
    assert run_command("compare", "fox", "So", *options)["settings"]["n"] == 2
