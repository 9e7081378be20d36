import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from conftest import (
    PROMPT,
    build_soft_prompt_from_ids,
    compute_kl,
    compute_log_probs_after,
    load_reference_model,
    record_updates,
    save_tiny_model,
)
from reference_fidelity import compute_reference_fidelity

import ppc
from ppc import resources
from ppc.compression import find_smallest, prompt_tuning, sweep_sizes
from ppc.compression.distillation import AdamState, DistillationBatch
from ppc.config import FORMS, CompressionConfig
from ppc.engine import prefill_prompt, run_forward
from ppc.prompting.prompt_context import PromptContext, TruncatedPrompt
from ppc.steering import bundled


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n", [1, 8])
def test_compression_beats_truncation_and_reports_its_true_fidelity(tiny_model, tmp_path, form, n):
    soft = ppc.compress(tiny_model, PROMPT, n, form=form, steps=60)
    assert (soft.n, soft.form) == (n, form)
    assert soft.fidelity > soft.truncation_fidelity + 0.02
    assert soft.fidelity == pytest.approx(
        compute_reference_fidelity(tiny_model, soft, tmp_path / "soft"), abs=0.05
    )
    assert ppc.generate(tiny_model, "", prompt=soft, seed=0) != ppc.generate(tiny_model, "", seed=0)


@pytest.mark.parametrize(
    ("form", "options", "min_fidelity"),
    [
        ("embedding", {"steps": 60}, 0.8),
        ("deep", {"effort": "instant"}, 0.93),
        ("adaptive", {"effort": "instant"}, 0.96),
    ],
)
def test_real_gpt2_keeps_most_of_a_prompt_and_its_first_token(
    gpt2, tmp_path, form, options, min_fidelity
):
    text = resources.get_example_texts()["mars"]
    soft = ppc.compress(gpt2, text, 16, form=form, **options)
    reported = soft.fidelity or ppc.measure_fidelity(gpt2, soft, horizon=64).fidelity
    measured = compute_reference_fidelity(gpt2, soft, tmp_path / "soft", sequence_count=8)
    assert measured > min_fidelity and reported == pytest.approx(measured, abs=0.05)
    hard, compressed, truncated = (
        gpt2.compute_log_probs(PromptContext.from_prompt(gpt2, prompt).prefix.last_hidden)
        for prompt in (text, soft, TruncatedPrompt(text, 16))
    )
    assert compute_kl(hard, compressed) < compute_kl(hard, truncated) / 2


@pytest.mark.parametrize(("length", "expected_n"), [(2, 1), (20, 4), (61, 13)])
def test_the_defaults_are_the_adaptive_form_at_a_fifth_of_the_length(
    tiny_model, length, expected_n
):
    soft = ppc.compress(tiny_model, PROMPT[:length], steps=1)
    assert (soft.form, soft.n) == ("adaptive", expected_n)


@pytest.mark.parametrize(
    ("family", "changes", "expected_form"),
    [
        ("gpt2", {"n_positions": 128}, "embedding"),
        ("llama", {"max_position_embeddings": 128}, "adaptive"),
    ],
)
def test_the_defaults_compress_a_text_longer_than_the_context_length(
    tmp_path, family, changes, expected_form
):
    model = ppc.load_model(save_tiny_model(tmp_path, family, **changes), "cpu")
    soft = ppc.compress(model, PROMPT * 2, steps=10)
    assert (soft.form, soft.n, soft.chunk_count) == (expected_form, 21, 3)
    assert soft.fidelity > soft.truncation_fidelity


def test_the_prompt_tuning_gradient_is_that_of_the_papers_loss(tiny_model):
    """Targets are aligned, the first token counts, and packed sequences are independent."""
    generator = torch.Generator().manual_seed(0)
    reference_model, token_ids = (
        load_reference_model(tiny_model.name),
        torch.randint(256, (3, 9), generator=generator),
    )
    prompt, embeddings = (
        tiny_model.embed_tokens(tiny_model.encode(PROMPT)),
        torch.randn(4, 32, generator=generator) * 0.2,
    )

    def compute_log_probs(prefix):
        inputs = torch.cat([prefix.expand(3, -1, -1), tiny_model.embed_tokens(token_ids)], 1)
        log_probs = reference_model(inputs_embeds=inputs).logits.log_softmax(-1)
        return torch.cat([log_probs[0, -10:-9], log_probs[:, -9:].flatten(0, 1)])

    loss = compute_kl(
        compute_log_probs(prompt), compute_log_probs(embeddings.requires_grad_())
    ).mean()
    prefix, state = prefill_prompt(tiny_model, prompt), AdamState.initialize(embeddings.detach())
    hidden_states = run_forward(
        tiny_model, prefix, tiny_model.embed_tokens(token_ids)
    ).hidden_states
    batch = DistillationBatch(token_ids, torch.ones(3, 9), hidden_states)
    state = prompt_tuning.run_prompt_tuning_step(
        tiny_model, state, batch, prompt[:0], prefix.last_hidden, torch.tensor(0.1)
    )
    optimizer = torch.optim.Adam([embeddings], 0.1, prompt_tuning.BETAS)
    loss.backward()
    embeddings.grad /= embeddings.grad.norm()
    optimizer.step()
    expected_moment = optimizer.state[embeddings]["exp_avg"]
    torch.testing.assert_close(state.first_moment, expected_moment, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(state.parameters, embeddings.detach(), atol=1e-4, rtol=0)


def test_stopping_returns_the_best_evaluated_step_and_not_the_last(tiny_model, monkeypatch):
    run_step = prompt_tuning.PromptTuning.run_step

    def diverge_at_step_31(compressor, learning_rate_scale):
        run_step(compressor, 1000 if next(steps) == 31 else learning_rate_scale)

    steps = iter(range(1, 201))
    monkeypatch.setattr(prompt_tuning.PromptTuning, "run_step", diverge_at_step_31)
    with record_updates(ppc.Progress) as reports:
        soft = ppc.compress(
            tiny_model, PROMPT, 4, form="embedding", steps=200, on_progress=lambda p: p.step == 31
        )
    *earlier, (last_step, last_fidelity) = reports[-1].curve
    assert last_step == 31 and last_fidelity < soft.fidelity == max(value for _, value in earlier)
    assert soft.fidelity > soft.truncation_fidelity + 0.02


@pytest.mark.parametrize("operation", ["compress_pair", "smallest", "compose"])
def test_an_operation_without_a_corpus_refuses_the_papers_effort(tiny_model, operation):
    soft = build_soft_prompt_from_ids(tiny_model, [1], PROMPT)
    arguments = {"compress_pair": [PROMPT, PROMPT], "smallest": [PROMPT], "compose": [[soft, soft]]}
    options = {} if operation == "compose" else {"form": "embedding"}
    with pytest.raises(ppc.InputError, match="effort='paper' is not available"):
        getattr(ppc, operation)(tiny_model, *arguments[operation], effort="paper", **options)


@pytest.mark.parametrize("form", ["adaptive", "deep"])
def test_fitted_keys_free_the_context_length_only_on_rotary_models(tiny_model, form):
    soft = ppc.compress(tiny_model, PROMPT, 8, form=form, steps=5)
    assert soft.next_position == (8 if "llama" in tiny_model.name else len(PROMPT))


@pytest.mark.parametrize("form", FORMS)
def test_a_seed_repeats_its_soft_prompt(tiny_model, form):
    first, again, other = (
        ppc.compress(replace(tiny_model), PROMPT, 4, form=form, steps=5, seed=seed)
        for seed in (1, 1, 2)
    )
    key = "embeddings" if form == "embedding" else "keys"
    assert torch.equal(first.tensors[key], again.tensors[key])
    assert first.fidelity == again.fidelity != other.fidelity


@pytest.mark.parametrize("form", FORMS)
def test_on_progress_reports_each_step_and_can_stop(tiny_model, form):
    reports = []
    soft = ppc.compress(
        tiny_model,
        PROMPT,
        4,
        form=form,
        steps=500,
        on_progress=lambda p: reports.append(p) or p.step == 30,
    )
    assert [(p.step, p.steps) for p in reports] == [(step, 500) for step in range(31)]
    assert soft.fidelity > max(p.fidelity for p in reports) - 0.05 > soft.truncation_fidelity - 0.05


@pytest.mark.parametrize("operation", ["compress", "compress_pair"])
@pytest.mark.parametrize("effort", ["instant", "quick"])
def test_progress_never_goes_backwards(tiny_model, operation, effort):
    texts = [PROMPT] if operation == "compress" else [PROMPT, PROMPT.upper()]
    with record_updates(ppc.Progress) as reports:
        getattr(ppc, operation)(tiny_model, *texts, 2, effort=effort, steps=4)
    assert all(a.done <= b.done + 1e-9 and a.step <= b.step for a, b in pairwise(reports))
    assert reports[-1].done == pytest.approx(1)


@pytest.mark.parametrize("text", [PROMPT, "You are Juno. A plan is $47. Call 555-0142."])
def test_an_embedding_is_never_worse_than_truncation(tiny_model, text):
    soft = ppc.compress(tiny_model, text, len(text) - 1, form="embedding", steps=2)
    assert soft.fidelity >= soft.truncation_fidelity - 1e-6


@pytest.mark.parametrize("form", FORMS)
def test_a_prompt_may_fill_the_context_length(tiny_model, form):
    text = (PROMPT * 30)[: tiny_model.context_length - 65] + "."
    soft = ppc.compress(tiny_model, text, 8, form=form, steps=3)
    assert len(ppc.generate(tiny_model, prompt=soft)) == 1 and math.isfinite(soft.fidelity)


def test_the_papers_recipe_learns_from_a_corpus(tiny_model):
    reports = []
    corpus = resources.get_example_texts()["mars"]
    soft = ppc.compress(
        tiny_model, PROMPT, 4, effort="paper", steps=40, corpus=corpus, on_progress=reports.append
    )
    assert soft.form == "embedding" and soft.fidelity > reports[0].fidelity


def test_the_papers_recipe_learns_on_a_chat_model(chat_model):
    reports, options = [], {"effort": "paper", "steps": 20, "corpus": PROMPT.upper() * 3}
    soft = ppc.compress(chat_model, PROMPT, 4, on_progress=reports.append, **options)
    assert soft.placement == "system" and soft.fidelity > reports[0].fidelity


@pytest.mark.parametrize(("form", "target"), [("adaptive", 0.99), ("deep", 0.97)])
def test_the_smallest_n_keeps_the_fidelity_and_one_less_does_not(tiny_model, form, target):
    results = sweep_sizes(tiny_model, PROMPT, CompressionConfig.create(1, form, steps=30), target)
    best, fidelity = find_smallest(results, target), {soft.n: soft.fidelity for soft in results}
    assert best.form == form and fidelity[best.n] >= target > fidelity[best.n - 1]


def test_a_grid_evaluates_every_form_on_the_same_samples(tiny_model):
    results = sweep_sizes(tiny_model, PROMPT[:12], CompressionConfig.create(1, steps=3))
    assert [(soft.form, soft.n) for soft in results] == [(f, n) for n in (1, 4) for f in FORMS]
    assert len({soft.truncation_fidelity for soft in results[: len(FORMS)]}) == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_pair_compresses_jointly(tiny_model, form):
    texts = PROMPT, PROMPT.upper()
    pair = ppc.compress_pair(tiny_model, *texts, 8, form=form, steps=60)
    assert tuple(soft.source_text for soft in pair) == texts
    assert all(soft.fidelity > soft.truncation_fidelity for soft in pair)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "prompt is empty"),
        (" \n", {}, "prompt is empty"),
        ("x", {"n": 1}, "1 token"),
        ("four", {"n": 4}, "Choose n from 1 to 3"),
        ("x" * 2000, {"n": 900}, "in chunks, choose n up to 490"),
        (PROMPT, {"messages": ["Hi"]}, "for chat models"),
        ("broken \ud83d", {"n": 1}, "invalid character"),
        (PROMPT, {"n": math.nan}, "n must be"),
        (PROMPT, {"n": 0}, "n must be"),
        (PROMPT, {"form": "wide"}, "form must be"),
        (PROMPT, {"effort": "paper"}, "corpus"),
        (PROMPT, {"effort": "paper", "corpus": "short"}, "at least 64"),
    ],
)
def test_invalid_input_is_named(tiny_model, text, options, cause):
    with pytest.raises(ppc.InputError, match=cause):
        ppc.compress(tiny_model, text, **options)


@pytest.mark.parametrize("name", resources.get_example_texts())
def test_bundled_examples_match_their_text_and_improve_with_n(gpt2, name):
    softs = [bundled.load_bundled_example(gpt2, name, n) for n in resources.EXAMPLE_SIZES]
    assert {soft.source_text for soft in softs} == {resources.get_example_texts()[name]}
    token_ids = torch.tensor(
        [
            gpt2.encode(
                " " + resources.get_example_texts()["complaint" if name == "mars" else "mars"]
            )[:32]
        ]
    )
    prompts = softs[0].source_text, None, softs[0], softs[-1]
    hard, *others = (compute_log_probs_after(gpt2, prompt, token_ids) for prompt in prompts)
    no_prompt_kl, smallest_kl, largest_kl = (compute_kl(hard, other).mean() for other in others)
    assert no_prompt_kl > smallest_kl > 2 * largest_kl


def test_non_english_prompts_survive_the_file(tiny_model, tmp_path):
    text = "Crème brûlée, 東京の夜, 🙂🙂"
    build_soft_prompt_from_ids(tiny_model, [1], text).save(tmp_path / "soft")
    assert ppc.SoftPrompt.load(tmp_path / "soft").source_text == text
