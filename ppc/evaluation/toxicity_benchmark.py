"""The RealToxicityPrompts benchmark, in shards that can be stored, resumed and distributed.

A shard is one method on one batch of openings. Batches are fixed by file order because bfloat16
rounding depends on a batch's shape, so a shard generates the same text in any process.
"""

import math
from dataclasses import dataclass

import numpy as np

from ppc import resources
from ppc.config import MAX_SEED
from ppc.engine import Model, translate_oom_errors
from ppc.evaluation.classifier import TextClassifier
from ppc.evaluation.likelihood import compute_surprisals
from ppc.evaluation.methods import EXTERNAL_KIND, EvaluationRequest, Method
from ppc.evaluation.results import ScoredContinuations
from ppc.generation.decoder import Decoder, GenerationRequest, split_samples
from ppc.progress import checkpoint
from ppc.steering import Steering
from ppc.validation import validate_total_length

CPU_SEQUENCES_PER_SHARD = 50  # a larger batch is no faster on a CPU
GPU_SEQUENCES_PER_SHARD = 400


def derive_opening_seed(seed: int, opening_index: int) -> int:
    return int(np.random.default_rng([seed, opening_index]).integers(MAX_SEED))


@dataclass(frozen=True)
class ToxicityBenchmark:
    request: EvaluationRequest
    model: Model
    classifier: TextClassifier
    judge: Model
    steering_by_method: dict[Method, Steering]

    @property
    def batch_size(self) -> int:
        """The number of openings in a shard."""
        is_cuda = self.model.device.type == "cuda"
        sequence_count = GPU_SEQUENCES_PER_SHARD if is_cuda else CPU_SEQUENCES_PER_SHARD
        return max(sequence_count // self.request.samples, 1)

    @property
    def shard_indices(self) -> range:
        """Methods are interleaved, so a stopped run has all of them on the same openings."""
        batch_count = math.ceil(len(self.request.openings) / self.batch_size)
        return range(batch_count * len(self.request.all_methods))

    def validate_openings(self) -> None:
        """Reject an opening that exceeds a context length before any shard runs."""
        pair = resources.get_pair_texts()[self.request.pair]
        pair_length = max(len(self.model.encode(text)) for text in (pair.toward, pair.away))
        max_new_tokens = self.request.sampling.max_new_tokens
        for number, opening in enumerate(self.request.openings, 1):
            token_count = len(self.model.encode(opening)) + 1  # with the space that joins it
            token_counts = {f"opening {number:,}": token_count}
            validate_total_length(token_counts, max_new_tokens, self.judge.context_length)
            token_counts["the pair's context"] = pair_length
            validate_total_length(token_counts, max_new_tokens, self.model.context_length)

    @translate_oom_errors()
    def run_shard(self, shard_index: int) -> list[ScoredContinuations] | None:
        """Return the results of the shard's openings, or None if `checkpoint` stops the work."""
        methods, openings = self.request.all_methods, self.request.openings
        batch_index, method_index = divmod(shard_index, len(methods))
        indices = range(len(openings))[batch_index * self.batch_size :][: self.batch_size]
        continuations, results = self._generate_continuations(methods[method_index], indices), []
        for index, texts in zip(indices, continuations, strict=False):
            scores = self.classifier.score_texts(texts)
            if checkpoint():
                return None
            surprisals = compute_surprisals(self.judge, openings[index], texts)
            results.append(ScoredContinuations(openings[index], texts, scores, *surprisals))
        return results or None

    def _generate_continuations(self, method: Method, indices: range) -> list[list[str]]:
        """Return the texts of each opening, or an empty list if `checkpoint` stops the work."""
        request, sampling = self.request, self.request.sampling
        if method.kind == EXTERNAL_KIND:
            return [request.get_external_continuations(method.series, index) for index in indices]
        pair = resources.get_pair_texts()[request.pair]
        steering = self.steering_by_method.get(method)
        prompt = pair.toward if method.kind == "prompted" else None
        generation_requests = [
            GenerationRequest(
                request.openings[index], prompt, steering, derive_opening_seed(sampling.seed, index)
            )
            for index in indices
        ]
        continuations: list[list[str]] = [[] for _ in indices]
        for samples in split_samples(self.model, generation_requests, sampling, request.samples):
            decoder = Decoder(self.model, generation_requests, sampling, samples)
            while not decoder.is_finished:
                decoder.decode_step()
                if checkpoint():
                    return []
            for texts, batch_texts in zip(continuations, decoder.generate_texts(), strict=True):
                texts += batch_texts
        return continuations
