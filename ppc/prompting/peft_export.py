"""A soft prompt as a PEFT adapter."""

import json
from typing import Any

import safetensors.torch
import torch

from ppc.engine import Model, shift_rope_positions
from ppc.engine.rotary import supports_rope_shift
from ppc.prompting.peft_import import CONFIG_NAME, TEMPLATE_NAME, TENSOR_NAME, WEIGHTS_NAME
from ppc.prompting.soft_prompt import SoftPrompt


def can_export_to_peft(model: Model, soft: SoftPrompt) -> bool:
    """PEFT has one length for all heads, and starts the text at that position."""
    return soft.form == "embedding" or (soft.form == "deep" and supports_rope_shift(model))


def build_peft_files(model: Model, soft: SoftPrompt) -> dict[str, bytes]:
    """Return the adapter's files by name. They do not contain the source text.

    PEFT puts its virtual tokens before everything, so a chat template's prefix goes into the
    adapter and the rest of the template into template.json.
    """
    prefix = soft.build_prefix_cache(model)
    layer_count, kv_head_count, head_dim = model.cache_shape
    config: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "inference_mode": True,
        "num_transformer_submodules": 1,
    }
    is_adapter, metadata = soft.placement == "adapter", None
    if soft.form == "embedding":
        config |= {"peft_type": "PROMPT_TUNING", "token_dim": model.hidden_size}
        template = model.embed_tokens([] if is_adapter else model.template_prefix_ids)
        table = torch.cat([template.cpu(), soft.tensors["embeddings"]])
        metadata = soft.without_text().get_metadata() | {"n": str(soft.n)}  # for SoftPrompt.load
    else:
        shifted = shift_rope_positions(model, prefix, prefix.length)
        assert shifted and not shifted.packed, "See can_export_to_peft."
        config |= {
            "peft_type": "PREFIX_TUNING",
            "prefix_projection": False,
            "num_layers": layer_count,
        }
        config |= {"num_attention_heads": kv_head_count, "token_dim": kv_head_count * head_dim}
        table = torch.stack([shifted.keys, shifted.values], 1).permute(3, 0, 1, 2, 4).flatten(1)
    config["num_virtual_tokens"] = len(table)
    weights = safetensors.torch.save({TENSOR_NAME: table.cpu().contiguous()}, metadata)
    files = {CONFIG_NAME: _encode_json(config), WEIGHTS_NAME: weights}
    if model.chat_template and not is_adapter:
        before, after = model.chat_template.user_prefix, model.chat_template.generation_prompt
        files[TEMPLATE_NAME] = _encode_json({"before_message": before, "after_message": after})
    return files


def _encode_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
