"""Check inputs in the layouts of public data sets and evaluation tools. They are model-written."""

import json

import pytest

import ppc
from ppc.evaluation.check_cases import CheckCase, CheckRow, parse_check_cases, read_check_cases
from ppc.validation import parse_questions

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}
YAML_TESTS = "- vars:\n    question: Who?\n  assert:\n    - {type: icontains, value: Ada}\n"


@pytest.fixture
def read_cases(tmp_path):
    def read_cases(content, name="a.csv", **columns):
        """`content` is the file's text, or the records of JSON Lines."""
        if not isinstance(content, str):
            name, content = "a.jsonl", "\n".join(map(json.dumps, content))
        (tmp_path / name).write_text(content, "utf-8")
        return read_check_cases(tmp_path / name, **columns)

    return read_cases


def build_test(*assertions):
    items = [{"type": name, "value": value} for name, value in assertions]
    return [{"vars": {"question": "Who?"}, "assert": items}]


@pytest.mark.parametrize("row_count", [1, 2])
@pytest.mark.parametrize(
    "record",
    [
        {"input": [SYSTEM, USER], "ideal": "Ada"},
        {"input": [SYSTEM, USER], "ideal": ["Ada", "Ada"]},
        {"input": [SYSTEM | {"content": "Who?"}], "ideal": "Ada"},
        {"item": {"question": "Who?", "ground_truth": "Ada"}},
        {"messages": [SYSTEM, USER, {"role": "assistant", "content": "Ada"}]},
        {"question": "Who?", "answers": ["Ada"]},
        {"question": "Who?", "answers": {"text": ["Ada", "Ada"], "answer_start": [0, 0]}},
        {"question": "Who?", "answer": {"value": "Ada", "aliases": ["Ada"]}},
        {"question": "Who?", "answer": "It is not Bob.\n#### Ada"},
        {"question": "Who?", "answer": "Bob", "ground_truth": "Ada"},
        {"input": "Who?", "expectedOutput": "Ada", "output": "Bob"},
        {"inputs": {"question": "Who?"}, "outputs": {"answer": "Ada"}},
        {"instruction": "Who?", "input": "", "output": "Ada"},
        {"instruction": "", "input": "Who?", "output": "Ada"},
        *build_test(("contains", "Ada")),
    ],
)
def test_every_record_layout_keeps_its_answer(read_cases, record, row_count):
    assert read_cases([record] * row_count) == [CheckCase("Who?", "Ada")] * row_count


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Input,Expected Output\nWho?,Ada\n"),
        ("a.csv", "question,answer\nWho?,['Ada']\n"),
        ("a.csv", "question,__expected\nWho?,contains: Ada\n"),
        ("a.csv", "Who? | Ada\n"),
        ("a.txt", "Input | Expected\nWho? | Ada\n"),
        ("a.yaml", YAML_TESTS),
        ("a.yaml", "prompts: ['{{question}}']\ntests:\n" + YAML_TESTS),
    ],
)
def test_every_file_format_keeps_its_answer(read_cases, name, content):
    assert read_cases(content, name) == [CheckCase("Who?", "Ada")]


def test_an_expected_answer_is_optional_and_may_be_a_number(read_cases):
    expected = [CheckCase("Price?", "0"), CheckCase("Hello")]
    assert read_cases("Price? | 0\nHello\n", "a.txt") == expected
    assert read_cases("Question,Answer\nPrice?,0\nHello,\n") == expected
    assert read_cases([{"input": "Price?", "expected": 0}, {"input": "Hello", "id": 1}]) == expected


@pytest.mark.parametrize(
    ("line", "text", "answer"),
    [
        ("Who?|Ada", "Who?", "Ada"),
        ("Who? |Ada", "Who?", "Ada"),
        ("ls a|wc | a|b", "ls a|wc", "a|b"),
        ("a | b | c", "a | b", "c"),
        ("ls a|wc", "ls a|wc", ""),
        (r"grep 'a\|b' *.|wc", r"grep 'a\|b' *.|wc", ""),
        ("ls a | wc |", "ls a | wc", ""),
        ("a || b", "a || b", ""),
    ],
)
def test_a_line_splits_alike_in_files_and_in_python(read_cases, line, text, answer):
    expected = [CheckCase(text, answer)]
    assert parse_check_cases([line]) == read_cases(line, "a.txt") == read_cases([line]) == expected
    assert not answer or parse_questions([line]) == [(text, answer)]


def test_an_instruction_and_choices_are_part_of_the_input(read_cases):
    records = [
        {"instruction": "Translate.", "input": "chat", "output": "cat"},
        {"question": "Who?", "choices": ["Bob", "Ada"], "answer": 1},
        {"question": "Who?", "A": "Bob", "B": "Ada", "answer": "B"},
        {"question": "Who?", "Option A": "Bob", "Option B": "Ada", "answer": "B"},
        {"question": "Who?", "options": {"A": "Bob", "B": "Ada"}, "answer": "B"},
        {
            "question": "Who?",
            "choices": {"label": ["A", "B"], "text": ["Bob", "Ada"]},
            "answerKey": "B",
        },
    ]
    expected = [
        CheckCase("Translate.\n\nchat", "cat"),
        *[CheckCase("Who?\nA. Bob\nB. Ada", "B")] * 5,
    ]
    assert read_cases(records) == expected


@pytest.mark.parametrize(
    ("content", "correct_output", "wrong_output"),
    [
        ([{"question": "Who?", "answer": ["Ada", "Lovelace"]}], "Lovelace did", "Bob"),
        ('input,expected\nSort 2 1,"[1, 2]"\n', "[1, 2]", "[2, 1]"),
        ("question,__expected\nWho?,Ada\n", "Ada.", "Ada did"),
        ('question,__expected\nWho?,"contains-any: Ada, Bob"\n', "Bob did", "Eve"),
        ("question,__expected1,__expected2\nWho?,contains:A1,contains:B2\n", "B2, A1", "A1"),
        (build_test(("contains-any", ["Ada", "Bob"]), ("contains", 9)), "Bob at 9", "Bob"),
    ],
)
def test_several_answers_and_assertions_are_applied(
    read_cases, content, correct_output, wrong_output
):
    (case,) = parse_check_cases(read_cases(content))
    row = CheckRow(case.input, case.expected, correct_output, wrong_output)
    assert (row.is_correct("hard"), row.is_correct("soft")) == (True, False)


def test_content_parts_keep_the_spaces_between_them(read_cases):
    parts = [{"type": "text", "text": text} for text in ("Who ", "is it?")]
    assert read_cases([{"input": [USER | {"content": parts}]}]) == [CheckCase("Who is it?")]


def test_columns_that_are_not_answers_are_ignored(read_cases):
    assert read_cases("question,author,created_at\nWho?,Bob,2024\n") == [CheckCase("Who?")]


def test_a_question_needs_an_answer_so_any_bar_separates_it():
    assert parse_questions(["Capital|Paris"]) == [("Capital", "Paris")]


def test_the_columns_can_be_named(read_cases):
    content = "ticket,team,answer\nWho?,Ada,Bob\n"
    actual = read_cases(content, text_column="Ticket", expected_column="team")
    assert actual == [CheckCase("Who?", "Ada")]
    assert read_cases("text,team\nWho?,Ada\n", text_column="text") == [CheckCase("Who?")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,sentiment\nGood,positive\n", "expected answer in sentiment"),
        ("text,is_correct\nGood,0\n", "expected answer in is_correct"),
        ("Who is it?, Ada\nAnd then?, Bob\n", "header row"),
        ("1 + 1|2\n2 + 2|4\n", "may have expected answers"),
        ("| input | expected |\n| Who? | Ada |\n", "may have expected answers"),
        ([build_test(("contains", "Ada"))[0] | {"vars": {"input": "file://a.txt"}}], "file://"),
        ("question,answer\n,Ada\n", "line 2, has an expected answer, but no input"),
        ("question,__expected\nWho?,llm-rubric: polite\n", "llm-rubric"),
        ("question,__expected\nWho?,is-json\n", "is-json"),
        (build_test(("not-contains", "Ada")), "not-contains"),
        (build_test(("contains", "{{name}}")), "literal values"),
        ([{"input": [USER, {"role": "assistant", "content": "Ada"}, USER]}] * 2, "several turns"),
        ([{"input": [SYSTEM | {"content": text}, USER]} for text in "AB"], "line 2.*system"),
        ([{"input": "Who?", "expected": {"name": "Ada"}}], "must be text"),
    ],
)
def test_an_answer_is_never_dropped_silently(read_cases, content, cause):
    with pytest.raises(ppc.InputError, match=cause):
        read_cases(content)
