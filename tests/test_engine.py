import subprocess
import sys

import pytest
import torch
from conftest import PROMPT, compute_kl, load_reference_model, save_tiny_model
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

import ppc
from ppc import resources
from ppc.engine import (
    DecodeCache,
    DecodeShape,
    backend,
    extend_prefix,
    extend_prefixes,
    loader,
    run_forward,
    shift_rope_positions,
    translate_oom_errors,
)
from ppc.prompting.prompt_context import PromptContext, TruncatedPrompt

token_id_lists = st.lists(st.integers(0, 255), min_size=1, max_size=12)
SOFTCAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
FAMILIES = {  # each window is shorter than PROMPT, and longer than the loader's probe
    "qwen2": {},
    "qwen3": {},
    "gpt_neox": {},
    "mistral": {"sliding_window": 30},
    "phi3": {"sliding_window": 30},
    "gemma2": {"sliding_window": 30, "head_dim": 8, "query_pre_attn_scalar": 4} | SOFTCAPS,
    "gemma3_text": {"sliding_window": 30, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neo": {"window_size": 30, "attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "phi": {},
    "gptj": {"rotary_dim": 4},
    "granite": {"logits_scaling": 8.0},
    "cohere": {"logit_scale": 0.5},
}


@pytest.fixture(scope="session")
def reference_model(tiny_model):
    return load_reference_model(tiny_model.name)


def compute_reference_log_probs(reference_model, token_ids):
    return reference_model(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def prefill_ids(model, token_ids):
    return extend_prefix(model, None, model.embed_tokens(token_ids))


def load_decode_cache(model, prefixes, sample_count, capacity):
    cache = DecodeCache(model, DecodeShape.from_prefixes(prefixes, sample_count, capacity))
    cache.load(prefixes)
    return cache


def assert_decoding_matches(model, token_ids, expected, decoded_count, sample_count, max_kl):
    prefix = prefill_ids(model, token_ids[:-decoded_count])
    cache = load_decode_cache(model, [prefix], sample_count, decoded_count)
    for index in range(-decoded_count, 0):
        cache.append(model, torch.full((1, sample_count, 1), token_ids[index], device=model.device))
        actual = model.compute_log_probs(cache.hidden_states[0])
        assert compute_kl(expected[index], actual).max() < max_kl


@given(prompts=st.lists(token_id_lists, min_size=1, max_size=3), text=token_id_lists)
def test_decoding_after_prefixes_of_any_lengths_matches_transformers(
    tiny_model, reference_model, prompts, text
):
    """Padding never separates a prefix from its text, and no two sequences share a cache."""
    prefixes, texts = [prefill_ids(tiny_model, ids) for ids in prompts], (text, text[::-1])
    cache = load_decode_cache(tiny_model, prefixes, 2, len(text))
    for token_ids in torch.tensor([texts] * len(prompts)).split(1, 2):
        cache.append(tiny_model, token_ids)
    for prompt, log_probs in zip(
        prompts, tiny_model.compute_log_probs(cache.hidden_states), strict=True
    ):
        for token_ids, actual in zip(texts, log_probs, strict=True):
            expected = compute_reference_log_probs(reference_model, prompt + token_ids)[-1]
            assert compute_kl(expected, actual) < 1e-5


@given(
    pairs=st.lists(st.tuples(token_id_lists, st.just([]) | token_id_lists), min_size=1, max_size=3)
)
def test_a_batched_extension_equals_separate_prefills(tiny_model, pairs):
    prefixes = [prefill_ids(tiny_model, prompt) for prompt, _ in pairs]
    extended = extend_prefixes(tiny_model, prefixes, [opening for _, opening in pairs])
    for actual, (prompt, opening) in zip(extended, pairs, strict=True):
        expected = prefill_ids(tiny_model, prompt + opening)
        torch.testing.assert_close(vars(actual), vars(expected), atol=1e-4, rtol=1e-4)


@given(prompt=token_id_lists, text=token_id_lists)
def test_a_forward_pass_after_a_prefix_matches_transformers(
    tiny_model, reference_model, prompt, text
):
    output = run_forward(
        tiny_model, prefill_ids(tiny_model, prompt), tiny_model.embed_tokens([text])
    )
    expected = compute_reference_log_probs(reference_model, prompt + text)[len(prompt) :]
    assert compute_kl(expected, tiny_model.compute_log_probs(output.hidden_states[0])).max() < 1e-5


def test_gradients_match_transformers(tiny_model, reference_model):
    embeddings = tiny_model.embed_tokens([tiny_model.encode(PROMPT)]).requires_grad_()
    actual = tiny_model.compute_log_probs(run_forward(tiny_model, None, embeddings).hidden_states)
    expected = reference_model(inputs_embeds=embeddings).logits.log_softmax(-1)
    gradients = [torch.autograd.grad(each[..., 5].sum(), embeddings) for each in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", backend.PRECISIONS)
@pytest.mark.parametrize("is_packed", [True, False])
def test_every_linear_kernel_computes_the_product_and_its_gradient(monkeypatch, dtype, is_packed):
    if is_packed and not backend.has_packed_kernel(dtype):
        pytest.skip(f"this CPU has no packed kernel for {dtype}")
    monkeypatch.setattr(backend, "has_packed_kernel", lambda _: is_packed)
    torch.manual_seed(0)
    weight, bias, inputs = (
        torch.randn(5, 8),
        torch.randn(5),
        torch.randn(2, 3, 8, requires_grad=True),
    )
    layer = backend.build_linear(weight, bias, dtype, torch.device("cpu"))
    assert isinstance(layer, torch.nn.Linear) != is_packed
    assert layer(inputs[0, 0]).shape == (5,)
    outputs = layer(inputs).float(), inputs @ weight.T + bias
    gradients = [torch.autograd.grad(output.sum(), inputs) for output in outputs]
    for actual, expected in outputs, gradients:
        torch.testing.assert_close(actual, expected, atol=30 * torch.finfo(dtype).eps, rtol=0)


def test_a_model_loads_without_the_private_kernels(model_directories, monkeypatch):
    for namespace, name in (
        (torch.ops.mkldnn, "_reorder_linear_weight"),
        (torch.ops.quantized, "linear_prepack_fp16"),
    ):
        monkeypatch.setattr(namespace, name, None, raising=False)
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.setattr(backend, "has_packed_kernel", backend.has_packed_kernel.__wrapped__)
    model = ppc.load_model(model_directories["gpt2"], "cpu")
    assert model.precision == torch.float32
    assert not any(isinstance(layer, backend.PackedLinear) for layer in model.backbone.modules())


def test_decoding_leaves_its_prefix_unchanged(tiny_model):
    prefix = prefill_ids(tiny_model, tiny_model.encode(PROMPT))
    keys, values = prefix.keys.clone(), prefix.values.clone()
    load_decode_cache(tiny_model, [prefix], 2, 4).append(tiny_model, torch.tensor([[[1], [2]]]))
    extend_prefix(tiny_model, prefix, tiny_model.embed_tokens([3]))
    assert torch.equal(prefix.keys, keys) and torch.equal(prefix.values, values)


def test_the_cache_is_sized_by_key_value_heads(tiny_model):
    assert tiny_model.cache_shape == ((2, 2, 8) if "llama" in tiny_model.name else (2, 4, 8))


def test_only_a_rotary_prefix_shifts_and_its_outputs_are_unchanged(tiny_model):
    prefix = prefill_ids(tiny_model, tiny_model.encode(PROMPT))
    shifted = shift_rope_positions(tiny_model, prefix, 3)
    assert (shifted is not None) == ("llama" in tiny_model.name)
    if shifted:
        embeddings = tiny_model.embed_tokens([[7, 8, 9]])
        outputs = [
            run_forward(tiny_model, each, embeddings).hidden_states for each in (prefix, shifted)
        ]
        torch.testing.assert_close(*outputs, atol=1e-3, rtol=0)


def test_real_gpt2_is_within_max_kl_of_transformers(gpt2):
    token_ids = gpt2.encode(resources.get_example_texts()["mars"])
    expected = compute_reference_log_probs(load_reference_model(gpt2.name), token_ids)
    hidden_states = run_forward(gpt2, None, gpt2.embed_tokens([token_ids])).hidden_states[0]
    assert compute_kl(expected, gpt2.compute_log_probs(hidden_states)).mean() < 0.001
    assert_decoding_matches(gpt2, token_ids, expected, 16, 1, 0.001)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_past_its_window(tmp_path, family):
    model = ppc.load_model(
        save_tiny_model(tmp_path, family, **FAMILIES[family]), "cpu", torch.float32
    )
    token_ids = model.encode(PROMPT)
    expected = compute_reference_log_probs(load_reference_model(tmp_path), token_ids)
    output = run_forward(
        model, prefill_ids(model, token_ids[:40]), model.embed_tokens([token_ids[40:]])
    )
    assert compute_kl(expected[40:], model.compute_log_probs(output.hidden_states[0])).max() < 1e-5
    for sample_count in 1, 2:  # with the prefix copied, and shared
        assert_decoding_matches(model, token_ids, expected, 36, sample_count, 1e-5)


@pytest.mark.parametrize("form", ["embedding", "deep"])
@pytest.mark.parametrize("family", ["gemma2", "gpt_neo", "phi"])
def test_windows_softcaps_and_output_biases_compress(tmp_path, family, form):
    model = ppc.load_model(save_tiny_model(tmp_path, family, **FAMILIES[family]), "cpu")
    soft = ppc.compress(model, PROMPT, 4, form=form, steps=30)
    assert soft.fidelity > soft.truncation_fidelity + 0.02


def test_truncation_keeps_bos(tmp_path):
    tokenizer = ppc.load_model(save_tiny_model(tmp_path, "llama")).tokenizer
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, [("<s>", 256)])
    tokenizer.save_pretrained(tmp_path)
    model = ppc.load_model(tmp_path, "cpu", torch.float32)
    assert model.encode_prompt("in.")[0] == 256
    actual, expected = (
        PromptContext.from_prompt(model, each) for each in (TruncatedPrompt(PROMPT, 3), "in.")
    )
    assert torch.equal(actual.prefix.keys, expected.prefix.keys)
    # BOS and the last n tokens are the whole prompt.
    assert ppc.compress(model, "four", 4, steps=1).truncation_fidelity == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type"),
        ("llama", {"sliding_window": 512}, "sliding_window=512"),
        ("llama", {"logits_scaling": 8.0}, "KL"),  # transformers ignores it for this family
        ("bloom", {}, "attention cannot be replaced"),
    ],
)
def test_a_model_that_the_engine_would_run_incorrectly_is_refused(tmp_path, family, changes, cause):
    with pytest.raises(ppc.InputError, match=cause):
        ppc.load_model(save_tiny_model(tmp_path, family, **changes))


def test_an_inaccurate_precision_falls_back_to_float32(model_directories, monkeypatch):
    monkeypatch.setattr(backend, "select_dtype", lambda _: torch.bfloat16)
    assert ppc.load_model(model_directories["gpt2"], "cpu").precision == torch.bfloat16
    monkeypatch.setattr(loader, "MAX_KL", 1e-6)
    assert ppc.load_model(model_directories["gpt2"], "cpu").precision == torch.float32


@pytest.mark.parametrize(
    "options",
    [{"device": "gpu"}, {"device": "cuda:99"}, {"device": "meta"}, {"precision": "float32"}],
)
def test_an_invalid_device_or_precision_is_named(model_directories, options):
    with pytest.raises(ppc.InputError, match=next(iter(options))):
        ppc.load_model(model_directories["gpt2"], **options)


@pytest.mark.parametrize("name", ["no such model!", "", "/no/such/directory"])
def test_an_unknown_model_is_named(name):
    with pytest.raises(ppc.InputError, match="model"):
        ppc.load_model(name)


def test_a_checkpoint_without_all_its_weights_is_refused(tmp_path):
    save_tiny_model(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"n_layer": 2', '"n_layer": 3'))
    with pytest.raises(ppc.InputError, match="lacks"):
        ppc.load_model(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fingerprint_ignores_precision_and_name(tiny_model, tmp_path, dtype):
    load_reference_model(tiny_model.name).to(dtype).save_pretrained(tmp_path)
    tiny_model.tokenizer.save_pretrained(tmp_path)
    assert ppc.load_model(tmp_path).fingerprint == tiny_model.fingerprint


def test_running_out_of_memory_raises_input_error():
    with pytest.raises(ppc.InputError, match="out of memory"), translate_oom_errors():
        torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import ppc.cli, ppc.storage.run_export", "torch transformers gradio pandas"),
        ("from ppc import *", "gradio plotly"),
        (
            "from ppc import compress, export_peft, generate, load_steering",
            "sqlite_utils platformdirs pydantic",
        ),
    ],
)
def test_imports_exclude_heavy_packages(code, absent):
    module_names = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert not set(absent.split()) & set(module_names.split())
