"""Save a displayed run to History, and share it by a link."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import gradio as gr

from ppc.errors import InputError
from ppc.jobs.job import JobStage, JobUpdate, save_run
from ppc.storage.records import Run
from ppc.ui.components import create_button
from ppc.ui.page import Changes, Event, Page
from ppc.ui.rendering import render_progress, render_status

SHARE_PARAMETER = "run"
EPHEMERAL_STORAGE_MESSAGE = (
    "This Space has no persistent storage: History is lost when it restarts, and Share is off."
)


def save_displayed_run(event: Event, run: Run) -> JobUpdate:
    """Store `run` once. A preview, or a run that is not the user's, gets an id of theirs."""
    store = event.job.store
    with suppress(InputError):
        store.get_summary(run.id)
        return JobUpdate(run, JobStage.SAVED, 1)
    run_id = hashlib.sha256(f"{store.owner} {run.id}".encode()).hexdigest()[:24]
    copy = Run(run.kind, run.model, run.settings, run.result, run.summary, run.files, run_id)
    return save_run(store, copy)


def share_run(page: Page, event: Event, run_id: str) -> str:
    """Let anyone who knows `run_id` read the run, and return a status line with its link."""
    if not page.policy.can_share:
        raise InputError(EPHEMERAL_STORAGE_MESSAGE)
    event.job.store.set_shared(run_id)
    return render_share_link(event, run_id)


def render_share_link(event: Event, run_id: str) -> str:
    page_url = urlsplit(event.request.headers.get("referer") or str(event.request.base_url))
    link = page_url._replace(query=f"{SHARE_PARAMETER}={run_id}", fragment="").geturl()
    text = "Anyone with this link sees the run, and its prompt, until you withdraw it in History."
    return render_status(text, "done", link=link)


def add_save_button(
    page: Page,
    label: str,
    elem_id: str,
    get_run: Callable[[Event], Run],
    inputs: Iterable[Any],
    status: gr.HTML,
) -> None:
    """Create a button that saves the run of `get_run` and, if `label` is "Share", shares it."""

    def handle_click(event: Event) -> Changes:
        update = save_displayed_run(event, get_run(event))
        if label == "Share" and update.run and not update.warning:
            return {status: share_run(page, event, update.run.id)}
        return {status: render_progress(update)}

    button = create_button(label, elem_id, interactive=label != "Share" or page.policy.can_share)
    page.bind(button.click, handle_click, inputs, status=status)
