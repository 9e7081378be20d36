"""The KV cache of a prompt, and one differentiable forward pass of known tokens after it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from ppc.engine.attention import (
    AttentionLayer,
    AttentionMask,
    Segment,
    compute_attention,
    compute_segmented_attention,
)
from ppc.engine.model import Model


@dataclass(frozen=True, eq=False)
class PackedKV:
    """Keys and values whose count differs by head, ordered by layer, head and position."""

    keys: Tensor  # [slots, head_dim], float32
    values: Tensor
    biases: Tensor  # [slots]; added to the attention score, after any softcap
    lengths: Tensor  # [layers, kv_heads], integer, on any device; the slot count of each head

    def unpack_layer(self, index: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return keys and values [kv_heads, length, head_dim], and biases [kv_heads, length].

        Each head is left-padded to `length` with arbitrary slots, whose bias is -inf.
        """
        lengths = self.lengths.to(self.keys.device)
        ends = lengths.flatten().cumsum(0).view_as(lengths)[index, :, None]
        distances = torch.arange(length, 0, -1, device=ends.device)
        slots = (ends - distances).clamp(min=0)
        biases = self.biases[slots].masked_fill(distances > lengths[index, :, None], -torch.inf)
        return embedding(slots, self.keys), embedding(slots, self.values), biases


@dataclass(frozen=True, eq=False)
class PrefixCache:
    """The immutable state of a model after a hard or soft prompt.

    With `packed`, the order is: the dense keys of the chat template, the packed slots, and the
    dense keys of `suffix_length` tokens. For a sliding window, the columns of `unpack_layer` count
    as the positions just before `next_position`.
    """

    keys: Tensor  # [layers, kv_heads, dense length, head_dim], float32
    values: Tensor
    next_position: int
    last_hidden: Tensor  # [hidden_size]; predicts the first token
    packed: PackedKV | None = None
    suffix_length: int = 0  # the number of dense keys after `packed`

    @property
    def length(self) -> int:
        """The key count of the longest head."""
        return self.keys.shape[2] + self.packed_length

    @property
    def packed_length(self) -> int:
        return int(self.packed.lengths.max()) if self.packed else 0

    def compute_dense_offsets(self) -> Tensor:
        """Return the position of each dense key, relative to `next_position`."""
        offsets = torch.arange(-self.keys.shape[2], 0, device=self.keys.device)
        return offsets - self.packed_length * (offsets < -self.suffix_length)

    def unpack_layer(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return keys and values [kv_heads, self.length, head_dim], and biases without head_dim.

        A head's padding, whose bias is -inf, lies between the template and its packed slots.
        """
        keys, values = self.keys[index], self.values[index]
        dense = keys, values, keys.new_zeros(keys.shape[:2])
        if not self.packed:
            return dense
        start = keys.shape[1] - self.suffix_length
        pairs = zip(dense, self.packed.unpack_layer(index, self.packed_length), strict=True)
        keys, values, biases = (
            torch.cat([outer[:, :start], inner, outer[:, start:]], 1) for outer, inner in pairs
        )
        return keys, values, biases

    def append_tokens(self, keys: Tensor, values: Tensor, last_hidden: Tensor) -> "PrefixCache":
        """Return this prefix followed by `keys` and `values`. `packed` is shared, not copied."""
        count = keys.shape[2]
        keys, values = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        suffix_length = self.suffix_length + count if self.packed else 0
        position = self.next_position + count
        return PrefixCache(keys, values, position, last_hidden, self.packed, suffix_length)

    def remove_tokens(self, count: int) -> "PrefixCache":
        """Return this prefix without its last `count` tokens. `last_hidden` becomes stale."""
        end = self.keys.shape[2] - count
        keys, values = self.keys[:, :, :end], self.values[:, :, :end]
        suffix_length = self.suffix_length - count if self.packed else 0
        position = self.next_position - count
        return PrefixCache(keys, values, position, self.last_hidden, self.packed, suffix_length)


@dataclass(frozen=True, eq=False)
class ForwardOutput:
    """Each list has one [batch, heads, tokens, head_dim] tensor per layer, in the layer's dtype."""

    hidden_states: Tensor  # [batch, tokens, hidden_size]
    queries: list[Tensor]  # not yet multiplied by AttentionLayer.scale
    keys: list[Tensor]
    values: list[Tensor]


def build_packed_mask(offsets: Tensor, length: int) -> AttentionMask:
    """Mask `length` unpacked slots, for queries at `offsets` [batch, tokens] after their end."""
    distances = offsets[:, None, :, None] + torch.arange(length, 0, -1, device=offsets.device)
    return AttentionMask(distances, torch.float32)


def unpack_segment(
    packed: PackedKV, layer: AttentionLayer, length: int, mask: AttentionMask
) -> Segment:
    """Return one layer of `packed`, padded to `length`, as a copy that the whole batch reads."""
    keys, values, biases = packed.unpack_layer(layer.index, length)
    bias = mask.get_bias(layer)
    return keys[None], values[None], bias[..., bias.shape[-1] - length :] + biases[:, None]


def run_forward(
    model: Model,
    prefix: PrefixCache | None,
    embeddings: Tensor,
    position_offsets: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> ForwardOutput:
    """Run `embeddings` [batch, tokens, hidden_size] after a prefix that the batch shares.

    `position_offsets` [tokens] or [batch, tokens] are positions after the prefix, 0, 1, ... by
    default. A token attends to the tokens whose offset is not greater than its own and, to pack
    several sequences into one, for which `attention_mask` [tokens, tokens] is true.
    """
    batch_size, token_count, _ = embeddings.shape
    if position_offsets is None:
        position_offsets = torch.arange(token_count, device=model.device)
    offsets = key_offsets = position_offsets.view(-1, token_count)
    if prefix:
        prefix_offsets = prefix.compute_dense_offsets()
        key_offsets = torch.cat([prefix_offsets.expand(len(offsets), -1), offsets], 1)
        cached = [
            tensor.to(model.attention_dtype).unbind() for tensor in (prefix.keys, prefix.values)
        ]
    distances = offsets[:, None, :, None] - key_offsets[:, None, None]
    if attention_mask is not None:
        padding = key_offsets.shape[1] - token_count, 0
        distances = distances.where(pad(attention_mask, padding, value=True), -1)
    mask = AttentionMask(distances, model.attention_dtype)
    if packed := prefix and prefix.packed:
        layer_lengths = packed.lengths.amax(1).tolist()
        packed_mask = build_packed_mask(offsets + prefix.suffix_length, max(layer_lengths))
    queries, keys, values = [], [], []

    def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries.append(query)
        keys.append(key)
        values.append(value)
        if prefix:
            key, value = (
                torch.cat([states[layer.index].expand(batch_size, -1, -1, -1), new_states], 2)
                for states, new_states in zip(cached, (key, value), strict=True)
            )
        if not packed:
            return compute_attention(layer, query, key, value, mask.get_bias(layer))
        segment = unpack_segment(packed, layer, layer_lengths[layer.index], packed_mask)
        dense_segment = key, value, mask.get_bias(layer)
        return compute_segmented_attention(layer, query, [segment, dense_segment])

    positions = offsets + (prefix.next_position if prefix else 0)
    hidden_states = model.compute_hidden_states(embeddings, positions, attend)
    return ForwardOutput(hidden_states, queries, keys, values)


@torch.no_grad()
def extend_prefix(model: Model, prefix: PrefixCache | None, embeddings: Tensor) -> PrefixCache:
    """Return the cache of `prefix`, if any, followed by `embeddings` [tokens, hidden_size]."""
    if prefix and not len(embeddings):
        return prefix
    output = run_forward(model, prefix, embeddings[None])
    keys, values = torch.cat(output.keys).float(), torch.cat(output.values).float()
    last_hidden = output.hidden_states[0, -1].clone()  # a view would keep every token's state
    if prefix:
        return prefix.append_tokens(keys, values, last_hidden)
    return PrefixCache(keys, values, len(embeddings), last_hidden)


def prefill_prompt(model: Model, prompt: Tensor | Sequence[int] = ()) -> PrefixCache:
    """Prefill a prompt's embeddings or token ids, after the chat template's prefix if there is one.

    The empty prompt is that prefix alone, or BOS for a base model. The result for token ids is
    shared through `model.cache`, which may free it, so pass it to a step function as an argument.
    """
    if isinstance(prompt, Tensor) and prompt.is_floating_point() and len(prompt):
        embeddings = torch.cat([model.embed_tokens(model.template_prefix_ids), prompt])
        return extend_prefix(model, None, embeddings)
    token_ids = [*model.template_prefix_ids, *map(int, prompt)] or [model.bos_token_id]
    return model.cache.get_or_compute(
        ("prefill", *token_ids), lambda: extend_prefix(model, None, model.embed_tokens(token_ids))
    )
