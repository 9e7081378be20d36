"""The part of `spaces` that ppc uses, for the Python versions that the real package lacks."""

import multiprocessing
import os
from urllib.request import urlopen

import torch

_is_cuda_available = torch.cuda.is_available


def GPU(duration):
    def decorate(task):
        def run_worker(*arguments):
            torch.cuda.is_available = _is_cuda_available
            call_scheduler(f"allow?pid={os.getpid()}")
            task(*arguments)

        def call_worker(*arguments):
            call_scheduler(f"schedule?durationSeconds={round(1.5 * duration(*arguments))}")
            worker = multiprocessing.get_context("fork").Process(target=run_worker, args=arguments)
            worker.start()
            worker.join()
            call_scheduler("release")

        return call_worker

    return decorate


def call_scheduler(path):
    urlopen(f"{os.environ['SPACES_ZERO_DEVICE_API_URL']}/{path}", b"").close()
