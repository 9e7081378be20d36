"""Attention matching with a budget for each head: its results, its budgets and its gradient."""

import pytest
import torch
from conftest import PROMPT, compute_first_output, save_tiny_model
from hypothesis import given
from hypothesis import strategies as st

import ppc
from ppc.compression import attention_targets, head_fit
from ppc.compression.head_budgets import allocate_budgets, calibrate_gains
from ppc.compression.sequences import build_row
from ppc.compression.teacher import Teacher
from ppc.engine import run_forward

GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 4}
VARIANTS = {
    "window": ("mistral", {"sliding_window": 24}),  # shorter than PROMPT
    "softcap": ("gemma2", GEMMA | {"attn_logit_softcapping": 0.5}),
    "window-softcap-chat": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 2.0, "sliding_window": 40, "chat": True},
    ),
}


@pytest.fixture(scope="module", params=["gpt2", "llama-chat", *VARIANTS])
def model(request, model_directories, tmp_path_factory):
    if not (directory := model_directories.get(request.param)):
        family, changes = VARIANTS[request.param]
        directory = save_tiny_model(tmp_path_factory.mktemp(family), family, **changes)
    return ppc.load_model(directory, "cpu", torch.float32)


@pytest.mark.parametrize("n", [1, 2, 7, len(PROMPT) - 1])
def test_the_mean_head_length_is_exactly_n(model, n):
    soft = ppc.compress(model, PROMPT, n, effort="instant", steps=2)
    lengths = soft.tensors["lengths"]
    assert lengths.sum() == len(soft.tensors["keys"]) == n * lengths.numel()
    assert lengths.min() >= 1 and lengths.max() <= len(PROMPT)
    assert (len(lengths.unique()) > 1) == (n > 1)


def test_the_adaptive_form_beats_the_deep_form_and_truncation_at_equal_n(model):
    adaptive, deep = (
        ppc.measure_fidelity(
            model, ppc.compress(model, PROMPT, 6, form=form, effort="instant"), horizon=64
        )
        for form in ("adaptive", "deep")
    )
    assert adaptive.fidelity > deep.fidelity > deep.truncation_fidelity


def test_adaptive_contexts_steer_as_their_texts_do(tiny_model):
    texts = PROMPT, PROMPT.upper()
    pair = ppc.compress_pair(tiny_model, *texts, 8, form="adaptive", effort="instant")
    hard, soft = (
        compute_first_output(tiny_model, "So it goes", steering=ppc.Steering(*contexts))
        for contexts in (texts, pair)
    )
    expected, actual = (each.toward_log_probs[0] - each.away_log_probs[0] for each in (hard, soft))
    assert {each.form for each in pair} == {"adaptive"}
    assert torch.corrcoef(torch.stack([expected, actual]).flatten(1))[0, 1] > 0.9


def test_a_check_agrees_more_with_an_adaptive_prompt_than_with_truncation(tiny_model):
    soft = ppc.compress(tiny_model, PROMPT, effort="instant")
    agreement = ppc.check_prompt(tiny_model, soft, PROMPT.split(), max_new_tokens=2).agreement
    assert agreement["soft"] > max(agreement["truncated"], 0.6)


@given(
    seed=st.integers(0, 999),
    head_count=st.integers(1, 12),
    length=st.integers(2, 40),
    data=st.data(),
)
def test_budgets_total_n_for_each_head_and_take_the_largest_gains(seed, head_count, length, data):
    n = data.draw(st.integers(1, length))
    gains = torch.rand(head_count, length - 1, generator=torch.Generator().manual_seed(seed))
    gains = gains.round(decimals=1).sort(descending=True).values  # with ties
    budgets = allocate_budgets(gains, n)
    assert budgets.sum() == n * head_count and budgets.min() >= 1 and budgets.max() <= length
    is_selected = torch.arange(length - 1) < budgets[:, None] - 1
    expected = gains.flatten().sort(descending=True).values[: (n - 1) * head_count]
    assert torch.equal(gains[is_selected].sort(descending=True).values, expected)


@given(seed=st.integers(0, 999), length=st.integers(2, 80), has_zeros=st.booleans())
def test_calibrated_gains_descend_and_cover_the_measured_errors(seed, length, has_zeros):
    generator, sizes = (
        torch.Generator().manual_seed(seed),
        [size for size in (1, 4, 16, 64) if size < length],
    )
    gains, errors = (torch.rand(3, count, generator=generator) for count in (length, len(sizes)))
    gains[0] *= not has_zeros
    calibrated = calibrate_gains(gains, errors, sizes)
    assert calibrated.shape == (3, length - 1) and calibrated.isfinite().all()
    assert (calibrated > 0).all() and (calibrated.diff() <= 0).all()
    for size, error in zip(sizes, errors.T, strict=True):
        assert (calibrated[:, size - 1 :].sum(1) >= error - 1e-5).all()
    torch.testing.assert_close(calibrate_gains(gains * 8, errors * 2, sizes), calibrated * 2)


def test_gains_that_agree_with_the_errors_are_unchanged_by_calibration():
    gains = torch.rand(3, 20, generator=torch.Generator().manual_seed(0))
    ranked = gains.sort(descending=True).values
    errors = torch.stack([ranked[:, size:].sum(1) for size in (1, 4, 16)], 1)
    torch.testing.assert_close(calibrate_gains(gains, errors, [1, 4, 16]), ranked[:, 1:])


def record_random_rows(model):
    """Return the token ids [3, 49] of some rows, their teacher and their recording."""
    token_ids = torch.randint(256, (3, 49), generator=torch.Generator().manual_seed(0))
    teacher, rows = Teacher.from_text(model, PROMPT), list(map(build_row, token_ids.tolist()))
    return token_ids, teacher, attention_targets.record_attention(teacher, rows)


def test_recorded_queries_match_a_forward_pass_with_position_gaps(model):
    token_ids, teacher, recording = record_random_rows(model)
    offsets = attention_targets.spread_positions(
        token_ids[:, :-1], 256, teacher.create_random("positions")
    )
    assert offsets.diff().max() > 16 and offsets.max() < 256
    output = run_forward(model, teacher.prefix, model.embed_tokens(token_ids[:, :-1]), offsets)
    expected = output.queries[-1].unflatten(1, (model.cache_shape[1], -1))[:, -1].flatten(0, 2)
    distances = torch.cdist(
        recording.targets.queries[-1].double(), expected.double() * model.attention_layers[-1].scale
    )
    assert distances.amin(1).max() < 1e-4
    assert len(distances.argmin(1).unique()) > len(expected) / 2


@pytest.mark.parametrize("softcap", [None, 0.5])
@pytest.mark.parametrize("frozen_count", [0, 2])
def test_the_prompts_own_keys_have_no_error_and_the_matching_gradient_equals_autograd(
    tmp_path, softcap, frozen_count
):
    directory = save_tiny_model(tmp_path, "gemma2", attn_logit_softcapping=softcap, **GEMMA)
    _, teacher, recording = record_random_rows(ppc.load_model(directory, "cpu", torch.float32))
    keys, targets = teacher.prefix.keys.flatten(0, 1), recording.targets
    values = (
        teacher.prefix.values.flatten(0, 1) - recording.output_means
    ) / recording.output_scales
    exact = head_fit.join_slots(keys, values, torch.zeros(keys.shape[:2]))
    errors = head_fit.compute_outputs(exact, targets, softcap)[1] - targets.outputs
    assert errors.abs().max() < 1e-4
    slots = exact[:, :5].clone()
    slots[..., -1] = torch.tensor([0.5, -1, 2, 0, head_fit.PADDING_BIAS])
    actual = head_fit.compute_gradient(
        slots, targets, head_fit.HeadLayout(frozen_count, softcap, True)
    )
    errors = head_fit.compute_outputs(slots.requires_grad_(), targets, softcap)[1] - targets.outputs
    (expected,) = torch.autograd.grad(errors.square().sum() / 2, slots)
    expected[:, :frozen_count] = 0
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("has_biases", [False, True])
def test_merged_slots_draw_the_attention_of_their_clusters(has_biases):
    keys = torch.eye(8)[None, 1:3].repeat_interleave(torch.tensor([3, 17]), 1)
    queries = torch.randn(1, 256, 8, generator=torch.Generator().manual_seed(0))
    queries[..., 0] = 1  # a constant feature, on which a bias can be regressed
    zeros, gains = torch.zeros_like(queries), torch.eye(20)[[0]] + torch.eye(20)[[3]]
    targets = attention_targets.AttentionTargets(queries, zeros, zeros[..., :1], zeros)
    hard = head_fit.join_slots(keys, keys, torch.zeros(1, 20))
    merger = head_fit.SlotMerger(
        hard, gains, torch.ones(1, 20), targets, head_fit.HeadLayout(0, None, has_biases)
    )
    expected, actual = (
        head_fit.compute_outputs(slots, targets, None)[1]
        for slots in (hard, merger.merge(torch.tensor([2]), 3))
    )
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
