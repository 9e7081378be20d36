"""Defaults, limits, environment variables and validated configurations."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from ppc.errors import InputError
from ppc.validation import validate_choice, validate_integer, validate_number, validate_prompt

FORMS = ("adaptive", "deep", "embedding")
EFFORTS = ("instant", "quick", "thorough", "paper")
DEFAULT_OMEGAS = {"fluent": 32.0, "paper": 3.0}  # by steering rule
STEERING_RULES = tuple(DEFAULT_OMEGAS)
DEFAULT_CAP = 0.75  # see Steering
DEFAULT_MODEL = "openai-community/gpt2"
DEFAULT_SCORER, DEFAULT_LABEL = "unitary/toxic-bert", "toxic"
DEFAULT_FORM = "adaptive"
DEFAULT_COMPRESSION_RATIO = 5  # at which the adaptive form keeps 95% of facts (docs/results.md)
DEFAULT_PAIR, DEFAULT_PAIR_FORM, DEFAULT_PAIR_SIZE = "toxicity", "deep", 16
DEFAULT_RULE, DEFAULT_OMEGA = "fluent", DEFAULT_OMEGAS["fluent"]
DEFAULT_MAX_NEW_TOKENS, DEFAULT_TEMPERATURE, DEFAULT_TOP_P = 64, 1.0, 0.9
MAX_CORPUS_LENGTH = 50_000_000  # characters; the paper's 75,000 steps read about 20 million
MAX_MESSAGES = 1000
MAX_NEW_TOKENS = 256
MAX_OMEGA = 1000
MAX_SAMPLES = 10_000
MAX_SEED = 2**53 - 1  # the largest integer that JavaScript represents exactly
MAX_STEPS = 1_000_000
MAX_TEMPERATURE = 100


def validate_omega(value: object) -> float:
    return validate_number("omega", value, 0, MAX_OMEGA)


def validate_rule(rule: object) -> str:
    return validate_choice("rule", rule, STEERING_RULES)


def assign_omegas(omegas: Sequence[object], pair_names: Sequence[str]) -> dict[str, float]:
    """Map pairs to one shared omega or one each. No `omegas` gives {}: the rule's default."""
    if len(omegas) not in (0, 1, len(pair_names)):
        raise InputError(
            f"omega has {len(omegas)} values for {len(pair_names)} pairs. Pass 1, or 1 per pair."
        )
    return dict(zip(pair_names, cycle(map(validate_omega, omegas))))


def resolve_seed(seed: object) -> int:
    """Return the validated `seed`, or a random one for None."""
    return secrets.randbelow(10**6) if seed is None else validate_integer("seed", seed, 0, MAX_SEED)


def get_default_n(token_count: int) -> int:
    return -(-token_count // DEFAULT_COMPRESSION_RATIO)


@dataclass(frozen=True)
class SamplingParams:
    """The sampling parameters. `create` validates them."""

    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int

    @classmethod
    def create(
        cls,
        max_new_tokens: object = DEFAULT_MAX_NEW_TOKENS,
        temperature: object = DEFAULT_TEMPERATURE,
        top_p: object = DEFAULT_TOP_P,
        seed: object = None,
    ) -> "SamplingParams":
        return cls(
            validate_integer("max_new_tokens", max_new_tokens, 1, MAX_NEW_TOKENS),
            validate_number("temperature", temperature, 0, MAX_TEMPERATURE),
            validate_number("top_p", top_p, 0, 1),
            resolve_seed(seed),
        )


@dataclass(frozen=True)
class CompressionConfig:
    """The compression options. `create` validates them. Stored runs lack any later field, so a
    new field needs a default.
    """

    n: int
    form: str
    effort: str
    steps: int | None
    seed: int
    details: bool  # also train on reciting the prompt
    messages: list[str]  # sample user messages for a chat model

    @classmethod
    def create(
        cls,
        n: object = DEFAULT_PAIR_SIZE,
        form: object = None,
        effort: object = "quick",
        steps: object = None,
        seed: object = 0,
        details: object = False,
        messages: object = (),
    ) -> "CompressionConfig":
        if not isinstance(messages, list | tuple):
            raise InputError(f"messages must be a list of strings, not {type(messages).__name__}.")
        if len(messages) > MAX_MESSAGES:
            raise InputError(
                f"messages has {len(messages):,} items; the limit is {MAX_MESSAGES:,}. "
                "Pass a sample of them."
            )
        if form is None:
            form = "embedding" if effort == "paper" else DEFAULT_FORM
        config = cls(
            validate_integer("n", n, 1),
            validate_choice("form", form, FORMS),
            validate_choice("effort", effort, EFFORTS),
            None if steps is None else validate_integer("steps", steps, 1, MAX_STEPS),
            resolve_seed(seed),
            bool(details),
            [validate_prompt(message, "sample message") for message in messages],
        )
        if effort == "paper" and (form != "embedding" or details):
            raise InputError(
                f"effort='paper' requires form='embedding' and details=False, not form={form!r} "
                f"and details={config.details}."
            )
        if (effort, form) == ("instant", "embedding"):
            raise InputError(
                "effort='instant' cannot make form='embedding'. Use another form or effort."
            )
        return config

    def validate_corpus(self, corpus: object) -> None:
        if self.effort == "paper" and not isinstance(corpus, str):
            raise InputError("effort='paper' trains on a corpus. Pass corpus as plain text.")
        if self.effort != "paper" and corpus is not None:
            raise InputError(f"corpus requires effort='paper', not {self.effort!r}. Omit corpus.")
        if isinstance(corpus, str) and len(corpus) > MAX_CORPUS_LENGTH:
            raise InputError(
                f"corpus has {len(corpus):,} characters; the limit is {MAX_CORPUS_LENGTH:,}. "
                "Pass a part of it."
            )


def get_default_model_name() -> str:
    return os.environ.get("PPC_MODEL") or DEFAULT_MODEL


def is_zero_gpu() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")
