"""Which words of a hard prompt each soft token draws on.

A probe text runs after the hard prompt and after the soft prompt. Where a query attends to a soft
token, the same query's attention over the hard prompt shows what that token stands in for.
"""

import re

import torch
from torch import Tensor

from ppc.engine import Model, PrefixCache, prefill_prompt, run_forward
from ppc.errors import InputError
from ppc.prompting.soft_prompt import SoftPrompt

PROBE_TOKEN_COUNT = 96
WORD_PATTERN = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+(?:['’.,:-]\w+)*")

type WordWeight = tuple[int, int, float]  # the start and end character indices, and a weight


def attribute_words(model: Model, soft: SoftPrompt) -> list[list[WordWeight]]:
    """Return, for each soft token, every word of the source text with a weight of at most 1.

    The keys of a deep prompt have no order, so each head's are sorted by the position they read.
    """
    text, template_length = soft.source_text, len(model.template_prefix_ids)
    if not text or soft.chunk_count > 1:
        raise InputError("Attribution needs a source_text that fits the model's context length.")
    token_ids = model.encode_prompt(text)
    hard_prefix = prefill_prompt(model, token_ids)
    probe_length = min(PROBE_TOKEN_COUNT, model.context_length - hard_prefix.next_position)
    probe_ids = token_ids[:: -(-len(token_ids) // probe_length)]
    hard_weights, soft_weights = (
        _compute_prefix_attention(model, prefix, probe_ids)[..., template_length:]
        for prefix in (hard_prefix, soft.build_prefix_cache(model))
    )
    if not template_length:
        hard_weights[..., 0] = 0  # the first token is an attention sink, whatever its text
    affinity = soft_weights.mT @ hard_weights  # [heads, soft tokens, prompt tokens]
    if soft.form == "deep":
        peaks = (affinity.square() / (affinity.sum(1, keepdim=True) + 1e-9)).argmax(2)
        affinity = affinity.take_along_dim(peaks.argsort(stable=True)[..., None], 1)
    totals = affinity.sum(0).cpu()
    totals *= totals / (totals.sum(0) + 1e-9)  # discounts the words that every soft token reads
    encoding = model.tokenize(text, add_special_tokens=False)
    starts, ends = torch.tensor(encoding.offsets).T
    spans = [match.span() for match in WORD_PATTERN.finditer(text)] or [(0, len(text))]
    word_starts, word_ends = torch.tensor(spans).T
    overlaps = (starts[:, None] < word_ends) & (ends[:, None] > word_starts)  # [tokens, words]
    weights = (totals[:, model.bos_count :] @ overlaps.float()) / overlaps.sum(0).clamp(min=1)
    weights /= weights.amax(1, keepdim=True) + 1e-30
    return [
        [(*span, weight) for span, weight in zip(spans, row, strict=True)]
        for row in weights.tolist()
    ]


def _compute_prefix_attention(model: Model, prefix: PrefixCache, probe_ids: list[int]) -> Tensor:
    """Return the probe's attention weights on `prefix`, as [all kv heads, queries, keys]."""
    output, layer_weights = run_forward(model, prefix, model.embed_tokens([probe_ids])), []
    offsets = torch.arange(len(probe_ids), device=model.device)
    distances = offsets[:, None] - torch.arange(-prefix.length, len(offsets), device=model.device)
    for layer, queries, keys in zip(
        model.attention_layers, output.queries, output.keys, strict=True
    ):
        all_keys = torch.cat([prefix.keys[layer.index], keys[0].float()], 1)
        grouped_queries = queries[0].float().unflatten(0, (len(all_keys), -1)) * layer.scale
        scores = layer.cap_scores(grouped_queries @ all_keys[:, None].mT)
        weights = (scores + layer.build_bias(distances)).softmax(-1)
        layer_weights.append(weights[..., : prefix.length].flatten(1, 2))
    return torch.cat(layer_weights)
