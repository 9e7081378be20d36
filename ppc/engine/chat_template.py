"""A chat model's template, split at the system message and at the user's message."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from ppc.engine.conversation import Message, ends_in_reply
from ppc.errors import InputError

ROLE_MARKER = "PPC_OTHER_MESSAGE"  # shows whether a template skips a role
SYSTEM_MARKER, USER_MARKER = "PPC_SYSTEM_MESSAGE", "PPC_USER_MESSAGE"


@dataclass(frozen=True)
class ChatTemplate:
    """A chat is system_prefix, system message, user_prefix, user message, generation_prompt."""

    system_prefix: str
    user_prefix: str
    generation_prompt: str

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> "ChatTemplate | None":
        """Return None if the tokenizer has no template, or one that rejects a system message."""
        if not tokenizer.chat_template:
            return None
        chat = [
            {"role": "system", "content": SYSTEM_MARKER},
            {"role": "user", "content": USER_MARKER},
        ]
        try:
            text = render_chat(tokenizer, chat)
        except InputError:
            return None
        head, _, rest = text.partition(SYSTEM_MARKER)
        before, marker, after = rest.partition(USER_MARKER)
        return cls(head, before, after) if marker else None


def render_chat(tokenizer: Any, messages: Sequence[Message]) -> str:
    """Return the text of `messages`, up to the start of the next reply or the end of a last one."""
    text = _apply_template(tokenizer, messages)
    for role in {each["role"] for each in messages[1:]} & {"system", "tool"}:
        marked = [{**m, "content": ROLE_MARKER} if m["role"] == role else m for m in messages[1:]]
        if ROLE_MARKER not in _apply_template(tokenizer, [messages[0], *marked]):
            raise InputError(
                f"The model's chat template omits a message whose role is {role!r}. "
                "Put its text in a user message, or choose another model."
            )
    return text


def _apply_template(tokenizer: Any, messages: Sequence[Message]) -> str:
    option = "continue_final_message" if ends_in_reply(messages) else "add_generation_prompt"
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **{option: True})
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"The model's chat template rejects the messages: {error}") from None
