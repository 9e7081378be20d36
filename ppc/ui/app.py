"""Assemble the page from its tabs."""

from pathlib import Path
from typing import Any

import gradio as gr

from ppc.ui import api, example_runs
from ppc.ui.access_policy import AccessPolicy
from ppc.ui.blocks import Blocks
from ppc.ui.components import create_button, create_html
from ppc.ui.page import Event, Page
from ppc.ui.rendering import render
from ppc.ui.tabs.compress import CompressTab
from ppc.ui.tabs.evaluate import EvaluateTab
from ppc.ui.tabs.history import HistoryTab
from ppc.ui.tabs.steer import SteerTab

STATIC_DIRECTORY = Path(__file__).parent / "static"
MAX_QUEUED_EVENTS = 200


def build_page(policy: AccessPolicy) -> gr.Blocks:
    def cancel_scoring(event: Event) -> None:
        """Free the compute thread for the Compress tab. Scoring resumes when its tab is shown."""
        if not event.workspace.steer.is_generating:
            event.workspace.cancel_job("steer")

    expiry = 3600, 24 * 3600  # the seconds between cleanups of the downloads, and their maximum age
    with Blocks(
        title="ppc", analytics_enabled=False, delete_cache=expiry, fill_width=True
    ) as blocks:
        with gr.Row(elem_id="page-header"):
            create_html(render("header"), "brand")
            undo, redo = create_button("↶ Undo", "undo"), create_button("Redo", "redo")
            blur = gr.Checkbox(
                True, label="Blur insults", interactive=True, container=False, elem_id="blur"
            )
            model = gr.Dropdown(
                policy.model_names,
                value=policy.default_model,
                label="Model",
                allow_custom_value=not policy.is_public,
                container=False,
                elem_id="model",
            )
        workspace = gr.State(example_runs.create_first_workspace(policy.default_model))
        page = Page(policy, blocks, model, workspace, gr.Column(elem_id="hidden-values"))
        page.fields.update(model=model, blur=blur)
        with gr.Tabs(elem_id="tabs") as tabs:
            with gr.Tab("Compress", id="compress", elem_id="compress-tab") as compress_tab:
                compress = CompressTab(page)
            with gr.Tab("Steer", id="steer", elem_id="steer-tab") as steer_tab:
                steer = SteerTab(page, compress)
            with gr.Tab("Evaluate", id="evaluate"):
                views = {"compress": compress, "steer": steer, "evaluate": EvaluateTab(page)}
            with gr.Tab("History", id="history") as history_tab:
                HistoryTab(page, history_tab, tabs, views)
        compress_tab.select(**compress.view.get_refresh_options())
        steer_tab.select(**steer.view.get_refresh_options())
        page.bind(compress_tab.select, cancel_scoring, queue=False)
        page.bind_fields(tabs, undo, redo)
        blocks.unload(blocks.expire_session)
        api.register_endpoints(policy)
    return blocks.queue(max_size=MAX_QUEUED_EVENTS)


def get_style_options() -> dict[str, Any]:
    """Return the arguments of `Blocks.launch` that style and script the page."""
    font, font_mono = ["Inter", "system-ui", "sans-serif"], ["ui-monospace", "monospace"]
    theme = gr.themes.Base(primary_hue="indigo", font=font, font_mono=font_mono)
    names = "page.css", "visitor.js", "workspace.js", "page.js"
    style, *scripts = ((STATIC_DIRECTORY / name).read_text("utf-8") for name in names)
    # Gradio's `css` argument rewrites selectors, and breaks those that have a comma inside :is().
    return {"theme": theme, "head": f"<style>{style}</style><script>{''.join(scripts)}</script>"}
