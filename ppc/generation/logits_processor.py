"""Steering inside transformers' `generate`."""

from collections.abc import Sequence
from itertools import dropwhile

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ppc.config import DEFAULT_TEMPERATURE, DEFAULT_TOP_P, SamplingParams
from ppc.engine import DecodeCache, DecodeShape, Model, extend_prefixes
from ppc.engine.conversation import render_chat
from ppc.engine.sampling import apply_sampling_params
from ppc.errors import InputError
from ppc.prompting.prompt_context import PromptContext
from ppc.steering import build_rule
from ppc.steering.pair import Steering, get_active_pairs
from ppc.steering.rule import MIN_LOG_PROB, resize_log_probs
from ppc.validation import validate_argument_types, validate_context_length, validate_integer

CACHE_CAPACITY = 128  # new tokens, after which the contexts are prefilled again
MAX_VOCAB_PADDING = 1024  # logits beyond the tokenizer's size; Phi-2 has 905


class _ContextStream:
    """The next-token log-probabilities of one context, followed by each row of `input_ids`."""

    def __init__(self, context: PromptContext) -> None:
        self._context, self._model = context, context.model
        self._free_capacity = 0
        self._cache: DecodeCache

    def set_openings(self, openings: Sequence[tuple[str, list[int]]]) -> None:
        """Start from each row's opening text and the token ids that follow it."""
        self._prefixes, self._opening_ids = [], []
        for text, following_ids in openings:
            prefix, token_ids = self._context.join_opening(text, 0)
            self._prefixes.append(prefix)
            self._opening_ids.append(token_ids + following_ids)

    def compute_log_probs(self, new_ids: Tensor, is_next_step: bool) -> Tensor:
        """`new_ids` [batch, tokens] are all the tokens after the openings."""
        model, new_ids = self._model, new_ids.clamp(max=self._model.vocab_size - 1)
        if is_next_step and self._free_capacity:
            self._cache.append(model, new_ids[:, None, -1:].to(model.device))
            self._free_capacity -= 1
        else:
            rows = list(map(list.__add__, self._opening_ids, new_ids.tolist()))
            pairs = zip(self._prefixes, rows, strict=True)
            start = self._context.prefix.next_position
            length = max(prefix.next_position + len(row) for prefix, row in pairs) - start
            max_length = model.context_length - start
            validate_context_length("The text after a steering context", length, max_length)
            prefixes = extend_prefixes(model, self._prefixes, rows)
            self._free_capacity = min(CACHE_CAPACITY, max_length - length)
            self._cache = DecodeCache(model, DecodeShape.from_prefixes(prefixes, 1, CACHE_CAPACITY))
            self._cache.load(prefixes)
        return model.compute_log_probs(self._cache.hidden_states[:, 0]).to(new_ids.device)


class SteeringLogitsProcessor(LogitsProcessor):
    """Steers any transformers model that has the tokenizer of `model`, which runs the contexts.

    A rule includes temperature and top-p, so set them here, and call `generate` with
    `temperature=1.0, top_p=1.0, top_k=0`. Leading padding, BOS and EOS tokens of a row are skipped.
    Set `pad_token_id` if rows are left-padded with another token.
    """

    @validate_argument_types
    def __init__(
        self,
        model: Model,
        steering: Steering | Sequence[Steering] | None,
        *,
        temperature: float = DEFAULT_TEMPERATURE,
        top_p: float = DEFAULT_TOP_P,
        pad_token_id: int | None = None,
    ) -> None:
        self._model, self._pairs = model, get_active_pairs(model, steering)
        self._params = SamplingParams.create(temperature=temperature, top_p=top_p)
        self._rule = build_rule(model, self._pairs)
        self._streams = [
            _ContextStream(PromptContext.from_prompt(pair.context_model or model, context))
            for pair in self._pairs
            for context in (pair.toward, pair.away)
        ]
        if pad_token_id is not None:
            validate_integer("pad_token_id", pad_token_id, 0, model.vocab_size - 1)
        self._skipped_ids = {pad_token_id, model.tokenizer.pad_token_id, model.bos_token_id}
        self._skipped_ids |= model.eos_token_ids
        self._prompt_length = 0
        self._previous_rows: list[list[int]] = []

    @torch.inference_mode(False)  # or a later call outside that mode could not write to the caches
    @torch.no_grad()
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        sizes = len(self._model.tokenizer), self._model.vocab_size
        if not min(sizes) <= scores.shape[1] <= max(sizes) + MAX_VOCAB_PADDING:
            raise InputError(
                f"scores has {scores.shape[1]:,} tokens, but {self._model.name} has "
                f"{self._model.vocab_size:,}. Generate with a model that has the same tokenizer."
            )
        base = scores.float().log_softmax(-1).clamp_(min=MIN_LOG_PROB)
        if self._rule:
            context_log_probs = self._compute_context_log_probs(input_ids)
            log_probs = [resize_log_probs(each, scores.shape[1]) for each in context_log_probs]
            omegas = base.new_tensor([pair.get_omega() for pair in self._pairs])
            distribution = self._rule.compute_distribution(
                base, log_probs[0::2], log_probs[1::2], omegas, self._params
            )
        else:
            distribution = apply_sampling_params(base, self._params)
        steered = distribution.compute_probabilities(scores.shape[1]).log()
        return steered.masked_fill_(scores.isneginf(), -torch.inf)

    def _compute_context_log_probs(self, input_ids: Tensor) -> list[Tensor]:
        if not input_ids.shape[1]:
            raise InputError(
                "input_ids is empty, so the steering contexts cannot read the opening. "
                "Pass input_ids to generate, also with inputs_embeds."
            )
        # Beam search reorders the rows of one prompt, and a new call of `generate` replaces them.
        rows, previous_rows, length = input_ids.tolist(), self._previous_rows, self._prompt_length
        self._previous_rows, parents = [], [row[:-1] for row in rows]  # an error resets the state
        is_same_call = [row[:length] for row in rows] == [row[:length] for row in previous_rows]
        if not (is_same_call and all(parent in previous_rows for parent in parents)):
            openings, self._prompt_length = list(map(self._extract_opening, rows)), len(rows[0])
            for stream in self._streams:
                stream.set_openings(openings)
        new_ids, is_next_step = input_ids[:, self._prompt_length :], parents == previous_rows
        log_probs = [stream.compute_log_probs(new_ids, is_next_step) for stream in self._streams]
        self._previous_rows = rows
        return log_probs

    def _extract_opening(self, token_ids: list[int]) -> tuple[str, list[int]]:
        """Return the text, or for a chat model the last user message and the reply so far."""
        model, decode = self._model, self._model.tokenizer.backend_tokenizer.decode
        if not model.chat_template:
            token_ids = list(dropwhile(self._skipped_ids.__contains__, token_ids))
            return decode(token_ids, skip_special_tokens=False), []
        text = decode(token_ids, skip_special_tokens=False)
        before_reply, separator, reply = text.rpartition(model.chat_template.generation_prompt)
        if not separator:
            raise InputError(
                f"{model.name} is a chat model, but input_ids has no user turn. Build it with "
                "apply_chat_template(..., add_generation_prompt=True)."
            )
        header = next((each for each in _list_user_headers(model) if each in before_reply), "")
        turns = before_reply.rpartition(header)[2] if header else before_reply
        return turns.partition(separator)[0], model.encode_template(reply)


def _list_user_headers(model: Model) -> list[str]:
    """Return the text before a user's message after a reply, after a system message, and first."""
    assert model.chat_template
    chat = [{"role": role, "content": "PPC_MESSAGE"} for role in ("user", "assistant", "user")]
    first, *_, after_reply, _ = render_chat(model.tokenizer, chat).split("PPC_MESSAGE")
    return list(filter(str.strip, [after_reply, model.chat_template.user_prefix, first]))
