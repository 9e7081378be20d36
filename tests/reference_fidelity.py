"""Fidelity on stock transformers and a saved file, sharing no code with the engine."""

from functools import lru_cache

import torch
from conftest import compute_kl, load_reference_model
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache


def compute_text_log_probs(model, prompt_ids, token_ids):
    """Return [batch, tokens, vocab_size] after a hard prompt, which may be empty."""
    prompt_ids = [*model.template_prefix_ids, *prompt_ids] or [model.bos_token_id]
    inputs = torch.cat([torch.tensor(prompt_ids).expand(len(token_ids), -1), token_ids], 1)
    output = load_reference_model(model.name)(inputs, logits_to_keep=token_ids.shape[1])
    return output.logits.log_softmax(-1)


def compute_file_log_probs(model, path, token_ids):
    """Return [batch, tokens, vocab_size] after the soft prompt in the file at `path`."""
    reference_model, tensors, cache = (
        load_reference_model(model.name),
        load_file(path),
        DynamicCache(),
    )
    batch_size, length = token_ids.shape
    if model.template_prefix_ids:
        reference_model(torch.tensor([model.template_prefix_ids] * batch_size), cache=cache)
    if "embeddings" in tensors:
        reference_model(inputs_embeds=tensors["embeddings"].expand(batch_size, -1, -1), cache=cache)
    else:
        if "lengths" in tensors:
            tensors = pad_heads(tensors)
            padding = len(model.template_prefix_ids), length
            add_attention_biases(reference_model, pad(tensors["biases"], padding))
        for layer, states in enumerate(zip(tensors["keys"], tensors["values"], strict=True)):
            cache.update(*(tensor.expand(batch_size, -1, -1, -1) for tensor in states), layer)
    with safe_open(path, "pt") as file:
        positions = int(file.metadata()["next_position"]) + torch.arange(length)[None]
    mask = torch.ones(batch_size, cache.get_seq_length() + length)
    output = reference_model(token_ids, cache=cache, position_ids=positions, attention_mask=mask)
    return output.logits.log_softmax(-1)


def pad_heads(tensors):
    """Return an adaptive file's tensors, left-padded to [layers, kv_heads, longest head, ...]."""
    lengths, padded = tensors["lengths"], {}
    tensors = {"biases": torch.zeros(len(tensors["keys"]))} | tensors
    for name, value in ("keys", 0), ("values", 0), ("biases", -torch.inf):
        heads = tensors[name].split(lengths.flatten().tolist())
        padded[name] = pad_sequence(heads, True, value, "left").unflatten(0, lengths.shape)
    return padded


def add_attention_biases(reference_model, biases):
    """Add `biases` [layers, kv_heads, keys] to the mask of each attention module."""
    group_size = reference_model.config.num_attention_heads // biases.shape[1]

    def add_bias(module, args, kwargs):
        bias = biases[module.layer_idx, :, None].repeat_interleave(group_size, 0)
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] + bias}

    for module in reference_model.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_pre_hook(add_bias, with_kwargs=True)


@lru_cache(maxsize=1)
def sample_reference(model, text, sequence_count):
    """Return a base model's samples after `text`, their log-probabilities and the no-prompt KL."""
    reference_model, generator = load_reference_model(model.name), torch.Generator().manual_seed(0)
    output = reference_model(torch.tensor([model.encode(text)]), logits_to_keep=1)
    cache, token_ids, log_probs = output.cache, [], [output.logits.expand(sequence_count, 1, -1)]
    cache.batch_repeat_interleave(sequence_count)
    for _ in range(64):
        token_ids.append(log_probs[-1][:, 0].softmax(-1).multinomial(1, generator=generator))
        log_probs.append(reference_model(token_ids[-1], cache=cache).logits.log_softmax(-1))
    token_ids, hard = torch.cat(token_ids, 1), torch.cat(log_probs[1:], 1)
    return token_ids, hard, compute_kl(hard, compute_text_log_probs(model, [], token_ids)).mean()


def compute_reference_fidelity(model, soft, path, sequence_count=24):
    """Save `soft` at `path`, and return the file's fidelity on samples from transformers."""
    token_ids, hard, no_prompt_kl = sample_reference(model, soft.source_text, sequence_count)
    soft.save(path)
    kl = compute_kl(hard, compute_file_log_probs(model, path, token_ids)).mean()
    return 1 - (kl / no_prompt_kl).item()
