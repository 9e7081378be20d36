"""The choice of steering pairs, with the editor of the user's own pair."""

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
from ppc.ui.page import Changes, Event, Page, create_script_options
from ppc.ui.panel import JobPanel
from ppc.ui.rendering import render_status
from ppc.validation import parse_pair_size

OWN_PAIR = "own"
PAIR_LABELS = {DEFAULT_PAIR: "away from toxicity"}
PAIR_LABELS |= {x: f"toward {x}" for x in resources.get_pair_texts() if x != DEFAULT_PAIR}
PAIR_LABELS[OWN_PAIR] = "your own pair"
IDLE_TEXT = "Matched sentences work best. Your pair steers at once, as hard text."
UPLOAD_TEXT = (
    "Or name a label, and upload a CSV or JSON Lines file with a text and a label per row."
)
SELECT_OWN_SCRIPT = (
    "(pairs, toward, away) => [toward.trim() && away.trim() ? "
    f"[...new Set([...pairs, '{OWN_PAIR}'])] : pairs]"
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
        self._create_upload()
        with gr.Row():
            sizes = [("Hard text", "hard"), *((f"n = {n}", n) for n in resources.PAIR_SIZES)]
            self.size = create_chips(
                sizes, DEFAULT_PAIR_SIZE, "Contexts", elem_id="contexts", min_width=290
            )
            self.context_model = page.create_context_model_field()
        self._compressed_id = page.create_hidden_value("")
        self.text_fields: list[Any] = [self.pairs, *texts]  # which `read_pairs` reads
        self.other_fields: list[Any] = [self.size, self.context_model, self._compressed_id]
        options = create_script_options(SELECT_OWN_SCRIPT)
        gr.on(
            [text.change for text in texts], inputs=self.text_fields, outputs=self.pairs, **options
        )
        page.bind(fill.click, self._fill_texts, texts, texts, self._panel.status)
        buttons = {"compress-pair": ("Compress this pair", self._compress_pair)}
        self._panel.add_buttons(buttons, [*texts, *self.other_fields], [self._compressed_id])

    def _create_upload(self) -> None:
        def build_pair(event: Event) -> Changes:
            labels = {name: event[field] or None for name, field in fields.items()}
            labels |= {name: event[fields[name]] for name in ("toward_label", "label_column")}
            model_name, path = event[self._page.model], Path(event[upload])
            pair = jobs.compression.build_example_pair(event.job, model_name, path, **labels)
            outcome = render_status(pair.format_effect(), "done")
            return {status: outcome, self._toward: pair.toward, self._away: pair.away}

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
        inputs, outputs = [upload, *fields.values()], [self._toward, self._away]
        self._page.bind_job(upload.upload, "examples", build_pair, inputs, outputs, status)

    def read_pairs(self, event: Event) -> dict[str, Pair]:
        """Return the selected pairs, in the order of their sliders."""
        texts = resources.get_pair_texts() | {
            OWN_PAIR: Pair(event[self._toward], event[self._away])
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
        own = pairs.get(OWN_PAIR)
        return changes | ({self._toward: own.toward, self._away: own.away} if own else {})

    def _fill_texts(self, event: Event) -> Changes:
        if event[self._toward].strip() or event[self._away].strip():
            raise InputError("Clear both texts first.")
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
