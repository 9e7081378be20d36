"""The library of bundled and saved soft prompts. Only `Library.load` imports torch."""

from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING

from ppc import resources
from ppc.errors import InputError
from ppc.storage.records import (
    BUNDLED_KIND,
    CompressionResult,
    CompressionRun,
    CompressionSettings,
    Run,
    RunSummary,
)
from ppc.storage.run_export import refresh_metrics
from ppc.storage.run_store import RunStore, format_title
from ppc.validation import validate_integer, validate_text, validate_type

if TYPE_CHECKING:
    from ppc.prompting.soft_prompt import SoftPrompt

BUNDLED_FORM = "embedding"
MAX_NAME_LENGTH = 80
MAX_ROW_COUNT = 10**9


@dataclass(frozen=True)
class Library:
    """Soft prompts by `name`, which is a given name or a run's id."""

    store: RunStore = field(default_factory=RunStore)

    def __post_init__(self) -> None:
        validate_type("store", self.store, RunStore)

    def search(self, words: str = "", limit: int = 50, offset: int = 0) -> list[RunSummary]:
        """Return saved soft prompts, newest first, followed by the bundled ones."""
        limit = validate_integer("limit", limit, 0, MAX_ROW_COUNT)
        offset = validate_integer("offset", offset, 0, MAX_ROW_COUNT)
        summaries = self.store.search_runs(words, offset + limit, library_only=True)
        for name, (example, n) in _get_bundled_names().items():
            text, summary = resources.get_example_texts()[example], f"{BUNDLED_FORM}, n = {n}"
            haystack = f"{name} {BUNDLED_KIND} {summary} {text}".casefold()
            if all(word in haystack for word in words.casefold().split()):
                model, title = resources.BUNDLED_MODEL, format_title([text])
                summaries.append(RunSummary(name, BUNDLED_KIND, "", model, title, summary, name))
        return summaries[offset : offset + limit]

    def get_run(self, name: str) -> Run:
        """Return a run of any kind."""
        name = validate_text("name", name).strip()
        if name not in _get_bundled_names():
            run = self.store.get_run(self.store.find_id_by_name(name) or name)
            # A killed evaluation has more shards than its stored metrics cover.
            return refresh_metrics(self.store, run) if run.kind == "evaluation" else run
        example, n = _get_bundled_names()[name]
        settings = CompressionSettings(resources.get_example_texts()[example], n, BUNDLED_FORM)
        files = {"soft": resources.get_example_path(example, n).read_bytes()}
        model, summary = resources.BUNDLED_MODEL, f"{BUNDLED_FORM}, n = {n}"
        return Run(BUNDLED_KIND, model, settings, CompressionResult(), summary, files, name)

    def load(self, name: str) -> "SoftPrompt":
        return load_soft_prompt(self.get_run(name))

    def add(self, soft: "SoftPrompt", name: str = "", file_name: str = "") -> str:
        """Save `soft`, and return its run's id. Without a text, `file_name` is its title."""
        from ppc.prompting.soft_prompt import SoftPrompt

        validate_type("soft", soft, SoftPrompt)
        text = validate_text("soft prompt's source_text", soft.source_text)
        file_name, run = validate_text("file_name", file_name), create_import_run(soft)
        texts = [text, file_name] if text else [f"{file_name} (without its text)".lstrip()]
        self.store.add_run(run, texts, name=_validate_name(name))
        return run.id

    def rename(self, name: str, new_name: str) -> None:
        """An empty `new_name` removes the name."""
        self.store.rename_run(self.get_stored_id(name), _validate_name(new_name))

    def get_stored_id(self, name: str) -> str:
        """Resolve `name` without decoding its run, which may be damaged."""
        if (name := validate_text("name", name).strip()) in _get_bundled_names():
            raise InputError(
                f"{name!r} is a bundled soft prompt, which cannot be renamed or deleted."
            )
        return self.store.find_id_by_name(name) or name


def load_soft_prompt(run: Run, role: str = "soft") -> "SoftPrompt":
    if role not in run.files:
        raise InputError(f"The {run.kind} run {run.id} has no soft prompt. Choose another run.")
    from ppc.prompting.soft_prompt import SoftPrompt

    return SoftPrompt.from_bytes(run.files[role])


def create_import_run(soft: "SoftPrompt") -> CompressionRun:
    settings = CompressionSettings(soft.source_text, soft.n, soft.form)
    summary = f"{soft.form}, n = {soft.n}"
    if soft.details:
        summary += f", {sum(each.is_kept for each in soft.details)} of {len(soft.details)} details"
    if soft.fidelity is not None:
        summary += f", fidelity {soft.fidelity:.0%}"
        summary += "" if soft.fidelity_margin is None else f" ± {100 * soft.fidelity_margin:.1f}"
    files = {"soft": soft.to_bytes()}
    return Run("import", soft.model, settings, CompressionResult(), summary, files)


def _get_bundled_names() -> dict[str, tuple[str, int]]:
    examples = product(resources.get_example_texts(), resources.EXAMPLE_SIZES)
    return {f"{example}-{n}": (example, n) for example, n in examples}


def _validate_name(name: str) -> str:
    name = " ".join(validate_text("name", name).split())
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"name has {len(name):,} characters; the limit is {MAX_NAME_LENGTH}.")
    if name in _get_bundled_names():
        raise InputError(f"name {name!r} belongs to a bundled soft prompt. Choose a different one.")
    return name
