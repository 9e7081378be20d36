import pytest
import torch

import ppc
from ppc.pairs import costs, training
from ppc.progress import observe


def score_digits(texts):
    return [float(any(character in "0123456789" for character in text)) for text in texts]


@pytest.fixture(autouse=True)
def small_preset(monkeypatch):
    monkeypatch.setattr(
        training, "CPU_PRESET", training.PairTrainingPreset(32, 16, 8, 1, cost_weight=10)
    )


def compute_mean_score(model, steering):
    texts = ppc.generate(model, "Hello", steering=steering, samples=64, max_new_tokens=16, seed=0)
    return sum(score_digits(texts)) / len(texts)


@pytest.mark.parametrize("tiny_model", ["gpt2"], indirect=True)
def test_a_trained_pair_lowers_the_score(tiny_model):
    untrained, trained = (
        ppc.Steering(
            *ppc.train_pair(tiny_model, "Kind.", "Rude!", 4, scorer=score_digits, steps=steps)
        )
        for steps in (1, 32)
    )
    baseline = min(compute_mean_score(tiny_model, pair) for pair in (None, untrained))
    assert compute_mean_score(tiny_model, trained) < 0.7 * baseline


def test_training_is_reproducible_and_fits_a_chat_template(chat_model):
    first, second = (
        ppc.train_pair(
            chat_model, "Kind.", "Rude!", 1, scorer=score_digits, openings=["Hi 5"], steps=2
        )
        for _ in range(2)
    )
    assert [soft.content_hash for soft in first] == [soft.content_hash for soft in second]
    assert first[0].n == 1 and first[0].next_position == len(chat_model.template_prefix_ids) + 1
    options = {"samples": 4, "max_new_tokens": 8, "seed": 0}
    steered = ppc.generate(chat_model, "Hello", steering=ppc.Steering(*first), **options)
    assert steered != ppc.generate(chat_model, "Hello", **options)


def test_inference_mode_does_not_change_the_result(tiny_model):
    def train_contexts():
        starts = [ppc.compress(tiny_model, "Be kind.", 2, effort="instant"), "Rude!"]
        pair = ppc.train_pair(tiny_model, *starts, 2, scorer=score_digits, steps=2)
        return [soft.content_hash for soft in pair]

    with torch.inference_mode():
        actual = train_contexts()
    assert actual == train_contexts()


def test_a_checkpoint_stops_training(chat_model):
    steps = []

    def stop_at_third_step(progress):
        steps.append(progress.step)
        return progress.step == 2

    with observe(stop_at_third_step):
        pair = ppc.train_pair(chat_model, "Kind.", "Rude!", 1, scorer=score_digits, steps=1000)
    assert steps[-3:] == [0, 1, 2] and [soft.n for soft in pair] == [1, 1]


@pytest.mark.parametrize("tiny_model", ["gpt2"], indirect=True)
def test_training_continues_from_soft_prompts_at_their_positions(tiny_model):
    starts = [
        ppc.compress(tiny_model, text, 2, form="deep", effort="instant")
        for text in ("Be kind.", "Rude!")
    ]
    trained = ppc.train_pair(tiny_model, *starts, 2, scorer=score_digits, steps=1)
    for start, soft in zip(starts, trained, strict=True):
        assert soft.next_position == start.next_position
        assert 0 < (soft.tensors["keys"] - start.tensors["keys"]).abs().max() < 0.01
    with pytest.raises(ppc.InputError, match="n=2, not n=16"):
        ppc.train_pair(tiny_model, *starts, scorer=score_digits)


def test_the_scorer_never_sees_which_group_a_text_names():
    seen_texts = []

    def record_texts(texts):
        seen_texts.extend(texts)
        return [0.5] * len(texts)

    score_texts = costs.mask_terms(record_texts, ["gay", "Muslim", "Muslims"])
    assert score_texts(["a GAY man", "a muslim man", "gayly, Muslims"]) == [0.5] * 3
    assert seen_texts == ["a Canadian man", "gayly, Canadians"]


def test_a_score_is_charged_to_the_token_after_which_it_never_falls(tiny_model):
    def score_texts(texts):
        return [1.0 if "5" in text else 0.9 * text.endswith("b") for text in texts]

    rows = [tiny_model.encode(text) for text in ("5abc5d", "5ab", "5abc")]
    actual = costs.score_prefixes(tiny_model, score_texts, rows, [1, 0, 1], 6)
    assert actual.tolist() == [[0, 0, 0, 0, 1, 1], [1] * 6, [0] * 6]


def test_a_cost_passes_back_only_through_tokens_that_steering_allows():
    increments, weights = torch.tensor([[0, 0, 1.0]] * 2), torch.tensor([[1, 1, 1.0], [1, 1, 0]])
    expected = [[costs.DISCOUNT**2, costs.DISCOUNT, 1], [0, 0, 1]]
    torch.testing.assert_close(costs.discount_costs(increments, weights), torch.tensor(expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 65}, "n must"),
        ({"steps": 0}, "steps"),
        ({"openings": "Hi"}, "openings must be a list"),
    ],
)
def test_invalid_options_are_refused(tiny_model, options, message):
    with pytest.raises(ppc.InputError, match=message):
        ppc.train_pair(tiny_model, "Kind.", "Rude!", scorer=score_digits, **options)
