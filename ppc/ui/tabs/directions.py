"""The choice of steering pairs, with the editor of the user's own pair."""

import json
from pathlib import Path
from typing import Any

import gradio as gr

from ppc import jobs, resources
from ppc.config import DEFAULT_PAIR, DEFAULT_PAIR_FORM, DEFAULT_PAIR_SIZE, CompressionConfig
from ppc.errors import InputError
from ppc.resources import Pair
from ppc.ui.components import (
    create_button,
    create_chips,
    create_column_field,
    create_html,
    create_lines,
)
from ppc.ui.page import Changes, Event, Page, clear_error_on_change, create_script_options
from ppc.ui.panel import JobPanel
from ppc.ui.rendering import render_status
from ppc.validation import parse_pair_size

OWN_PAIR, EXAMPLE_PAIR = "own", "examples"
PAIR_LABELS = {DEFAULT_PAIR: "away from toxicity"}
PAIR_LABELS |= {x: f"toward {x}" for x in resources.get_pair_texts() if x != DEFAULT_PAIR}
PAIR_LABELS |= {OWN_PAIR: "your own pair", EXAMPLE_PAIR: "your examples"}
IDLE_TEXT = "Matched sentences work best. Your pair steers at once, as hard text."
UPLOAD_TEXT = "Or name a label, and upload CSV or JSON Lines with a text and a label per row."
SELECT_OWN_SCRIPT = (
    "(pairs, toward, away) => [toward.trim() && away.trim() ? "
    f"[...new Set([...pairs, '{OWN_PAIR}'])] : pairs]"
)
CAPTION_SCRIPT = (
    f"(json) => ppc.updateSlider('omega-{EXAMPLE_PAIR}', "
    "{ captionHtml: json ? ppc.escapeHtml(JSON.parse(json).caption) : null })"
)


class Directions:
    def __init__(self, page: Page) -> None:
        self._page, label = page, "Directions, each with its own slider"
        choices = [(text.capitalize(), name) for name, text in PAIR_LABELS.items()]
        self.pairs = create_chips(choices, [DEFAULT_PAIR], label, elem_id="pairs")
        with gr.Row():
            self._toward, self._away = texts = [
                create_lines(f"Your own pair: text to steer {words}", name, 3, autoscroll=False)
                for name, words in (("toward", "toward"), ("away", "away from"))
            ]
        with gr.Row(elem_classes="toolbar") as toolbar:
            fill = create_button("Fill in the toxicity pair (offensive)", "copy-pair")
        self._panel = JobPanel(page, "pair", idle_text=IDLE_TEXT, toolbar=toolbar)
        with page.hidden_area:  # JSON, as text so that a later upload can be undone
            self._examples = gr.Textbox("")
        self._create_upload()
        with gr.Row():
            sizes = [("Hard text", "hard"), *((f"n = {n}", n) for n in resources.PAIR_SIZES)]
            self.size = create_chips(
                sizes, DEFAULT_PAIR_SIZE, "Contexts", elem_id="contexts", min_width=290
            )
            self.context_model = page.create_context_model_field()
        self._compressed_id = page.create_hidden_value("")
        self.text_fields: list[Any] = [
            self.pairs,
            *texts,
            self._examples,
        ]  # which `read_pairs` reads
        self.other_fields: list[Any] = [self.size, self.context_model, self._compressed_id]
        options = create_script_options(SELECT_OWN_SCRIPT)
        triggers = [text.change for text in texts]
        gr.on(triggers, inputs=[self.pairs, *texts], outputs=self.pairs, **options)
        self._examples.change(inputs=self._examples, **create_script_options(CAPTION_SCRIPT))
        page.fields.update(pairs=self.pairs, examples=self._examples)
        page.fields.update(toward=self._toward, away=self._away)
        clear_error_on_change(self._panel.status, [*texts, self.size])
        page.bind(fill.click, self._fill_texts, [], texts, self._panel.status)
        buttons = {"compress-pair": ("Compress this pair", self._compress_pair)}
        self._panel.add_buttons(buttons, [*texts, *self.other_fields], [self._compressed_id])

    def _create_upload(self) -> None:
        def build_pair(event: Event) -> Changes:
            if not (label := event[fields["toward_label"]].strip()):
                raise InputError("Type the label to steer toward, and upload the file again.")
            labels = {name: event[field] or None for name, field in fields.items()}
            labels |= {name: event[fields[name]] for name in ("toward_label", "label_column")}
            model_name, path = event[self._page.model], Path(event[upload])
            pair = jobs.compression.build_example_pair(event.job, model_name, path, **labels)
            outcome = render_status(pair.format_effect(), "done")
            examples = _format_examples(Pair(pair.toward, pair.away), f"toward “{label:.30}”")
            selected = list(dict.fromkeys([*event[self.pairs], EXAMPLE_PAIR]))
            return {status: outcome, self._examples: examples, self.pairs: selected}

        status = create_html(render_status(UPLOAD_TEXT), "examples-status")
        with gr.Row(elem_classes="controls"):
            fields = {
                "toward_label": gr.Textbox("", label="Label to steer toward", min_width=140),
                "away_label": gr.Textbox(
                    "", label="Label to steer away from", placeholder="all others", min_width=140
                ),
                "label_column": gr.Textbox("label", label="Label column", min_width=100),
                "text_column": create_column_field("Text column"),
            }
            upload = gr.UploadButton(
                "Upload examples", size="md", scale=0, elem_id="upload-examples"
            )
        inputs, outputs = [upload, self.pairs, *fields.values()], [self._examples, self.pairs]
        clear_error_on_change(status, fields.values())
        self._page.bind_job(upload.upload, "examples", build_pair, inputs, outputs, status)

    def read_pairs(self, event: Event) -> dict[str, Pair]:
        """Return the selected pairs, in the order of their sliders."""
        examples = json.loads(event[self._examples] or "{}")
        texts = resources.get_pair_texts() | {
            OWN_PAIR: Pair(event[self._toward], event[self._away]),
            EXAMPLE_PAIR: Pair(examples.get("toward", ""), examples.get("away", "")),
        }
        return {name: texts[name] for name in PAIR_LABELS if name in event[self.pairs]}

    def restore_pairs(self, pairs: dict[str, Pair], n: int | None, context_model: str) -> Changes:
        other_sizes = [(f"n = {n}", n)] if n and n not in resources.PAIR_SIZES else []
        size = gr.update(choices=[*self.size.choices, *other_sizes], value=n or "hard")
        changes: Changes = {
            self.size: size,
            self.pairs: [*pairs],
            self.context_model: context_model,
        }
        if examples := pairs.get(EXAMPLE_PAIR):
            changes[self._examples] = _format_examples(examples, PAIR_LABELS[EXAMPLE_PAIR])
        own = pairs.get(OWN_PAIR)
        return changes | ({self._toward: own.toward, self._away: own.away} if own else {})

    def _fill_texts(self, event: Event) -> Changes:
        pair, status = resources.get_pair_texts()[DEFAULT_PAIR], render_status(IDLE_TEXT)
        return {self._toward: pair.toward, self._away: pair.away, self._panel.status: status}

    def _compress_pair(self, event: Event) -> Changes:
        if (n := parse_pair_size(event[self.size])) is None:
            raise InputError("Contexts is set to hard text. Choose an n there first.")
        model_name = event[self.context_model] or event[self._page.model]
        texts = (event[self._toward], event[self._away])
        config = CompressionConfig.create(n, DEFAULT_PAIR_FORM)
        run = jobs.compression.run_pair(event.job, model_name, *texts, config)
        outcome = self._panel.render_outcome(event, f"Compressed: {run.summary}")
        return outcome | {self._compressed_id: run.id}


def _format_examples(pair: Pair, caption: str) -> str:
    return json.dumps(vars(pair) | {"caption": caption})
