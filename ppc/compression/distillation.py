"""Gradient descent on the paper's loss, KL(teacher || student), through the frozen model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ppc.compression.dataset import TeacherOutputs, iterate_shuffled_indices
from ppc.engine import Model
from ppc.engine.lm_head import LMHead

SAMPLED_SOFTMAX_SIZE = 8192  # a token is always included if its mean probability is above 1 / this
SAMPLED_SOFTMAX_STEPS = 32  # between new samples of the vocabulary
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
    teacher: TeacherOutputs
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
        second_moment = (self.second_moment * betas[1]).addcmul_(
            gradient, gradient, value=1 - betas[1]
        )
        # In some versions of torch, `float ** tensor` copies the float from the host.
        correction = (1 - (step * math.log(betas[1])).exp()).sqrt()
        step_size = learning_rate * correction / (1 - (step * math.log(betas[0])).exp())
        direction = first_moment / second_moment.sqrt().add_(epsilon * correction)
        parameters = self.parameters.addcmul(direction, step_size, value=-1)
        return AdamState(parameters, first_moment, second_moment, step)


def compute_kl_gradient(
    model: Model, batch: DistillationBatch, student_states: Tensor, parameters: Tensor
) -> Tensor:
    """Return the gradient in `parameters` of the mean KL(teacher || student) under the loss mask.

    The gradient of KL(p || q) in the student's logits is q - p, so the loss is never computed.
    """
    head, loss_mask = batch.sampled_softmax or model.lm_head, batch.teacher.loss_mask
    weights = (loss_mask / loss_mask.sum())[..., None]
    student_states.register_hook(weights.mul)  # cheaper than weighting a vocabulary-sized tensor
    student_logits = head.compute_logits(student_states)
    teacher_probabilities = head.compute_logits(batch.teacher.hidden_states).softmax(-1)
    logit_gradient = student_logits.detach().softmax(-1).sub_(teacher_probabilities)
    return torch.autograd.grad(student_logits, parameters, logit_gradient)[0]


def normalize_gradient(gradient: Tensor) -> Tensor:
    """A sequence that quotes the prompt has a hundred times the usual gradient."""
    return gradient / (torch.linalg.vector_norm(gradient) + 1e-12)


def get_learning_rate_scale(step: int, step_count: int) -> float:
    """A linear warm-up, then a linear decay to 0."""
    return min((step + 1) / (WARMUP_RATIO * step_count), 1 - step / step_count)


def iterate_batches(
    model: Model,
    batches: Sequence[TeacherOutputs],
    token_frequencies: Tensor,
    generator: torch.Generator,
) -> Iterator[DistillationBatch]:
    """Yield `batches` endlessly, in a new order in each epoch."""
    sampled_softmax = None
    for step, index in enumerate(iterate_shuffled_indices(len(batches), generator)):
        if token_frequencies.is_cpu and step % SAMPLED_SOFTMAX_STEPS == 0:
            sampled_softmax = build_sampled_softmax(model, token_frequencies, generator)
        yield DistillationBatch(batches[index], sampled_softmax)


def build_sampled_softmax(
    model: Model, token_frequencies: Tensor, generator: torch.Generator
) -> SampledSoftmax:
    inclusion_probabilities = (token_frequencies * SAMPLED_SOFTMAX_SIZE).clamp(max=1)
    is_included = torch.rand(model.vocab_size, generator=generator) < inclusion_probabilities
    lm_head = model.lm_head.select_tokens(is_included.nonzero()[:, 0], model.precision)
    return SampledSoftmax(lm_head, -inclusion_probabilities[is_included].log())
