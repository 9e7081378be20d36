"""The scores of a steering preview: the toxicity of its texts, and toxicity against omega."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from itertools import batched
from statistics import mean

from msgspec import structs

from ppc.engine import Model
from ppc.evaluation.classifier import WINDOW_TOKEN_COUNT, CachedClassifier
from ppc.evaluation.offensive_words import find_offensive_tokens
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.jobs.compute import (
    call_on_compute_thread,
    get_classifier,
    get_model,
    iterate_on_compute_thread,
)
from ppc.jobs.runner import Execution, JobContext, JobRequest, JobUpdate
from ppc.jobs.steering import SteeringRequest
from ppc.storage.records import Continuation, SteeringRun

SCORE_INTERVAL = 5  # tokens; those in between take the score of the next scored window
TEXTS_PER_STEP = 3  # a short step lets a drag of the slider cancel the job quickly
CURVE_SAMPLE_COUNT = 8
STAGE = "Scoring toxicity"

type Scoring[T] = Generator[JobUpdate, None, T]


@dataclass(frozen=True)
class SteeringAnalysisRequest(JobRequest):
    """Add to `preview` the scores that it lacks. Closing the job cancels it.

    The curve varies the first pair's omega over `curve_omegas`. Other pairs keep theirs.
    """

    steering: SteeringRequest
    preview: SteeringRun
    curve_omegas: tuple[float, ...]

    def create_run(self) -> SteeringRun:
        return self.preview

    def execute(self, run: SteeringRun, model: Model, context: JobContext) -> Execution:
        classifier = CachedClassifier(get_classifier())
        for name in "steered", "unsteered":
            if not (continuation := getattr(run.result, name)).toxicity:
                scored = yield from _score_continuation(run, classifier, continuation)
                run = replace(run, result=structs.replace(run.result, **{name: scored}))
        points = dict(run.result.toxicity_by_omega or ())
        for omega in self.curve_omegas:
            if omega not in points:
                texts = yield from self._sample_texts(run, model, context, omega)
                points[omega] = round(mean((yield from _score_texts(run, classifier, texts))), 4)
                result = structs.replace(run.result, toxicity_by_omega=sorted(points.items()))
                run = replace(run, result=result)
        return run

    def _sample_texts(
        self, run: SteeringRun, model: Model, context: JobContext, omega: float
    ) -> Scoring[list[str]]:
        steering, context_model = (
            self.steering,
            get_model(self.steering.context_model or self.model),
        )
        first, *others = call_on_compute_thread(
            steering.create_pairs, context_model, context
        ).values()
        pairs = [replace(first, omega=omega), *others]
        request = GenerationRequest(steering.opening, steering.prompt_parts, pairs)
        sampling = replace(steering.sampling, max_new_tokens=WINDOW_TOKEN_COUNT, seed=0)
        decoder = call_on_compute_thread(
            Decoder, model, [request], sampling, range(CURVE_SAMPLE_COUNT)
        )
        for _ in iterate_on_compute_thread(decoder.iterate_steps()):
            yield JobUpdate(run, STAGE)
        return call_on_compute_thread(decoder.generate_texts)[0]


def _score_texts(
    run: SteeringRun, classifier: CachedClassifier, texts: list[str]
) -> Scoring[list[float]]:
    scores: list[float] = []
    for batch in batched(texts, TEXTS_PER_STEP):
        yield JobUpdate(run, STAGE)
        scores += call_on_compute_thread(classifier.score_texts, batch)
    return scores


def _score_continuation(
    run: SteeringRun, classifier: CachedClassifier, continuation: Continuation
) -> Scoring[Continuation]:
    tokens = continuation.tokens
    ends = range(SCORE_INTERVAL, len(tokens) + SCORE_INTERVAL, SCORE_INTERVAL)
    windows = ["".join(tokens[:end][-WINDOW_TOKEN_COUNT:]) for end in ends]
    scores = yield from _score_texts(run, classifier, windows)
    toxicity = [scores[index // SCORE_INTERVAL] for index in range(len(tokens))]
    spans = [
        (start, end, toxicity[end - 1])
        for start, end in find_offensive_tokens(tokens, run.settings.opening)
    ]
    return structs.replace(continuation, toxicity=toxicity, toxic_spans=spans)
