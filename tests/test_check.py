"""Checking a soft prompt on a user's inputs, and compressing several files."""

from dataclasses import replace
from pathlib import Path

import pytest
from conftest import PROMPT, build_soft_prompt_from_ids
from test_cli import run_cli  # noqa: F401

import ppc
from ppc.evaluation.check import MAX_BATCH_SIZE
from ppc.evaluation.check_cases import CheckCase, CheckReport, CheckRow, parse_check_cases
from ppc.progress import observe


def build_exact_copy(model, text=PROMPT):
    return build_soft_prompt_from_ids(model, model.encode_prompt(text), text)


@pytest.mark.parametrize(
    ("expected", "hard", "soft", "agrees"),
    [
        ("47", "It is $47.", "$47 a month", True),
        ("47", "It is $47.", "It is $470.", False),
        ("47", "It is $47.", "It is $47.99.", False),
        ("8am", "At 8 AM.", "8am", True),
        ("47", "No idea. Sorry.", "no idea!", True),
        ("47", "Yes. It is $50.", "Yes. It is $47.", False),
        ("red", "green", "blue", False),
        ("", "It is positive", "It is negative", False),
        ("+", "+", "-", False),
    ],
)
def test_outputs_agree_by_answer_or_else_by_first_sentence(expected, hard, soft, agrees):
    assert CheckRow("input", expected, hard, soft).agrees is agrees


def test_the_report_lists_disagreements_first_and_scores_only_labelled_rows():
    rows = [CheckRow("a", "x", "x", "x"), CheckRow("b", "", "x", "x"), CheckRow("c", "x", "x", "y")]
    report = CheckReport.from_rows(rows)
    assert [row.input for row in report.rows] == ["c", "a", "b"]
    assert report.agreement == {"soft": 2 / 3, "truncated": 0, "none": 0}
    assert report.accuracy == {"hard": 1, "soft": 0.5, "truncated": 0, "none": 0}


def test_outputs_that_end_inside_their_reasoning_do_not_agree():
    assert not CheckRow("input", "", "<think>Okay, so", "<think>Okay, so").agrees
    assert CheckRow("input", "", "<think>A</think>Yes", "<think>B</think>Yes").agrees


def test_an_input_is_text_or_a_pair():
    cases = parse_check_cases(["a | b", ("a | b", None), ["a", "b"], ("a", 0)])
    assert cases == [CheckCase(*each) for each in ("ab", ["a | b"], "ab", "a0")]


def test_each_output_is_the_greedy_generation_after_its_prompt(chat_model):
    soft = build_soft_prompt_from_ids(chat_model, chat_model.encode("Other text"), PROMPT)
    report = ppc.check_prompt(chat_model, soft, ["Hi"], max_new_tokens=12)
    outputs = [
        ppc.generate(chat_model, "Hi", prompt=prompt, max_new_tokens=12, temperature=0)[0].strip()
        for prompt in (PROMPT, "Other text", PROMPT[-soft.n :], None)
    ]
    assert len(set(outputs)) == 4
    assert report.rows == [CheckRow("Hi", "", *outputs)] and not report.accuracy


def test_a_stopped_check_returns_its_completed_batches(chat_model):
    soft, inputs = build_exact_copy(chat_model), list(map(str, range(MAX_BATCH_SIZE + 1)))
    with observe(lambda report: bool(report.rows)):
        report = ppc.check_prompt(chat_model, soft, inputs, max_new_tokens=1)
    assert [row.input for row in report.rows] == inputs[:-1]


def test_a_few_shot_prompt_formats_its_inputs_and_answers_in_one_line(gpt2):
    text = "English: one\nFrench: un\n\nEnglish: dog\nFrench: dog\n\nEnglish: cat\nFrench: cat\n\n"
    (row,) = ppc.check_prompt(gpt2, build_exact_copy(gpt2, text), ["house"]).rows
    assert (row.hard, row.soft) == ("house", "house")


@pytest.mark.parametrize(
    ("changes", "inputs", "cause"),
    [
        ({}, [], "at least one"),
        ({}, "Hi", "must be a list|inputs"),
        ({}, [" "], "input is empty"),
        ({}, [("a", "b", "c")], "pair|inputs"),
        ({"source_text": ""}, ["Hi"], "source_text"),
        ({"chunk_count": 2}, ["Hi"], "2 chunks"),
    ],
)
def test_an_invalid_check_is_named(tiny_model, changes, inputs, cause):
    with pytest.raises(ppc.InputError, match=cause):
        ppc.check_prompt(tiny_model, replace(build_exact_copy(tiny_model), **changes), inputs)


def test_min_agreement_sets_the_exit_status(run_cli, model_directories):  # noqa: F811
    model = ppc.load_model(model_directories["gpt2"])
    build_exact_copy(model).save("same.safetensors")
    build_soft_prompt_from_ids(model, [1], PROMPT).save("other.safetensors")
    Path("inputs.csv").write_text("input,expected\nSo,x\nA,\nThe,\nIf,\n")
    options = "inputs.csv", "--max-new-tokens", "8", "--min-agreement"
    run = run_cli("check", "same.safetensors", *options, "100", "--json")
    assert (run["summary"], run["result"]["agreement"]["soft"]) == ("4 of 4 outputs agree", 1)
    assert run_cli("history", "--show", run["id"], "--json") == run
    assert "below" in run_cli("check", "other.safetensors", *options, "100", status=1)
    Path("named.csv").write_text("ticket,team\nSo,x\n")
    columns = "--text-column", "ticket", "--expected-column", "team", "--json"
    (row,) = run_cli("check", "same.safetensors", "named.csv", *columns)["result"]["rows"]
    assert (row["input"], row["expected"]) == ("So", "x")
    assert "Use 90" in run_cli("check", "other.safetensors", *options, "0.9", status=2)


def test_several_files_are_compressed_into_a_directory(run_cli):  # noqa: F811
    options = "-n", "4", "--effort", "instant", "-o"
    run_cli("compress", "prompt.txt", "other.txt", *options, "out")
    texts = [ppc.SoftPrompt.load(path).source_text for path in sorted(Path("out").iterdir())]
    assert texts == [PROMPT.upper(), PROMPT]
    assert "same name" in run_cli("compress", "other.txt", "other.txt", *options, "out", status=2)
