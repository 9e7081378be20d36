"""Time functions, and print Markdown tables."""

import time
from collections.abc import Callable, Iterable, Sequence

import torch
from tabulate import tabulate


def measure_duration[T](function: Callable[[], T]) -> tuple[T, float]:
    start_time = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start_time


def measure_min_duration(function: Callable[[], object], repeat_count: int = 3) -> float:
    return min(measure_duration(function)[1] for _ in range(repeat_count))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, header, 'github', disable_numparse=True)}", flush=True)
