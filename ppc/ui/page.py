"""Put the tabs together, and serve them."""

import threading
from contextlib import suppress

import gradio as gr

from ppc.errors import InputError
from ppc.jobs.compute import get_classifier, get_model
from ppc.records import BUNDLED_KIND, LIBRARY_KINDS
from ppc.resources import ASSETS
from ppc.ui import api
from ppc.ui.compress_tab import CompressTab
from ppc.ui.evaluate_tab import EvaluateTab
from ppc.ui.history_tab import HistoryTab, Home
from ppc.ui.hosting import Host, wants_tunnel
from ppc.ui.session import Shared
from ppc.ui.steer_tab import SteerTab

HOUR = 3600
QUEUED_EVENTS = 200
THREADS = 120  # a job holds one while it waits for its next token, or for its turn


def build(host: Host) -> gr.Blocks:
    with gr.Blocks(title="ppc", analytics_enabled=False, delete_cache=(HOUR, 24 * HOUR)) as page:
        with gr.Row(elem_id="masthead"):
            gr.HTML((ASSETS / "masthead.html").read_text("utf-8"), scale=5, min_width=300)
            model = gr.Dropdown(
                host.models,
                value=host.default_model,
                label="Model",
                allow_custom_value=not host.public,
                container=False,
                elem_id="model",
                scale=2,
                min_width=250,
            )
            gr.Checkbox(
                True,
                label="Blur toxic words",
                interactive=True,
                container=False,
                elem_id="blur",
                scale=0,
                min_width=150,
            )
        shared = Shared(host, page, model)
        with gr.Tabs() as tabs:
            with gr.Tab("Compress and compare", id="compress"):
                compress = CompressTab(shared)
            with gr.Tab("Steer", id="steer", render_children=True):
                steer = SteerTab(shared, compress)
            history_tab = gr.Tab("History", id="history")
            with gr.Tab("Evaluate", id="evaluate", render_children=True):
                evaluate = EvaluateTab(shared)
            homes: dict[str, tuple[str, Home]] = {"evaluation": ("evaluate", evaluate)}
            first = *LIBRARY_KINDS, BUNDLED_KIND, "comparison", "probe"
            homes |= dict.fromkeys(first, ("compress", compress))
            homes |= dict.fromkeys(["steering", "pair"], ("steer", steer))
            with history_tab:
                HistoryTab(shared, history_tab, tabs, homes)
        api.register(host)
    return page.queue(max_size=QUEUED_EVENTS)


def launch() -> None:
    host = Host()
    page = build(host)
    threading.Thread(target=_preload, args=[host.default_model], daemon=True).start()
    page.launch(
        theme=gr.themes.Default(
            primary_hue="blue",
            font=["system-ui", "sans-serif"],
            font_mono=["ui-monospace", "monospace"],
        ),
        css_paths=ASSETS / "page.css",
        head=f"<script>{(ASSETS / 'page.js').read_text('utf-8')}</script>",
        share=wants_tunnel(),  # left to itself, Gradio opens one in hosted notebooks
        footer_links=["api"],
        run_history=False,
        ssr_mode=False,
        max_file_size=host.largest_upload,
        max_threads=THREADS,
        blocked_paths=[f"{host.database.path.absolute()}{end}" for end in ("", "-journal")],
    )


def _preload(model: str) -> None:
    with suppress(InputError):  # the page says so when the model is first used
        get_model(model)
        get_classifier()
