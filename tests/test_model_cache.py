"""`model.cache`, and the reuse of a hard prompt's prefill through it."""

from dataclasses import replace

import pytest
import torch
from conftest import PROMPT

import ppc
from ppc.engine import memory, prefill_prompt, prefix_cache, release_memory, run_forward


@pytest.fixture
def model(tiny_model):
    """A copy with an empty cache."""
    return replace(tiny_model)


def test_the_cache_evicts_the_least_recently_used_entry(model, monkeypatch):
    monkeypatch.setattr(memory, "get_batch_bytes", lambda _: 100)
    sizes = {"first": 10, "second": 10, "oversized": 26, "third": 10}
    for key, size in sizes.items():
        model.cache.get("first")
        assert len(model.cache.get_or_compute(key, lambda size=size: torch.zeros(size))) == size
    assert [key for key in sizes if model.cache.get(key) is not None] == ["first", "third"]


def test_the_entry_count_is_bounded_and_release_memory_empties_the_cache(model):
    for key in range(memory.MAX_CACHE_ENTRIES + 1):
        model.cache.set(key, "value")
    assert (model.cache.get(0), model.cache.get(1)) == (None, "value")
    release_memory()
    assert model.cache.get(1) is None


def test_a_hard_prompt_is_prefilled_once_and_never_modified(model, monkeypatch):
    texts = ppc.generate(model, "So", prompt=PROMPT, samples=2, seed=0)
    prefix = prefill_prompt(model, model.encode_prompt(PROMPT))
    keys, values = prefix.keys.clone(), prefix.values.clone()
    monkeypatch.delattr(prefix_cache, "run_forward")
    assert ppc.generate(model, "So", prompt=PROMPT, samples=2, seed=0) == texts
    tokens = ppc.stream(model, "So", prompt=PROMPT, seed=0)
    assert "".join(token.text for token in tokens) == texts[0]
    assert torch.equal(prefix.keys, keys) and torch.equal(prefix.values, values)
    with pytest.raises(NameError):
        ppc.generate(model, prompt=PROMPT + "!")


def test_a_prefill_that_was_cached_in_inference_mode_supports_gradients(model):
    with torch.inference_mode():
        prefix = prefill_prompt(model, [1, 2])
    assert prefix is prefill_prompt(model, torch.tensor([1, 2]))
    assert not prefix.keys.is_inference()
    embeddings = model.embed_tokens([[3]]).requires_grad_()
    run_forward(model, prefix, embeddings).hidden_states[..., 0].sum().backward()
    assert embeddings.grad.any()
