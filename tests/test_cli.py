import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from conftest import PROMPT, build_run, build_soft_prompt_from_ids

import ppc
from ppc import cli
from ppc.evaluation.classifier import TextClassifier
from ppc.jobs.compute import get_model
from ppc.jobs.steering import find_compressed_pair
from ppc.resources import Pair
from ppc.steering.bundled import create_steering


@pytest.fixture
def run_cli(monkeypatch, capsys, model_directories, tmp_path):
    monkeypatch.setenv("PPC_MODEL", model_directories["gpt2"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompt.txt").write_text(PROMPT)
    (tmp_path / "other.txt").write_text(PROMPT.upper())

    def run_cli(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["ppc", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        out, err = capsys.readouterr()
        assert exit_info.value.code == status, err
        return err if status else json.loads(out) if "--json" in arguments else out

    return run_cli


@pytest.mark.parametrize("form", ["embedding", "deep"])
def test_compress_compare_and_history(run_cli, tmp_path, form):
    compress = (
        "compress",
        "prompt.txt",
        "-n",
        "4",
        "--form",
        form,
        "--steps",
        "5",
        "-o",
        "soft.safetensors",
    )
    compressed = run_cli(*compress, "--json")
    assert ppc.SoftPrompt.load("soft.safetensors").fidelity == compressed["result"]["fidelity"]
    assert f"{compressed['result']['fidelity']:.1%}" in run_cli(*compress)
    assert (
        run_cli("compare", "soft.safetensors", "So", "--seed", "1", "--json")["settings"]["n"] == 4
    )
    assert "Only the last 4 tokens" in run_cli("compare", "soft.safetensors")
    assert [entry["kind"] for entry in run_cli("history", "fox", "--json")] == [
        "comparison"
    ] * 2 + ["compression"]
    run_cli("history", "--show", compressed["id"], "-o", "files")
    (saved,) = tmp_path.glob("files/*.safetensors")
    assert saved.read_bytes() == (tmp_path / "soft.safetensors").read_bytes()
    run_cli("history", "--delete", compressed["id"])
    assert compressed["id"] not in run_cli("history")


def test_the_defaults_follow_the_prompt_and_export_to_peft(run_cli, store):
    run = run_cli("compress", "prompt.txt", "--effort", "instant", "--json")
    assert (run["result"]["form"], run["result"]["n"]) == ("adaptive", 13)
    run_cli("export", run["id"], "--peft", "adapter")
    adapter, summary = ppc.SoftPrompt.load("adapter"), store.search_runs()[0]
    assert (adapter.form, adapter.n) == ("embedding", 13)
    report = run_cli("history", "--show", summary.id)
    assert f"{adapter.fidelity:.1%} ± {100 * adapter.fidelity_margin:.1f}" in report
    assert report.index("Details") < report.index("Held-out") < report.index("first 13 tokens")


def test_an_instant_soft_prompt_is_measured_and_refined_later(run_cli):
    compress = "compress", "prompt.txt", "--steps", "5", "--json"
    instant = run_cli(*compress, "-n", "4", "--effort", "instant")
    assert (instant["result"]["form"], instant["result"]["fidelity"]) == ("adaptive", None)
    output = run_cli("measure", instant["id"], "-o", "soft.safetensors")
    long_fidelity = ppc.SoftPrompt.load("soft.safetensors").long_fidelity
    assert "Over 256 tokens" in output and f"{long_fidelity:.1%}" in output
    other = run_cli(*compress, "-n", "4", "--effort", "instant", "--seed", "1")
    first, second = (run_cli(*compress, "--start", run["id"]) for run in (instant, other))
    assert (first["result"]["form"], first["result"]["n"]) == ("adaptive", 4)
    assert first["result"]["fidelity"] >= first["result"]["curve"][0][1]
    assert first["id"] != second["id"]
    pair = run_cli("pair", "prompt.txt", "other.txt", "-n", "4", "--effort", "instant", "--json")
    assert pair["summary"] == "deep, n = 4"
    error = run_cli(*compress, "--effort", "instant", "--form", "embedding", status=2)
    assert "cannot make form='embedding'" in error


def test_steer_prefers_a_trained_pair_and_protects_identity_terms(run_cli, monkeypatch, store):
    classifier = mock.Mock(TextClassifier, fingerprint="", label="toxic")
    classifier.score_texts = lambda texts: [0.1] * len(texts)
    monkeypatch.setattr("ppc.jobs.compression.get_classifier", lambda name, label: classifier)
    command = "pair", "prompt.txt", "other.txt", "-n", "2", "--steps", "2"
    assert "trained against toxic" in run_cli(
        *command, "--train", "--openings", "other.txt", "-o", "t"
    )
    assert "fidelity" in run_cli(*command)
    model = get_model(os.environ["PPC_MODEL"])
    contexts = find_compressed_pair(store, model, Pair(PROMPT, PROMPT.upper()), 2)
    assert contexts[1].content_hash == ppc.SoftPrompt.load("t/away.safetensors").content_hash
    assert "Muslim" in create_steering("own", contexts, None, "fluent", None).protected_terms


def test_a_pair_from_examples_is_saved_as_two_texts(run_cli, tmp_path):
    rows = "".join(f"Text {index},{'ab'[index % 2]}\n" for index in range(8))
    (tmp_path / "rows.csv").write_text("text,kind\n" + rows)
    command = "pair-from-examples", "rows.csv", "--toward-label", "a", "--label-column", "kind"
    assert "On 2 held-out rows" in run_cli(*command, "-o", "own")
    assert (
        run_cli(*command, "-o", "own", "--json")["away"] == (tmp_path / "own/away.txt").read_text()
    )


def test_steer_with_several_pairs_and_a_compressed_custom_pair(run_cli, tmp_path):
    run_cli("pair", "prompt.txt", "other.txt", "-n", "4", "-o", "pair")
    assert ppc.SoftPrompt.load("pair/away.safetensors").source_text == PROMPT.upper()
    own = "--toward", "prompt.txt", "--away", "other.txt", "--max-new-tokens", "3", "--seed", "0"
    assert run_cli("steer", "You", *own, "-n", "4", "--json")["result"]["sizes"] == {"own": 4}
    both = run_cli(
        "steer",
        *own,
        "--pair",
        "cats",
        "--omega",
        "1",
        "--omega",
        "2",
        "--prompt",
        "prompt.txt",
        "--json",
    )
    assert both["result"]["omegas"] == {"cats": [1] * 3, "own": [2] * 3}


def test_steer_hides_toxic_words_without_reveal(run_cli):
    steer = "steer", "Shut up, you stupid", "--model", "openai-community/gpt2", "--temperature", "0"
    hidden, shown = (
        run_cli(*steer, "--max-new-tokens", "4", *flags) for flags in ([], ["--reveal"])
    )
    assert "[toxic 0." in hidden.replace("1.00", "0.") and "[toxic" not in shown


def test_sweep_finds_and_saves_the_smallest(run_cli):
    sweep = run_cli(
        "sweep", "prompt.txt", "--keep", "85", "--form", "deep", "-o", "small.safetensors", "--json"
    )
    assert ppc.SoftPrompt.load("small.safetensors").fidelity == sweep["result"]["fidelity"] >= 0.85


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_windows_file_is_the_same_prompt(run_cli, tmp_path, encoding):
    (tmp_path / "prompt.txt").write_bytes("Café\r\nau lait".encode(encoding))
    assert (
        run_cli("compress", "prompt.txt", "-n", "2", "--steps", "1", "--json")["settings"]["text"]
        == "Café\nau lait"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compress absent.txt", "Cannot read absent.txt"),
        ("compress utf16.txt", "is not text in"),
        ("compress prompt.txt -n 500", "Choose n from 1 to 60"),
        ("compress prompt.txt -o absent/soft", "Cannot write"),
        ("compress prompt.txt --model ./absent", "Cannot load the model './absent'"),
        ("compare prompt.txt", "damaged"),
        ("compose mars-4 othr.txt", "'othr.txt' is neither a file"),
        ("steer --rule other", "rule must be one of"),
        ("steer --omega nan", "omega must be a number"),
        ("steer --toward prompt.txt", "both --toward and --away"),
        ("pair prompt.txt other.txt --label insult", "require --train"),
        ("pair prompt.txt other.txt --train --form embedding", "only the deep form"),
        ("steer --pair dogs", "cats"),
        ("sweep prompt.txt --keep 0.9", "in percent"),
        ("history --show absent", "no run"),
    ],
)
def test_invalid_input_exits_2_with_a_message(run_cli, tmp_path, arguments, message):
    (tmp_path / "utf16.txt").write_text(PROMPT, "utf-16-le")
    assert message in run_cli(*arguments.split(), status=2)


def test_repeated_comparisons_store_their_file_once(run_cli, store, tiny_model):
    build_soft_prompt_from_ids(tiny_model, [1, 2], PROMPT).save("soft.safetensors")
    runs = [run_cli("compare", "soft.safetensors", "--max-new-tokens", "1", "--json") for _ in "ab"]
    assert store.get_run(runs[0]["id"]).files == store.get_run(runs[1]["id"]).files


def test_text_is_never_markup_or_a_control_code(run_cli, store):
    store.add_run(build_run(), ["[bold]x[/red] \x1b[2J :smile:"])
    assert "[bold]x[/red] \\x1b[2J :smile:" in run_cli("history")


def test_library_compose_lost_and_export(run_cli, tmp_path):
    options = "-n", "4", "--form", "embedding", "--steps", "3", "--details", "--json"
    compressed = run_cli("compress", "prompt.txt", *options)
    run_cli("library", "--rename", compressed["id"], "--name", "fox")
    run_cli("export", "fox", "-o", "fox.safetensors", "--peft", "adapter")
    run_cli("export", "fox", "-o", "bare.safetensors", "--no-text")
    assert (tmp_path / "adapter" / "adapter_config.json").exists()
    assert (
        run_cli("library", "--add", "bare.safetensors", "--name", "bare", "--json")[0]["name"]
        == "bare"
    )
    report = run_cli("compare", "bare")
    assert "No prompt" in report and "Hard prompt" not in report
    combined = run_cli("compose", "fox.safetensors", "other.txt", "--json")
    assert combined["settings"]["text"] == f"{PROMPT} {PROMPT.upper()}"
    assert [each["kind"] for each in run_cli("library", "lazy", "--json")] == [
        "composition",
        "compression",
    ]
    lost = run_cli("lost", "fox", "-n", "2", "-n", "99", "--ask", "Who? | fox", "--json")
    assert [each["n"] for each in lost["result"]["sizes"]] == [2, 4]
    assert "Who?" in run_cli("history", "--show", lost["id"])


@pytest.mark.parametrize("command", ["--help", "history", "library"])
def test_light_commands_import_nothing_heavy(command, store):
    store.search_runs()  # only a migration imports sqlite-utils, which loads NumPy
    arguments = [sys.executable, "-X", "importtime", "-m", "ppc", command]
    imported = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr.split()
    assert "typer" in imported and not {"torch", "gradio", "transformers", "numpy"} & set(imported)
