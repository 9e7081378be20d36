"""Fidelity, its interval, and the fidelities of the prompt's first and last tokens."""

import pytest
import torch
from conftest import (
    PROMPT,
    SAMPLE_COUNTS,
    build_soft_prompt_from_ids,
    compute_kl,
    record_updates,
    save_tiny_model,
)
from reference_fidelity import compute_file_log_probs, compute_text_log_probs

import ppc
from ppc.compression import fidelity
from ppc.compression.teacher import Teacher
from ppc.config import FORMS

GEMMA = {"head_dim": 8, "sliding_window": 30, "attn_logit_softcapping": 0.5}


@pytest.fixture(scope="module", params=["gpt2", "llama-chat", "gemma2"])
def model(request, model_directories, tmp_path_factory):
    directory = model_directories.get(request.param) or save_tiny_model(
        tmp_path_factory.mktemp("gemma2"), "gemma2", **GEMMA
    )
    return ppc.load_model(directory, "cpu", torch.float32)


def compute_reference_fidelities(model, path, n, sample_count, length):
    """Return those of the file, the last n tokens and the first n, on ppc's held-out samples."""
    teacher, totals = Teacher.from_text(model, PROMPT), torch.zeros(4)
    prompt_ids = model.encode(PROMPT)
    for batch in fidelity.get_held_out_batches(teacher, range(sample_count), length):
        hard, *students = (
            compute_text_log_probs(model, each, batch.token_ids)
            for each in (prompt_ids, prompt_ids[-n:], prompt_ids[:n], [])
        )
        students.insert(0, compute_file_log_probs(model, path, batch.token_ids))
        totals += (compute_kl(hard, torch.stack(students)) * batch.loss_weights).sum((1, 2))
    return (1 - totals[:3] / totals[3]).tolist()


@pytest.mark.parametrize("form", FORMS)
def test_measured_fidelities_match_transformers_and_survive_the_file(model, tmp_path, form):
    soft = ppc.measure_fidelity(model, ppc.compress(model, PROMPT, 4, form=form, steps=5))
    soft.save(path := tmp_path / "soft.safetensors")
    loaded = ppc.SoftPrompt.load(path)
    actual = [loaded.fidelity, loaded.truncation_fidelity, loaded.leading_fidelity]
    assert actual == pytest.approx(compute_reference_fidelities(model, path, 4, 8, 64), abs=1e-3)
    expected = compute_reference_fidelities(model, path, 4, fidelity.LONG_SAMPLE_COUNT, 256)[0]
    assert loaded.long_fidelity == pytest.approx(expected, abs=1e-3)


def test_sampling_ends_when_the_margin_is_3_points_or_at_the_limit(model_directories, monkeypatch):
    monkeypatch.setattr(fidelity, "SAMPLE_COUNTS", SAMPLE_COUNTS)
    model, round_counts = ppc.load_model(model_directories["llama"], "cpu", torch.float32), set()
    softs = [ppc.compress(model, PROMPT, n, effort="instant", steps=1) for n in (60, 4, 1)]
    for soft in *softs, build_soft_prompt_from_ids(model, [1], PROMPT):
        with record_updates(ppc.SoftPrompt) as updates:
            measured = ppc.measure_fidelity(model, soft, horizon=64)
        margins = dict.fromkeys(each.fidelity_margin for each in updates)
        *earlier, last = (margin for margin in margins if margin is not None)
        assert last == measured.fidelity_margin and all(margin > 0.03 for margin in earlier)
        assert last <= 0.03 or len(earlier) + 1 == len(SAMPLE_COUNTS)
        round_counts.add(len(earlier) + 1)
    assert round_counts > {1, len(SAMPLE_COUNTS)}


@pytest.mark.parametrize("sample_count", [8, 64])
def test_the_interval_covers_the_true_fidelity_of_skewed_samples(sample_count):
    generator, shape = torch.Generator().manual_seed(0), (400, sample_count)
    no_prompt_kls = torch.empty(shape).log_normal_(0, 0.5, generator=generator)
    ratios = torch.empty(shape).exponential_(generator=generator) / 10  # so fidelity is 0.9
    intervals = map(fidelity.compute_fidelity, ratios * no_prompt_kls, no_prompt_kls)
    coverage = sum(abs(value - 0.9) <= margin for value, margin in intervals) / len(ratios)
    assert 0.88 < coverage < 0.99
