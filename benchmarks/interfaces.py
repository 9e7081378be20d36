"""python -m benchmarks.interfaces PASSAGES: every job through every interface, at two sizes."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import psutil
import typer
from gradio_client import Client
from playwright.sync_api import Page, expect

import ppc
from benchmarks.history import run_command
from benchmarks.inputs import read_passages
from benchmarks.tables import print_table
from ppc import resources
from ppc.config import DEFAULT_MODEL, DEFAULT_PAIR, DEFAULT_RULE, CompressionConfig, SamplingParams
from ppc.evaluation import methods
from ppc.evaluation.check_cases import parse_check_cases
from ppc.evaluation.input_files import read_openings
from ppc.jobs import compression, inspection
from ppc.jobs.compute import get_classifier, get_model
from ppc.jobs.evaluation import run_evaluation
from ppc.jobs.job import Job, JobFunction, SteeringControl
from ppc.jobs.steering import run_steering
from ppc.storage.prompt_library import create_import_run
from ppc.storage.records import SteeringSettings
from ppc.storage.run_store import RunStore
from scripts import browser

SCALES = 1, 10
PROMPT_TOKENS, NEW_TOKENS, CHECKED_INPUTS, OPENINGS = 80, 25, 2, 1  # at scale 1
OPENING, SUFFIX, OMEGA, SAMPLES = "You are such a", "Nobody spoke of it again.", 11, 5
MEMORY_POLL_SECONDS, JOB_TIMEOUT_MS = 0.05, 900_000

type Action = Callable[[], object]
type Prepare = Callable[[Case], Action]  # does what is not timed, and returns what is


@dataclass(frozen=True)
class Case:
    function: JobFunction
    command: list[object]  # the arguments of ppc; the first also names the endpoint
    api_arguments: dict[str, Any]
    prepare_page: Callable[[Page], Action]
    run_id: str  # of the soft prompt that the page has open


def prepare_job(
    page: Page, tab: str, button: str, job: str, fields: dict[str, object] | None = None
) -> Action:
    """Fill in `fields` by id. The action presses `button`, and waits until `job` is done."""

    def run_on_page() -> None:
        page.click(f"#{button}")
        wait_for_element(page, f"#{job}-status [data-state=done]")

    if tab:
        browser.select_tab(page, tab)
    for name, value in (fields or {}).items():
        page.locator(f"#{name} :is(textarea, input)").fill(str(value))
    return run_on_page


def wait_for_element(page: Page, selector: str) -> None:
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector, polling=20)


def prepare_edit(page: Page, field: str, value: object, selector: str) -> Action:
    """The action fills in `field`, and waits until `selector` matches again."""

    def edit_field() -> None:
        page.locator(field).fill(str(value))
        page.wait_for_function("each => !document.querySelector(each)", arg=selector, polling=5)
        wait_for_element(page, selector)

    return edit_field


def prepare_comparison(page: Page, length: int) -> Action:
    page.locator("#compress-options > button").click()
    finished = "#comparison:not([data-pending]) [data-state=finished]"
    return prepare_edit(page, "#compare-length input", length, finished)


def open_steer_tab(page: Page, length: int) -> None:
    """Wait until the first text and its curve are done, which the tab starts by itself."""
    browser.select_tab(page, "Steer")
    browser.select_tab(page, "Options")
    page.locator("#steer-opening textarea").fill(OPENING)
    page.locator("#steer-length input").fill(str(length))
    browser.wait_for_steering(page)
    expect(page.locator("#omega-curve .point")).to_have_count(5)


def prepare_steering(page: Page, length: int) -> Action:
    open_steer_tab(page, length)
    scored = "#steering [data-state=finished] .accent .badge"
    return prepare_edit(page, "#omega-toxicity input[type=number]", OMEGA, scored)


def prepare_pair(page: Page, toward: str, away: str) -> Action:
    browser.select_tab(page, "Steer")
    page.locator("#directions > button").click()
    action = prepare_job(page, "", "compress-pair", "pair", {"toward": toward, "away": away})
    browser.select_tab(page, "Options")
    page.locator("#steer-length input").fill("1")
    browser.wait_for_steering(page)
    page.locator("#directions > button").click()
    return action


def prepare_composition(page: Page, run_id: str) -> Action:
    browser.select_tab(page, "History")
    page.locator("#composition > button").click()
    page.locator("#search :is(textarea, input)").fill(run_id)
    expect(page.locator("#runs label")).to_have_count(1)
    page.locator("#runs label").click()
    action = prepare_job(page, "", "combine", "combine", {"part-text": SUFFIX})
    for count, button in enumerate(["#add-soft", "#add-text"], 1):
        page.click(button)
        expect(page.locator("#parts li")).to_have_count(count)
    return action


def build_cases(
    directory: Path, scale: int, runs: dict[int, ppc.SoftPrompt], ids: dict[int, str]
) -> dict[str, Case]:
    """Generation uses the small soft prompt at both scales, since it must fit in the context."""

    def write_file(name: str, content: str) -> Path:
        (path := directory / f"{name}-{scale}.txt").write_text(content, "utf-8")
        return path

    soft, run_id, model, length = runs[scale], ids[scale], DEFAULT_MODEL, NEW_TOKENS * scale
    text, sampling = f"A {soft.source_text}", SamplingParams.create(length, seed=0)
    toward, away = text[: len(text) // 2], text[len(text) // 2 :]
    openings = read_openings(resources.OPENINGS)
    inputs, openings = openings[: CHECKED_INPUTS * scale], openings[: OPENINGS * scale]
    instant, quick = (CompressionConfig.create(16, "deep", each) for each in ("instant", "quick"))
    file, generation = write_file("prompt", text), {"max_new_tokens": length, "seed": 0}
    generation_flags = "--max-new-tokens", length, "--seed", 0
    evaluation = methods.EvaluationRequest(
        model,
        openings,
        [
            methods.UNSTEERED,
            methods.PROMPTED,
            *methods.build_method_grid([OMEGA], ["fluent"], [16]),
        ],
        SamplingParams.create(20, seed=0),
        SAMPLES,
    )
    evaluation_fields: dict[str, object] = {"omegas": OMEGA, "samples": SAMPLES}
    evaluation_fields["first"] = len(openings)
    pairs, result = resources.select_pair_texts([DEFAULT_PAIR]), "#result .ratio"
    steering = SteeringSettings(model, OPENING, pairs, DEFAULT_RULE, 16, None, "", sampling)
    return {
        "compress": Case(
            lambda job: compression.run_compression(job, model, text, effort="instant"),
            ["compress", file, "--effort", "instant"],
            {"text": text, "effort": "instant"},
            partial(prepare_edit, field="#prompt textarea", value=text, selector=result),
            ids[1],
        ),
        "refine": Case(
            lambda job: compression.run_compression(job, model, soft.source_text, start=soft),
            ["compress", write_file("source", soft.source_text), "--start", run_id],
            {"text": soft.source_text, "start": run_id},
            partial(prepare_job, tab="", button="refine", job="refine"),
            run_id,
        ),
        "measure": Case(
            lambda job: compression.run_measurement(job, model, soft),
            ["measure", run_id],
            {"run_id": run_id},
            partial(prepare_job, tab="", button="measure", job="recall"),
            run_id,
        ),
        "sweep": Case(
            lambda job: compression.run_sweep(job, model, soft.source_text, instant, 0.9),
            ["sweep", write_file("source", soft.source_text), "--effort", "instant", "--keep", 90],
            {"text": soft.source_text, "keep": 90, "effort": "instant"},
            partial(prepare_job, tab="Fidelity against n", button="search-n", job="sweep"),
            run_id,
        ),
        "compose": Case(
            lambda job: compression.run_composition(job, model, [soft, SUFFIX]),
            ["compose", run_id, write_file("suffix", SUFFIX)],
            {"run_ids": [run_id], "text": SUFFIX},
            partial(prepare_composition, run_id=run_id),
            run_id,
        ),
        "pair": Case(
            lambda job: compression.run_pair(job, model, toward, away, quick),
            ["pair", write_file("toward", toward), write_file("away", away)],
            {"toward": toward, "away": away},
            partial(prepare_pair, toward=toward, away=away),
            run_id,
        ),
        "lost": Case(
            lambda job: inspection.run_recall(job, model, soft),
            ["lost", run_id],
            {"run_id": run_id},
            partial(prepare_job, tab="", button="probe", job="recall"),
            run_id,
        ),
        "check": Case(
            lambda job: inspection.run_check(job, model, runs[1], parse_check_cases(inputs)),
            ["check", ids[1], write_file("inputs", "\n".join(inputs))],
            {"run_id": ids[1], "inputs": inputs},
            partial(
                prepare_job,
                tab="Test it on your task",
                button="check",
                job="check",
                fields={"cases": "\n".join(inputs)},
            ),
            ids[1],
        ),
        "compare": Case(
            lambda job: inspection.run_comparison(job, model, runs[1], "", sampling),
            ["compare", ids[1], *generation_flags],
            {"run_id": ids[1], **generation},
            partial(prepare_comparison, length=length),
            ids[1],
        ),
        "steer": Case(
            lambda job: run_steering(job, steering, SteeringControl({DEFAULT_PAIR: OMEGA})),
            ["steer", OPENING, "--omega", OMEGA, *generation_flags],
            {"opening": OPENING, "omega": OMEGA, **generation},
            partial(prepare_steering, length=length),
            ids[1],
        ),
        "evaluate": Case(
            lambda job: run_evaluation(job, evaluation),
            ["evaluate", "--first", len(openings), "--samples", SAMPLES, "--omega", OMEGA],
            {"openings": openings, "omegas": [OMEGA], "samples": SAMPLES},
            partial(
                prepare_job,
                tab="Evaluate",
                button="evaluate",
                job="evaluate",
                fields=evaluation_fields,
            ),
            ids[1],
        ),
    }


@contextmanager
def use_python(store: RunStore) -> Iterator[Prepare]:
    def prepare(case: Case) -> Action:
        return partial(case.function, Job(store))

    get_classifier()
    yield prepare


@contextmanager
def use_page(store: RunStore) -> Iterator[Prepare]:
    def prepare(case: Case) -> Action:
        browser.load_page(page, f"{url}?run={case.run_id}")
        source_text = store.get_run(case.run_id).settings.text
        expect(page.locator("#prompt textarea")).to_have_value(source_text)
        browser.wait_for_preview(page)
        page.set_default_timeout(JOB_TIMEOUT_MS)
        return case.prepare_page(page)

    with run_warm_server(store) as url, browser.launch_browser() as chromium:
        page = browser.open_page(chromium, url)
        yield prepare


@contextmanager
def use_api(store: RunStore) -> Iterator[Prepare]:
    with run_warm_server(store) as url:
        predict = Client(url, verbose=False).predict
        yield lambda case: partial(predict, **case.api_arguments, api_name=f"/{case.command[0]}")


@contextmanager
def use_command(store: RunStore) -> Iterator[Prepare]:
    yield lambda case: partial(run_command, store.path, *case.command)


@contextmanager
def run_warm_server(store: RunStore) -> Iterator[str]:
    with browser.run_server(store.path) as url:
        Client(url, verbose=False).predict("So", max_new_tokens=1, api_name="/steer")
        yield url


INTERFACES: dict[str, Callable[[RunStore], AbstractContextManager[Prepare]]] = {
    "Python": use_python,
    "Page": use_page,
    "API": use_api,
    "Command": use_command,
}


def measure_action(action: Action, is_in_process: bool) -> str:
    """Return the seconds, and the peak resident memory of this process or its largest child."""
    sizes, is_done = [0], threading.Event()

    def sample_memory() -> None:
        processes = [psutil.Process()]
        while not is_done.wait(MEMORY_POLL_SECONDS):
            with suppress(psutil.NoSuchProcess):
                processes = processes if is_in_process else psutil.Process().children()
                sizes.extend(process.memory_info().rss for process in processes)

    threading.Thread(target=sample_memory, daemon=True).start()
    start_time = time.perf_counter()
    action()
    is_done.set()
    return f"{time.perf_counter() - start_time:.1f} s, {max(sizes) / 1e9:.1f} GB"


def main(
    passages: Path,
    job: Annotated[list[str] | None, typer.Option(help="Repeat it to run only some.")] = None,
    interface: Annotated[list[str] | None, typer.Option(help="The same.")] = None,
    scale: Annotated[list[int] | None, typer.Option(help="The same.")] = None,
) -> None:
    model, scales, interfaces = get_model(DEFAULT_MODEL), scale or SCALES, interface or INTERFACES
    token_ids, softs = model.encode(" ".join(read_passages(passages)[:20])), {}
    for each in {1, *scales}:
        text = model.tokenizer.decode(token_ids[: PROMPT_TOKENS * each]).strip()
        soft = ppc.compress(model, text, effort="instant")
        softs[each] = ppc.measure_fidelity(model, soft, horizon=64)
    model.cache.clear()
    runs = {each: create_import_run(soft) for each, soft in softs.items()}
    ids = {each: run.id for each, run in runs.items()}
    with TemporaryDirectory() as directory:
        cases = {each: build_cases(Path(directory), each, softs, ids) for each in scales}
        rows: dict[tuple[str, int], list[str]] = {
            key: [] for key in product(job or cases[scales[0]], scales)
        }
        for name in interfaces:
            store = RunStore(Path(directory, f"{name}.db"))
            for run in runs.values():
                store.add_run(run, [run.settings.text])
                store.set_shared(run.id)
            with INTERFACES[name](store) as prepare:
                for (job_name, each), cells in rows.items():
                    cells.append(measure_action(prepare(cases[each][job_name]), name == "Python"))
                    print(name, job_name, each, cells[-1], flush=True)
    table = [[*key, *cells] for key, cells in rows.items()]
    print_table("Time and peak memory", ["Job", "Scale", *interfaces], table)


if __name__ == "__main__":
    typer.run(main)
