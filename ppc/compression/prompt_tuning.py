"""The embedding form: n input embeddings, trained by distillation (arXiv:2210.03162)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppc.compression.dataset import TeacherOutputs
from ppc.compression.distillation import (
    AdamState,
    DistillationBatch,
    compute_kl_gradient,
    get_learning_rate_scale,
    normalize_gradient,
)
from ppc.compression.literal_tokens import select_literal_tokens
from ppc.compression.presets import AugmentationCounts, EvaluationPreset, TrainingPreset
from ppc.compression.teacher import Teacher
from ppc.config import CompressionConfig
from ppc.engine import Model, run_captured, run_forward
from ppc.progress import Task
from ppc.prompting.soft_prompt import SoftPrompt

BASE_LEARNING_RATE = 0.3  # in units of the embedding table's standard deviation
TYPICAL_FIDELITY_GAP = 0.4  # of truncation; a better start gets a lower learning rate
BETAS = (0.7, 0.95)  # the usual momentum of 0.9 costs 3 points of fidelity
LITERAL_RATE_SCALE = 0.4  # larger steps erase the spelling of the initial tokens
PAPER_LEARNING_RATE, PAPER_BETAS = 0.1, (0.9, 0.999)
STEPS_PER_SAMPLE, MAX_SAMPLED_SEQUENCES = 6, 192  # more samples than this gain nothing
SAMPLES_PER_LONG_SEQUENCE, STEPS_PER_STUDY_SEQUENCE = 6, 6

PRESETS = {
    "quick": TrainingPreset(EvaluationPreset(12), curve_points=5, kl_steps=140, study_steps=110),
    "thorough": TrainingPreset(
        EvaluationPreset(32, 4), curve_points=12, kl_steps=1000, study_steps=850
    ),
    "paper": TrainingPreset(EvaluationPreset(32, 4), curve_points=32, kl_steps=75_000),
}
CHAT_PRESETS = {
    "quick": TrainingPreset(EvaluationPreset(16), curve_points=5, kl_steps=240, study_steps=180)
}


@dataclass
class PromptTuningCompressor:
    """If the teacher has a corpus, this is the paper's recipe: a random start and plain Adam."""

    teacher: Teacher
    n: int
    preset: TrainingPreset

    @staticmethod
    def get_preset(model: Model, config: CompressionConfig) -> TrainingPreset:
        presets = PRESETS | CHAT_PRESETS if model.chat_template else PRESETS
        preset = presets[config.effort].with_steps(config.steps).for_device(model.device)
        if config.effort != "paper":
            count = preset.batch_size * max(preset.kl_steps // STEPS_PER_SAMPLE, 4)
            count = min(count, MAX_SAMPLED_SEQUENCES)
            augmentation = AugmentationCounts(long=-(-count // SAMPLES_PER_LONG_SEQUENCE))
            preset = replace(
                preset,
                sampled_sequences=count,
                kl_augmentation=augmentation,
                study_sequences=max(preset.kl_steps // STEPS_PER_STUDY_SEQUENCE, 2),
            )
        return preset.with_reconstruction() if config.details else preset

    @staticmethod
    def find_instant_class(model: Model, config: CompressionConfig) -> None:
        return None

    @staticmethod
    def supports_chunking(model: Model) -> bool:
        return True

    def build_baseline(self) -> SoftPrompt:
        teacher, model = self.teacher, self.teacher.model
        if teacher.preceding:
            kept = teacher.preceding.tensors["embeddings"][: self.n - 1].to(model.device)
            embeddings = torch.cat(
                [kept, model.embed_tokens(teacher.token_ids[len(kept) - self.n :])]
            )
        else:
            embeddings = model.embed_tokens(teacher.get_truncated_ids(self.n))
        return SoftPrompt.from_embeddings(model, teacher.text, embeddings)

    def initialize_state(self, start: SoftPrompt | None, fidelity_gap: float) -> Task[AdamState]:
        model = self.teacher.model
        self._batches = yield from self.teacher.get_distillation_batches(self.preset)
        self._template_embeddings = model.embed_tokens(model.template_prefix_ids)
        if self.teacher.corpus is not None:
            generator = self.teacher.create_generator("samples")
            token_ids = torch.randint(len(model.tokenizer), (self.n,), generator=generator)
            return AdamState.initialize(model.embed_tokens(token_ids))
        embedding_std = (
            model.embed_tokens(torch.arange(0, model.vocab_size, 7)).std(0).mean().item()
        )
        scale = min(fidelity_gap / TYPICAL_FIDELITY_GAP, 1) ** 0.5
        self._learning_rate = BASE_LEARNING_RATE * embedding_std * scale
        embeddings = (start or self.build_baseline()).tensors["embeddings"].to(model.device)
        teacher, material = self.teacher, self.teacher.material
        if material and material.spans and not (start or teacher.preceding):
            literal_ids = select_literal_tokens(model, material, self.n)
            first = min(model.bos_count, self.n - 1)
            embeddings[first : first + len(literal_ids)] = model.embed_tokens(literal_ids)
            self._learning_rate *= 1 - (1 - LITERAL_RATE_SCALE) * len(literal_ids) / self.n
        return AdamState.initialize(embeddings)

    def run_step(self, state: AdamState, step: int) -> AdamState:
        step_count, is_paper_recipe = self.preset.kl_steps, self.teacher.corpus is not None
        if is_paper_recipe:
            learning_rate = PAPER_LEARNING_RATE * (1 - step / step_count)
        else:
            learning_rate = self._learning_rate * get_learning_rate_scale(step, step_count)
        return run_captured(
            run_prompt_tuning_step,
            self.teacher.model,
            state,
            next(self._batches),
            self._template_embeddings,
            self.teacher.prefix.last_hidden,
            state.step.new_full((), learning_rate),
            is_paper_recipe,
        )

    def build_soft_prompt(self, state: AdamState) -> SoftPrompt:
        return SoftPrompt.from_embeddings(self.teacher.model, self.teacher.text, state.parameters)


@torch.enable_grad()
def run_prompt_tuning_step(
    model: Model,
    state: AdamState,
    batch: DistillationBatch,
    template_embeddings: Tensor,
    teacher_last_hidden: Tensor,
    learning_rate: Tensor,
    is_paper_recipe: bool,
) -> AdamState:
    """Take one Adam step on the embeddings `state.parameters` [n, hidden_size].

    The soft prompt and the batch are packed into one sequence, so the weights are read once.
    """
    embeddings, token_ids = state.parameters.detach().requires_grad_(), batch.teacher.token_ids
    prompt_length, length = len(template_embeddings) + len(embeddings), token_ids.shape[1]
    indices = torch.arange(-prompt_length, token_ids.numel(), device=model.device)
    sequence_indices = (indices // length).clamp(min=-1)  # -1 for the prompt
    position_offsets = prompt_length + torch.where(indices < 0, indices, indices % length)
    attention_mask = (sequence_indices[:, None] == sequence_indices) | (indices < 0)
    packed = torch.cat([template_embeddings, embeddings, model.embed_tokens(token_ids.flatten())])
    output = run_forward(model, None, packed[None], position_offsets, attention_mask)
    # For a base model the last soft token predicts the first token, so that position counts too.
    teacher = TeacherOutputs(
        token_ids,
        torch.cat([teacher_last_hidden[None], batch.teacher.hidden_states.flatten(0, 1)]),
        pad(batch.teacher.loss_mask.flatten(), (1, 0), value=0 if model.chat_template else 1),
    )
    student_states = output.hidden_states[0, prompt_length - 1 :]
    gradient = compute_kl_gradient(
        model, replace(batch, teacher=teacher), student_states, embeddings
    )
    if is_paper_recipe:
        return state.apply_gradient(gradient, learning_rate, PAPER_BETAS)
    return state.apply_gradient(normalize_gradient(gradient), learning_rate, BETAS)
