import json
import warnings
from dataclasses import replace

import peft
import pytest
import torch
from conftest import (
    PROMPT,
    build_adaptive_prompt,
    build_soft_prompt_from_ids,
    compute_first_output,
    compute_kl,
    load_reference_model,
    save_tiny_model,
)

import ppc
from ppc import resources
from ppc.compression import training
from ppc.config import FORMS

NAMES = ["gpt2", "llama", "gpt2-chat", "llama-chat"]


@pytest.fixture(autouse=True)
def shorten_recompression(monkeypatch):
    monkeypatch.setitem(training.STEP_COUNTS[training.PromptTuning], "quick", 3)


@pytest.fixture(scope="module", params=[(name, form) for name in NAMES for form in FORMS], ids=str)
def model_and_prompt(request, model_directories):
    model = ppc.load_model(model_directories[request.param[0]], precision=torch.float32)
    return model, ppc.compress(model, PROMPT, 5, form=request.param[1], steps=5)


def assert_adapter_equals_soft_prompt(model, directory, soft):
    text = " Hello"
    if model.chat_template:
        template = json.loads((directory / "template.json").read_text())
        text = template["before_message"] + "Hello" + template["after_message"]
    adapted = peft.PeftModel.from_pretrained(load_reference_model(model.name), directory)
    actual = adapted(**model.tokenizer(text, return_tensors="pt")).logits[0, -1].log_softmax(-1)
    expected = compute_first_output(model, "Hello", soft).base_log_probs[0]
    assert compute_kl(expected, actual) < 1e-5


def test_reference_peft_gives_the_distributions_of_the_prompt_or_of_its_recompression(
    model_and_prompt, tmp_path
):
    (model, soft), reports = model_and_prompt, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        paths = ppc.export_peft(model, soft, tmp_path, on_progress=reports.append)
    assert all(b"quick" not in path.read_bytes() for path in paths)
    messages = [str(each.message) for each in caught if each.category is UserWarning]
    if soft.form == "adaptive" or (soft.form == "deep" and "gpt2" in model.name):
        soft = ppc.SoftPrompt.load(tmp_path)
        assert (soft.form, soft.n) == ("embedding", 5)
        assert reports[-1].step == reports[-1].steps > 0
        assert len(messages) == 1 and f"{soft.fidelity:.1%}" in messages[0]
    else:
        assert not reports and not messages
    assert_adapter_equals_soft_prompt(model, tmp_path, soft)


def test_an_adaptive_prompt_without_its_text_is_refused(tiny_model, tmp_path):
    soft = build_adaptive_prompt(tiny_model).without_text()
    with pytest.raises(ppc.InputError, match="no source_text"):
        ppc.export_peft(tiny_model, soft, tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


def test_a_stopped_export_of_several_chunks_writes_an_adapter_without_figures(tmp_path):
    directory = save_tiny_model(tmp_path / "model", "llama", max_position_embeddings=128)
    model = ppc.load_model(directory, "cpu", torch.float32)
    soft = ppc.compress(model, PROMPT * 2, 8, effort="instant")
    with pytest.warns(UserWarning, match="Fidelity: not measured"):
        ppc.export_peft(model, soft, tmp_path, on_progress=lambda _: True)
    assert_adapter_equals_soft_prompt(model, tmp_path, ppc.SoftPrompt.load(tmp_path))


@pytest.mark.parametrize("ending", ["", "\n"])
def test_the_snippet_writes_what_ppc_writes(
    model_and_prompt, tmp_path, monkeypatch, capsys, ending
):
    model, soft = model_and_prompt[0], replace(model_and_prompt[1], source_text=PROMPT + ending)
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
