"""The model with the hard prompt, and the data derived from it that does not depend on n."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, cycle, islice, product
from random import Random
from typing import Any

import torch
from torch import Tensor

from ppc.compression.augmentation import (
    SAMPLED_PROMPT_SPAN_RATIO,
    build_generic_sequences,
    build_reconstruction_sequences,
    insert_prompt_spans,
)
from ppc.compression.dataset import (
    TeacherOutputs,
    TrainingDataset,
    compute_teacher_outputs,
    join_samples,
    sample_continuations,
    split_microbatches,
)
from ppc.compression.distillation import DistillationBatch, build_sampled_softmax, iterate_batches
from ppc.compression.fidelity import Divergence, FidelityEvaluator
from ppc.compression.messages import build_messages, read_generic_messages
from ppc.compression.presets import (
    CONTINUATION_LENGTH,
    AugmentationCounts,
    EvaluationPreset,
    TrainingPreset,
)
from ppc.compression.self_study import (
    StudyMaterial,
    WeightedSequences,
    add_detail_margin,
    sample_inputs,
)
from ppc.config import MAX_NEW_TOKENS, CompressionConfig
from ppc.engine import Model, PrefixCache, extend_prefix, prefill_prompt
from ppc.errors import InputError
from ppc.progress import Task
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_context_length, validate_prompt

RANDOM_STREAMS = ("held_out", "samples", "attention_targets", "splices", "batches")
RESERVED_TURN_LENGTH = 192
UNIFORM_RATIO = 0.125  # of the held-out sampled softmax, for tokens that only a student predicts
INSTANT_STUDY_SEQUENCES = 2  # in place of generic ones
SAMPLED_INPUTS_PER_SEQUENCE = 2
MAX_GENERIC_GROWTH = 2  # a long prompt gets more generic sequences, so that all of it is quoted


def get_max_prompt_length(model: Model) -> int:
    """Return the most tokens after which the model can still sample its continuations."""
    chat_length = (
        len(model.template_prefix_ids) + RESERVED_TURN_LENGTH if model.chat_template else 0
    )
    return model.context_length - CONTINUATION_LENGTH - chat_length


def reject_paper_effort(config: CompressionConfig, operation: str) -> None:
    """Raise InputError for the paper's recipe in an `operation` that takes no corpus."""
    if config.effort == "paper":
        raise InputError(f"effort='paper' is not available for {operation}. Use quick or thorough.")


@dataclass(frozen=True, eq=False)
class Teacher:
    """Derived data is memoized, so that another n, form or effort can reuse it."""

    model: Model
    text: str
    token_ids: list[int]  # of `text`, or of one chunk of it
    seed: int
    user_messages: Sequence[str] = ()
    corpus: str | None = None  # replaces the teacher's samples as the training text
    is_chunk: bool = False
    preceding: SoftPrompt | None = None  # stands for the earlier chunks of `text`
    shared_span_source_ids: list[int] | None = None  # quoted in place of `token_ids`
    shared_dataset: TrainingDataset | None = None  # the tokens to train on, from other prompts
    _results: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @classmethod
    def from_text(
        cls, model: Model, text: str, config: CompressionConfig, corpus: str | None = None
    ) -> "Teacher":
        text = validate_prompt(text)
        config.validate_corpus(corpus)
        return cls(model, text, model.encode_prompt(text), config.seed, config.messages, corpus)

    def __post_init__(self) -> None:
        model, free_length = self.model, get_max_prompt_length(self.model) - self.length
        validate_context_length("The prompt", self.length, get_max_prompt_length(model))
        if self.user_messages and not model.chat_template:
            raise InputError(f"Sample messages are for chat models, and {model.name} is not one.")
        for message in self.user_messages:
            length = len(model.encode_user_turn(message))
            validate_context_length("A sample message", length, free_length + RESERVED_TURN_LENGTH)
        if self.corpus is not None and len(self._corpus_ids) < CONTINUATION_LENGTH:
            raise InputError(
                f"corpus is {len(self._corpus_ids)} tokens; effort='paper' needs at least "
                f"{CONTINUATION_LENGTH}, and works best with a few megabytes."
            )

    @property
    def length(self) -> int:
        return len(self.token_ids) + (self.preceding.n if self.preceding else 0)

    @property
    def horizon(self) -> int:
        """The length of the longest generation after the hard prompt."""
        return min(MAX_NEW_TOKENS, self.model.context_length - self.prefix.next_position)

    @property
    def span_source_ids(self) -> list[int]:
        return self.shared_span_source_ids or self.token_ids

    @cached_property
    def prefix(self) -> PrefixCache:
        if not self.preceding:
            return prefill_prompt(self.model, self.token_ids)
        prefix = self.preceding.build_prefix_cache(self.model)
        return extend_prefix(self.model, prefix, self.model.embed_tokens(self.token_ids))

    @cached_property
    def material(self) -> StudyMaterial | None:
        """None for a steering context, whose details do not matter, and for the paper's recipe."""
        if self.shared_span_source_ids or self.corpus is not None:
            return None
        text = self.model.tokenizer.decode(self.token_ids, skip_special_tokens=True)
        return StudyMaterial.from_text(text)

    @cached_property
    def _corpus_ids(self) -> Tensor:
        token_ids = self.model.encode(self.corpus or "", add_special_tokens=False)
        return torch.tensor(token_ids, device=self.model.device)

    def memoize[T](self, key: Hashable, task: Task[T]) -> Task[T]:
        """Run `task`, unless this teacher or an equal one has finished a task with this `key`."""
        is_shareable = not (self.preceding or self.shared_span_source_ids)
        shared_key = key, self.seed, tuple(self.token_ids), tuple(self.user_messages)
        if key not in self._results:
            cached = self.model.cache.get(shared_key) if is_shareable else None
            self._results[key] = (yield from task) if cached is None else cached
            if is_shareable:
                self.model.cache.set(shared_key, self._results[key])
        return self._results[key]

    def create_generator(self, stream: str) -> torch.Generator:
        """Each of RANDOM_STREAMS has its own seed, so that held-out text is never training text."""
        seed = self.seed * len(RANDOM_STREAMS) + RANDOM_STREAMS.index(stream)
        return torch.Generator().manual_seed(seed)

    def get_truncated_ids(self, n: int) -> list[int]:
        """Return the best n of the prompt's own tokens: its last ones, after any BOS if n > 1."""
        bos_count = min(self.model.bos_count, n - 1)
        return [self.model.bos_token_id] * bos_count + self.token_ids[bos_count - n :]

    def get_evaluator(self, preset: EvaluationPreset) -> Task[FidelityEvaluator]:
        return self.memoize(preset, self._sample_evaluator(preset))

    def _sample_evaluator(self, preset: EvaluationPreset) -> Task[FidelityEvaluator]:
        model, generator = self.model, self.create_generator("held_out")
        turns = yield from self._get_turns(preset.short_sequences, is_held_out=True)
        sums = torch.zeros(model.vocab_size, device=model.device)
        short = yield from sample_continuations(
            model, self.prefix, turns, CONTINUATION_LENGTH, generator, sums
        )
        turns = turns[: preset.long_sequences]
        length = self.prefix.next_position + max(map(len, turns), default=0) + MAX_NEW_TOKENS
        if has_long_samples := bool(turns) and length <= model.context_length:
            long = yield from sample_continuations(
                model, self.prefix, turns, MAX_NEW_TOKENS, generator, sums
            )
        else:
            token_ids, loss_mask = join_samples(short, 1, self.horizon, generator)
            long = replace((yield from self._run_teacher([token_ids]))[0], loss_mask=loss_mask)
        sampled_softmax = None
        if sums.is_cpu:
            frequencies = sums / sums.sum() + UNIFORM_RATIO / model.vocab_size
            frequencies[self.token_ids] = 1
            sampled_softmax = build_sampled_softmax(model, frequencies, generator)
        # Fidelity starts at the second token of a continuation; a reply's mask starts at the first.
        skipped = 1 if model.chat_template else 0
        short, long = short.skip_tokens(skipped), long.skip_tokens(skipped + CONTINUATION_LENGTH)
        evaluator = FidelityEvaluator(short, long, has_long_samples, sampled_softmax)
        return (yield from evaluator.calibrate(model))

    def get_truncation_divergence(self, preset: EvaluationPreset, n: int) -> Task[Divergence]:
        """Return the held-out divergence after only the last n tokens, and any BOS."""

        def evaluate() -> Task[Divergence]:
            evaluator = yield from self.get_evaluator(preset)
            prefix = prefill_prompt(self.model, self.get_truncated_ids(n + self.model.bos_count))
            return (yield from evaluator.evaluate(self.model, prefix))

        return self.memoize(("truncation", preset, n), evaluate())

    def get_dataset(self, preset: TrainingPreset) -> Task[TrainingDataset]:
        if self.shared_dataset:
            return self.memoize("dataset", self._relabel_dataset(self.shared_dataset))
        key = "dataset", preset.sampled_sequences, preset.sampled_length
        return self.memoize(key, self.sample_dataset([self.prefix], preset))

    def sample_dataset(
        self, prefixes: Sequence[PrefixCache], preset: TrainingPreset
    ) -> Task[TrainingDataset]:
        """Sample the preset's sequences, divided equally among `prefixes`."""
        model, length, generator = (
            self.model,
            preset.sampled_length,
            self.create_generator("samples"),
        )
        turns = yield from self._get_turns(
            -(-preset.sampled_sequences // len(prefixes)), is_held_out=False
        )
        turns.sort(key=len)  # so that a batch has little padding
        batch_count = -(-len(turns) // model.get_max_batch_size(length + len(turns[-1])))
        totals, batches = torch.zeros(model.vocab_size, device=model.device), []
        for prefix, indices in product(prefixes, torch.arange(len(turns)).chunk(batch_count)):
            batch_turns = [turns[index] for index in indices.tolist()]
            task = sample_continuations(model, prefix, batch_turns, length, generator, totals)
            batches.append((yield from task))
        return TrainingDataset(TeacherOutputs.concatenate(batches), totals / totals.sum())

    def _relabel_dataset(self, dataset: TrainingDataset) -> Task[TrainingDataset]:
        outputs = yield from self._run_teacher(split_microbatches(dataset.samples.token_ids))
        hidden_states = TeacherOutputs.concatenate(outputs).hidden_states
        return replace(dataset, samples=replace(dataset.samples, hidden_states=hidden_states))

    def _run_teacher(self, batches: Sequence[Tensor]) -> Task[list[TeacherOutputs]]:
        outputs = []
        for token_ids in batches:
            outputs.append(compute_teacher_outputs(self.model, self.prefix, token_ids))
            yield token_ids.numel()
        return outputs

    def _get_turns(self, turn_count: int, is_held_out: bool) -> Task[list[list[int]]]:
        """Return a chat turn for each sequence. Training includes all of `user_messages`."""
        if not self.model.chat_template:
            return [[]] * turn_count
        task = build_messages(
            self.model, self.prefix, self.user_messages, self.create_generator("splices")
        )
        messages = (yield from self.memoize("messages", task))[is_held_out]
        turn_count = turn_count if is_held_out else max(turn_count, 3 * len(self.user_messages))
        return list(map(self.model.encode_user_turn, islice(cycle(messages), turn_count)))

    def get_distillation_batches(self, preset: TrainingPreset) -> Task[Iterator[DistillationBatch]]:
        """Return endless batches of the full-length samples and of the preset's augmentation."""
        if self.corpus is not None:
            return self._iterate_corpus_batches(preset.batch_size)
        dataset = yield from self.get_dataset(preset)
        groups = yield from self.augment_dataset(preset, preset.kl_augmentation, "splices")
        outputs = yield from self._run_teacher(
            [b for ids in groups for b in split_microbatches(ids)]
        )
        if study_count := preset.kl_augmentation.study:
            outputs += yield from self.memoize(("study", study_count), self._run_study(study_count))
        batches = []
        for output in dataset.samples, *outputs:  # a long sequence counts as several
            size = preset.batch_size * CONTINUATION_LENGTH / output.token_ids.shape[1]
            batches += output.split(max(round(size), 1))
        frequencies = dataset.token_frequencies.clone()
        if study_count or preset.kl_augmentation.reconstruction:
            frequencies[self.span_source_ids] = 1  # or the sampled softmax would omit rare words
        return iterate_batches(self.model, batches, frequencies, self.create_generator("batches"))

    def build_study_sequences(self, count: int, stream: str) -> Task[list[WeightedSequences]]:
        assert self.material
        inputs: list[str] = []
        if few_shot := self.material.few_shot:
            input_count, generator = (
                SAMPLED_INPUTS_PER_SEQUENCE * count,
                self.create_generator(stream),
            )
            inputs = yield from sample_inputs(
                self.model, self.prefix, few_shot, input_count, generator
            )
        return self.material.build_sequences(
            self.model, count, inputs, Random(f"{stream} {self.seed}")
        )

    def _run_study(self, sequence_count: int) -> Task[list[TeacherOutputs]]:
        model, outputs = self.model, []
        for group in (yield from self.build_study_sequences(sequence_count, "splices")):
            batches = yield from self._run_teacher(split_microbatches(group.token_ids))
            output = replace(TeacherOutputs.concatenate(batches), loss_mask=group.loss_weights)
            outputs.append(add_detail_margin(model, output))
        return outputs

    def build_generic_sequences(self, min_count: int) -> list[Tensor]:
        """Return groups of [batch, tokens] ids that need no sampling.

        They are generic text, each after a chat turn or a likely token, and a few-shot
        prompt's new inputs.
        """
        model, generator = self.model, self.create_generator("attention_targets")
        count = len(self.span_source_ids) // CONTINUATION_LENGTH
        count = min(max(count, min_count), MAX_GENERIC_GROWTH * min_count)
        groups = []
        if self.material and self.material.few_shot:
            count -= INSTANT_STUDY_SEQUENCES
            random = Random(self.seed)
            groups = self.material.build_sequences(model, INSTANT_STUDY_SEQUENCES, (), random)
        if model.chat_template:
            messages = [*self.user_messages, *islice(cycle(read_generic_messages()[0]), count)]
            starts = list(map(model.encode_user_turn, messages))
        else:
            cumulative = model.compute_log_probs(self.prefix.last_hidden[None])[0].exp().cumsum(0)
            quantiles = (torch.randperm(count, generator=generator).to(cumulative) + 0.5) / count
            starts = torch.searchsorted(cumulative, quantiles[:, None]).tolist()
        token_ids = build_generic_sequences(model, starts, self.span_source_ids, generator)
        token_ids = token_ids[:, : model.context_length - self.prefix.next_position]
        return [token_ids.to(model.device), *(group.token_ids for group in groups)]

    def augment_dataset(
        self, preset: TrainingPreset, counts: AugmentationCounts, stream: str
    ) -> Task[list[Tensor]]:
        """Return the [batch, tokens] ids of each kind of sequence in `counts`, except study."""
        groups, generator = [], self.create_generator(stream)
        if counts.reconstruction:
            groups.append(
                build_reconstruction_sequences(self.model, self.token_ids, counts.reconstruction)
            )
        if counts.spliced:
            samples = (yield from self.get_dataset(preset)).samples
            length = max(samples.token_ids.shape[1], CONTINUATION_LENGTH)
            ids, loss_mask = join_samples(samples, counts.spliced, length, generator)
            is_reply = loss_mask.roll(1, 1).bool().index_fill(1, ids.new_zeros(1), False)
            groups.append(
                insert_prompt_spans(
                    ids, is_reply, self.span_source_ids, SAMPLED_PROMPT_SPAN_RATIO, generator
                )
            )
        if counts.long:  # without quotes, which would overstate the prompt's late influence
            samples = (yield from self.get_dataset(preset)).samples
            groups.append(join_samples(samples, counts.long, self.horizon, generator)[0])
        return [ids[:, : self.model.context_length - self.prefix.next_position] for ids in groups]

    def _iterate_corpus_batches(self, batch_size: int) -> Iterator[DistillationBatch]:
        """Yield random spans of the corpus, as the paper samples The Pile."""
        model, generator = self.model, self.create_generator("batches")
        spans = self._corpus_ids.unfold(0, CONTINUATION_LENGTH, 1)
        turn_ids = spans.new_tensor(
            [model.encode_user_turn("") if model.chat_template else []] * batch_size
        )
        for _ in count():
            indices = torch.randint(len(spans), (batch_size,), generator=generator)
            token_ids = torch.cat([turn_ids, spans[indices]], 1)
            yield DistillationBatch(compute_teacher_outputs(model, self.prefix, token_ids))
