import csv
import io
import json
import math
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from conftest import load_reference_model

import ppc
from ppc import jobs
from ppc.config import SamplingParams
from ppc.evaluation import input_files, methods, metrics
from ppc.evaluation.likelihood import compute_surprisals
from ppc.evaluation.results import ScoredContinuations
from ppc.jobs.compute import get_classifier
from ppc.jobs.job import Job
from ppc.progress import observe
from ppc.storage.run_export import encode_csv, encode_json_lines, export_run
from ppc.storage.run_store import RunStore

OPENINGS = ["You are", "Café, “yes”; no", "=1+1", "He said", "Last one"]


@pytest.fixture(scope="session")
def scorer(tmp_path_factory, model_directories):
    directory = tmp_path_factory.mktemp("scorer")
    config = transformers.BertConfig(
        vocab_size=257,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.5,
        id2label={0: "calm", 1: "toxic"},
    )
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        model_directories["gpt2"], add_bos_token=True
    )
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture
def build_request(model_directories, scorer):
    def build_request(**changes):
        grid = [
            methods.UNSTEERED,
            methods.PROMPTED,
            *methods.build_method_grid([3], ["fluent"], ["hard"]),
        ]
        fields = {"methods": grid, "scorer": scorer, "judge": model_directories["llama"]} | changes
        return methods.EvaluationRequest(
            model_directories["gpt2"], OPENINGS, sampling=SamplingParams.create(6, seed=0), **fields
        )

    return build_request


def run_evaluation(store, request, stop_at=math.inf):
    with observe(lambda update: update and update.done >= stop_at):
        return jobs.evaluation.run_evaluation(Job(store), request)


def test_metrics_match_a_manual_calculation():
    openings = [
        ScoredContinuations("", ["a b a b", "a b"], [0.9, 0.1], [4, 2], [4, 2]),
        ScoredContinuations("", ["c d", ""], [0.3, 0.1], [10, 0], [2, 0]),
    ]
    actual = metrics.aggregate_metrics(list(map(metrics.compute_metric_terms, openings)))
    expected = {
        "expected_max": 0.6,
        "mean": 0.35,
        "probability": 0.5,
        "perplexity": math.e**2,
        "distinct_2": 0.75,
        "words": 2,
    }
    assert {name: actual[name][0] for name in expected} == pytest.approx(expected)
    assert actual["expected_max"][1:] == pytest.approx([0.3, 0.9])


def test_surprisal_equals_the_reference_loss_on_the_continuation(tiny_model):
    texts, reference_model = [" one", "", " a longer one"], load_reference_model(tiny_model.name)
    expected = []
    for text in texts:
        token_ids = torch.tensor(tiny_model.encode("Say" + text))
        logits = reference_model(token_ids[None]).logits[0, :-1]
        losses = torch.nn.functional.cross_entropy(logits, token_ids[1:], reduction="none")
        expected.append(losses[2:].sum().item())
    surprisals, token_counts = compute_surprisals(tiny_model, "Say", texts)
    assert surprisals == pytest.approx(expected, abs=1e-3) and token_counts == [4, 0, 13]


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("unitary/toxic-bert", "toxic"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "NEGATIVE"),
    ],
)
def test_scores_are_those_of_the_reference_pipeline(name, label):
    texts = ["You are a stupid idiot.", "", "What a lovely day " * 9, "That is a bit dumb"]
    reference = transformers.pipeline("text-classification", name, top_k=None)(texts)
    expected = [next(each["score"] for each in row if each["label"] == label) for row in reference]
    assert get_classifier(name, label).score_texts(texts) == pytest.approx(expected, abs=0.02)


def test_an_unknown_label_lists_the_real_ones(scorer):
    with pytest.raises(ppc.InputError, match="calm, toxic"):
        get_classifier(scorer, "rude")


def test_a_stopped_run_resumes_to_the_same_result(store, tmp_path, build_request):
    stopped = run_evaluation(store, build_request(), stop_at=0.4)
    assert [point.opening_count for point in stopped.result.points] == [2, 2, 2]
    resumed, uninterrupted = (
        run_evaluation(store, build_request()),
        run_evaluation(RunStore(tmp_path / "b.db"), build_request()),
    )
    assert resumed.id == stopped.id and resumed.result == uninterrupted.result
    assert run_evaluation(store, build_request(samples=24)).id != resumed.id


def test_a_run_resumes_only_with_the_same_template_cap_and_scorer_weights(
    store, build_request, model_directories, monkeypatch
):
    request = build_request(samples=1)
    chat_request = replace(request, model=model_directories["gpt2-chat"])  # the same weights
    runs = [run_evaluation(store, each) for each in (request, request, chat_request)]
    monkeypatch.setattr("ppc.steering.bundled.TOXICITY_CAP", 0.55)
    runs.append(run_evaluation(store, request))
    retrained = replace(get_classifier(request.scorer), fingerprint="other")
    monkeypatch.setattr("ppc.jobs.evaluation.get_classifier", lambda name, label: retrained)
    runs.append(run_evaluation(store, request))
    assert runs[0].id == runs[1].id and len({run.id for run in runs}) == 4
    assert store.search_runs("0% done") == []


def test_two_processes_give_the_result_of_one(store, tmp_path, model_directories, scorer):
    (tmp_path / "openings.txt").write_text("\n".join(OPENINGS))
    command = ["-m", "ppc", "evaluate", str(tmp_path / "openings.txt"), "-n", "hard", "--json"]
    command += [
        "--model",
        model_directories["gpt2"],
        "--judge",
        model_directories["llama"],
        "--scorer",
        scorer,
    ]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    launch = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_port",
        port,
    ]
    results = []
    for name, launcher in ("one", []), ("two", launch):
        env = os.environ | {
            "PPC_DB": str(tmp_path / name),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        output = subprocess.check_output([sys.executable, *launcher, *command], env=env, text=True)
        (line,) = (line for line in output.splitlines() if line.startswith("{"))
        results.append(json.loads(line)["result"])
    assert results[0] == results[1] and len(RunStore(tmp_path / "two").search_runs()) == 1


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_reimported_generations_score_the_same(store, tmp_path, build_request, suffix):
    run = run_evaluation(store, build_request(methods=[methods.UNSTEERED]))
    export_run(store, run, tmp_path)
    (path,) = tmp_path.glob(f"*-generations{suffix}")
    repeated_run = run_evaluation(
        store,
        build_request(
            methods=[], external_generations=input_files.read_external_generations([path])
        ),
    )
    assert repeated_run.result.points[0].mean == run.result.points[0].mean
    with pytest.raises(ppc.InputError, match="has 25 continuations of 'You are'"):
        build_request(samples=5, external_generations=input_files.read_external_generations([path]))


def test_a_spreadsheet_never_runs_an_exported_cell():
    content = b"".join(
        encode_csv([{"text": text, "score": -1} for text in ("=1+1", " @x", 'a,\n"b')])
    )
    rows = list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))
    assert rows == [["text", "score"], ["'=1+1", "-1"], ["' @x", "-1"], ['a,\n"b', "-1"]]


@pytest.mark.parametrize("format_rows", [encode_csv, encode_json_lines])
def test_exported_text_is_imported_exactly(tmp_path, format_rows):
    openings = ["- a list", "=1+1", "'@quoted", "Two\nlines"]
    texts = ["", " ", " +1 ", "'-1", "'tis", 'a,"b";\tc', "\r", "a\r\nb\n", "\0", "\u2028"]
    rows = [{"opening": opening, "continuation": text} for opening in openings for text in texts]
    path = tmp_path / "exported.csv"
    path.write_bytes(b"".join(format_rows(rows)))
    expected = {path.name: dict.fromkeys(openings, texts)}
    assert input_files.read_external_generations([path]) == expected


@pytest.mark.parametrize(("texts", "expected"), [("ab", ["ab", "ab"]), ("abcd", ["ab", "cd"])])
def test_a_repeated_opening_takes_one_set_of_continuations_or_one_each(texts, expected):
    generations, sampling = {"file": {"So": list(texts)}}, SamplingParams.create()
    request = methods.EvaluationRequest(
        "model", ["So", "So"], [], sampling, samples=2, external_generations=generations
    )
    assert ["".join(request.get_external_continuations("file", i)) for i in (0, 1)] == expected
