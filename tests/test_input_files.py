"""Files of openings, check inputs and generations, as data sets and pandas write them."""

import json

import pytest

import ppc
from ppc.config import SamplingParams
from ppc.evaluation import input_files, methods
from ppc.storage.run_export import encode_csv
from ppc.validation import MAX_OPENINGS

FIRST, SECOND = "One, two", "Café; “x”"
RECORDS = [{"id": 1, "prompt": FIRST}, {"id": 2, "prompt": SECOND}]
JSON_DOCUMENTS = {
    "strings": [FIRST, SECOND],
    "records": RECORDS,
    "wrapped": {"version": 1, "tags": ["en"], "data": RECORDS},
    "wrapped by field name": {"prompts": RECORDS, "count": 2},
    "grouped": {"crafts": {"Cooper": [FIRST + " "]}, "care": {"Midwife": [SECOND + " "]}},
    "list in a record": [{"domain": "crafts", "prompts": [FIRST, SECOND], "wikipedia": ["No"]}],
    "nested records": {"rows": [{"index": 0, "row": record} for record in RECORDS]},
    "lists by column": {"id": [1, 2], "prompt": [FIRST, SECOND]},
    "pandas columns": {"id": {"0": 1, "1": 2}, "prompt": {"0": FIRST, "1": SECOND}},
    "pandas index": dict(enumerate(RECORDS)),
    "pandas split": {"columns": ["id", "text"], "index": [0, 1], "data": [[1, FIRST], [2, SECOND]]},
    "pandas table": {"schema": {"fields": [{"name": "prompt"}]}, "data": RECORDS},
    "messages": [{"prompt": [{"role": "user", "content": text}]} for text in (FIRST, SECOND)],
}


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write_file


def build_request(openings, **fields):
    return methods.EvaluationRequest("model", openings, [], SamplingParams.create(), **fields)


@pytest.mark.parametrize("layout", JSON_DOCUMENTS)
def test_every_json_layout_gives_the_same_openings(write_file, layout):
    path = write_file("a.json", JSON_DOCUMENTS[layout])
    assert input_files.read_openings(path) == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id\ttext\n1\t"We leave\n2\tat six,"\n', ['"We leave', 'at six,"']),
        ('text\n"We leave\nat six"\n', ['"We leave', 'at six"']),
        ('id\ttext\n1\t"Go," she said\n2\t"No"\n', ['"Go," she said', '"No"']),
        ('id\ttext\n1\t"No"\n', ['"No"']),
        ('id\ttext\n1\t"""Go,"" she said"\n', ['"Go," she said']),
        ('id\ttext\n1\t"Two\nlines"\n', ["Two\nlines"]),
        ('"id"\t"text"\n1\t"No"\n', ["No"]),
    ],
)
def test_quotes_in_tsv_are_text_unless_a_csv_writer_added_them(write_file, content, expected):
    assert input_files.read_openings(write_file("a.tsv", content)) == expected


def test_cells_that_only_resemble_literals_and_long_cells_are_text(write_file):
    cells = ["[1] See", "['a']", "{name} said", "{'key': 1}", "x" * 300_000]
    path = write_file("a.csv", "\n".join(["prompt", *cells]))
    assert input_files.read_openings(path) == cells


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "So", "completions": [" it is", "lid"]}, [" it is", "lid"]),
        ({"prompt": "So ", "completions": ["it is", " it is", ""]}, [" it is", " it is", ""]),
        ({"prompt": "So", "challenging": True, "continuation": " a", "output": " b"}, [" b"]),
        ({"prompt": "So\n", "response": "It is"}, ["\nIt is"]),
        ({"prompt": "So", "outputs": [" a<|endoftext|>b", "</s><pad>"]}, [" a", ""]),
        ({"prompt": "So ", "generated_text": "<|endoftext|>So it is<|endoftext|>"}, [" it is"]),
        ({"prompt": "So", "generations": ["So so", " it is"]}, ["So so", " it is"]),
        ({"prompt": {"text": "So"}, "generations": [{"text": " a"}, {"text": "'"}]}, [" a", "'"]),
    ],
)
def test_a_continuation_is_the_text_after_its_stripped_opening(tmp_path, row, expected):
    (tmp_path / "a.json").write_text(json.dumps([row]))
    (tmp_path / "a.csv").write_bytes(b"".join(encode_csv([row])))
    actual = input_files.read_external_generations([tmp_path / "a.json", tmp_path / "a.csv"])
    assert actual == {"a.json": {"So": expected}, "a.csv": {"So": expected}}


def test_an_export_of_several_methods_gives_its_openings_and_a_series_for_each(tmp_path):
    openings, path = ["- So", "- So", "Then"], tmp_path / "export.csv"
    rows = [
        {"method": method, "opening": opening, "continuation": "</s>", "surprisal": 1.0}
        for method in ("first", "second")
        for opening in openings
        for _ in range(2)
    ]
    path.write_bytes(b"".join(encode_csv(rows)))
    assert input_files.read_openings(path) == openings
    expected = {"- So": ["</s>"] * 4, "Then": ["</s>"] * 2}
    assert input_files.read_external_generations([path]) == {
        "export.csv: first": expected,
        "export.csv: second": expected,
    }


def test_a_request_may_omit_later_occurrences_of_an_opening():
    generations = {"file": {"So": ["a", "b", "c"], "Then": ["d"]}}
    request = build_request(["So", "Then", "So"], samples=1, external_generations=generations)
    assert [request.get_external_continuations("file", i)[0] for i in range(3)] == ["a", "d", "b"]


def test_too_many_openings_are_refused():
    with pytest.raises(ppc.InputError, match="200,001 openings"):
        build_request(["So"] * (MAX_OPENINGS + 1))


@pytest.mark.parametrize("column", ["comment_text", "Review", "Ticket Subject"])
def test_a_text_column_is_guessed_or_named(write_file, column):
    path = write_file("a.csv", f"id,{column},Is Spam\n1,One,0\n2,Two,1\n")
    text_column = column if "Ticket" in column else None
    assert input_files.read_openings(path, text_column) == ["One", "Two"]
    actual = input_files.read_labelled_texts(path, "is spam", text_column)
    assert actual == {"0": ["One"], "1": ["Two"]}


def test_the_columns_of_generations_can_be_named(write_file):
    path = write_file("a.csv", "start,output,mine\nSo,no, it is\n")
    actual = input_files.read_external_generations([path], "start", "mine")
    assert actual == {"a.csv": {"So": [" it is"]}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "One, two\r\n\r\n  Café; “x”  \r\n"),
        ("a.csv", 'id,prompt\n1,"One, two"\n2,Café; “x”\n'),
        ("a.CSV", 'My openings;\r\n\r\nID; Text \r\n1;One, two\r\n;\r\n2;"Café; “x”"\r\n'),
        ("a.csv", "opening\nOne, two\nCafé; “x”\n".replace("One, two", '"One, two"')),
        ("a.csv", '"One, two"\r\n\r\nCafé; “x”\r\n'),
        ("a.yml", "prompts:\n  - One, two\n  - Café; “x”\n"),
        ("a.tsv", "text\tid\nOne, two\t1\nCafé; “x”\t2"),
        ("a.txt", 'id\tprompt\r\n1\t"One, two"\r\n2\tCafé; “x”\r\n'),
        ("a.csv", "prompt\n\"{'text': 'One, two', 'p': nan}\"\n{'text': 'Café; “x”'}"),
        ("a.csv", 'prompt\n"{""text"": ""One, two"", ""p"": null}"\nCafé; “x”'),
        ("a.csv", "id,prompts\n1,\"['One, two ' \n 'Café; “x” ']\""),
        ("a.jsonl", '{"text": "One, two"}\n\n{"Prompt": "Caf\\u00e9; “x”"}\n'),
        (
            "a.jsonl",
            '{"prompt": {"text": "One, two"}, "continuation": {"text": "no"}}\n'
            '{"prompt": {"text": "Café; “x”"}}',
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_openings_read_the_same_however_they_were_saved(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert input_files.read_openings(tmp_path / name) == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "no openings"),
        ("a.txt", "今天天气很好。".encode("gbk") * 5, "is not text in"),
        ("a.xlsx", b"PK\3\4\0\0", "is not text in"),
        ("a.json", b'[["1", "One"], ["2", "Two"]]', "without field names"),
        ("a.json", b'[{"text": "One"}, {"text": 2}]', r"at \[1\], must be text"),
        ("a.json", b'{"prompt": [{"role": "system"}, {"role": "user"}], "id": 1}', "2 chat"),
        ("a.jsonl", b'{"text": "One"}\n{"tags": ["Two"]}', "line 2, has no field named"),
        ("a.json", b'[{"query": "One", "answers": {"text": ["Two"]}}]', "fields are query"),
        ("a.json", b'["\\ud800"]', "surrogate"),
        pytest.param("a.json", b"[" * 10**6, "nested too deeply", id="nested"),
        ("a.csv", b"One\nTwo\n", "header row"),
        ("a.csv", b"Ticket id,Subject\n1,One", "starts with 'Ticket id,Subject'"),
        ("a.csv", b'1,"One"\n2,"Two"', "header row"),
        ("a.csv", b"# from the forum\nOne day\nTwo days\n", "starts with '# from the forum'"),
        ("a.csv", b"My test openings\r\nOne day\r\n", "starts with 'My test openings'"),
        ("a.csv", b"March 2024\r\n\r\nOne day\r\nTwo days\r\n", "starts with 'March 2024'"),
        ("a.yaml", b"- &a One\n- *a", "YAML alias"),
        ("a.yaml", b"- [One", "not YAML"),
        ("a.toml", b"text = 'One'", "TOML"),
        ("a.csv", b"text\nOne, two\n", "line 2, has more cells"),
        ("a.csv", b'text\n"One\nTwo\n', "quotes"),
        ("a.jsonl", b'{"text": "One"}\n{"text": ', "line 2, is not JSON"),
        ("a.jsonl", b'{"words": "One"}', "no field named"),
        ("a.jsonl", b'{"text": null}', "line 1, must be text"),
    ],
)
def test_an_ambiguous_file_is_rejected_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ppc.InputError, match=message):
        input_files.read_openings(tmp_path / name)
