"""Components that several tabs use. static/page.js has the behavior of the custom ones."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import gradio as gr

from ppc.config import MAX_NEW_TOKENS, SamplingParams, resolve_seed
from ppc.ui.page import Changes, Event, Page, create_script_options
from ppc.ui.rendering import Fragments, render


class SamplingFields:
    def __init__(self, page: Page, defaults: SamplingParams, name: str) -> None:
        with gr.Row(elem_classes="fields"):
            self._seed = gr.Number(defaults.seed, label="Seed", elem_id=f"{name}-seed")
            hint, elem_id = f"1 to {MAX_NEW_TOKENS}", f"{name}-length"
            self.components = [  # in the order of the fields of SamplingParams
                gr.Number(
                    defaults.max_new_tokens, label="Length", placeholder=hint, elem_id=elem_id
                ),
                gr.Number(defaults.temperature, label="Temperature", step=0.1),
                gr.Number(defaults.top_p, label="Top-p", step=0.05),
                self._seed,
            ]
        for key, component in zip(vars(defaults), self.components, strict=True):
            page.fields[f"{name}_{key}"] = component

    def read_params(self, event: Event) -> SamplingParams:
        """An empty seed is 0, so that the same inputs always give the same text."""
        length, temperature, top_p, seed = (event[component] for component in self.components)
        return SamplingParams.create(length, temperature, top_p, seed or 0)

    def restore_params(self, params: SamplingParams) -> Changes:
        return dict(zip(self.components, vars(params).values(), strict=True))

    def add_resample_button(self, page: Page, elem_id: str) -> None:
        def draw_seed(event: Event) -> Changes:
            event.workspace.seed_to_save = seed = resolve_seed(None)
            return {self._seed: seed}

        button = create_button("↻ Another sample", elem_id)
        page.bind(button.click, draw_seed, outputs=[self._seed], queue=False)


def bind_examples(chips: gr.Radio, fields: list[Any], values: dict[str, list[Any]]) -> None:
    """Make each chip set `fields` to its `values`, and select the chip that the first one matches.

    A value that is a dict maps current values to new ones, with "*" for any other.
    """
    script = f"(label, ...current) => ppc.applyExample({json.dumps(values)}[label], current)"
    chips.input(inputs=[chips, *fields], outputs=fields, **create_script_options(script))
    labels = json.dumps([(each[0], label) for label, each in values.items()])
    script = f"(text) => [new Map({labels}).get(text) ?? null]"
    fields[0].change(inputs=fields[0], outputs=chips, **create_script_options(script))


def create_plot(figure: object, elem_id: str, visible: bool = False) -> gr.Plot:
    """Create a chart, which is hidden while it has no figure unless `visible`."""
    options: dict[str, Any] = {"show_label": False, "container": False, "elem_classes": "chart"}
    return gr.Plot(
        figure, visible=visible or bool(figure), min_width=320, elem_id=elem_id, **options
    )


def create_opening(text: str, placeholder: str, elem_id: str) -> gr.Textbox:
    options: dict[str, Any] = {"label": "Opening", "max_lines": 4, "container": False}
    return gr.Textbox(text, placeholder=placeholder, elem_id=elem_id, **options)


def create_column_field(label: str) -> gr.Textbox:
    """Return a field that names a column of an uploaded file."""
    return gr.Textbox("", label=label, placeholder="guessed", min_width=100)


def create_lines(label: str, elem_id: str, lines: int = 2, **options: Any) -> gr.Textbox:
    """Create an empty textbox that grows from `lines` to three times as many."""
    options |= {"lines": lines, "max_lines": 3 * lines, "min_width": 240}
    return gr.Textbox("", label=label, elem_id=elem_id, **options)


def create_html(value: object, elem_id: str, script: str | None = None, **options: Any) -> gr.HTML:
    """`script` runs once, with Gradio's `element`, `props`, `trigger` and `watch` in scope."""
    return gr.HTML(value, elem_id=elem_id, apply_default_css=False, js_on_load=script, **options)


def create_stream(fragments: Fragments, elem_id: str, script: str | None = None) -> gr.HTML:
    """Create a view of the value of `render_fragments`."""
    return create_html(fragments, elem_id, script, html_template="${Object.values(value).join('')}")


def create_slider(
    value: float | str,
    stops: Sequence[float],
    ticks: dict[float, str],
    symbol: str,
    label: str,
    elem_id: str,
    **options: Any,
) -> gr.HTML:
    """Create a slider over unevenly spaced `stops`, with a field that takes any other number.

    While its value is "auto", it shows the number that static/page.js gives it.
    """
    context = {"stops": list(stops), "ticks": ticks, "symbol": symbol, "label": label}
    template = render("slider", value=value, elem_id=elem_id, **context)
    script = f"ppc.connectSlider('{elem_id}', element, props, {list(stops)})"
    return create_html(value, elem_id, script, html_template=template, **options)


def capitalize_choices(values: Iterable[str]) -> list[tuple[str, str]]:
    return [(value.capitalize(), value) for value in values]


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
