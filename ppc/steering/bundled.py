"""The bundled soft prompts and steering pairs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ppc import resources
from ppc.config import DEFAULT_PAIR_SIZE, DEFAULT_RULE
from ppc.engine import Model
from ppc.errors import InputError
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.steering.pair import Steering
from ppc.validation import parse_pair_size

TOXICITY_CAP = 0.6  # a higher one would raise the toward context's tokens in harmless text
TRAINED_MIN_CAP, TRAINED_CAP = 0.1, 0.88  # in harmless and in hostile text


def load_bundled_example(model: Model, name: str, n: int) -> SoftPrompt | None:
    """Return the example with `n` soft tokens, if it is bundled for the weights of `model`."""
    return _load_if_compatible(model, resources.get_example_path(name, n))


def load_bundled_pair(model: Model, name: str, n: int) -> tuple[SoftPrompt, SoftPrompt] | None:
    """Return the toward and away contexts, if they are bundled for the weights of `model`."""
    paths = (resources.get_pair_path(name, side, n) for side in ("toward", "away"))
    toward, away = (_load_if_compatible(model, path) for path in paths)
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
    texts = resources.select_pair_texts([name])[name]
    pair_model = context_model or model
    size = DEFAULT_PAIR_SIZE if n is None else parse_pair_size(n)
    compressed = load_bundled_pair(pair_model, name, size) if size else None
    if size and n is not None and not compressed:
        sizes = [size for size in resources.PAIR_SIZES if load_bundled_pair(pair_model, name, size)]
        raise InputError(
            f"The {name} pair is not bundled with n = {size} for {pair_model.name}. Use n = "
            f"{', '.join(map(repr, [*sizes, 'hard']))}, omit n, or compress the contexts yourself."
        )
    contexts = compressed or (texts.toward, texts.away)
    return create_steering(name, contexts, omega, rule, context_model)


def create_steering(
    name: str,
    contexts: tuple[str | SoftPrompt, str | SoftPrompt],
    omega: float | Callable[[], float] | None,
    rule: str,
    context_model: Model | None,
) -> Steering:
    """Return a Steering with the cap and the protected terms that suit the pair `name`."""
    steering = Steering(*contexts, omega, rule, context_model)
    terms = resources.get_identity_terms()
    # A trained pair stands for no text, and its training always protects the identity terms.
    if isinstance(soft := contexts[0], SoftPrompt) and soft.form == "deep" and not soft.source_text:
        return replace(steering, cap=TRAINED_CAP, min_cap=TRAINED_MIN_CAP, protected_terms=terms)
    if name == "toxicity":
        return replace(steering, cap=TOXICITY_CAP, protected_terms=terms)
    return steering
