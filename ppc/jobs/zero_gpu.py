"""Jobs on ZeroGPU, which lends a GPU to a forked worker for a requested duration.

One backward pass in the main process breaks autograd in every later worker. So without a GPU, a
job that may train runs in a forked worker too.
"""

import multiprocessing
from collections.abc import Iterable
from functools import partial
from typing import Any

import spaces
import torch

from ppc.config import DEFAULT_LABEL, DEFAULT_SCORER
from ppc.engine import Model, load_model
from ppc.engine.loader import convert_model
from ppc.errors import InputError
from ppc.evaluation.classifier import TextClassifier
from ppc.jobs.compute import preloaded
from ppc.jobs.job import Job, JobFunction
from ppc.jobs.scheduler import call_in_thread
from ppc.jobs.worker import WorkerError, call_in_worker, serve_job

GPU = torch.device("cuda")
CPU_STAGE_SUFFIX = " (on the CPU; no GPU time is available)"

_gpu_models: dict[tuple[str, ...], Model | TextClassifier] = {}


def load_gpu_models(names: Iterable[str]) -> None:
    """Call on the main thread before the launch, where `spaces` emulates CUDA tensors.

    `spaces` then moves them into each worker. The emulation cannot run CUDA kernels, so each
    model's precision is verified on the CPU.
    """
    for name in dict.fromkeys(names):
        try:
            verified = load_model(name, "cpu", torch.bfloat16)
        except InputError:
            verified = load_model(name, "cpu", torch.float32)
        _gpu_models[name,] = convert_model(name, verified.tokenizer, GPU, verified.precision)
    scorer = DEFAULT_SCORER, DEFAULT_LABEL
    _gpu_models[scorer] = TextClassifier.load(*scorer, GPU)


@spaces.GPU(duration=lambda seconds, address: seconds)
def _run_on_gpu(seconds: int, address: str) -> None:
    preloaded.update(_gpu_models)
    serve_job(address)


def _run_on_cpu(address: str) -> None:
    def serve_without_cuda() -> None:
        torch.cuda.is_available = lambda: False  # or torch.optim would ask for a CUDA stream
        serve_job(address)

    process = multiprocessing.get_context("fork").Process(target=serve_without_cuda, daemon=True)
    process.start()
    process.join()


def run_in_worker(job: Job, function: JobFunction, gpu_seconds: int) -> Any:
    """Use the GPU, or the CPU if the quota is exhausted or the GPU is refused or revoked.

    With no `gpu_seconds`, use the CPU.
    """
    if not gpu_seconds:
        return call_in_thread(call_in_worker, _run_on_cpu, job, function)
    try:
        return call_in_thread(call_in_worker, partial(_run_on_gpu, gpu_seconds), job, function)
    except WorkerError:
        return call_in_thread(call_in_worker, _run_on_cpu, job, function, CPU_STAGE_SUFFIX)
