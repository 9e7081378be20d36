# Untested. For the embedding form on a model without a chat template.
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM

file = safe_open("soft.safetensors", "pt")
name = file.metadata()["model"]
ids = AutoTokenizer.from_pretrained(name).encode(" The door opened and", add_special_tokens=False)
weight = AutoModelForCausalLM.from_pretrained(name).get_input_embeddings().weight.detach()
embeddings = torch.cat([file.get_tensor("embeddings").to(weight.dtype), weight[ids]])
(result,) = LLM(name, enable_prompt_embeds=True).generate({"prompt_embeds": embeddings})
print(result.outputs[0].text)
