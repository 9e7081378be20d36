"""The job executor for ZeroGPU, which lends a GPU to a forked worker for a requested duration.

One backward pass in the main process breaks autograd in every later worker. So without a GPU, a
job that may train runs in a forked worker too.
"""

import multiprocessing
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import spaces
import torch

from ppc.config import DEFAULT_LABEL, DEFAULT_SCORER
from ppc.engine import Model, load_model
from ppc.engine.loader import convert_model
from ppc.errors import InputError
from ppc.evaluation.classifier import TextClassifier
from ppc.jobs.compression import CompressionRequest
from ppc.jobs.compute import use_preloaded
from ppc.jobs.inspection import RecallRequest
from ppc.jobs.runner import Execution, JobContext, JobRequest
from ppc.jobs.worker import WorkerError, execute_in_worker, serve_job
from ppc.storage.records import Run

GPU = torch.device("cuda")
# A request is granted only if 1.5 times its duration is left of the quota, which is 120 seconds a
# day for an anonymous visitor. Only the time that is used counts against it.
SHORT_JOB_SECONDS, LONG_JOB_SECONDS = 30, 60
LONG_RUN_KINDS = ("evaluation", "probe", "sweep")  # these may fit several soft prompts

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
    use_preloaded(_gpu_models)
    serve_job(address)


def _run_on_cpu(address: str) -> None:
    def serve_without_cuda() -> None:
        torch.cuda.is_available = lambda: False  # or torch.optim would ask for a CUDA stream
        serve_job(address)

    process = multiprocessing.get_context("fork").Process(target=serve_without_cuda, daemon=True)
    process.start()
    process.join()


def execute_job(request: JobRequest, run: Run, model: Model, context: JobContext) -> Execution:
    """Use the GPU, or the CPU if the quota is exhausted or the GPU is refused or revoked."""
    if _is_instant(request):
        return (yield from request.execute(run, model, context))
    seconds = LONG_JOB_SECONDS if run.kind in LONG_RUN_KINDS else SHORT_JOB_SECONDS
    with suppress(WorkerError):
        return (yield from execute_in_worker(partial(_run_on_gpu, seconds), request, run, context))
    with closing(execute_in_worker(_run_on_cpu, request, run, context)) as execution:
        while True:
            try:
                update = next(execution)
            except StopIteration as stop:
                return stop.value
            stage = f"{update.stage} (on the CPU; no GPU time is available)"
            yield update if update.final else replace(update, stage=stage)


def _is_instant(request: JobRequest) -> bool:
    """Return whether `request` has no backward pass, and ends before a worker would start."""
    if isinstance(request, RecallRequest):
        return not request.other_sizes
    return isinstance(request, CompressionRequest) and request.config.effort == "instant"
