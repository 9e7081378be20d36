"""The attention function that transformers' layers call, and the kernels behind it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ppc.engine.backend import should_use_fused_attention

ATTENTION_IMPLEMENTATION = "ppc"
MAX_QUERY_BLOCK = 256  # tokens whose attention scores exist at one time, without a fused kernel


@dataclass(frozen=True)
class AttentionLayer:
    """The hyperparameters of one layer's attention."""

    index: int
    scale: float
    sliding_window: int | None = None  # a query attends to keys less than this far behind it
    softcap: float | None = None

    def cap_scores(self, scores: Tensor) -> Tensor:
        return apply_softcap(scores, self.softcap)

    def build_bias(self, distances: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return 0 or -inf for each query position minus key position. Negative ones are masked."""
        is_masked = distances < 0
        if self.sliding_window:
            is_masked |= distances >= self.sliding_window
        return torch.zeros_like(distances, dtype=dtype).masked_fill_(is_masked, -torch.inf)


Attend = Callable[[AttentionLayer, Tensor, Tensor, Tensor], Tensor]
"""Maps a layer and its query, key and value to outputs, each [batch, heads, tokens, head_dim]."""


class AttentionMask:
    """Builds the bias for `distances` once for each sliding window in the model."""

    def __init__(self, distances: Tensor, dtype: torch.dtype) -> None:
        self._distances, self._dtype = distances, dtype
        self._biases: dict[int | None, Tensor] = {}

    def get_bias(self, layer: AttentionLayer) -> Tensor:
        if layer.sliding_window not in self._biases:
            self._biases[layer.sliding_window] = layer.build_bias(self._distances, self._dtype)
        return self._biases[layer.sliding_window]


def apply_softcap(values: Tensor, softcap: float | None) -> Tensor:
    return (values / softcap).tanh() * softcap if softcap else values


def compute_attention(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor
) -> Tensor:
    """Return [batch, heads, queries, head_dim]. `bias` is [batch or 1, 1, queries, keys]."""
    shape, queries_per_kv_head = query.shape, query.shape[1] // key.shape[1]
    is_fused = should_use_fused_attention(query) and not layer.softcap
    if queries_per_kv_head > 1:  # as more queries of one head, which every fused kernel accepts
        query = query.reshape(*key.shape[:2], -1, shape[-1])
        bias = bias if shape[2] == 1 else bias.repeat(1, 1, queries_per_kv_head, 1)
    if not is_fused:
        scores = layer.cap_scores(query.float() * layer.scale @ key.float().mT) + bias
        return (scores.softmax(-1) @ value.float()).reshape(shape)
    query, key, value = (tensor.to(bias.dtype) for tensor in (query, key, value))
    return scaled_dot_product_attention(query, key, value, bias, scale=layer.scale).reshape(shape)


type Segment = tuple[Tensor, Tensor, Tensor]
"""Keys and values [copies, kv_heads, length, head_dim], and their bias.

The bias is [batch, kv_heads, tokens, length]. Each copy is read by batch / copies consecutive
sequences. `batch` and `kv_heads` may be 1, and are then broadcast.
"""


def compute_segmented_attention(
    layer: AttentionLayer, query: Tensor, segments: Sequence[Segment]
) -> Tensor:
    """Attend to all `segments` in one softmax, without copying them. The last has every kv head."""
    batch_size, _, token_count, head_dim = query.shape
    if token_count > MAX_QUERY_BLOCK:
        blocks = []
        for start in range(0, token_count, MAX_QUERY_BLOCK):
            rows = slice(start, start + MAX_QUERY_BLOCK)
            block_segments = [(keys, values, bias[:, :, rows]) for keys, values, bias in segments]
            blocks.append(compute_segmented_attention(layer, query[:, :, rows], block_segments))
        return torch.cat(blocks, 2)
    kv_head_count = segments[-1][0].shape[1]
    queries = (query.float() * layer.scale).reshape(batch_size, kv_head_count, -1, head_dim)
    scores = []
    for keys, _, bias in segments:
        products = layer.cap_scores(_multiply_shared(queries, keys.mT))
        scores.append(products.unflatten(2, (-1, token_count)) + bias.unsqueeze(2))
    weights = torch.cat(scores, -1).softmax(-1).flatten(2, 3)
    weights_by_segment = weights.split([each.shape[-1] for each in scores], -1)
    outputs = map(_multiply_shared, weights_by_segment, [values for _, values, _ in segments])
    return reduce(torch.add, outputs).reshape(query.shape)


def _multiply_shared(rows: Tensor, matrices: Tensor) -> Tensor:
    """Return rows [batch, kv_heads, m, k] @ matrices [copies, kv_heads or 1, k, n], in float32."""
    (batch_size, _, row_count, _), matrices = rows.shape, matrices.float()
    if matrices.shape[:2] == (1, 1):
        return rows @ matrices[0, 0]
    if len(matrices) == batch_size:
        return rows @ matrices
    rows = rows.unflatten(0, (len(matrices), -1)).transpose(1, 2).flatten(2, 3)
    return (rows @ matrices).unflatten(2, (-1, row_count)).transpose(1, 2).flatten(0, 1)


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = scaling or query.shape[-1] ** -0.5
    layer = AttentionLayer(module.layer_idx, scale, sliding_window, softcap)
    return attend(layer, query, key, value).transpose(1, 2), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _dispatch_attention)


class GPTNeoBackbone(nn.Module):
    """Runs GPT-Neo's layers, which do not support transformers' attention interface."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model, model.config

    def get_input_embeddings(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def forward(
        self, inputs_embeds: Tensor, position_ids: Tensor, attend: Attend, use_cache: bool
    ) -> SimpleNamespace:
        hidden_states = inputs_embeds + self.model.wpe(position_ids)
        for index, block in enumerate(self.model.h):
            attention, normalized = block.attn.attention, block.ln_1(hidden_states)
            query, key, value = (
                projection(normalized).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
                for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            window = self.config.window_size if attention.attention_type == "local" else None
            outputs = attend(AttentionLayer(index, 1.0, window), query, key, value)
            hidden_states = hidden_states + attention.out_proj(outputs.transpose(1, 2).flatten(2))
            hidden_states = hidden_states + block.mlp(block.ln_2(hidden_states))
        return SimpleNamespace(last_hidden_state=self.model.ln_f(hidden_states))
