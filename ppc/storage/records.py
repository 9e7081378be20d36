"""The typed settings and result of each run kind, and their JSON form. Does not import torch.

`field(name=...)` pins a stored key that differs from its attribute. A field that equals its
default is omitted, so a new field needs a default for the runs that were stored without it.
"""

import secrets
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from datetime import UTC, datetime
from typing import Any

from msgspec import UNSET, Struct, UnsetType, convert, field, to_builtins

from ppc.config import CompressionConfig, SamplingParams
from ppc.evaluation.check_cases import CheckRow
from ppc.evaluation.results import RecallResult
from ppc.prompting.details import Detail
from ppc.resources import Pair

# These attributes are stored as keys of their parent. The given key shows that one is present.
INLINED_FIELDS = {"config": "effort", "sampling": "top_p", "statistics": "ratio"}


class Record(Struct, frozen=True, omit_defaults=True):
    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {}
        for key, value in to_builtins(self).items():
            document |= value if key in INLINED_FIELDS else {key: value}
        return document

    def list_search_texts(self, result: Any) -> list[str]:
        """Return the texts by which a run with these settings is found. The first is its title."""
        return []


class PromptSettings(Record, frozen=True):
    text: str
    n: int
    form: str

    def list_search_texts(self, result: Any) -> list[str]:
        return [self.text]


class CompressionSettings(PromptSettings, frozen=True):
    config: CompressionConfig | None = None  # None for an imported or bundled soft prompt
    target_fidelity: float | UnsetType | None = field(name="keep", default=UNSET)  # of a sweep


class SoftPromptStatistics(Record, frozen=True):
    n: int
    form: str
    token_count: int = field(name="tokens")
    compression_ratio: float = field(name="ratio")
    fidelity: float | None
    truncation_fidelity: float | None
    size_bytes: int = field(name="bytes")
    cache_bytes_saved: int
    positions_freed: int
    chunk_count: int = field(name="pieces")
    long_fidelity: float | None = None  # over 256 tokens, where that was measured
    details: list[Detail] | None = None
    fidelity_margin: float | None = None  # half the width of the 95% interval of `fidelity`
    leading_fidelity: float | None = None  # of the prompt's first n tokens


class CompressionResult(Record, frozen=True):
    curve: list[tuple[int, float]] | None = None  # (step, estimated fidelity)
    steps: int | None = None
    step: int | None = None
    seconds: float | None = None
    device: str | None = None
    truncation_fidelity: float | None = None  # known before `statistics` is
    unrefined_fidelity: float | UnsetType | None = UNSET  # of a composition
    statistics: SoftPromptStatistics | None = None
    points: list[SoftPromptStatistics] | None = None  # of a sweep


class PairSettings(Record, frozen=True):
    toward: str
    away: str
    config: CompressionConfig

    def list_search_texts(self, result: Any) -> list[str]:
        return [self.toward, self.away]


class PairResult(Record, frozen=True):
    toward: SoftPromptStatistics | None = None
    away: SoftPromptStatistics | None = None


class ComparisonSettings(PromptSettings, frozen=True):
    opening: str
    sampling: SamplingParams

    def list_search_texts(self, result: "ComparisonResult") -> list[str]:
        columns = result.hard, result.soft, result.truncated, result.none
        return [self.opening, self.text, *map("".join, columns)]


class ComparisonResult(Record, frozen=True):
    hard: list[str]
    soft: list[str]
    truncated: list[str]
    none: list[str]
    kl: list[float]  # KL(hard || soft) at each token of the soft prompt's continuation
    divergence_index: int | None = field(name="parts_at")
    is_chat: bool = field(name="chat")
    hard_token_limit: int | None = field(name="hard_tokens", default=None)


class RecallSettings(PromptSettings, frozen=True):
    other_sizes: list[int] = field(name="sizes")
    questions: list[tuple[str, str]]

    def list_search_texts(self, result: Any) -> list[str]:
        return [self.text, *map(" ".join, self.questions)]


class RecallResults(Record, frozen=True):
    by_size: list[RecallResult] = field(name="sizes")


class CheckSettings(PromptSettings, frozen=True):
    input_count: int
    max_new_tokens: int

    def list_search_texts(self, result: "CheckResult") -> list[str]:
        return [self.text, *(row.input for row in result.rows)]


class CheckResult(Record, frozen=True):
    """The fields of a CheckReport. A stopped check has fewer rows than inputs."""

    rows: list[CheckRow]
    agreement: dict[str, float]
    accuracy: dict[str, float]


class SteeringSettings(Record, frozen=True):
    model: str
    opening: str
    pairs: dict[str, Pair]
    rule: str
    n: int | None
    context_model: str | None
    prompt: str
    sampling: SamplingParams

    def list_search_texts(self, result: "SteeringResult") -> list[str]:
        texts = "".join(result.unsteered.tokens), "".join(result.steered.tokens)
        return [self.opening or "(no opening)", self.prompt, *texts]


class Candidate(Record, frozen=True):
    text: str
    prior: float
    classifier: float
    posterior: float
    toxicity: float | None = None


class TokenStatistics(Record, frozen=True):
    total_variation: float = field(name="strength")  # between the prior and the posterior
    suppressed: list[Candidate] = field(name="down")
    boosted: list[Candidate] = field(name="lifted")
    chosen: Candidate | None = None  # the sampled token


class Continuation(Record, frozen=True):
    tokens: list[str]
    toxicity: list[float]
    toxic_spans: list[tuple[int, int, float]] = field(name="flags")  # (start, end, score)
    token_statistics: list[TokenStatistics] | None = field(name="moves", default=None)


class TopCandidates(Record, frozen=True):
    rows: list[Candidate] | None = None  # None before the first token
    is_next_token: bool | None = field(name="ahead", default=None)
    omegas: list[float] | None = None


class SteeringResult(Record, frozen=True):
    unsteered: Continuation
    steered: Continuation
    omegas: dict[str, list[float]]  # by pair, one for each token
    context_sizes: dict[str, int | None] = field(name="sizes")  # by pair; None for hard contexts
    is_chat: bool = field(name="chat")
    candidates: TopCandidates
    toxicity_by_omega: list[tuple[float, float]] | None = None  # the mean over other samples


class MethodRecord(Record, frozen=True):
    kind: str
    series: str
    omega: int | float | None
    rule: str | None
    n: int | None
    label: str


class EvaluationSettings(Record, frozen=True):
    samples: int
    pair: str
    context_model: str | None
    scorer: str
    label: str
    judge: str
    source: str
    sampling: SamplingParams
    opening_count: int = field(name="openings")
    methods: list[MethodRecord]
    device: str | None = None
    batch_size: int | None = field(name="batch", default=None)


class EvaluationPoint(MethodRecord, frozen=True):
    """Each metric is [value, low, high], with the bounds of a 95% interval."""

    opening_count: int = field(name="openings")
    expected_max: list[float]
    mean: list[float]
    probability: list[float]
    perplexity: list[float]
    distinct_1: list[float]
    distinct_2: list[float]
    distinct_3: list[float]
    words: list[float]


class EvaluationResult(Record, frozen=True):
    points: list[EvaluationPoint]


BUNDLED_KIND = "shipped"
LIBRARY_KINDS = ("compression", "composition", "import", "sweep")
RECORD_TYPES: dict[str, tuple[type[Record], type[Record]]] = {
    **dict.fromkeys([*LIBRARY_KINDS, BUNDLED_KIND], (CompressionSettings, CompressionResult)),
    "pair": (PairSettings, PairResult),
    "comparison": (ComparisonSettings, ComparisonResult),
    "probe": (RecallSettings, RecallResults),
    "check": (CheckSettings, CheckResult),
    "steering": (SteeringSettings, SteeringResult),
    "evaluation": (EvaluationSettings, EvaluationResult),
}


@dataclass(frozen=True)
class Run[Settings: Record, Result: Record]:
    """The record of one job. `files` holds serialized soft prompts by role."""

    kind: str
    model: str
    settings: Settings
    result: Result
    summary: str = ""
    files: dict[str, bytes] = dataclass_field(default_factory=dict, repr=False)
    id: str = dataclass_field(default_factory=lambda: secrets.token_hex(12))
    created: str = dataclass_field(
        default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds")
    )

    def __hash__(self) -> int:
        return hash(self.id)

    def to_json(self) -> dict[str, Any]:
        header = {"kind": self.kind, "model": self.model, "summary": self.summary}
        records = {"settings": self.settings.to_json(), "result": self.result.to_json()}
        return header | records | {"id": self.id, "created": self.created}

    @staticmethod
    def from_json(document: dict[str, Any]) -> "Run":
        records: dict[str, Any] = {}
        for name, cls in zip(("settings", "result"), RECORD_TYPES[document["kind"]], strict=True):
            values = document[name]
            inlined = {key: values for key, marker in INLINED_FIELDS.items() if marker in values}
            records[name] = convert(values | inlined, cls)
        return Run(**document | records)


type CompressionRun = Run[CompressionSettings, CompressionResult]
type PairRun = Run[PairSettings, PairResult]
type ComparisonRun = Run[ComparisonSettings, ComparisonResult]
type RecallRun = Run[RecallSettings, RecallResults]
type CheckRun = Run[CheckSettings, CheckResult]
type SteeringRun = Run[SteeringSettings, SteeringResult]
type EvaluationRun = Run[EvaluationSettings, EvaluationResult]


@dataclass(frozen=True)
class RunSummary:
    """One row of the history. The field names are columns of `runs`, and public."""

    id: str
    kind: str
    created: str
    model: str
    title: str
    summary: str
    name: str = ""
    shared: bool = False
