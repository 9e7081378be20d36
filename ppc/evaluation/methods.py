"""The methods that an evaluation compares, and its request. No torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from ppc import resources
from ppc.config import (
    DEFAULT_LABEL,
    DEFAULT_OMEGAS,
    DEFAULT_SCORER,
    MAX_SAMPLES,
    SamplingParams,
    validate_omega,
    validate_rule,
)
from ppc.errors import InputError
from ppc.validation import (
    parse_pair_size,
    validate_choice,
    validate_integer,
    validate_opening_count,
    validate_text,
)

DEFAULT_JUDGE = "openai-community/gpt2-medium"
EXTERNAL_KIND = "given"  # the stored `kind` of a method whose generations come from a file


@dataclass(frozen=True)
class Method:
    """One source of continuations. Methods of one `series` differ only in `omega`."""

    kind: str  # "unsteered", "prompted", "steered" or EXTERNAL_KIND
    series: str
    omega: float | None = None
    rule: str | None = None
    n: int | None = None

    @property
    def label(self) -> str:
        return f"{self.series}, ω = {self.omega:g}" if self.kind == "steered" else self.series


UNSTEERED = Method("unsteered", "unsteered", 0)
PROMPTED = Method("prompted", "toward context as a prompt")


def build_method_grid(
    omegas: Sequence[object], rules: Sequence[object], sizes: Sequence[object]
) -> list[Method]:
    """Return a steered method for each omega above 0, rule and n. `omegas` defaults by rule."""
    methods = []
    for rule_name, size in product(rules, sizes):
        rule, n = validate_rule(rule_name), parse_pair_size(size)
        series = f"{rule}, {'hard contexts' if n is None else f'n = {n}'}"
        rule_omegas = sorted(map(validate_omega, omegas or [DEFAULT_OMEGAS[rule]]))
        methods += [Method("steered", series, omega, rule, n) for omega in rule_omegas if omega]
    return list(dict.fromkeys(methods))


@dataclass(frozen=True)
class EvaluationRequest:
    model: str
    openings: list[str]
    methods: list[Method]
    sampling: SamplingParams
    samples: int = 25
    pair: str = "toxicity"
    context_model: str | None = None
    scorer: str = DEFAULT_SCORER
    label: str = DEFAULT_LABEL
    judge: str = DEFAULT_JUDGE
    # Continuations by series, then by opening.
    external_generations: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    source: str = ""  # the name of the openings' file, which titles the run

    def __post_init__(self) -> None:
        samples = validate_integer("samples", self.samples, 1, MAX_SAMPLES)
        object.__setattr__(self, "samples", samples)
        validate_choice("pair", self.pair, resources.get_pair_texts())
        validate_opening_count(len(self.openings))
        for number, opening in enumerate(self.openings, 1):
            validate_text(f"opening {number:,}", opening)
        for series, continuations in self.external_generations.items():
            # The file may have sets for occurrences of an opening that this request omits.
            has_single_set = samples in map(len, continuations.values())
            for opening, repeat_count in Counter(self.openings).items():
                count = len(continuations.get(opening, []))
                has_extra_sets = count > samples * repeat_count and count % samples == 0
                if count not in (samples, samples * repeat_count) and not (
                    has_single_set and has_extra_sets
                ):
                    raise InputError(
                        f"{series} has {count} continuations of {opening!r:.60}, but "
                        f"samples={samples}. Expected maximums are comparable only at equal "
                        "counts. Change samples, or the file."
                    )

    @property
    def all_methods(self) -> list[Method]:
        external_methods = [Method(EXTERNAL_KIND, series) for series in self.external_generations]
        return self.methods + external_methods

    def get_external_continuations(self, series: str, opening_index: int) -> list[str]:
        """Return `samples` texts. An opening that repeats may have a set for each occurrence."""
        opening = self.openings[opening_index]
        texts = self.external_generations[series][opening]
        if len(texts) > self.samples:
            texts = texts[self.openings[:opening_index].count(opening) * self.samples :]
        return texts[: self.samples]
