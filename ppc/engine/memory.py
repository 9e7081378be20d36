"""What a model keeps between calls, which is bounded, and the release of that memory."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from traceback import clear_frames
from typing import Any
from weakref import WeakSet

import torch

from ppc.engine import cuda_graph
from ppc.engine.backend import get_batch_bytes
from ppc.errors import InputError

MAX_CACHE_ENTRIES = 256  # some entries hold no tensors
MAX_IDLE_GRAPHS = 16


class ModelCache:
    """`model.cache`: an LRU cache of results that depend on the model, such as a prompt's prefill.

    Its tensors total at most `get_batch_bytes`. Threads and jobs share its values, so never modify
    one. Tensors are counted inside tuples, lists and dataclasses.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._entries: dict[Hashable, tuple[Any, int]] = {}  # least recently used first
        _caches.add(self)

    def get_or_compute[T](self, key: Hashable, function: Callable[[], T]) -> T:
        """Return the value for `key`, from `function` on a miss. That may call `checkpoint`."""
        if (value := self.get(key)) is None:
            if torch.is_inference_mode_enabled():  # a later backward pass needs ordinary tensors
                function = torch.inference_mode(False)(torch.no_grad()(function))
            self.set(key, value := function())
        return value

    def get(self, key: Hashable) -> Any:
        """Return the value for `key`, or None."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries[key] = self._entries.pop(key)
            return self._entries[key][0]

    def set(self, key: Hashable, value: Any) -> None:
        """Store `value` unless it alone exceeds the limit, and evict the least recently used."""
        byte_count = sum(tensor.nbytes for tensor in cuda_graph.list_tensors(value))
        if byte_count > (max_bytes := get_batch_bytes(self._device)):
            return
        with self._lock:
            self._entries[key] = value, byte_count
            total_bytes = sum(size for _, size in self._entries.values())
            while total_bytes > max_bytes or len(self._entries) > MAX_CACHE_ENTRIES:
                total_bytes -= self._entries.pop(next(iter(self._entries)))[1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


class GraphCache:
    """Keeps objects that own captured graphs between calls. Each has one user at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: deque[tuple[Hashable, Any]] = deque(maxlen=MAX_IDLE_GRAPHS)
        # Released without the lock, since the garbage collector may release an entry inside it.
        self._released: deque[tuple[Hashable, Any]] = deque(maxlen=MAX_IDLE_GRAPHS)
        _caches.add(self)

    def __len__(self) -> int:
        return min(len(self._idle) + len(self._released), MAX_IDLE_GRAPHS)

    @contextmanager
    def acquire[T](
        self, key: Hashable, build: Callable[[], T], device: torch.device
    ) -> Iterator[T]:
        """Reserve an idle object for `key`, or a new one from `build`."""
        with self._lock:
            while self._released:
                self._idle.append(self._released.popleft())
            if entry := next((each for each in self._idle if each[0] == key), None):
                self._idle.remove(entry)
        if entry is None:
            if cuda_graph.is_memory_low(device):
                self.clear()
            with torch.inference_mode(False):  # or a later call could not write to its buffers
                entry = key, build()
        try:
            yield entry[1]
        finally:
            if cuda_graph.is_capture_enabled(device):
                self._released.append(entry)

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()
            self._released.clear()


_caches: WeakSet[ModelCache | GraphCache] = WeakSet()


def release_memory() -> None:
    """Free every model's cached results and idle graphs, and return CUDA's unused blocks."""
    for cache in list(_caches):
        cache.clear()
    cuda_graph.release_cached_blocks()


@contextmanager
def translate_oom_errors() -> Iterator[None]:
    """Call `release_memory` and raise InputError if an allocation fails.

    CPU and MPS raise a plain RuntimeError for that, so the message identifies it.
    """
    try:
        yield
    except RuntimeError as error:
        if "out of memory" not in str(error) and "can't allocate memory" not in str(error):
            raise
        clear_frames(error.__traceback__)  # the frames hold the tensors that filled the device
        release_memory()
        raise InputError(
            "The device ran out of memory. Use a smaller model, a shorter prompt or fewer samples."
        ) from None
