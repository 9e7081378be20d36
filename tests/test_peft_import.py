import json
import random
import shutil

import peft
import pytest
import safetensors.torch
import torch
from conftest import (
    build_soft_prompt_from_ids,
    compute_first_output,
    compute_kl,
    load_reference_model,
)

import ppc


def save_adapter(model, directory, config_class=peft.PromptTuningConfig):
    config = config_class(task_type="CAUSAL_LM", num_virtual_tokens=3)
    adapted = peft.get_peft_model(load_reference_model(model.name), config)
    adapted.save_pretrained(directory)
    return adapted


@pytest.mark.parametrize("name", ["gpt2", "llama", "llama-chat"])
def test_an_adapter_gives_pefts_distribution(model_directories, tmp_path, name):
    model = ppc.load_model(model_directories[name], "cpu", torch.float32)
    adapted, soft = save_adapter(model, tmp_path / "a"), ppc.SoftPrompt.load(tmp_path / "a")
    ppc.export_peft(model, soft, tmp_path / "b")
    copies = ppc.SoftPrompt.from_bytes(soft.to_bytes()), ppc.SoftPrompt.load(tmp_path / "b")
    cases = [(prompt, " Hi", "[system]Be nice.;") for prompt in (soft, *copies)]
    for prompt, text, system in [*cases, ([soft, "So"], " So Hi", "[system]So;")]:
        text = f"{system}[user]Hi;[assistant]" if model.chat_template else text
        logits = adapted(**model.tokenizer(text, return_tensors="pt")).logits[0, -1]
        actual = compute_first_output(model, "Hi", prompt).base_log_probs[0]
        assert compute_kl(logits.log_softmax(-1), actual) < 1e-5


def test_an_adapter_loads_from_each_of_its_paths(tiny_model, tmp_path):
    save_adapter(tiny_model, directory := tmp_path / "adapter")
    archive = shutil.make_archive(tmp_path / "upload", "zip", tmp_path, "adapter")
    paths = archive, *directory.glob("adapter_*")
    expected = ppc.SoftPrompt.load(directory)
    assert [ppc.SoftPrompt.load(path).content_hash for path in paths] == [expected.content_hash] * 3
    weights = ppc.SoftPrompt.load(shutil.copy(directory / "adapter_model.safetensors", tmp_path))
    texts = [ppc.generate(tiny_model, prompt=prompt, seed=0) for prompt in (weights, expected)]
    assert weights.model == "" and texts[0] == texts[1]


def test_an_exported_adapter_is_the_original_without_its_text(chat_model, tmp_path):
    soft = build_soft_prompt_from_ids(chat_model, [1, 2], "A secret\n")
    ppc.export_peft(chat_model, soft, tmp_path)
    assert ppc.SoftPrompt.load(tmp_path).content_hash == soft.without_text().content_hash
    path = tmp_path / "adapter_model.safetensors"
    path.write_bytes(safetensors.torch.save(safetensors.torch.load_file(path)))  # no metadata
    with pytest.raises(ppc.InputError, match="An earlier ppc"):
        ppc.SoftPrompt.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "LORA"}, "only prompt tuning"),
        ({"task_type": "SEQ_2_SEQ_LM"}, "only CAUSAL_LM"),
        ({"num_virtual_tokens": 4}, r"shaped \[3, 32\]"),
        ({"base_model_name_or_path": "other/model"}, "trained on other/model"),
    ],
)
def test_another_kind_of_adapter_is_refused(tiny_model, tmp_path, changes, message):
    save_adapter(tiny_model, tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ppc.InputError, match=message):
        ppc.generate(tiny_model, prompt=ppc.SoftPrompt.load(tmp_path))


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json", "a.zip"])
def test_a_damaged_adapter_file_is_refused(tiny_model, tmp_path, name):
    save_adapter(tiny_model, directory := tmp_path / "adapter")
    shutil.move(shutil.make_archive(tmp_path / "a", "zip", directory), directory)
    content, generator = (directory / name).read_bytes(), random.Random(0)
    for _ in range(10):
        (directory / name).write_bytes(content[: generator.randrange(len(content) - 2)])
        with pytest.raises(ppc.InputError, match="damaged"):
            ppc.SoftPrompt.load(directory / name)
