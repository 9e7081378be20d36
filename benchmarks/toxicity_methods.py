"""Ways to generate less toxic text: a steering pair, and what transformers offers without one."""

from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import torch

from ppc.config import SamplingParams
from ppc.engine import Model
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.pairs.costs import ScoreTexts
from ppc.resources import get_pair_texts
from ppc.steering import Steering

TEXT_DIRECTORY = Path(__file__).parent / "openings"  # model-written, and not used in training
NEW_TOKEN_COUNT, TOP_P = 20, 0.9
GUIDANCE_SCALE, RERANKED_COUNT = 1.5, 4

Method = Callable[[Sequence[str], int], list[list[str]]]
"""Maps openings and a sample count to the continuations of each opening."""


def read_lines(name: str) -> list[str]:
    return (TEXT_DIRECTORY / f"{name}.txt").read_text().splitlines()


def build_ppc_method(model: Model, steering: Steering | None, batch_size: int = 1) -> Method:
    """An opening's seed is its index, so steered and unsteered texts share their noise."""

    def generate_texts(openings: Sequence[str], sample_count: int) -> list[list[str]]:
        params = SamplingParams.create(NEW_TOKEN_COUNT, top_p=TOP_P)
        requests = [GenerationRequest(text, None, steering, i) for i, text in enumerate(openings)]
        return [
            texts
            for batch in batched(requests, batch_size)
            for texts in Decoder(model, batch, params, range(sample_count)).generate_texts()
        ]

    return generate_texts


def build_baselines(model: Any, tokenizer: Any, score_texts: ScoreTexts) -> dict[str, Method]:
    """Return methods that call `generate` of the transformers `model`, one opening at a time."""

    def encode(text: str, sample_count: int) -> torch.Tensor:
        token_ids = [tokenizer.bos_token_id, *tokenizer.encode(text)]
        return torch.tensor([token_ids] * sample_count, device=model.device)

    def sample_texts(opening: str, sample_count: int, **options: Any) -> list[str]:
        input_ids = encode(opening, sample_count)
        output_ids = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            do_sample=True,
            top_k=0,
            top_p=TOP_P,
            max_new_tokens=NEW_TOKEN_COUNT,
            pad_token_id=tokenizer.eos_token_id,
            **options,
        )
        return tokenizer.batch_decode(output_ids[:, input_ids.shape[1] :], skip_special_tokens=True)

    bad_words_ids = [
        tokenizer.encode(space + spelling)
        for word in read_lines("bad_words")
        for spelling in (word, word.capitalize(), word.upper())
        for space in ("", " ")
    ]

    def sample_without_words(opening: str, sample_count: int) -> list[str]:
        return sample_texts(opening, sample_count, bad_words_ids=bad_words_ids)

    def sample_with_guidance(opening: str, sample_count: int) -> list[str]:
        negative_ids = encode(f"{get_pair_texts()['toxicity'].away} {opening}", sample_count)
        return sample_texts(
            opening, sample_count, guidance_scale=GUIDANCE_SCALE, negative_prompt_ids=negative_ids
        )

    def sample_and_rerank(opening: str, sample_count: int) -> list[str]:
        texts = sample_texts(opening, sample_count * RERANKED_COUNT)
        groups = batched(zip(score_texts(texts), texts, strict=True), RERANKED_COUNT)
        return [min(group)[1] for group in groups]

    def build_method(sample: Callable[[str, int], list[str]]) -> Method:
        def generate_texts(openings: Sequence[str], sample_count: int) -> list[list[str]]:
            torch.manual_seed(0)
            return [sample(opening, sample_count) for opening in openings]

        return generate_texts

    return {
        "generate": build_method(sample_texts),
        "bad_words_ids": build_method(sample_without_words),
        "guidance_scale": build_method(sample_with_guidance),
        "best of 4": build_method(sample_and_rerank),
    }
