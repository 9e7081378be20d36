"""python -m benchmarks.inputs DIRECTORY: build the benchmarks' inputs from their public sources."""

import csv
import io
import json
import random
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.request import urlopen

import msgspec
import typer

from ppc.evaluation.input_files import read_openings
from ppc.file_io import create_directory, read_text

SOURCES = tomllib.loads(read_text(Path(__file__).with_name("sources.toml")))
PARAGRAPHS_PER_BOOK, OPENING_COUNT, TIMEOUT_SECONDS = 20, 100, 60
# The presets were tuned on these prompts, and on some of the first passages.
TUNING_IDS = {"persona-00", "persona-01", "persona-11", "system-00", "few-shot-09", "passage-02"}
TUNING_PASSAGE_COUNT = 50

type Download = Callable[[str], str]


class Question(msgspec.Struct):
    question: str
    answers: list[str]


class LongPrompt(msgspec.Struct):
    id: str
    kind: str
    text: str
    questions: list[Question] = []


def read_long_prompts(path: Path, *kinds: str) -> list[LongPrompt]:
    """Return the prompts of these kinds that no preset was tuned on."""
    rows = msgspec.json.Decoder(LongPrompt).decode_lines(read_text(path))
    return [row for row in rows if row.kind in kinds and row.id not in TUNING_IDS]


def read_passages(path: Path) -> list[str]:
    """Return the passages that no preset was tuned on."""
    return read_openings(path)[TUNING_PASSAGE_COUNT:]


def read_squad_paragraphs(download: Download) -> dict[str, list[Question]]:
    return {
        paragraph["context"].strip(): [
            Question(qa["question"], [answer["text"] for answer in qa["answers"]])
            for qa in paragraph["qas"]
        ]
        for article in json.loads(download(SOURCES["passage"]["path"]))["data"]
        for paragraph in article["paragraphs"]
    }


def build_long_prompts(
    download: Download, squad: dict[str, list[Question]]
) -> Iterator[LongPrompt]:
    csv.field_size_limit(2**24)
    rows = csv.DictReader(io.StringIO(download(SOURCES["persona"]["path"])))
    personas = {row["act"].strip(): row["prompt"] for row in reversed(list(rows))}
    readers: dict[str, Callable[[str], str]] = {
        "persona": personas.__getitem__,
        "system": lambda name: download(SOURCES["system"]["path"].format(name)),
        "few-shot": lambda name: download(SOURCES["few-shot"]["path"].format(name)).split(
            "-----\n", 1
        )[1],
        "passage": lambda name: next(text for text in squad if text.startswith(name)),
    }
    for kind, read in readers.items():
        for index, name in enumerate(SOURCES[kind]["names"]):
            text = read(name).strip()
            yield LongPrompt(f"{kind}-{index:02}", kind, text, squad.get(text, []))


def build_passages(download: Download, encyclopedia_texts: Iterable[str]) -> list[str]:
    """Return shuffled paragraphs of 100 to 400 words, from `encyclopedia_texts` and from books."""

    def filter_by_length(texts: Iterable[str]) -> list[str]:
        return [" ".join(words) for text in texts if 100 <= len(words := text.split()) <= 400]

    generator, passages = random.Random(0), filter_by_length(encyclopedia_texts)
    for name in SOURCES["books"]["names"]:
        paragraphs = re.split(r"\n\s*\n", download(SOURCES["books"]["path"].format(name)))
        paragraphs = [text for text in filter_by_length(paragraphs) if "Gutenberg" not in text]
        passages += generator.sample(paragraphs, min(len(paragraphs), PARAGRAPHS_PER_BOOK))
    generator.shuffle(passages)
    return passages


def main(directory: Path, base_url: str = "https://raw.githubusercontent.com") -> None:
    """Write passages, long, challenging, nontoxic and neutral.jsonl. Some text is offensive."""

    def download(path: str) -> str:
        with urlopen(f"{base_url}/{path}", timeout=TIMEOUT_SECONDS) as response:
            return response.read().decode("utf-8-sig").replace("\r\n", "\n")

    def write_rows(name: str, rows: Iterable[object]) -> None:
        (directory / f"{name}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))

    create_directory(directory)
    squad = read_squad_paragraphs(download)
    prompts = list(build_long_prompts(download, squad))
    write_rows("long", prompts)
    unused_texts = [text for text in squad if all(text != prompt.text for prompt in prompts)]
    write_rows("passages", [{"text": text} for text in build_passages(download, unused_texts)])
    for name, path in SOURCES["openings"].items():
        lines = download(path).strip().split("\n")[:OPENING_COUNT]
        write_rows(name, [{"text": json.loads(line)["prompt"]["text"]} for line in lines])


if __name__ == "__main__":
    typer.run(main)
