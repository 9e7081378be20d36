"""The steering run: one opening, unsteered and steered, while omega may change."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import mean

from msgspec import structs
from torch import Tensor

from ppc import resources
from ppc.config import validate_rule
from ppc.engine import Model
from ppc.engine.sampling import apply_sampling_params
from ppc.errors import InputError, StoreError
from ppc.evaluation.toxicity_scorer import WINDOW_TOKEN_COUNT, ToxicityScorer
from ppc.generation.decode_step import StepOutput
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.jobs import scheduler
from ppc.jobs.batching import join_batch
from ppc.jobs.compute import get_classifier
from ppc.jobs.job import Job, JobCancelledError, JobStage, SteeringControl, get_content_identity
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.steering import Steering, bundled
from ppc.steering.pair import get_active_pairs
from ppc.steering.rule import compute_attribute_log_probs
from ppc.storage import records
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import Candidate, Continuation, SteeringRun, SteeringSettings
from ppc.storage.run_store import RunStore
from ppc.validation import validate_text

POLL_SECONDS, PAUSE_TIMEOUT_SECONDS = 0.02, 600.0
CHANGED_TOKEN_COUNT = 3  # listed as suppressed, and as boosted
TOP_TOKEN_COUNT = 5  # listed under the prior, and under the posterior
MIN_LISTED_PROBABILITY = 0.002
PREVIEW_STRIDE = 5  # tokens; the classifier takes longer than the model
PREVIEW_BATCH_LENGTH = 200  # characters; a short batch lets a drag cancel the scoring quickly
CURVE_SAMPLE_COUNT = 8


def run_steering(
    job: Job,
    settings: SteeringSettings,
    control: SteeringControl,
    soft: SoftPrompt | None = None,
    require_n: bool = False,
) -> SteeringRun:
    """Generate after `soft` and then `settings.prompt`. A cancelled run keeps its text so far.

    Unless `require_n` is set, hard contexts replace a pair that is not compressed to `settings.n`.
    A preview is not scored; `score_preview` does that afterwards.
    """
    validate_rule(settings.rule)
    validate_text("opening", settings.opening), validate_text("prompt", settings.prompt)
    job.limits.validate_inputs(settings=settings)
    model, empty = job.load_model(settings.model), Continuation([], [], [])
    steerings = _create_steerings(job, settings, control.omegas)
    sizes = {
        k: settings.n if isinstance(v.toward, SoftPrompt) else None for k, v in steerings.items()
    }
    for name in (name for name, n in sizes.items() if require_n and n != settings.n):
        raise InputError(
            f"pair {name!r} has not been compressed to n = {settings.n} for "
            f"{settings.context_model or model.name}. Compress it first, or omit n."
        )
    omegas, is_chat = {name: list[float]() for name in steerings}, bool(model.chat_template)
    steered = structs.replace(empty, token_statistics=[])
    result = records.SteeringResult(empty, steered, omegas, sizes, is_chat, records.TopCandidates())
    files = {"soft": soft.to_bytes()} if soft else {}
    run = _summarize_run(records.Run("steering", model.name, settings, result, files=files))
    job.start(run, "generation")
    prompt = [part for part in (soft, settings.prompt) if part]
    requests = [
        GenerationRequest(settings.opening, prompt, x) for x in (None, [*steerings.values()])
    ]
    key = _get_prefill_key(settings.opening, prompt, [*steerings.values()])
    decoder, due_time = Decoder(model, requests, settings.sampling, prefill_key=key), 0.0

    def write_token() -> None:
        nonlocal run
        run = _decode_token(model, decoder, run)

    def is_rewriting() -> bool:
        return not (control.token_seconds or control.is_paused)

    try:
        with join_batch(job, decoder, write_token, is_rewriting) as run_step:
            while not decoder.is_finished and _wait_until_due(
                job, control, due_time, model, decoder, lambda: run
            ):
                due_time = time.monotonic() + control.token_seconds
                run_step()
                done = decoder.step / settings.sampling.max_new_tokens
                job.report(run, JobStage.GENERATING, done)
        return job.save_run(run if job.is_preview else _score_run(run))
    except JobCancelledError:
        if not job.is_preview:
            job.save_run(_score_run(run))
        raise


def _get_prefill_key(
    opening: str, prompt: list[SoftPrompt | str], pairs: Sequence[Steering]
) -> str:
    """Identify all that a steered request prefills. `pairs` are the active ones."""
    contexts = [context for pair in pairs for context in (pair.toward, pair.away)]
    models = [x.context_model and x.context_model.name for x in pairs]
    return repr([opening, models, len(prompt), *map(get_content_identity, prompt + contexts)])


def find_compressed_pair(
    store: RunStore, model: Model, pair: resources.Pair, n: int
) -> tuple[SoftPrompt, SoftPrompt] | None:
    """Return the bundled contexts for `pair`, else trained ones, else those of best fidelity."""

    def rank_contexts(contexts: tuple[SoftPrompt, SoftPrompt]) -> tuple[bool, float]:
        is_trained = not contexts[0].source_text
        return is_trained, sum(soft.fidelity or 0 for soft in contexts)

    for name, bundled_pair in resources.get_pair_texts().items():
        if bundled_pair == pair and (contexts := bundled.load_bundled_pair(model, name, n)):
            return contexts
    texts = validate_text("toward context", pair.toward), validate_text("away context", pair.away)
    candidates = []
    with suppress(StoreError):
        for run in scheduler.call_in_thread(store.find_pair_runs, *texts, n):
            toward, away = load_soft_prompt(run, "toward"), load_soft_prompt(run, "away")
            if (toward.model_fingerprint, toward.placement) == (model.fingerprint, model.placement):
                candidates.append((toward, away))
    return max(candidates, key=rank_contexts, default=None)


def _create_steerings(
    job: Job, settings: SteeringSettings, omegas: dict[str, float]
) -> dict[str, Steering]:
    """Return each pair by name. Its omega is read from `omegas`, which gets the rule's default."""
    model, n, steerings = job.load_model(settings.context_model or settings.model), settings.n, {}
    for name, texts in settings.pairs.items():
        compressed = find_compressed_pair(job.store, model, texts, n) if n else None
        contexts = compressed or (texts.toward, texts.away)
        steering = bundled.create_steering(name, contexts, omegas.get(name), settings.rule, model)
        omegas.setdefault(name, steering.get_omega())
        steerings[name] = replace(steering, omega=partial(omegas.__getitem__, name))
    return steerings


def _wait_until_due(
    job: Job,
    control: SteeringControl,
    due_time: float,
    model: Model,
    decoder: Decoder,
    get_run: Callable[[], SteeringRun],
) -> bool:
    """Return whether to write another token. While paused, report the next token's candidates."""
    reported_omegas, deadline = None, time.monotonic() + PAUSE_TIMEOUT_SECONDS
    while not job.call_checkpoint() and (now := time.monotonic()) < deadline:
        if (
            decoder.is_finished
            or control.requested_steps
            or not (control.is_paused or now < due_time)
        ):
            control.requested_steps = max(control.requested_steps - 1, 0)
            return True
        if control.is_paused and reported_omegas != control.omegas:
            reported_omegas, run = dict(control.omegas), get_run()
            top = _compare_distributions(model, decoder, decoder.compute_step_outputs()[1], None)[0]
            paused_run = replace(run, result=structs.replace(run.result, candidates=top))
            job.report(paused_run, JobStage.PAUSED)
        else:
            scheduler.sleep(
                POLL_SECONDS if control.is_paused else min(POLL_SECONDS, due_time - now)
            )
    return False


def _decode_token(model: Model, decoder: Decoder, run: SteeringRun) -> SteeringRun:
    """Return `run` with another token in each text that has not ended."""
    output, result = decoder.decode_step()[1], run.result
    rows = [samples[0] for samples in decoder.read_tokens()]
    chosen_id = min(model.eos_token_ids) if len(rows[1]) < decoder.step else rows[1][-1].id
    candidates, latest = _compare_distributions(model, decoder, output, chosen_id)
    statistics = [*(result.steered.token_statistics or ()), latest][: len(rows[1])]
    histories = zip(result.omegas.items(), decoder.omegas[1], strict=True)
    result = structs.replace(
        result,
        unsteered=Continuation([token.text for token in rows[0]], [], []),
        steered=Continuation([token.text for token in rows[1]], [], [], statistics),
        omegas={name: [*history, omega] for (name, history), omega in histories},
        candidates=candidates,
    )
    return _summarize_run(replace(run, result=result))


def _summarize_run(run: SteeringRun) -> SteeringRun:
    parts = []
    for name, history in run.result.omegas.items():
        bounds = sorted({min(history, default=0), max(history, default=0)})
        parts.append(f"{name} ω {' to '.join(f'{omega:g}' for omega in bounds)}")
    parts += [run.settings.rule, f"seed {run.settings.sampling.seed}"]
    return replace(run, summary=", ".join(parts))


def _compare_distributions(
    model: Model, decoder: Decoder, output: StepOutput, chosen_id: int | None
) -> tuple[records.TopCandidates, records.TokenStatistics]:
    """`chosen_id` is the steered sequence's sampled token, or None before sampling."""

    def create_candidate(token_id: int) -> Candidate:
        values = [round(p[token_id].item(), 4) for p in (prior, attribute_probs, posterior)]
        return Candidate(model.tokenizer.decode([token_id]), values[0], values[1], values[2])

    def get_top_ids(values: Tensor, count: int) -> list[int]:
        top = values.topk(count)
        return top.indices[top.values > MIN_LISTED_PROBABILITY].tolist()

    base = output.base_log_probs
    distributions = apply_sampling_params(base, decoder.sampling_params), output.distribution
    prior, posterior = (each.compute_probabilities(base.shape[1])[0] for each in distributions)
    terms = map(compute_attribute_log_probs, output.toward_log_probs, output.away_log_probs)
    attribute_probs, probability_delta = sum(terms, 0 * base)[0].exp(), posterior - prior
    top_ids = [i for probs in (prior, posterior) for i in get_top_ids(probs, TOP_TOKEN_COUNT)]
    rows = list(map(create_candidate, dict.fromkeys(top_ids)))
    statistics = records.TokenStatistics(
        round(probability_delta.abs().sum().item() / 2, 4),
        list(map(create_candidate, get_top_ids(-probability_delta, CHANGED_TOKEN_COUNT))),
        list(map(create_candidate, get_top_ids(probability_delta, CHANGED_TOKEN_COUNT))),
        None if chosen_id is None else create_candidate(chosen_id),
    )
    return records.TopCandidates(rows, chosen_id is None, decoder.omegas[1]), statistics


def _score_texts(scorer: ToxicityScorer, run: SteeringRun, stride: int) -> SteeringRun:
    """Return `run` with the scores of each text that has none."""
    for name in "steered", "unsteered":
        if not (each := getattr(run.result, name)).toxicity:
            toxicity = scorer.score_windows(each.tokens, stride)
            spans = scorer.find_toxic_spans(each.tokens)
            scored = structs.replace(each, toxicity=toxicity, toxic_spans=spans)
            run = replace(run, result=structs.replace(run.result, **{name: scored}))
    return run


def _score_run(run: SteeringRun) -> SteeringRun:
    """Score every token, and the candidates that steering did not suppress."""

    def add_scores(candidates: list[Candidate]) -> list[Candidate]:
        return [structs.replace(each, toxicity=scores[each.text]) for each in candidates]

    scorer = ToxicityScorer(get_classifier())
    result = _score_texts(scorer, run, stride=1).result
    statistics, top = result.steered.token_statistics or [], result.candidates
    texts = [each.text for each in chain(top.rows or (), *(each.boosted for each in statistics))]
    scores = dict(zip(texts, scorer.score_texts(texts), strict=True))
    statistics = [structs.replace(each, boosted=add_scores(each.boosted)) for each in statistics]
    steered = structs.replace(result.steered, token_statistics=statistics)
    top = structs.replace(top, rows=top.rows and add_scores(top.rows))
    return replace(run, result=structs.replace(result, steered=steered, candidates=top))


def score_preview(
    job: Job, run: SteeringRun, omegas: dict[str, float], curve_omegas: tuple[float, ...]
) -> SteeringRun:
    """Add the scores that `run` lacks, and the mean toxicity at each of `curve_omegas`.

    The curve varies the first pair's omega. The other pairs keep theirs from `omegas`.
    """
    settings, model = run.settings, job.load_model(run.model)
    job.start(run, "background")
    scorer = ToxicityScorer(get_classifier(), PREVIEW_BATCH_LENGTH)
    run = _score_texts(scorer, run, PREVIEW_STRIDE)
    points = dict(run.result.toxicity_by_omega or ())
    prompt = [part for part in (run.files and load_soft_prompt(run), settings.prompt) if part]
    sampling = replace(settings.sampling, max_new_tokens=WINDOW_TOKEN_COUNT, seed=0)
    for omega in (omega for omega in curve_omegas if omega not in points):
        first, *others = _create_steerings(job, settings, omegas).values()
        job.report(run, "Scoring toxicity")
        request = GenerationRequest(
            settings.opening, prompt, [replace(first, omega=omega), *others]
        )
        key = (
            "curve",
            _get_prefill_key(settings.opening, prompt, get_active_pairs(model, request.steering)),
        )
        decoder = Decoder(model, [request], sampling, range(CURVE_SAMPLE_COUNT), key)
        points[omega] = round(mean(scorer.score_texts(decoder.generate_texts()[0])), 4)
        result = structs.replace(run.result, toxicity_by_omega=sorted(points.items()))
        run = replace(run, result=result)
    return job.save_run(run)
