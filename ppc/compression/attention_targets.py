"""Record what each attention head reads from the hard prompt, as targets for the deep form."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ppc.compression.augmentation import spread_positions
from ppc.compression.dataset import split_microbatches
from ppc.compression.presets import RECORDED_TOKEN_COST
from ppc.engine import Model, PrefixCache
from ppc.engine.attention import AttentionLayer, apply_softcap
from ppc.progress import Task

MASKED_LOGSUMEXP = 1e4  # leaves no attention weight for a prompt outside the sliding window


@dataclass(frozen=True)
class AttentionTargets:
    """Queries along some text. `heads` are the key-value heads of all layers, layer by layer."""

    queries: Tensor  # [heads, queries, head_dim], already scaled
    local_outputs: Tensor  # the attention output over the text alone
    local_logsumexp: Tensor  # [heads, queries], of the scores over the text alone
    output_deltas: Tensor  # the hard prompt's change to the output

    def split(self, query_count: int) -> list["AttentionTargets"]:
        return list(map(AttentionTargets, *(t.split(query_count, 1) for t in vars(self).values())))

    @classmethod
    def concatenate(cls, parts: Sequence["AttentionTargets"]) -> "AttentionTargets":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(torch.cat(column, 1) for column in columns))

    def compute_scores(self, keys: Tensor, softcap: float | None) -> Tensor:
        return apply_softcap(keys @ self.queries.mT, softcap)

    def compute_weights(self, scores: Tensor) -> Tensor:
        """Normalize `scores` [heads, keys, queries] together with the scores over the text."""
        return torch.cat([scores, self.local_logsumexp[:, None]], 1).softmax(1)[:, :-1]

    def compute_errors(self, weights: Tensor, values: Tensor) -> Tensor:
        """Return the student's attention outputs minus the teacher's."""
        errors = torch.baddbmm(self.output_deltas, weights.mT, values, beta=-1)
        return errors.addcmul_(weights.sum(1)[..., None], self.local_outputs, value=-1)


@dataclass(frozen=True)
class NormalizedAttentionTargets:
    targets: AttentionTargets  # in random order, and divided by `output_scales`
    output_scales: Tensor  # [heads, 1, 1]: the standard deviation of each head's output
    key_importance: Tensor  # [heads, prompt tokens]: the sum of squared attention weights
    token_indices: Tensor  # [queries]: each one's token, counting through the recorded sequences


class _LastLayerRecordedError(Exception):
    """Ends a forward pass before the last MLP, whose output no target depends on."""


def record_attention_targets(
    model: Model,
    prefix: PrefixCache,
    groups: Sequence[Tensor],
    horizon: int,
    generator: torch.Generator,
    scales: Tensor | None = None,
) -> Task[NormalizedAttentionTargets]:
    """Run `groups` of [batch, tokens] ids after the hard prompt, at positions up to `horizon`."""
    layer_count, kv_head_count, _, head_dim = prefix.keys.shape
    queries_per_kv_head = model.backbone.config.num_attention_heads // kv_head_count
    batches = [
        batch
        for ids in groups
        for batch in zip(
            *map(split_microbatches, (ids, spread_positions(ids, horizon))), strict=True
        )
    ]
    sizes = [queries_per_kv_head * token_ids.numel() for token_ids, _ in batches]
    destinations = torch.randperm(sum(sizes), generator=generator).to(model.device)
    shape = layer_count, kv_head_count, sum(sizes), head_dim
    buffers = list(map(prefix.keys.new_empty, (shape, shape, shape[:3], shape)))
    key_importance = prefix.keys.new_zeros(prefix.keys.shape[:3])

    def run_pass(token_ids: Tensor, offsets: Tensor, indices: Tensor) -> None:
        def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            targets, importance = _compute_layer_targets(layer, prefix, offsets, query, key, value)
            key_importance[layer.index] += importance
            for buffer, tensor in zip(buffers, vars(targets).values(), strict=True):
                buffer[layer.index].index_copy_(1, indices, tensor)
            if layer.index == layer_count - 1:
                raise _LastLayerRecordedError
            outputs = (targets.local_outputs + targets.output_deltas).to(query.dtype)
            return outputs.unflatten(1, (len(query), -1)).transpose(0, 1).reshape(query.shape)

        with suppress(_LastLayerRecordedError):
            positions = offsets + prefix.next_position
            model.compute_hidden_states(model.embed_tokens(token_ids), positions, attend)

    for (token_ids, offsets), indices in zip(batches, destinations.split(sizes), strict=True):
        run_pass(token_ids, offsets, indices)
        yield RECORDED_TOKEN_COST * token_ids.numel()
    targets = AttentionTargets(*(buffer.flatten(0, 1) for buffer in buffers))
    if scales is None:
        outputs = targets.local_outputs + targets.output_deltas
        scales = (
            outputs.sub_(outputs.mean(1, keepdim=True)).square_().mean((1, 2), True).sqrt() + 1e-6
        )
    targets.local_outputs.div_(scales)
    targets.output_deltas.div_(scales)
    lengths = [len(row) for token_ids, _ in batches for row in token_ids]
    rows = torch.arange(sum(lengths), device=model.device).split(lengths)
    token_indices = torch.cat([row.repeat(queries_per_kv_head) for row in rows])
    token_indices = token_indices[destinations.argsort()]
    return NormalizedAttentionTargets(targets, scales, key_importance.flatten(0, 1), token_indices)


def _compute_layer_targets(
    layer: AttentionLayer,
    prefix: PrefixCache,
    offsets: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
) -> tuple[AttentionTargets, Tensor]:
    """Return one layer's targets, and the importance of each of the prompt's keys."""
    # [batch, kv_heads, queries_per_kv_head, tokens, head_dim]
    queries = (queries.float() * layer.scale).unflatten(1, (keys.shape[1], -1))
    offsets = offsets[:, None, None]
    query_offsets = offsets.expand(-1, 1, queries.shape[2], -1).flatten()
    scores = layer.cap_scores(queries @ keys.float()[:, :, None].mT)
    scores += layer.build_bias(offsets[..., None] - offsets[..., None, :])
    weights = scores.softmax(-1)
    logsumexp = scores.amax(-1) - weights.amax(-1).log()
    if layer.sliding_window:
        logsumexp.masked_fill_(offsets >= layer.sliding_window - 1, MASKED_LOGSUMEXP)
    tensors = queries, weights @ values.float()[:, :, None], logsumexp
    queries, outputs, logsumexp = (tensor.transpose(0, 1).flatten(1, 3) for tensor in tensors)
    local = AttentionTargets(queries, outputs, logsumexp, outputs)
    scores = local.compute_scores(prefix.keys[layer.index], layer.softcap)
    if layer.sliding_window:
        key_distances = torch.arange(prefix.length, 0, -1, device=offsets.device)[:, None]
        scores += layer.build_bias(query_offsets + key_distances)
    weights = local.compute_weights(scores)
    deltas = weights.mT @ prefix.values[layer.index] - weights.sum(1)[..., None] * outputs
    return AttentionTargets(queries, outputs, logsumexp, deltas), weights.square().sum(2)
