"""Snapshots of every stored or public name: JSON keys, file metadata, flags and endpoints.

After an intended addition, run this file with PPC_UPDATE_SNAPSHOTS=1 and review the diff.
A removed or changed line breaks users' programs.
"""

import json
import os
import re
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest
import typer
from gradio_client import Client
from gradio_client.exceptions import AppError
from safetensors import safe_open
from typer.testing import CliRunner

import ppc
from ppc.cli import app
from scripts.browser import run_server

SNAPSHOTS = Path(__file__).parent / "snapshots"
CHAT_MODEL = str(Path(__file__).parent / "fixtures" / "1" / "tiny-chat-model")
# Whether these are null or empty depends on the sampled text. test_compatibility.py covers them.
SAMPLE_DEPENDENT_PATH = re.compile(r"\.(flags|word_recall)\[\]|\.lifted\[\]")
SAMPLING = "--max-new-tokens 4 --seed 0"
COMMANDS = {
    "compression": (
        "compress a.txt -n 2 --steps 2 --form embedding --messages b.txt -o embedding.safetensors"
    ),
    "deep compression": "compress a.txt -n 2 --steps 2 --form deep -o deep.safetensors",
    "composition": "compose embedding.safetensors b.txt",
    "sweep": "sweep b.txt",
    "sweep with keep": "sweep a.txt --keep 1 --form deep",
    "pair": "pair a.txt b.txt -n 1",
    "comparison": f"compare deep.safetensors So {SAMPLING}",
    "check": "check deep.safetensors b.txt --max-new-tokens 4",
    "probe": "lost deep.safetensors --ask Who?|fox",
    "steering": f"steer So --toward a.txt --away b.txt -n 1 --soft deep.safetensors {SAMPLING}",
    "evaluation": f"evaluate b.txt -n hard --samples 1 --generations other.csv -o out {SAMPLING}",
}


def assert_matches_snapshot(name, actual):
    path = SNAPSHOTS / f"{name}.json"
    if os.environ.get("PPC_UPDATE_SNAPSHOTS"):
        path.write_text(json.dumps(actual, indent=1, sort_keys=True) + "\n")
    assert actual == json.loads(path.read_text())


def describe_json_types(document):
    """Return the type of every value by its path, such as {".result.points[].n": "int"}."""
    types_by_path = defaultdict(set)

    def visit(path, value):
        if SAMPLE_DEPENDENT_PATH.search(path):
            return
        types_by_path[path].add("nullable" if path.endswith(".parts_at") else type(value).__name__)
        if isinstance(value, dict):
            for key, child in value.items():
                visit(f"{path}.{key}", child)
        elif isinstance(value, list):
            for child in value:
                visit(f"{path}[]", child)

    visit("", document)
    return {
        path: " | ".join(sorted(types - {"int"} if "float" in types else types))
        for path, types in types_by_path.items()
        if types != {"dict"}
    }


def query_database(directory, query, *parameters):
    with closing(sqlite3.connect(directory / "history.db")) as connection:
        return connection.execute(query, parameters).fetchall()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("interface")
    (directory / "a.txt").write_text("A red fox")
    (directory / "b.txt").write_text("Hi!")
    (directory / "other.csv").write_text("opening,continuation\nHi!,Hello.\n")
    return directory


@pytest.fixture(scope="module")
def run_command(directory):
    def run_command(command, *arguments):
        environment = {"PPC_DB": str(directory / "history.db"), "PPC_MODEL": CHAT_MODEL}
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(directory)
            arguments = [*command.split(), *arguments, "--json"]
            result = CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run_command


@pytest.fixture(scope="module")
def runs(run_command):
    return {
        name: run_command(command, *["--judge", CHAT_MODEL] * (name == "evaluation"))
        for name, command in COMMANDS.items()
    }


@pytest.fixture(scope="module")
def public_client(tmp_path_factory):
    database = tmp_path_factory.mktemp("server") / "history.db"
    with run_server(database, SPACE_ID="user/space", PPC_MODEL=CHAT_MODEL) as url:
        yield Client(url, verbose=False)


def test_command_flags_and_defaults():
    def describe_parameter(parameter):
        return {
            "default": None if parameter.required else parameter.default,
            "required": parameter.required,
            "repeatable": parameter.multiple or parameter.nargs == -1,
            "envvar": parameter.envvar,
        }

    commands = {}
    for name, command in typer.main.get_command(app).commands.items():
        commands[name] = {}
        for index, parameter in enumerate(command.params):
            is_option = parameter.param_type_name == "option"
            flags = " ".join([*parameter.opts, *parameter.secondary_opts])
            commands[name][flags if is_option else f"argument {index}"] = json.dumps(
                describe_parameter(parameter)
            )
    assert_matches_snapshot("commands", commands)


@pytest.mark.parametrize("name", COMMANDS)
def test_run_json_in_the_cli_and_the_database(runs, run_command, directory, name):
    run = runs[name]
    query = "select settings, result from runs join details using (number) where id = ?"
    ((settings, result),) = query_database(directory, query, run["id"])
    assert (json.loads(settings), json.loads(result)) == (run["settings"], run["result"])
    assert run_command("history --show", run["id"]) == run
    query = "select files.name from runs join files using (number) where id = ? order by 1"
    file_roles = [role for (role,) in query_database(directory, query, run["id"])]
    snapshot = {"kind": run["kind"], "files": file_roles, "types": describe_json_types(run)}
    assert_matches_snapshot(f"run-{name.replace(' ', '-')}", snapshot)


def test_listing_import_and_export_json(runs, run_command):
    (imported,) = run_command("library --add deep.safetensors --name fox")
    outputs = {
        "library --add": [imported],
        "history --show": run_command("history --show fox"),
        "history": run_command("history"),
        "library": run_command("library"),
        "export": run_command("export fox -o copy.safetensors"),
        "history --delete": run_command("history --delete fox"),
    }
    assert imported["kind"] == "import"
    assert_matches_snapshot("listings", describe_json_types(outputs))


def test_database_schema_and_evaluation_shards(runs, directory):
    tables = "runs", "details", "files", "contents", "parts"
    query = "select name, lower(type) from pragma_table_info(?)"
    shards = [json.loads(row[0]) for row in query_database(directory, "select content from parts")]
    migrations = query_database(directory, "select migration_set, name from _sqlite_migrations")
    assert migrations[0] == ("ppc", "create_runs")
    snapshot = {table: dict(query_database(directory, query, table)) for table in tables}
    assert_matches_snapshot("database", snapshot | {"parts.content": describe_json_types(shards)})


def test_evaluation_export_names_and_columns(runs, directory):
    snapshot = {}
    for path in (directory / "out").iterdir():
        first_line = path.read_text("utf-8-sig").partition("\n")[0]
        name = path.name.replace(runs["evaluation"]["id"][:8], "ID")
        snapshot[name] = list(json.loads(first_line)) if path.suffix == ".jsonl" else first_line
    assert_matches_snapshot("evaluation-exports", snapshot)


@pytest.mark.parametrize("form", ["embedding", "deep"])
def test_soft_prompt_file_and_peft_adapter(runs, run_command, directory, form):
    def describe_tensors(path):
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return {name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items()}

    run_command(f"export {form}.safetensors --peft {form}")
    path, adapter = directory / f"{form}.safetensors", directory / form
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert metadata.pop("model") == CHAT_MODEL
    for key in "fidelity", "fidelity_margin", "truncation_fidelity", "leading_fidelity":
        metadata[key] = type(json.loads(metadata[key])).__name__
    adapter_config = json.loads((adapter / "adapter_config.json").read_text())
    assert adapter_config.pop("base_model_name_or_path") == CHAT_MODEL
    snapshot = {
        "metadata": metadata,
        "tensors": describe_tensors(path),
        "adapter_config.json": adapter_config,
        "adapter_model.safetensors": describe_tensors(adapter / "adapter_model.safetensors"),
        "template.json": json.loads((adapter / "template.json").read_text()),
    }
    assert_matches_snapshot(f"file-{form}", snapshot)


def test_api_schema(public_client):
    endpoints = public_client.view_api(return_format="dict")["named_endpoints"]
    snapshot = {
        name: {
            "parameters": [
                f"{parameter['parameter_name']}: {parameter['python_type']['type']}"
                + f" = {parameter['parameter_default']!r}".replace(CHAT_MODEL, "PPC_MODEL")
                * parameter["parameter_has_default"]
                for parameter in endpoint["parameters"]
            ],
            "return_count": len(endpoint["returns"]),
        }
        for name, endpoint in endpoints.items()
    }
    assert_matches_snapshot("api-schema", snapshot)


def test_api_run_json_and_ownership(public_client):
    predict, sampling = public_client.predict, {"max_new_tokens": 4, "seed": 0}
    run, path = predict("A red fox", n=2, form="deep", api_name="/compress")
    outputs = {
        "compress": run,
        "compare": predict(run["id"], "So", **sampling, api_name="/compare"),
        "steer": predict("So", pair="cats", **sampling, api_name="/steer"),
        "history": predict("fox", api_name="/history"),
    }
    assert predict(run_id=run["id"], api_name="/history") == [run]
    assert Path(path).name == f"compression-{run['id'][:8]}-soft.safetensors"
    assert_matches_snapshot("api-runs", describe_json_types(outputs))
    other_client = Client(public_client.src, verbose=False)
    assert len(predict(api_name="/history")) == 3 and not other_client.predict(api_name="/history")
    with pytest.raises(AppError, match="no run"):
        other_client.predict(run["id"], api_name="/compare")


def test_api_measures_and_refines_an_instant_soft_prompt(public_client):
    predict = Client(public_client.src, verbose=False).predict
    instant, _ = predict("A red fox", n=4, effort="instant", api_name="/compress")
    assert (instant["result"]["form"], instant["result"]["fidelity"]) == ("adaptive", None)
    measured, _ = predict(instant["id"], horizon=64, api_name="/measure")
    refined, _ = predict("A red fox", start=instant["id"], api_name="/compress")
    assert refined["result"]["fidelity"] >= measured["result"]["fidelity"]
    assert (refined["result"]["form"], refined["result"]["n"]) == ("adaptive", 4)
    exported, path = predict(instant["id"], api_name="/export")
    assert exported["result"]["fidelity"] == ppc.SoftPrompt.load(path).fidelity
    with pytest.raises(AppError, match="no run"):
        public_client.predict(instant["id"], api_name="/measure")


@pytest.mark.parametrize(
    ("endpoint", "arguments", "limit"),
    [
        ("/compress", {"text": "x" * 8001}, "8,?000"),
        ("/compress", {"text": "A red fox", "n": 2, "messages": ["x" * 8001]}, "8,?000"),
        ("/compress", {"text": "x" * 300, "n": 3073}, "3,072"),
        ("/compress", {"text": "A red fox", "n": 2, "effort": "thorough"}, "quick"),
        ("/compress", {"text": "A red fox", "n": 2, "messages": ["Hi"] * 21}, "20"),
        ("/compress", {"text": "A red fox", "model": "./other"}, "distilgpt2"),
        ("/compare", {"run_id": "mars-4", "opening": "x" * 8001}, "8,?000"),
        ("/steer", {"opening": "x" * 8001}, "8,?000"),
        ("/steer", {"opening": "So", "n": 3073}, "3,072"),
        ("/steer", {"opening": "So", "model": "./other"}, "distilgpt2"),
    ],
)
def test_public_server_limits(public_client, endpoint, arguments, limit):
    with pytest.raises(AppError, match=limit):
        public_client.predict(**arguments, api_name=endpoint)
