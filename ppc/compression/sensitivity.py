"""How much each attention head's output affects the model's predictions."""

import json
import math
from functools import cache

import torch
from torch import Tensor

from ppc import resources
from ppc.engine import Model
from ppc.engine.attention import AttentionLayer, AttentionMask, compute_attention
from ppc.file_io import read_text
from ppc.progress import checkpoint
from ppc.prompting.prompt_context import get_reconstruction_instruction_ids

ROW_COUNT, SPAN_LENGTH = 3, 48


@cache
def read_stored_sensitivities() -> dict[str, list[list[float]]]:
    """Return the bundled results of `measure_sensitivities`, by model fingerprint."""
    return json.loads(resources.SENSITIVITIES.read_bytes())


def get_sensitivities(model: Model) -> Tensor:
    """Only a model without stored sensitivities needs a backward pass, once while it is loaded."""
    if stored := read_stored_sensitivities().get(model.fingerprint):
        return torch.tensor(stored, device=model.device)
    return model.cache.get_or_compute("sensitivities", lambda: measure_sensitivities(model))


def measure_sensitivities(model: Model, row_count: int = ROW_COUNT) -> Tensor:
    """Return [heads, query heads of each]: the Fisher information of each one's output.

    That is the mean squared gradient of a sampled token's log-probability. Each row is a span of
    generic prose, a chat turn, and then a recital of its second half that goes on into new text.
    """
    generator, length = torch.Generator().manual_seed(0), SPAN_LENGTH
    prose = model.encode(read_text(resources.GENERIC_TEXT), add_special_tokens=False)
    cue_ids, totals = get_reconstruction_instruction_ids(model), []
    start_ids = model.template_prefix_ids or [model.bos_token_id] * model.bos_count
    for index in range(row_count):
        span = prose[index * length :][: 2 * length]
        prompt_ids = start_ids + span[:length]
        token_ids = prompt_ids + cue_ids + span[length // 2 :]
        totals.append(
            _compute_fisher(model, token_ids[: model.context_length], len(prompt_ids), generator)
        )
        checkpoint()
    return torch.stack(totals).mean(0).view(math.prod(model.cache_shape[:2]), -1) + 1e-12


@torch.enable_grad()
def _compute_fisher(
    model: Model, token_ids: list[int], start: int, generator: torch.Generator
) -> Tensor:
    """Return [layers, query heads], over the positions from `start`."""
    positions, outputs = torch.arange(len(token_ids), device=model.device), []
    mask = AttentionMask((positions[:, None] - positions)[None, None], model.attention_dtype)

    def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs.append(compute_attention(layer, query, key, value, mask.get_bias(layer)))
        return outputs[-1]

    embeddings = model.embed_tokens([token_ids]).requires_grad_()
    hidden_states = model.compute_hidden_states(embeddings, positions[None], attend)
    log_probs = model.compute_log_probs(hidden_states[0, start:])
    sampled_ids = log_probs.detach().exp().cpu().multinomial(1, generator=generator)
    loss = log_probs.gather(1, sampled_ids.to(model.device)).sum()
    gradients = torch.cat(torch.autograd.grad(loss, outputs))
    return gradients[:, :, start:].float().square().mean((2, 3))
