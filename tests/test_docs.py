"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from conftest import PROMPT, build_soft_prompt_from_ids

import ppc
from ppc import cli, resources
from ppc.compression import training

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"))


@pytest.fixture(autouse=True)
def shorten_training(tmp_path, monkeypatch):
    """The examples run as written, with fewer steps."""
    monkeypatch.chdir(tmp_path)
    for step_counts in training.STEP_COUNTS.values():
        for effort in step_counts:
            monkeypatch.setitem(step_counts, effort, 3)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples_run(page, model_directories, tmp_path, monkeypatch):
    """Tiny models replace the named ones, and a soft prompt for one replaces the bundled ones."""
    source = "\n".join(read_code_blocks(page, "python"))
    source = source.replace('"openai-community/gpt2"', repr(model_directories["gpt2"]))
    source = re.sub(r'"\S+-Instruct"', lambda _: repr(model_directories["gpt2-chat"]), source)
    example = build_soft_prompt_from_ids(ppc.load_model(model_directories["gpt2"]), [1], PROMPT)
    example.save(path := tmp_path / "example.safetensors")
    monkeypatch.setattr(resources, "get_example_path", lambda name, n: path)
    exec(source, names := {})
    assert names["soft"].fidelity is not None and names["texts"]


def test_the_commands_run(tmp_path, monkeypatch, model_directories):
    monkeypatch.setenv("PPC_MODEL", model_directories["gpt2"])
    (tmp_path / "prompt.txt").write_text(PROMPT)
    (tmp_path / "other.txt").write_text(PROMPT.upper())
    for line in read_code_blocks("docs/cli.md", "sh")[0].splitlines():
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        assert exit_info.value.code == 0, line


def test_the_snippets_are_the_shipped_ones():
    assert read_code_blocks("docs/export.md", "python") == list(
        map(resources.read_snippet, ["transformers", "vllm"])
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
