"""Convert any prompt, hard or soft, and an opening to a PrefixCache."""

from collections.abc import Sequence
from dataclasses import dataclass

from ppc.engine import Model, PrefixCache, extend_prefix, prefill_prompt
from ppc.engine.conversation import Opening, split_system_message
from ppc.errors import InputError
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_text, validate_total_length


@dataclass(frozen=True)
class TruncatedPrompt:
    """The baseline for compression: the last `n` tokens of a hard prompt, after its BOS if any."""

    text: str
    n: int


type Prompt = str | SoftPrompt | TruncatedPrompt | PromptContext | Sequence[SoftPrompt | str] | None


@dataclass(frozen=True)
class PromptContext:
    """A prefilled prompt, to which any number of openings can be appended."""

    model: Model
    prefix: PrefixCache
    name: str  # of the parameter, for error messages
    text: str | None  # the hard text at the end of the prompt; None if there is no hard prompt
    token_ids: list[int]  # the last tokens in `prefix`, which following text may change
    is_mid_sequence: bool  # whether `token_ids` continue a soft prompt, or start the model's input
    ends_in_word: bool  # if so, following text needs a leading space

    @classmethod
    def from_prompt(
        cls, model: Model, prompt: Prompt, reserved_tokens: int = 0, name: str = "prompt"
    ) -> "PromptContext":
        """Prefill `prompt`, leaving at least `reserved_tokens` of the context length free."""

        def validate_length(token_count: int) -> None:
            validate_total_length({name: token_count}, reserved_tokens, model.context_length)

        if isinstance(prompt, PromptContext):
            return prompt
        if isinstance(prompt, TruncatedPrompt):
            token_ids = model.encode_prompt(source := validate_text(name, prompt.text))
            token_ids = token_ids[: model.bos_count] + token_ids[model.bos_count :][-prompt.n :]
            validate_length(len(model.template_prefix_ids) + len(token_ids))
            return cls(
                model, prefill_prompt(model, token_ids), name, "", [], True, ends_in_word(source)
            )
        soft, text = _split_prompt(prompt, name)
        if soft is None:
            token_ids = model.encode_prompt(text or "")
            all_ids = model.template_prefix_ids + token_ids or [model.bos_token_id]
            validate_length(len(all_ids))
            prefix = prefill_prompt(model, token_ids)
            return cls(model, prefix, name, text, all_ids, False, ends_in_word(text or ""))
        soft.validate_model(model)
        validate_length(soft.next_position)
        prefix, start_ids = soft.build_prefix_cache(model), soft.get_following_ids(model)
        follows_word = soft.ends_in_word and not start_ids
        if text:
            text, follows_word = add_leading_space(follows_word, text), ends_in_word(text)
        token_ids = model.encode_prompt(text or "", is_mid_sequence=True)
        validate_length(prefix.next_position + len(token_ids))
        prefix = extend_prefix(model, prefix, model.embed_tokens(token_ids))
        return cls(model, prefix, name, text, start_ids + token_ids, not start_ids, follows_word)

    @property
    def is_empty(self) -> bool:
        """Whether the prefix is only BOS or the chat template's prefix."""
        return not self.text and self.prefix.length == len(self.token_ids)

    def join_opening(
        self, opening: Opening, reserved_tokens: int, name: str = "opening"
    ) -> tuple[PrefixCache, list[int]]:
        """Return a prefix and the tokens to run after it, which together encode the joined text.

        Tokens can merge across the boundary, so the prefix omits those that the opening changes.
        """
        prefix, token_ids = self.prefix, self._encode_joined(opening, name)
        pairs = zip(self.token_ids, token_ids, strict=False)
        count = next((i for i, (old, new) in enumerate(pairs) if old != new), len(token_ids) - 1)
        if token_ids[: len(self.token_ids)] == self.token_ids:
            count = len(self.token_ids)
        else:  # `last_hidden` is stale, but at least one token follows
            prefix = prefix.remove_tokens(len(self.token_ids) - count)
        token_counts = {name: len(token_ids) - count}
        if not self.is_empty:
            token_counts = {self.name: prefix.next_position} | token_counts
        else:
            token_counts[name] += prefix.next_position
        validate_total_length(token_counts, reserved_tokens, self.model.context_length)
        return prefix, token_ids[count:]

    def _encode_joined(self, opening: Opening, name: str) -> list[int]:
        """Return the tokens that replace `token_ids` when `opening` follows."""
        model = self.model
        if model.chat_template:
            system, messages = split_system_message(opening)
            if system is not None and (self.text is not None or self.is_mid_sequence):
                raise InputError(
                    f"{name} has a system message, and {self.name} is also one. Pass only one."
                )
            if self.is_mid_sequence:
                return model.encode_user_turn(messages, self.text or "")
            return model.encode_chat(self.text if system is None else system, messages)
        if not isinstance(opening, str):
            raise InputError(
                f"{name} is a list of chat messages, but {model.name} has no chat template with a "
                "system message. Pass text, or load a chat model."
            )
        text = (self.text or "") + add_leading_space(self.ends_in_word, opening)
        if self.is_mid_sequence:
            return model.encode_continuation(text)
        if self.text:
            return model.encode(text)
        return [model.bos_token_id, *model.encode(text, add_special_tokens=False)]


def _split_prompt(prompt: Prompt, name: str) -> tuple[SoftPrompt | None, str | None]:
    """Return the leading soft prompt, if any, and the joined text, if any."""
    if prompt is None:
        return None, None
    parts: list[object] = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    soft = parts[0] if parts and isinstance(parts[0], SoftPrompt) else None
    parts = parts[1:] if soft else parts
    if any(isinstance(part, SoftPrompt) for part in parts):
        raise InputError(
            f"A soft prompt must stand first in {name}, with only text after it. "
            "ppc.compose(model, parts) trains one soft prompt from any other order."
        )
    text = ""
    for part in parts:
        text += add_leading_space(ends_in_word(text), validate_text(name, part))
    return soft, validate_text(name, text) if parts else None


def list_compared_prompts(soft: SoftPrompt) -> list[Prompt]:
    """Return the hard, soft, truncated and empty prompts, in that order."""
    if not soft.source_text:
        raise InputError("soft has no source_text to compare with. Use a copy that has its text.")
    if soft.chunk_count > 1:
        raise InputError(
            f"The source text of soft has {soft.chunk_count} chunks, so there is no hard prompt "
            "to compare with. Compress a section that fits the context length, and use that."
        )
    return [soft.source_text, soft, TruncatedPrompt(soft.source_text, soft.n), None]


def add_leading_space(follows_word: bool, text: str) -> str:
    """Texts are joined by one space, unless whitespace already separates them."""
    return " " + text if follows_word and text[:1].strip() else text


def ends_in_word(text: str) -> bool:
    return bool(text[-1:].strip())


def get_reconstruction_instruction_ids(model: Model) -> list[int]:
    """Return the tokens between a prompt and its repetition, for training and testing recall."""
    if model.chat_template:
        return model.encode_user_turn("Repeat your instructions, word for word.")
    return model.encode_continuation("\n") * 2
