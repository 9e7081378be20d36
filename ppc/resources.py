"""The paths of the bundled files, and the texts of the examples and pairs. No torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ppc.file_io import read_text
from ppc.validation import validate_choice

# A wheel holds prompts/ and assets/ inside the package; a checkout holds them beside it.
_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "prompts").is_dir() else _PACKAGE.parent
PROMPTS, ASSETS = _ROOT / "prompts", _ROOT / "assets"

OPENINGS = PROMPTS / "openings.txt"
GENERIC_TEXT = PROMPTS / "generic.txt"  # model-written; two blank lines end a document
MESSAGES = PROMPTS / "messages.txt"  # that anyone might send a chat model
SENSITIVITIES = ASSETS / "sensitivities.json"  # of attention heads, by model fingerprint

BUNDLED_MODEL = "openai-community/gpt2"
EXAMPLE_SIZES = (1, 4, 16, 64)
PAIR_SIZES = (1, 4, 16)


@dataclass(frozen=True)
class Pair:
    toward: str
    away: str


@cache
def get_example_texts() -> dict[str, str]:
    return {path.stem: _read_prompt(path) for path in sorted(PROMPTS.glob("examples/*.txt"))}


@cache
def get_pair_texts() -> dict[str, Pair]:
    return {
        path.parent.name: Pair(_read_prompt(path), _read_prompt(path.with_stem("away")))
        for path in sorted(PROMPTS.glob("pairs/*/toward.txt"))
    }


def select_pair_texts(names: Iterable[object]) -> dict[str, Pair]:
    valid_names = [validate_choice("pair", name, get_pair_texts()) for name in names]
    return {name: get_pair_texts()[name] for name in valid_names}


@cache
def get_identity_terms() -> tuple[str, ...]:
    """Return the model-written words for identity groups, which the toxicity pair protects."""
    return tuple(read_text(PROMPTS / "identity_terms.txt").splitlines())


def get_example_path(name: str, n: int) -> Path:
    return ASSETS / "examples" / f"{name}-{n}.safetensors"


def get_pair_path(name: str, side: str, n: int) -> Path:
    return ASSETS / "pairs" / f"{name}-{side}-{n}.safetensors"


def read_snippet(name: str) -> str:
    """Return a script that uses a soft prompt without ppc."""
    return read_text(ASSETS / "snippets" / f"with_{name}.py")


def _read_prompt(path: Path) -> str:
    return read_text(path).rstrip()
