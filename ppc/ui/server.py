"""Start the server: restore its database, launch the page and load the models."""

import gc
import signal
import threading
from contextlib import nullcontext

from ppc import jobs
from ppc.config import is_zero_gpu
from ppc.evaluation.methods import DEFAULT_JUDGE
from ppc.jobs.scheduler import submit_task
from ppc.resources import BUNDLED_MODEL
from ppc.storage.run_store import RunStore, get_default_path
from ppc.storage.snapshots import mirror_database
from ppc.ui import example_runs
from ppc.ui.access_policy import AccessPolicy, has_mounted_storage, is_tunnel_enabled
from ppc.ui.app import build_page, get_style_options

MAX_THREADS = 200  # a stream holds one while it waits for its job's next update
MAX_SESSIONS = 1000  # Gradio copies the page's configuration, about 0.5 MB, for each


def launch() -> None:
    def load_models() -> None:
        """Import torch on the compute thread, so that jobs wait for it and the page does not."""
        may_load.wait()
        jobs.evaluation, jobs.inspection  # noqa: B018  (two threads must not import transformers)
        jobs.compute.get_model(policy.default_model)  # its error recurs when it is first used
        if policy.default_model == BUNDLED_MODEL:  # another model may need a backward pass
            example_runs.warm_up(BUNDLED_MODEL)
        jobs.compute.get_classifier()
        gc.freeze()  # or each full collection would stall every job for half a second

    path, may_load = get_default_path().absolute(), threading.Event()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinds, for the last snapshot
    with mirror_database(path) if has_mounted_storage() else nullcontext(path) as live_path:
        policy = AccessPolicy(local_store=RunStore(live_path))
        page, loading = build_page(policy), submit_task(load_models)
        if is_zero_gpu():  # no thread may be loading when a worker is forked
            from ppc.jobs.zero_gpu import load_gpu_models

            load_gpu_models([*policy.model_names, DEFAULT_JUDGE])
            may_load.set()
            loading.result()
        suffixes = "", "-journal", ".copy"
        page.launch(
            **get_style_options(),
            share=is_tunnel_enabled(),  # by default Gradio opens a tunnel in hosted notebooks
            footer_links=["api"],
            run_history=False,
            ssr_mode=False,
            max_file_size="20mb" if policy.is_public else "1gb",
            max_threads=MAX_THREADS,
            state_session_capacity=MAX_SESSIONS,
            blocked_paths=[f"{each}{suffix}" for each in (path, live_path) for suffix in suffixes],
            prevent_thread_lock=True,
        )
        may_load.set()
        page.block_thread()
