"""Start the server: restore its database, launch the page and load the models."""

import signal
from contextlib import nullcontext

from fastapi import Depends

from ppc.config import is_zero_gpu
from ppc.evaluation.methods import DEFAULT_JUDGE
from ppc.storage.run_store import RunStore, get_default_path
from ppc.storage.snapshots import mirror_database
from ppc.ui import preload
from ppc.ui.access_policy import AccessPolicy, has_mounted_storage, is_tunnel_enabled
from ppc.ui.app import STATIC_DIRECTORY, build_page, get_style_options

VISITOR_SCRIPT_PATH = STATIC_DIRECTORY / "visitor.js"
MAX_THREADS = 200  # a job holds one while it waits for its next token, or in a queue


def launch() -> None:
    path = get_default_path().absolute()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinds, for the last snapshot
    with mirror_database(path) if has_mounted_storage() else nullcontext(path) as live_path:
        policy = AccessPolicy(local_store=RunStore(live_path))
        page, options = build_page(policy), get_style_options()
        visitor_script = VISITOR_SCRIPT_PATH.read_text("utf-8")
        options["head"] = f"<script>{visitor_script}</script>{options['head']}"
        if is_zero_gpu():  # no thread may be loading when a worker is forked
            from ppc.jobs.zero_gpu import load_gpu_models

            load_gpu_models([*policy.model_names, DEFAULT_JUDGE])
            preload.preload_models(policy.default_model)
        preload_thread = preload.create_preload_thread(policy.default_model)
        suffixes = "", "-journal", ".copy", ".part"
        page.launch(
            **options,
            share=is_tunnel_enabled(),  # by default Gradio opens a tunnel in hosted notebooks
            footer_links=["api"],
            run_history=False,
            ssr_mode=False,
            max_file_size="20mb" if policy.is_public else "1gb",
            max_threads=MAX_THREADS,
            blocked_paths=[f"{each}{suffix}" for each in (path, live_path) for suffix in suffixes],
            app_kwargs={"dependencies": [Depends(preload.delay_page_events)]},
            prevent_thread_lock=True,
        )
        preload_thread.start()
        page.block_thread()
