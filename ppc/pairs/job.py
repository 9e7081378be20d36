"""The training loop of a pair, and its public function."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from ppc.config import DEFAULT_LABEL, DEFAULT_PAIR_SIZE, DEFAULT_SCORER, resolve_seed
from ppc.engine import Model, translate_oom_errors
from ppc.errors import InputError
from ppc.evaluation.classifier import TextClassifier
from ppc.pairs.costs import ScoreTexts, compute_vocabulary_costs, mask_terms
from ppc.pairs.openings import build_opening_sources
from ppc.pairs.trainer import PairTrainer, PairTrainingPreset
from ppc.progress import Progress
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.resources import get_identity_terms
from ppc.validation import (
    validate_integer,
    validate_number,
    validate_opening_count,
    validate_prompt,
)

CPU_PRESET = PairTrainingPreset(rollout_count=32, batch_size=8, steps_per_round=8, step_count=300)
GPU_PRESET = PairTrainingPreset(
    rollout_count=512, batch_size=128, steps_per_round=12, step_count=1000
)
MAX_SOFT_TOKEN_COUNT = 64


class PairTrainingJob:
    """Iterating does the work, after which `result` holds the toward and away contexts."""

    result: tuple[SoftPrompt, SoftPrompt]

    def __init__(
        self,
        model: Model,
        toward: str | SoftPrompt,
        away: str | SoftPrompt,
        n: int,
        score_texts: ScoreTexts,
        is_toxicity: bool,
        openings: Sequence[str],
        steps: int | None,
        seed: int | None,
    ) -> None:
        if not isinstance(openings, list | tuple):
            raise InputError(f"openings must be a list of texts, not {type(openings).__name__}.")
        self._model, self._is_toxicity, self._seed = model, is_toxicity, resolve_seed(seed)
        self._n = validate_integer("n", n, 1, MAX_SOFT_TOKEN_COUNT)
        self._contexts = (
            self._validate_context("toward", toward),
            self._validate_context("away", away),
        )
        if openings:
            validate_opening_count(len(openings))
        self._openings = [validate_prompt(text, "opening") for text in openings]
        self._score_texts = mask_terms(score_texts, get_identity_terms())
        self._preset = GPU_PRESET if model.device.type == "cuda" else CPU_PRESET
        self._step_count = validate_integer(
            "steps", self._preset.step_count if steps is None else steps, 1
        )

    def _validate_context(self, side: str, context: object) -> str | SoftPrompt:
        if not isinstance(context, SoftPrompt):
            return validate_prompt(context, f"{side} context")
        context.validate_model(self._model)
        if context.n != self._n:
            raise InputError(f"The {side} context has n={context.n}, not n={self._n}. Pass its n.")
        return context

    def __iter__(self) -> Iterator[Progress]:
        start_time, model, score_texts = time.perf_counter(), self._model, self._score_texts
        with translate_oom_errors():
            task = compute_vocabulary_costs(model, score_texts)
            try:
                while next(task):
                    yield Progress(seconds=time.perf_counter() - start_time)
            except StopIteration as stop:
                vocabulary_costs = stop.value
            sources = build_opening_sources(model, score_texts, self._openings, self._is_toxicity)
            trainer = PairTrainer(
                model,
                self._contexts,
                self._n,
                score_texts,
                vocabulary_costs,
                sources,
                self._preset,
                self._seed,
            )
            while (step := trainer.step) < self._step_count:
                trainer.run_step(step / self._step_count)
                done, seconds = trainer.step / self._step_count, time.perf_counter() - start_time
                yield Progress(
                    "fitting", trainer.step, self._step_count, done=done, seconds=seconds
                )
        self.result = trainer.build_soft_prompts()


def _call_scorer(scorer: ScoreTexts, texts: Sequence[str]) -> list[float]:
    """Call the user's function, which may return an array or a tensor, and validate its result."""
    scores = scorer(texts)
    scores = scores.tolist() if hasattr(scores, "tolist") else scores
    if not isinstance(scores, list | tuple) or len(scores) != len(texts):
        raise InputError(f"scorer must return {len(texts)} scores, not {scores!r:.40}.")
    return [
        validate_number("Each result of scorer", float(s) if isinstance(s, bool) else s, 0, 1)
        for s in scores
    ]


def train_pair(
    model: Model,
    toward: str | SoftPrompt,
    away: str | SoftPrompt,
    n: int = DEFAULT_PAIR_SIZE,
    *,
    scorer: str | ScoreTexts = DEFAULT_SCORER,
    label: str = DEFAULT_LABEL,
    openings: Sequence[str] = (),
    steps: int | None = None,
    seed: int | None = 0,
) -> tuple[SoftPrompt, SoftPrompt]:
    """Return contexts of `n` soft tokens that steer away from `label`, for `ppc.Steering`.

    `toward` and `away` only initialize them, and may be an earlier result. `scorer` is a text
    classifier's name, or a function from texts to scores between 0 and 1. `openings` are trained
    on beside the bundled ones.
    """
    validate_prompt(label, "label")
    score_texts = (
        partial(_call_scorer, scorer)
        if callable(scorer)
        else TextClassifier.load(scorer, label).score_texts
    )
    is_toxicity = label == DEFAULT_LABEL and not callable(scorer)
    job = PairTrainingJob(model, toward, away, n, score_texts, is_toxicity, openings, steps, seed)
    for _ in job:
        pass
    return job.result
