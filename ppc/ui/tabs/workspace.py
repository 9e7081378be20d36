"""The inputs and the current soft prompt of the Compress tab, which its panels share."""

__lazy_modules__ = ["ppc.jobs.compute"]

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gradio as gr

from ppc.config import CompressionConfig
from ppc.errors import InputError
from ppc.file_io import split_nonempty_lines
from ppc.jobs.compute import call_on_compute_thread
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import ComparisonRun, CompressionRun
from ppc.ui.events import Values
from ppc.ui.live import LiveSession, LiveView
from ppc.ui.state import PageState

if TYPE_CHECKING:
    from ppc.prompting.soft_prompt import SoftPrompt


@dataclass(frozen=True)
class PromptInputs:
    """The unvalidated values of the fields that determine a preview."""

    model: str
    text: str
    n: Any
    form: str


@dataclass
class CompressSession(LiveSession):
    inputs: PromptInputs | None = None  # those that `run` belongs to
    run: CompressionRun | None = None  # holds the current soft prompt
    soft_prompt_id: str = ""  # unlike the id of `run`, a measurement does not change it
    comparison: ComparisonRun | None = None  # the displayed one, which may be unfinished
    comparison_inputs: object = None  # set when `comparison` is finished
    refined_inputs: PromptInputs | None = None  # of the last Refine, which other inputs cancel
    seed_to_save: int | None = None  # of the sample that the user asked for

    def set_run(self, inputs: PromptInputs | None, run: CompressionRun | None) -> None:
        self.inputs, self.run, self.soft_prompt_id = inputs, run, run.id if run else ""
        self.comparison_inputs = None


@dataclass(frozen=True)
class Workspace:
    state: PageState
    view: LiveView
    session: gr.State
    soft_prompt_id: gr.HTML
    text: gr.Textbox
    n: gr.HTML
    form: gr.Radio
    effort: gr.Radio
    details: gr.Checkbox
    messages: gr.Textbox

    @property
    def prompt_fields(self) -> list[Any]:
        return [self.state.model, self.text, self.n, self.form]

    @property
    def inputs(self) -> set[Any]:
        """The components that the methods below read."""
        return {self.session, *self.prompt_fields, self.effort, self.details, self.messages}

    def read_inputs(self, values: Values) -> PromptInputs:
        return PromptInputs(*(values[field] for field in self.prompt_fields))

    def read_config(self, values: Values) -> CompressionConfig:
        return CompressionConfig.create(
            *(values[self.n], values[self.form], values[self.effort]),
            details=values[self.details],
            messages=split_nonempty_lines(values[self.messages]),
        )

    def find_run(self, values: Values) -> CompressionRun | None:
        """Return the run of the current soft prompt, if it belongs to the inputs in `values`."""
        session = values[self.session]
        return session.run if session.inputs == self.read_inputs(values) else None

    def get_run(self, values: Values) -> CompressionRun:
        if run := self.find_run(values):
            return run
        raise InputError("There is no soft prompt for the Compress tab's current inputs yet.")

    def load_soft_prompt(self, values: Values) -> "SoftPrompt":
        return call_on_compute_thread(load_soft_prompt, self.get_run(values))
