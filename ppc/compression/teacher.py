"""The model with the hard prompt, and the data derived from it that does not depend on n."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice
from random import Random
from typing import Any

import torch

from ppc.compression.distillation import DistillationBatch, SampledSoftmax
from ppc.compression.messages import build_messages
from ppc.compression.self_study import DetailSet
from ppc.compression.sequences import (
    CONTINUATION_LENGTH,
    Row,
    Samples,
    TokenBatch,
    get_tokens_per_pass,
    group_rows,
    sample_rows,
)
from ppc.config import MAX_NEW_TOKENS
from ppc.engine import Model, PrefixCache, extend_prefix, prefill_prompt, run_forward
from ppc.errors import InputError
from ppc.progress import checkpoint
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_context_length

RESERVED_TURN_LENGTH = 192


def get_max_prompt_length(model: Model) -> int:
    """Return the most tokens after which the model can still sample its continuations."""
    chat_length = len(model.template_prefix_ids) + RESERVED_TURN_LENGTH
    return model.context_length - CONTINUATION_LENGTH - (chat_length if model.chat_template else 0)


@dataclass(frozen=True, eq=False)
class Teacher:
    """Derived data is memoized, so that another n, form or effort can reuse it."""

    model: Model
    text: str
    token_ids: list[int]  # of `text`, or of one chunk of it
    seed: int = 0
    user_messages: Sequence[str] = ()
    corpus: str = ""  # the training text of the paper's recipe
    preceding: SoftPrompt | None = None  # stands for `preceding_ids`, the earlier chunks of `text`
    preceding_ids: Sequence[int] = ()
    pair_ids: Sequence[list[int]] = ()  # both contexts of a pair, which share their training text
    _results: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @classmethod
    def from_text(
        cls, model: Model, text: str, seed: int = 0, user_messages: Sequence[str] = ()
    ) -> "Teacher":
        return cls(model, text, model.encode_prompt(text), seed, user_messages)

    def __post_init__(self) -> None:
        model, max_length = self.model, get_max_prompt_length(self.model)
        validate_context_length("The prompt", self.length, max_length)
        if self.user_messages and not model.chat_template:
            raise InputError(f"Sample messages are for chat models, and {model.name} is not one.")
        for turn in map(model.encode_user_turn, self.user_messages):
            max_turn_length = max_length - self.length + RESERVED_TURN_LENGTH
            validate_context_length("A sample message", len(turn), max_turn_length)

    @property
    def length(self) -> int:
        return len(self.token_ids) + (self.preceding.n if self.preceding else 0)

    @property
    def free_length(self) -> int:
        """The number of positions after the hard prompt."""
        return self.model.context_length - self.prefix.next_position

    @property
    def horizon(self) -> int:
        """The length of the longest generation that training covers."""
        return min(MAX_NEW_TOKENS, self.free_length)

    @property
    def quoted_ids(self) -> list[int]:
        """The tokens that training text quotes and recites."""
        pair_ids = [token_id for token_ids in self.pair_ids for token_id in token_ids]
        return pair_ids or [*self.preceding_ids, *self.token_ids]

    @cached_property
    def prefix(self) -> PrefixCache:
        if not self.preceding:
            return prefill_prompt(self.model, self.token_ids)
        prefix = self.preceding.build_prefix_cache(self.model)
        return extend_prefix(self.model, prefix, self.model.embed_tokens(self.token_ids))

    @cached_property
    def detail_set(self) -> DetailSet:
        """Empty for a steering context, whose details do not matter."""
        token_ids = [] if self.pair_ids else self.quoted_ids
        return DetailSet.from_text(self.model.tokenizer.decode(token_ids, skip_special_tokens=True))

    def memoize[T](self, key: Hashable, function: Callable[[], T]) -> T:
        """Call `function`, unless this teacher or an equal one has a result for `key`."""
        if key not in self._results:
            prompts = map(tuple, (self.token_ids, self.user_messages, *self.pair_ids))
            get_or_compute = self.model.cache.get_or_compute
            self._results[key] = (
                function()
                if self.preceding
                else get_or_compute((key, self.seed, *prompts), function)
            )
        return self._results[key]

    def create_random(self, stream: str) -> Random:
        """Each `stream` has its own seed, so that held-out text is never training text."""
        return Random(f"{stream} {self.seed}")

    def create_generator(self, stream: str) -> torch.Generator:
        return torch.Generator().manual_seed(self.create_random(stream).getrandbits(63))

    def get_truncated_ids(self, n: int) -> list[int]:
        """Return the best n of the prompt's own tokens: its last ones, after any BOS if n > 1."""
        bos_count = min(self.model.bos_count, n - 1)
        return [self.model.bos_token_id] * bos_count + self.token_ids[bos_count - n :]

    def get_turns(self, indices: range, is_held_out: bool) -> list[list[int]]:
        """Return a user's turn for each of `indices`. On a base model, the turns are empty."""
        if not self.model.chat_template:
            return [[] for _ in indices]
        arguments = self.model, self.prefix, self.user_messages, self.create_generator("messages")
        messages = self.memoize("messages", lambda: build_messages(*arguments))[is_held_out]
        selected = islice(cycle(messages), indices.start, indices.stop)
        return list(map(self.model.encode_user_turn, selected))

    def get_training_samples(self, count: int, length: int = CONTINUATION_LENGTH) -> Samples:
        """Return `count` continuations. A pair's come from each context and from no prompt."""

        def sample() -> Samples:
            model, generator = self.model, self.create_generator("samples")
            prompts = [*self.pair_ids, []] if self.pair_ids else []
            prefixes = [prefill_prompt(model, ids) for ids in prompts] or [self.prefix]
            turn_count = max(-(-count // len(prefixes)), 3 * len(self.user_messages))
            turns = sorted(self.get_turns(range(turn_count), is_held_out=False), key=len)
            parts = [sample_rows(model, prefix, turns, length, generator) for prefix in prefixes]
            frequencies = torch.stack([part.token_frequencies for part in parts]).mean(0)
            return Samples([row for part in parts for row in part.rows], frequencies)

        return self.memoize(("samples", count, length), sample)

    def label_rows(
        self,
        rows: Sequence[Row],
        sampled_softmax: SampledSoftmax | None = None,
        tokens_per_batch: int | None = None,
    ) -> list[DistillationBatch]:
        """Return `rows` in batches, with the teacher's hidden states along them."""
        model, batches = self.model, []
        for group in group_rows(rows, tokens_per_batch or get_tokens_per_pass(model.device)):
            batch = TokenBatch.from_rows(group, self.free_length, model.device)
            output = run_forward(model, self.prefix, model.embed_tokens(batch.token_ids))
            tensors = batch.token_ids, batch.loss_weights, output.hidden_states
            batches.append(DistillationBatch(*tensors, sampled_softmax))
            checkpoint()
        return batches
