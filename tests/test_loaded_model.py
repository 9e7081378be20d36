"""`load_model` on a transformers model and tokenizer that the caller has already loaded."""

import peft
import pytest
import torch
import transformers
from conftest import PROMPT, load_reference_model, save_tiny_model

import ppc


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt2", torch.float32), ("llama", torch.bfloat16)], ids=str
)
def test_a_loaded_model_equals_its_checkpoint_and_is_not_modified(tmp_path, family, dtype):
    directory = save_tiny_model(tmp_path, family)
    original = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=dtype).train()
    original.save_pretrained(directory := tmp_path / "converted")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.save_pretrained(directory)
    tokenizer.backend_tokenizer.enable_truncation(3)
    weights = {name: weight.clone() for name, weight in original.state_dict().items()}
    description = str(original), original.config.to_dict(), original.config._attn_implementation

    model, expected = ppc.load_model(original, tokenizer=tokenizer), ppc.load_model(directory)
    assert model.fingerprint == expected.fingerprint
    assert ppc.generate(model, PROMPT, seed=0) == ppc.generate(expected, PROMPT, seed=0)

    torch.testing.assert_close(original.state_dict(), weights, rtol=0, atol=0)
    assert description == (
        str(original),
        original.config.to_dict(),
        original.config._attn_implementation,
    )
    assert original.training and all(weight.requires_grad for weight in original.parameters())
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 3
    assert original.generate(torch.tensor([[1]]), min_new_tokens=2, max_new_tokens=2).numel() == 3


def test_the_weights_in_memory_are_used_and_the_tokenizer_is_optional(tiny_model):
    original = load_reference_model(tiny_model.name)
    original.get_input_embeddings().weight.neg_()
    model = ppc.load_model(original)
    assert model.name == tiny_model.name and model.fingerprint != tiny_model.fingerprint


def test_an_unsupported_object_is_refused(model_directories):
    original = load_reference_model(model_directories["llama"])
    with pytest.raises(ppc.InputError, match="LlamaModel, not a causal language model"):
        ppc.load_model(original.base_model)
    with pytest.raises(ppc.InputError, match="tokenizer must be"):
        ppc.load_model(original, tokenizer="gpt2")
    adapted = peft.get_peft_model(original, peft.LoraConfig(task_type="CAUSAL_LM"))
    with pytest.raises(ppc.InputError, match="merge_and_unload"):
        ppc.load_model(adapted)
    with pytest.raises(ppc.InputError, match="unmerged adapter"):
        ppc.load_model(original)
    assert ppc.generate(ppc.load_model(adapted.merge_and_unload()), max_new_tokens=1)
