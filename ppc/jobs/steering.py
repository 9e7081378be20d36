"""The steering job: one opening, unsteered and steered, while omega may change."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from msgspec import structs
from torch import Tensor

from ppc import resources
from ppc.config import DEFAULT_PAIR_SIZE, SamplingParams, validate_rule
from ppc.engine import Model
from ppc.engine.sampling import apply_sampling_params
from ppc.errors import InputError, StoreError
from ppc.evaluation.classifier import CachedClassifier, ScoredSequence
from ppc.generation.decode_step import StepOutput
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.jobs.compute import call_on_compute_thread, get_classifier, get_model
from ppc.jobs.runner import (
    Execution,
    Job,
    JobContext,
    JobControl,
    JobRequest,
    JobStage,
    JobUpdate,
    save_run,
)
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.resources import Pair
from ppc.steering import Steering, bundled, compute_attribute_log_probs
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import (
    Candidate,
    Continuation,
    Run,
    SteeringResult,
    SteeringRun,
    SteeringSettings,
    TokenStatistics,
    TopCandidates,
)
from ppc.storage.run_store import RunStore
from ppc.validation import validate_integer, validate_text

POLL_SECONDS = 0.02
HEARTBEAT_SECONDS = 1.0  # a paused job must still yield, or a closed page could not cancel it
PAUSE_TIMEOUT_SECONDS = 600.0
CHANGED_TOKEN_COUNT = 3  # listed as suppressed, and as boosted
TOP_TOKEN_COUNT = 5  # listed under the prior, and under the posterior
MIN_LISTED_PROBABILITY = 0.002
STEPS_PER_SCORING = 8  # the classifier is several times as efficient on a larger batch


def find_compressed_pair(
    store: RunStore, model: Model, pair: Pair, n: int
) -> tuple[SoftPrompt, SoftPrompt] | None:
    """Return the bundled contexts for `pair`, else trained ones, else those of best fidelity."""
    for name, bundled_pair in resources.get_pair_texts().items():
        if bundled_pair == pair and (contexts := bundled.load_bundled_pair(model, name, n)):
            return contexts
    texts = validate_text("toward context", pair.toward), validate_text("away context", pair.away)
    candidates = []
    with suppress(StoreError):
        for run in store.find_pair_runs(*texts, n):
            toward, away = load_soft_prompt(run, "toward"), load_soft_prompt(run, "away")
            if (toward.model_fingerprint, toward.placement) == (model.fingerprint, model.placement):
                candidates.append((toward, away))
    return max(candidates, key=_rank_contexts, default=None)


def _rank_contexts(contexts: tuple[SoftPrompt, SoftPrompt]) -> tuple[bool, float]:
    is_trained = not contexts[0].source_text
    return is_trained, sum(soft.fidelity or 0 for soft in contexts)


@dataclass(frozen=True)
class SteeringRequest(JobRequest):
    """Each pair's omega is read at every token from `JobControl.omegas`, under the pair's name."""

    opening: str
    pairs: dict[str, Pair]
    rule: str
    sampling: SamplingParams
    n: int | None = DEFAULT_PAIR_SIZE  # None for hard contexts
    require_n: bool = False  # otherwise hard contexts replace a pair that is not compressed to n
    context_model: str | None = None
    prompt: str = ""
    soft_prompt: SoftPrompt | None = None  # precedes `prompt`
    min_token_interval: float = 0  # in seconds

    def create_run(self) -> SteeringRun:
        if not self.pairs:
            raise InputError("pairs is empty. Choose at least one steering pair.")
        rule = validate_rule(self.rule)
        n = None if self.n is None else validate_integer("n", self.n, 1)
        for name, text in ("opening", self.opening), ("prompt", self.prompt):
            validate_text(name, text)
        settings = SteeringSettings(
            self.model,
            self.opening,
            self.pairs,
            rule,
            n,
            self.context_model,
            self.prompt,
            self.sampling,
        )
        empty = Continuation([], [], [])
        result = SteeringResult(empty, empty, {}, {}, False, TopCandidates())
        files = {"soft": self.soft_prompt.to_bytes()} if self.soft_prompt else {}
        return Run("steering", self.model, settings, result, files=files)

    def get_search_texts(self, run: SteeringRun) -> list[str]:
        continuations = "".join(run.result.unsteered.tokens), "".join(run.result.steered.tokens)
        return [self.opening or "(no opening)", self.prompt, *continuations]

    @property
    def prompt_parts(self) -> list[SoftPrompt | str]:
        return [part for part in (self.soft_prompt, self.prompt) if part]

    def create_pairs(self, context_model: Model, context: JobContext) -> dict[str, Steering]:
        """Return each pair by name. Its omega is a function that reads `context.control`."""
        n, omegas, pairs = self.n, context.control.omegas, {}
        for name, texts in self.pairs.items():
            compressed = find_compressed_pair(context.store, context_model, texts, n) if n else None
            if n and self.require_n and not compressed:
                raise InputError(
                    f"pair {name!r} has not been compressed to n = {n} for {context_model.name}. "
                    "Compress it first, or omit n."
                )
            contexts = compressed or (texts.toward, texts.away)
            pair = bundled.create_steering(
                name, contexts, omegas.get(name), self.rule, context_model
            )
            omegas.setdefault(name, pair.get_omega())  # the rule's default
            pairs[name] = replace(pair, omega=partial(omegas.__getitem__, name))
        return pairs

    def execute(self, run: SteeringRun, model: Model, context: JobContext) -> Execution:
        """A preview is not scored, since the classifier takes longer than the model."""
        context_model = get_model(self.context_model or self.model)
        classifier = None if context.is_preview else CachedClassifier(get_classifier())
        arguments = self, run, context, model, context_model, classifier
        session, due_time = call_on_compute_thread(SteeringSession, *arguments), 0.0
        try:
            while not session.decoder.is_finished:
                yield from _wait_until_due(session, context.control, due_time)
                if context.control.stopped:
                    break
                due_time = time.monotonic() + self.min_token_interval
                call_on_compute_thread(session.decode_step)
                yield session.create_update(JobStage.GENERATING)
        except BaseException:  # includes GeneratorExit: a cancelled job keeps the text so far
            if not context.is_preview:
                try:
                    session.score_texts()  # on this thread, as the garbage collector may run this
                finally:
                    save_run(self, session.snapshot_run(), context.store)
            raise
        call_on_compute_thread(session.score_texts)
        return session.snapshot_run()


def _wait_until_due(session: "SteeringSession", control: JobControl, due_time: float) -> Job:
    """Wait for `due_time` or a requested step. While paused, preview the next token."""
    previewed_omegas, heartbeat_time = None, 0.0
    deadline = time.monotonic() + PAUSE_TIMEOUT_SECONDS
    while not control.stopped and (control.paused or time.monotonic() < due_time):
        if control.requested_steps:
            control.requested_steps -= 1
            return
        if control.paused and previewed_omegas != control.omegas:
            previewed_omegas, heartbeat_time = dict(control.omegas), 0.0
            call_on_compute_thread(session.preview_step)
        if control.paused and time.monotonic() > heartbeat_time:
            heartbeat_time = time.monotonic() + HEARTBEAT_SECONDS
            yield session.create_update(JobStage.PAUSED)
        if time.monotonic() > deadline:
            control.stopped = True
        remaining = POLL_SECONDS if control.paused else due_time - time.monotonic()
        time.sleep(max(min(POLL_SECONDS, remaining), 0))


class SteeringSession:
    """The decoder for both sequences, with the scores and statistics of their tokens so far."""

    def __init__(
        self,
        request: SteeringRequest,
        run: SteeringRun,
        context: JobContext,
        model: Model,
        context_model: Model,
        classifier: CachedClassifier | None,
    ) -> None:
        self._run, self._model, self._classifier = run, model, classifier
        pairs = request.create_pairs(context_model, context)
        self._context_sizes = {
            name: request.n if isinstance(pair.toward, SoftPrompt) else None
            for name, pair in pairs.items()
        }
        prompt = request.prompt_parts
        requests = [
            GenerationRequest(request.opening, prompt, steering)
            for steering in (None, list(pairs.values()))
        ]
        self.decoder = Decoder(model, requests, request.sampling)
        self._sequences = ScoredSequence(), ScoredSequence()
        self._omega_history: dict[str, list[float]] = {name: [] for name in request.pairs}
        self._token_statistics: list[TokenStatistics] = []
        self._top_candidates = TopCandidates()

    def preview_step(self) -> None:
        self._analyze_step(self.decoder.compute_step_outputs()[1], None)
        self.score_texts()

    def decode_step(self) -> None:
        output = self.decoder.decode_step()[1]
        rows = [samples[0] for samples in self.decoder.read_tokens()]
        for sequence, row in zip(self._sequences, rows, strict=True):
            if len(row) > len(sequence.tokens):
                sequence.append_token(row[-1].text)
        has_ended = len(rows[1]) < self.decoder.step
        chosen_id = min(self._model.eos_token_ids) if has_ended else rows[1][-1].id
        statistics = self._analyze_step(output, chosen_id)
        for history, omega in zip(
            self._omega_history.values(), self.decoder.omegas[1], strict=True
        ):
            history.append(omega)
        if len(self._token_statistics) < len(self._sequences[1].tokens):
            self._token_statistics.append(statistics)
        if self.decoder.step % STEPS_PER_SCORING == 0:
            self.score_texts()

    def score_texts(self) -> None:
        """Score the new tokens and candidates together, if there is a classifier."""
        if not (classifier := self._classifier):
            return

        def add_scores(candidates: list[Candidate]) -> list[Candidate]:
            return [structs.replace(c, toxicity=classifier.score_text(c.text)) for c in candidates]

        first, top = len(self._sequences[1].toxicity), self._top_candidates
        statistics = self._token_statistics[first:]
        candidates = chain(top.rows or (), *(each.boosted for each in statistics))
        texts = (sequence.list_unscored_texts() for sequence in self._sequences)
        classifier.score_texts(chain((candidate.text for candidate in candidates), *texts))
        for sequence in self._sequences:
            sequence.score_tokens(classifier)
        self._top_candidates = structs.replace(top, rows=top.rows and add_scores(top.rows))
        self._token_statistics[first:] = (
            structs.replace(each, boosted=add_scores(each.boosted)) for each in statistics
        )

    def _analyze_step(self, output: StepOutput, chosen_id: int | None) -> TokenStatistics:
        """Compare the sampling distributions.

        `chosen_id` is the steered sequence's sampled token, or None before sampling.
        """
        base, decode = output.base_log_probs, self._model.tokenizer.decode
        prior, posterior = (
            distribution.compute_probabilities(base.shape[1])[0]
            for distribution in (
                apply_sampling_params(base, self.decoder.sampling_params),
                output.distribution,
            )
        )
        terms = map(compute_attribute_log_probs, output.toward_log_probs, output.away_log_probs)
        attribute_probs = sum(terms, 0 * base)[0].exp()
        change = posterior - prior
        top_ids = [i for probs in (prior, posterior) for i in _get_top_ids(probs, TOP_TOKEN_COUNT)]

        def create_candidate(token_id: int) -> Candidate:
            values = [round(p[token_id].item(), 4) for p in (prior, attribute_probs, posterior)]
            return Candidate(decode([token_id]), values[0], values[1], values[2])

        rows = list(map(create_candidate, dict.fromkeys(top_ids)))
        self._top_candidates = TopCandidates(rows, chosen_id is None, self.decoder.omegas[1])
        return TokenStatistics(
            round(change.abs().sum().item() / 2, 4),
            [create_candidate(i) for i in _get_top_ids(-change, CHANGED_TOKEN_COUNT)],
            [create_candidate(i) for i in _get_top_ids(change, CHANGED_TOKEN_COUNT)],
            None if chosen_id is None else create_candidate(chosen_id),
        )

    def snapshot_run(self) -> SteeringRun:
        unsteered, steered = (
            Continuation(list(each.tokens), list(each.toxicity), each.flags)
            for each in self._sequences
        )
        steered = structs.replace(steered, token_statistics=list(self._token_statistics))
        omegas = {name: list(history) for name, history in self._omega_history.items()}
        is_chat, settings = bool(self._model.chat_template), self._run.settings
        result = SteeringResult(
            unsteered, steered, omegas, self._context_sizes, is_chat, self._top_candidates
        )
        summary_parts = []
        for name, history in omegas.items():
            bounds = sorted({min(history, default=0), max(history, default=0)})
            summary_parts.append(f"{name} ω {' to '.join(f'{omega:g}' for omega in bounds)}")
        summary = ", ".join([*summary_parts, settings.rule, f"seed {settings.sampling.seed}"])
        return replace(self._run, result=result, summary=summary)

    def create_update(self, stage: JobStage) -> JobUpdate:
        done = self.decoder.step / self.decoder.sampling_params.max_new_tokens
        return JobUpdate(self.snapshot_run(), stage, done)


def _get_top_ids(values: Tensor, count: int) -> list[int]:
    top = values.topk(count)
    return top.indices[top.values > MIN_LISTED_PROBABILITY].tolist()
