"""A pair of steering contexts, and its validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import get_type_hints

from ppc.config import DEFAULT_CAP, DEFAULT_OMEGAS, DEFAULT_RULE, validate_omega, validate_rule
from ppc.engine import Model
from ppc.errors import InputError
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import validate_number, validate_prompt, validate_type


@dataclass(frozen=True)
class Steering:
    """A context to steer toward, a context to steer away from, and the strength `omega`.

    `omega` may be a function, which is called at every token. None selects the rule's default.
    `context_model` runs the contexts in place of the base model, and must share its tokenizer.
    `cap` is the fluent rule's upper limit on P(attribute | token). At 0.5 the rule only lowers
    probabilities; a higher value also raises those of the toward context's typical tokens.
    With `min_cap`, the cap falls to it wherever the pair rejects almost no likely token, so that
    such text stays as it is. That suits a trained pair, whose probabilities are calibrated.
    `protected_terms` are words that the pair never makes more likely than they are without it, and
    makes less likely only in text that resembles the away context.
    """

    toward: str | SoftPrompt
    away: str | SoftPrompt
    omega: float | Callable[[], float] | None = None
    rule: str = DEFAULT_RULE
    context_model: Model | None = None
    cap: float = DEFAULT_CAP
    protected_terms: Sequence[str] = field(default=(), repr=False)
    min_cap: float | None = None

    def __post_init__(self) -> None:
        for name, annotation in get_type_hints(Steering).items():
            validate_type(name, getattr(self, name), annotation)
        default_omega = DEFAULT_OMEGAS[validate_rule(self.rule)]
        validate_number("cap", self.cap, 0.5, 1)
        if self.min_cap is not None:
            validate_number("min_cap", self.min_cap, 0.01, self.cap)
        for name, context in ("toward", self.toward), ("away", self.away):
            if not isinstance(context, SoftPrompt):
                validate_prompt(context, f"{name} context")
        terms = (validate_prompt(term, "protected term").strip() for term in self.protected_terms)
        object.__setattr__(self, "protected_terms", tuple(terms))
        if not callable(self.omega):
            omega = default_omega if self.omega is None else self.omega
            object.__setattr__(self, "omega", validate_omega(omega))

    def get_omega(self) -> float:
        return validate_omega(self.omega() if callable(self.omega) else self.omega)


def get_active_pairs(
    model: Model, steering: Steering | Sequence[Steering] | None
) -> list[Steering]:
    """Validate `steering` for `model`, and return the pairs whose omega is not the constant 0."""
    pairs = [steering] if isinstance(steering, Steering) else list(steering or ())
    for pair in pairs:
        if not isinstance(pair, Steering):
            raise InputError(f"steering must be a list of ppc.Steering, not {pair!r:.40}.")
        if pair.context_model and not model.shares_tokenizer_with(pair.context_model):
            raise InputError(
                f"context_model {pair.context_model.name} cannot steer {model.name}: their "
                "tokenizers differ. Choose a context model of the same family."
            )
    if len(rules := sorted({pair.rule for pair in pairs})) > 1:
        raise InputError(f"Pairs used together must agree on the rule; got {' and '.join(rules)}.")
    return [pair for pair in pairs if pair.omega != 0]
