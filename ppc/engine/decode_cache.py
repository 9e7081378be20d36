"""A static KV cache for decoding several samples after each of several prefixes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ppc.engine.attention import AttentionLayer, AttentionMask, compute_attention
from ppc.engine.backend import should_share_prefixes
from ppc.engine.cuda_graph import CapturedStep, is_capture_enabled, round_up_length
from ppc.engine.model import Model
from ppc.engine.prefix_cache import PrefixCache

PADDING_POSITION = 2**30  # after every query, so the causal mask hides it


@dataclass(frozen=True)
class DecodeShape:
    prefix_count: int
    samples_per_prefix: int
    prefix_length: int
    token_capacity: int  # after the prefix

    @classmethod
    def from_prefixes(
        cls, prefixes: Sequence[PrefixCache], samples_per_prefix: int, token_capacity: int
    ) -> "DecodeShape":
        lengths = max(prefix.length for prefix in prefixes), token_capacity
        padded = (round_up_length(length, prefixes[0].keys.device) for length in lengths)
        return cls(len(prefixes), samples_per_prefix, *padded)


class DecodeCache:
    """Fixed buffers that are indexed by tensors, so that `append` can be captured.

    Sequences are ordered by prefix and then by sample. The samples of a prefix either share one
    copy of it, or each begin their own buffer with it.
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
        self._dtype = torch.float32 if self._is_shared else model.attention_dtype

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
            end, length = prefix.next_position, prefix.length
            self._prefix_kv[0, :, index, :, :, :length] = prefix.keys[:, None]
            self._prefix_kv[1, :, index, :, :, :length] = prefix.values[:, None]
            positions = torch.arange(end - length, end, device=prefix.keys.device)
            self._prefix_positions[index, :, :length] = positions
            self._next_positions[index].fill_(end)
            self.hidden_states[index] = prefix.last_hidden
        self._write_index.fill_(self._first_index)
        self._length = self._first_index

    @torch.no_grad()
    def append(self, model: Model, token_ids: Tensor, lengths: Tensor | None = None) -> None:
        """Append `token_ids` [prefixes, samples, tokens], and update `hidden_states`.

        With `lengths` [prefixes, samples, 1], each sequence's later tokens are padding.
        """
        token_count = token_ids.shape[2]
        offsets = torch.arange(token_count, device=token_ids.device)
        positions = key_positions = self._next_positions + offsets
        if lengths is not None:
            positions = positions.where(offsets < lengths, self._next_positions - 1)
            key_positions = positions.where(offsets < lengths, PADDING_POSITION)
        indices = self._write_index + offsets
        self._key_positions.index_copy_(2, indices, key_positions)
        # Without a graph, attention can skip the part of the buffer that is not written yet.
        self._length = self._kv.shape[-2] if self._is_static else self._length + token_count
        key_positions = self._key_positions[..., : self._length]
        if self._is_shared:
            shared_positions = self._prefix_positions.expand(*token_ids.shape[:2], -1)
            key_positions = torch.cat([shared_positions, key_positions], 2)
        distances = (positions[..., None] - key_positions[:, :, None]).flatten(0, 1)[:, None]
        attend = partial(self._attend, indices, AttentionMask(distances, self._dtype))
        embeddings = model.embed_tokens(token_ids.flatten(0, 1))
        hidden_states = model.compute_hidden_states(embeddings, positions.flatten(0, 1), attend)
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
        if not self._is_shared:
            return compute_attention(layer, query, keys, values, mask.get_bias(layer))

        def group_by_prefix(tensor: Tensor) -> Tensor:  # to [prefixes, kv_heads, queries, features]
            return tensor.unflatten(0, (self.shape.prefix_count, -1)).transpose(1, 2).flatten(2, 3)

        def group_by_sequence(tensor: Tensor) -> Tensor:
            tensor = tensor.unflatten(2, (self.shape.samples_per_prefix, -1))
            return tensor.transpose(1, 2).flatten(0, 1)

        prefix_keys, prefix_values = self._prefix_kv[:, layer.index, :, 0]
        queries = (query.float() * layer.scale).reshape(*keys.shape[:2], -1, keys.shape[3])
        prefix_scores = group_by_sequence(group_by_prefix(queries) @ prefix_keys.mT)
        scores = layer.cap_scores(torch.cat([prefix_scores, queries @ keys.mT], -1))
        weights = (scores.view(*query.shape[:3], -1) + mask.get_bias(layer)).softmax(-1)
        prefix_weights, weights = weights.view_as(scores).tensor_split([prefix_keys.shape[2]], -1)
        outputs = weights @ values + group_by_sequence(
            group_by_prefix(prefix_weights) @ prefix_values
        )
        return outputs.view(query.shape)

    def extract_prefix(self, index: int, prefix: PrefixCache, token_count: int) -> PrefixCache:
        """Return `prefix` with the first `token_count` tokens of the sequence that follows it."""
        new_kv = self._kv[:, :, index, 0].narrow(3, self._first_index, token_count)
        keys = torch.cat([prefix.keys, new_kv[0]], 2)
        values = torch.cat([prefix.values, new_kv[1]], 2)
        last_hidden = self.hidden_states[index, 0].clone()
        return PrefixCache(keys, values, prefix.next_position + token_count, last_hidden)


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
        runner.inputs.copy_(torch.tensor(rows)[:, None], non_blocking=True)
        runner.cache.load(prefixes)
        lengths, padded_ids = runner.inputs.tensor_split([1], 2)
        runner.step.run(partial(runner.cache.append, model, padded_ids, lengths))
        token_counts = map(len, token_ids)
        return list(map(runner.cache.extract_prefix, range(len(rows)), prefixes, token_counts))
