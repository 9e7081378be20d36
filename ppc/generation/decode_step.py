"""One decode step on token ids: log-probabilities, steering, sampling and the next forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ppc.config import MAX_NEW_TOKENS, SamplingParams
from ppc.engine import CapturedStep, DecodeCache, DecodeShape, Model, PrefixCache
from ppc.engine.backend import copy_from_host
from ppc.engine.sampling import TokenDistribution, apply_sampling_params, get_noise_table
from ppc.steering.rule import SteeringRule, resize_log_probs

PrefixIndex = tuple[int, int]  # the index of a model, and of a prefix in that model's DecodeCache


@dataclass(frozen=True)
class RequestLayout:
    """The prefixes that one request reads. All of them are followed by its sampled tokens."""

    base: PrefixIndex
    reference: PrefixIndex | None
    toward: tuple[PrefixIndex, ...]
    away: tuple[PrefixIndex, ...]
    rule: SteeringRule | None


@dataclass(frozen=True)
class DecodeLayout:
    """Everything that is constant in a decode step. Equal layouts share a CUDA graph."""

    requests: tuple[RequestLayout, ...]
    shapes: tuple[DecodeShape, ...]  # for each model
    model_ids: tuple[int, ...]
    sampling_params: SamplingParams  # only temperature and top_p are used


@dataclass(frozen=True)
class StepOutput:
    """One request's next token. Log-probabilities are [samples, vocab_size], before sampling."""

    base_log_probs: Tensor
    reference_log_probs: Tensor | None
    toward_log_probs: list[Tensor]  # for each pair
    away_log_probs: list[Tensor]
    distribution: TokenDistribution


class DecodeRunner:
    """The static buffers and the graph for one DecodeLayout. `models[0]` is the base model."""

    def __init__(self, models: Sequence[Model], layout: DecodeLayout) -> None:
        self.layout, device = layout, models[0].device
        self._context_models = models[1:]  # so that their ids in the layout are not reused
        self._caches = list(map(DecodeCache, models, layout.shapes))
        request_indices = {
            prefix: index
            for index, request in enumerate(layout.requests)
            for prefix in (request.base, request.reference, *request.toward, *request.away)
        }
        self._request_indices = [  # of each prefix, for each model
            torch.tensor(
                [request_indices[index, i] for i in range(shape.prefix_count)], device=device
            )
            for index, shape in enumerate(layout.shapes)
        ]
        self._noise_table = get_noise_table(models[0].vocab_size, device)
        size = MAX_NEW_TOKENS, len(layout.requests), layout.shapes[0].samples_per_prefix
        self._noise_offsets = torch.zeros(size, dtype=torch.long, device=device)
        self._step_index = self._noise_offsets.new_zeros(1)
        self.token_ids = torch.zeros_like(self._noise_offsets)  # -1 where a logit was not finite
        self.omegas = [
            torch.zeros(len(request.toward), device=device) for request in layout.requests
        ]
        cache_state = [tensor for cache in self._caches for tensor in cache.mutable_state]
        state = [self._step_index, self.token_ids, *cache_state]
        self.captured_step = CapturedStep[list[StepOutput]](device, state)
        self._can_capture = all(model.device == device for model in models)

    def load(self, prefixes: Sequence[Sequence[PrefixCache]], noise_offsets: Tensor) -> None:
        """Start from each model's `prefixes`, with `noise_offsets` [steps, requests, samples]."""
        for cache, model_prefixes in zip(self._caches, prefixes, strict=True):
            cache.load(model_prefixes)
        copy_from_host(self._noise_offsets[: len(noise_offsets)], noise_offsets)
        self._step_index.zero_()

    def compute_outputs(self, models: Sequence[Model]) -> list[StepOutput]:
        """Return each request's next-token distribution at the current `omegas`."""
        caches = zip(models, self._caches, strict=True)
        log_probs = [model.compute_log_probs(cache.hidden_states) for model, cache in caches]

        def select(index: PrefixIndex) -> Tensor:
            selected = log_probs[index[0]][index[1]].to(models[0].device)
            return resize_log_probs(selected, models[0].vocab_size)

        outputs, params = [], self.layout.sampling_params
        for request, omegas in zip(self.layout.requests, self.omegas, strict=True):
            base = select(request.base)
            toward, away = list(map(select, request.toward)), list(map(select, request.away))
            if request.rule:
                distribution = request.rule.compute_distribution(base, toward, away, omegas, params)
            else:
                distribution = apply_sampling_params(base, params)
            reference = select(request.reference) if request.reference else None
            outputs.append(StepOutput(base, reference, toward, away, distribution))
        return outputs

    def decode_step(self, models: Sequence[Model], is_last: bool) -> list[StepOutput]:
        """Sample one token for each sequence into `token_ids`, and return its distributions."""
        needs_forward = not is_last or self.captured_step.is_captured
        step = partial(self._run_step, models, needs_forward)
        return self.captured_step.run(step) if needs_forward and self._can_capture else step()

    def _run_step(self, models: Sequence[Model], needs_forward: bool) -> list[StepOutput]:
        outputs = self.compute_outputs(models)
        offsets = self._noise_offsets.index_select(0, self._step_index)[0]
        sampled_ids, first_columns = [], []
        for output, request_offsets in zip(outputs, offsets, strict=True):
            sampled_ids.append(
                output.distribution.sample_token_ids(self._noise_table, request_offsets)
            )
            # log_softmax spreads a NaN or infinite logit over its row, so one column shows it.
            rows = output.base_log_probs, *output.toward_log_probs, *output.away_log_probs
            first_columns.append(torch.stack([row[:, 0] for row in rows]).sum(0))
        token_ids = torch.stack(sampled_ids)
        checked_ids = token_ids.masked_fill(torch.stack(first_columns).isnan(), -1)
        self.token_ids.index_copy_(0, self._step_index, checked_ids[None])
        self._step_index += 1
        if needs_forward:
            for model, cache, indices in zip(
                models, self._caches, self._request_indices, strict=True
            ):
                new_ids = token_ids[indices, :, None].to(model.device)
                is_smaller = model.vocab_size < models[0].vocab_size
                cache.append(
                    model, new_ids.clamp(max=model.vocab_size - 1) if is_smaller else new_ids
                )
        return outputs
