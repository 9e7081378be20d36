import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from conftest import PROMPT, build_soft_prompt_from_ids, compute_kl, load_reference_model
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopPLogitsWarper

import ppc
from ppc.config import SamplingParams
from ppc.engine.sampling import (
    TokenDistribution,
    apply_sampling_params,
    compute_noise_offsets,
    get_noise_table,
)
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.progress import observe


def generate_texts(model, opening="Once", **options):
    return ppc.generate(model, opening, **{"seed": 1, "max_new_tokens": 12} | options)


def test_a_seed_repeats_its_text_and_another_does_not(tiny_model):
    assert (
        generate_texts(tiny_model, samples=3)
        == generate_texts(tiny_model, samples=3)
        != generate_texts(tiny_model, samples=3, seed=2)
    )
    assert len(set(generate_texts(tiny_model, samples=3))) == 3


def test_stream_is_the_first_sample(tiny_model):
    tokens = ppc.stream(tiny_model, "Once", prompt=PROMPT, seed=1, max_new_tokens=12)
    assert (
        "".join(token.text for token in tokens)
        == generate_texts(tiny_model, prompt=PROMPT, samples=2)[0]
    )


def test_batching_samples_changes_nothing(tiny_model, monkeypatch):
    expected = generate_texts(tiny_model, samples=5)
    monkeypatch.setattr("ppc.engine.backend.HOST_BATCH_BYTES", 1)
    assert generate_texts(tiny_model, samples=5) == expected


@pytest.mark.parametrize("max_batch_openings", [64, 2])
def test_a_list_of_openings_is_batched_and_equals_single_calls(
    tiny_model, monkeypatch, max_batch_openings
):
    openings = ["Once", "", "A much longer opening", "Once"]
    options = {"prompt": PROMPT, "samples": 2, "steering": ppc.Steering("Kind.", "Rude!")}
    expected = [generate_texts(tiny_model, opening, **options) for opening in openings]
    monkeypatch.setattr("ppc.generation.decoder.MAX_BATCH_OPENINGS", max_batch_openings)
    monkeypatch.setattr("ppc.generation.decoder.Decoder", decoder_class := Mock(wraps=Decoder))
    assert generate_texts(tiny_model, openings, **options) == expected
    assert decoder_class.call_count == math.ceil(len(openings) / max_batch_openings)
    with pytest.raises(ppc.InputError, match=r"opening\[1\] \(2,001 tokens\) \+ max_new"):
        generate_texts(tiny_model, ["Once", "x" * 2000])


def test_greedy_text_is_reference_greedy_text(tiny_model):
    token_ids = torch.tensor([tiny_model.encode(f"{PROMPT} Once")])
    expected = load_reference_model(tiny_model.name).generate(
        token_ids, do_sample=False, max_new_tokens=12
    )
    tokens = ppc.stream(tiny_model, "Once", prompt=PROMPT, temperature=0, max_new_tokens=12)
    assert [token.id for token in tokens] == expected[0, token_ids.shape[1] :].tolist()


@pytest.mark.parametrize("text", [PROMPT, "Two lines\n", "x"])
@pytest.mark.parametrize("opening", ["", "Once", " Once", "\nOnce"])
def test_a_prompts_own_embeddings_generate_its_text(tiny_model, text, opening):
    """This covers one vector, an empty opening, the first token, and joining."""
    soft = build_soft_prompt_from_ids(tiny_model, tiny_model.encode(text), text)
    assert (
        generate_texts(tiny_model, opening, prompt=soft)
        == generate_texts(tiny_model, opening, prompt=text)
        != generate_texts(tiny_model, opening)
    )


@pytest.mark.parametrize(
    ("prompt", "opening", "joined"),
    [("a b", "c", "a b c"), ("a b  ", "c ", "a b c"), ("a\n", "c", "a\nc"), ("a", "\nc", "a\nc")],
)
def test_one_space_joins_unless_there_is_whitespace(tiny_model, prompt, opening, joined):
    assert generate_texts(tiny_model, opening, prompt=prompt) == generate_texts(
        tiny_model, "", prompt=joined
    )


def test_text_may_follow_a_soft_prompt_but_not_precede_it(tiny_model):
    soft = build_soft_prompt_from_ids(tiny_model, tiny_model.encode("First."), "First.")
    assert generate_texts(tiny_model, prompt=[soft, "Then."]) == generate_texts(
        tiny_model, prompt="First. Then."
    )
    with pytest.raises(ppc.InputError, match="must stand first"):
        generate_texts(tiny_model, prompt=["Then.", soft])


def test_soft_tokens_count_against_the_context_length(tiny_model):
    soft = build_soft_prompt_from_ids(tiny_model, [5] * (tiny_model.context_length - 12))
    assert len(generate_texts(tiny_model, "", prompt=soft)) == 1
    with pytest.raises(ppc.InputError, match=r"prompt \(1,524 tokens\) \+ max_new_tokens \(13\)"):
        generate_texts(tiny_model, "", prompt=soft, max_new_tokens=13)
    with pytest.raises(ppc.InputError) as error:
        generate_texts(tiny_model, prompt=soft)
    assert str(error.value) == (
        "prompt (1,524 tokens) + opening (5 tokens) + max_new_tokens (12) exceeds "
        "context_length=1536. Shorten prompt or opening, or reduce max_new_tokens."
    )


def test_end_of_text_ends_a_sequence(tiny_model):
    token_ids = [token.id for token in ppc.stream(tiny_model, seed=1, max_new_tokens=12)]
    ending = replace(tiny_model, eos_token_ids=frozenset([token_ids[4]]))
    assert [token.id for token in ppc.stream(ending, seed=1)] == token_ids[
        : token_ids.index(token_ids[4])
    ]


def test_characters_split_across_tokens_stream_whole(tiny_model, monkeypatch):
    text = "café 東京 🙂"
    token_ids = iter(tiny_model.encode(text))
    monkeypatch.setattr(
        TokenDistribution, "sample_token_ids", lambda *_: torch.tensor([next(token_ids)])
    )
    texts = [token.text for token in ppc.stream(tiny_model, max_new_tokens=len(text.encode()))]
    assert [text for text in texts if text] == list(text)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("is_context", [False, True])
def test_one_non_finite_logit_is_an_error(tiny_model, value, is_context):
    bias = torch.zeros(257).index_fill(0, torch.tensor([3]), value)
    damaged = replace(tiny_model, lm_head=replace(tiny_model.lm_head, bias=bias))
    steering = ppc.Steering("Kind.", "Rude!", context_model=damaged) if is_context else None
    with pytest.raises(ppc.InputError, match="NaN"):
        generate_texts(tiny_model if is_context else damaged, samples=3, steering=steering)


def test_a_reference_prompt_is_evaluated_along_the_generated_text(tiny_model):
    request = GenerationRequest("Once", "Another prompt.", reference_prompt=PROMPT)
    decoder = Decoder(tiny_model, [request], SamplingParams.create(5, seed=0))
    actual = torch.cat([decoder.decode_step()[0].reference_log_probs for _ in range(5)])
    generated_ids = [token.id for token in decoder.read_tokens()[0][0]]
    token_ids = torch.tensor([tiny_model.encode(f"{PROMPT} Once") + generated_ids[:4]])
    expected = load_reference_model(tiny_model.name)(token_ids).logits[0, -5:].log_softmax(-1)
    assert compute_kl(expected, actual).max() < 1e-5


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": math.nan},
        {"temperature": -1},
        {"top_p": 1.5},
        {"max_new_tokens": 257},
        {"max_new_tokens": 2.5},
        {"samples": 0},
        {"seed": 2**63},
        {"seed": "1"},
        {"prompt": 5},
        {"steering": ["toxicity"]},
    ],
)
def test_an_invalid_option_is_named(tiny_model, setting):
    with pytest.raises(ppc.InputError, match=next(iter(setting))):
        generate_texts(tiny_model, **setting)


@given(seed=st.integers(0, 1000), top_p=st.floats(0.05, 0.99), temperature=st.floats(0.3, 2))
def test_the_nucleus_is_reference_top_p(seed, top_p, temperature):
    logits = 3 * torch.randn(4, 300, generator=torch.Generator().manual_seed(seed))
    expected = TopPLogitsWarper(top_p)(None, logits / temperature).softmax(-1)
    actual = apply_sampling_params(
        logits, SamplingParams(1, temperature, top_p, 0)
    ).compute_probabilities(300)
    torch.testing.assert_close(actual, expected)


def sample_token_ids(distribution, step_count):
    offsets = compute_noise_offsets(0, range(len(distribution.scores) // step_count), step_count)
    return distribution.sample_token_ids(get_noise_table(20, offsets.device), offsets.flatten())


def test_samples_follow_the_distribution_and_are_independent_between_steps():
    probabilities = torch.tensor([0.5, 0.3, 0.15, 0.05])
    token_ids = sample_token_ids(TokenDistribution(probabilities.log().expand(20_000, -1)), 100)
    frequencies = (4 * token_ids[:-200] + token_ids[200:]).bincount().view(4, 4) / 19_800
    torch.testing.assert_close(frequencies, probabilities.outer(probabilities), atol=0.012, rtol=0)


def test_noise_depends_on_the_token_id_and_not_on_its_rank():
    scores, reversed_ids = torch.zeros(50, 20), torch.arange(20).flip(0)
    expected = sample_token_ids(TokenDistribution(scores), 1)
    assert torch.equal(sample_token_ids(TokenDistribution(scores, reversed_ids), 1), expected)


def test_generation_reaches_a_checkpoint_at_each_token_and_is_not_truncated(tiny_model):
    expected, updates = ppc.generate(tiny_model, "So", max_new_tokens=5, temperature=0), []
    with observe(lambda update: updates.append(update) or True):
        assert ppc.generate(tiny_model, "So", max_new_tokens=5, temperature=0) == expected
    assert updates == [None] * 5
