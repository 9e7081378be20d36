"""What ZeroGPU provides around the `spaces` package: a scheduler and a GPU.

Run as a script, it serves the page with the real package and only the model in PPC_MODEL.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

ANONYMOUS_QUOTA_SECONDS = 120


class SchedulerHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        url, scheduler, status = urlsplit(self.path), self.server, 200
        query = dict(parse_qsl(url.query))
        body = {"nvidiaIndex": 0, "nvidiaUUID": "GPU-0", "allowToken": "token"}
        body["idle"] = scheduler.is_worker_idle  # whether `spaces` may reuse its last worker
        if url.path == "/schedule":
            if int(query["durationSeconds"]) > scheduler.quota_seconds:
                status, body = 429, {"left": scheduler.quota_seconds, "wait": 3600}
            scheduler.tokens.append(query.get("token"))
            scheduler.decisions.append("granted" if status == 200 else "refused")
        elif url.path == "/allow":
            scheduler.worker_pid = int(query["pid"])
        elif url.path == "/release":
            scheduler.released.set()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


class Scheduler(ThreadingHTTPServer):
    def reset(self):
        self.quota_seconds, self.decisions, self.tokens = ANONYMOUS_QUOTA_SECONDS, [], []
        self.is_worker_idle, self.released = True, threading.Event()


@contextmanager
def run_scheduler():
    with Scheduler(("127.0.0.1", 0), SchedulerHandler) as scheduler:
        scheduler.reset()
        threading.Thread(target=scheduler.serve_forever, daemon=True).start()
        yield scheduler
        scheduler.shutdown()


def replace_gpu_with_cpu():
    """Leave the emulated CUDA tensors of the real `spaces` on the CPU of each worker."""
    import torch
    from spaces.zero import torch as emulation
    from spaces.zero.torch.patching import cuda_aliases

    multiply = torch.mm

    def move_tensors(callback):
        for alias, original in cuda_aliases.items():
            alias.data = original
        torch.mm = lambda a, b, out_dtype=None: multiply(a.float(), b.float())  # only CUDA has it

    emulation.init, emulation.pack, emulation.move = lambda uuid: None, lambda: 0, move_tensors


if __name__ == "__main__":
    import os
    import sys

    del sys.path[0]  # this directory holds the stub of `spaces`
    replace_gpu_with_cpu()
    from ppc.ui import access_policy, server

    access_policy.PUBLIC_MODELS = access_policy.LARGE_MODELS = ()
    server.DEFAULT_JUDGE = os.environ["PPC_MODEL"]
    server.launch()
