"""Fidelity = 1 - KL(hard || soft) / KL(hard || no prompt), on held-out continuations."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ppc.compression.dataset import TeacherOutputs, split_microbatches
from ppc.compression.distillation import SampledSoftmax
from ppc.compression.presets import CURVE_SEQUENCES, EVALUATED_TOKEN_COST
from ppc.engine import Model, PrefixCache, prefill_prompt, run_forward
from ppc.errors import InputError
from ppc.progress import Task
from ppc.prompting.soft_prompt import SoftPrompt


@dataclass(frozen=True)
class Divergence:
    """The KL(teacher || student) along a continuation, summed over its tokens."""

    short: float  # the mean over continuations, for the first CONTINUATION_LENGTH tokens
    long: float  # the same, for MAX_NEW_TOKENS
    curve: float  # `short`, for the first CURVE_SEQUENCES continuations

    def is_at_most(self, other: "Divergence") -> bool:
        return self.short <= other.short and self.long <= other.long


@dataclass(frozen=True)
class FidelityEvaluator:
    """Continuations of a hard prompt, with the teacher's hidden state after each token."""

    short_outputs: TeacherOutputs
    long_outputs: TeacherOutputs  # the loss mask omits the positions that `short_outputs` covers
    has_long_samples: bool  # if not, Divergence.long is good for selection but is not reported
    sampled_softmax: SampledSoftmax | None
    no_prompt: Divergence = Divergence(1, 1, 1)

    def calibrate(self, model: Model) -> Task["FidelityEvaluator"]:
        """Return a copy in which no prompt has a fidelity of 0."""
        return replace(self, no_prompt=(yield from self.evaluate(model, prefill_prompt(model))))

    def evaluate(self, model: Model, prefix: PrefixCache) -> Task[Divergence]:
        short_kls = yield from self.compute_kls(model, prefix, self.short_outputs)
        late_kls = yield from self.compute_kls(model, prefix, self.long_outputs)
        short, curve = short_kls.mean().item(), short_kls[:CURVE_SEQUENCES].mean().item()
        return Divergence(short, short + late_kls.mean().item(), curve)

    def estimate_fidelity(
        self, model: Model, prefix: PrefixCache, known: Divergence
    ) -> Task[float]:
        """Use a few sequences, corrected for their share of another prompt's `known` divergence."""
        outputs = self.short_outputs.select(slice(CURVE_SEQUENCES))
        kl = (yield from self.compute_kls(model, prefix, outputs)).mean().item()
        return self.compute_fidelity(kl * (known.short + 0.01) / (known.curve + 0.01))

    def compute_kls(
        self, model: Model, prefix: PrefixCache, outputs: TeacherOutputs
    ) -> Task[Tensor]:
        """Return the sum of KL(teacher || `prefix`) along each sequence of `outputs`."""
        head = self.sampled_softmax or model.lm_head
        sums: list[Tensor] = []
        for token_ids in split_microbatches(outputs.token_ids):
            for states in run_forward(model, prefix, model.embed_tokens(token_ids)).hidden_states:
                row = outputs.select(len(sums))
                teacher = head.compute_logits(row.hidden_states).log_softmax(-1)
                student = head.compute_logits(states).log_softmax(-1)
                sums.append((teacher.exp() * (teacher - student)).sum(-1) @ row.loss_mask)
            yield EVALUATED_TOKEN_COST * token_ids.numel()
        kls = torch.stack(sums)
        if not kls.isfinite().all():
            raise InputError("The model produced a NaN or infinite logit; its weights are damaged.")
        return kls.clamp(min=0)

    def compute_fidelity(self, short_kl: float) -> float:
        return 1 - short_kl / max(self.no_prompt.short, 1e-7)

    def annotate(
        self, soft: SoftPrompt, divergence: Divergence, truncation: Divergence
    ) -> SoftPrompt:
        """Return `soft` with its fidelities."""
        long_fidelity = 1 - divergence.long / max(self.no_prompt.long, 1e-7)
        return replace(
            soft,
            fidelity=self.compute_fidelity(divergence.short),
            long_fidelity=long_fidelity if self.has_long_samples else None,
            truncation_fidelity=self.compute_fidelity(truncation.short),
        )
