"""The History tab: every run and the library. Search, reopen, name, share, import and delete."""

__lazy_modules__ = ["ppc.jobs.compute", "ppc.prompting.soft_prompt"]

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Any, Protocol
from zoneinfo import ZoneInfo

import gradio as gr

from ppc.errors import InputError, StoreError
from ppc.jobs import formatting
from ppc.jobs.compute import call_on_compute_thread, get_model
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.storage.prompt_library import Library
from ppc.storage.records import BUNDLED_KIND, PromptSettings, Run, RunSummary
from ppc.storage.run_store import RunStore
from ppc.ui import downloads
from ppc.ui.access_policy import EPHEMERAL_STORAGE_MESSAGE, SHARE_PARAMETER, render_share_link
from ppc.ui.components import create_button, create_chips, create_file_list, create_html
from ppc.ui.events import QUEUED_EVENT_OPTIONS, Changes, Values, create_script_options
from ppc.ui.rendering import render, render_error, render_status
from ppc.ui.replaced_texts import ReplacedTexts
from ppc.ui.state import PageState
from ppc.ui.tabs.composition_panel import CompositionPanel

PAGE_SIZE = 10
TITLE, SUBTITLE = (
    "Your runs.",
    "What you refined, exported, shared or saved, and the bundled prompts.",
)
LINK_SCRIPT = f"() => ppc.startPage(new URLSearchParams(location.search).get('{SHARE_PARAMETER}'))"
TIME_ZONE_SCRIPT = "() => Intl.DateTimeFormat().resolvedOptions().timeZone"
LIST_CHOICES = [("All runs", "runs"), ("Library of soft prompts", "library")]
Action = Callable[[Values, RunStore, gr.Request], Changes]


class RunView(Protocol):
    """A tab that can display a stored run."""

    inputs: set[Any]
    outputs: list[Any]

    def restore_run(self, run: Run, values: Values, request: gr.Request) -> Changes: ...


class HistoryTab:
    def __init__(
        self,
        state: PageState,
        tab: gr.Tab,
        tabs: gr.Tabs,
        run_views: dict[str, tuple[str, RunView]],
        replaced_texts: ReplacedTexts,
    ) -> None:
        """`run_views` maps each run kind to the id of its tab and to that tab."""
        self._state, self._tabs, self._run_views = state, tabs, run_views
        self._replaced_texts = replaced_texts
        self._offset, self._listed_search = gr.State(0), gr.State("")
        self._time_zone = state.create_hidden_value("UTC")
        state.page.load(outputs=self._time_zone, **create_script_options(TIME_ZONE_SCRIPT))
        create_html(render("headline", title=TITLE, subtitle=SUBTITLE), "history-headline")
        if state.policy.has_ephemeral_storage:
            gr.HTML(render_error(EPHEMERAL_STORAGE_MESSAGE), elem_id="ephemeral-storage")
        self._open_error = create_html("", "open-error")  # survives a tab change
        with gr.Row():
            with gr.Column(scale=3, min_width=320, elem_classes="card"):
                self._create_list()
            with gr.Column(scale=2, min_width=320, elem_classes="card"):
                self._create_actions()
                self._composition = CompositionPanel(state, self._runs)
        if state.policy.is_public:
            create_html(render("history_link"), "history-link")
        self._bind_events(tab)

    def _create_list(self) -> None:
        with gr.Row():
            self._view = create_chips(LIST_CHOICES, "runs", "Show", elem_id="view", min_width=290)
            self._search = gr.Textbox(
                "", label="Search", placeholder="Words in a name or a text", elem_id="search"
            )
        self._runs = gr.Radio([], label="Newest first", elem_id="runs")
        with gr.Row(elem_classes="toolbar"):
            self._newer = create_button("Newer", "newer", interactive=False)
            self._older = create_button("Older", "older", interactive=False)
            label = "Import a soft prompt or PEFT adapter"
            self._import = gr.UploadButton(label, size="md", scale=0, elem_id="import")

    def _create_actions(self) -> None:
        self._status = create_html(render_status(""), "history-status")
        with gr.Row(elem_classes="toolbar"):
            self._reopen = create_button("Open", "reopen", variant="primary", interactive=False)
            self._share = create_button("Share", "share", interactive=False)
            self._delete = create_button("Delete", "delete", interactive=False)
            self._confirm = create_button(
                "Delete permanently", "confirm", variant="stop", visible=False
            )
        with gr.Row(elem_classes="controls"):
            self._name = gr.Textbox("", label="Name", scale=3, elem_id="name")
            self._rename = create_button("Rename", "rename", interactive=False)
        self._files = create_file_list("Download (a soft prompt carries its text)", "files")

    def _bind_events(self, tab: gr.Tab) -> None:
        inputs: set[Any] = {self._view, self._search, self._offset, self._runs, self._name}
        inputs.add(self._time_zone)
        outputs: list[Any] = [self._runs, self._offset, self._newer, self._older, self._view]
        outputs += [self._status, self._reopen, self._share, self._delete, self._confirm]
        outputs += [self._name, self._rename, self._files, self._listed_search]

        def bind_action(triggers: list[Any], action: Action, fields: set[Any] = inputs) -> None:
            gr.on(triggers, self._wrap_action(action), fields, outputs, **QUEUED_EVENT_OPTIONS)

        reset_events: list[Any] = [
            tab.select,
            self._view.input,
            self._composition.completion.then,
        ]
        reset = self._wrap_action(self._create_pagination_handler(0))
        for trigger in reset_events:
            trigger(reset, inputs - {self._runs}, outputs, **QUEUED_EVENT_OPTIONS)
        search_inputs = inputs - {self._runs} | {self._listed_search}
        bind_action([self._search.change], self._apply_search, search_inputs)
        bind_action([self._newer.click], self._create_pagination_handler(-PAGE_SIZE))
        bind_action([self._older.click], self._create_pagination_handler(PAGE_SIZE))
        bind_action([self._runs.input], self._select_run)
        bind_action([self._share.click], self._toggle_share)
        bind_action([self._rename.click, self._name.submit], self._save_name)
        bind_action([self._confirm.click], self._delete_run)
        self._import.upload(
            self._wrap_action(self._import_soft_prompt),
            {self._import, self._state.model, self._time_zone},
            [*outputs, self._search],
            **QUEUED_EVENT_OPTIONS,
        )
        self._delete.click(
            lambda: gr.update(visible=True), None, self._confirm, **QUEUED_EVENT_OPTIONS
        )
        view_outputs = [output for _, view in self._run_views.values() for output in view.outputs]
        self._replaced_texts.bind_textboxes(dict.fromkeys(view_outputs))
        open_outputs = [
            *self._replaced_texts.outputs,
            self._tabs,
            self._state.model,
            self._open_error,
            *dict.fromkeys(view_outputs),
        ]
        view_inputs = {each for _, view in self._run_views.values() for each in view.inputs}
        view_inputs |= self._replaced_texts.inputs
        self._link = link = self._state.create_hidden_value("")
        self._state.page.load(outputs=link, **create_script_options(LINK_SCRIPT))
        for trigger, handler, field in (
            (self._reopen.click, self._open_selected_run, self._runs),
            (link.change, self._open_link, link),
        ):
            trigger(handler, view_inputs | {field}, open_outputs, **QUEUED_EVENT_OPTIONS).then(
                **create_script_options("() => ppc.refreshAll()")
            )

    def _wrap_action(self, action: Action) -> Callable[[Values, gr.Request], Changes]:
        def handle_event(values: Values, request: gr.Request) -> Changes:
            try:
                return action(values, self._state.policy.get_store(request), request)
            except InputError as error:
                return {self._status: render_error(error)}

        return handle_event

    def _create_pagination_handler(self, delta: int) -> Action:
        """Return an action that moves the offset by `delta`, or resets it if `delta` is 0."""

        def paginate(values: Values, store: RunStore, request: gr.Request) -> Changes:
            offset = max(values[self._offset] + delta, 0) if delta else 0
            return self._list_runs(values | {self._offset: offset}, store)

        return paginate

    def _apply_search(self, values: Values, store: RunStore, request: gr.Request) -> Changes:
        """An import clears the search itself, and its selection must remain."""
        if values[self._search] == values[self._listed_search]:
            return gr.skip()
        return self._list_runs(values | {self._offset: 0}, store)

    def _list_runs(self, values: Values, store: RunStore) -> Changes:
        search, offset = values[self._search], values[self._offset]
        search_runs = (
            Library(store).search if values[self._view] == "library" else store.search_runs
        )
        summaries = search_runs(search, PAGE_SIZE + 1, offset)
        choices = [
            (_format_label(run, values[self._time_zone]), run.id) for run in summaries[:PAGE_SIZE]
        ]
        empty_text = "Nothing matches." if search.strip() else "No runs yet."
        buttons = self._reopen, self._share, self._delete, self._rename
        changes: Changes = {button: gr.update(interactive=False) for button in buttons}
        return changes | {
            self._status: render_status("Choose a run in the list." if summaries else empty_text),
            self._runs: gr.update(choices=choices, value=None),
            self._offset: offset,
            self._listed_search: search,
            self._newer: gr.update(interactive=offset > 0),
            self._older: gr.update(interactive=len(summaries) > PAGE_SIZE),
            self._name: "",
            self._files: gr.update(value=None, visible=False),
            self._confirm: gr.update(visible=False),
        }

    def _select_run(self, values: Values, store: RunStore, request: gr.Request) -> Changes:
        try:
            run = Library(store).get_run(values[self._runs])
        except StoreError as error:  # a damaged run can still be deleted
            return {self._status: render_error(error), self._delete: gr.update(interactive=True)}
        summary = None if run.kind == BUNDLED_KIND else store.get_summary(run.id)
        is_shared, is_stored = bool(summary and summary.shared), bool(summary)
        status = render_status(f"{run.id}, on {run.model}.")
        return {
            self._status: render_share_link(run.id, request) if is_shared else status,
            self._reopen: gr.update(interactive=True),
            self._share: gr.update(
                value="Withdraw" if is_shared else "Share",
                interactive=is_stored and not self._state.policy.has_ephemeral_storage,
            ),
            self._delete: gr.update(interactive=is_stored),
            self._rename: gr.update(interactive=is_stored),
            self._name: summary.name if summary else run.id,
            self._files: gr.update(value=downloads.write_run_files(store, run), visible=True),
            self._confirm: gr.update(visible=False),
        }

    def _refresh_list(self, values: Values, store: RunStore, request: gr.Request) -> Changes:
        """Reload the list and keep the selected run."""
        changes = self._list_runs(values, store)
        list_update = changes[self._runs]
        if values[self._runs] not in [run_id for _, run_id in list_update["choices"]]:
            return changes
        list_update["value"] = values[self._runs]
        return changes | self._select_run(values, store, request)

    def _toggle_share(self, values: Values, store: RunStore, request: gr.Request) -> Changes:
        if store.get_summary(run_id := values[self._runs]).shared:
            store.set_shared(run_id, False)
            downloads.delete_run_files(run_id)
        else:
            self._state.policy.share_run(run_id, request)
        return self._refresh_list(values, store, request)

    def _save_name(self, values: Values, store: RunStore, request: gr.Request) -> Changes:
        if values[self._runs] is None:
            raise InputError("Choose a run to name first.")
        Library(store).rename(values[self._runs], values[self._name])
        return self._refresh_list(values, store, request)

    def _delete_run(self, values: Values, store: RunStore, request: gr.Request) -> Changes:
        store.delete_run(values[self._runs])
        downloads.delete_run_files(values[self._runs])
        return self._list_runs(values, store) | {self._status: render_status("Deleted.")}

    def _import_soft_prompt(self, values: Values, store: RunStore, request: gr.Request) -> Changes:
        model = get_model(self._state.get_model_name(values))
        soft = call_on_compute_thread(SoftPrompt.load, Path(values[self._import]))
        self._state.policy.validate_settings(PromptSettings(soft.source_text, soft.n, soft.form))
        call_on_compute_thread(soft.build_prefix_cache, model)  # rejects other weights
        run_id = Library(store).add(replace(soft, model=model.name))
        selection = {self._view: "library", self._search: "", self._offset: 0}
        listed_values = values | selection | {self._runs: run_id}
        return self._refresh_list(listed_values, store, request) | selection

    def _open_selected_run(self, values: Values, request: gr.Request) -> Changes:
        library = Library(self._state.policy.get_store(request))
        return self._open_run(lambda: library.get_run(values[self._runs]), values, request)

    def _open_link(self, values: Values, request: gr.Request) -> Changes:
        run_id = values[self._link]
        return self._open_run(lambda: self._state.policy.get_shared_run(run_id)[0], values, request)

    def _open_run(self, get_run: Callable[[], Run], values: Values, request: gr.Request) -> Changes:
        try:
            tab_id, view = self._run_views[(run := get_run()).kind]
            navigation = {self._tabs: gr.Tabs(selected=tab_id), self._state.model: run.model}
            changes = view.restore_run(run, values, request) | navigation | {self._open_error: ""}
            return changes | self._replaced_texts.record_changes(values, changes)
        except InputError as error:
            return {self._open_error: render_error(error), self._tabs: gr.Tabs(selected="history")}


def _format_label(run: RunSummary, time_zone: str) -> str:
    """Return the run's title, and below it a heading with its time in the viewer's `time_zone`."""
    heading = formatting.format_heading(replace(run, created=""))
    if not run.created:
        return f"{run.title}\n{heading}"
    try:
        zone: tzinfo = ZoneInfo(time_zone)
    except (KeyError, ValueError, OSError):
        zone = UTC
    created = datetime.fromisoformat(run.created).astimezone(zone)
    return f"{run.title}\n{created:%Y-%m-%d %H:%M %Z} · {heading}"
