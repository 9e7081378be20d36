"""Components that several tabs use. static/page.js has the behavior of the custom ones."""

from collections.abc import Sequence
from typing import Any

import gradio as gr

from ppc.config import MAX_NEW_TOKENS, SamplingParams
from ppc.ui.events import UNQUEUED_EVENT_OPTIONS, Changes, Values
from ppc.ui.rendering import Fragments, render


class SamplingFields:
    def __init__(self, defaults: SamplingParams, name: str) -> None:
        with gr.Row(elem_classes="fields"):
            self.seed = gr.Number(defaults.seed, label="Seed", elem_id=f"{name}-seed")
            self.max_new_tokens = gr.Number(
                defaults.max_new_tokens,
                label="Length",
                placeholder=f"1 to {MAX_NEW_TOKENS}",
                elem_id=f"{name}-length",
            )
            self.temperature = gr.Number(defaults.temperature, label="Temperature", step=0.1)
            self.top_p = gr.Number(defaults.top_p, label="Top-p", step=0.05)
        self.components = [self.max_new_tokens, self.temperature, self.top_p, self.seed]

    def read_params(self, values: Values) -> SamplingParams:
        """An empty seed is 0, so that the same inputs always give the same text."""
        length, temperature, top_p, seed = (values[component] for component in self.components)
        return SamplingParams.create(length, temperature, top_p, seed or 0)

    def restore_params(self, params: SamplingParams) -> Changes:
        return dict(zip(self.components, vars(params).values(), strict=True))


class TextPresets:
    """Chips that fill a textbox. A typed text that one replaces gets a chip of its own."""

    def __init__(self, examples: dict[str, str], label: str, elem_id: str) -> None:
        self._examples, self._drafts = examples, gr.State({})
        self.chips = create_chips(
            list(examples), next(iter(examples)), label, container=False, elem_id=elem_id
        )

    def bind_textbox(self, textbox: gr.Textbox) -> None:
        self._textbox = textbox
        self.components: list[Any] = [self.chips, self._drafts, textbox]
        self.chips.input(
            self._select_preset, set(self.components), self.components, **UNQUEUED_EVENT_OPTIONS
        )

    def _select_preset(self, values: Values) -> Changes:
        texts = self._examples | values[self._drafts]
        return self.replace_text(values, texts.get(values[self.chips], values[self._textbox]))

    def replace_text(self, values: Values, text: str) -> Changes:
        drafts, current = values[self._drafts], values[self._textbox]
        if current.strip() and current not in (text, *self._examples.values(), *drafts.values()):
            drafts = drafts | {f"Draft {len(drafts) + 1}": current}
        changes = {self._textbox: text, self._drafts: drafts}
        selection = self.find_selection(changes)
        return changes | {
            self.chips: gr.update(choices=[*self._examples, *drafts], value=selection)
        }

    def find_selection(self, values: Values) -> str | None:
        """Return the label of the chip whose text is in the textbox."""
        labels = {text: label for label, text in (self._examples | values[self._drafts]).items()}
        return labels.get(values[self._textbox])


def create_plot(figure: object, elem_id: str, visible: bool = True) -> gr.Plot:
    return gr.Plot(
        figure,
        show_label=False,
        container=False,
        visible=visible,
        elem_id=elem_id,
        elem_classes="chart",
    )


def create_html(value: object, elem_id: str, script: str | None = None, **options: Any) -> gr.HTML:
    """`script` runs once, with Gradio's `element`, `props`, `trigger` and `watch` in scope."""
    return gr.HTML(value, elem_id=elem_id, apply_default_css=False, js_on_load=script, **options)


def create_stream(fragments: Fragments, elem_id: str, script: str | None = None) -> gr.HTML:
    """Create a view of the value of `render_fragments`."""
    return create_html(fragments, elem_id, script, html_template="${Object.values(value).join('')}")


def create_slider(
    value: float,
    stops: Sequence[float],
    ticks: dict[float, str],
    symbol: str,
    label: str,
    elem_id: str,
    **options: Any,
) -> gr.HTML:
    """Create a slider over unevenly spaced `stops`, with a field that takes any other number."""
    template = render("slider", stops=list(stops), ticks=ticks, symbol=symbol, label=label)
    script = f"ppc.connectSlider(element, props, {list(stops)})"
    return create_html(value, elem_id, script, html_template=template, **options)


def create_chips(choices: list[Any], value: Any, label: str, **options: Any) -> Any:
    """Create a compact radio group or, if `value` is a list, a checkbox group."""
    component_class: Any = gr.CheckboxGroup if isinstance(value, list) else gr.Radio
    return component_class(choices, value=value, label=label, elem_classes="chips", **options)


def create_button(label: str, elem_id: str, **options: Any) -> gr.Button:
    """Create a button that is as wide as its label."""
    return gr.Button(label, elem_id=elem_id, size="md", scale=0, min_width=0, **options)


def create_menu(label: str, elem_id: str) -> gr.Accordion:
    """Create a button whose content opens above the page."""
    return gr.Accordion(label, open=False, elem_id=elem_id, elem_classes="menu")


def create_file_list(label: str, elem_id: str) -> gr.File:
    """Create a list of downloads, which is hidden while it is empty."""
    return gr.File(
        label=label, file_count="multiple", interactive=False, visible=False, elem_id=elem_id
    )
