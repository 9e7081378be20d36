"""Device policy: the choice of device, dtype, kernels and batch size, and the private CPU kernels.

Each private call is used only if `has_packed_kernel` finds it, and `F.linear` is the fallback.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ppc.config import is_zero_gpu
from ppc.errors import InputError

PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)
HOST_BATCH_BYTES = 600 * 2**20  # for one batch, on a device that shares memory with the host
ONEDNN_BATCH_HINT = 64  # batches of 1 to 512 all run near the hardware's limit with this layout
MAX_DUPLICATED_PREFIX_BYTES = 2**30  # on a GPU; below this, fewer kernels beat fewer bytes


def get_default_device() -> torch.device:
    # Without `cpu`, accelerate does not join CPU processes into a group. ZeroGPU's main process
    # reports a GPU that only its workers can use.
    return PartialState(cpu=is_zero_gpu() or not torch.accelerator.is_available()).device


def parse_device(device: object) -> torch.device:
    """Return the device that `device` names, or the default for None, if it is available."""
    if device is None:
        return get_default_device()
    with suppress(AssertionError, ImportError, RuntimeError, TypeError):
        probe = torch.zeros(1, device=device)  # type: ignore[call-overload]
        if probe.item() == 0:
            return probe.device
    raise InputError(
        f'device={device!r:.40} is not available. Use "cpu", "cuda", "cuda:N", "mps" or None.'
    )


def select_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest dtype for linear layers. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16
    if device.type != "cpu":
        return torch.float32
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    if capabilities.get("avx512_bf16") and has_packed_kernel(torch.bfloat16):
        return torch.bfloat16
    return torch.float16 if has_packed_kernel(torch.float16) else torch.float32


def select_attention_dtype(device: torch.device, precision: torch.dtype) -> torch.dtype:
    """CUDA's fused kernels keep their scores in float32, so their inputs need not be."""
    return precision if device.type == "cuda" else torch.float32


def should_share_prefixes(device: torch.device, duplicated_bytes: int) -> bool:
    """Return whether samples read one copy of their prefix, instead of one copy each."""
    return duplicated_bytes > (MAX_DUPLICATED_PREFIX_BYTES if device.type == "cuda" else 0)


def select_attention_kernels(device: torch.device) -> AbstractContextManager[object]:
    """Exclude cuDNN, which takes a fraction of a second to plan each new shape."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(kernels) if device.type == "cuda" else nullcontext()


def should_use_fused_attention(query: Tensor) -> bool:
    """MPS's kernels have had silent faults. A CPU's are slow for one token, and for gradients."""
    return not (query.is_mps or (query.is_cpu and (query.requires_grad or query.shape[2] == 1)))


def copy_from_host(target: Tensor, source: Tensor) -> None:
    """Copy without waiting on CUDA. On MPS, that could read `source` after it is freed."""
    target.copy_(source, non_blocking=target.is_cuda)


def get_batch_bytes(device: torch.device) -> int:
    """Return the memory that one batch may use."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 8
    return HOST_BATCH_BYTES


def sort_descending(values: Tensor) -> Tensor:
    """Sort along the last dimension. On a CPU, NumPy is 15 times as fast as torch."""
    if values.is_cpu:
        negated = values.neg().numpy()
        negated.sort()
        return torch.from_numpy(negated).neg_()
    return values.sort(descending=True).values


def find_columns_above(values: Tensor, thresholds: Tensor) -> Tensor | None:
    """Return the columns in which any row reaches its threshold, or None to keep every column.

    Dropping columns saves a CPU most of its work. An accelerator would have to report their count.
    """
    if not values.is_cpu:
        return None
    return torch.from_numpy(np.flatnonzero(~(values.numpy() < thresholds.numpy()).all(0)))


class PackedWeight:
    """A constant [out_features, in_features] CPU matrix, in the layout of an x86 kernel.

    float16 uses FBGEMM, which reads half as many bytes as float32 and computes in float32.
    The other dtypes use oneDNN.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype = dtype
        if dtype == torch.float16:
            bias = None if bias is None else bias.to(torch.float32, copy=True)
            self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)
        else:
            self._bias = None if bias is None else bias.to(dtype, copy=True)
            weight = weight.to(dtype).contiguous()
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, ONEDNN_BATCH_HINT)

    def matmul(self, inputs: Tensor) -> Tensor:
        if inputs.dim() == 1:
            return self.matmul(inputs[None])[0]
        if self.dtype == torch.float16:
            return torch.ops.quantized.linear_dynamic_fp16(inputs.float(), self._packed)
        inputs = inputs.to(self.dtype)
        return torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self._bias, "none", [], "")

    @cached_property
    def transposed(self) -> "PackedWeight":
        """Packed on the first backward pass, so that inference does not pay for it."""
        if self.dtype == torch.float16:
            weight = torch.ops.quantized.linear_unpack_fp16(self._packed)[0]
        else:
            weight = self._packed.to_dense()
        return PackedWeight(weight.T, None, self.dtype)


@cache
def has_packed_kernel(dtype: torch.dtype) -> bool:
    """Return whether this torch has a correct x86 kernel for `dtype`. On Arm, F.linear is fast."""
    if "AVX" not in torch.backends.cpu.get_cpu_capability():
        return False
    weight, inputs = torch.arange(6.0).view(2, 3), torch.ones(1, 2)
    try:
        outputs = PackedWeight(weight, None, dtype).transposed.matmul(inputs)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(outputs.float(), inputs @ weight)


class _FrozenMatmul(torch.autograd.Function):
    """The input gradient of a matmul whose kernel has no derivative."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, matmul: Callable[..., Tensor], transpose: Callable[..., Tensor]
    ) -> Tensor:
        ctx.transpose = transpose
        return matmul(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None


class PackedLinear(nn.Module):
    """A frozen linear layer on a packed CPU kernel."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.packed = PackedWeight(weight, bias, dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return _FrozenMatmul.apply(inputs, self.packed.matmul, self._matmul_transposed)
        return self.packed.matmul(inputs)

    def _matmul_transposed(self, gradient: Tensor) -> Tensor:
        return self.packed.transposed.matmul(gradient)


class CastingLinear(nn.Linear):
    """A frozen nn.Linear that casts its inputs. Adding the residual restores float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = nn.Parameter(weight, requires_grad=False)
        if bias is not None:
            self.bias = nn.Parameter(bias, requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input.to(self.weight.dtype), self.weight, self.bias)


class Float32OutputLinear(CastingLinear):
    """A half-precision CUDA matmul without bias, whose float32 sums are not rounded."""

    def forward(self, input: Tensor) -> Tensor:
        return _FrozenMatmul.apply(input, self._matmul, self._matmul_transposed)

    def _matmul(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2) if inputs.dim() > 1 else inputs[None]
        outputs = torch.mm(rows.to(self.weight.dtype), self.weight.T, out_dtype=torch.float32)
        return outputs.view(*inputs.shape[:-1], -1)

    def _matmul_transposed(self, gradient: Tensor) -> Tensor:
        # Rows are scaled into float16's range, since a mean loss has very small gradients.
        scale = torch.linalg.vector_norm(gradient, torch.inf, -1, keepdim=True) + 1e-30
        scaled = torch.div(gradient, scale, out=torch.empty_like(gradient, dtype=self.weight.dtype))
        return (scaled @ self.weight) * scale


def build_linear(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, device: torch.device
) -> nn.Module:
    """Return a frozen layer for `weight` [out_features, in_features], with its own copy of it."""
    if device.type == "cpu" and has_packed_kernel(dtype):
        return PackedLinear(weight, bias, dtype)
    bias = None if bias is None else bias.to(device, dtype, copy=True)
    return CastingLinear(weight.to(device, dtype, copy=True).contiguous(), bias)


def build_output_projection(weight: Tensor) -> nn.Module:
    """Return a layer whose logits are not rounded, since omega amplifies errors in them.

    It shares `weight` [vocab_size, hidden_size] unless a packed kernel needs another layout.
    """
    device_type = weight.device.type  # ZeroGPU's emulation does not cover `is_cuda`
    if device_type == "cpu" and has_packed_kernel(weight.dtype):
        return PackedLinear(weight, None, weight.dtype)
    if device_type == "cuda" and weight.dtype != torch.float32:
        return Float32OutputLinear(weight, None)
    return CastingLinear(weight.float(), None)
