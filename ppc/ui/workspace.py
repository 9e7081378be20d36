"""All that the server keeps for one browser tab. The live views are rendered from it alone.

The fields' values are in the browser, where static/workspace.js keeps them.
Jobs change it on the compute thread, so a cancelled job never overwrites the work of a later one.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ppc.jobs.job import Job, SteeringControl
from ppc.storage.records import (
    ComparisonRun,
    CompressionRun,
    Continuation,
    EvaluationRun,
    SteeringRun,
)

MAX_KEPT_RUNS = 4


class PromptInputs(NamedTuple):
    """The unvalidated values of the fields that determine a preview."""

    model: str
    text: str
    n: Any  # None follows the text's length
    form: str


@dataclass
class CompressState:
    inputs: PromptInputs | None = None  # those that `run` belongs to
    run: CompressionRun | None = None  # holds the current soft prompt
    soft_prompt_id: str = ""  # unlike the id of `run`, a measurement does not change it
    needs_measurement: bool = False
    is_preview: bool = True  # any other run is kept when the inputs change, in case they return
    kept_runs: dict[PromptInputs, CompressionRun] = field(default_factory=dict)  # oldest first
    is_reloaded: bool = False  # whether the soft prompt from before the page load was looked up
    pending_stage: str = "Compressing…"  # shown while there is no `run`
    refined_inputs: PromptInputs | None = None  # of the last Refine, which other inputs cancel
    refine_job: Job | None = None  # the one that set `refined_inputs`
    comparison: ComparisonRun | None = None  # the displayed one, which may be unfinished
    previous_comparison: ComparisonRun | None = None  # the one that `comparison` replaces
    comparison_inputs: object = None  # set when `comparison` is finished
    comparison_error: str = ""

    def set_run(
        self, inputs: PromptInputs | None, run: CompressionRun | None, is_preview: bool = False
    ) -> None:
        if self.run and not self.is_preview and (statistics := self.run.result.statistics):
            key = PromptInputs(
                self.run.model, self.run.settings.text, statistics.n, statistics.form
            )
            self.kept_runs = dict([*self.kept_runs.items(), (key, self.run)][-MAX_KEPT_RUNS:])
        self.is_preview = is_preview
        self.inputs, self.run, self.soft_prompt_id = inputs, run, run.id if run else ""
        statistics = run.result.statistics if run and run.settings.text else None
        self.needs_measurement = bool(
            statistics and statistics.chunk_count == 1 and statistics.truncation_fidelity is None
        )
        self.discard_comparison()

    def discard_comparison(self) -> None:
        self.previous_comparison = self.comparison
        self.comparison_inputs, self.comparison_error = None, ""


@dataclass
class SteerState:
    inputs: object = None  # the values of every field but the sliders, which `run` belongs to
    run: SteeringRun | None = None  # the displayed one, which may be unfinished
    previous_run: SteeringRun | None = None  # the one that `run` replaces
    omegas: dict[str, float] | None = None  # those at the end of `run`, once it is finished
    unsteered: Continuation | None = None  # the finished unsteered text for `inputs`
    scored_run: SteeringRun | None = None  # the last one for `inputs` that has toxicity scores
    curves: dict[tuple, Any] = field(default_factory=dict)  # by the omegas of the other pairs
    control: SteeringControl = field(default_factory=SteeringControl)
    generating_job: Job | None = None
    is_live: bool = False  # a new omega then applies to the next token, and rewrites nothing
    is_paused: bool = False  # follows `control`, once the job has paused

    @property
    def is_generating(self) -> bool:
        return bool((job := self.generating_job) and not job.is_cancelled)

    def set_inputs(self, inputs: object) -> None:
        self.inputs, self.curves = inputs, {}
        self.omegas = self.unsteered = self.scored_run = None


@dataclass
class Workspace:
    compress: CompressState = field(default_factory=CompressState)
    steer: SteerState = field(default_factory=SteerState)
    evaluation: EvaluationRun | None = None  # the displayed one, once it has ended
    parts: list[tuple[str, str, bool]] = field(default_factory=list)  # label, value, is_run_id
    history_search: str = ""
    history_offset: int = 0
    seed_to_save: int | None = None  # of the sample that the user asked for
    jobs: dict[str, Job] = field(default_factory=dict)  # the running job of each view and panel
    revisions: dict[str, int] = field(default_factory=dict)  # of each view's latest refresh

    def cancel_job(self, name: str) -> None:
        if job := self.jobs.get(name):
            job.is_cancelled = True

    def stop_job(self, name: str) -> None:
        if job := self.jobs.get(name):
            job.is_stopped = True
