"""The duration and fidelity of compression methods, on samples that none of them has seen."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import mean

import torch

import ppc
from benchmarks.tables import measure_duration, print_table
from ppc.config import SamplingParams
from ppc.engine import PrefixCache, run_forward
from ppc.engine.conversation import Opening
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.prompting.prompt_context import Prompt, PromptContext

SHORT_LENGTH, LONG_LENGTH, LONG_SEQUENCE_COUNT = 64, 256, 4

type Method = Callable[[str], Prompt]
type Continuation = tuple[list[int], list[int]]  # the chat turn, if any, and the sampled ids


def sample_continuations(
    model: ppc.Model, text: str, messages: Sequence[Opening]
) -> list[Continuation]:
    """Return one sample for each message. The first LONG_SEQUENCE_COUNT are long."""
    sampler = model if model.chat_template else replace(model, eos_token_ids=frozenset())
    requests = [GenerationRequest(each, text, seed=1000 + i) for i, each in enumerate(messages)]
    sampled_ids = []
    for batch, length in (
        (requests[:LONG_SEQUENCE_COUNT], LONG_LENGTH),
        (requests[LONG_SEQUENCE_COUNT:], SHORT_LENGTH),
    ):
        decoder = Decoder(sampler, batch, SamplingParams(length, 1, 1, 0))
        decoder.generate_texts()
        sampled_ids += [[token.id for token in tokens] for (tokens,) in decoder.read_tokens()]
    turns = [model.encode_user_turn(message) if model.chat_template else [] for message in messages]
    return list(zip(turns, sampled_ids, strict=True))


class FidelityScorer:
    """Uses the whole vocabulary, and shares no samples with ppc's own check."""

    def __init__(
        self, model: ppc.Model, text: str, messages: Sequence[Opening] = ("",) * 12
    ) -> None:
        self._model, self._continuations = model, sample_continuations(model, text, messages)
        self._teacher_states = self._compute_states(PromptContext.from_prompt(model, text).prefix)
        self._no_prompt_kls = self._compute_kls(None)

    def compute_fidelities(self, prompt: Prompt) -> tuple[float, float]:
        """Return the fidelity over SHORT_LENGTH and over LONG_LENGTH tokens."""
        short, long = (1 - self._compute_kls(prompt) / self._no_prompt_kls).tolist()
        return short, long

    def _compute_states(self, prefix: PrefixCache) -> list[torch.Tensor]:
        model = self._model
        return [
            run_forward(model, prefix, model.embed_tokens([turn + ids])).hidden_states[
                0, len(turn) :
            ]
            for turn, ids in self._continuations
        ]

    def _compute_kls(self, prompt: Prompt) -> torch.Tensor:
        student_states = self._compute_states(PromptContext.from_prompt(self._model, prompt).prefix)
        kls = []
        for states in zip(self._teacher_states, student_states, strict=True):
            hard, soft = map(self._model.compute_log_probs, states)
            kls.append((hard.exp() * (hard - soft)).sum(-1))
        groups = [each[:SHORT_LENGTH] for each in kls], kls[:LONG_SEQUENCE_COUNT]
        return torch.stack([torch.cat(group).sum() for group in groups])


@dataclass
class FidelityBenchmark:
    """Prints one table for each comparison, and reuses the samples of each prompt."""

    create_scorer: Callable[[str], FidelityScorer]
    _scorers: dict[str, FidelityScorer] = field(default_factory=dict)

    def print_comparison(
        self, title: str, texts: Sequence[str], methods: Mapping[str, Method]
    ) -> None:
        rows = []
        for name, method in methods.items():
            seconds, short, long = zip(
                *(self._measure(method, text) for text in texts), strict=True
            )
            fidelities = mean(short), min(short), mean(long), min(long)
            rows.append([name, f"{mean(seconds):.2f} s", *(f"{each:.1%}" for each in fidelities)])
        header = "Method", "Time", "Fidelity", "Worst", "Over 256 tokens", "Worst"
        print_table(f"{title} ({len(texts)} prompts)", header, rows)

    def _measure(self, method: Method, text: str) -> tuple[float, float, float]:
        if text not in self._scorers:
            self._scorers[text] = self.create_scorer(text)
        prompt, seconds = measure_duration(partial(method, text))
        return seconds, *self._scorers[text].compute_fidelities(prompt)


def compress_uncached(model: ppc.Model, n: int, form: str, effort: str, text: str) -> Prompt:
    """Compress `text` without the samples and recordings of earlier calls."""
    model.cache.clear()
    return ppc.compress(model, text, n, form=form, effort=effort)
