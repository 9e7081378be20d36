"""Capture of fixed-shape step functions as CUDA graphs. Other devices run the same functions.

A step function reads no tensor value on the host and copies nothing from it, so its kernel launches
can be recorded once and replayed.
"""

import gc
import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

MIN_FREE_MEMORY_RATIO = 0.25  # below this, idle graphs are freed before another is built
MAX_REPLAY_ERROR = 0.05  # relative; backward passes sum in an order that varies between runs
# In these versions, destroying a graph frees the cuBLAS workspace of its stream (pytorch 193402).
NEEDS_PRIVATE_WORKSPACE = "2.12" <= torch.__version__[:4] < "2.15"

logger = logging.getLogger(__name__)
_capture_lock = threading.Lock()


def is_capture_enabled(device: torch.device) -> bool:
    return device.type == "cuda"


def round_up_length(length: int, device: torch.device) -> int:
    """Pad a sequence length so that similar lengths share a graph. It grows by at most a half."""
    if not is_capture_enabled(device):
        return length
    multiple = max(16, 1 << max(length.bit_length() - 2, 0))
    return -(-length // multiple) * multiple


class CapturedStep[T]:
    """Runs a step, as a CUDA graph where that is possible. Each call may overwrite the last result.

    The graph is captured on the first call, and used only if it matches eager execution. `state`
    lists the tensors that the step updates in place, apart from writes that it can safely repeat.
    """

    def __init__(self, device: torch.device, state: Sequence[Tensor] = ()) -> None:
        self._device, self._state = device, state
        self._should_capture = is_capture_enabled(device)
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def run(self, step: Callable[[], T]) -> T:
        """`step` must be the same computation, on the same tensors, in every call."""
        if self._should_capture:
            self._should_capture = False
            with _capture_lock, torch.cuda.device(self._device), torch.inference_mode(False):
                self._capture(step)
        if self._graph is None:
            return step()
        self._graph.replay()
        return self._result

    def _capture(self, step: Callable[[], T]) -> None:
        initial_state = [tensor.clone() for tensor in self._state]

        def collect_and_restore(result: T) -> list[Tensor]:
            outputs = [tensor.clone() for tensor in [*list_tensors(result), *self._state]]
            for tensor, initial in zip(self._state, initial_state, strict=True):
                tensor.copy_(initial)
            return outputs

        stream = _get_capture_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):  # a first call may synchronize only to fill a cache
                expected, has_synchronized = _detect_sync(lambda: collect_and_restore(step()))
                stream.synchronize()
                if not has_synchronized:
                    break
            else:
                logger.warning("A step synchronizes with the host, so it runs eagerly.")
                return
            try:
                graph, result = _record_graph(step)
            except RuntimeError as error:
                logger.warning("CUDA graph capture failed, so the step runs eagerly: %s", error)
                # Only a complete capture resets the default generator (pytorch 171263).
                _record_graph(partial(torch.zeros, 1, device=self._device))
                return
        graph.replay()
        if all(map(_is_close, collect_and_restore(result), expected)):
            self._graph, self._result = graph, result
        else:
            logger.warning("A CUDA graph differs from eager execution, so the step runs eagerly.")


def _detect_sync[T](function: Callable[[], T]) -> tuple[T, bool]:
    """Return the result of `function`, and whether the host waited for the device in it.

    The debug mode is global, so "error" would raise in other threads.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return result, any("called a synchronizing" in str(each.message) for each in caught)


def _record_graph[T](step: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
    """Capture `step` on the current stream, and return the graph and its static result."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with ExitStack() as cleanup:
        if NEEDS_PRIVATE_WORKSPACE:  # cuBLAS then allocates one in `pool`, for this graph alone
            torch._C._cuda_clearCublasWorkspaces()
            cleanup.callback(torch._C._cuda_clearCublasWorkspaces)
        torch.cuda.empty_cache()  # `pool` cannot reuse cached blocks, or those of destroyed graphs
        if gc.isenabled():
            gc.disable()  # destroying another graph would invalidate the capture
            cleanup.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            try:
                return graph, step()
            finally:
                graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):  # or the allocator would never release a block again
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            raise


def release_cached_blocks() -> None:
    with _capture_lock:
        torch.cuda.empty_cache()


def is_memory_low(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    release_cached_blocks()  # which would count as used
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return free_bytes < MIN_FREE_MEMORY_RATIO * total_bytes


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for each device, because cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    actual, expected = (tensor.float().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return bool((actual - expected).norm() <= MAX_REPLAY_ERROR * expected.norm())


class _CapturedFunction:
    """The graph of a pure function, and the static copies of the arguments that it reads."""

    def __init__(self, arguments: Any, device: torch.device) -> None:
        self._arguments = map_tensors(torch.clone, arguments)
        self._inputs, self._step = list_tensors(self._arguments), CapturedStep[Any](device)

    def run(self, function: Callable[..., Any], arguments: Any) -> Any:
        for static_input, tensor in zip(self._inputs, list_tensors(arguments), strict=True):
            static_input.copy_(tensor)
        return map_tensors(torch.clone, self._step.run(partial(function, *self._arguments)))


def run_captured[T](function: Callable[..., T], model: Any, *arguments: Any) -> T:
    """Return `function(model, *arguments)`, by way of a cached CUDA graph where that is possible.

    `function` is a module-level step function that does not modify its arguments. Those are
    tensors, hashable constants, or tuples and dataclasses of both. Each new combination of shapes
    and constants is captured again.
    """
    if not is_capture_enabled(model.device):
        return function(model, *arguments)
    key = function, _get_signature(arguments)
    build = partial(_CapturedFunction, arguments, model.device)
    with model.graph_cache.acquire(key, build, model.device) as captured:
        return captured.run(partial(function, model), arguments)


def _list_children(value: Any) -> list[Any] | None:
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in fields(value)]
    return list(value) if isinstance(value, list | tuple) else None


def _get_signature(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    children = _list_children(value)
    return value if children is None else (type(value), *map(_get_signature, children))


def list_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in a pytree of tuples, lists and dataclasses."""
    if isinstance(value, Tensor):
        return [value]
    return [tensor for child in _list_children(value) or () for tensor in list_tensors(child)]


def map_tensors[T](function: Callable[[Tensor], Any], value: T) -> T:
    """Apply `function` to each tensor in a pytree of tuples, lists and dataclasses."""
    tree: Any = value
    if isinstance(tree, Tensor):
        return function(tree)
    if (children := _list_children(tree)) is None:
        return value
    mapped = [map_tensors(function, child) for child in children]
    return type(tree)(*mapped) if is_dataclass(value) else type(tree)(mapped)
