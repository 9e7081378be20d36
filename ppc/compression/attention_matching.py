"""The deep form: n keys and values for every head, fitted to that head's own output.

No gradient passes through the model, so all heads are fitted at once. The idea is from "Fast KV
Compaction via Attention Matching" (arXiv:2602.16284), which fits a bias for each kept key where
this optimizes the keys themselves. `attention_fit` describes the parameters.
"""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import torch
from torch import Tensor

from ppc.compression.attention_fit import (
    MATCHING_OPTIONS,
    initialize_kv,
    refit_worst_heads,
    regress_values,
    run_matching_step,
)
from ppc.compression.attention_targets import (
    NormalizedAttentionTargets,
    record_attention_targets,
)
from ppc.compression.dataset import iterate_shuffled_indices
from ppc.compression.distillation import (
    AdamState,
    DistillationBatch,
    compute_kl_gradient,
    get_learning_rate_scale,
    normalize_gradient,
)
from ppc.compression.presets import AugmentationCounts, EvaluationPreset, TrainingPreset
from ppc.compression.self_study import FIRST_TOKEN_WEIGHT
from ppc.compression.teacher import Teacher
from ppc.config import CompressionConfig
from ppc.engine import (
    Model,
    PrefixCache,
    prefill_prompt,
    run_captured,
    run_forward,
    shift_rope_positions,
)
from ppc.engine.rotary import supports_rope_shift
from ppc.progress import Task
from ppc.prompting.soft_prompt import SoftPrompt

DISTILLATION_BETAS = 0.8, 0.99
DISTILLATION_LEARNING_RATE = 0.1  # at n = 1; a larger n starts closer and takes smaller steps
FULL_RATE_GAP = 0.08  # a start that is nearer than this to a fidelity of 1 takes smaller steps
CPU_QUERIES_PER_STEP, GPU_QUERIES_PER_STEP = 64, 1024  # many small steps beat few large ones
SINK_RIDGE_PENALTY, SINK_SHIFT_RATIO = 0.01, 0.5  # the whole shift overshoots late in a generation
MAX_DISTILLED_N = 3  # up to this n, fitting each head separately fails, and the KL does the work

PRESETS = {
    "instant": TrainingPreset(EvaluationPreset(8), matching_steps=24, generic_sequences=6),
    "quick": TrainingPreset(
        EvaluationPreset(8),
        matching_steps=240,
        sampled_sequences=24,
        sampled_length=32,
        matching_augmentation=AugmentationCounts(spliced=12),
        recorded_study_sequences=20,
    ).with_repair(refit_steps=800, kl_steps=36, long_sequences=1, study_sequences=24),
    "thorough": TrainingPreset(
        EvaluationPreset(32, 4),
        curve_points=6,
        matching_steps=600,
        kl_steps=400,
        sampled_sequences=96,
        matching_augmentation=AugmentationCounts(spliced=48, long=2),
        kl_augmentation=AugmentationCounts(spliced=48, long=24),
        recorded_study_sequences=48,
        study_sequences=64,
    ).with_repair(refit_steps=2000, kl_steps=160, long_sequences=4, study_sequences=128),
}
SMALL_N_PRESETS = {
    "quick": TrainingPreset(
        EvaluationPreset(12),
        curve_points=3,
        kl_steps=80,
        sampled_sequences=24,
        kl_augmentation=AugmentationCounts(long=8),
        study_sequences=12,
        study_steps=30,
    ),
    "thorough": replace(
        PRESETS["thorough"],
        matching_steps=0,
        matching_augmentation=AugmentationCounts(),
        kl_augmentation=AugmentationCounts(long=32),
        recorded_study_sequences=0,
        study_steps=150,
        repair=None,
    ),
}


@dataclass
class AttentionMatchingCompressor:
    teacher: Teacher
    n: int
    preset: TrainingPreset

    @staticmethod
    def get_preset(model: Model, config: CompressionConfig) -> TrainingPreset:
        presets = PRESETS | SMALL_N_PRESETS if config.n <= MAX_DISTILLED_N else PRESETS
        preset = presets[config.effort].with_steps(config.steps).for_device(model.device)
        if config.effort == "instant" and _is_sink_only(model, config.n):
            preset = replace(preset, matching_steps=0)
        return preset.with_reconstruction() if config.details else preset

    @classmethod
    def find_instant_class(cls, model: Model, config: CompressionConfig) -> type[Self]:
        return cls

    @staticmethod
    def supports_chunking(model: Model) -> bool:
        """Text must keep its distance from the keys, so they have to move with it."""
        return supports_rope_shift(model)

    def build_baseline(self) -> SoftPrompt:
        model = self.teacher.model
        prefix = prefill_prompt(model, self.teacher.get_truncated_ids(self.n))
        return SoftPrompt.from_prefix_cache(model, self.teacher.text, prefix)

    def initialize_state(self, start: SoftPrompt | None, fidelity_gap: float) -> Task[AdamState]:
        teacher, preset, model = self.teacher, self.preset, self.teacher.model
        generic = yield from teacher.memoize("generic_targets", self._record_generic_targets())
        self._output_scales, recordings = generic.output_scales, [generic]
        if (counts := replace(preset.matching_augmentation, study=0)).token_count:
            key = "targets", counts, preset.sampled_sequences, preset.sampled_length
            recordings.append(
                (yield from teacher.memoize(key, self._record_augmented_targets(counts)))
            )
        if study_count := preset.matching_augmentation.study:
            task = self._record_study_targets(study_count)
            study, is_detail = yield from teacher.memoize(("study_targets", study_count), task)
            recordings.append(study)
        if preset.kl_steps:
            closeness = min(fidelity_gap / FULL_RATE_GAP, 1) ** 0.5
            self._kl_rate_scale = 1 if preset.matching_steps else closeness
            self._kl_batches = yield from teacher.get_distillation_batches(preset)
        query_count = CPU_QUERIES_PER_STEP if model.device.type == "cpu" else GPU_QUERIES_PER_STEP
        batches = [batch for each in recordings for batch in each.targets.split(query_count)]
        order = iterate_shuffled_indices(len(batches), teacher.create_generator("batches"))
        self._matching_batches = [batches[index] for index in islice(order, preset.matching_steps)]
        self._learning_rates = MATCHING_OPTIONS.build_learning_rates(model.device)
        self._position = teacher.prefix.next_position
        if not (initial := self._select_initial_prefix(start, generic)):
            hard, importance = self._pack_hard_prompt(), generic.key_importance
            return AdamState.initialize(
                initialize_kv(model, hard, generic.targets, importance, self.n)
            )
        parameters = self._pack_kv(initial)
        if preset.refit_steps and initial.next_position == self._position and is_detail.any():
            parameters = yield from refit_worst_heads(
                model,
                parameters,
                self._pack_hard_prompt(),
                [each.targets for each in reversed(recordings)],
                is_detail,
                preset.refit_steps,
                teacher.create_generator("batches"),
            )
        self._position = initial.next_position
        return AdamState.initialize(parameters)

    def _pack_kv(self, prefix: PrefixCache) -> Tensor:
        values = prefix.values.flatten(0, 1) / self._output_scales
        return torch.stack([prefix.keys.flatten(0, 1), values])

    def _pack_hard_prompt(self) -> Tensor:
        """With RoPE, the template's prefix ends up nearer to the text, and is fitted there."""
        model, prefix = self.teacher.model, self.teacher.prefix
        if model.chat_template and (
            shifted := shift_rope_positions(
                model, prefill_prompt(model), prefix.next_position - self.n
            )
        ):
            keys = torch.cat([shifted.keys, prefix.keys[:, :, shifted.length :]], 2)
            prefix = replace(prefix, keys=keys)
        return self._pack_kv(prefix)

    def _select_initial_prefix(
        self, start: SoftPrompt | None, recorded: NormalizedAttentionTargets
    ) -> PrefixCache | None:
        """Return the keys and values to train, or None to derive them from the hard prompt's."""
        model, hard = self.teacher.model, self.teacher.prefix
        if start:
            prefix = start.build_prefix_cache(model)
            prefix = shift_rope_positions(model, prefix, hard.next_position) or prefix
            is_aligned = prefix.next_position == hard.next_position
            return prefix if is_aligned or not self.preset.matching_steps else None
        if _is_sink_only(model, self.n):
            return shift_sink_values(
                model, self.build_baseline().build_prefix_cache(model), hard, recorded
            )
        return None

    def _record_generic_targets(self) -> Task[NormalizedAttentionTargets]:
        """Record the text of instant effort, which every effort also fits."""
        count = PRESETS["instant"].generic_sequences
        return (yield from self._record(self.teacher.build_generic_sequences(count), None))

    def _record_augmented_targets(
        self, counts: AugmentationCounts
    ) -> Task[NormalizedAttentionTargets]:
        groups = yield from self.teacher.augment_dataset(self.preset, counts, "attention_targets")
        return (yield from self._record(groups, self._output_scales))

    def _record_study_targets(
        self, sequence_count: int
    ) -> Task[tuple[NormalizedAttentionTargets, Tensor]]:
        """Also return whether each query predicts a detail, its end, or an answer's start."""
        groups = yield from self.teacher.build_study_sequences(sequence_count, "attention_targets")
        recorded = yield from self._record([each.token_ids for each in groups], self._output_scales)
        weights = torch.cat([each.loss_weights.flatten() for each in groups])
        return recorded, weights[recorded.token_indices] >= FIRST_TOKEN_WEIGHT

    def _record(
        self, groups: list[Tensor], scales: Tensor | None
    ) -> Task[NormalizedAttentionTargets]:
        teacher, generator = self.teacher, self.teacher.create_generator("attention_targets")
        return record_attention_targets(
            teacher.model, teacher.prefix, groups, teacher.horizon, generator, scales
        )

    def run_step(self, state: AdamState, step: int) -> AdamState:
        model, preset, kl_step = self.teacher.model, self.preset, step - self.preset.matching_steps
        if kl_step < 0:
            targets = self._matching_batches[step]
            rates = self._learning_rates * get_learning_rate_scale(step, preset.matching_steps)
            return run_captured(run_matching_step, model, state, targets, rates, MATCHING_OPTIONS)
        rate = (
            DISTILLATION_LEARNING_RATE
            * self._kl_rate_scale
            * self.n**-0.4
            * get_learning_rate_scale(kl_step, preset.kl_steps)
        )
        return run_captured(
            run_distillation_step,
            model,
            state if kl_step else AdamState.initialize(state.parameters),
            next(self._kl_batches),
            self._output_scales,
            state.step.new_full((), self._position, dtype=torch.long),
            state.step.new_full((), rate),
        )

    def build_soft_prompt(self, state: AdamState) -> SoftPrompt:
        model = self.teacher.model
        keys, values = _unpack_kv(model, state.parameters, self._output_scales)
        prefix = replace(
            self.teacher.prefix, keys=keys, values=values, next_position=self._position
        )
        prefix = shift_rope_positions(model, prefix, prefix.length) or prefix
        return SoftPrompt.from_prefix_cache(model, self.teacher.text, prefix)


def _unpack_kv(model: Model, parameters: Tensor, output_scales: Tensor) -> tuple[Tensor, Tensor]:
    shape = model.cache_shape[:2]
    return parameters[0].unflatten(0, shape), (parameters[1] * output_scales).unflatten(0, shape)


def _is_sink_only(model: Model, n: int) -> bool:
    """One key cannot also carry the hard prompt's length, which absolute positions depend on."""
    return n == 1 and not model.chat_template and not supports_rope_shift(model)


def shift_sink_values(
    model: Model, truncation: PrefixCache, hard: PrefixCache, recorded: NormalizedAttentionTargets
) -> PrefixCache:
    """Move the values of a one-token `truncation` as the first token of `hard` would need to move.

    A first token is an attention sink, so its values act as a bias. The first third of the layers
    computes positions, and stays unchanged.
    """
    keys, values = hard.keys.flatten(0, 1)[:, :1], hard.values.flatten(0, 1)[:, :1]
    scales = recorded.output_scales
    shifts = (
        regress_values(model, keys, values / scales, recorded.targets, SINK_RIDGE_PENALTY) * scales
    )
    shifts[: len(shifts) // 3] = 0
    values = truncation.values + SINK_SHIFT_RATIO * shifts.view_as(truncation.values)
    return replace(truncation, values=values)


@torch.enable_grad()
def run_distillation_step(
    model: Model,
    state: AdamState,
    batch: DistillationBatch,
    output_scales: Tensor,
    start_position: Tensor,
    learning_rate: Tensor,
) -> AdamState:
    """Take one Adam step on the KL loss, which lets one head compensate for another."""
    parameters, frozen_token_count = (
        state.parameters.detach().requires_grad_(),
        len(model.template_prefix_ids),
    )
    prefix = PrefixCache(
        *_unpack_kv(model, parameters, output_scales), 0, last_hidden=parameters[:0]
    )
    embeddings = model.embed_tokens(batch.teacher.token_ids)
    student_states = run_forward(
        model, prefix, embeddings, start_position=start_position
    ).hidden_states
    gradient = compute_kl_gradient(model, batch, student_states, parameters)
    gradient[:, :, :frozen_token_count].zero_()
    # An epsilon as large as a typical gradient leaves the heads that are already right unchanged.
    trained = gradient[:, :, frozen_token_count:]
    epsilon = trained.numel() ** -0.5 * min(trained.shape[2] / 16, 1) ** 2
    return state.apply_gradient(
        normalize_gradient(gradient), learning_rate, DISTILLATION_BETAS, epsilon
    )
