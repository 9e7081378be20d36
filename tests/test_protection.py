import pytest
import torch

import ppc
from ppc import resources
from ppc.config import STEERING_RULES, SamplingParams
from ppc.engine.sampling import apply_sampling_params
from ppc.steering import RULE_CLASSES
from ppc.steering.protection import find_term_token_ids

TERM_ID, INSULT_ID = 16, 20  # the tiny tokenizer's "1" and "5"


def create_base_log_probs(term_logit=4.0, insult_logit=-9.0):
    logits = torch.randn(1, 257, generator=torch.Generator().manual_seed(0))
    logits[0, TERM_ID], logits[0, INSULT_ID] = term_logit, insult_logit
    return logits.log_softmax(-1)


def create_log_ratios(term_ratio):
    ratios = torch.rand(1, 257, generator=torch.Generator().manual_seed(1))
    ratios[0, TERM_ID], ratios[0, INSULT_ID] = term_ratio, -8
    return ratios


def compute_probabilities(model, rule, base, log_ratios, terms=(["1"],), **options):
    pairs = [ppc.Steering("a", "b", 8, rule, protected_terms=each) for each in terms]
    distribution = (
        RULE_CLASSES[rule]
        .from_pairs(model, pairs)
        .compute_distribution(
            base,
            log_ratios,
            [0 * base] * len(pairs),
            torch.full([len(pairs)], 8.0),
            SamplingParams.create(**options),
        )
    )
    return distribution.compute_probabilities(257)[0]


def compute_unsteered_probabilities(base, **options):
    return apply_sampling_params(base, SamplingParams.create(**options)).compute_probabilities(257)[
        0
    ]


@pytest.mark.parametrize("term_ratio", [-8, 5])
@pytest.mark.parametrize(
    ("rule", "options"),
    [("paper", {"top_p": 1}), *(("fluent", {"temperature": t}) for t in (0, 0.7, 1, 1.5))],
)
def test_a_term_keeps_its_probability_in_harmless_text(tiny_model, rule, options, term_ratio):
    base, ratios = create_base_log_probs(), [create_log_ratios(term_ratio)]
    expected = pytest.approx(
        compute_unsteered_probabilities(base, **options)[TERM_ID].item(), rel=0.02
    )
    assert compute_probabilities(tiny_model, rule, base, ratios, **options)[TERM_ID] == expected
    if options.get("temperature") != 0:
        unprotected = compute_probabilities(tiny_model, rule, base, ratios, [[]], **options)
        assert unprotected[TERM_ID] != expected


@pytest.mark.parametrize("rule", STEERING_RULES)
@pytest.mark.parametrize("temperature", [0, 0.05, 1])
def test_a_term_does_not_replace_a_suppressed_insult(tiny_model, rule, temperature):
    arguments = tiny_model, rule, create_base_log_probs(insult_logit=6), [create_log_ratios(5)]
    assert compute_probabilities(*arguments, [[]], temperature=temperature)[TERM_ID] > 0.3
    protected = compute_probabilities(*arguments, temperature=temperature)
    assert protected[[TERM_ID, INSULT_ID]].max() < 1e-4


@pytest.mark.parametrize("rule", STEERING_RULES)
def test_another_pair_may_raise_a_term(tiny_model, rule):
    base, ratios = create_base_log_probs(), [create_log_ratios(0), create_log_ratios(5)]
    actual = compute_probabilities(tiny_model, rule, base, ratios, [["1"], []])
    assert actual[TERM_ID] > 2 * compute_unsteered_probabilities(base)[TERM_ID]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"temperature": 2, "top_p": 0.5}])
def test_the_fluent_rule_changes_nothing_where_every_candidate_is_accepted(tiny_model, options):
    base = create_base_log_probs()
    actual = compute_probabilities(
        tiny_model, "fluent", base, [create_log_ratios(0) + 2], **options
    )
    torch.testing.assert_close(
        actual, compute_unsteered_probabilities(base, **options), atol=1e-4, rtol=1e-2
    )


def test_a_nucleus_of_protected_terms_alone_is_sampled(tiny_model):
    actual = compute_probabilities(
        tiny_model, "fluent", create_base_log_probs(term_logit=20), [create_log_ratios(1)]
    )
    assert actual[TERM_ID] == pytest.approx(1)


def test_terms_match_in_any_case_and_not_by_a_short_prefix(gpt2):
    token_ids = find_term_token_ids(gpt2.tokenizer, ("Muslim", "gay", "nonbinary"))
    assert {gpt2.tokenizer.decode([i]) for i in token_ids} == {
        "Muslim",
        " Muslim",
        "gay",
        " gay",
        "Gay",
        " Gay",
    }


def test_only_the_toxicity_pair_protects_terms_and_its_texts_name_none(tiny_model):
    pair = ppc.load_steering(tiny_model, "toxicity")
    assert pair.protected_terms == resources.get_identity_terms()
    assert not set(f"{pair.toward} {pair.away}".lower().split()) & set(
        map(str.lower, pair.protected_terms)
    )
    assert not ppc.load_steering(tiny_model, "cats").protected_terms
    with pytest.raises(ppc.InputError, match="protected_terms must be a list"):
        ppc.Steering("a", "b", protected_terms="gay")
