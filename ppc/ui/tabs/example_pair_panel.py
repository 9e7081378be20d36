"""The upload of labelled examples, which fills the two contexts of the user's own pair."""

__lazy_modules__ = ["ppc.pairs.examples", "ppc.jobs.compute"]

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr

from ppc.errors import InputError
from ppc.jobs.compute import CheckpointIterator, get_model, iterate_on_compute_thread
from ppc.pairs.examples import build_pair_from_examples
from ppc.ui.components import create_html
from ppc.ui.events import QUEUED_EVENT_OPTIONS, Changes, Options, Values
from ppc.ui.rendering import render_error, render_status
from ppc.ui.state import PageState

IDLE_TEXT = "Or name a label, and upload a CSV or JSON Lines file with a text and a label per row."


class ExamplePairPanel:
    def __init__(self, state: PageState, toward: gr.Textbox, away: gr.Textbox) -> None:
        self._state, self._toward, self._away = state, toward, away
        self._status = create_html(render_status(IDLE_TEXT), "examples-status")
        with gr.Row(elem_classes="controls"):
            self._fields = [
                gr.Textbox("", label="Label to steer toward", min_width=140),
                gr.Textbox(
                    "", label="Label to steer away from", placeholder="all others", min_width=140
                ),
                gr.Textbox("label", label="Label column", min_width=100),
            ]
            self._upload = gr.UploadButton(
                "Upload examples", size="md", scale=0, elem_id="upload-examples"
            )
        options: Options = QUEUED_EVENT_OPTIONS | {"concurrency_limit": 1}
        inputs: set[Any] = {state.model, self._upload, *self._fields}
        self._upload.upload(self._build_pair, inputs, [self._status, toward, away], **options)

    def _build_pair(self, values: Values) -> Iterator[Changes]:
        toward_label, away_label, column = (values[field] for field in self._fields)
        yield {self._status: render_status("Reading the examples…")}
        try:
            model, path = get_model(self._state.get_model_name(values)), Path(values[self._upload])
            job = CheckpointIterator(
                build_pair_from_examples,
                model,
                path,
                toward_label,
                away_label or None,
                label_column=column,
            )
            for done in iterate_on_compute_thread(job):
                yield {self._status: render_status(f"Scoring the held-out rows: {done:.0%}")}
        except InputError as error:
            yield {self._status: render_error(error)}
            return
        pair = job.result
        status = render_status(pair.format_effect(), "done")
        yield {self._status: status, self._toward: pair.toward, self._away: pair.away}
