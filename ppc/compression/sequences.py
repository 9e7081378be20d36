"""Weighted token sequences, their batches, and the sampling of new ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from random import Random

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ppc.engine import CapturedStep, DecodeCache, DecodeShape, Model, PrefixCache
from ppc.engine.cuda_graph import round_up_length
from ppc.progress import checkpoint

CONTINUATION_LENGTH = 64  # tokens; fidelity is defined over this many
CPU_TOKENS_PER_PASS, GPU_TOKENS_PER_PASS = 384, 4096  # a CPU pass is short, so that jobs interleave

type Row = list[tuple[int, float]]  # each token's id, and the loss weight of predicting it


def build_row(token_ids: Sequence[int], weight: float = 1) -> Row:
    return [(token_id, weight) for token_id in token_ids]


def get_token_ids(row: Row) -> list[int]:
    return [token_id for token_id, _ in row]


@dataclass(frozen=True)
class TokenBatch:
    token_ids: Tensor  # [batch, tokens]
    target_ids: Tensor  # the token after each
    loss_weights: Tensor  # of predicting each target; 0 in padding

    @classmethod
    def from_rows(cls, rows: Sequence[Row], max_length: int, device: torch.device) -> "TokenBatch":
        """Pad `rows` to one length, of at most `max_length`. A row's last token is not an input."""
        length = min(round_up_length(max(map(len, rows)) - 1, device), max_length) + 1
        pairs = torch.tensor(
            [row[:length] + [(0, 0.0)] * (length - len(row)) for row in rows], dtype=torch.float64
        )
        token_ids, weights = pairs[..., 0].long().to(device), pairs[..., 1].float().to(device)
        return cls(token_ids[:, :-1], token_ids[:, 1:], weights[:, 1:])


@dataclass(frozen=True)
class Samples:
    rows: list[Row]
    token_frequencies: Tensor  # [vocab_size]: each token's mean probability along `rows`


def get_tokens_per_pass(device: torch.device) -> int:
    return CPU_TOKENS_PER_PASS if device.type == "cpu" else GPU_TOKENS_PER_PASS


def group_rows(rows: Sequence[Row], token_count: int) -> Iterator[list[Row]]:
    """Yield groups of rows of similar length, each with about `token_count` tokens."""
    remaining = sorted(rows, key=len, reverse=True)
    while remaining:
        row_count = max(round(token_count / len(remaining[0])), 1)
        yield remaining[:row_count]
        remaining = remaining[row_count:]


def iterate_shuffled[T](items: Sequence[T], random: Random) -> Iterator[T]:
    """Yield `items` endlessly, in a new order in each epoch."""
    while True:
        yield from random.sample(items, len(items))


class SamplingRunner:
    """The buffers and the graph for sampling by the inverse CDF, at temperature 1."""

    def __init__(self, model: Model, shape: DecodeShape) -> None:
        self.cache = DecodeCache(model, shape)
        self.quantiles = torch.empty(shape.samples_per_prefix, 1, device=model.device)
        self.probabilities = self.quantiles.new_empty(len(self.quantiles), model.vocab_size)
        state = [self.probabilities, *self.cache.mutable_state]
        self.captured_step = CapturedStep[Tensor](model.device, state)

    def run_step(self, model: Model) -> Tensor:
        """Append the token at each of `quantiles`, update `probabilities`, and return the ids."""
        cumulative = self.probabilities.cumsum_(-1)
        token_ids = torch.searchsorted(cumulative, self.quantiles * cumulative[:, -1:])
        self.cache.append(model, token_ids.clamp_(max=model.vocab_size - 1)[None])
        log_probs = model.compute_log_probs(self.cache.hidden_states[0])
        torch.exp(log_probs, out=self.probabilities)
        return token_ids[:, 0]


def sample_rows(
    model: Model,
    prefix: PrefixCache,
    turns: Sequence[list[int]],
    length: int,
    generator: torch.Generator,
) -> Samples:
    """Sample `length` tokens after each of `turns`, which are empty for a base model.

    Each row is its turn, with weight 0, the samples, and one more target. A chat reply stops at its
    end-of-turn token, while a base model continues past it, as in fidelity's definition.
    """
    rows, totals = [], torch.zeros(model.vocab_size, device=model.device)
    for batch in batched(turns, model.get_max_batch_size(length + max(map(len, turns)))):
        sampled_ids = _sample_token_ids(model, prefix, batch, length, generator, totals)
        for turn, token_ids in zip(batch, sampled_ids, strict=True):
            ends = [i for i, token_id in enumerate(token_ids) if token_id in model.eos_token_ids]
            token_ids = token_ids[: ends[0] + 1] if turn and ends else [*token_ids, 0]
            rows.append(build_row(turn, 0) + build_row(token_ids))
    return Samples(rows, totals / totals.sum())


def _sample_token_ids(
    model: Model,
    prefix: PrefixCache,
    turns: Sequence[list[int]],
    length: int,
    generator: torch.Generator,
    probability_sums: Tensor,
) -> list[list[int]]:
    """Sample one batch, and add every step's distributions to `probability_sums`."""
    batch_size, device = len(turns), model.device
    turn_ids = pad_sequence([torch.tensor(turn).long() for turn in turns], True).to(device)
    # One quantile from each 1 / batch_size of the mass covers the likely tokens evenly.
    strata = torch.rand(length, batch_size, generator=generator).argsort(1)
    quantiles = (strata + torch.rand(length, batch_size, generator=generator)) / batch_size
    shape = DecodeShape.from_prefixes([prefix], batch_size, turn_ids.shape[1] + length)
    build, token_ids = partial(SamplingRunner, model, shape), []
    with model.graph_cache.acquire((SamplingRunner, shape), build, device) as runner:
        runner.cache.load([prefix])
        remaining = turn_ids.new_tensor(list(map(len, turns))).view(1, -1, 1)
        column_count = max(get_tokens_per_pass(device) // batch_size, 1)
        for columns in turn_ids.split(column_count, 1) if any(turns) else ():
            runner.cache.append(model, columns[None], remaining.clamp(0, columns.shape[1]))
            remaining = remaining - columns.shape[1]
            checkpoint()
        runner.probabilities.copy_(model.compute_log_probs(runner.cache.hidden_states[0]).exp())
        for step_quantiles in quantiles[..., None].to(device):
            runner.quantiles.copy_(step_quantiles)
            token_ids.append(runner.captured_step.run(partial(runner.run_step, model)).clone())
            probability_sums += runner.probabilities.sum(0)
            checkpoint()
    return torch.stack(token_ids, 1).tolist()
