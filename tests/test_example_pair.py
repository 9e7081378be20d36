import json

import pytest

import ppc

SUBJECTS = ("The film", "Our dinner", "That hotel", "The concert")
ROWS = [
    {"text": f"{subject} was {word}.", "label": label}
    for label, words in (
        (1, ("wonderful", "lovely", "superb")),
        (0, ("awful", "dreadful", "boring")),
    )
    for subject in SUBJECTS
    for word in words
]


@pytest.fixture
def csv_path(tmp_path):
    path = tmp_path / "reviews.csv"
    path.write_text("Text,Label\n" + "".join(f"{row['text']},{row['label']}\n" for row in ROWS))
    return path


def test_the_pair_separates_rows_that_it_does_not_quote(gpt2, csv_path):
    pair = ppc.build_pair_from_examples(gpt2, csv_path, "1")
    unquoted_rows = [row for row in ROWS if row["text"] not in pair.toward + pair.away]
    assert len(unquoted_rows) == pair.held_out_count == 6
    assert "lovely" in pair.toward and "lovely" not in pair.away
    assert pair.auc == 1 and pair.toward_log_ratio > 0 > pair.away_log_ratio


def test_csv_and_json_lines_give_the_same_pair(chat_model, csv_path):
    json_path = csv_path.with_suffix(".jsonl")
    json_path.write_text("\n".join(map(json.dumps, [*ROWS, {"text": "Unrated.", "label": None}])))
    expected = ppc.build_pair_from_examples(chat_model, csv_path, "1", "0")
    assert ppc.build_pair_from_examples(chat_model, json_path, 1.0) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"toward_label": "good"}, "toward_label='good'. The labels are '0', '1'"),
        ({"toward_label": "1", "away_label": "1"}, "each side needs at least 4"),
        ({"toward_label": "1", "label_column": "stars"}, "line 2, has no field named stars"),
    ],
)
def test_invalid_labels_are_refused(tiny_model, csv_path, options, message):
    with pytest.raises(ppc.InputError, match=message):
        ppc.build_pair_from_examples(tiny_model, csv_path, **options)
