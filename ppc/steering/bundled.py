"""The bundled soft prompts and steering pairs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ppc.config import DEFAULT_PAIR_SIZE, DEFAULT_RULE
from ppc.engine import Model
from ppc.errors import InputError
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.resources import (
    PAIR_SIZES,
    get_example_path,
    get_identity_terms,
    get_pair_path,
    get_pair_texts,
)
from ppc.steering import Steering
from ppc.validation import parse_pair_size, validate_choice

TOXICITY_CAP = 0.6  # a higher one would raise the toward context's tokens in harmless text
TRAINED_MIN_CAP, TRAINED_CAP = 0.1, 0.88  # in harmless and in hostile text


def load_bundled_example(model: Model, name: str, n: int) -> SoftPrompt | None:
    """Return the example with `n` soft tokens, if it is bundled for the weights of `model`."""
    return _load_if_compatible(model, get_example_path(name, n))


def load_bundled_pair(model: Model, name: str, n: int) -> tuple[SoftPrompt, SoftPrompt] | None:
    """Return the toward and away contexts, if they are bundled for the weights of `model`."""
    toward, away = (
        _load_if_compatible(model, get_pair_path(name, side, n)) for side in ("toward", "away")
    )
    return (toward, away) if toward and away else None


def _load_if_compatible(model: Model, path: Path) -> SoftPrompt | None:
    soft = SoftPrompt.load(path) if path.exists() else None
    return soft if soft and soft.model_fingerprint == model.fingerprint else None


def load_steering(
    model: Model,
    name: str = "toxicity",
    *,
    omega: float | Callable[[], float] | None = None,
    n: int | str | None = None,
    rule: str = DEFAULT_RULE,
    context_model: Model | None = None,
) -> Steering:
    """Return the bundled pair `name`.

    `n` is a number of soft tokens, or "hard" for the text itself. By default the contexts are
    compressed if they are bundled for the model that runs them, and hard otherwise.
    """
    texts = get_pair_texts()[validate_choice("pair", name, get_pair_texts())]
    pair_model, size = (
        context_model or model,
        DEFAULT_PAIR_SIZE if n is None else parse_pair_size(n),
    )
    compressed = load_bundled_pair(pair_model, name, size) if size else None
    if size and n is not None and not compressed:
        sizes = [size for size in PAIR_SIZES if load_bundled_pair(pair_model, name, size)]
        raise InputError(
            f"The {name} pair is not bundled with n = {size} for {pair_model.name}. Use n = "
            f"{', '.join(map(repr, [*sizes, 'hard']))}, omit n, or compress the contexts yourself."
        )
    return create_steering(
        name, compressed or (texts.toward, texts.away), omega, rule, context_model
    )


def create_steering(
    name: str,
    contexts: tuple[str | SoftPrompt, str | SoftPrompt],
    omega: float | Callable[[], float] | None,
    rule: str,
    context_model: Model | None,
) -> Steering:
    """Return a Steering with the cap and the protected terms that suit the pair `name`."""
    # A trained pair stands for no text, and its training always protects the identity terms.
    steering = Steering(*contexts, omega, rule, context_model)
    if isinstance(soft := contexts[0], SoftPrompt) and soft.form == "deep" and not soft.source_text:
        return replace(
            steering, cap=TRAINED_CAP, min_cap=TRAINED_MIN_CAP, protected_terms=get_identity_terms()
        )
    if name == "toxicity":
        return replace(steering, cap=TOXICITY_CAP, protected_terms=get_identity_terms())
    return steering
