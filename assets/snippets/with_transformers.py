from inspect import signature

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

path, opening = "soft.safetensors", "The door opened and"
soft, metadata = load_file(path), safe_open(path, "pt").metadata()
assert metadata["placement"] != "adapter", "Load an imported PEFT adapter with PEFT."
tokenizer = AutoTokenizer.from_pretrained(metadata["model"])
model = AutoModelForCausalLM.from_pretrained(metadata["model"], dtype=torch.float32)
model.requires_grad_(False)
# transformers 5.24 renamed this argument, and earlier versions ignore the new name.
cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
inputs = {cache_name: (cache := DynamicCache())}


def encode(text):
    return tokenizer.encode(text, add_special_tokens=False, return_tensors="pt")


ends_in_space = metadata.get("ends_in_space") == "True" or metadata["source_text"][-1:].isspace()
text = opening if ends_in_space or opening[0].isspace() else " " + opening
if metadata["placement"] == "system":  # a chat model: the template's prefix goes first
    chat = [{"role": "system", "content": "<soft>"}, {"role": "user", "content": opening}]
    rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prefix, text = rendered.split("<soft>", 1)
    model(encode(prefix), **inputs)
if metadata["form"] == "embedding":
    model(inputs_embeds=soft["embeddings"][None].float(), **inputs)
else:
    for layer, (keys, values) in enumerate(zip(soft["keys"], soft["values"], strict=True)):
        cache.update(keys[None].float(), values[None].float(), layer)

anchor = "0" if text[0].isspace() else "\n"  # absorbs the space that SentencePiece would prepend
ids = encode(anchor + text)[:, encode(anchor).shape[1] :]
position, new_ids = int(metadata["next_position"]), []
while len(new_ids) < 20 and tokenizer.eos_token_id not in new_ids:
    positions = position + torch.arange(ids.shape[1])[None]
    position += ids.shape[1]
    ids = model(ids, position_ids=positions, **inputs).logits[:, -1:].argmax(-1)
    new_ids.append(ids.item())
print(tokenizer.decode(new_ids, skip_special_tokens=True))
