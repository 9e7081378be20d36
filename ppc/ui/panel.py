"""`JobPanel`: the buttons, the status line and the result of one kind of run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import zip_longest
from typing import Any

import gradio as gr

from ppc.jobs.job import JobUpdate
from ppc.storage.records import Run
from ppc.ui import charts
from ppc.ui.components import create_button, create_html, create_plot
from ppc.ui.page import Changes, Event, Handler, Page, clear_error_on_change, create_script_options
from ppc.ui.rendering import render_status, render_tables


class JobPanel:
    """The result is marked as outdated while `fields` differ from those that it was made with.

    It is the charts of the run, whose elements get `chart_ids`, and the HTML of `render`.
    """

    def __init__(
        self,
        page: Page,
        name: str,
        fields: Sequence[Any] = (),
        idle_text: str = "",
        chart_ids: Sequence[str] = (),
        render: Callable[[Run], str] = render_tables,
        initial_run: Run | None = None,
        toolbar: gr.Row | None = None,
        container: gr.Column | None = None,
    ) -> None:
        self._page, self._name, self._fields, self._render = page, name, fields, render
        self._toolbar = toolbar or gr.Row(elem_classes="toolbar")
        self._buttons: list[gr.Button] = []
        self.result_id = page.create_hidden_value("")  # changes with the displayed run
        figures = iter(charts.plot_run(initial_run))
        html = render(initial_run) if initial_run else ""
        with container or nullcontext():
            self.status = create_html(render_status(idle_text), f"{name}-status")
            with gr.Column(elem_id=f"{name}-output", elem_classes="job-output", min_width=0):
                with gr.Row(elem_classes="charts") if len(chart_ids) > 1 else nullcontext():
                    self._plots = [create_plot(next(figures, None), each) for each in chart_ids]
                self._html = create_html(html, f"{name}-result")
        self.outputs: list[Any] = [self.status, self.result_id, self._html, *self._plots]
        if fields:
            self._call_script("recordInputs", [self.result_id])
            self._call_script("compareInputs", fields)
            clear_error_on_change(self.status, fields)

    def _call_script(self, function: str, components: Sequence[Any]) -> None:
        """Pass the fields' values to `function` of static/page.js when a component changes."""
        arguments = f"'{self._name}-output', values.slice(0, {len(self._fields)})"
        options = create_script_options(f"(...values) => ppc.{function}({arguments})")
        gr.on([each.change for each in components], inputs=list(self._fields), **options)

    def add_buttons(
        self,
        buttons: Mapping[str, tuple[str, Handler]],
        inputs: Sequence[Any] = (),
        outputs: Sequence[Any] = (),
        then: dict[str, Any] | None = None,
    ) -> None:
        """`buttons` has a label and a job's handler by element id. A listener with the options
        `then` follows each job.
        """
        with self._toolbar:
            for elem_id, (label, _) in buttons.items():
                variant = "secondary" if self._buttons else "primary"
                self._buttons.append(create_button(label, elem_id, variant=variant))
            self._stop = create_button("Stop", f"{self._name}-stop", interactive=False)
        page, name = self._page, self._name
        page.bind(self._stop.click, lambda event: event.workspace.stop_job(name), queue=False)
        self._stop.click(outputs=self._stop, **create_script_options("() => 'Stopping…'"))
        inputs = [*self._fields, *inputs]
        outputs = [*self.outputs, *self._buttons, self._stop, *outputs]
        for button, (_, handler) in zip(self._buttons, buttons.values(), strict=True):
            arguments = handler, inputs, outputs, self.status, self._render_job
            self.last_listener = page.bind_job(button.click, name, *arguments)
            if then:
                self.last_listener.then(**then)

    def _render_job(self, event: Event, update: JobUpdate) -> Changes:
        is_stopping = event.job.is_stopped and not update.is_final
        changes: Changes = {each: gr.update(interactive=update.is_final) for each in self._buttons}
        changes[self._stop] = gr.update(interactive=not update.is_final)
        changes[self._stop]["value"] = "Stopping…" if is_stopping else "Stop"
        if event.job.is_cancelled:
            return changes | {self.status: render_status("Cancelled, because its inputs changed.")}
        if update.run:
            changes |= self.render_run(update.run) | {self.result_id: event.id}
        return changes

    def render_run(self, run: Run | None) -> Changes:
        figures = zip_longest(self._plots, charts.plot_run(run)[: len(self._plots)])
        changes = {plot: gr.update(value=each, visible=bool(each)) for plot, each in figures}
        return changes | {self._html: self._render(run) if run else ""}

    def render_outcome(self, event: Event, text: str) -> Changes:
        """Put `text` in the status line, unless that warns that the run was not saved."""
        status = render_status(f"{text}. {event.job.update.stage}.", "done")
        return {} if event.job.update.warning else {self.status: status}

    def restore_run(self, event: Event, run: Run) -> Changes:
        status = render_status(f"From History: {run.summary}.", "done")
        return self.render_run(run) | {self.status: status, self.result_id: event.id}
