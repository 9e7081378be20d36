"""The code paths of CUDA and MPS, on a CPU. tests/test_gpu.py runs CUDA's on a GPU."""

import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import ppc
from ppc.engine import CapturedStep, cuda_graph, extend_prefix, extend_prefixes, prefill_prompt


def test_padding_after_an_empty_prefix_has_valid_positions(tiny_model, emulate_cuda):
    empty = prefill_prompt(tiny_model).remove_tokens(1)
    emulate_cuda()
    (actual,) = extend_prefixes(tiny_model, [empty], [[5, 6]])
    expected = extend_prefix(tiny_model, None, tiny_model.embed_tokens([5, 6]))
    torch.testing.assert_close(vars(actual), vars(expected), atol=1e-4, rtol=1e-4)


def test_generation_on_mps_calls_no_faulty_kernel(tiny_model, monkeypatch):
    class RejectFaultyKernels(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function.__name__ not in ("take", "scaled_dot_product_attention")
            assert not (kwargs or {}).get("non_blocking")
            return function(*args, **kwargs or {})

    def generate_texts():
        return ppc.generate(tiny_model, "You", steering=ppc.Steering("Kind.", "Rude!", 2), seed=0)

    expected = generate_texts()
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))
    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda _: True))
    with RejectFaultyKernels():
        assert generate_texts() == expected


@pytest.fixture
def cuda_calls(monkeypatch):
    """Replace the CUDA calls of a capture with mocks, and return the list of their names."""
    calls = []

    def create_recorder(name):
        return lambda *_, **__: calls.append(name)

    graph = SimpleNamespace(
        capture_begin=create_recorder("begin"), capture_end=create_recorder("end")
    )
    graph.replay = create_recorder("replay")
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    for name in "current_stream", "current_device", "graph_pool_handle", "get_sync_debug_mode":
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    for name in "device", "stream", "set_sync_debug_mode":
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "empty_cache", create_recorder("empty_cache"))
    for name in "clearCublasWorkspaces", "endAllocateToPool":
        monkeypatch.setattr(torch._C, f"_cuda_{name}", create_recorder(name), raising=False)
    monkeypatch.setattr(cuda_graph, "_get_capture_stream", lambda _: stream)
    monkeypatch.setattr(cuda_graph, "is_capture_enabled", lambda _: True)
    monkeypatch.setattr(cuda_graph, "NEEDS_PRIVATE_WORKSPACE", False)
    return calls


@pytest.mark.parametrize(("sync_count", "is_captured"), [(0, True), (1, True), (2, False)])
def test_only_a_step_that_always_synchronizes_is_not_captured(cuda_calls, sync_count, is_captured):
    messages = ["called a synchronizing CUDA operation"] * sync_count

    def run_step():
        if messages:
            warnings.warn(messages.pop(), stacklevel=1)
        return torch.ones(1)

    captured = CapturedStep(torch.device("cpu"))
    assert captured.run(run_step) == 1
    assert captured.is_captured == is_captured == ("begin" in cuda_calls)


def test_a_failed_capture_is_followed_by_a_complete_one(cuda_calls):
    def run_step():
        if cuda_calls[-1:] == ["begin"]:
            raise RuntimeError("operation not permitted when stream is capturing")
        return counter.add_(1)

    counter = torch.zeros(1)
    assert CapturedStep(counter.device, [counter]).run(run_step) == 1
    capture = ["empty_cache", "begin", "end"]
    assert cuda_calls == [*capture, "endAllocateToPool", *capture]


def test_a_capture_releases_cached_blocks_and_has_its_own_workspace(cuda_calls, monkeypatch):
    monkeypatch.setattr(cuda_graph, "NEEDS_PRIVATE_WORKSPACE", True)
    CapturedStep(torch.device("cpu")).run(lambda: torch.ones(1))
    clear = "clearCublasWorkspaces"
    assert cuda_calls == [clear, "empty_cache", "begin", "end", clear, "replay", "replay"]


def test_cached_blocks_do_not_count_as_used_memory(cuda_calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (90 if cuda_calls else 10, 100))
    assert not cuda_graph.is_memory_low(torch.device("cuda"))
