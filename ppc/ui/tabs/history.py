"""The History tab: every run and the library. Search, reopen, name, share, import and delete."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, tzinfo
from functools import partial
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import gradio as gr

from ppc import jobs
from ppc.errors import InputError, RunNotFoundError, StoreError
from ppc.jobs.formatting import format_heading
from ppc.jobs.job import JobUpdate
from ppc.jobs.scheduler import call_in_thread
from ppc.storage.prompt_library import Library
from ppc.storage.records import BUNDLED_KIND
from ppc.ui import downloads, sharing
from ppc.ui.components import create_button, create_chips, create_file_list, create_html
from ppc.ui.page import Changes, Event, Page, clear_error_on_change, create_script_options
from ppc.ui.rendering import render, render_error, render_status
from ppc.ui.tabs.composition import create_composition_panel

PAGE_SIZE = 10
TITLE = "Your runs."
SUBTITLE = "What you refined, exported, shared or saved, and the bundled prompts."
LINK_SCRIPT = (
    f"() => ppc.startPage(new URLSearchParams(location.search).get('{sharing.SHARE_PARAMETER}'))"
)
TIME_ZONE_SCRIPT = "() => Intl.DateTimeFormat().resolvedOptions().timeZone"
LIST_CHOICES = [("All runs", "runs"), ("Library of soft prompts", "library")]
TAB_IDS = {"evaluation": "evaluate", "steering": "steer", "pair": "steer"}  # else "compress"


class HistoryTab:
    def __init__(self, page: Page, tab: gr.Tab, tabs: gr.Tabs, views: dict[str, Any]) -> None:
        """`views` has the other tabs by id, each with `outputs` and `restore_run`."""
        self._page, self._tabs, self._views = page, tabs, views
        self._time_zone, link = page.create_hidden_value("UTC"), page.create_hidden_value("")
        page.blocks.load(outputs=self._time_zone, **create_script_options(TIME_ZONE_SCRIPT))
        page.restore_revision.change(outputs=link, **create_script_options(LINK_SCRIPT))
        create_html(render("headline", title=TITLE, subtitle=SUBTITLE), "history-headline")
        if not page.policy.can_share:
            gr.HTML(render_error(sharing.EPHEMERAL_STORAGE_MESSAGE), elem_id="ephemeral-storage")
        self._open_status = create_html("", "open-error")  # survives a tab change
        with gr.Row():
            with gr.Column(scale=3, min_width=320, elem_classes="card"):
                self._create_list()
            with gr.Column(scale=2, min_width=320, elem_classes="card"):
                self._create_actions()
                composition = create_composition_panel(page, self._runs)
        if page.policy.is_public:
            create_html(render("history_link"), "history-link")
        self._bind_actions([tab.select, self._view.input, composition.last_listener.then])
        clear_error_on_change(self._open_status, [self._runs])
        inputs = views["steer"].inputs  # which it compares with those of a restored run
        outputs = [tabs, page.model, *(each for view in views.values() for each in view.outputs)]
        for trigger, field in (self._reopen.click, self._runs), (link.change, link):
            arguments = partial(self._open_run, field), [field, *inputs], outputs, self._open_status
            job = page.bind_job(trigger, "open", *arguments, self._show_open_error)
            job.then(**create_script_options("() => ppc.refreshAll()"))

    def _create_list(self) -> None:
        with gr.Row():
            self._view = create_chips(LIST_CHOICES, "runs", "Show", elem_id="view", min_width=290)
            hint = "Words in a name or a text"
            self._search = gr.Textbox("", label="Search", placeholder=hint, elem_id="search")
        self._runs = gr.Radio([], label="Newest first", elem_id="runs")
        with gr.Row(elem_classes="toolbar"):
            self._newer = create_button("Newer", "newer", interactive=False)
            self._older = create_button("Older", "older", interactive=False)
            label = "Import a soft prompt or PEFT adapter"
            self._import = gr.UploadButton(label, size="md", scale=0, elem_id="import")

    def _create_actions(self) -> None:
        self._status = create_html("", "history-status")
        with gr.Row(elem_classes="toolbar", elem_id="run-actions"):
            self._reopen = create_button("Open", "reopen", variant="primary", interactive=False)
            self._share = create_button("Share", "share", interactive=False)
            self._withdraw = create_button("Withdraw", "withdraw", interactive=False)
            self._delete = create_button("Delete", "delete", interactive=False)
            self._confirm = create_button(
                "Delete permanently", "confirm", variant="stop", visible=False
            )
        with gr.Row(elem_classes="controls"):
            self._name = gr.Textbox("", label="Name", scale=3, elem_id="name")
            self._rename = create_button("Rename", "rename", interactive=False)
        self._files = create_file_list("Download (a soft prompt carries its text)", "files")

    def _bind_actions(self, reset_triggers: list[Any]) -> None:
        page, inputs = self._page, [self._view, self._search, self._time_zone]
        outputs = [self._runs, self._newer, self._older, self._reopen, self._share, self._delete]
        outputs += [self._withdraw, self._confirm, self._name, self._rename, self._files]
        handler: Any
        for trigger, handler in (
            *((each, partial(self._turn_page, 0)) for each in reset_triggers),
            (self._newer.click, partial(self._turn_page, -PAGE_SIZE)),
            (self._older.click, partial(self._turn_page, PAGE_SIZE)),
            (self._search.change, self._apply_search),
            (self._delete.click, lambda event: {self._confirm: gr.update(visible=True)}),
        ):
            page.bind(trigger, handler, inputs, outputs, self._status)
        for trigger, handler in (
            (self._runs.input, lambda event: self._select_run(event, event[self._runs])),
            (self._share.click, self._share_run),
            (self._withdraw.click, self._withdraw_run),
            (partial(gr.on, [self._rename.click, self._name.submit]), self._rename_run),
            (self._confirm.click, self._delete_run),
        ):
            page.bind(trigger, handler, [*inputs, self._runs, self._name], outputs, self._status)
        components = [*inputs, self._import], [*outputs, self._view, self._search], self._status
        page.bind_job(self._import.upload, "import", self._import_soft_prompt, *components)

    def _turn_page(self, delta: int, event: Event) -> Changes:
        """Move the offset by `delta`, or reset it if `delta` is 0."""
        event.workspace.history_offset = (
            max(event.workspace.history_offset + delta, 0) if delta else 0
        )
        return self._list_runs(event)

    def _apply_search(self, event: Event) -> Changes | None:
        """An import clears the search itself, and its selection must remain."""
        is_listed = event[self._search] == event.workspace.history_search
        return None if is_listed else self._turn_page(0, event)

    def _list_runs(self, event: Event, selected_id: str | None = None) -> Changes:
        store, search, offset = event.job.store, event[self._search], event.workspace.history_offset
        search_runs = Library(store).search if event[self._view] == "library" else store.search_runs
        summaries = search_runs(search, PAGE_SIZE + 1, offset)
        event.workspace.history_search = search
        zone = _parse_time_zone(event[self._time_zone])
        labels = {
            run.id: f"{run.title}\n{format_heading(run, zone)}" for run in summaries[:PAGE_SIZE]
        }
        selected_id = selected_id if selected_id in labels else None
        changes = self._select_run(event, selected_id) | {
            self._runs: gr.update(
                choices=[(label, k) for k, label in labels.items()], value=selected_id
            ),
            self._newer: gr.update(interactive=offset > 0),
            self._older: gr.update(interactive=len(summaries) > PAGE_SIZE),
        }
        if not summaries:
            changes[self._status] = render_status(
                "Nothing matches." if search.strip() else "No runs yet."
            )
        return changes

    def _select_run(self, event: Event, run_id: str | None) -> Changes:
        store, status = event.job.store, render_status("Choose a run in the list.")
        try:
            run = Library(store).get_run(run_id) if run_id else None
        except StoreError as error:  # a damaged run can still be deleted
            return {self._status: render_error(error), self._delete: gr.update(interactive=True)}
        summary = store.get_summary(run.id) if run and run.kind != BUNDLED_KIND else None
        if is_shared := bool(summary and summary.shared):
            status = sharing.render_share_link(event, str(run_id))
        elif run:
            status = render_status(f"{run.id}, on {run.model}.")
        can_share = bool(summary) and self._page.policy.can_share
        return {
            self._status: status,
            self._reopen: gr.update(interactive=bool(run)),
            self._share: gr.update(interactive=can_share),
            self._withdraw: gr.update(interactive=is_shared),
            self._delete: gr.update(interactive=bool(summary)),
            self._rename: gr.update(interactive=bool(summary)),
            self._name: summary.name if summary else run_id or "",
            self._files: gr.update(
                value=run and downloads.write_run_files(store, run), visible=bool(run)
            ),
            self._confirm: gr.update(visible=False),
        }

    def _get_selected_id(self, event: Event) -> str:
        if event[self._runs] is None:
            raise InputError("Choose a run in the list first.")
        return event[self._runs]

    def _share_run(self, event: Event) -> Changes:
        sharing.share_run(self._page, event, run_id := self._get_selected_id(event))
        return self._list_runs(event, run_id)

    def _withdraw_run(self, event: Event) -> Changes:
        event.job.store.set_shared(run_id := self._get_selected_id(event), False)
        downloads.revoke_files(run_id)
        return self._list_runs(event, run_id)

    def _rename_run(self, event: Event) -> Changes:
        Library(event.job.store).rename(run_id := self._get_selected_id(event), event[self._name])
        return self._list_runs(event, run_id)

    def _delete_run(self, event: Event) -> Changes:
        """A repeated press finds no selection, or no run."""
        if run_id := event[self._runs]:
            with suppress(RunNotFoundError):
                event.job.store.delete_run(run_id)
            downloads.revoke_files(run_id)
        return self._list_runs(event) | {self._status: render_status("Deleted.")}

    def _import_soft_prompt(self, event: Event) -> Changes:
        path = Path(event[self._import])
        soft = jobs.compression.read_soft_prompt_file(event.job, event[self._page.model], path)
        run_id = call_in_thread(Library(event.job.store).add, soft, "", path.name)
        event.workspace.history_offset = 0
        selection = {self._view: "library", self._search: ""}
        listed_event = replace(event, values=event.values | selection)
        return call_in_thread(self._list_runs, listed_event, run_id) | selection

    def _open_run(self, field: Any, event: Event) -> Changes:
        """A link shows only a shared run, even to its owner."""
        store = event.job.store if field is self._runs else self._page.policy.get_owner_store(None)
        run = call_in_thread(Library(store).get_run, event[field])
        changes = self._views[tab_id := TAB_IDS.get(run.kind, "compress")].restore_run(event, run)
        navigation = {self._tabs: gr.update(selected=tab_id), self._page.model: run.model}
        return changes | navigation | {self._open_status: ""}

    def _show_open_error(self, event: Event, update: JobUpdate) -> Changes:
        return {self._tabs: gr.update(selected="history")} if update.error else {}


def _parse_time_zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return UTC
