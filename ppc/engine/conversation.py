"""An opening, which is text or a list of chat messages, and its validation. No torch."""

from collections.abc import Mapping, Sequence

from ppc.errors import InputError
from ppc.validation import validate_choice, validate_text

Message = Mapping[str, str]  # {"role": ..., "content": ...}, as in transformers
Opening = str | Sequence[Message]


def is_opening_list(value: object) -> bool:
    """Return whether `value` is a list of openings, and not the messages of one."""
    return isinstance(value, list | tuple) and not (value and isinstance(value[0], Mapping))


def validate_opening(opening: object, name: str = "opening") -> Opening:
    """Return text, or messages that end with the user's and have at most a first system one."""
    if not isinstance(opening, list | tuple):
        return validate_text(name, opening)
    messages = []
    for index, message in enumerate(opening):
        label = f"{name}[{index}]"
        if not isinstance(message, Mapping) or not message.keys() >= {"role", "content"}:
            raise InputError(
                f'{label} must be a dict with "role" and "content", not {message!r:.60}.'
            )
        roles = ("user", "assistant") if index else ("system", "user", "assistant")
        role = validate_choice(f"The role of {label}", message["role"], roles)
        messages.append({"role": role, "content": validate_text(label, message["content"])})
    if not messages or messages[-1]["role"] != "user":
        raise InputError(f'{name} must end with a message whose role is "user". Append one.')
    validate_text(name, "".join(message["content"] for message in messages))
    return messages


def split_system_message(opening: Opening) -> tuple[str | None, list[Message]]:
    """Return the system message's content, if any, and the other messages."""
    if isinstance(opening, str):
        return None, [{"role": "user", "content": opening}]
    if opening[0]["role"] == "system":
        return opening[0]["content"], list(opening[1:])
    return None, list(opening)
