"""Instant effort, the teacher cache, refinement, and fidelity over the whole horizon."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from conftest import PROMPT, compute_kl, load_reference_model, run_task, save_tiny_model
from ppc.compression.augmentation import insert_prompt_spans, spread_positions
from ppc.compression.compressor import plan_stages
from ppc.compression.key_clustering import merge_keys
from ppc.compression.presets import EvaluationPreset

import ppc
from ppc import resources
from ppc.compression import attention_matching, create_compression_job, teacher
from ppc.compression.attention_targets import record_attention_targets
from ppc.compression.fidelity import Divergence, FidelityEvaluator
from ppc.compression.messages import read_generic_messages
from ppc.compression.prompt_tuning import PromptTuningCompressor
from ppc.compression.teacher import Teacher
from ppc.config import FORMS, CompressionConfig
from ppc.engine import prefill_prompt, run_forward


def create_teacher(model, text=PROMPT):
    return Teacher.from_text(model, text, CompressionConfig.create())


def check_instant_effort(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(teacher, "sample_continuations")
        soft = ppc.compress(replace(model), PROMPT, 8, effort="instant")
    assert (soft.form, soft.n, soft.fidelity, soft.long_fidelity) == ("deep", 8, None, None)
    measured = ppc.measure_fidelity(model, soft, horizon=64)
    assert measured.fidelity > measured.truncation_fidelity + 0.05
    assert measured.long_fidelity is None


def test_instant_effort_samples_nothing_and_beats_truncation(tiny_model, monkeypatch):
    check_instant_effort(tiny_model, monkeypatch)


def test_instant_effort_works_on_chat_models(chat_model, monkeypatch):
    check_instant_effort(chat_model, monkeypatch)


def compute_generic_kls(model, text, prefixes):
    """Return [prefixes, 256] KLs from the hard prompt `text`, along unrelated prose."""
    texts = resources.get_example_texts()
    embeddings = model.embed_tokens([model.encode(texts["lighthouse"] + texts["complaint"])[:256]])
    hard, *students = (
        model.compute_log_probs(run_forward(model, prefix, embeddings).hidden_states[0])
        for prefix in (prefill_prompt(model, model.encode(text)), *prefixes)
    )
    return torch.stack([compute_kl(hard, student) for student in students])


def test_instant_effort_on_gpt2_holds_over_256_tokens(gpt2):
    text = resources.get_example_texts()["mars"]
    soft = ppc.compress(gpt2, text, effort="instant")
    kls = compute_generic_kls(gpt2, text, [soft.build_prefix_cache(gpt2), prefill_prompt(gpt2)])
    assert kls[0, 128:].mean() < 0.3 * kls[1, 128:].mean()


def test_instant_effort_at_n_1_on_gpt2_beats_truncation(gpt2):
    text = resources.get_example_texts()["mars"]
    soft = ppc.compress(gpt2, text, 1, effort="instant")
    truncation = prefill_prompt(gpt2, gpt2.encode(text)[-1:])
    kls = compute_generic_kls(gpt2, text, [soft.build_prefix_cache(gpt2), truncation])
    assert soft.next_position == 1 and kls[0].mean() < kls[1].mean()


def test_instant_messages_are_never_held_out(chat_model):
    turns = run_task(create_teacher(chat_model)._get_turns(100, is_held_out=True))
    assert not any(
        chat_model.encode_user_turn(message) in turns for message in read_generic_messages()[0]
    )


def test_another_n_reuses_the_recording_and_gives_the_uncached_result(tiny_model, monkeypatch):
    expected = ppc.compress(replace(tiny_model), PROMPT, 5, effort="instant")
    ppc.compress(tiny_model, PROMPT, 8, effort="instant")
    monkeypatch.delattr(attention_matching, "record_attention_targets")
    assert ppc.compress(tiny_model, PROMPT, 5, effort="instant").to_bytes() == expected.to_bytes()
    for text, seed in (PROMPT + "!", 0), (PROMPT, 77):
        with pytest.raises(NameError):
            ppc.compress(tiny_model, text, 5, effort="instant", seed=seed)


def test_the_cache_does_not_keep_a_model_alive(tiny_model):
    model = replace(tiny_model)
    ppc.compress(model, PROMPT, 4, form="deep", steps=1)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_an_instant_search_measures_each_n(tiny_model):
    soft = ppc.smallest(tiny_model, PROMPT, 0.8, effort="instant")
    assert soft.form == "deep" and soft.fidelity >= 0.8


def test_a_pair_compresses_instantly(tiny_model):
    pair = ppc.compress_pair(tiny_model, PROMPT, PROMPT.upper(), 8, effort="instant")
    measured = [ppc.measure_fidelity(tiny_model, soft, horizon=64) for soft in pair]
    assert all(soft.fidelity > soft.truncation_fidelity for soft in measured)


def test_each_effort_continues_from_the_one_before(tiny_model):
    instant = ppc.compress(tiny_model, PROMPT, 8, effort="instant")
    continued = ppc.compress(tiny_model, PROMPT, start=instant)
    quick = ppc.compress(tiny_model, PROMPT, 8, form="deep")
    assert continued.to_bytes() == quick.to_bytes()
    assert quick.fidelity > ppc.measure_fidelity(tiny_model, instant, horizon=64).fidelity
    quick_stages, thorough_stages = (
        plan_stages(tiny_model, CompressionConfig.create(8, "deep", effort))
        for effort in ("quick", "thorough")
    )
    assert thorough_stages[:-1] == quick_stages


@pytest.mark.parametrize("form", FORMS)
def test_refinement_starts_at_the_given_soft_prompt(tiny_model, form):
    start, reports = ppc.compress(tiny_model, PROMPT, 4, form=form, steps=30), []
    refined = ppc.compress(
        tiny_model, PROMPT, steps=30, start=start.without_text(), on_progress=reports.append
    )
    assert (refined.form, refined.n, refined.source_text) == (form, 4, PROMPT)
    assert refined.fidelity >= reports[0].fidelity == pytest.approx(start.fidelity)


def test_refinement_returns_its_start_if_training_diverges(tiny_model, monkeypatch):
    start = ppc.compress(tiny_model, PROMPT, 4, steps=30)
    monkeypatch.setattr(
        PromptTuningCompressor, "run_step", lambda _, s, __: replace(s, parameters=-s.parameters)
    )
    assert ppc.compress(tiny_model, PROMPT, steps=1, start=start).to_bytes() == start.to_bytes()


def test_a_result_that_is_worse_only_over_256_tokens_is_rejected(tiny_model, monkeypatch):
    no_prompt, truncation, trained = Divergence(8, 9, 8), Divergence(4, 5, 4), Divergence(1, 6, 1)
    divergences = iter([no_prompt, truncation, trained])

    def evaluate(*_):
        yield 0
        return next(divergences)

    monkeypatch.setattr(FidelityEvaluator, "evaluate", evaluate)
    soft = ppc.compress(replace(tiny_model), PROMPT, 4, steps=2)
    assert torch.equal(
        soft.tensors["embeddings"], tiny_model.embed_tokens(tiny_model.encode(PROMPT)[-4:])
    )


@pytest.mark.parametrize(("form", "n"), [("embedding", 8), ("deep", 1)])
def test_distillation_covers_the_whole_horizon(tiny_model, form, n):
    preset = plan_stages(tiny_model, CompressionConfig.create(n, form, steps=5))[-1].preset
    batches = run_task(create_teacher(tiny_model).get_distillation_batches(preset))
    assert {next(batches).teacher.token_ids.shape[1] for _ in range(40)} == {64, 256}


def test_measured_fidelities_match_transformers_and_survive_the_file(tiny_model):
    soft = ppc.measure_fidelity(tiny_model, ppc.compress(tiny_model, PROMPT, 4, steps=20))
    evaluator = run_task(create_teacher(tiny_model).get_evaluator(EvaluationPreset(16, 3)))
    reference_model = load_reference_model(tiny_model.name)

    def compute_kls(outputs):
        def compute_log_probs(prefix):
            text = tiny_model.embed_tokens(outputs.token_ids)
            inputs = torch.cat([prefix.expand(len(text), -1, -1), text], 1)
            return reference_model(inputs_embeds=inputs).logits[:, len(prefix) :].log_softmax(-1)

        hard = compute_log_probs(tiny_model.embed_tokens(tiny_model.encode(PROMPT)))
        students = soft.tensors["embeddings"], tiny_model.embed_tokens([tiny_model.bos_token_id])
        return torch.stack([compute_kl(hard, compute_log_probs(each)).mean(0) for each in students])

    short = compute_kls(evaluator.short_outputs).sum(1)
    long = short + compute_kls(evaluator.long_outputs)[:, 64:256].sum(1)
    loaded = ppc.SoftPrompt.from_bytes(soft.to_bytes())
    assert loaded.fidelity == pytest.approx(float(1 - short[0] / short[1]), abs=1e-3)
    assert loaded.long_fidelity == pytest.approx(float(1 - long[0] / long[1]), abs=1e-3)


def test_the_256_token_figure_is_omitted_if_the_context_length_has_no_room(tiny_model):
    text = (PROMPT * 30)[: tiny_model.context_length - 101] + "."
    soft = ppc.measure_fidelity(tiny_model, ppc.compress(tiny_model, text, effort="instant"))
    assert soft.fidelity > 0 and soft.long_fidelity is None


@pytest.mark.parametrize("sliding_window", [24, 4096])
def test_recorded_outputs_match_a_forward_pass_with_position_gaps(tmp_path, sliding_window):
    path = save_tiny_model(tmp_path, "mistral", sliding_window=sliding_window)
    model, token_ids = ppc.load_model(path, "cpu", torch.float32), torch.randint(256, (3, 48))
    prefix, offsets = prefill_prompt(model, model.encode(PROMPT)), spread_positions(token_ids, 256)
    assert offsets[:, -1].tolist() == [47, 151, 255]
    recorded = run_task(
        record_attention_targets(model, prefix, [token_ids], 256, torch.Generator())
    )
    queries = run_forward(model, prefix, model.embed_tokens(token_ids), offsets).queries[-1]
    expected = queries[:, -2:].flatten(0, 2) * model.attention_layers[-1].scale
    torch.testing.assert_close(recorded.targets.queries[-1].sort(0)[0], expected.sort(0)[0])


def test_quotes_cover_the_prompt_and_leave_other_tokens_unchanged():
    token_ids, is_replaceable = torch.zeros(6, 64).long(), (torch.arange(64) >= 4).expand(6, -1)
    result = insert_prompt_spans(
        token_ids, is_replaceable, list(range(1, 61)), 0.5, torch.Generator()
    )
    assert not token_ids.any() and not result[:, :4].any()
    assert len(result.unique()) > 57 and 0.4 < result[:, 4:].bool().float().mean() < 0.6


def test_merged_keys_draw_the_attention_of_their_clusters():
    generator = torch.Generator().manual_seed(0)
    keys = torch.eye(8)[None, 1:3].repeat_interleave(torch.tensor([3, 17]), 1)
    queries = torch.randn(1, 256, 8, generator=generator).index_fill(2, torch.tensor(0), 1)
    merged_keys, merged_values = merge_keys(keys, keys, torch.ones(1, 20), queries, 2)
    expected, actual = queries @ keys.mT, queries @ merged_keys.mT
    torch.testing.assert_close(actual.logsumexp(2), expected.logsumexp(2), atol=0.05, rtol=0)
    torch.testing.assert_close(
        actual.softmax(2) @ merged_values, expected.softmax(2) @ keys, atol=0.01, rtol=0
    )


def test_stopping_instant_effort_returns_a_soft_prompt(tiny_model):
    job = create_compression_job(tiny_model, PROMPT, CompressionConfig.create(4, effort="instant"))
    for _ in job:
        job.stop()
    assert job.stopped_early and job.result.n == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": None, "effort": "instant", "form": "embedding"}, "cannot make form='embedding'"),
        ({"start": "soft.safetensors"}, "start must be a SoftPrompt"),
        ({"n": 5}, "start has form='deep' and n=4"),
        ({"form": "embedding"}, "start has form='deep'"),
        ({"effort": "instant"}, "cannot refine"),
    ],
)
def test_invalid_effort_or_start_is_named(tiny_model, options, cause):
    start = ppc.compress(tiny_model, PROMPT, 4, effort="instant")
    with pytest.raises(ppc.InputError, match=cause):
        ppc.compress(tiny_model, PROMPT, **{"start": start} | options)


def test_invalid_measurement_is_named(tiny_model):
    soft = ppc.compress(tiny_model, PROMPT, 4, effort="instant")
    for invalid, options, cause in (
        (soft.without_text(), {}, "source_text"),
        (soft, {"horizon": 100}, "horizon=100"),
        (replace(soft, chunk_count=2), {}, "2 chunks"),
        (replace(soft, model_fingerprint="other"), {}, "weights"),
    ):
        with pytest.raises(ppc.InputError, match=cause):
            ppc.measure_fidelity(tiny_model, invalid, **options)
