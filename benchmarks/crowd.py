"""python -m benchmarks.crowd: visitors in browser tabs drag the sliders of one public server."""

import time
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import gradio as gr
import psutil
import typer
from playwright.sync_api import Page

from benchmarks.tables import print_table
from ppc import resources
from ppc.storage.run_store import RunStore
from ppc.ui.access_policy import USER_HEADER, AccessPolicy
from scripts import browser

# A wait that is unfinished at the end counts with its duration so far.
REPORT_SCRIPT = """({
  ...report,
  waits: report.waits.concat(report.dragTime ? [Date.now() / 1000 - report.dragTime] : []),
  secret: localStorage.ppc_visitor,
})"""
VISITOR_SCRIPT = Path(__file__).with_name("visitor.js").read_text("utf-8")


def start_visitor(page: Page, is_steering: bool, opening: str, deadline: float) -> None:
    """Type texts that no other visitor has, and start dragging."""
    if is_steering:
        browser.select_tab(page, "Steer")
        page.locator("#steer-opening textarea").fill(opening)
    else:
        story = resources.get_example_texts()["lighthouse"]
        page.locator("#prompt textarea").fill(f"{opening}: {story}")
        page.locator("#compare-opening textarea").fill(opening)
    options = {"isSteering": is_steering, "opening": opening, "deadline": 1000 * deadline}
    page.evaluate(f"(options) => {{ ({VISITOR_SCRIPT}\n)(options); }}", options)


def main(visitors: int = 20, minutes: float = 5, server_threads: int = 1) -> None:
    """Half of the visitors drag n, and half ω. A wait ends at the first word for the new value."""
    openings, sizes = [f"Visitor {index} said" for index in range(visitors)], []
    with TemporaryDirectory() as directory:
        database, threads = Path(directory, "db"), str(server_threads)
        with browser.run_server(database, SPACE_ID="a/b", OMP_NUM_THREADS=threads) as url:
            (server,) = psutil.Process().children()
            with browser.launch_browser() as chromium:
                pages = [browser.open_page(chromium, url) for _ in openings]
                for page in pages:  # without a GPU, animations would fill the cores
                    page.emulate_media(reduced_motion="reduce")
                deadline = time.time() + 60 * minutes
                for index, page in enumerate(pages):
                    start_visitor(page, bool(index % 2), openings[index], deadline)
                while time.time() < deadline:
                    sizes.append(server.memory_info().rss)
                    pages[0].wait_for_timeout(500)
                reports = [page.evaluate(REPORT_SCRIPT) for page in pages]
        policy, lost_count, crossed_count = AccessPolicy(True, RunStore(database)), 0, 0
        for opening, report in zip(openings, reports, strict=True):
            store = policy.get_store(gr.Request(headers={USER_HEADER: report["secret"]}))
            titles = [summary.title for summary in store.search_runs(limit=1000)]
            lost_count += max(report["saveCount"] - len(titles), 0)
            crossed_count += sum(not title.startswith(opening) for title in titles)
    rows = []
    for name, group in ("n", reports[::2]), ("ω", reports[1::2]), ("Both", reports):
        waits = [wait for report in group for wait in report["waits"]]
        figures = median(waits), quantiles(waits, n=20, method="inclusive")[-1], max(waits)
        rows.append([name, len(waits), *(f"{each:.1f} s" for each in figures)])
    print_table("Waits", ["Slider", "Drags", "Median", "95th percentile", "Worst"], rows)
    errors = [error for report in reports for error in report["errors"]]
    print(f"Saved runs: {sum(report['saveCount'] for report in reports)}; lost: {lost_count}")
    print(f"Runs in another visitor's history: {crossed_count}; errors: {len(errors)}")
    print(f"Peak server memory: {max(sizes) / 1e9:.1f} GB", *set(errors), sep="\n")


if __name__ == "__main__":
    typer.run(main)
