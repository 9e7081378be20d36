"""Temperature, top-p, and Gumbel noise that depends only on the seed, sample, step and token id."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ppc.config import SamplingParams
from ppc.engine.backend import find_columns_above, sort_descending

MIN_TEMPERATURE = 1e-6  # a smaller divisor could overflow, and sampling is already greedy here
NOISE_OFFSET_COUNT = 2**21  # so a token of probability 1e-6 can still be sampled


@dataclass(frozen=True)
class TokenDistribution:
    """Unnormalized log-probabilities of candidate tokens. Other tokens have probability 0."""

    scores: Tensor  # [batch, candidates]
    token_ids: Tensor | None = None  # [candidates], or None for the whole vocabulary

    def select_candidates(self, values: Tensor) -> Tensor:
        """Map `values` [..., vocab_size] to [..., candidates]."""
        if self.token_ids is None:
            return values
        return values.gather(-1, self.token_ids.expand(*values.shape[:-1], -1))

    def compute_probabilities(self, vocab_size: int) -> Tensor:
        probabilities = self.scores.softmax(-1)
        if self.token_ids is None:
            return probabilities
        zeros = probabilities.new_zeros(len(probabilities), vocab_size)
        return zeros.index_copy_(1, self.token_ids, probabilities)

    def sample_token_ids(self, noise_table: Tensor, offsets: Tensor) -> Tensor:
        """Sample one id for each of `offsets` [batch], by the Gumbel-max trick."""
        token_ids = self.token_ids
        if token_ids is None:
            token_ids = torch.arange(self.scores.shape[1], device=self.scores.device)
        noise = noise_table[offsets[:, None] + token_ids]  # `take` has no MPS kernel before 2.15
        return token_ids[(self.scores + noise).argmax(-1)]


class SortedLogProbs:
    """Finds top-p thresholds of `log_probs` [batch, vocab_size], which may be unnormalized."""

    def __init__(self, log_probs: Tensor) -> None:
        self._sorted = sort_descending(log_probs)
        self._cumulative: dict[float, Tensor] = {}

    def find_threshold(self, top_p: float | Tensor, temperature: float) -> Tensor:
        """Return [batch, 1]: the least log-probability in the smallest set of mass `top_p`."""
        if temperature == 0:
            return self._sorted[:, :1]
        if isinstance(top_p, float | int) and top_p >= 1:  # the sum may round up to 1 early
            return self._sorted[:, -1:]
        if temperature not in self._cumulative:
            probabilities = apply_temperature(self._sorted, temperature).softmax(-1)
            self._cumulative[temperature] = probabilities.cumsum_(-1)
        cumulative = self._cumulative[temperature]
        indices = torch.searchsorted(cumulative, cumulative[:, -1:] * top_p)
        return self._sorted.gather(1, indices.clamp_(max=cumulative.shape[1] - 1))

    def find_rank_threshold(self, rank: int) -> Tensor:
        """Return [batch, 1]: the least log-probability among the `rank` likeliest tokens."""
        return self._sorted[:, :rank][:, -1:]


def apply_temperature(scores: Tensor, temperature: float) -> Tensor:
    return scores if temperature == 1 else scores / max(temperature, MIN_TEMPERATURE)


def apply_threshold(log_probs: Tensor, thresholds: Tensor) -> TokenDistribution:
    """Keep the tokens whose log-probability is at least `thresholds` [batch, 1]."""
    token_ids = find_columns_above(log_probs, thresholds)
    scores = TokenDistribution(log_probs, token_ids).select_candidates(log_probs)
    return TokenDistribution(scores.masked_fill(scores < thresholds, -torch.inf), token_ids)


def apply_sampling_params(log_probs: Tensor, sampling_params: SamplingParams) -> TokenDistribution:
    """Apply temperature and then top-p to `log_probs` [batch, vocab_size]."""
    top_p, temperature = sampling_params.top_p, sampling_params.temperature
    if temperature == 0:
        return apply_threshold(log_probs, log_probs.amax(-1, keepdim=True))
    nucleus = TokenDistribution(log_probs)
    if top_p < 1:
        thresholds = SortedLogProbs(log_probs).find_threshold(top_p, temperature)
        nucleus = apply_threshold(log_probs, thresholds)
    return TokenDistribution(apply_temperature(nucleus.scores, temperature), nucleus.token_ids)


@cache
def get_noise_table(vocab_size: int, device: torch.device) -> Tensor:
    """Return fixed Gumbel noise. A token's noise is at its id plus the offset of its step.

    A lookup takes two kernels, where hashing each token id would take twenty.
    """
    uniform = np.random.default_rng(0).random(NOISE_OFFSET_COUNT + vocab_size - 1)
    return torch.from_numpy(-np.log(-np.log(uniform))).float().to(device)


def compute_noise_offsets(seed: int, samples: range, step_count: int) -> Tensor:
    """Return the [step_count, samples] offsets into the noise table for `seed`."""
    bits = np.array([seed], dtype=np.uint64)
    for counter in np.array(samples), np.arange(step_count)[:, None], np.array([0]):
        bits = _mix_bits(bits) + counter.astype(np.uint64)
    return torch.from_numpy((bits % NOISE_OFFSET_COUNT).astype(np.int64))


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    """One step of SplitMix64."""
    bits = bits + 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
