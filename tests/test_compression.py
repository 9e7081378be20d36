import math
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import pytest
import torch
from conftest import (
    PROMPT,
    build_soft_prompt_from_ids,
    compute_kl,
    load_reference_model,
    run_task,
    save_tiny_model,
)
from ppc.compression.attention_fit import compute_matching_gradient
from ppc.compression.compressor import get_compressor_class
from ppc.compression.dataset import compute_teacher_outputs
from safetensors import safe_open
from transformers import DynamicCache

import ppc
from ppc import resources
from ppc.compression import Sweep, create_compression_job
from ppc.compression.attention_targets import record_attention_targets
from ppc.compression.distillation import AdamState, DistillationBatch
from ppc.compression.prompt_tuning import PromptTuningCompressor, run_prompt_tuning_step
from ppc.compression.teacher import Teacher
from ppc.config import FORMS, CompressionConfig
from ppc.engine import prefill_prompt
from ppc.engine.cuda_graph import list_tensors
from ppc.prompting.prompt_context import PromptContext, TruncatedPrompt
from ppc.steering import bundled


@lru_cache(maxsize=1)
def sample_reference(model, text, sequence_count):
    """Return transformers' model, its samples, their log-probabilities and the no-prompt KL."""
    reference_model, generator = load_reference_model(model.name), torch.Generator().manual_seed(0)
    output = reference_model(torch.tensor([model.encode(text)]), logits_to_keep=1)
    cache, token_ids, log_probs = output.cache, [], [output.logits.expand(sequence_count, 1, -1)]
    cache.batch_repeat_interleave(sequence_count)
    for _ in range(64):
        token_ids.append(log_probs[-1][:, 0].softmax(-1).multinomial(1, generator=generator))
        log_probs.append(reference_model(token_ids[-1], cache=cache).logits.log_softmax(-1))
    token_ids, hard = torch.cat(token_ids, 1), torch.cat(log_probs[1:], 1)
    inputs = torch.nn.functional.pad(token_ids, (1, 0), value=model.bos_token_id)
    no_prompt = reference_model(inputs, logits_to_keep=64).logits.log_softmax(-1)
    return reference_model, token_ids, hard, compute_kl(hard, no_prompt).mean()


def compute_reference_fidelity(model, soft, path, sequence_count=24):
    """The definition, on transformers and the saved file, sharing no code with the engine."""
    reference_model, token_ids, hard, no_prompt_kl = sample_reference(
        model, soft.source_text, sequence_count
    )
    soft.save(path)
    with safe_open(path, "pt") as file:
        if soft.form == "embedding":
            prompt = file.get_tensor("embeddings").expand(sequence_count, -1, -1)
            inputs = torch.cat([prompt, reference_model.get_input_embeddings()(token_ids)], 1)
            output = reference_model(inputs_embeds=inputs, logits_to_keep=64)
        else:
            cache, start = DynamicCache(), int(file.metadata()["next_position"])
            for layer, kv in enumerate(zip(*map(file.get_tensor, ("keys", "values")), strict=True)):
                cache.update(*(tensor.expand(sequence_count, -1, -1, -1) for tensor in kv), layer)
            positions = torch.arange(start, start + 64)[None]
            mask = torch.ones(sequence_count, soft.n + 64)
            output = reference_model(
                token_ids, cache=cache, position_ids=positions, attention_mask=mask
            )
    return 1 - (compute_kl(hard, output.logits.log_softmax(-1)).mean() / no_prompt_kl).item()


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
    ("form", "steps", "min_fidelity"), [("embedding", 60, 0.8), ("deep", None, 0.93)]
)
def test_real_gpt2_keeps_most_of_a_prompt_and_its_first_token(
    gpt2, tmp_path, form, steps, min_fidelity
):
    text = resources.get_example_texts()["mars"]
    soft = ppc.compress(gpt2, text, 16, form=form, steps=steps)
    measured = compute_reference_fidelity(gpt2, soft, tmp_path / "soft", sequence_count=8)
    assert measured > min_fidelity and soft.fidelity == pytest.approx(measured, abs=0.05)
    hard, compressed, truncated = (
        gpt2.compute_log_probs(PromptContext.from_prompt(gpt2, prompt).prefix.last_hidden)
        for prompt in (text, soft, TruncatedPrompt(text, 16))
    )
    assert compute_kl(hard, compressed) < compute_kl(hard, truncated) / 2


@pytest.mark.parametrize("form", FORMS)
def test_a_compressor_meets_the_contract(tiny_model, form):
    config, compressor_class = (
        CompressionConfig.create(4, form, steps=3),
        get_compressor_class(form),
    )
    preset = compressor_class.get_preset(tiny_model, config)
    compressor = compressor_class(Teacher.from_text(tiny_model, PROMPT, config), 4, preset)
    baseline = compressor.build_baseline()
    options = {"seed": 0, "max_new_tokens": 8}
    assert ppc.generate(tiny_model, prompt=baseline, **options) == ppc.generate(
        tiny_model, prompt=PROMPT[-4:], **options
    )
    state = run_task(compressor.initialize_state(baseline, 0.4))
    for step in range(preset.step_count):
        previous, copies = state, [tensor.clone() for tensor in list_tensors(state)]
        state = compressor.run_step(state, step)
        assert all(map(torch.equal, list_tensors(previous), copies))
    soft = ppc.SoftPrompt.from_bytes(compressor.build_soft_prompt(state).to_bytes())
    soft.validate_model(tiny_model)
    assert (soft.n, soft.form, soft.source_text) == (4, baseline.form, PROMPT)
    assert (soft.next_position == 4) == compressor_class.supports_chunking(tiny_model)


def test_the_prompt_tuning_gradient_is_that_of_the_papers_loss(tiny_model):
    """Targets are aligned, the first token counts, and packed sequences are independent."""
    reference_model, token_ids = load_reference_model(tiny_model.name), torch.randint(256, (3, 9))
    prompt, embeddings = (
        tiny_model.embed_tokens(tiny_model.encode(PROMPT)),
        torch.randn(4, 32) * 0.2,
    )

    def compute_log_probs(prefix):
        inputs = torch.cat([prefix.expand(3, -1, -1), tiny_model.embed_tokens(token_ids)], 1)
        log_probs = reference_model(inputs_embeds=inputs).logits.log_softmax(-1)
        return torch.cat([log_probs[0, -10:-9], log_probs[:, -9:].flatten(0, 1)])

    loss = compute_kl(
        compute_log_probs(prompt), compute_log_probs(embeddings.requires_grad_())
    ).mean()
    prefix, state = prefill_prompt(tiny_model, prompt), AdamState.initialize(embeddings.detach())
    batch = DistillationBatch(compute_teacher_outputs(tiny_model, prefix, token_ids))
    state = run_prompt_tuning_step(
        tiny_model, state, batch, prompt[:0], prefix.last_hidden, torch.tensor(0.1), True
    )
    optimizer = torch.optim.Adam([embeddings], 0.1)
    loss.backward()
    optimizer.step()
    torch.testing.assert_close(state.first_moment, 0.1 * embeddings.grad, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(state.parameters, embeddings.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("softcap", [None, 0.5])
def test_the_prompts_own_keys_have_no_error_and_the_matching_gradient_equals_autograd(
    tmp_path, softcap
):
    changes = {"head_dim": 8, "query_pre_attn_scalar": 4, "attn_logit_softcapping": softcap}
    model = ppc.load_model(save_tiny_model(tmp_path, "gemma2", **changes), "cpu", torch.float32)
    prefix = prefill_prompt(model, model.encode(PROMPT))
    recorded = run_task(
        record_attention_targets(
            model, prefix, [torch.randint(256, (3, 40))], 256, torch.Generator()
        )
    )
    exact = torch.stack(
        [prefix.keys.flatten(0, 1), prefix.values.flatten(0, 1) / recorded.output_scales]
    )
    targets = recorded.targets
    weights = targets.compute_weights(targets.compute_scores(exact[0], softcap))
    assert targets.compute_errors(weights, exact[1]).abs().max() < 1e-4
    parameters = exact[:, :, :5].clone().requires_grad_()
    weights = targets.compute_weights(targets.compute_scores(parameters[0], softcap))
    squares = targets.compute_errors(weights, parameters[1]).square().sum(2)
    scales = squares.detach().mean(1, keepdim=True)
    (scales * (squares / scales + 0.1).sqrt()).sum().backward()
    actual = compute_matching_gradient(parameters.detach(), targets, softcap, 0.1)
    torch.testing.assert_close(actual, parameters.grad, atol=1e-4, rtol=1e-3)


def test_stopping_returns_the_best_evaluated_step_and_not_the_last(tiny_model, monkeypatch):
    run_step = PromptTuningCompressor.run_step

    def diverge_at_step_30(compressor, state, step):
        state = run_step(compressor, state, step)
        return replace(state, parameters=-state.parameters) if step == 30 else state

    monkeypatch.setattr(PromptTuningCompressor, "run_step", diverge_at_step_30)
    job = create_compression_job(tiny_model, PROMPT, CompressionConfig.create(4, steps=200))
    for progress in job:
        if progress.step == 30:
            job.stop()
    assert job.stopped_early and job.curve[-1][0] == 31
    assert job.result.fidelity > job.result.truncation_fidelity + 0.02


@pytest.mark.parametrize("operation", ["compress_pair", "smallest", "compose"])
def test_an_operation_without_a_corpus_refuses_the_papers_effort(tiny_model, operation):
    soft = build_soft_prompt_from_ids(tiny_model, [1], PROMPT)
    arguments = {"compress_pair": [PROMPT, PROMPT], "smallest": [PROMPT], "compose": [[soft, soft]]}
    options = {} if operation == "compose" else {"form": "embedding"}
    with pytest.raises(ppc.InputError, match="effort='paper' is not available"):
        getattr(ppc, operation)(tiny_model, *arguments[operation], effort="paper", **options)


def test_the_deep_form_frees_the_context_length_only_on_rotary_models(tiny_model):
    soft = ppc.compress(tiny_model, PROMPT, 8, form="deep", steps=5)
    assert soft.next_position == (8 if "llama" in tiny_model.name else len(PROMPT))


@pytest.mark.parametrize("form", FORMS)
def test_a_seed_repeats_its_soft_prompt(tiny_model, form):
    first, again, other = (
        ppc.compress(tiny_model, PROMPT, 4, form=form, steps=5, seed=seed) for seed in (1, 1, 2)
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


def test_progress_never_goes_backwards(tiny_model):
    done = [
        p.done
        for p in create_compression_job(
            tiny_model, PROMPT, CompressionConfig.create(2, "deep", steps=4)
        )
    ]
    assert all(a <= b + 1e-9 for a, b in pairwise(done)) and done[-1] == pytest.approx(1)


def test_an_embedding_is_never_worse_than_truncation(tiny_model):
    soft = ppc.compress(tiny_model, PROMPT, len(PROMPT) - 1, steps=2)
    assert soft.fidelity >= soft.truncation_fidelity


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
    assert soft.fidelity > reports[0].fidelity


def test_the_smallest_n_keeps_the_fidelity_and_one_less_does_not(tiny_model):
    sweep = Sweep(tiny_model, PROMPT, CompressionConfig.create(1, "deep", steps=30))
    list(sweep.iterate_search(0.97))
    best, fidelity = sweep.find_smallest(0.97), {soft.n: soft.fidelity for soft in sweep.results}
    assert fidelity[best.n] >= 0.97 > fidelity[best.n - 1]


def test_a_grid_evaluates_both_forms_on_the_same_samples(tiny_model):
    sweep = Sweep(tiny_model, PROMPT[:12], CompressionConfig.create(1, steps=3))
    list(sweep.iterate_grid())
    assert [(soft.form, soft.n) for soft in sweep.results] == [
        (f, n) for n in (1, 4) for f in FORMS
    ]
    assert sweep.results[0].truncation_fidelity == sweep.results[1].truncation_fidelity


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
    prefixes = [
        PromptContext.from_prompt(gpt2, each).prefix
        for each in (softs[0].source_text, None, softs[0], softs[-1])
    ]
    hard, *others = (
        gpt2.compute_log_probs(compute_teacher_outputs(gpt2, each, token_ids).hidden_states)
        for each in prefixes
    )
    no_prompt_kl, smallest_kl, largest_kl = (compute_kl(hard, other).mean() for other in others)
    assert no_prompt_kl > smallest_kl > 2 * largest_kl


def test_non_english_prompts_survive_the_file(tiny_model, tmp_path):
    text = "Crème brûlée, 東京の夜, 🙂🙂"
    build_soft_prompt_from_ids(tiny_model, [1], text).save(tmp_path / "soft")
    assert ppc.SoftPrompt.load(tmp_path / "soft").source_text == text
