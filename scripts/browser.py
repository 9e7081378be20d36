"""Run the server in a subprocess, and open its page in Chromium."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Page, ViewportSize, expect, sync_playwright

APP_PATH = Path(__file__).parents[1] / "app.py"
BROWSER_COMMANDS = ("chromium", "chromium-browser", "google-chrome")
TIMEOUT_MS = int(os.environ.get("PPC_BROWSER_TIMEOUT_MS", "120000"))

expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def run_server(database: Path, **environment: str) -> Iterator[str]:
    """Yield the URL of a server on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    defaults = {"PPC_DB": str(database), "GRADIO_SERVER_PORT": str(port)}
    defaults["GRADIO_TEMP_DIR"] = str(database.parent / "gradio")
    server = subprocess.Popen([sys.executable, APP_PATH], env=os.environ | defaults | environment)
    try:
        while not _is_listening(port):
            assert server.poll() is None, f"the server exited with status {server.returncode}"
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def launch_browser(*arguments: str) -> Iterator[Browser]:
    """Launch Chromium or Chrome from PATH, or else Playwright's own build."""
    executable_path = next(filter(None, map(shutil.which, BROWSER_COMMANDS)), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=arguments)


def open_page(browser: Browser, url: str, width: int = 1280, height: int = 800) -> Page:
    page = browser.new_page(viewport=ViewportSize(width=width, height=height))
    load_page(page, url)
    return page


def load_page(page: Page, url: str) -> None:
    """Navigate to `url`, and wait until the page takes input."""
    page.set_default_timeout(TIMEOUT_MS)
    page.goto(url)
    expect(page.locator("#n input[type=range]")).to_be_attached()


def select_tab(page: Page, name: str) -> None:
    page.get_by_role("tab", name=name, exact=True).click()


def wait_for_preview(page: Page, n: int | None = None) -> None:
    """Wait until the Compress tab has written its texts and measured a soft prompt of `n`."""
    result = page.locator("#compress-tab:not([data-pending]) .result[data-state=done]")
    expect(result.locator(".token")).to_have_count(n) if n else expect(result).to_be_attached()
    expect(page.locator("#comparison:not([data-pending]) [data-state=finished]")).to_be_attached()


def wait_for_steering(page: Page, omega: str = "") -> None:
    """Wait until the Steer tab has finished a text, whose heading ends with `omega`."""
    heading = page.locator("#steering:not([data-pending]) [data-state=finished] .accent h3 > span")
    expect(heading.first).to_have_text(re.compile(f"ω = .*{re.escape(omega)}$"))
