"""The adaptive form's packed keys, in every forward pass, in its file and in the snippet."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from conftest import PROMPT, build_adaptive_prompt, compute_kl, save_tiny_model
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

import ppc
from ppc import resources
from ppc.engine import (
    DecodeCache,
    DecodeShape,
    PackedKV,
    extend_prefix,
    extend_prefixes,
    prefill_prompt,
    run_forward,
    shift_rope_positions,
)
from ppc.engine.attention import MAX_QUERY_BLOCK
from ppc.prompting.peft_export import can_export_to_peft

GEMMA = {"sliding_window": 30, "head_dim": 8, "attn_logit_softcapping": 0.5, "chat": True}
TEXT_IDS = list(range(40, 52))


@pytest.fixture(scope="module", params=["gpt2", "llama-chat", "gemma2"])
def model(request, model_directories, tmp_path_factory):
    directory = model_directories.get(request.param) or save_tiny_model(
        tmp_path_factory.mktemp("gemma2"), "gemma2", **GEMMA
    )
    return ppc.load_model(directory, "cpu", torch.float32)


def compute_padded_reference(model, tensors, next_position, token_ids):
    """Return hidden states [tokens, hidden_size], with every head left-padded to one length."""
    lengths, template_length = tensors["lengths"], len(model.template_prefix_ids)
    template, max_length = prefill_prompt(model), int(lengths.max())

    def pad_heads(name, value):
        heads = tensors[name].split(lengths.flatten().tolist())
        padded = torch.nn.utils.rnn.pad_sequence(heads, True, value, padding_side="left")
        return padded.unflatten(0, lengths.shape)

    keys = torch.cat([template.keys[:, :, :template_length], pad_heads("keys", 0)], 2)
    values = torch.cat([template.values[:, :, :template_length], pad_heads("values", 0)], 2)
    padding = template_length, len(token_ids)
    biases = torch.nn.functional.pad(pad_heads("biases", -torch.inf), padding)
    offsets = torch.arange(len(token_ids))
    distances = offsets[:, None] - torch.arange(-template_length - max_length, len(token_ids))

    def attend(layer, query, key, value):
        key, value, bias = (
            tensor.repeat_interleave(query.shape[1] // key.shape[1], 0)
            for tensor in (
                torch.cat([keys[layer.index], key[0]], 1),
                torch.cat([values[layer.index], value[0]], 1),
                biases[layer.index, :, None],
            )
        )
        scores = layer.cap_scores(query @ key.mT * layer.scale) + bias
        return (scores + layer.build_bias(distances)).softmax(-1) @ value

    embeddings = model.embed_tokens([token_ids])
    return model.compute_hidden_states(embeddings, offsets[None] + next_position, attend)[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


@given(seed=st.integers(0, 99), max_length=st.integers(0, 50), split=st.integers(0, 11))
def test_a_forward_pass_equals_the_padded_reference(model, seed, max_length, split):
    soft = build_adaptive_prompt(model, seed, max_length)
    expected = compute_padded_reference(model, soft.tensors, soft.next_position, TEXT_IDS)
    prefix = soft.build_prefix_cache(model)
    prefix = extend_prefix(model, prefix, model.embed_tokens([*TEXT_IDS[:split], 7]))
    embeddings = model.embed_tokens([TEXT_IDS[split:]] * 2)
    actual = run_forward(model, prefix.remove_tokens(1), embeddings).hidden_states
    assert_close(actual[1], expected[split:])


def test_blocks_of_queries_equal_the_padded_reference(model):
    soft, token_ids = build_adaptive_prompt(model), TEXT_IDS * 50
    expected = compute_padded_reference(model, soft.tensors, soft.next_position, token_ids)
    output = run_forward(model, soft.build_prefix_cache(model), model.embed_tokens([token_ids]))
    assert len(token_ids) > 2 * MAX_QUERY_BLOCK
    assert_close(output.hidden_states[0], expected)


def test_gradients_of_the_packed_tensors_equal_the_padded_reference(model):
    soft = build_adaptive_prompt(model)
    inputs = [soft.tensors[name].requires_grad_() for name in ("keys", "values", "biases")]
    expected = compute_padded_reference(model, soft.tensors, soft.next_position, TEXT_IDS)
    prefix = soft.build_prefix_cache(model)
    actual = run_forward(model, prefix, model.embed_tokens([TEXT_IDS])).hidden_states[0]
    assert_close(*(torch.autograd.grad(each[:, 3].sum(), inputs) for each in (actual, expected)))


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("sample_count", [1, 2, 9])
def test_a_mixed_batch_decodes_as_each_prefix_does_alone(
    model, emulate_cuda, sample_count, is_static
):
    first, second = (
        build_adaptive_prompt(model, seed).build_prefix_cache(model) for seed in (0, 1)
    )
    prefixes = [first, prefill_prompt(model, [1, 2, 3]), second, first]
    openings = [[5, 6], [7], [], [8, 9, 10]]
    expected = [
        run_forward(model, prefix, model.embed_tokens([opening + TEXT_IDS])).hidden_states[0]
        for prefix, opening in zip(prefixes, openings, strict=True)
    ]
    if is_static:
        emulate_cuda()
    extended = extend_prefixes(model, prefixes, openings)
    assert extended[0].packed is extended[3].packed is first.packed
    cache = DecodeCache(model, DecodeShape.from_prefixes(extended, sample_count, len(TEXT_IDS)))
    cache.load(extended)
    for index in range(-len(TEXT_IDS), 0):
        cache.append(model, torch.full((4, sample_count, 1), TEXT_IDS[index]))
        assert_close(cache.hidden_states[:, -1], torch.stack([each[index] for each in expected]))


def test_equal_lengths_generate_the_text_of_the_deep_form(model):
    prefix = prefill_prompt(model, model.encode(PROMPT))
    deep = ppc.SoftPrompt.from_prefix_cache(model, PROMPT, prefix)
    keys, values = (deep.tensors[name].flatten(0, 2) for name in ("keys", "values"))
    lengths = torch.full(model.cache_shape[:2], deep.n)
    packed = PackedKV(keys, values, torch.zeros(len(keys)), lengths)
    adaptive = ppc.SoftPrompt.from_packed_kv(
        model, PROMPT, packed, prefix.next_position, prefix.last_hidden
    )

    def generate_texts(soft):
        options = {"samples": 2, "seed": 0, "max_new_tokens": 12}
        steering = ppc.Steering(soft, "Rude!", 3)
        return [
            ppc.generate(model, ["", "So"], prompt=[soft, "More."], **options),
            ppc.generate(model, "", prompt=soft, steering=steering, **options),
        ]

    assert "biases" not in adaptive.tensors and adaptive.n == deep.n
    assert generate_texts(adaptive) == generate_texts(deep)
    assert_close(adaptive.build_prefix_cache(model).unpack_layer(1), prefix.unpack_layer(1))


def test_unpack_layer_orders_the_template_the_padding_the_slots_and_the_text(model):
    soft, template_length = build_adaptive_prompt(model), len(model.template_prefix_ids)
    prefix = extend_prefix(model, soft.build_prefix_cache(model), model.embed_tokens([1, 2]))
    keys, _, biases = prefix.unpack_layer(1)
    length = int(soft.tensors["lengths"][1, -1])
    slots = soft.tensors["keys"][-length:]
    dense = prefix.keys[1, -1]
    assert keys.shape[1] == prefix.length == template_length + 40 + 2
    assert biases[-1, template_length : -length - 2].isneginf().all()
    expected = torch.cat([dense[:template_length], slots, dense[template_length:]])
    assert torch.equal(keys[-1, biases[-1].isfinite()], expected)


def test_a_shift_of_rotary_positions_leaves_the_outputs_unchanged(model):
    prefix = build_adaptive_prompt(model).build_prefix_cache(model)
    shifted = shift_rope_positions(model, prefix, 20)
    assert (shifted is None) == (model.backbone.config.model_type == "gpt2")
    if shifted:
        embeddings = model.embed_tokens([TEXT_IDS])
        outputs = [run_forward(model, each, embeddings).hidden_states for each in (prefix, shifted)]
        assert compute_kl(*map(model.compute_log_probs, outputs)).max() < 1e-5


def test_the_decode_cache_does_not_copy_packed_keys_for_each_sequence(model):
    def get_allocated_bytes(max_length):
        prefix = build_adaptive_prompt(model, 0, max_length).build_prefix_cache(model)
        with torch.profiler.profile(profile_memory=True) as profiler:
            prefixes = [prefix] * 8
            DecodeCache(model, DecodeShape.from_prefixes(prefixes, 8, 4)).load(prefixes)
        return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())

    one_copy_bytes = 1000 * 2 * 4 * model.cache_shape[2]
    assert get_allocated_bytes(1010) - get_allocated_bytes(10) < one_copy_bytes


def test_the_file_has_version_2_and_gives_back_the_prompt(model, tmp_path):
    soft = replace(build_adaptive_prompt(model), fidelity_margin=0.02, leading_fidelity=0.5)
    soft.save(path := tmp_path / "soft.safetensors")
    loaded = ppc.SoftPrompt.load(path)
    assert loaded.to_bytes() == soft.to_bytes() and loaded.get_metadata()["format_version"] == "2"
    assert (loaded.fidelity_margin, loaded.leading_fidelity) == (0.02, 0.5)
    assert loaded.n == soft.tensors["lengths"].float().mean().ceil()
    assert not can_export_to_peft(model, loaded)


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"lengths": torch.tensor([[-1, 9, 0, 0], [0] * 4])}, {}, "lengths must be"),
        ({"lengths": torch.tensor([[2**62] * 4, [2] * 4])}, {}, "lengths must be"),
        ({"lengths": torch.full((2, 4), 2)}, {}, "add up to its 8 keys"),
        ({"lengths": torch.ones(2, 4)}, {}, "float32"),
        ({"lengths": torch.ones(2, 4, dtype=torch.bool)}, {}, "bool"),
        ({"lengths": torch.ones(4, 2, dtype=torch.long)}, {}, "lengths is shaped"),
        ({"lengths": torch.ones(8, dtype=torch.long)}, {}, "adaptive form"),
        ({"biases": torch.zeros(7)}, {}, "7 biases"),
        ({"biases": torch.full((8,), -torch.inf)}, {}, "exceed"),
        ({"values": torch.zeros(7, 8)}, {}, "adaptive form"),
        ({"keys": torch.zeros(8, 4), "values": torch.zeros(8, 4)}, {}, "keys is shaped"),
        ({}, {"format_version": "1"}, "does not have the adaptive form"),
        ({}, {"next_position": "100000"}, "next_position must be"),
        ({}, {"placement": "adapter"}, "placement is adapter"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(model_directories, tensors, metadata, cause):
    model = ppc.load_model(model_directories["gpt2"], "cpu", torch.float32)
    lengths = torch.ones(2, 4, dtype=torch.long)
    packed = PackedKV(torch.ones(8, 8), torch.ones(8, 8), torch.ones(8), lengths)
    soft = ppc.SoftPrompt.from_packed_kv(model, PROMPT, packed, 9, torch.ones(32))
    content = save(soft.tensors | tensors, soft.get_metadata() | metadata)
    with pytest.raises(ppc.InputError, match=cause):
        ppc.generate(model, prompt=ppc.SoftPrompt.from_bytes(content))


def test_the_snippet_writes_what_ppc_writes(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, max_length in product((0, 1), (3, 40)):
        soft = build_adaptive_prompt(model, seed, max_length)
        if seed:
            del soft.tensors["biases"]
        soft.save("soft.safetensors")
        exec(resources.read_snippet("transformers"), {})
        (expected,) = ppc.generate(
            model, "The door opened and", prompt=soft, temperature=0, max_new_tokens=20
        )
        assert capsys.readouterr().out.rstrip("\n\ufffd") == expected.rstrip("\n\ufffd")
