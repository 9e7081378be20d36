"""Capture of fixed-shape step functions as CUDA graphs. Other devices run the same functions.

A step function reads no tensor value on the host and copies nothing from it, so its kernel launches
can be recorded once and replayed.
"""

import gc
import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache, partial
from traceback import clear_frames
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ppc.errors import InputError

MAX_IDLE_GRAPHS = 16
MIN_IDLE_GRAPHS, MIN_FREE_MEMORY_RATIO = 4, 0.25  # the limit when less memory than this is free
MAX_REPLAY_ERROR = 0.05  # relative; backward passes sum in an order that varies between runs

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

        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            expected = collect_and_restore(step())  # also initializes cuBLAS on this stream
            stream.synchronize()
            was_gc_enabled = gc.isenabled()
            gc.disable()  # destroying another graph would invalidate the capture
            try:
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    result = step()
                finally:
                    graph.capture_end()
            except RuntimeError as error:
                logger.warning("CUDA graph capture failed, so the step runs eagerly: %s", error)
                return
            finally:
                if was_gc_enabled:
                    gc.enable()
        graph.replay()
        if all(map(_is_close, collect_and_restore(result), expected)):
            self._graph, self._result = graph, result
        else:
            logger.warning("A CUDA graph differs from eager execution, so the step runs eagerly.")


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for each device, because cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    actual, expected = (tensor.float().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return bool((actual - expected).norm() <= MAX_REPLAY_ERROR * expected.norm())


class GraphCache:
    """Keeps objects that own captured graphs between calls. Each has one user at a time."""

    def __init__(self) -> None:
        self._idle: list[tuple[Hashable, Any]] = []  # least recently used first
        # Released without the lock, since the garbage collector may release an entry inside it.
        self._released: deque[tuple[Hashable, Any]] = deque()
        self._lock = threading.Lock()
        _graph_caches.add(self)

    def __len__(self) -> int:
        return len(self._idle) + len(self._released)

    @contextmanager
    def acquire[T](
        self, key: Hashable, build: Callable[[], T], device: torch.device
    ) -> Iterator[T]:
        """Reserve an idle object for `key`, or a new one from `build`."""
        with self._lock:
            while self._released:
                self._idle.append(self._released.popleft())
            index = next((i for i, (idle_key, _) in enumerate(self._idle) if idle_key == key), None)
            if index is None and self._idle:
                max_count = MIN_IDLE_GRAPHS if _is_memory_low(device) else MAX_IDLE_GRAPHS
                del self._idle[: 1 - max_count]
            value = None if index is None else self._idle.pop(index)[1]
        if value is None:
            with torch.inference_mode(False):  # or a later call could not write to its buffers
                value = build()
        try:
            yield value
        finally:
            if is_capture_enabled(device):
                self._released.append((key, value))

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()
            self._released.clear()


_graph_caches: WeakSet[GraphCache] = WeakSet()


def _is_memory_low(device: torch.device) -> bool:
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return free_bytes < MIN_FREE_MEMORY_RATIO * total_bytes


@contextmanager
def translate_oom_errors() -> Iterator[None]:
    """Free all idle graphs and raise InputError if an allocation fails.

    CPU and MPS raise a plain RuntimeError for that, so the message identifies it.
    """
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        clear_frames(error.__traceback__)  # the frames hold the tensors that filled the device
        for graph_cache in list(_graph_caches):
            graph_cache.clear()
        torch.cuda.empty_cache()
        raise InputError(
            "The device ran out of memory. Use a smaller model, a shorter prompt or fewer samples."
        ) from None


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
    key, build = (
        (function, _get_signature(arguments)),
        partial(_CapturedFunction, arguments, model.device),
    )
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
