"""The limits of a public server, which each kind of run applies to its own inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import to_builtins

from ppc.errors import InputError
from ppc.validation import validate_choice, validate_prompt

MAX_TEXT_LENGTH = 8000
MAX_LIST_LENGTH = 20  # sample messages, questions, accepted answers, sizes, parts or methods
MAX_N = 3072  # above the default n, which is at most a third of a public model's context length
PUBLIC_EFFORTS = ("instant", "quick")
LARGE_MODELS = ("openai-community/gpt2-large", "openai-community/gpt2-xl")  # slow on a CPU


@dataclass(frozen=True)
class Limits:
    """Nothing is limited unless `is_public`."""

    is_public: bool = False
    model_names: Sequence[str] = ()

    def validate_model(self, name: object) -> str:
        if self.is_public:
            return validate_choice("model", name, self.model_names)
        return validate_prompt(name, "model name").strip()

    def validate_count(self, name: str, count: int, max_count: int) -> None:
        if self.is_public and count > max_count:
            raise InputError(
                f"{name} is {count:,}; this server allows {max_count:,}. "
                "Reduce it, or run ppc on your own machine."
            )

    def validate_inputs(self, **values: object) -> None:
        """Limit each text, list, `n` and `effort` in `values`, and in the records among them."""
        for name, value in to_builtins(values).items() if self.is_public else ():
            if name == "effort" and value not in PUBLIC_EFFORTS:
                raise InputError(f"effort is {value!r}; this server allows only quick or instant.")
            if name == "n" and isinstance(value, int):
                self.validate_count(name, value, MAX_N)
            elif isinstance(value, str):
                self.validate_count(f"The length of {name}", len(value), MAX_TEXT_LENGTH)
            elif isinstance(value, dict):
                self.validate_inputs(**value)
            elif isinstance(value, list | tuple):
                self.validate_count(f"The number of {name}", len(value), MAX_LIST_LENGTH)
                for item in value:
                    self.validate_inputs(**{name: item})
