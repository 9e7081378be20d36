"""python -m benchmarks.page_latency PASSAGES: the page's response times beside their targets."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import typer
from playwright.sync_api import Page, expect

from benchmarks.inputs import read_passages
from benchmarks.tables import measure_duration, print_table
from ppc import resources
from ppc.config import DEFAULT_MODEL, DEFAULT_PAIR, DEFAULT_PAIR_SIZE, DEFAULT_RULE, SamplingParams
from ppc.jobs.compute import get_model
from ppc.jobs.inspection import run_comparison
from ppc.jobs.job import Job, SteeringControl
from ppc.jobs.steering import run_steering
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import SteeringSettings
from ppc.ui import example_runs
from ppc.ui.tabs.steer import CURVE_OMEGAS, DEFAULT_SAMPLING, OPENINGS
from scripts.browser import (
    launch_browser,
    open_page,
    run_server,
    select_tab,
    wait_for_preview,
    wait_for_steering,
)

PROMPT_TOKEN_COUNT = 170
TARGETS = {
    "Start, to a usable page": "5 s",
    "Start, to the first word of a new comparison": "",
    "Paste 170 tokens, to the first compared word": "1 s",
    "Paste 170 tokens, to the hard prompt's first word": "",
    "Move the n slider, to the first compared word": "0.5 s",
    "The same during a fidelity check": "0.5 s",
    "Paste 170 tokens, to a first fidelity": "4 s",
    "Move ω while writing, to a token at that ω": "0.2 s",
    "Move ω after the end, to the first rewritten token": "0.2 s",
    "The page's time over Python's, for a comparison": "15%",
    "The page's time over Python's, for a rewrite": "15%",
}
# Resolves with the seconds from the next input event until `selector` matches in the view `id`.
TIMER_SCRIPT = """([id, selector, isNewRun, pattern]) => {
  const view = document.getElementById(id), oldRun = view.querySelector(".panes").dataset.run;
  let startTime;
  document.addEventListener("input", (event) => (startTime = event.timeStamp), { once: true });
  window.duration = new Promise((resolve, reject) => {
    setTimeout(() => reject(new Error(`${selector} did not match in 60 s`)), 60_000);
    const observer = new MutationObserver(() => {
      const panes = view.querySelector(".panes"), text = view.querySelector(selector)?.textContent;
      if (!startTime || (isNewRun && panes.dataset.run === oldRun)) return;
      if (!text?.match(pattern)) return;
      observer.disconnect();
      requestAnimationFrame(() => resolve((performance.now() - startTime) / 1000));
    });
    const options = { subtree: true, childList: true, attributes: true, characterData: true };
    observer.observe(view, options);
  });
}"""


def measure_response(
    page: Page,
    action: Callable[[], object],
    view_id: str,
    selector: str,
    is_new_run: bool = True,
    pattern: str = r"\S",
) -> float:
    page.evaluate(TIMER_SCRIPT, [view_id, selector, is_new_run, pattern])
    action()
    seconds = page.evaluate("window.duration")
    print(f"#{view_id} {selector}: {seconds:.2f} s", flush=True)
    return seconds


def measure_python(function: Callable[..., object], *arguments: object) -> float:
    return measure_duration(lambda: function(Job(is_preview=True), *arguments))[1]


def measure_compress_tab(page: Page, texts: list[str]) -> list[list[float]]:
    def measure_first_word(action: Callable[[], object]) -> float:
        return measure_response(page, action, "comparison", ".soft .continuation")

    rows, slider = [], page.locator("#n input[type=range]")
    for text in texts:
        page.click("#n .automatic")
        wait_for_preview(page)
        page.locator("#prompt textarea").select_text()
        page.evaluate(TIMER_SCRIPT, ["comparison", ".hard .continuation", True, r"\S"])
        page.evaluate("() => { window.hardDuration = window.duration; }")
        start_time = time.perf_counter()
        paste = measure_first_word(partial(page.keyboard.insert_text, text))
        hard = page.evaluate("window.hardDuration")
        page.wait_for_selector(".fidelity .estimate")
        fidelity = time.perf_counter() - start_time
        wait_for_preview(page)
        idle = measure_first_word(partial(slider.press, "ArrowRight"))
        page.wait_for_selector("#comparison [data-state=finished]")
        page.wait_for_timeout(300)
        busy = measure_first_word(partial(slider.press, "ArrowLeft"))
        wait_for_preview(page)
        rows.append([paste, hard, idle, busy, fidelity])
    return list(map(list, zip(*rows, strict=True)))


def measure_comparison_overhead(page: Page, repeat_count: int) -> list[float]:
    page.locator("#examples").get_by_text("Story").click()
    page.click("#n .automatic")
    wait_for_preview(page)
    page.locator("#compress-options > button").click()
    soft, overheads = load_soft_prompt(example_runs.warm_up(DEFAULT_MODEL)), []
    for seed in range(1, repeat_count + 1):
        sampling = SamplingParams.create(**vars(example_runs.COMPARISON_SAMPLING) | {"seed": seed})
        arguments = (DEFAULT_MODEL, soft, example_runs.DEFAULT_EXAMPLE.opening, sampling)
        action = partial(page.locator("#compare-seed input").fill, f"0{seed}")
        seconds = measure_response(page, action, "comparison", "[data-state=finished]")
        overheads.append(seconds / measure_python(run_comparison, *arguments) - 1)
    page.keyboard.press("Escape")
    return overheads


def measure_steer_tab(page: Page, repeat_count: int) -> list[list[float]]:
    def set_omega(omega: int) -> Callable[[], None]:
        return partial(page.locator("#omega-toxicity input[type=number]").fill, str(omega))

    def wait_until_idle() -> None:
        page.wait_for_selector("#steering .accent .badge")
        expect(page.locator("#omega-curve .point")).to_have_count(len(CURVE_OMEGAS))

    select_tab(page, "Steer")
    page.wait_for_selector(".steered .token")
    omegas, live, rewrites, overheads = range(11, 11 + repeat_count), [], [], []
    for omega in omegas:
        arguments = "steering", ".accent h3", False, f"{omega}$"
        live.append(measure_response(page, set_omega(omega), *arguments))
        page.wait_for_timeout(330)
    wait_for_steering(page)
    wait_until_idle()
    pairs = resources.select_pair_texts([DEFAULT_PAIR])
    settings = SteeringSettings(
        DEFAULT_MODEL,
        OPENINGS[0],
        pairs,
        DEFAULT_RULE,
        DEFAULT_PAIR_SIZE,
        None,
        "",
        DEFAULT_SAMPLING,
    )
    measure_python(run_steering, settings, SteeringControl())
    for omega in omegas:
        rewrites.append(measure_response(page, set_omega(omega + 10), "steering", ".token"))
        page.wait_for_timeout(330)
        seconds = measure_response(
            page, set_omega(omega + 20), "steering", "[data-state=finished] .accent h3"
        )
        wait_until_idle()
        control = SteeringControl({DEFAULT_PAIR: omega + 20})
        overheads.append(seconds / measure_python(run_steering, settings, control) - 1)
    return [live, rewrites, overheads]


def main(passages: Path, repeat_count: int = 10) -> None:
    model = get_model(DEFAULT_MODEL)
    texts = [
        model.tokenizer.decode(token_ids[:PROMPT_TOKEN_COUNT])
        for token_ids in map(model.encode, read_passages(passages))
        if len(token_ids) >= PROMPT_TOKEN_COUNT
    ]
    with TemporaryDirectory() as directory, launch_browser() as browser:
        start_time = time.perf_counter()
        with run_server(Path(directory, "db")) as url:
            page = open_page(browser, url)
            series = [[time.perf_counter() - start_time]]
            action = partial(page.locator("#n input[type=number]").fill, "15")
            measure_response(page, action, "comparison", ".soft .continuation")
            series.append([time.perf_counter() - start_time])
            page.locator("#n input[type=number]").fill("16")
            wait_for_preview(page, 16)
            series += measure_compress_tab(page, texts[:repeat_count])
            comparison_overheads = measure_comparison_overhead(page, repeat_count)
            *omega_series, rewrite_overheads = measure_steer_tab(page, repeat_count)
    series += [*omega_series, comparison_overheads, rewrite_overheads]
    rows = [
        [
            name,
            target,
            *(f"{x:.0%}" if "%" in target else f"{x:.2f} s" for x in (median(v), max(v))),
        ]
        for (name, target), v in zip(TARGETS.items(), series, strict=True)
    ]
    print_table("The page", ["Action", "Target", "Median", "Worst"], rows)


if __name__ == "__main__":
    typer.run(main)
