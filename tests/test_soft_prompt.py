import math

import pytest
import torch
from conftest import PROMPT, build_soft_prompt_from_ids, save_tiny_model
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

import ppc
from ppc.config import FORMS

REQUIRED = {
    "format_version",
    "form",
    "model",
    "model_fingerprint",
    "placement",
    "next_position",
    "source_text",
    "fidelity",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_gives_back_the_same_prompt(tiny_model, tmp_path, form):
    soft = ppc.compress(tiny_model, PROMPT, 4, form=form, steps=2)
    soft.save(path := tmp_path / "soft.safetensors")
    loaded = ppc.SoftPrompt.load(path)
    with safe_open(path, "pt") as file:
        assert file.metadata().keys() >= REQUIRED
    path.write_bytes(b"")  # the loaded prompt does not map the file
    assert (loaded.fidelity, loaded.n, loaded.form) == (soft.fidelity, 4, form)
    assert ppc.generate(tiny_model, prompt=loaded, seed=0) == ppc.generate(
        tiny_model, prompt=soft, seed=0
    )


def test_other_weights_are_refused(tiny_model, tmp_path):
    with pytest.raises(ppc.InputError, match="was made for the weights of"):
        ppc.generate(
            ppc.load_model(save_tiny_model(tmp_path, seed=1)),
            prompt=build_soft_prompt_from_ids(tiny_model, [1]),
        )


@given(ratio=st.floats(0, 0.999))
def test_a_truncated_file_is_refused(tiny_model, ratio):
    content = build_soft_prompt_from_ids(tiny_model, [1, 2]).to_bytes()
    with pytest.raises(ppc.InputError, match="damaged"):
        ppc.SoftPrompt.from_bytes(content[: int(ratio * len(content))])


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"embeddings": torch.full((2, 32), math.nan)}, {}, "NaN"),
        ({"embeddings": torch.zeros(2, 31)}, {}, "shaped"),
        ({"embeddings": torch.zeros(64)}, {}, "shaped"),
        ({"embeddings": torch.zeros(0, 32)}, {}, "shaped"),
        ({"embeddings": torch.zeros(2, 32, dtype=torch.long)}, {}, "int64"),
        (None, {"form": "deep"}, "deep form"),
        (None, {"format_version": "3"}, "upgrade"),
        (None, {"format_version": "2"}, "does not have the embedding form"),
        (None, {"leading_fidelity": "2"}, "leading_fidelity must be"),
        (None, {"fidelity_margin": "-0.1"}, "fidelity_margin must be"),
        (None, {"next_position": "9"}, "next_position"),
        (None, {"fidelity": "high"}, "high"),
        (None, {"fidelity": "42"}, "fidelity must be"),
        (None, {"long_fidelity": "inf"}, "long_fidelity must be"),
        (None, {"truncation_fidelity": "-1e300"}, "truncation_fidelity must be"),
        (None, {"pieces": "9", "source_text": "Hi"}, "pieces must be"),
        (None, {"placement": "system", "next_position": "1"}, "next_position must be"),
        (None, {"placement": "system", "next_position": "1000000"}, "next_position must be"),
        (None, {"ends_in_space": "maybe"}, "ends_in_space must be"),
        (None, {"model": ""}, "not a name"),
        (None, {"model": "a\nb"}, "not a name"),
        (None, {"model_fingerprint": ""}, "model_fingerprint"),
        (None, {"source_text": "x" * 200_001}, "source_text is 200,001"),
        ({"embeddings": torch.full((2, 32), 1e30)}, {}, "exceed"),
        (None, {"model": None}, "metadata has no 'model'"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tiny_model, tmp_path, tensors, metadata, cause):
    soft = build_soft_prompt_from_ids(tiny_model, [1, 2])
    soft.save(path := tmp_path / "soft.safetensors")
    with safe_open(path, "pt") as file:
        changed = {
            key: value for key, value in (file.metadata() | metadata).items() if value is not None
        }
    save_file(tensors or soft.tensors, path, changed)
    with pytest.raises(ppc.InputError, match=cause):
        ppc.generate(tiny_model, prompt=ppc.SoftPrompt.load(path))


def test_a_missing_file_or_directory_is_named(tiny_model, tmp_path):
    with pytest.raises(ppc.InputError, match="Cannot read"):
        ppc.SoftPrompt.load(tmp_path / "absent")
    with pytest.raises(ppc.InputError, match="Cannot write"):
        build_soft_prompt_from_ids(tiny_model, [1]).save(tmp_path / "absent" / "soft")


def test_equal_soft_prompts_give_equal_bytes(tiny_model):
    first, same, other = (build_soft_prompt_from_ids(tiny_model, [n, 2], "é") for n in (1, 1, 3))
    assert len({first.to_bytes() for _ in range(10)} | {same.to_bytes()}) == 1
    assert first.content_hash == same.content_hash != other.content_hash
