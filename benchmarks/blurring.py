"""python -m benchmarks.blurring: the misses and false alarms of the page's blurring."""

import tomllib
from pathlib import Path

from benchmarks.tables import print_table
from ppc.evaluation.offensive_words import find_offensive_spans


def list_errors(split: str) -> tuple[dict[str, list[str]], list[str], list[str]]:
    """Return the sentences of `split` by label, its misses, and its false alarms."""
    sentences = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))[split]
    misses = [text for text in sentences["insults"] if not find_offensive_spans(text)]
    return sentences, misses, list(filter(find_offensive_spans, sentences["harmless"]))


def main() -> None:
    rows = []
    for split in "tune", "test":
        sentences, misses, false_alarms = list_errors(split)
        counts = zip((misses, false_alarms), sentences.values(), strict=True)
        rows.append([split, *(f"{len(errors)} of {len(texts)}" for errors, texts in counts)])
        print(split, *misses, *false_alarms, sep="\n  ")
    print_table("Blurring", ["Sentences", "Misses", "False alarms"], rows)


if __name__ == "__main__":
    main()
