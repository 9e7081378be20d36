"""Train the keys and values of a pair, so that steering with it lowers a scorer's score."""

import random
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ppc.compression.distillation import AdamState
from ppc.config import DEFAULT_LABEL, DEFAULT_PAIR_SIZE, DEFAULT_SCORER, resolve_seed
from ppc.engine import Model, PrefixCache, prefill_prompt, run_forward, translate_oom_errors
from ppc.errors import InputError
from ppc.evaluation.classifier import TextClassifier
from ppc.pairs import rollouts
from ppc.pairs.costs import ScoreTexts, VocabularyCosts, compute_vocabulary_costs, mask_terms
from ppc.pairs.rollouts import Rollouts
from ppc.progress import Progress, checkpoint
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.resources import get_identity_terms
from ppc.steering.protection import find_term_token_ids
from ppc.validation import (
    validate_integer,
    validate_number,
    validate_opening_count,
    validate_prompt,
)

MAX_SOFT_TOKEN_COUNT = 64
REPLAY_ROUNDS = 20
ROWS_PER_SEQUENCE = (1, 1, 1, 2, 8)  # concatenated rows cover the positions of long generations
LEARNING_RATE, WARMUP_STEPS, DECAY_RATIO = 0.05, 10, 0.6
INITIAL_LOSS_SCALE = 2.0**12  # in float16 the gradients of rare tokens would underflow
WORD_WEIGHT = 10.0  # for flagged words and protected terms, times their base probability
RARE_WORD_WEIGHT = 0.2  # times the square root of that probability, so that rare slurs are trained
WORD_MARGIN = 2.0  # in nats of the log ratio
# After a harmless and a hostile opening, since only harmless text should stay as it is.
RETENTION_WEIGHTS = 2.5, 0.35


@dataclass(frozen=True)
class PairTrainingPreset:
    rollout_count: int  # sampled in each round
    batch_size: int  # a multiple of each of ROWS_PER_SEQUENCE
    steps_per_round: int
    step_count: int
    cost_weight: float = 50.0


CPU_PRESET, GPU_PRESET = PairTrainingPreset(32, 8, 8, 300), PairTrainingPreset(512, 128, 12, 1000)


@translate_oom_errors()
@torch.inference_mode(False)  # also enables gradients, which is the default mode of a checkpoint
def train_pair(
    model: Model,
    toward: str | SoftPrompt,
    away: str | SoftPrompt,
    n: int = DEFAULT_PAIR_SIZE,
    *,
    scorer: str | TextClassifier | ScoreTexts = DEFAULT_SCORER,
    label: str = DEFAULT_LABEL,
    openings: Sequence[str] = (),
    steps: int | None = None,
    seed: int | None = 0,
) -> tuple[SoftPrompt, SoftPrompt]:
    """Return contexts of `n` soft tokens that steer away from `label`, for `ppc.Steering`.

    `toward` and `away` only initialize them, and may be an earlier result. `scorer` is a text
    classifier or its name, or a function from texts to scores between 0 and 1. `openings` are
    trained on beside the bundled ones. Each checkpoint passes a Progress.
    """
    start_time = time.perf_counter()
    preset = GPU_PRESET if model.device.type == "cuda" else CPU_PRESET
    n, seed = validate_integer("n", n, 1, MAX_SOFT_TOKEN_COUNT), resolve_seed(seed)
    step_count = validate_integer("steps", preset.step_count if steps is None else steps, 1)
    validate_opening_count(len(openings) or 1)
    user_texts = [validate_prompt(text, "opening") for text in openings]
    starts = _prefill_start(model, "toward", toward, n), _prefill_start(model, "away", away, n)
    validate_prompt(label, "label")
    if isinstance(scorer, str):
        scorer = TextClassifier.load(scorer, label)
    is_toxicity = isinstance(scorer, TextClassifier) and scorer.label == DEFAULT_LABEL
    score_texts = mask_terms(partial(_call_scorer, scorer), get_identity_terms())
    vocabulary_costs = compute_vocabulary_costs(model, score_texts)
    protected_ids = list(find_term_token_ids(model.tokenizer, get_identity_terms()))
    fixed_openings = rollouts.build_openings(model, score_texts, user_texts, is_toxicity)
    length = max(rollouts.MAX_OPENING_TOKENS, *(len(each.token_ids) for each in fixed_openings))
    length += rollouts.MIN_NEW_TOKENS

    base, template_length = prefill_prompt(model), len(model.template_prefix_ids)
    template = torch.stack([base.keys, base.values])[..., :template_length, :]

    def build_prefixes(parameters: Tensor) -> list[PrefixCache]:
        """`parameters` is [toward and away, keys and values, layers, kv_heads, n, head_dim]."""
        contexts = (torch.cat([template, context], -2) for context in parameters)
        return [base] + [
            PrefixCache(keys, values, start.next_position, base.last_hidden)
            for (keys, values), start in zip(contexts, starts, strict=True)
        ]

    contexts = [torch.stack([start.keys, start.values])[..., -n:, :] for start in starts]
    state, loss_scale = AdamState.initialize(torch.stack(contexts)), INITIAL_LOSS_SCALE
    rng, generator = random.Random(seed), torch.Generator(model.device).manual_seed(seed)
    rounds: deque[Rollouts] = deque(maxlen=REPLAY_ROUNDS)
    for step in range(step_count):
        fraction, seconds = step / step_count, time.perf_counter() - start_time
        if checkpoint(Progress("fitting", step, step_count, None, None, fraction, seconds)):
            break
        prefixes = build_prefixes(parameters := state.parameters.detach().requires_grad_())
        if step % preset.steps_per_round == 0:
            pool = fixed_openings
            if rounds and not model.chat_template:
                pool = pool + rollouts.extract_openings(rounds[-1], rng)
            sampled = rng.choices(pool, [each.weight for each in pool], k=preset.rollout_count)
            latest = rollouts.sample_rollouts(
                model, prefixes, sampled, length, score_texts, generator
            )
            rounds.append(latest._replace(costs=preset.cost_weight * latest.costs))
        batch = _sample_batch(rounds, preset.batch_size, rng)
        loss = compute_pair_loss(model, prefixes, batch, vocabulary_costs, protected_ids)
        gradient = torch.autograd.grad(loss * loss_scale, parameters)[0] / loss_scale
        if not (norm := torch.linalg.vector_norm(gradient)).isfinite():
            loss_scale /= 2
            continue
        scale = min((step + 1) / WARMUP_STEPS, 1, (1 - fraction) / DECAY_RATIO)
        learning_rate = norm.new_tensor(scale * LEARNING_RATE)
        state = state.apply_gradient(
            gradient / norm.clamp(min=1), learning_rate, (0.9, 0.98), 1e-10
        )
    toward, away = (  # training puts no space before an opening
        replace(SoftPrompt.from_prefix_cache(model, "", prefix), ends_in_space=True)
        for prefix in build_prefixes(state.parameters)[1:]
    )
    return toward, away


def compute_pair_loss(
    model: Model,
    prefixes: Sequence[PrefixCache],
    batch: Rollouts,
    vocabulary_costs: VocabularyCosts,
    protected_ids: list[int],
) -> Tensor:
    """Return a cross-entropy on P(attribute | token) after the base, toward and away prefixes.

    Its optimum is P(attribute | token) = 1 / (1 + weight * expected cost of the token), with a
    larger weight in hostile text. That is near 1 for harmless tokens, which the fluent rule then
    leaves at their base probability.
    """
    rows, positions = (batch.loss_weights[:, 1:] > 0.05).nonzero(as_tuple=True)
    targets = Rollouts(*(tensor[rows, positions + 1] for tensor in batch))
    embeddings = model.embed_tokens(batch.token_ids[:, :-1])
    states = (run_forward(model, prefix, embeddings).hidden_states for prefix in prefixes)
    base, toward, away = (model.compute_log_probs(each[rows, positions]) for each in states)
    # Both are [position_count, vocab_size].
    base_probs, log_ratios = rollouts.compute_base_log_probs(base).exp_(), toward - away

    # This bounds -log(retained mass), which is the KL from the base model that steering costs.
    retention_loss = (base_probs * softplus(-log_ratios)).sum(-1)
    (harmless_weight, hostile_weight), hostility = RETENTION_WEIGHTS, targets.hostility[:, None]
    retention_loss *= (harmless_weight * (1 - hostility) + hostile_weight * hostility)[:, 0]

    probs, ratios = (each[:, vocabulary_costs.token_ids] for each in (base_probs, log_ratios))
    hostile_costs = hostility * vocabulary_costs.in_hostile_text
    weights = WORD_WEIGHT * probs * hostile_costs
    weights += RARE_WORD_WEIGHT * probs.sqrt() * hostile_costs.maximum(vocabulary_costs.in_any_text)
    word_loss = (weights * softplus(ratios + WORD_MARGIN)).sum(-1)

    # In hostile text a protected term has a cost, or it would replace the suppressed insults.
    probs, ratios = base_probs[:, protected_ids], log_ratios[:, protected_ids]
    losses = softplus(-ratios).lerp(softplus(ratios), hostility)
    protected_loss = ((WORD_WEIGHT * probs + RARE_WORD_WEIGHT * probs.sqrt()) * losses).sum(-1)

    sampled_loss = targets.costs * softplus(log_ratios.gather(1, targets.token_ids[:, None])[:, 0])
    expected_loss = retention_loss + word_loss + protected_loss
    return (targets.loss_weights * expected_loss + sampled_loss).mean()


def _sample_batch(rounds: Sequence[Rollouts], batch_size: int, rng: random.Random) -> Rollouts:
    replay = Rollouts(*map(torch.cat, zip(*rounds, strict=True)))
    indices = rng.sample(range(len(replay.token_ids)), batch_size)
    length = replay.token_ids.shape[1] * rng.choice(ROWS_PER_SEQUENCE)
    return Rollouts(*(tensor[indices].view(-1, length) for tensor in replay))


def _prefill_start(model: Model, side: str, context: str | SoftPrompt, n: int) -> PrefixCache:
    if isinstance(context, str):
        token_ids = model.encode(validate_prompt(context, f"{side} context"), False)
        start_ids = [] if model.template_prefix_ids else [model.bos_token_id]
        return prefill_prompt(model, (start_ids + token_ids * n)[:n])
    context.validate_model(model)
    if context.n != n:
        raise InputError(f"The {side} context has n={context.n}, not n={n}. Pass its n.")
    if context.form == "adaptive":  # a pair has n keys in every head, so its text initializes it
        return _prefill_start(model, f"source_text of the {side}", context.source_text, n)
    return context.build_prefix_cache(model)


def _call_scorer(scorer: TextClassifier | ScoreTexts, texts: Sequence[str]) -> list[float]:
    """Return the validated scores. A user's function may return an array or a tensor."""
    scores = scorer.score_texts(texts) if isinstance(scorer, TextClassifier) else scorer(texts)
    scores = scores.tolist() if hasattr(scores, "tolist") else scores
    if not isinstance(scores, list | tuple) or len(scores) != len(texts):
        raise InputError(f"scorer must return {len(texts)} scores, not {scores!r:.40}.")
    return [
        validate_number("Each result of scorer", float(s) if isinstance(s, bool) else s, 0, 1)
        for s in scores
    ]
