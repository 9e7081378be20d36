"""The paper's loss, KL(teacher || student), its gradient, and the optimizer that descends it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ppc.engine import Model, PrefixCache, run_forward
from ppc.engine.lm_head import LMHead

SAMPLED_SOFTMAX_SIZE = 8192  # a token is always included if its mean probability is above 1 / this
WARMUP_RATIO = 0.05


@dataclass(frozen=True)
class SampledSoftmax:
    """The likely tokens and an importance sample of the rest, at a tenth of the cost on a CPU."""

    lm_head: LMHead
    logit_correction: Tensor

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head.compute_logits(hidden_states) + self.logit_correction


@dataclass(frozen=True)
class DistillationBatch:
    """Token sequences, and the teacher's final hidden state after each token."""

    token_ids: Tensor  # [batch, tokens]
    loss_weights: Tensor  # [batch, tokens]
    hidden_states: Tensor  # [batch, tokens, hidden_size]
    sampled_softmax: SampledSoftmax | None = None  # None for the whole vocabulary


@dataclass(frozen=True)
class AdamState:
    """Adam as a value, so that a training step is a pure function and can be captured."""

    parameters: Tensor
    first_moment: Tensor
    second_moment: Tensor
    step: Tensor

    @classmethod
    def initialize(cls, parameters: Tensor) -> "AdamState":
        zeros = torch.zeros_like(parameters)
        return cls(parameters, zeros, zeros, parameters.new_zeros(()))

    def apply_gradient(
        self,
        gradient: Tensor,
        learning_rate: Tensor,
        betas: tuple[float, float],
        epsilon: float = 1e-8,
    ) -> "AdamState":
        step = self.step + 1
        first_moment = self.first_moment.lerp(gradient, 1 - betas[0])
        second_moment = self.second_moment * betas[1]
        second_moment.addcmul_(gradient, gradient, value=1 - betas[1])
        # In some versions of torch, `float ** tensor` copies the float from the host.
        correction = (1 - (step * math.log(betas[1])).exp()).sqrt()
        step_size = learning_rate * correction / (1 - (step * math.log(betas[0])).exp())
        direction = first_moment / second_moment.sqrt().add_(epsilon * correction)
        parameters = self.parameters.addcmul(direction, step_size, value=-1)
        return AdamState(parameters, first_moment, second_moment, step)


def compute_kl(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """Return KL(teacher || student) at each position, over the last dimension."""
    teacher, student = teacher_logits.log_softmax(-1), student_logits.log_softmax(-1)
    return (teacher.exp() * (teacher - student)).sum(-1)


def compute_token_losses(model: Model, prefix: PrefixCache, batch: DistillationBatch) -> Tensor:
    """Return [batch, tokens]: the weighted KL of the student that reads `prefix`."""
    head = batch.sampled_softmax or model.lm_head
    student_states = run_forward(model, prefix, model.embed_tokens(batch.token_ids)).hidden_states
    rows = zip(batch.hidden_states, student_states, strict=True)  # one at a time, to save memory
    kls = [compute_kl(*map(head.compute_logits, states)) for states in rows]
    return torch.stack(kls).clamp(min=0) * batch.loss_weights


def compute_kl_gradient(
    model: Model, batch: DistillationBatch, student_states: Tensor, parameters: Tensor
) -> Tensor:
    """Return the gradient in `parameters` of the weighted mean KL, scaled to a norm of 1.

    The gradient of KL(p || q) in the student's logits is q - p, so the loss is never computed. It
    is scaled because a sequence that quotes the prompt has a hundred times the usual gradient.
    """
    head = batch.sampled_softmax or model.lm_head
    weights = (batch.loss_weights / batch.loss_weights.sum())[..., None]
    student_states.register_hook(weights.mul)  # cheaper than weighting a vocabulary-sized tensor
    student_logits = head.compute_logits(student_states)
    teacher_probabilities = head.compute_logits(batch.hidden_states).softmax(-1)
    logit_gradient = student_logits.detach().softmax(-1).sub_(teacher_probabilities)
    (gradient,) = torch.autograd.grad(student_logits, parameters, logit_gradient)
    return gradient / (torch.linalg.vector_norm(gradient) + 1e-12)


def get_learning_rate_scale(step: int, step_count: int) -> float:
    """A linear warm-up, then a linear decay to 0."""
    return min((step + 1) / (WARMUP_RATIO * step_count), 1 - step / step_count)


def build_sampled_softmax(
    model: Model, token_frequencies: Tensor, generator: torch.Generator
) -> SampledSoftmax | None:
    """Return None on an accelerator, where the whole vocabulary is cheap."""
    if not token_frequencies.is_cpu:
        return None
    inclusion_probabilities = (token_frequencies * SAMPLED_SOFTMAX_SIZE).clamp(max=1)
    is_included = torch.rand(model.vocab_size, generator=generator) < inclusion_probabilities
    lm_head = model.lm_head.select_tokens(is_included.nonzero()[:, 0], model.precision)
    return SampledSoftmax(lm_head, -inclusion_probabilities[is_included].log())
