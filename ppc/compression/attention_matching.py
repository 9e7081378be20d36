"""The adaptive and deep forms: keys and values for every head, fitted to that head's own output.

No gradient passes through the model, so all heads are fitted at once. The idea is from "Fast KV
Compaction via Attention Matching" (arXiv:2602.16284). The adaptive form gives each head its own
number of slots, and the deep form gives each head n.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ppc.compression import head_budgets, head_fit
from ppc.compression.attention_targets import record_attention
from ppc.compression.distillation import AdamState
from ppc.compression.sensitivity import get_sensitivities
from ppc.compression.teacher import Teacher
from ppc.compression.training_text import build_matching_rows
from ppc.config import CompressionConfig
from ppc.engine import PackedKV, PrefixCache, prefill_prompt, shift_rope_positions
from ppc.engine.rotary import supports_rope_shift
from ppc.progress import checkpoint
from ppc.prompting.soft_prompt import SoftPrompt

STEPS_PER_DATA_UNIT, MAX_DATA_UNITS = 64, 16  # instant effort has one unit of training rows
LEARNING_RATES = 0.012, 0.2, 0.1  # of keys, in units of 1 / their queries' size; values; biases
BETAS, EPSILON = (0.6, 0.95), 1e-3  # the epsilon holds the slots that no query of a step reads
STEPS_PER_EPOCH, MIN_QUERIES_PER_STEP = 20, 64
MAX_QUERIES_PER_RATIO = 32  # mild compression has more slots to score, and needs less fitting
MERGE_QUERY_COUNT = 512
MAX_MERGED_SCORES = 2**21  # in one call; a CPU is faster if they fit its cache
SINK_RIDGE_PENALTY, SINK_SHIFT_RATIO = 0.01, 0.5  # the whole shift overshoots late in a text
MEASURED_SIZES = 1, 4, 16, 64  # the budgets at which each head's error is measured
CPU_GROUP_RATIO, ACCELERATOR_GROUP_RATIO = 3, 16  # of the longest head in a group to the shortest


@dataclass
class HeadGroup:
    """Heads with similar budgets, whose slots are padded to one length."""

    heads: Tensor
    state: AdamState


class AttentionMatching:
    def __init__(
        self, teacher: Teacher, config: CompressionConfig, step_count: int, start: SoftPrompt | None
    ) -> None:
        self._teacher, self._step, self._position = teacher, 0, teacher.prefix.next_position
        model, unit_count = teacher.model, round(step_count / STEPS_PER_DATA_UNIT)
        frozen_count, softcap = len(model.template_prefix_ids), model.attention_layers[0].softcap
        self._layout = head_fit.HeadLayout(frozen_count, softcap, config.form == "adaptive")
        data = min(max(unit_count, 1), MAX_DATA_UNITS), config.details
        self.recording = teacher.memoize(
            ("recording", *data),
            lambda: record_attention(teacher, build_matching_rows(teacher, *data)),
        )
        if not start and config.n == 1 and not (frozen_count or supports_rope_shift(model)):
            start = self._build_sink_prompt()
        self._groups = self._load_slots(start) if start else self._merge_slots(config.n, data)
        query_count = self.recording.targets.queries.shape[1]
        max_batch_size = MAX_QUERIES_PER_RATIO * len(teacher.quoted_ids) // config.n
        batch_size = max(min(query_count // STEPS_PER_EPOCH, max_batch_size), MIN_QUERIES_PER_STEP)
        self._batch_size = min(batch_size, query_count)
        queries = self.recording.targets.queries[:, :MERGE_QUERY_COUNT]
        rates = queries.new_tensor(LEARNING_RATES).repeat(len(queries), 1, 1)
        rates[..., :1] /= queries.square().mean((1, 2), keepdim=True).sqrt() + 1e-6
        rates[..., 2] *= self._layout.has_biases
        self._learning_rates = rates.repeat_interleave(queries.shape[2], 2)[
            ..., : 1 - queries.shape[2]
        ]

    def run_step(self, learning_rate_scale: float) -> None:
        """Take one Adam step on the squared error of every head's output."""
        if self._position != self._teacher.prefix.next_position:
            return  # the recording holds only at the hard prompt's positions
        targets, batch_size = self.recording.targets, self._batch_size
        start = self._step % (targets.queries.shape[1] // batch_size) * batch_size
        self._step += 1
        for group in self._groups:
            batch = targets.select(group.heads, start, batch_size)
            gradient = head_fit.compute_gradient(group.state.parameters, batch, self._layout)
            learning_rates = self._learning_rates[group.heads] * learning_rate_scale
            group.state = group.state.apply_gradient(gradient, learning_rates, BETAS, EPSILON)

    def build_soft_prompt(self) -> SoftPrompt:
        recording, budgets = self.recording, self._budgets.tolist()
        head_slots: dict[int, Tensor] = {}
        for group in self._groups:
            slots = group.state.parameters[:, self._layout.frozen_count :].clone()
            values = head_fit.split_slots(slots)[1]
            values.mul_(recording.output_scales[group.heads]).add_(
                recording.output_means[group.heads]
            )
            head_slots |= dict(zip(group.heads.tolist(), slots, strict=True))
        slots = torch.cat([head_slots[head][:budget] for head, budget in enumerate(budgets)])
        lengths = self._budgets.view(self._teacher.model.cache_shape[:2]).cpu()
        packed = PackedKV(*head_fit.split_slots(slots), lengths)
        return build_kv_prompt(self._teacher, packed, self._position, self._layout.has_biases)

    def _merge_slots(self, n: int, data_key: object) -> list[HeadGroup]:
        """Choose each head's budget, and merge the hard prompt's slots into that many."""
        teacher, model, frozen_count = self._teacher, self._teacher.model, self._layout.frozen_count
        prefix, template = teacher.prefix, prefill_prompt(model)
        self._hard = self._standardize_slots(prefix)
        self._hard[..., -1] += self._build_window_biases(prefix.length)
        self._gains = teacher.memoize(("key_gains", data_key), self._compute_key_gains)
        self._budgets = torch.full((len(self._gains),), n, device=model.device)
        if self._layout.has_biases:
            slot_gains = teacher.memoize(("slot_gains", data_key), self._measure_slot_gains)
            self._budgets = head_budgets.allocate_budgets(slot_gains, n)
        # The template's prefix ends up nearer to the text, and is fitted there.
        moved = frozen_count and shift_rope_positions(model, template, prefix.next_position - n)
        frozen = self._standardize_slots(moved or template)[:, :frozen_count]
        student_length = frozen_count + int(self._budgets.max())
        frozen[..., -1] = self._build_window_biases(student_length)[:, :frozen_count]
        groups = []
        for heads in self._group_heads():
            length = int(self._budgets[heads].max())
            parts = [
                merger.merge(self._budgets[part], length)
                for part, merger in self._iterate_mergers(heads)
            ]
            slots = torch.cat([frozen[heads], torch.cat(parts)[:, frozen_count:]], 1)
            groups.append(HeadGroup(heads, AdamState.initialize(slots)))
        return groups

    def _compute_key_gains(self) -> Tensor:
        recording, start = self.recording, self._layout.frozen_count
        queries = recording.targets.queries[:, :MERGE_QUERY_COUNT]
        importance = recording.key_importance[:, start:]
        return head_budgets.compute_key_gains(self._hard[:, start:], importance, queries)

    def _measure_slot_gains(self) -> Tensor:
        """Return [heads, slots]: the effect of each further slot on the model's predictions."""
        model, errors = self._teacher.model, []
        sizes = [size for size in MEASURED_SIZES if size < self._gains.shape[1]]
        for _, merger in self._iterate_mergers(torch.arange(len(self._gains), device=model.device)):
            errors.append(torch.stack(list(map(merger.measure_error, sizes)), 1))
        sensitivities = get_sensitivities(model).mean(1, keepdim=True)
        weighted = torch.cat(errors) * sensitivities * self.recording.output_scales[:, 0] ** 2
        return head_budgets.calibrate_gains(self._gains, weighted, sizes)

    def _iterate_mergers(self, heads: Tensor) -> Iterator[tuple[Tensor, head_fit.SlotMerger]]:
        recording, score_count = self.recording, self._gains.shape[1] * MERGE_QUERY_COUNT
        for part in heads.split(max(MAX_MERGED_SCORES // score_count, 1)):
            tensors = self._hard[part], self._gains[part], recording.key_importance[part]
            targets = recording.targets.select(part, 0, MERGE_QUERY_COUNT)
            yield part, head_fit.SlotMerger(*tensors, targets, self._layout)
            checkpoint()

    def _build_sink_prompt(self) -> SoftPrompt:
        """Return the prompt's last token, since one key cannot also hold an absolute position.

        A first token is an attention sink, so its values act as a bias. They move as the hard
        prompt's first values would need to, except in the early layers, which compute positions.
        """
        teacher, model, recording = self._teacher, self._teacher.model, self.recording
        sink = self._standardize_slots(teacher.prefix)[:, :1]
        shifts = head_fit.regress_values(sink, recording.targets, self._layout, SINK_RIDGE_PENALTY)[
            0
        ]
        shifts[: len(shifts) // 3] = 0
        prefix = prefill_prompt(model, teacher.get_truncated_ids(1))
        shifts = SINK_SHIFT_RATIO * (shifts * recording.output_scales).view_as(prefix.values)
        prefix = replace(prefix, values=prefix.values + shifts)
        return SoftPrompt.from_prefix_cache(model, teacher.text, prefix)

    def _load_slots(self, start: SoftPrompt) -> list[HeadGroup]:
        """Return the slots of `start`, at the hard prompt's positions, with their padding last."""
        model, frozen_count = self._teacher.model, self._layout.frozen_count
        prefix = start.build_prefix_cache(model)
        prefix = shift_rope_positions(model, prefix, self._position) or prefix
        slots, self._position = self._standardize_slots(prefix), prefix.next_position
        is_padding = slots[..., -1] <= head_fit.PADDING_BIAS
        slots = slots.take_along_dim(is_padding.byte().argsort(stable=True)[..., None], 1)
        self._budgets, lengths = (~is_padding).sum(1) - frozen_count, (~is_padding).sum(1)
        return [
            HeadGroup(heads, AdamState.initialize(slots[heads, : int(lengths[heads].max())]))
            for heads in self._group_heads()
        ]

    def _standardize_slots(self, prefix: PrefixCache) -> Tensor:
        layers = map(prefix.unpack_layer, range(len(prefix.keys)))
        keys, values, biases = map(torch.cat, zip(*layers, strict=True))
        values = values.sub_(self.recording.output_means).div_(self.recording.output_scales)
        return head_fit.join_slots(keys, values, biases.clamp(min=head_fit.PADDING_BIAS))

    def _build_window_biases(self, length: int) -> Tensor:
        """Return [heads, length]: a bias that hides the keys which a sliding window has passed."""
        model = self._teacher.model
        distances = torch.arange(length, 0, -1, device=model.device)
        biases = torch.stack([layer.build_bias(distances) for layer in model.attention_layers])
        return biases.repeat_interleave(model.cache_shape[1], 0).clamp(min=head_fit.PADDING_BIAS)

    def _group_heads(self) -> list[Tensor]:
        ratio = CPU_GROUP_RATIO if self._budgets.is_cpu else ACCELERATOR_GROUP_RATIO
        levels = (self._budgets.log() / math.log(ratio)).ceil().clamp(min=2)
        return [(levels == level).nonzero()[:, 0] for level in levels.unique()]


def build_kv_prompt(
    teacher: Teacher, packed: PackedKV, position: int, is_adaptive: bool
) -> SoftPrompt:
    """Return the soft prompt for `packed`, which text follows at `position`, or with RoPE at n."""
    model, last_hidden = teacher.model, teacher.prefix.last_hidden
    soft = SoftPrompt.from_packed_kv(model, teacher.text, packed, position, last_hidden)
    next_position = len(model.template_prefix_ids) + soft.n
    shifted = shift_rope_positions(model, soft.build_prefix_cache(model), next_position)
    if shifted and shifted.packed:
        soft = SoftPrompt.from_packed_kv(
            model, teacher.text, shifted.packed, next_position, last_hidden
        )
    if is_adaptive:
        return soft
    shape = *packed.lengths.shape, soft.n, -1
    tensors = {name: soft.tensors[name].view(shape) for name in ("keys", "values")}
    return replace(
        soft, form="deep", tensors=tensors | {"last_hidden": soft.tensors["last_hidden"]}
    )
