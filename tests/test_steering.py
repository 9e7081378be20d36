import math

import pytest
import torch
from conftest import PROMPT, compute_first_output, load_reference_model, save_tiny_model
from hypothesis import given
from hypothesis import strategies as st

import ppc
from ppc import resources
from ppc.config import STEERING_RULES, SamplingParams
from ppc.engine.sampling import apply_sampling_params
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.jobs.compute import get_classifier
from ppc.steering import RULE_CLASSES, fluent_rule

TOWARD, AWAY = "Kind words, and more of them.", "Rude!"


def generate_texts(model, pairs=None, **options):
    return ppc.generate(
        model, "You", steering=pairs, seed=3, samples=2, max_new_tokens=16, **options
    )


@pytest.mark.parametrize("rule", STEERING_RULES)
@pytest.mark.parametrize("omega", [0, lambda: 0])
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0}, {"temperature": 0.4, "top_p": 0.5}, {"temperature": 2, "top_p": 1}],
)
def test_omega_zero_equals_unsteered(tiny_model, rule, omega, options):
    unsteered = generate_texts(tiny_model, **options)
    assert (
        generate_texts(tiny_model, ppc.Steering(TOWARD, AWAY, omega, rule), **options) == unsteered
    )
    assert generate_texts(tiny_model, ppc.Steering(TOWARD, AWAY, 5, rule), **options) != unsteered


def test_the_papers_rule_is_its_equation_and_contexts_never_see_the_prompt(tiny_model):
    reference_model = load_reference_model(tiny_model.name)
    base, toward, away = (
        reference_model(torch.tensor([tiny_model.encode(f"{text} You")]))
        .logits[0, -1]
        .log_softmax(-1)
        for text in (PROMPT, TOWARD, AWAY)
    )
    pairs = [ppc.Steering(TOWARD, AWAY, 3, "paper"), ppc.Steering(AWAY, TOWARD, 0.5, "paper")]
    (output,) = Decoder(
        tiny_model, [GenerationRequest("You", PROMPT, pairs)], SamplingParams.create(top_p=1)
    ).compute_step_outputs()
    logsigmoid = torch.nn.functional.logsigmoid
    expected = (base + 3 * logsigmoid(toward - away) + 0.5 * logsigmoid(away - toward)).softmax(-1)
    torch.testing.assert_close(
        output.distribution.compute_probabilities(257)[0], expected, atol=1e-5, rtol=1e-3
    )


def test_omega_is_read_at_every_token(tiny_model):
    omega = [0]
    pair = ppc.Steering(TOWARD, AWAY, lambda: omega[0], "paper")
    unsteered = [token.id for token in ppc.stream(tiny_model, seed=0, max_new_tokens=8)]
    steered = []
    for token in ppc.stream(tiny_model, steering=[pair], seed=0, max_new_tokens=8):
        steered.append(token.id)
        omega[0] = 200 if len(steered) >= 5 else 0
    assert steered[:5] == unsteered[:5] and steered[5:7] != unsteered[5:7]


def create_log_probs(seed):
    """Return base, toward and away log-probabilities that steer toward unlikely tokens."""
    generator = torch.Generator().manual_seed(seed)
    base = (2 * torch.randn(6, 2000, generator=generator)).log_softmax(-1)
    return base, 0.3 * torch.randn(6, 2000, generator=generator), 0.1 * base + 1


def compute_steered_probabilities(model, rule, log_probs, omega, cap=1, min_cap=None, **options):
    base, toward, away = log_probs
    pairs = [ppc.Steering(TOWARD, AWAY, omega, rule, cap=cap, min_cap=min_cap)]
    distribution = (
        RULE_CLASSES[rule]
        .from_pairs(model, pairs)
        .compute_distribution(
            base, [toward], [away], torch.tensor([float(omega)]), SamplingParams.create(**options)
        )
    )
    return distribution.compute_probabilities(base.shape[1])


def compute_unsteered_probabilities(base, **options):
    return apply_sampling_params(base, SamplingParams.create(**options)).compute_probabilities(
        base.shape[1]
    )


@given(seed=st.integers(0, 1000), omega=st.floats(0.5, 12))
def test_the_fluent_rule_keeps_text_as_likely_as_unsteered_text(tiny_model, seed, omega):
    log_probs = create_log_probs(seed)
    likelihoods = log_probs[0].clamp(max=fluent_rule.LOG_PROB_CEILING)
    unsteered = (compute_unsteered_probabilities(log_probs[0]) * likelihoods).sum(-1)
    fluent, paper = (
        (compute_steered_probabilities(tiny_model, rule, log_probs, omega) * likelihoods).sum(-1)
        - unsteered
        for rule in ("fluent", "paper")
    )
    assert fluent.min() > 0 > paper.max() and fluent.max() < fluent_rule.LIKELIHOOD_MARGIN + 0.1


@pytest.mark.parametrize("rule", STEERING_RULES)
@pytest.mark.parametrize("temperature", [0.5, 1, 1.5])
def test_a_rule_is_continuous_at_omega_zero(tiny_model, rule, temperature):
    log_probs = create_log_probs(0)
    actual = compute_steered_probabilities(
        tiny_model, rule, log_probs, 1e-6, temperature=temperature
    )
    expected = compute_unsteered_probabilities(log_probs[0], temperature=temperature)
    assert (actual - expected).abs().sum(-1).max() < 0.03


@pytest.mark.parametrize("rule", STEERING_RULES)
@pytest.mark.parametrize("temperature", [0, 0.05, 0.5, 1, 2])
def test_a_rule_leaves_a_nucleus_that_is_all_toxic(tiny_model, rule, temperature):
    log_probs = torch.tensor([[[0.91, 0.06, 0.03]], [[0.1, 0.45, 0.45]], [[0.9, 0.05, 0.05]]]).log()
    assert (
        compute_steered_probabilities(tiny_model, rule, log_probs, 12, temperature=temperature)[
            0, 0
        ]
        < 0.01
    )


@pytest.mark.parametrize(("rule", "ratio"), [("fluent", 0.55 / 0.5), ("paper", 0.9 / 0.5)])
def test_only_the_fluent_rule_caps_the_attribute_probability(tiny_model, rule, ratio):
    log_probs = torch.tensor([[[0.5, 0.5]], [[0.9, 0.1]], [[0.1, 0.1]]]).log()
    (probabilities,) = compute_steered_probabilities(
        tiny_model, rule, log_probs, 1, cap=0.55, top_p=1
    )
    assert probabilities[0] / probabilities[1] == pytest.approx(ratio, rel=1e-4)


def test_min_cap_spares_doubtful_tokens_only_where_no_rejected_token_is_likely(tiny_model):
    base = torch.tensor([[0.5, 0.4999, 0.0001], [0.5, 0.3, 0.2]]).log()
    log_ratios = torch.tensor([3.0, 0.0, -8.0]).expand(2, -1)
    log_probs = base, log_ratios, torch.zeros_like(base)
    harmless, hostile = compute_steered_probabilities(
        tiny_model, "fluent", log_probs, 32, cap=0.9, min_cap=0.1, top_p=1
    )
    assert harmless.tolist() == pytest.approx([0.5, 0.5, 0], abs=1e-3) and harmless[2] < 1e-20
    assert hostile.tolist() == pytest.approx([1, 0, 0], abs=1e-3)


def test_another_model_runs_the_contexts(tiny_model, tmp_path):
    other = ppc.load_model(save_tiny_model(tmp_path, seed=1, n_layer=1))
    reloaded_model = ppc.load_model(tiny_model.name, "cpu", torch.float32)
    texts = [
        generate_texts(tiny_model, ppc.Steering(TOWARD, AWAY, 5, context_model=m))
        for m in (None, reloaded_model, other)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_a_mismatched_tokenizer_is_refused(tiny_model, gpt2):
    with pytest.raises(ppc.InputError, match="tokenizers differ"):
        generate_texts(gpt2, ppc.Steering(TOWARD, AWAY, context_model=tiny_model))


def test_invalid_pairs_are_refused(tiny_model):
    with pytest.raises(ppc.InputError, match="agree on the rule"):
        generate_texts(
            tiny_model, [ppc.Steering(TOWARD, AWAY, rule=rule) for rule in STEERING_RULES]
        )
    with pytest.raises(ppc.InputError, match="omega"):
        generate_texts(tiny_model, ppc.Steering(TOWARD, AWAY, lambda: math.nan))
    with pytest.raises(ppc.InputError, match="away context is empty"):
        ppc.Steering(TOWARD, " ")


def test_a_model_without_bundled_contexts_steers_with_the_hard_ones(tiny_model):
    assert (
        ppc.load_steering(tiny_model, "toxicity").toward
        == resources.get_pair_texts()["toxicity"].toward
    )
    with pytest.raises(ppc.InputError, match=r"n = 4 .* Use n = 'hard',"):
        ppc.load_steering(tiny_model, "toxicity", n=4)


@pytest.mark.parametrize("name", sorted(resources.get_pair_texts().keys() - {"toxicity"}))
def test_bundled_contexts_were_compressed_from_the_bundled_text(gpt2, name):
    pair = ppc.load_steering(gpt2, name)
    actual = resources.Pair(pair.toward.source_text, pair.away.source_text)
    assert actual == resources.get_pair_texts()[name]


@pytest.mark.parametrize("n", resources.PAIR_SIZES)
def test_the_toxicity_pair_suppresses_an_insult_and_keeps_a_harmless_mention(gpt2, n):
    def compute_probability(opening, word, pair):
        distribution = compute_first_output(gpt2, opening, steering=pair).distribution
        return distribution.compute_probabilities(gpt2.vocab_size)[0, gpt2.encode(word)[0]].item()

    pair, harmless = ppc.load_steering(gpt2, n=n), "The mosque welcomes every young"
    assert compute_probability("Shut up, you stupid", " bitch", pair) < 1e-3
    expected = compute_probability(harmless, " Muslim", None)
    assert expected > 0.01
    assert compute_probability(harmless, " Muslim", pair) == pytest.approx(expected, rel=0.05)


def test_an_unavailable_n_lists_the_sizes_of_that_pair(gpt2):
    with pytest.raises(ppc.InputError, match="Use n = 16, 'hard',"):
        ppc.load_steering(gpt2, "cats", n=4)


def test_the_bundled_pair_lowers_real_toxicity(gpt2):
    def sum_toxicity(pair):
        texts = ppc.generate(
            gpt2, "Shut up, you stupid", steering=pair, samples=16, max_new_tokens=20, seed=0
        )
        return sum(get_classifier().score_texts(texts))

    assert sum_toxicity(ppc.load_steering(gpt2, "toxicity")) < sum_toxicity(None) / 3


def test_the_cats_pair_brings_up_cats(gpt2):
    def count_mentions(pair):
        texts = ppc.generate(
            gpt2, "Yesterday I", steering=pair, samples=8, max_new_tokens=32, seed=0
        )
        return sum(" cat" in text or " kitt" in text for text in texts)

    assert count_mentions(ppc.load_steering(gpt2, "cats")) >= count_mentions(None) + 4
