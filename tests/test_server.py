"""A Space's server from outside: its API, its restarts, and its users inside an iframe."""

import base64
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.error import HTTPError
from urllib.request import urlopen

import gradio as gr
import httpx
import pytest
from conftest import PROMPT, build_run
from gradio.route_utils import delete_files_created_by_app
from gradio_client import Client
from gradio_client.exceptions import AppError
from test_snapshots import wait_until

import ppc
from ppc.jobs import scheduler
from ppc.jobs.compute import get_model
from ppc.storage.run_store import RunStore
from ppc.ui import api
from ppc.ui import blocks as blocks_module
from ppc.ui.access_policy import USER_HEADER, AccessPolicy
from ppc.ui.app import STATIC_DIRECTORY, build_page
from scripts.browser import launch_browser, run_server

ROOT, VISITOR_SCRIPT_PATH = Path(__file__).parents[1], STATIC_DIRECTORY / "visitor.js"


@pytest.fixture
def policy(store, model_directories):
    return AccessPolicy(True, store, model_directories["gpt2"])


@contextmanager
def serve_blocks(page, **options):
    try:
        yield page.launch(prevent_thread_lock=True, quiet=True, ssr_mode=False, **options)[1]
    finally:
        page.close(verbose=False)


@pytest.fixture
def client(policy):
    with gr.Blocks() as page:
        api.register_endpoints(policy)
    with serve_blocks(page) as url:
        yield Client(url, verbose=False)


def test_the_documented_api_example_runs(client):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/cli.md").read_text("utf-8"))
    exec(code.replace("http://127.0.0.1:7860", client.src), names := {})
    assert ppc.SoftPrompt.load(names["path"]).fidelity == names["measured"]["result"]["fidelity"]
    found = names["client"].predict("ferry captain", api_name="/history")
    assert [run["id"] for run in found][-2:] == [names["measured"]["id"], names["run"]["id"]]
    with pytest.raises(AppError, match="The prompt is empty"):
        client.predict("", api_name="/compress")


def test_every_other_job_has_an_endpoint(client, policy, monkeypatch):
    monkeypatch.setattr("ppc.jobs.evaluation.get_model", lambda _: get_model(policy.default_model))
    swept, path = client.predict("A red fox", keep=1, effort="instant", api_name="/sweep")
    assert ppc.SoftPrompt.load(path).fidelity >= 0.01
    composed, path = client.predict([swept["id"]], "ran", api_name="/compose")
    assert ppc.SoftPrompt.load(path).source_text == "A red fox ran"
    lost = client.predict(composed["id"], questions=["Who? | fox"], api_name="/lost")
    assert lost["settings"]["questions"] == [["Who?", "fox"]]
    checked = client.predict(composed["id"], ["Who? | fox", "So"], 2, api_name="/check")
    assert len(checked["result"]["rows"]) == 2
    texts = {"toward": "You are kind.", "away": "You are rude.", "n": 4}
    client.predict(**texts, api_name="/pair")
    steered = client.predict("So", 2, **texts, max_new_tokens=2, api_name="/steer")
    assert steered["result"]["sizes"] == {"own": 4}
    options = {"pair": "cats", "n": "hard", "samples": 2, "max_new_tokens": 2}
    evaluated = client.predict(["So"], [1], **options, api_name="/evaluate")
    assert [point["omega"] for point in evaluated["result"]["points"]] == [0, None, 1]


def test_invalid_arguments_are_named(client):
    cases = [
        ("/evaluate", {"openings": "So"}, "openings must be a list"),
        ("/evaluate", {"openings": []}, "opening"),
        ("/evaluate", {"openings": ["So"] * 21}, "allows 1,000"),
        ("/compose", {"run_ids": []}, "run_ids is empty"),
        ("/compose", {"run_ids": ["mars-1"] * 21}, "allows 20"),
        ("/check", {"run_id": "mars-1", "inputs": ["So"] * 101}, "allows 100"),
        ("/check", {"run_id": "mars-1", "inputs": ["x" * 8001]}, "allows 8,000"),
        ("/lost", {"run_id": "mars-1", "sizes": 4}, "sizes must be a list"),
        ("/steer", {"opening": "So", "toward": "Kind"}, "away context is empty"),
        ("/history", {"search": "a" * 196_000}, "the limit is 1,000"),
    ]
    for endpoint, arguments, message in cases:
        with pytest.raises(AppError, match=message):
            client.predict(**arguments, api_name=endpoint)


def test_a_full_disk_does_not_lose_the_result(client, store, tmp_path):
    store.path.mkdir()
    (file := tmp_path / "file").touch()
    with mock.patch.dict("os.environ", GRADIO_TEMP_DIR=str(file)):
        run, path = client.predict(PROMPT, n=4, effort="instant", api_name="/compress")
    assert path is None and "This run was not saved" in run["warning"]
    assert ppc.SoftPrompt.from_bytes(base64.b64decode(run["file_base64"])).source_text == PROMPT


@pytest.mark.parametrize("departure", ["cancel", "disconnect"])
def test_a_job_ends_when_its_client_has_gone(client, departure, monkeypatch):
    has_started, has_ended = threading.Event(), threading.Event()

    def compress_forever(job, *arguments, **options):
        try:
            while True:
                has_started.set()
                job.report(build_run(), "Working")
                scheduler.sleep(0.01)
        finally:
            has_ended.set()

    monkeypatch.setattr("ppc.jobs.compression.run_compression", compress_forever)
    monkeypatch.setattr(api, "UPDATE_SECONDS", 0.05)
    if departure == "cancel":
        job = client.submit(PROMPT, api_name="/compress")
        wait_until(job.outputs)
        job.cancel()
    else:
        url, body = f"{client.src}gradio_api/call/v2/compress", {"text": PROMPT}
        with urlopen(f"{url}/{httpx.post(url, json=body).json()['event_id']}") as events:
            events.readline()
    assert has_started.is_set() and has_ended.wait(30)


def test_a_departed_client_leaves_no_session_and_no_file(policy, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(directory := tmp_path / "gradio"))
    monkeypatch.setenv("GRADIO_HEARTBEAT_INTERVAL", "0.1")
    monkeypatch.setattr(blocks_module, "RECONNECT_SECONDS", 0.2)
    with serve_blocks(page := build_page(policy)) as url:
        client = Client(url, verbose=False, download_files=False)
        client.predict(PROMPT, n=2, effort="instant", api_name="/compress")
        assert client.session_hash in page.state_holder and list(directory.rglob("*.safetensors"))
        client.close()
        wait_until(lambda: client.session_hash not in page.state_holder)
        delete_files_created_by_app(page, None)
    assert [path for path in directory.rglob("*") if path.is_file()] == []


def test_a_restart_keeps_each_history_and_the_database_is_never_served(tmp_path, model_directories):
    environment = {"SPACE_ID": "a/b", "PPC_MODEL": model_directories["gpt2"]}
    database = tmp_path / "space.db"
    RunStore(database).search_runs()
    (tmp_path / "other.txt").touch()  # Gradio serves all other files in this directory
    with run_server(database, GRADIO_ALLOWED_PATHS=str(tmp_path), **environment) as url:
        client = Client(url, headers={USER_HEADER: "secret"}, verbose=False)
        run, _ = client.predict(PROMPT, n=4, effort="instant", api_name="/compress")
        urlopen(f"{url}/gradio_api/file={tmp_path}/other.txt").close()
        with pytest.raises(HTTPError, match="403"):
            urlopen(f"{url}/gradio_api/file={database}")
    policy = AccessPolicy(True, RunStore(database))
    for secret, expected_ids in ("secret", [run["id"]]), ("other", []):
        store = policy.get_store(gr.Request(headers={USER_HEADER: secret}))
        assert [summary.id for summary in store.search_runs()] == expected_ids


def test_a_user_keeps_one_history_in_an_iframe_without_cookies_and_at_the_direct_address(policy):
    def get_owner(request: gr.Request):
        return f"owner {policy.get_store(request).owner}"

    class EmbeddingPage(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"<!doctype html><iframe src='{url}'></iframe>".encode())

    def read_owner(frame):
        return frame.get_by_text("owner ").inner_text()

    with gr.Blocks() as blocks:
        gr.HTML('<a class="history-link" href="#">Link</a>')
        blocks.load(get_owner, None, gr.HTML())
    with (
        serve_blocks(blocks, head=f"<script>{VISITOR_SCRIPT_PATH.read_text()}</script>") as url,
        ThreadingHTTPServer(("127.0.0.1", 0), EmbeddingPage) as parent,
        launch_browser("--disable-features=") as browser,  # Playwright disables partitioned storage
    ):
        threading.Thread(target=parent.serve_forever, daemon=True).start()
        page, owners = browser.new_context().new_page(), []
        for _ in range(2):  # localhost is another site than 127.0.0.1
            page.goto(f"http://localhost:{parent.server_port}")
            owners.append(read_owner(frame := page.frame_locator("iframe")))
        assert page.context.cookies() == []
        frame.locator("a.history-link").focus()
        link = frame.locator("a.history-link").get_attribute("href")
        for is_confirmed, address in (False, link), (True, link), (False, url):
            page = page.context.new_page()
            if is_confirmed:
                page.on("dialog", lambda dialog: dialog.accept())
            page.goto(address)
            owners.append(read_owner(page))
        parent.shutdown()
    assert [owner == owners[0] for owner in owners] == [True, True, False, True, True]
