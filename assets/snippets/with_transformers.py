from inspect import signature

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, DynamicCache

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


def attend(module, query, key, value, _, scaling=None, sliding_window=None, softcap=None, **__):
    """Attend to the cache, and to each head's own slots of an adaptive prompt."""
    group_size, longest = query.shape[1] // key.shape[1], soft["lengths"].max()
    offsets = torch.arange(key.shape[2]) - template_length  # from the end of the soft prompt
    key_offsets, outputs = offsets - longest * (offsets < 0), []
    for head in range(key.shape[1]):
        index = module.layer_idx * key.shape[1] + head
        keys, values, biases = (packed[name][index] for name in ("keys", "values", "biases"))
        queries = query[0, head * group_size : (head + 1) * group_size]
        scores = queries @ torch.cat([keys, key[0, head]]).T * (scaling or key.shape[3] ** -0.5)
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        scores[..., : len(keys)] += biases
        all_offsets = torch.cat([torch.arange(-len(keys), 0), key_offsets])
        distances = offsets[-query.shape[2] :, None] - all_offsets
        is_masked = (distances < 0) | (distances >= (sliding_window or torch.inf))
        weights = scores.masked_fill(is_masked, -torch.inf).softmax(-1)
        outputs.append(weights @ torch.cat([values, value[0, head]]))
    return torch.cat(outputs).transpose(0, 1)[None], None


ends_in_space = metadata.get("ends_in_space") == "True" or metadata["source_text"][-1:].isspace()
text = opening if ends_in_space or opening[0].isspace() else " " + opening
if metadata["placement"] == "system":  # a chat model: the template's prefix goes first
    chat = [{"role": "system", "content": "<soft>"}, {"role": "user", "content": opening}]
    rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prefix, text = rendered.split("<soft>", 1)
    model(encode(prefix), **inputs)
if metadata["form"] == "embedding":
    model(inputs_embeds=soft["embeddings"][None].float(), **inputs)
elif metadata["form"] == "adaptive":
    soft.setdefault("biases", torch.zeros(len(soft["keys"])))
    lengths, template_length = soft["lengths"].flatten().tolist(), cache.get_seq_length()
    packed = {name: soft[name].float().split(lengths) for name in ("keys", "values", "biases")}
    AttentionInterface.register("adaptive", attend)
    model.set_attn_implementation("adaptive")
    assert model.is_backend_compatible(), "This model's attention function cannot be replaced."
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
