"""Record what each attention head reads from the hard prompt, as targets for its keys and values.

`heads` are the key-value heads of all layers, layer by layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from ppc.compression.sensitivity import get_sensitivities
from ppc.compression.sequences import Row, TokenBatch, get_tokens_per_pass, group_rows
from ppc.compression.teacher import Teacher
from ppc.engine import PrefixCache
from ppc.engine.attention import AttentionLayer
from ppc.progress import checkpoint

MASKED_LOGSUMEXP = 1e4  # leaves no attention weight for a prompt outside the sliding window
MAX_QUERY_COUNT = 12_288  # for each head; this bounds the memory of a long prompt's recording
SEGMENT_LENGTH = 16  # tokens between two position gaps


@dataclass(frozen=True)
class AttentionTargets:
    """Queries along some text, and what they read. Each tensor is [heads, queries, features]."""

    queries: Tensor  # already scaled
    local_outputs: Tensor  # the attention output over the text alone
    local_logsumexp: Tensor  # of the scores over the text alone; one feature
    outputs: Tensor  # the attention output over the hard prompt and the text

    def select(self, heads: Tensor, start: int, count: int) -> "AttentionTargets":
        tensors = vars(self).values()
        return AttentionTargets(*(tensor[heads, start : start + count] for tensor in tensors))

    def attend(self, scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and outputs of `scores` [heads, queries, keys] before the text."""
        weights = torch.cat([scores, self.local_logsumexp], 2).softmax(2)
        weights, local_weights = weights[..., :-1], weights[..., -1:]
        return weights, torch.baddbmm(local_weights * self.local_outputs, weights, values)


@dataclass(frozen=True)
class Recording:
    """Outputs are standardized, so that one learning rate suits the values of every head."""

    targets: AttentionTargets  # in random order, each as often as its loss weight says
    output_means: Tensor  # [heads, 1, head_dim]
    output_scales: Tensor  # [heads, 1, 1]
    key_importance: Tensor  # [heads, prompt tokens]: the mean squared attention weight


def record_attention(teacher: Teacher, rows: Sequence[Row]) -> Recording:
    """Run `rows` after the hard prompt. A query head is weighted by its sensitivity."""
    sensitivities = get_sensitivities(teacher.model)
    model, prefix, random = teacher.model, teacher.prefix, teacher.create_random("positions")
    (layer_count, kv_head_count, head_dim), group_size = model.cache_shape, sensitivities.shape[1]
    groups = group_rows(rows, get_tokens_per_pass(model.device))
    batches = [TokenBatch.from_rows(each, teacher.free_length, model.device) for each in groups]
    query_count = min(group_size * sum(map(len, rows)), MAX_QUERY_COUNT)
    totals = torch.stack([batch.loss_weights.sum() for batch in batches]).cumsum(0)
    order = torch.randperm(query_count, generator=teacher.create_generator("queries"))
    destinations = order.to(model.device).tensor_split(
        (query_count * totals / totals[-1])[:-1].long().cpu()
    )
    shape = layer_count, kv_head_count
    buffers = [
        prefix.keys.new_empty(*shape, query_count, size)
        for size in (head_dim, head_dim, 1, head_dim)
    ]
    key_importance = prefix.keys.new_zeros(*shape, prefix.length)
    head_weights = (sensitivities / sensitivities.sum(1, keepdim=True)).unflatten(0, shape)

    def record_batch(batch: TokenBatch, indices: Tensor) -> None:
        offsets = spread_positions(batch.token_ids, teacher.horizon, random)

        def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            targets, weights = compute_layer_targets(layer, prefix, offsets, query, key, value)
            loss_weights = head_weights[layer.index, :, None, :, None] * batch.loss_weights[:, None]
            loss_weights = loss_weights.flatten(1)
            key_importance[layer.index] += (loss_weights[:, None] @ weights.square_())[:, 0]
            drawn = _resample(loss_weights, len(indices))[..., None]
            for buffer, tensor in zip(buffers, vars(targets).values(), strict=True):
                buffer[layer.index].index_copy_(1, indices, tensor.take_along_dim(drawn, 1))
            outputs = targets.outputs.to(query.dtype).unflatten(1, (len(query), -1))
            return outputs.transpose(0, 1).reshape(query.shape)

        embeddings = model.embed_tokens(batch.token_ids)
        model.compute_hidden_states(embeddings, offsets + prefix.next_position, attend)

    for batch, indices in zip(batches, destinations, strict=True):
        record_batch(batch, indices)
        checkpoint()
    targets = AttentionTargets(*(buffer.flatten(0, 1) for buffer in buffers))
    means = targets.outputs.mean(1, keepdim=True)
    norms = torch.linalg.vector_norm(targets.outputs.sub_(means), dim=(1, 2), keepdim=True)
    scales = norms / (query_count * head_dim) ** 0.5 + 1e-6
    targets.outputs.div_(scales)
    targets.local_outputs.sub_(means).div_(scales)
    return Recording(targets, means, scales, key_importance.flatten(0, 1) / totals[-1])


def _resample(weights: Tensor, count: int) -> Tensor:
    """Return [rows, count] indices, spaced evenly in the cumulative sum of `weights` [rows, n]."""
    cumulative = weights.cumsum(1)
    quantiles = (torch.arange(count, device=weights.device) + 0.5) / count
    return torch.searchsorted(cumulative, quantiles * cumulative[:, -1:])


def spread_positions(token_ids: Tensor, horizon: int, random: Random) -> Tensor:
    """Return position offsets for `token_ids` [batch, tokens], with gaps that can reach `horizon`.

    So short rows cover all the positions of a long generation. Most rows get narrow gaps.
    """
    offsets = torch.arange(token_ids.shape[1])
    segments = offsets // SEGMENT_LENGTH
    ratios = (torch.arange(len(token_ids)) + random.random()) / len(token_ids)
    skipped = max(horizon - len(offsets), 0) * ratios[:, None] ** 2
    return (offsets + (skipped * segments / segments[-1].clamp(min=1)).long()).to(token_ids.device)


def compute_layer_targets(
    layer: AttentionLayer,
    prefix: PrefixCache,
    offsets: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
) -> tuple[AttentionTargets, Tensor]:
    """Return one layer's targets, and their attention weights [kv_heads, queries, prefix keys]."""
    # [batch, kv_heads, query heads of each, tokens, head_dim]
    queries = (queries.float() * layer.scale).unflatten(1, (keys.shape[1], -1))
    offsets = offsets[:, None, None]
    query_offsets = offsets.expand(-1, 1, queries.shape[2], -1).reshape(-1, 1)
    scores = layer.cap_scores(queries @ keys.float()[:, :, None].mT)
    scores += layer.build_bias(offsets[..., None] - offsets[..., None, :])
    weights = scores.softmax(-1)
    logsumexp = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    if layer.sliding_window:
        logsumexp.masked_fill_(offsets[..., None] >= layer.sliding_window - 1, MASKED_LOGSUMEXP)
    tensors = queries, weights @ values.float()[:, :, None], logsumexp
    queries, outputs, logsumexp = (tensor.transpose(0, 1).flatten(1, 3) for tensor in tensors)
    prefix_keys, prefix_values, biases = prefix.unpack_layer(layer.index)
    scores = layer.cap_scores(queries @ prefix_keys.mT).add_(biases[:, None])
    if layer.sliding_window:
        key_distances = torch.arange(prefix.length, 0, -1, device=offsets.device)
        scores += layer.build_bias(query_offsets + key_distances)
    local = AttentionTargets(queries, outputs, logsumexp, outputs)
    weights, joint_outputs = local.attend(scores, prefix_values)
    return AttentionTargets(queries, outputs, logsumexp, joint_outputs), weights
