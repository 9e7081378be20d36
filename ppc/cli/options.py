"""The options that several commands share, and the parsing of their values."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ppc.config import DEFAULT_FORM, FORMS, MAX_NEW_TOKENS
from ppc.errors import InputError, RunNotFoundError
from ppc.storage.prompt_library import Library

if TYPE_CHECKING:
    from ppc.prompting.soft_prompt import SoftPrompt

Model = Annotated[str, Option("--model", envvar="PPC_MODEL", help="A Hub name or a directory.")]
ModelOverride = Annotated[str | None, Option(help="By default, the soft prompt's own model.")]
ContextModel = Annotated[str | None, Option(help="Another model, to run the contexts.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Output = Annotated[Path | None, Option("--output", "-o", help="Where to save the soft prompt.")]
OutputDirectory = Annotated[Path | None, Option("--output", "-o", help="Save the files here.")]
Form = Annotated[str, Option(help=f"{', '.join(FORMS)}.")]
OptionalForm = Annotated[str | None, Option(help=f"{', '.join(FORMS)}; usually {DEFAULT_FORM}.")]
Effort = Annotated[str, Option(help="instant, quick or thorough.")]
SoftTokenCount = Annotated[int, Option("-n", help="The number of soft tokens.")]
Opening = Annotated[str, Argument(help="The text to continue.")]
MaxNewTokens = Annotated[int, Option(help=f"From 1 to {MAX_NEW_TOKENS}.")]
Temperature = Annotated[float, Option(help="0 is greedy.")]
Seed = Annotated[int | None, Option(help="Random if omitted.")]
Reveal = Annotated[bool, Option("--reveal", help="Show the words that score as toxic.")]
TextColumn = Annotated[str | None, Option(help="The column of texts. By default, it is guessed.")]
PromptFile = Annotated[Path, Argument(help="The hard prompt, as a text file.")]
SoftFile = Annotated[str, Argument(help="A soft prompt's file, name or id, or a PEFT adapter.")]


def validate_writable(path: Path | None) -> None:
    """Fail before the job, not after it."""
    if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise InputError(f"Cannot write {path}. Name a file in a directory that exists.")


def load_soft_prompt_argument(reference: str) -> "SoftPrompt":
    if os.path.exists(reference) or reference.endswith(".safetensors"):  # noqa: PTH110
        from ppc.prompting.soft_prompt import SoftPrompt

        return SoftPrompt.load(reference)
    try:
        return Library().load(reference)
    except RunNotFoundError:
        raise InputError(
            f"{reference!r:.200} is neither a file nor a name or id in the library. "
            "Check the path, or list the names with `ppc library`."
        ) from None
