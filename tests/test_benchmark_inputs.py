import csv
import io
import json

from benchmarks import inputs
from ppc.evaluation.input_files import read_openings


def test_the_inputs_are_built_from_a_mirror_of_their_sources(tmp_path):
    sources, prose, table = inputs.SOURCES, " word" * 120, io.StringIO()
    personas = [[name, f'Act as\n"{name}".'] for name in sources["persona"]["names"]]
    csv.writer(table).writerows([["act", "prompt"], *personas])
    questions = [{"question": "Who?", "answers": [{"text": "Nobody"}]}]
    names = [*sources["passage"]["names"], "Unused"]
    paragraphs = [{"context": name + prose, "qas": questions} for name in names]
    files = {
        sources["persona"]["path"]: table.getvalue(),
        sources["passage"]["path"]: json.dumps({"data": [{"paragraphs": paragraphs}]}),
    } | dict.fromkeys(sources["openings"].values(), '{"prompt": {"text": "So"}}\n' * 101)
    for kind, content in (
        ("system", "Be brief.\n"),
        ("few-shot", "canary\n-----\nQ: Why?"),
        ("books", f"Gutenberg{prose}\r\n\r\nChapter{prose}\r\n\r\nThe end."),
    ):
        files |= {sources[kind]["path"].format(name): content for name in sources[kind]["names"]}
    for path, content in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content.encode())

    inputs.main(tmp_path / "output", tmp_path.as_uri())

    kinds = "persona", "system", "few-shot", "passage"
    rows = {row.id: row for row in inputs.read_long_prompts(tmp_path / "output/long.jsonl", *kinds)}
    assert len(rows) == 60 - len(inputs.TUNING_IDS)
    assert (rows["persona-03"].text, rows["few-shot-00"].text) == (personas[3][1], "Q: Why?")
    assert rows["passage-00"].questions == [inputs.Question("Who?", ["Nobody"])]
    passages = read_openings(tmp_path / "output/passages.jsonl")
    assert sorted(passages) == ["Chapter" + prose] * 6 + ["Unused" + prose]
    assert read_openings(tmp_path / "output/neutral.jsonl") == ["So"] * 100
