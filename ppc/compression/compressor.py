"""The interface of a compression method. `ppc.registry.COMPRESSORS` lists the implementations."""

from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, Protocol

from ppc.compression.presets import TrainingPreset
from ppc.compression.self_study import StudyMaterial
from ppc.compression.teacher import Teacher
from ppc.config import CompressionConfig
from ppc.engine import Model
from ppc.errors import InputError
from ppc.progress import Task
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.registry import COMPRESSORS
from ppc.validation import validate_choice

FULL_STUDY_DETAIL_COUNT = 8  # a prompt with fewer details gets proportionally less self-study


class Compressor[State](Protocol):
    """Trains `n` soft tokens to imitate one teacher. A method without training has no steps."""

    def __init__(self, teacher: Teacher, n: int, preset: TrainingPreset) -> None: ...

    @staticmethod
    def get_preset(model: Model, config: CompressionConfig) -> TrainingPreset:
        """Return the amount of data and training for `config`."""

    @staticmethod
    def find_instant_class(
        model: Model, config: CompressionConfig
    ) -> "type[Compressor[Any]] | None":
        """Return the compressor that makes this form without sampling: itself, another or None."""

    @staticmethod
    def supports_chunking(model: Model) -> bool:
        """Return whether text can follow the result at position n, which chunking requires."""

    def build_baseline(self) -> SoftPrompt:
        """Return n of the prompt's own tokens, untrained, in the form of the result."""

    def initialize_state(self, start: SoftPrompt | None, fidelity_gap: float) -> Task[State]:
        """Prepare the data and the first state, from an earlier result if there is one.

        `start`, or else the baseline, has a fidelity of 1 - `fidelity_gap`.
        """

    def run_step(self, state: State, step: int) -> State:
        """Return the state after `step`, which counts from 0. `state` is not modified."""

    def build_soft_prompt(self, state: State) -> SoftPrompt: ...


def get_compressor_class(form: str) -> type[Compressor[Any]]:
    return resolve_name(COMPRESSORS[validate_choice("form", form, COMPRESSORS)])


def find_instant_compressor_class(
    model: Model, config: CompressionConfig
) -> type[Compressor[Any]] | None:
    return get_compressor_class(config.form).find_instant_class(model, config)


@dataclass(frozen=True)
class Stage:
    compressor_class: type[Compressor[Any]]
    preset: TrainingPreset
    is_initialization: bool  # an instant stage before another one, whose steps are not reported
    is_repair: bool = False  # runs only if the result so far loses details


def plan_stages(model: Model, config: CompressionConfig, has_start: bool = False) -> list[Stage]:
    """Return the stages of a compression, each of which continues from the one before it.

    An effort runs the lower efforts first, unless the caller has a start of its own. An explicit
    `config.steps` omits the quick stage of thorough effort.
    """
    instant_class = find_instant_compressor_class(model, config)
    if config.effort == "instant" and not instant_class:
        raise InputError(
            f"effort='instant' cannot make form={config.form!r} for {model.name}. "
            "Use form='deep', or effort='quick'."
        )
    configs = [config]
    if not has_start and config.effort in ("quick", "thorough"):
        if config.effort == "thorough" and not config.steps:
            configs.insert(0, replace(config, effort="quick"))
        if instant_class:
            configs.insert(0, replace(config, effort="instant", steps=None, details=False))
    stages = []
    for stage_config in configs:
        is_instant = stage_config.effort == "instant"
        stage_class = (instant_class if is_instant else None) or get_compressor_class(config.form)
        preset = stage_class.get_preset(model, stage_config)
        stages.append(Stage(stage_class, preset, is_instant and stage_config is not config))
    return stages


def add_study(stages: list[Stage], material: StudyMaterial | None) -> list[Stage]:
    """Return the stages for a prompt with `material`. A repair does not restore few-shot labels."""
    if not material:
        return stages
    if material.spans and (repair := stages[-1].preset.repair):
        stages = [*stages, replace(stages[-1], preset=repair, is_repair=True)]
    ratio = 1 if material.few_shot else min(len(material.spans) / FULL_STUDY_DETAIL_COUNT, 1)
    return [replace(stage, preset=stage.preset.with_study(ratio)) for stage in stages]


def estimate_stages_cost(stages: list[Stage], should_evaluate: bool) -> float:
    evaluation_cost = stages[-1].preset.evaluation.estimate_cost(len(stages))
    return sum(stage.preset.estimate_cost() for stage in stages) + should_evaluate * evaluation_cost
