"""Validators of argument types, numbers, choices, text and token counts."""

import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, wraps
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, Union, cast, get_args, get_origin, get_type_hints

from ppc.errors import InputError

MAX_CHARACTERS = 200_000  # rejects oversized text before the tokenizer spends seconds on it
MAX_OPENINGS = 200_000  # twice the size of RealToxicityPrompts
DESCRIPTIONS: dict[object, str] = {
    str: "text",
    int: "an integer",
    float: "a number",
    bool: "True or False",
    NoneType: "None",
    Sequence: "a list",
    os.PathLike: "a path",
}
INTERNAL_DESCRIPTIONS = {"a PromptContext", "a TruncatedPrompt"}  # accepted, but not suggested
REMEDIES = {  # by parameter
    "model": " ppc.load_model returns one, for a name or a transformers model.",
    "soft": " ppc.compress and ppc.SoftPrompt.load return one.",
    "device": " Pass a tokenizer as tokenizer=.",
}


def validate_number(name: str, value: object, low: float, high: float = math.inf) -> float:
    """Return `value` as a float, if it is a finite number from `low` to `high`."""
    number = cast(float, value)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and low <= number <= min(high, 1e300):
        return float(number)
    limits = f"from {low:,} up" if high == math.inf else f"from {low:,} to {high:,}"
    raise InputError(f"{name} must be a number {limits}, not {value!r:.40}.")


def validate_integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    number = validate_number(name, value, low, high)
    if not number.is_integer():
        raise InputError(f"{name} must be an integer, not {value!r}.")
    return int(number)


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; not {value!r:.80}.")
    return value


def parse_pair_size(size: object) -> int | None:
    """Return a steering context's n, or None for "hard". `size` may be a decimal string."""
    if size == "hard":
        return None
    number = int(size) if isinstance(size, str) and size.isdecimal() and len(size) < 10 else size
    return validate_integer('n, unless it is "hard",', number, 1)


def validate_text(name: str, text: object) -> str:
    """Return `text` without trailing spaces, which byte-pair encoding tokenizes abnormally."""
    if not isinstance(text, str):
        raise InputError(f"The {name} must be text, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"The {name} is {len(text):,} characters; the limit is {MAX_CHARACTERS:,}. Shorten it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The {name} has an invalid character at position {error.start + 1}. Remove it."
        ) from None
    return text.rstrip(" ")


def validate_prompt(text: object, name: str = "prompt") -> str:
    prompt = validate_text(name, text)
    if not prompt.strip():
        raise InputError(f"The {name} is empty. Type or paste some text.")
    return prompt


def validate_opening_count(count: int) -> None:
    if not 1 <= count <= MAX_OPENINGS:
        raise InputError(
            f"There are {count:,} openings; the number must be from 1 to {MAX_OPENINGS:,}."
            + " Use fewer, or split them among several runs." * (count > 0)
        )


def validate_context_length(name: str, token_count: int, max_length: int) -> None:
    if token_count > max_length:
        raise InputError(
            f"{name} has {token_count:,} tokens, but the context length allows "
            f"{max(max_length, 0):,}. Shorten it, reduce max_new_tokens, or choose another model."
        )


def validate_total_length(
    token_counts: Mapping[str, int], max_new_tokens: int, context_length: int
) -> None:
    """`token_counts` has the length of each input, by the name of its parameter."""
    if sum(token_counts.values()) + max_new_tokens > context_length:
        names = [name for name, count in token_counts.items() if count]
        terms = [f"{name} ({token_counts[name]:,} tokens)" for name in names]
        remedy = f"Shorten {' or '.join(names)}"
        if max_new_tokens:
            terms.append(f"max_new_tokens ({max_new_tokens})")
            remedy += "," * (len(names) > 1) + " or reduce max_new_tokens"
        raise InputError(f"{' + '.join(terms)} exceeds context_length={context_length}. {remedy}.")


def validate_soft_token_count(n: object, prompt_length: int) -> int:
    """Return `n`, if it is less than `prompt_length`."""
    count = validate_integer("n", n, 1)
    if prompt_length < 2:
        raise InputError("The prompt has 1 token, so there is nothing to compress. Lengthen it.")
    if count >= prompt_length:
        raise InputError(
            f"n is {count:,}, but the prompt has only {prompt_length:,} tokens. "
            f"Choose n from 1 to {prompt_length - 1:,}."
        )
    return count


def split_expected_answer(line: str, is_required: bool = False) -> tuple[str, str]:
    """Split "input | expected" at its last bar between spaces, or else after a sentence's end.

    Any other bar, as in `ls a|wc`, is text unless an answer `is_required`.
    """
    other_bar = r"\|" if is_required else r"(?<=[\w\"')][?.!\u3002\uff1f]) ?\|(?!\|)"
    for pattern in r"(?<=\s)\|(?!\S)", other_bar:
        if matches := list(re.finditer(pattern, line)):
            return line[: matches[-1].start()].strip(), line[matches[-1].end() :].strip()
    return line.strip(), ""


def parse_questions(lines: Iterable[object]) -> list[tuple[str, str]]:
    """Parse items that are (question, answer) pairs or "question | answer" strings."""
    questions = []
    for line in lines:
        match split_expected_answer(line, is_required=True) if isinstance(line, str) else line:
            case [question, answer] if answer != "":
                question, answer = map(validate_prompt, (question, answer), ("question", "answer"))
                questions.append((question.strip(), answer.strip()))
            case _:
                raise InputError(
                    f'A question must have the form "question | answer", not {line!r:.60}.'
                )
    return questions


def validate_argument_types[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Check each argument's outer type. Ranges and list items are left to other validators."""
    signature = inspect.signature(function)
    get_annotations = cache(lambda: get_type_hints(function))  # once its class is defined

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            validate_type(name, value, get_annotations().get(name, Any))
        return function(*args, **kwargs)

    return call_function


def validate_type(name: str, value: object, annotation: object) -> None:
    alternatives = _list_alternatives(annotation)
    if not any(_has_type(value, each) for each in alternatives):
        descriptions = dict.fromkeys(map(_describe_type, alternatives))
        expected = " or ".join(each for each in descriptions if each not in INTERNAL_DESCRIPTIONS)
        is_printable = isinstance(value, str | float | bool | NoneType)
        actual = f"{value!r:.40}" if is_printable else type(value).__name__
        raise InputError(f"{name} must be {expected}, not {actual}.{REMEDIES.get(name, '')}")


def _list_alternatives(annotation: object) -> list[Any]:
    if isinstance(annotation, TypeAliasType):
        return _list_alternatives(annotation.__value__)
    if get_origin(annotation) in (Union, UnionType):
        return [each for member in get_args(annotation) for each in _list_alternatives(member)]
    return [annotation]


def _has_type(value: object, annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    if origin in (int, float):
        return isinstance(value, Real) and not isinstance(value, bool)
    if origin is Sequence:
        return isinstance(value, list | tuple)
    if origin is Literal:
        return isinstance(value, str) and value in get_args(annotation)
    if origin is Callable:
        return callable(value) and _accepts_arguments(value, len(get_args(annotation)[0]))
    return origin is Any or isinstance(value, origin)


def _accepts_arguments(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # some builtins have no signature
        pass
    return True


def _describe_type(annotation: Any) -> str:
    origin = get_origin(annotation) or annotation
    if origin is Callable:
        count = len(get_args(annotation)[0])
        return f"a function that takes {count} argument{'s' * (count != 1)}"
    if origin is Literal:
        return " or ".join(map(repr, get_args(annotation)))
    return DESCRIPTIONS.get(origin) or f"a {origin.__name__}"
