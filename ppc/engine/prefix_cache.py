"""The KV cache of a prompt, and one differentiable forward pass of known tokens after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppc.engine.attention import AttentionLayer, AttentionMask, compute_attention
from ppc.engine.model import Model


@dataclass(frozen=True, eq=False)
class PrefixCache:
    """The immutable state of a model after a hard or soft prompt.

    For a sliding window, its keys count as the positions just before `next_position`.
    """

    keys: Tensor  # [layers, kv_heads, length, head_dim], float32
    values: Tensor
    next_position: int
    last_hidden: Tensor  # [hidden_size]; predicts the first token

    @property
    def length(self) -> int:
        return self.keys.shape[2]


@dataclass(frozen=True, eq=False)
class ForwardOutput:
    """Each list has one [batch, heads, tokens, head_dim] tensor per layer, in the layer's dtype."""

    hidden_states: Tensor  # [batch, tokens, hidden_size]
    queries: list[Tensor]  # not yet multiplied by AttentionLayer.scale
    keys: list[Tensor]
    values: list[Tensor]


def run_forward(
    model: Model,
    prefix: PrefixCache | None,
    embeddings: Tensor,
    position_offsets: Tensor | None = None,
    attention_mask: Tensor | None = None,
    start_position: Tensor | None = None,
) -> ForwardOutput:
    """Run `embeddings` [batch, tokens, hidden_size] after a prefix that the batch shares.

    `position_offsets` [tokens] or [batch, tokens] are positions after the prefix, 0, 1, ... by
    default. A token attends to the tokens whose offset is not greater than its own and, to pack
    several sequences into one, for which `attention_mask` [tokens, tokens] is true.
    `start_position` replaces `prefix.next_position`, so that one graph serves every prompt.
    """
    batch_size, token_count, _ = embeddings.shape
    if position_offsets is None:
        position_offsets = torch.arange(token_count, device=model.device)
    offsets = key_offsets = position_offsets.view(-1, token_count)
    if prefix:
        prefix_offsets = torch.arange(-prefix.length, 0, device=model.device)
        key_offsets = torch.cat([prefix_offsets.expand(len(offsets), -1), offsets], 1)
        cached = [
            tensor.to(model.attention_dtype).unbind() for tensor in (prefix.keys, prefix.values)
        ]
    distances = offsets[:, None, :, None] - key_offsets[:, None, None]
    if attention_mask is not None:
        distances = distances.where(
            pad(attention_mask, (prefix.length if prefix else 0, 0), value=True), -1
        )
    mask = AttentionMask(distances, model.attention_dtype)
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
        return compute_attention(layer, query, key, value, mask.get_bias(layer))

    start = (prefix.next_position if prefix else 0) if start_position is None else start_position
    hidden_states = model.compute_hidden_states(embeddings, offsets + start, attend)
    return ForwardOutput(hidden_states, queries, keys, values)


@torch.no_grad()
def extend_prefix(model: Model, prefix: PrefixCache | None, embeddings: Tensor) -> PrefixCache:
    """Return the cache of `prefix`, if any, followed by `embeddings` [tokens, hidden_size]."""
    if prefix and not len(embeddings):
        return prefix
    output = run_forward(model, prefix, embeddings[None])
    keys, values = torch.cat(output.keys).float(), torch.cat(output.values).float()
    next_position = len(embeddings)
    if prefix:
        keys, values = torch.cat([prefix.keys, keys], 2), torch.cat([prefix.values, values], 2)
        next_position += prefix.next_position
    return PrefixCache(keys, values, next_position, output.hidden_states[0, -1])


_empty_prompts: WeakKeyDictionary[Model, PrefixCache] = WeakKeyDictionary()


def prefill_prompt(model: Model, prompt: Tensor | Sequence[int] = ()) -> PrefixCache:
    """Prefill a prompt's embeddings or token ids, after the chat template's prefix if there is one.

    The empty prompt is that prefix alone, or BOS for a base model.
    """
    if len(prompt) == 0:
        if model not in _empty_prompts:
            embeddings = model.embed_tokens(model.template_prefix_ids or [model.bos_token_id])
            _empty_prompts[model] = extend_prefix(model, None, embeddings)
        return _empty_prompts[model]
    if not (isinstance(prompt, Tensor) and prompt.is_floating_point()):
        prompt = model.embed_tokens(prompt)
    embeddings = torch.cat([model.embed_tokens(model.template_prefix_ids), prompt])
    return extend_prefix(model, None, embeddings)
