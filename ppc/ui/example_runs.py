"""The page's example prompts, and the bundled runs that it shows before the model has loaded."""

import json
from collections.abc import Hashable
from dataclasses import dataclass

from ppc import jobs, resources
from ppc.config import DEFAULT_FORM, SamplingParams
from ppc.file_io import read_text
from ppc.jobs.job import Job
from ppc.storage.records import CompressionRun, Run
from ppc.ui.workspace import PromptInputs, Workspace

FIRST_SCREEN_DIRECTORY = resources.ASSETS / "first-screen"
FIRST_SCREEN_SOFT_PROMPT = FIRST_SCREEN_DIRECTORY / "soft.safetensors"
COMPARISON_SAMPLING = SamplingParams.create(48, 0.7, seed=0)  # a small model rambles at 1.0
CHAT_OPENING = "Hello! Who are you, and what can you do for me?"
MAX_SHARED_RUNS = 64
MATCHED_LENGTH = 20  # an edited example keeps its opening while these first characters remain


@dataclass(frozen=True)
class Example:
    text: str
    opening: str
    question: str = ""  # for a chat model, on which an example that has one runs


def _read_example(name: str, *openings: str) -> Example:
    return Example(read_text(resources.PROMPTS / "examples" / f"{name}.txt").rstrip(), *openings)


EXAMPLES = {
    "Story": _read_example("lighthouse", "Marian raised the lantern and saw"),
    "Support bot": _read_example(
        "tasks/support_bot",
        "\n\nCustomer: When do you open?\nPip:",
        "How much is an electric bike?",
    ),
    "Few-shot task": _read_example(
        "tasks/few_shot", "\n\nHeadline: Physicists measure a new particle\nTopic:"
    ),
    "Recipe": _read_example("recipe", "Next,"),
}
DEFAULT_EXAMPLE = EXAMPLES["Story"]

shared_runs: dict[Hashable, Run] = {}  # oldest first; only the compute thread uses it


def get_default_opening(text: str, is_chat: bool) -> str:
    """Return the opening to use with the hard prompt `text` while the user has typed none."""
    examples = {each.text[:MATCHED_LENGTH]: each for each in EXAMPLES.values()}
    example = examples.get(text[:MATCHED_LENGTH], Example("", ""))
    return (example.question or CHAT_OPENING) if is_chat else example.opening


def is_example(text: str) -> bool:
    return any(text == each.text for each in EXAMPLES.values())


def share_result(key: Hashable, run: Run) -> None:
    """Let every visitor reuse `run`, which must depend only on bundled texts."""
    shared_runs[key] = run
    if len(shared_runs) > MAX_SHARED_RUNS:
        del shared_runs[next(iter(shared_runs))]


def load_first_screen_run(model_name: str, kind: str) -> Run | None:
    """Return a bundled run of `kind` without loading the model."""
    if model_name != resources.BUNDLED_MODEL:
        return None
    run = Run.from_json(json.loads((FIRST_SCREEN_DIRECTORY / f"{kind}.json").read_bytes()))
    if kind in ("compression", "comparison"):
        run.files["soft"] = FIRST_SCREEN_SOFT_PROMPT.read_bytes()
    return run


def warm_up(model_name: str) -> CompressionRun:
    """Preview the default example, so that the first drag of n finds its recording cached."""
    inputs = model_name, DEFAULT_EXAMPLE.text, None, DEFAULT_FORM
    return jobs.compression.run_preview(Job(is_preview=True), *inputs)


def create_first_workspace(model_name: str) -> Workspace:
    workspace = Workspace()
    if run := load_first_screen_run(model_name, "compression"):
        state, settings = workspace.compress, run.settings
        state.set_run(PromptInputs(model_name, settings.text, None, settings.form), run, True)
        state.comparison = load_first_screen_run(model_name, "comparison")
        state.comparison_inputs = "", COMPARISON_SAMPLING
    return workspace
