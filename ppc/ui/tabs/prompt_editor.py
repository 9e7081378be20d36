"""The two cards at the top of the Compress tab: the prompt, and its soft prompt with n."""

from typing import TYPE_CHECKING, Any

import gradio as gr

from ppc.config import DEFAULT_FORM, FORMS
from ppc.errors import InputError
from ppc.file_io import split_nonempty_lines
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import CompressionRun
from ppc.ui import components, example_runs
from ppc.ui.access_policy import CHAT_MODEL
from ppc.ui.components import create_chips, create_html
from ppc.ui.page import Event, Page
from ppc.ui.rendering import render
from ppc.ui.workspace import PromptInputs

if TYPE_CHECKING:
    from ppc.prompting.soft_prompt import SoftPrompt

N_STOPS = (1, *(n << shift for shift in range(11) for n in (2, 3)))  # up to the public MAX_N
N_TICKS: dict[float, str] = {4**power: str(4**power) for power in range(6)}


class PromptEditor:
    """`views` has the components that show the soft prompt, by the name of their template."""

    def __init__(self, page: Page) -> None:
        self.page, self.views = page, {"compress_headline": create_html("", "headline")}
        self.soft_prompt_id = page.create_hidden_value("")
        with gr.Row(elem_id="editor"):
            with gr.Column(scale=3, min_width=320, elem_classes="card"):
                self._create_prompt_card()
            with gr.Column(scale=2, min_width=320, elem_classes="card", elem_id="result-card"):
                self.views["result"] = create_html(
                    "", "result", "ppc.connectResult(element, watch)"
                )
                self.n = components.create_slider("auto", N_STOPS, N_TICKS, "n", "soft tokens", "n")
                forms = components.capitalize_choices(FORMS)
                self.form = create_chips(
                    forms, DEFAULT_FORM, "Form", container=False, elem_id="form"
                )
                with gr.Row(elem_classes="toolbar") as self.toolbar:
                    self._create_options()
                self.footer = gr.Column(elem_id="card-footer", min_width=0)
        self.fields: list[Any] = [page.model, self.text, self.n, self.form]  # as in PromptInputs
        self.inputs: list[Any] = [*self.fields, self.effort, self.details, self.messages]
        page.fields.update(prompt=self.text, n=self.n, form=self.form, effort=self.effort)
        page.fields.update(details=self.details, messages=self.messages)
        page.fields.update(soft_prompt_id=self.soft_prompt_id)

    def bind_examples(self, opening: gr.Textbox) -> None:
        """An example clears `opening`, so that its own applies, and selects its kind of model."""
        models = {True: {"*": CHAT_MODEL}, False: {CHAT_MODEL: self.page.policy.default_model}}
        values = {
            label: [example.text, "", models[bool(example.question)]]
            for label, example in example_runs.EXAMPLES.items()
        }
        components.bind_examples(self._examples, [self.text, opening, self.page.model], values)

    def _create_prompt_card(self) -> None:
        with gr.Row(elem_classes="toolbar"):
            self.views["token_count"] = create_html("", "token-count")
            labels = list(example_runs.EXAMPLES)
            self._examples = create_chips(
                labels, labels[0], "Examples", container=False, elem_id="examples"
            )
        with gr.Column(elem_id="marked-prompt"):
            self.views["marks"] = create_html("", "lost-details", "watch('value', ppc.alignMarks)")
            self.text = gr.Textbox(
                example_runs.DEFAULT_EXAMPLE.text,
                label="Hard prompt",
                placeholder="Type or paste a prompt",
                lines=7,
                max_lines=7,
                container=False,
                autoscroll=False,
                elem_id="prompt",
            )
        create_html(render("prompt_legend"), "prompt-legend")

    def _create_options(self) -> None:
        with components.create_menu("Options", "compress-options"):
            create_html(render("forms"), "forms")
            efforts = components.capitalize_choices(self.page.policy.efforts[1:])
            self.effort = create_chips(efforts, "quick", "Effort of Refine", elem_id="effort")
            self.details = gr.Checkbox(label="Refine also trains on reciting the prompt")
            label = "For a chat model: messages that users will send, one a line"
            self.messages = gr.Textbox("", label=label, lines=2)
            self.sampling = components.SamplingFields(
                self.page, example_runs.COMPARISON_SAMPLING, "compare"
            )

    def read_inputs(self, event: Event) -> PromptInputs:
        inputs = PromptInputs(*(event[field] for field in self.fields))
        return inputs._replace(n=None) if inputs.n == "auto" else inputs

    def read_options(self, event: Event) -> dict[str, Any]:
        """Return the arguments of `CompressionConfig.create` other than n and form."""
        messages = split_nonempty_lines(event[self.messages])
        return {"effort": event[self.effort], "details": event[self.details], "messages": messages}

    def find_run(self, event: Event) -> CompressionRun | None:
        """Return the run of the current soft prompt, if it belongs to the event's inputs."""
        state = event.workspace.compress
        return state.run if state.inputs == self.read_inputs(event) else None

    def get_run(self, event: Event) -> CompressionRun:
        if run := self.find_run(event):
            return run
        raise InputError("There is no soft prompt for the Compress tab's current inputs yet.")

    def load_soft_prompt(self, event: Event) -> tuple[str, "SoftPrompt"]:
        """Return the name of the model, and the current soft prompt."""
        return event[self.page.model], load_soft_prompt(self.get_run(event))
