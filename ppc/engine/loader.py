"""Load a model into its working dtype and device, and verify it against transformers.

A checkpoint is mapped from disk and read one layer at a time, so no full float32 copy exists.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from operator import call
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from accelerate.hooks import remove_hook_from_module
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.functional import kl_div
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ppc.config import get_default_model_name
from ppc.engine import backend
from ppc.engine.attention import ATTENTION_IMPLEMENTATION, GPTNeoBackbone
from ppc.engine.conversation import ChatTemplate
from ppc.engine.decode_cache import DecodeCache, DecodeShape
from ppc.engine.lm_head import VOCAB_ALIGNMENT, LMHead
from ppc.engine.memory import translate_oom_errors
from ppc.engine.model import Model
from ppc.engine.prefix_cache import extend_prefix
from ppc.errors import InputError
from ppc.validation import validate_prompt

MAX_KL = 0.001  # from transformers in float32
MAX_PACKING_THREADS = 4  # each holds a float32 copy of one layer
PROBE_TEXT = (
    "The old lighthouse keeper counted 12 ships that night, and wrote in his log: all is well."
)
PROBE_LENGTH, PROBE_DECODED_TOKENS = 24, 8
LOAD_ERRORS = (OSError, RuntimeError, ValueError, SafetensorError, UnpicklingError)

type Source = str | PreTrainedModel  # a Hub name or a directory, or the caller's model


@translate_oom_errors()
@torch.inference_mode(False)  # a later backward pass needs ordinary tensors
@torch.no_grad()
def load_model(
    name: str | os.PathLike[str] | nn.Module | None = None,
    device: str | torch.device | None = None,
    precision: torch.dtype | None = None,
    *,
    tokenizer: Any = None,
) -> Model:
    """Load a Hub model or a directory, by default in the fastest precision that is accurate.

    `name` may be a loaded transformers model, whose device is then the default. It and `tokenizer`
    are copied, and not modified. `tokenizer` defaults to the one that is saved with the model.
    Raises InputError if the output is more than `MAX_KL` from transformers' in float32.
    Code in a model's repository is never run.
    """
    source = _validate_source(get_default_model_name() if name is None else name)
    name = _get_source_name(source)
    target_device = backend.parse_device(device or getattr(source, "device", device))
    if precision is not None and precision not in backend.PRECISIONS:
        choices = ", ".join(map(str, backend.PRECISIONS))
        raise InputError(f"precision must be None or one of {choices}; not {precision!r:.40}.")
    config = load_pretrained(AutoConfig, name) if isinstance(source, str) else source.config
    _validate_config(name, config)
    tokenizer = _load_tokenizer(name, tokenizer, config.get_text_config().vocab_size)
    token_ids = torch.tensor(tokenizer(PROBE_TEXT).input_ids[:PROBE_LENGTH], device=target_device)
    expected = _compute_reference_log_probs(source, token_ids)
    default_dtypes = dict.fromkeys([backend.select_dtype(target_device), torch.float32])
    for dtype in [precision] if precision else default_dtypes:
        model = convert_model(source, tokenizer, target_device, dtype)
        actual = _compute_probe_log_probs(model, token_ids)
        if (kl := kl_div(actual, expected, reduction="batchmean", log_target=True)) <= MAX_KL:
            return model
        del model  # before the next precision is allocated
    raise _build_unsupported_error(name, f"in {dtype} its output is KL {kl:.2g} from transformers'")


def _validate_source(source: object) -> Source:
    if not isinstance(source, nn.Module):
        is_path = isinstance(source, os.PathLike)
        return validate_prompt(str(source) if is_path else source, "model name")
    if not isinstance(source, PreTrainedModel) or source.get_output_embeddings() is None:
        raise InputError(
            f"name is a {type(source).__name__}, not a causal language model of transformers. "
            "Pass the result of AutoModelForCausalLM, or of a PeftModel's merge_and_unload()."
        )
    is_adapted = any(hasattr(module, "base_layer") for module in source.modules())
    is_offloaded = any(weight.is_meta for weight in source.parameters())
    if is_adapted or is_offloaded or getattr(source, "is_quantized", False):
        reason = "its weights are quantized, offloaded or have an unmerged adapter"
        raise _build_unsupported_error(_get_source_name(source), reason)
    return source


def _get_source_name(source: Source) -> str:
    return source if isinstance(source, str) else source.name_or_path or type(source).__name__


def _load_tokenizer(name: str, original: Any, vocab_size: int) -> Any:
    """Return a copy of `original`, or for None the tokenizer that is saved with the model."""
    if original is not None and not hasattr(original, "backend_tokenizer"):
        raise InputError(f"tokenizer must be from AutoTokenizer, not {type(original).__name__}.")
    tokenizer = load_pretrained(AutoTokenizer, name) if original is None else deepcopy(original)
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer(PROBE_TEXT).input_ids:
        raise InputError(f"{name} has no tokenizer. Save one in the same directory.")
    if tokenizer.vocab_size > vocab_size and original is not None:
        raise InputError(
            f"tokenizer has {tokenizer.vocab_size:,} tokens, but {name} has {vocab_size:,}. "
            "Pass the model's own tokenizer."
        )
    tokenizer.backend_tokenizer.no_truncation()  # a saved tokenizer may enable either
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _load_causal_model(source: Source, attention: str | None = None) -> Any:
    """Return a frozen CPU model that the caller may modify."""
    if isinstance(source, str):
        return load_frozen_model(AutoModelForCausalLM, source, attn_implementation=attention)
    copies: dict[int, Any] = {
        id(weight): nn.Parameter(weight.detach().to("cpu", copy=True), requires_grad=False)
        for weight in source.parameters()
    }
    module = deepcopy(source, copies).eval()
    remove_hook_from_module(module, recurse=True)  # a device_map's hooks would move the inputs
    if attention:
        module.set_attn_implementation(attention)
    return module


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except LOAD_ERRORS as error:
        raise InputError(
            f"Cannot load the model {name!r}. Check the Hub name or directory; a model that is not "
            f"cached yet needs a network connection. ({str(error).strip().splitlines()[0]})"
        ) from error


def load_frozen_model(auto_class: Any, name: str, **options: Any) -> Any:
    """Map a checkpoint in its stored dtype. transformers would randomize any missing weights."""
    module, report = load_pretrained(auto_class, name, output_loading_info=True, **options)
    if missing_keys := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} is not a {auto_class.__name__}: its file lacks {missing_keys[0]}."
        )
    return module.eval().requires_grad_(False)


def convert_layers(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Move `module` to `device`, with its linear layers in `dtype` and all else in float32."""

    def convert_linear(parent: nn.Module, name: str) -> None:
        layer: Any = parent.get_submodule(name)
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        setattr(parent, name, backend.build_linear(weight, layer.bias, dtype, device))

    def list_conversions(parent: nn.Module) -> Iterator[Callable[[], None]]:
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear | Conv1D):
                yield partial(convert_linear, parent, name)
            elif isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU("tanh"))  # the same function in one kernel
            else:
                yield from list_conversions(child)
        _move_own_tensors(parent, device)

    _run_conversions(list(list_conversions(module)), device)


def _run_conversions(conversions: list[Callable[[], Any]], device: torch.device) -> list[Any]:
    """Return each result. Packing a CPU weight is most of the load time, and uses one core."""
    if device.type != "cpu":
        return list(map(call, conversions))  # ZeroGPU emulates CUDA only on the calling thread
    with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_PACKING_THREADS)) as pool:
        return list(pool.map(call, conversions))


def _move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """Replace the parameters and buffers of `module` itself with float32 copies on `device`."""
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for name, tensor in tensors:
        copy = tensor.to(device, torch.float32 if tensor.is_floating_point() else None, copy=True)
        is_parameter = isinstance(tensor, nn.Parameter)
        setattr(module, name, nn.Parameter(copy, requires_grad=False) if is_parameter else copy)


def _compute_reference_log_probs(source: Source, token_ids: Tensor) -> Tensor:
    """Run transformers in float32, with one linear layer or embedding in memory at a time."""
    reference_model = _load_causal_model(source, "eager")  # only eager attention has a softcap
    stored_weights = {}

    def upcast_weight(module: nn.Module, inputs: object) -> None:
        weight = stored_weights[module] = module.get_parameter("weight")
        module.weight = nn.Parameter(weight.to(token_ids.device, torch.float32), False)

    def restore_weight(module: nn.Module, inputs: object, output: object) -> None:
        module.weight = stored_weights.pop(module)

    for module in reference_model.modules():
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding):
            weight, module.weight = module.weight, None
            _move_own_tensors(module, token_ids.device)
            module.weight = weight
            module.register_forward_pre_hook(upcast_weight)
            module.register_forward_hook(restore_weight)
        else:
            _move_own_tensors(module, token_ids.device)
    logits = reference_model(token_ids[None], use_cache=False).logits
    return logits[0, -PROBE_DECODED_TOKENS:].log_softmax(-1)


def convert_model(
    checkpoint: Source, tokenizer: Any, device: torch.device, dtype: torch.dtype
) -> Model:
    """Return the engine's version of a checkpoint, without verifying it."""
    name, source = _get_source_name(checkpoint), _load_causal_model(checkpoint)
    config, backbone = source.config.get_text_config(), source.base_model
    backbone = getattr(backbone, "language_model", backbone)  # without a vision tower
    if config.model_type == "gpt_neo":
        backbone = GPTNeoBackbone(backbone)
    elif source.is_backend_compatible():
        backbone.set_attn_implementation(ATTENTION_IMPLEMENTATION)
    else:
        raise _build_unsupported_error(name, "its attention cannot be replaced")
    bos_token_id = (
        tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    )
    if bos_token_id is None:
        raise _build_unsupported_error(name, "its tokenizer has no BOS or EOS token")
    eos_ids = source.generation_config.eos_token_id
    eos_token_ids = {tokenizer.eos_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])}
    fingerprint, embedding = compute_fingerprint(source), backbone.get_input_embeddings()

    # bfloat16 embeddings would move GPT-2's logits past MAX_KL.
    embedding_dtype = torch.float32 if dtype == torch.float32 else torch.float16
    output_layer = source.get_output_embeddings()
    stored_embedding, is_tied = embedding.weight, output_layer.weight is embedding.weight
    embedding.weight = None
    conversions: list[Callable[[], Any]] = [
        partial(_build_lm_head, output_layer, config, embedding_dtype, device),
        partial(convert_layers, backbone, dtype, device),
    ]
    lm_head, _ = _run_conversions(conversions, device)
    embedding_weight = (
        lm_head.weight if is_tied else stored_embedding.to(device, embedding_dtype, copy=True)
    )
    embedding.weight = nn.Parameter(embedding_weight, requires_grad=False)
    return Model(
        name=name,
        fingerprint=fingerprint,
        tokenizer=tokenizer,
        backbone=backbone,
        lm_head=lm_head,
        precision=dtype,
        context_length=config.max_position_embeddings,
        bos_token_id=bos_token_id,
        eos_token_ids=frozenset(eos_token_ids - {None}),
        chat_template=ChatTemplate.from_tokenizer(tokenizer),
    )


def _build_lm_head(layer: Any, config: Any, dtype: torch.dtype, device: torch.device) -> LMHead:
    vocab_size, hidden_size = layer.weight.shape
    row_count = vocab_size + (-vocab_size % VOCAB_ALIGNMENT if device.type == "cuda" else 0)
    weight = torch.zeros(row_count, hidden_size, dtype=dtype, device=device)
    weight[:vocab_size] = layer.weight.to(dtype) if device.type != "cpu" else layer.weight
    return LMHead(
        weight=weight[:vocab_size],
        projection=backend.build_output_projection(weight),
        bias=None if layer.bias is None else layer.bias.to(device, torch.float32, copy=True),
        scale=getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1),
        softcap=getattr(config, "final_logit_softcapping", None),
    )


def _compute_probe_log_probs(model: Model, token_ids: Tensor) -> Tensor:
    """Return the distributions after the last few `token_ids`, by both prefill and decoding."""
    prompt_ids, decoded_ids = token_ids.tensor_split([-PROBE_DECODED_TOKENS])
    try:
        prefixes = [extend_prefix(model, None, model.embed_tokens(prompt_ids))]
        cache = DecodeCache(model, DecodeShape.from_prefixes(prefixes, 1, len(decoded_ids)))
        cache.load(prefixes)
        hidden_states = []
        for token_id in decoded_ids:
            cache.append(model, token_id.view(1, 1, 1))
            hidden_states.append(cache.hidden_states[0, 0].clone())
    except (AttributeError, IndexError, RuntimeError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        reason = f"a forward pass with ppc's attention failed ({error})"
        raise _build_unsupported_error(model.name, reason) from error
    _validate_sliding_window(model)
    return model.compute_log_probs(torch.stack(hidden_states))


def _validate_config(name: str, config: Any) -> None:
    """Refuse the features that a short probe would not detect."""
    text_config = config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or {}
    rope_types = {
        each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)
    }
    layer_types = set(getattr(text_config, "layer_types", None) or ())
    layer_types -= {"full_attention", "sliding_attention"}
    reasons = {
        "it is an encoder-decoder model": config.is_encoder_decoder,
        "it has no max_position_embeddings": not getattr(text_config, "max_position_embeddings", 0),
        f"it has layers of type {', '.join(sorted(layer_types))}": layer_types,
        "its rope_type depends on the sequence length": rope_types & {"dynamic", "longrope"},
    }
    for reason, is_present in reasons.items():
        if is_present:
            raise _build_unsupported_error(name, reason)


def _validate_sliding_window(model: Model) -> None:
    """Refuse a model that applies its window only through a mask, which the engine replaces."""
    config = model.backbone.config
    window = getattr(config, "sliding_window", None) or model.context_length
    is_used = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    is_reported = any(layer.sliding_window for layer in model.attention_layers)
    if window < model.context_length and is_used and not is_reported:
        raise _build_unsupported_error(model.name, f"its layers ignore sliding_window={window}")


def _build_unsupported_error(name: str, reason: str) -> InputError:
    return InputError(f"ppc cannot run {name}: {reason}. Choose another causal language model.")


def compute_fingerprint(module: nn.Module) -> str:
    """Hash the signs of the weights, which rounding preserves and fine-tuning changes."""
    signs = (weight.flatten()[:65536].signbit().numpy() for weight in module.parameters())
    digests = [hashlib.sha256(np.packbits(bits).tobytes()).digest() for bits in signs]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
