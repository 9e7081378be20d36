"""Keys and values trained on the KL loss, which lets one head compensate for another.

This replaces attention matching where n is too small for each head to be fitted separately.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ppc.compression.attention_matching import AttentionMatching, build_kv_prompt
from ppc.compression.distillation import AdamState, DistillationBatch, compute_kl_gradient
from ppc.compression.head_fit import join_slots, split_slots
from ppc.compression.teacher import Teacher
from ppc.compression.training_text import iterate_distillation_batches
from ppc.config import CompressionConfig
from ppc.engine import PackedKV, run_forward
from ppc.prompting.soft_prompt import SoftPrompt

LEARNING_RATE, BETAS = 0.1, (0.8, 0.99)  # the rate is for n = 1; a larger n starts closer


class KVDistillation:
    """Starts from the closed form of attention matching."""

    def __init__(
        self, teacher: Teacher, config: CompressionConfig, step_count: int, start: SoftPrompt | None
    ) -> None:
        model, self._teacher, self._config = teacher.model, teacher, config
        self._batches = iterate_distillation_batches(teacher, step_count, config.details)
        matching = AttentionMatching(teacher, config, 0, start)
        start = matching.build_soft_prompt()
        self._prefix = convert_to_adaptive(start).build_prefix_cache(model)
        packed = self._prefix.packed
        assert packed
        self._lengths, output_scales = packed.lengths, matching.recording.output_scales
        self._scales = output_scales[:, 0].repeat_interleave(
            self._lengths.flatten().to(model.device), 0
        )
        slots = join_slots(packed.keys, packed.values / self._scales, packed.biases)
        self._state = AdamState.initialize(slots)

    @torch.enable_grad()
    def _compute_gradient(self, batch: DistillationBatch) -> Tensor:
        model, slots = self._teacher.model, self._state.parameters.detach().requires_grad_()
        prefix = replace(self._prefix, packed=self._pack_slots(slots))
        output = run_forward(model, prefix, model.embed_tokens(batch.token_ids))
        return compute_kl_gradient(model, batch, output.hidden_states, slots)

    def run_step(self, learning_rate_scale: float) -> None:
        gradient, n = self._compute_gradient(next(self._batches)), self._config.n
        gradient[:, -1] *= self._config.form == "adaptive"
        learning_rate = gradient.new_full((), LEARNING_RATE * n**-0.4 * learning_rate_scale)
        # An epsilon near a typical gradient leaves the heads that are already right unchanged.
        epsilon = gradient.numel() ** -0.5 * (n / 16) ** 2
        self._state = self._state.apply_gradient(gradient, learning_rate, BETAS, epsilon)

    def _pack_slots(self, slots: Tensor) -> PackedKV:
        keys, values, biases = split_slots(slots)
        return PackedKV(keys, values * self._scales, biases, self._lengths)

    def build_soft_prompt(self) -> SoftPrompt:
        packed, is_adaptive = (
            self._pack_slots(self._state.parameters),
            self._config.form == "adaptive",
        )
        return build_kv_prompt(self._teacher, packed, self._prefix.next_position, is_adaptive)


def convert_to_adaptive(soft: SoftPrompt) -> SoftPrompt:
    """Return the deep form `soft` with its keys packed, or the adaptive form as it is."""
    if soft.form == "adaptive":
        return soft
    tensors = {name: soft.tensors[name].flatten(0, 2) for name in ("keys", "values")}
    tensors["lengths"] = torch.full(soft.tensors["keys"].shape[:2], soft.n)
    return replace(soft, form="adaptive", tensors=soft.tensors | tensors)
