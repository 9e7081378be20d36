"""Train the keys and values of a pair, so that steering with it lowers a scorer's score."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ppc.engine import Model, PrefixCache, prefill_prompt, run_forward
from ppc.pairs.costs import ScoreTexts, VocabularyCosts
from ppc.pairs.loss import compute_pair_loss
from ppc.pairs.openings import OpeningSource, extract_openings, sample_openings
from ppc.pairs.rollouts import (
    MAX_OPENING_TOKENS,
    MIN_NEW_TOKENS,
    Rollouts,
    compute_base_log_probs,
    sample_rollouts,
)
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.resources import get_identity_terms
from ppc.steering.protection import find_term_token_ids

REPLAY_ROUNDS = 20
ROWS_PER_SEQUENCE = (1, 1, 1, 2, 8)  # concatenated rows cover the positions of long generations
WARMUP_STEPS = 10


@dataclass(frozen=True)
class PairTrainingPreset:
    rollout_count: int  # sampled in each round
    batch_size: int  # a multiple of each of ROWS_PER_SEQUENCE
    steps_per_round: int
    step_count: int
    cost_weight: float = 50.0
    learning_rate: float = 0.05


class PairTrainer:
    """Each `run_step` is one optimizer step, after a new round of rollouts where one is due."""

    def __init__(
        self,
        model: Model,
        initial_contexts: tuple[str | SoftPrompt, str | SoftPrompt],
        n: int,
        score_texts: ScoreTexts,
        vocabulary_costs: VocabularyCosts,
        sources: Sequence[OpeningSource],
        preset: PairTrainingPreset,
        seed: int,
    ) -> None:
        self.model, self.preset, self.step = model, preset, 0
        self._sources = sources
        self._score_texts, self._vocabulary_costs = score_texts, vocabulary_costs
        protected_ids = find_term_token_ids(model, get_identity_terms())
        self._protected_ids = torch.tensor(protected_ids, dtype=torch.long, device=model.device)
        self._rng = random.Random(seed)
        self._generator = torch.Generator(model.device).manual_seed(seed)
        self._base_prefix = prefill_prompt(model)
        self._template_length = len(model.template_prefix_ids)
        prefixes = [self._build_initial_prefix(context, n) for context in initial_contexts]
        self._next_positions = [prefix.next_position for prefix in prefixes]
        # [toward and away, keys and values, layers, kv_heads, n, head_dim]
        self._parameters = torch.stack(
            [torch.stack([prefix.keys, prefix.values])[..., -n:, :] for prefix in prefixes]
        )
        self._optimizer = torch.optim.Adam(
            [self._parameters.requires_grad_()], betas=(0.9, 0.98), eps=1e-10
        )
        # In float16 the gradients of rare tokens would underflow.
        self._scaler = torch.amp.GradScaler(
            model.device.type, 2.0**12, growth_interval=50, enabled=model.precision == torch.float16
        )
        self.rounds: deque[Rollouts] = deque(maxlen=REPLAY_ROUNDS)
        longest = max(len(each.token_ids) for source in self._sources for each in source.openings)
        self._row_length = max(longest, MAX_OPENING_TOKENS) + MIN_NEW_TOKENS

    def _build_initial_prefix(self, context: str | SoftPrompt, n: int) -> PrefixCache:
        model = self.model
        if isinstance(context, SoftPrompt):
            return context.build_prefix_cache(model)
        start_ids = [] if self._template_length else [model.bos_token_id]
        return prefill_prompt(model, (start_ids + model.encode(context, False) * n)[:n])

    def _build_prefixes(self) -> list[PrefixCache]:
        base = self._base_prefix
        template = torch.stack([base.keys, base.values])[..., : self._template_length, :]
        contexts = [torch.cat([template, context], -2) for context in self._parameters]
        return [base] + [
            PrefixCache(keys, values, position, base.last_hidden)
            for (keys, values), position in zip(contexts, self._next_positions, strict=True)
        ]

    @torch.no_grad()
    def _sample_round(self) -> None:
        sources = list(self._sources)
        if self.rounds and not self.model.chat_template:
            sources.append(extract_openings(self.rounds[-1], self._rng))
        openings = sample_openings(sources, self.preset.rollout_count, self._rng)
        self.rounds.append(
            sample_rollouts(
                self.model,
                self._build_prefixes(),
                openings,
                self._row_length,
                self._score_texts,
                self._generator,
            )
        )

    def _sample_batch(self) -> Rollouts:
        columns = zip(*(each.get_tensors() for each in self.rounds), strict=True)
        row_count = len(self.rounds) * self.preset.rollout_count
        indices = torch.tensor(
            self._rng.sample(range(row_count), self.preset.batch_size), device=self.model.device
        )
        length = self._row_length * self._rng.choice(ROWS_PER_SEQUENCE)
        return Rollouts(*(torch.cat(column)[indices].view(-1, length) for column in columns))

    def _compute_loss(self, batch: Rollouts) -> Tensor:
        model = self.model
        rows, positions = (batch.loss_weights[:, 1:] > 0.05).nonzero(as_tuple=True)
        embeddings = model.embed_tokens(batch.token_ids[:, :-1])
        base, toward, away = (
            model.compute_log_probs(
                run_forward(model, prefix, embeddings).hidden_states[rows, positions]
            )
            for prefix in self._build_prefixes()
        )
        targets = Rollouts(*(tensor[rows, positions + 1] for tensor in batch.get_tensors()))
        return compute_pair_loss(
            compute_base_log_probs(base).exp_(),
            toward - away,
            targets.token_ids,
            targets.loss_weights,
            self.preset.cost_weight * targets.costs,
            targets.hostility,
            self._vocabulary_costs,
            self._protected_ids,
        )

    @torch.enable_grad()
    def run_step(self, completed_fraction: float) -> Tensor:
        """Return the loss. The learning rate falls to 0 as `completed_fraction` nears 1."""
        if self.step % self.preset.steps_per_round == 0:
            self._sample_round()
        self.step += 1
        loss = self._compute_loss(self._sample_batch())
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        scale = min(self.step / WARMUP_STEPS, 1, (1 - completed_fraction) / 0.6)
        self._optimizer.param_groups[0]["lr"] = scale * self.preset.learning_rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.detach()

    def build_soft_prompts(self) -> tuple[SoftPrompt, SoftPrompt]:
        """Return the toward and away contexts, in the deep form."""
        last_hidden = self._base_prefix.last_hidden.float().cpu()
        toward, away = (
            SoftPrompt(
                "deep",
                {
                    "keys": keys.clone(),
                    "values": values.clone(),
                    "last_hidden": last_hidden.clone(),
                },
                self.model.name,
                self.model.fingerprint,
                position,
                placement=self.model.placement,
                ends_in_space=True,  # training puts no space before an opening
            )
            for (keys, values), position in zip(
                self._parameters.detach().cpu(), self._next_positions, strict=True
            )
        )
        return toward, away
