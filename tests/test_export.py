import json
from dataclasses import replace

import peft
import pytest
import torch
from conftest import (
    PROMPT,
    build_soft_prompt_from_ids,
    compute_first_output,
    compute_kl,
    load_reference_model,
)

import ppc
from ppc import resources
from ppc.config import FORMS

NAMES = ["gpt2", "llama", "gpt2-chat", "llama-chat"]


@pytest.fixture(scope="module", params=[(name, form) for name in NAMES for form in FORMS], ids=str)
def made(request, model_directories):
    model = ppc.load_model(model_directories[request.param[0]], precision=torch.float32)
    return model, ppc.compress(model, PROMPT, 5, form=request.param[1], steps=5)


def test_reference_peft_gives_ppcs_distributions_or_the_export_is_refused(made, tmp_path):
    model, soft = made
    if soft.form == "deep" and "gpt2" in model.name:
        with pytest.raises(ppc.InputError, match=r"no rotary positions.*embedding form"):
            ppc.export_peft(model, soft, tmp_path / "adapter")
        assert not (tmp_path / "adapter").exists()
        return
    assert all(b"quick" not in path.read_bytes() for path in ppc.export_peft(model, soft, tmp_path))
    text = " Hello"
    if model.chat_template:
        rest = json.loads((tmp_path / "template.json").read_text())
        text = rest["before_message"] + "Hello" + rest["after_message"]
    adapted = peft.PeftModel.from_pretrained(load_reference_model(model.name), tmp_path)
    actual = adapted(**model.tokenizer(text, return_tensors="pt")).logits[0, -1].log_softmax(-1)
    expected = compute_first_output(model, "Hello", soft).base_log_probs[0]
    assert compute_kl(expected, actual) < 1e-5


@pytest.mark.parametrize("ending", ["", "\n"])
def test_the_snippet_writes_what_ppc_writes(made, tmp_path, monkeypatch, capsys, ending):
    model, soft = made[0], replace(made[1], source_text=PROMPT + ending)
    monkeypatch.chdir(tmp_path)
    soft.save("soft.safetensors")
    exec(resources.read_snippet("transformers"), {})
    (expected,) = ppc.generate(
        model, "The door opened and", prompt=soft, temperature=0, max_new_tokens=20
    )
    assert capsys.readouterr().out.rstrip("\n\ufffd") == expected.rstrip("\n\ufffd")


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_copy_without_its_text_writes_the_same(tiny_model, ending):
    soft = build_soft_prompt_from_ids(tiny_model, [1, 2], "A secret" + ending)
    content = soft.without_text().to_bytes()
    texts = [
        ppc.generate(tiny_model, "So", prompt=prompt, seed=0)
        for prompt in (soft, ppc.SoftPrompt.from_bytes(content))
    ]
    assert b"secret" not in content and texts[0] == texts[1]
