"""The server, the browser and the actions that the page's test files share."""

import pytest
from conftest import PROMPT
from playwright.sync_api import expect

from ppc.storage.run_store import RunStore
from scripts.browser import launch_browser, load_page, run_server, select_tab, wait_for_preview

__all__ = [
    "browser_context",
    "browser_errors",
    "page",
    "server_store",
    "url",
]  # the fixtures, for `import *`

INJECTION_PAYLOAD = "<img src=x onerror=window.hit=1> ${window.hit=1} {{7*7}} '; drop table runs;--"
TIME_ZONE = "Asia/Tokyo"


@pytest.fixture(scope="module")
def server_store(tmp_path_factory):
    return RunStore(tmp_path_factory.mktemp("server") / "history.db")


@pytest.fixture(scope="module")
def url(server_store, model_directories):
    with run_server(server_store.path, PPC_MODEL=model_directories["gpt2"]) as url:
        yield url


@pytest.fixture(scope="module")
def browser_context():
    with launch_browser() as browser:
        viewport = {"width": 1280, "height": 800}
        yield browser.new_context(viewport=viewport, timezone_id=TIME_ZONE, reduced_motion="reduce")


@pytest.fixture
def browser_errors():
    return []


@pytest.fixture
def page(browser_context, browser_errors, url, server_store):
    """A page whose prompt is PROMPT, with an empty history."""
    for summary in server_store.search_runs():
        server_store.delete_run(summary.id)
    page, errors = browser_context.new_page(), browser_errors
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    with page:
        load_page(page, url)
        enter_prompt(page, PROMPT)
        yield page
        assert page.evaluate("window.hit") is None and errors == []


def enter_prompt(page, text):
    """A tiny model has one token for each byte."""
    page.locator("#prompt textarea").fill(text)
    expect(page.locator("#token-count")).to_contain_text(f" {len(text)} tokens")
    wait_for_preview(page)


def get_text(page, column):
    return page.locator(f".text.{column} .continuation")


def list_stored_kinds(store):
    return [summary.kind for summary in store.search_runs()]


def get_latest_run(store):
    return store.get_run(store.search_runs()[0].id)


def open_from_history(page, title):
    select_tab(page, "History")
    page.locator("#runs label", has_text=title).first.click()
    page.click("#reopen")


def download_file(page, button):
    page.locator("#export > button").click()
    with page.expect_download() as download:
        page.click(button)
    return download.value.path()


def upload_file(page, button, path):
    with page.expect_file_chooser() as chooser:
        page.click(button)
    chooser.value.set_files(path)


def set_number(page, name, value):
    page.locator(f"#{name} input[type=number]").fill(str(value))
