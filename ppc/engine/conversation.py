"""Chat messages: their validation, and their text under a model's chat template."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from ppc.errors import InputError
from ppc.validation import validate_choice, validate_text

Message = Mapping[str, Any]  # {"role": ..., "content": ...}, as in transformers or OpenAI's API
Opening = str | Sequence[Message]

ROLES = ("system", "developer", "user", "assistant", "tool")
ROLE_MARKER = "PPC_OTHER_MESSAGE"  # shows whether a template skips a role
SYSTEM_MARKER, USER_MARKER = "PPC_SYSTEM_MESSAGE", "PPC_USER_MESSAGE"


def is_opening_list(value: object) -> bool:
    """Return whether `value` is a list of openings, and not the messages of one."""
    return isinstance(value, list | tuple) and not (value and isinstance(value[0], Mapping))


def validate_opening(opening: object, name: str = "opening") -> Opening:
    """Return text, or messages as a chat template takes them. A final reply is to be continued."""
    if not isinstance(opening, list | tuple):
        return validate_text(name, opening)
    messages = [_validate_message(f"{name}[{index}]", each) for index, each in enumerate(opening)]
    while [each["role"] for each in messages[:2]] == ["system", "system"]:
        messages[0]["content"] += "\n\n" + messages.pop(1)["content"]
    if messages[-1:] == [{"role": "assistant", "content": ""}]:
        messages.pop()
    if not any(each["role"] == "user" for each in messages):
        raise InputError(f'{name} must have a message whose role is "user". Append one.')
    if "tool_calls" in messages[-1]:
        raise InputError(f'{name} ends with tool_calls. Append a "tool" message with the result.')
    validate_text(name, "".join(each["content"] for each in messages))
    return messages


def _validate_message(name: str, message: object) -> dict[str, Any]:
    has_content = isinstance(message, Mapping) and message.keys() & {"content", "tool_calls"}
    if not isinstance(message, Mapping) or "role" not in message or not has_content:
        raise InputError(f'{name} must be a dict with "role" and "content", not {message!r:.60}.')
    role = validate_choice(f"The role of {name}", message["role"], ROLES)
    keys = filter(message.get, ("name", "tool_call_id"))
    fields: dict[str, Any] = {key: validate_text(f"{key} of {name}", message[key]) for key in keys}
    content = message.get("refusal") or message.get("content")  # a refusal's content is None
    if tool_calls := message.get("tool_calls"):
        content = content or ""
        try:
            fields["tool_calls"] = json.loads(json.dumps(tool_calls), object_hook=_parse_arguments)
        except (TypeError, ValueError) as error:
            raise InputError(f"The tool_calls of {name} must be JSON data: {error}.") from None
    if isinstance(content, list | tuple):
        content = "".join(_get_part_text(name, part) for part in content)
    fields["role"] = "system" if role == "developer" else role
    return fields | {"content": validate_text(name, content)}


def _get_part_text(name: str, part: object) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
    raise InputError(f"{name} has a content part that is not text: {part!r:.60}. Remove it.")


def _parse_arguments(fields: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's API gives a call's arguments as JSON text, and chat templates take a dict."""
    with suppress(KeyError, TypeError, ValueError):
        fields["arguments"] = json.loads(fields["arguments"])
    return fields


def ends_in_reply(opening: Opening) -> bool:
    """Return whether generation continues the last message of `opening`."""
    return not isinstance(opening, str) and opening[-1]["role"] == "assistant"


def split_system_message(opening: Opening) -> tuple[str | None, list[Message]]:
    """Return the system message's content, if any, and the other messages."""
    if isinstance(opening, str):
        return None, [{"role": "user", "content": opening}]
    if opening[0]["role"] == "system":
        return opening[0]["content"], list(opening[1:])
    return None, list(opening)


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
        system_prefix, _, after_system = text.partition(SYSTEM_MARKER)
        user_prefix, marker, generation_prompt = after_system.partition(USER_MARKER)
        return cls(system_prefix, user_prefix, generation_prompt) if marker else None


def render_chat(tokenizer: Any, messages: Sequence[Message]) -> str:
    """Return the text of `messages`, up to the start of the next reply or the end of a last one."""
    text = _apply_template(tokenizer, messages)
    for role in {each["role"] for each in messages[1:]} & {"system", "tool"}:
        marked = [
            {**message, "content": ROLE_MARKER} if message["role"] == role else message
            for message in messages[1:]
        ]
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
