"""The embedding form: n input embeddings, trained by distillation (arXiv:2210.03162)."""

import re
from dataclasses import replace
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppc.compression.distillation import (
    AdamState,
    DistillationBatch,
    compute_kl_gradient,
)
from ppc.compression.fidelity import estimate_fidelity
from ppc.compression.self_study import DetailSet
from ppc.compression.teacher import Teacher
from ppc.compression.training_text import iterate_distillation_batches
from ppc.config import CompressionConfig
from ppc.engine import Model, prefill_prompt, run_captured, run_forward
from ppc.prompting.soft_prompt import SoftPrompt

BASE_LEARNING_RATE = 0.3  # in units of the embedding table's standard deviation
TYPICAL_FIDELITY_GAP = 0.4  # of truncation; a better start gets a lower learning rate
BETAS = (0.7, 0.95)  # the usual momentum of 0.9 costs 3 points of fidelity
LITERAL_RATE_SCALE = 0.4  # larger steps erase the spelling of the initial tokens
LITERAL_PATTERN = re.compile(r"\S*[A-ZÀ-ÖØ-ÞА-Я\d@/]\S*")  # omits units, and the words of a rule
TRAILING_RATIO = 0.25  # of n; a base model's first words continue the prompt's last tokens


class PromptTuning:
    """Starts from the tokens that spell the prompt's details, and from its last tokens."""

    def __init__(
        self, teacher: Teacher, config: CompressionConfig, step_count: int, start: SoftPrompt | None
    ) -> None:
        self._teacher, model = teacher, teacher.model
        self._batches = iterate_distillation_batches(teacher, step_count, config.details)
        self._template_embeddings = model.embed_tokens(model.template_prefix_ids)
        soft = start or build_truncation(teacher, config.n)
        embeddings = soft.tensors["embeddings"].to(model.device, copy=True)
        table_std = model.embed_tokens(torch.arange(0, model.vocab_size, 7)).std(0).mean().item()
        fidelity_gap = 1 - estimate_fidelity(teacher, soft) if step_count else 1
        rate_scale = min(fidelity_gap / TYPICAL_FIDELITY_GAP, 1) ** 0.5
        self._learning_rate = BASE_LEARNING_RATE * table_std * rate_scale
        if not (start or teacher.preceding):
            literal_ids = select_literal_tokens(model, teacher.detail_set, config.n)
            first = min(model.bos_count, config.n - 1)
            embeddings[first : first + len(literal_ids)] = model.embed_tokens(literal_ids)
            self._learning_rate *= 1 - (1 - LITERAL_RATE_SCALE) * len(literal_ids) / config.n
        self._state = AdamState.initialize(embeddings)

    def run_step(self, learning_rate_scale: float) -> None:
        self._state = run_captured(
            run_prompt_tuning_step,
            self._teacher.model,
            self._state,
            next(self._batches),
            self._template_embeddings,
            self._teacher.prefix.last_hidden,
            self._state.step.new_full((), self._learning_rate * learning_rate_scale),
        )

    def build_soft_prompt(self) -> SoftPrompt:
        teacher = self._teacher
        return SoftPrompt.from_embeddings(teacher.model, teacher.text, self._state.parameters)


def build_truncation(teacher: Teacher, n: int) -> SoftPrompt:
    """Return n untrained embeddings: those of any earlier chunks, and the prompt's last tokens."""
    model = teacher.model
    if teacher.preceding:
        kept = teacher.preceding.tensors["embeddings"][: n - 1].to(model.device)
        embeddings = torch.cat([kept, model.embed_tokens(teacher.token_ids[len(kept) - n :])])
    else:
        embeddings = model.embed_tokens(teacher.get_truncated_ids(n))
    return SoftPrompt.from_embeddings(model, teacher.text, embeddings)


def select_literal_tokens(model: Model, detail_set: DetailSet, n: int) -> list[int]:
    """Return the details' least predictable tokens in order, leaving room in `n` for the last.

    Training learns what a token in the soft prompt stands for far sooner than it learns a spelling.
    """
    text, few_shot = detail_set.text, detail_set.few_shot
    end = few_shot.start if few_shot and few_shot.labels else len(text)  # examples are not facts
    characters = {
        index
        for span in detail_set.spans
        for match in LITERAL_PATTERN.finditer(text, span.end - len(span.answer), min(span.end, end))
        for index in range(*match.span())
    }
    encoding = model.tokenize(text, add_special_tokens=False)
    trailing_count = 0 if model.chat_template else ceil(TRAILING_RATIO * n) + model.bos_count
    offsets = encoding.offsets[: max(len(encoding.ids) - trailing_count, 0)]
    indices = [i for i, span in enumerate(offsets) if not characters.isdisjoint(range(*span))]
    if len(indices) > (max_count := max(n - trailing_count, 0)):
        prefix, token_ids = prefill_prompt(model), torch.tensor(encoding.ids, device=model.device)
        states = run_forward(model, prefix, model.embed_tokens(token_ids[None])).hidden_states[0]
        log_probs = model.compute_log_probs(torch.cat([prefix.last_hidden[None], states])[indices])
        kept = log_probs.gather(1, token_ids[indices, None])[:, 0].argsort()[:max_count]
        indices = [indices[index] for index in sorted(kept.tolist())]
    return [encoding.ids[index] for index in indices]


@torch.enable_grad()
def run_prompt_tuning_step(
    model: Model,
    state: AdamState,
    batch: DistillationBatch,
    template_embeddings: Tensor,
    teacher_last_hidden: Tensor,
    learning_rate: Tensor,
) -> AdamState:
    """Take one Adam step on the embeddings `state.parameters` [n, hidden_size].

    The soft prompt and the batch are packed into one sequence, so the weights are read once.
    """
    embeddings, token_ids = state.parameters.detach().requires_grad_(), batch.token_ids
    prompt_length, length = len(template_embeddings) + len(embeddings), token_ids.shape[1]
    indices = torch.arange(-prompt_length, token_ids.numel(), device=model.device)
    sequence_indices = (indices // length).clamp(min=-1)  # -1 for the prompt
    position_offsets = prompt_length + torch.where(indices < 0, indices, indices % length)
    attention_mask = (sequence_indices[:, None] == sequence_indices) | (indices < 0)
    packed = torch.cat([template_embeddings, embeddings, model.embed_tokens(token_ids.flatten())])
    output = run_forward(model, None, packed[None], position_offsets, attention_mask)
    # For a base model the last soft token predicts the first token, so that position counts too.
    first_weight = 0 if model.chat_template else 1
    batch = replace(
        batch,
        loss_weights=pad(batch.loss_weights.flatten(), (1, 0), value=first_weight),
        hidden_states=torch.cat([teacher_last_hidden[None], batch.hidden_states.flatten(0, 1)]),
    )
    student_states = output.hidden_states[0, prompt_length - 1 :]
    gradient = compute_kl_gradient(model, batch, student_states, embeddings)
    return state.apply_gradient(gradient, learning_rate, BETAS)
