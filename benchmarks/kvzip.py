"""python -m benchmarks.kvzip: greedy replies after KVzip. Runs in kvpress's own environment."""

import json
import tomllib
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import typer
from kvpress import KVzipPress
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

MAX_NEW_TOKENS = 32


def generate_replies(model: Any, cache: Any, questions: list[list[int]]) -> list[list[int]]:
    """Decode `questions` in parallel as one masked sequence: KVzipPress needs batch size 1."""
    replies: list[list[int]] = [[] for _ in questions]
    start, index, rows = cache.get_seq_length(), 0, list(range(len(questions)))
    key_rows = torch.full((start,), -1)  # each key's question, or -1 for the shared context
    while rows:
        token_ids = torch.tensor([[(questions[row] + replies[row])[index] for row in rows]])
        key_rows = torch.cat([key_rows, torch.tensor(rows)])
        mask = (key_rows == torch.tensor(rows)[:, None]) | (key_rows < 0)
        output = model(
            token_ids, mask[None, None], torch.full_like(token_ids, start + index), cache
        )
        index += 1
        for row, token_id in zip(list(rows), output.logits[0].argmax(-1).tolist(), strict=True):
            if index >= len(questions[row]):
                replies[row].append(token_id)
                if token_id == model.config.eos_token_id or len(replies[row]) == MAX_NEW_TOKENS:
                    rows.remove(row)
    cache.crop(start)
    return replies


@torch.inference_mode()
def main(prompts_path: Path, ratios: list[float], model_name: str, output_path: Path) -> None:
    """Write {ratio: {prompt name: {"seconds", "replies"}}}. Ratio 1 is always included."""
    model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(model_name)
    messages = [{"role": role, "content": "\0"} for role in ("system", "user")]
    template = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prefix, separator, suffix = template.split("\0")
    results: dict[str, dict[str, object]] = {}
    for prompt in tomllib.loads(prompts_path.read_text("utf-8"))["prompts"]:
        turns = [separator + case.rsplit(" | ", 1)[0] + suffix for case in prompt["cases"]]
        encoding = tokenizer([prefix, prompt["text"], *turns], add_special_tokens=False)
        prefix_ids, prompt_ids, *questions = encoding.input_ids
        press, cache = KVzipPress(0.5, n_sink=len(prefix_ids)), DynamicCache()
        # The scores do not depend on the ratio, so keep them and defer the eviction.
        press.compress_post = lambda _, press=press: setattr(press, "scores", press.score_val)
        with press(model):
            # The default is a user turn's prefix, which leaves the first prompt tokens unscored.
            press.prefix_length, start_time = len(prefix_ids), perf_counter()
            model.model(input_ids=torch.tensor([prefix_ids + prompt_ids]), past_key_values=cache)
            prefill_seconds = perf_counter() - start_time
        scoring_seconds = perf_counter() - start_time
        for ratio in sorted({1, *ratios}):  # ascending, because eviction overwrites cached keys
            press.compression_ratio = len(prompt_ids) * (1 - 1 / ratio) / cache.get_seq_length()
            press.score_val, start_time = press.scores, perf_counter()
            KVzipPress.compress_post(press, model)
            seconds = scoring_seconds + perf_counter() - start_time
            replies = generate_replies(model, cache, questions)
            results.setdefault(f"{ratio:g}", {})[prompt["name"]] = {
                "seconds": seconds if ratio > 1 else prefill_seconds,
                "replies": tokenizer.batch_decode(replies, skip_special_tokens=True),
            }
            output_path.write_text(json.dumps(results, indent=2), "utf-8")


if __name__ == "__main__":
    typer.run(main)
