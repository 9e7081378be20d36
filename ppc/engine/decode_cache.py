"""A static KV cache for decoding several samples after each of several prefixes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ppc.engine.attention import (
    AttentionLayer,
    AttentionMask,
    Segment,
    compute_attention,
    compute_segmented_attention,
)
from ppc.engine.backend import copy_from_host, should_share_prefixes
from ppc.engine.cuda_graph import CapturedStep, is_capture_enabled, list_tensors, round_up_length
from ppc.engine.model import Model
from ppc.engine.prefix_cache import PackedKV, PrefixCache, build_packed_mask, unpack_segment

PADDING_POSITION = 2**30  # after every query, so the causal mask hides it
MAX_IN_PLACE_QUERIES = 64  # over all heads; more queries amortize the unpacking of a layer


@dataclass(frozen=True)
class DecodeShape:
    prefix_count: int
    samples_per_prefix: int
    prefix_length: int  # of the dense keys
    token_capacity: int  # after the prefix
    packed_sizes: tuple[tuple[int, int], ...] = ()  # each PackedKV's slots, and its longest head

    @classmethod
    def from_prefixes(
        cls, prefixes: Sequence[PrefixCache], samples_per_prefix: int, token_capacity: int
    ) -> "DecodeShape":
        pad = partial(round_up_length, device=prefixes[0].keys.device)
        length = pad(max(prefix.keys.shape[2] for prefix in prefixes))
        packed_sizes = tuple(
            (pad(len(packed.keys)), pad(int(packed.lengths.max())))
            for packed in _list_packed(prefixes)
        )
        return cls(len(prefixes), samples_per_prefix, length, pad(token_capacity), packed_sizes)


def _list_packed(prefixes: Sequence[PrefixCache]) -> list[PackedKV]:
    return list(dict.fromkeys(prefix.packed for prefix in prefixes if prefix.packed))


class _PackedReader:
    """One PackedKV in a DecodeCache. Every sequence reads it, and those of other prompts mask it.

    A graph needs fixed addresses and shapes, so it reads a copy, and unpacks layers to one length.
    """

    def __init__(self, model: Model, shape: DecodeShape, slot_count: int, length: int) -> None:
        (layer_count, kv_head_count, head_dim), device = model.cache_shape, model.device
        self._is_static, self._layer_lengths = is_capture_enabled(device), [length] * layer_count
        self._end_positions = torch.empty(shape.prefix_count, 1, 1, dtype=torch.long, device=device)
        if self._is_static:
            keys, values = torch.empty(2, slot_count, head_dim, device=device)
            lengths = self._end_positions.new_empty(layer_count, kv_head_count)
            self._packed = PackedKV(keys, values, keys.new_empty(slot_count), lengths)

    def load(self, packed: PackedKV, prefixes: Sequence[PrefixCache]) -> None:
        for end_position, prefix in zip(self._end_positions, prefixes, strict=True):
            end = prefix.next_position - prefix.suffix_length
            end_position.fill_(end if prefix.packed is packed else 2 * PADDING_POSITION)
        if self._is_static:
            for buffer, tensor in zip(
                list_tensors(self._packed), list_tensors(packed), strict=True
            ):
                buffer.zero_()[: len(tensor)] = tensor
            return
        lengths = packed.lengths.to(packed.keys.device)
        self._packed, self._layer_lengths = packed, lengths.amax(1).tolist()
        heads = torch.arange(lengths.shape[1], device=lengths.device)
        slot_heads = heads.repeat(len(lengths)).repeat_interleave(lengths.flatten())
        sizes = lengths.sum(1).tolist()
        self._layer_views = list(
            zip(
                packed.keys[None, None].split(sizes, 2),
                packed.values[None, None].split(sizes, 2),
                packed.biases.split(sizes),
                (slot_heads == heads[:, None, None]).split(sizes, 2),
                strict=True,
            )
        )

    def set_queries(self, positions: Tensor) -> None:
        """Prepare `read_layer` for queries at `positions` [prefixes, samples, tokens]."""
        offsets = (positions - self._end_positions).flatten(0, 1)
        self._mask = build_packed_mask(offsets, max(self._layer_lengths))
        self._own_prompt_bias = torch.where(offsets >= 0, 0.0, -torch.inf)[:, None, :, None]

    def read_layer(self, layer: AttentionLayer, query_count: int) -> Segment:
        if self._is_static or layer.sliding_window or query_count > MAX_IN_PLACE_QUERIES:
            return unpack_segment(self._packed, layer, self._layer_lengths[layer.index], self._mask)
        # Scoring all of the layer's slots, and masking those of other heads, copies nothing.
        keys, values, biases, is_own_head = self._layer_views[layer.index]
        return keys, values, (biases + self._own_prompt_bias).where(is_own_head, -torch.inf)


class DecodeCache:
    """Fixed buffers that are indexed by tensors, so that `append` can be captured.

    Sequences are ordered by prefix and then by sample. The samples of a prefix either share one
    copy of its dense keys, or each begin their own buffer with them. Packed keys are always shared.
    """

    def __init__(self, model: Model, shape: DecodeShape) -> None:
        self.shape, device = shape, model.device
        layer_count, kv_head_count, head_dim = model.cache_shape
        prefix_count, sample_count = shape.prefix_count, shape.samples_per_prefix
        duplicated_tokens = prefix_count * (sample_count - 1) * shape.prefix_length
        duplicated_bytes = duplicated_tokens * model.cache_bytes_per_token
        self._is_shared = should_share_prefixes(device, duplicated_bytes)
        self._is_static = is_capture_enabled(device)
        self._first_index = 0 if self._is_shared else shape.prefix_length
        self._readers = [_PackedReader(model, shape, *size) for size in shape.packed_sizes]
        self._dtype = torch.float32 if self._is_shared or self._readers else model.attention_dtype

        def allocate(*batch_shape: int, length: int) -> tuple[Tensor, Tensor]:
            size = 2, layer_count, *batch_shape, kv_head_count, length, head_dim
            positions = torch.empty(*batch_shape, length, dtype=torch.long, device=device)
            return torch.empty(size, dtype=self._dtype, device=device), positions

        length = self._first_index + shape.token_capacity
        self._kv, self._key_positions = allocate(prefix_count, sample_count, length=length)
        self._prefix_kv, self._prefix_positions = (
            allocate(prefix_count, 1, length=shape.prefix_length)
            if self._is_shared
            else (self._kv, self._key_positions)
        )
        self._write_index = self._key_positions.new_empty(1)
        self._next_positions = self._key_positions.new_empty(prefix_count, sample_count, 1)
        size = prefix_count, sample_count, model.hidden_size
        self.hidden_states = torch.empty(size, device=device)  # each predicts the next token

    @property
    def mutable_state(self) -> list[Tensor]:
        """The tensors to restore before an `append` is repeated."""
        return [self._write_index, self._next_positions, self.hidden_states]

    def load(self, prefixes: Sequence[PrefixCache]) -> None:
        """Start every sequence again from its prefix."""
        self._prefix_kv.zero_()  # a masked NaN would still spread
        if self._is_static and self._is_shared:
            self._kv.zero_()
        self._key_positions.fill_(PADDING_POSITION)
        self._prefix_positions.fill_(PADDING_POSITION)
        for index, prefix in enumerate(prefixes):
            end, length = prefix.next_position, prefix.keys.shape[2]
            self._prefix_kv[0, :, index, :, :, :length] = prefix.keys[:, None]
            self._prefix_kv[1, :, index, :, :, :length] = prefix.values[:, None]
            self._prefix_positions[index, :, :length] = end + prefix.compute_dense_offsets()
            self._next_positions[index].fill_(end)
            self.hidden_states[index] = prefix.last_hidden
        for reader, packed in zip(self._readers, _list_packed(prefixes), strict=True):
            reader.load(packed, prefixes)
        self._write_index.fill_(self._first_index)
        self._length = self._first_index

    @torch.no_grad()
    def append(self, model: Model, token_ids: Tensor, lengths: Tensor | None = None) -> None:
        """Append `token_ids` [prefixes, samples, tokens], and update `hidden_states`.

        With `lengths` [prefixes, samples, 1], each sequence's later tokens are padding.
        """
        token_count = token_ids.shape[2]
        offsets = torch.arange(token_count, device=token_ids.device)
        position_ids = positions = self._next_positions + offsets
        if lengths is not None:  # padding attends to itself, so that its softmax is not NaN
            position_ids = positions.where(offsets < lengths, 0)
            positions = positions.where(offsets < lengths, PADDING_POSITION)
        for reader in self._readers:
            reader.set_queries(positions)
        indices = self._write_index + offsets
        self._key_positions.index_copy_(2, indices, positions)
        # Without a graph, attention can skip the part of the buffer that is not written yet.
        self._length = self._kv.shape[-2] if self._is_static else self._length + token_count
        key_positions = self._key_positions[..., : self._length]
        if self._is_shared:
            shared_positions = self._prefix_positions.expand(*token_ids.shape[:2], -1)
            key_positions = torch.cat([shared_positions, key_positions], 2)
        distances = (positions[..., None] - key_positions[:, :, None]).flatten(0, 1)[:, None]
        attend = partial(self._attend, indices, AttentionMask(distances, self._dtype))
        embeddings = model.embed_tokens(token_ids.flatten(0, 1))
        hidden_states = model.compute_hidden_states(embeddings, position_ids.flatten(0, 1), attend)
        hidden_states = hidden_states.unflatten(0, token_ids.shape[:2])
        if lengths is None:
            self.hidden_states.copy_(hidden_states[:, :, -1])
        else:
            last = hidden_states.take_along_dim((lengths - 1).clamp(min=0)[..., None], 2)[:, :, 0]
            self.hidden_states.copy_(last.where(lengths > 0, self.hidden_states))
        self._next_positions += token_count if lengths is None else lengths
        self._write_index += token_count

    def _attend(
        self,
        indices: Tensor,
        mask: AttentionMask,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        keys, values = self._kv[:, layer.index].flatten(1, 2)
        keys.index_copy_(2, indices, key.to(self._dtype))
        values.index_copy_(2, indices, value.to(self._dtype))
        keys, values = keys[:, :, : self._length], values[:, :, : self._length]
        bias, query_count = mask.get_bias(layer), math.prod(query.shape[:3])
        segments = [reader.read_layer(layer, query_count) for reader in self._readers]
        if self._is_shared:
            prefix_keys, prefix_values = self._prefix_kv[:, layer.index, :, 0]
            prefix_bias, bias = bias.tensor_split([self.shape.prefix_length], -1)
            segments.append((prefix_keys, prefix_values, prefix_bias))
        if not segments:
            return compute_attention(layer, query, keys, values, bias)
        return compute_segmented_attention(layer, query, [*segments, (keys, values, bias)])

    def extract_prefix(self, index: int, prefix: PrefixCache, token_count: int) -> PrefixCache:
        """Return `prefix` with the first `token_count` tokens of the sequence that follows it."""
        keys, values = self._kv[:, :, index, 0].narrow(3, self._first_index, token_count)
        return prefix.append_tokens(keys, values, self.hidden_states[index, 0].clone())


class _PrefillRunner:
    """The buffers and the graph for one shape of `extend_prefixes`."""

    def __init__(self, model: Model, shape: DecodeShape) -> None:
        self.cache = DecodeCache(model, shape)
        size = shape.prefix_count, 1, 1 + shape.token_capacity
        self.inputs = torch.empty(size, dtype=torch.long, device=model.device)  # a length, then ids
        self.step = CapturedStep[None](model.device, self.cache.mutable_state)


def extend_prefixes(
    model: Model, prefixes: Sequence[PrefixCache], token_ids: Sequence[list[int]]
) -> list[PrefixCache]:
    """Return each prefix followed by its own tokens, from one forward pass."""
    if not any(token_ids):
        return list(prefixes)
    shape = DecodeShape.from_prefixes(prefixes, 1, max(map(len, token_ids)))
    with model.graph_cache.acquire(
        shape, partial(_PrefillRunner, model, shape), model.device
    ) as runner:
        rows = [[len(ids), *ids, *[0] * (shape.token_capacity - len(ids))] for ids in token_ids]
        copy_from_host(runner.inputs, torch.tensor(rows)[:, None])
        runner.cache.load(prefixes)
        lengths, padded_ids = runner.inputs.tensor_split([1], 2)
        runner.step.run(partial(runner.cache.append, model, padded_ids, lengths))
        token_counts = map(len, token_ids)
        return list(map(runner.cache.extract_prefix, range(len(rows)), prefixes, token_counts))
