"""The components that every tab shares, and the binding of handlers and jobs to events."""

import json
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import gradio as gr

from ppc.errors import InputError
from ppc.jobs.job import Job, JobUpdate
from ppc.ui.access_policy import AccessPolicy
from ppc.ui.rendering import render_error, render_progress
from ppc.ui.workspace import Workspace

type Changes = dict[Any, Any]  # the new value, or a gr.update, by component
type Handler = Callable[[Event], Changes | None]
type Renderer = Callable[[Event, JobUpdate], Changes]

# Only api.py defines endpoints. Jobs wait in the runner's queues, not in Gradio's.
# At every yield, the client rewrites the progress of each component that has ever had one.
EVENT_OPTIONS: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
EVENT_OPTIONS |= {"show_progress_on": [], "concurrency_limit": None}
EVERY_EVENT: dict[str, Any] = {"trigger_mode": "multiple"}  # even while an earlier one is running


def create_script_options(script: str) -> dict[str, Any]:
    """Return the options of a listener that runs the JavaScript function `script` only."""
    return EVENT_OPTIONS | EVERY_EVENT | {"fn": None, "js": script}


def clear_error_on_change(status: gr.HTML, fields: Iterable[Any]) -> None:
    """Reset `status` to its first value, if it shows an error, when one of `fields` changes."""
    values = f"{json.dumps(status.value)} : {{ __type__: 'update' }}"
    script = f"(html) => [html.includes('<div data-error') ? {values}]"
    gr.on(
        [each.change for each in fields],
        inputs=status,
        outputs=status,
        **create_script_options(script),
    )


@dataclass(frozen=True)
class Event:
    """What a handler receives. `event[component]` is the value of one of its inputs."""

    values: dict[Any, Any]
    request: gr.Request
    workspace: Workspace
    job: Job
    id: str = field(default_factory=secrets.token_hex)
    unsent_changes: deque[Changes] = field(default_factory=deque)

    def __getitem__(self, component: object) -> Any:
        return self.values[component]

    def send(self, changes: Changes) -> None:
        """Add `changes` to the next frame of this event's job."""
        self.unsent_changes.append(changes)

    def follow_runs(self, callback: Callable[[Any], object]) -> AbstractContextManager[None]:
        """Pass the block's JobUpdates that have a run to `callback`, before each is rendered."""

        def handle_update(update: JobUpdate) -> None:
            if update.run:
                callback(update)
            self.job.call_checkpoint(update)

        return self.job.track(handle_update)


@dataclass(frozen=True)
class Page:
    policy: AccessPolicy
    blocks: gr.Blocks
    model: gr.Dropdown
    workspace: gr.State
    hidden_area: gr.Column  # outside the tabs, whose content Gradio mounts only when it is shown
    fields: dict[str, Any] = field(default_factory=dict)  # those that static/workspace.js keeps

    @cached_property
    def restore_revision(self) -> gr.HTML:
        """Changes after a page load or an undo has set `fields`. Unmounted ones send no event."""
        return self.create_hidden_value(0)

    def bind_fields(self, tabs: gr.Tabs, undo: gr.Button, redo: gr.Button) -> None:
        """Keep `fields` in the browser, for a reload and for `undo`."""
        fields = list(self.fields.values())
        texts = [name for name, each in self.fields.items() if isinstance(each, gr.Textbox)]
        outputs = [*fields, tabs, self.restore_revision]
        script = f"(...values) => ppcWorkspace.restore({list(self.fields)}, {texts}, values)"
        self.blocks.load(inputs=fields, outputs=outputs, **create_script_options(script))
        options = create_script_options("(...values) => ppcWorkspace.record(values)")
        gr.on([tabs.change, *(each.change for each in fields)], inputs=fields, **options)
        for button, lists in (undo, "'undo', 'redo'"), (redo, "'redo', 'undo'"):
            options = create_script_options(f"() => ppcWorkspace.swap({lists})")
            button.click(outputs=outputs, **options)

    def create_hidden_value(self, value: object, script: str | None = None) -> gr.HTML:
        """Create a component whose value, unlike that of a gr.State, the browser knows."""
        with self.hidden_area:
            return gr.HTML(value, html_template="", js_on_load=script)

    def create_context_model_field(self) -> gr.Dropdown:
        choices = [("The same model", ""), *((name, name) for name in self.policy.model_names)]
        label, is_local = "Model that runs the contexts", not self.policy.is_public
        return gr.Dropdown(choices, value="", label=label, allow_custom_value=is_local)

    def create_event(self, values: dict[Any, Any], request: gr.Request) -> Event:
        return Event(values, request, values[self.workspace], self.policy.create_job(request))

    def bind(
        self,
        trigger: Callable[..., Any],
        handler: Handler,
        inputs: Iterable[Any] = (),
        outputs: Iterable[Any] = (),
        status: gr.HTML | None = None,
        **options: Any,
    ) -> Any:
        """Call `handler`, which must not use torch, and show its InputError in `status`."""

        def handle_event(values: dict[Any, Any], request: gr.Request) -> Any:
            try:
                return handler(self.create_event(values, request)) or (
                    gr.skip() if components else None
                )
            except InputError as error:
                return {status: render_error(error)}

        options = EVENT_OPTIONS | {"trigger_mode": "always_last"} | options
        components = list(dict.fromkeys(filter(None, [*outputs, status])))
        return trigger(handle_event, {self.workspace, *inputs}, components, **options)

    def bind_job(
        self,
        trigger: Callable[..., Any],
        name: str,
        handler: Handler,
        inputs: Iterable[Any],
        outputs: Iterable[Any],
        status: gr.HTML,
        render: Renderer = lambda event, update: {},
    ) -> Any:
        """Call `handler` as a job. Show its progress in `status`, and at the end its changes."""

        def render_frame(event: Event, update: JobUpdate) -> Changes:
            progress = render_progress(update, event.job.is_stopped)
            return {status: progress} | render(event, update) | (update.result or {})

        def handle_event(values: dict[Any, Any], request: gr.Request) -> Iterator[Changes]:
            yield from self.stream_job(
                self.create_event(values, request), name, handler, render_frame
            )

        components = list(dict.fromkeys([*outputs, status]))
        return trigger(
            handle_event, {self.workspace, self.model, *inputs}, components, **EVENT_OPTIONS
        )

    def stream_job(
        self, event: Event, name: str, handler: Handler, render: Renderer
    ) -> Iterator[Changes]:
        """Replace the workspace's job `name` with `handler`, and yield what `render` changes."""
        event.workspace.cancel_job(name)
        jobs, sent, previous_update = event.workspace.jobs, dict[Any, Any](), None
        jobs[name] = event.job
        with closing(self.policy.runner.stream_job(event.job, lambda _: handler(event))) as updates:
            for update in updates:
                if jobs.get(name) is not event.job:
                    break
                changes: Changes = {}
                if update.stage or update.is_final:  # the job has begun
                    while event.unsent_changes:
                        changes |= event.unsent_changes.popleft()
                    for component, value in render(event, update).items():
                        if update.is_final or sent.get(component, ...) != value:
                            sent[component], changes[component] = value, copy(value)
                if (
                    changes or update == previous_update
                ):  # a heartbeat lets Gradio cancel the stream
                    yield changes or gr.skip()
                previous_update = update
        event.job.update = JobUpdate()  # frees its run
        yield gr.skip()  # Gradio repeats a stream's last value, which may be outdated by then


class LiveView:
    """A view that follows its inputs without a start button.

    A change of an input makes static/page.js dim the view and, after a debounce, request a refresh
    with a new revision number. A refresh cancels the one before it, computes as previews only what
    the workspace lacks for the current inputs, and acknowledges the revision.
    """

    def __init__(self, page: Page, name: str) -> None:
        self._page, self._name = page, name
        script = f"ppc.connectView('{name}', (data) => trigger('submit', data), props, watch)"
        self._revision = page.create_hidden_value(0, script)

    def get_refresh_options(self, *outdated_ids: str) -> dict[str, Any]:
        """Return the options of a listener that dims `outdated_ids` and requests a refresh."""
        return create_script_options(f"() => ppc.refresh('{self._name}', {list(outdated_ids)})")

    def watch_inputs(self, inputs: Iterable[Any], *outdated_ids: str) -> None:
        gr.on([each.change for each in inputs], **self.get_refresh_options(*outdated_ids))

    def bind_refresh(
        self,
        refresh: Handler,
        render: Renderer,
        inputs: Iterable[Any],
        outputs: Iterable[Any],
        update_running_job: Callable[[Event], bool] = lambda event: False,
    ) -> None:
        """`update_running_job` returns True if it has made a new refresh unnecessary."""

        def run_refresh(revision: int, event: Event) -> None:
            event.send({self._revision: revision})
            refresh(event)

        def handle_event(
            values: dict[Any, Any], request: gr.Request, data: gr.EventData
        ) -> Iterator[Changes]:
            event, name = self._page.create_event(values, request), self._name
            event.job.is_preview, revisions = True, event.workspace.revisions
            if data.revision >= revisions.get(name, 0):
                revisions[name] = data.revision
                if not update_running_job(event):
                    handler = partial(run_refresh, data.revision)
                    yield from self._page.stream_job(event, name, handler, render)
                    return
                yield {self._revision: data.revision}
            yield gr.skip()

        fields, options = {self._page.workspace, *inputs}, EVENT_OPTIONS | EVERY_EVENT
        self._revision.submit(handle_event, fields, [self._revision, *outputs], **options)
