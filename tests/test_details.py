"""Finding a prompt's details and few-shot format, training on them, and reporting them."""

from dataclasses import replace
from random import Random

import pytest
import torch
from conftest import PROMPT, run_task, save_tiny_model
from ppc.compression.compressor import add_study, plan_stages
from ppc.compression.literal_tokens import select_literal_tokens
from ppc.compression.presets import EvaluationPreset, TrainingPreset

import ppc
from ppc.compression import attention_matching, create_compression_job, self_study
from ppc.compression.attention_targets import record_attention_targets
from ppc.compression.detail_probes import probe_details
from ppc.compression.teacher import Teacher
from ppc.config import FORMS, CompressionConfig
from ppc.engine import prefill_prompt
from ppc.prompting.details import Detail, find_detail_spans, format_details, list_lost_details
from ppc.prompting.few_shot import FewShotFormat

FACTS = "You are Juno. A plan is $47. Call 555-0142."
EXAMPLES = "In: ab\nOut: x\n\nIn: cd e\nOut: y\n\nIn: f\nOut: x\n\nIn: gh\nOut: y\n\n"


def build_exact_copy(model, text):
    return ppc.SoftPrompt.from_prefix_cache(
        model, text, prefill_prompt(model, model.encode_prompt(text))
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (FACTS, ["Juno", "$47", "555-0142"]),
        ("Refunds take 21 days, or 1,200.50 in May 17.", ["21 days", "1,200.50", "May 17"]),
        ("The Red Inn is open. Guests like the Red Inn, I think.", ["Red Inn"]),
        ("Mail a.b@c.org, or see https://c.org/a.", ["a.b@c.org", "https://c.org/a"]),
        ('Never offer a discount to them; say "no deal".', ["Never offer a discount", "no deal"]),
        ("Ada walked thirty-one miles. Ada rested often. Rest helps.", ["Ada", "thirty-one miles"]),
        ("1. Wash it.\n2. Dry it.", []),
        ("价格是47元。", ["47"]),
    ],
)
def test_details_are_names_numbers_addresses_quotations_and_rules(text, expected):
    assert [text[span.start : span.end] for span in find_detail_spans(text)] == expected


def test_the_report_names_the_lost_details():
    details = [Detail("Juno", 0, 4, True), Detail("$47", 5, 8, False)]
    assert format_details(details) == "1 of 2 kept; lost: $47"
    assert format_details(details * 14).endswith("$47 and 2 more")
    assert (format_details([]), format_details(None)) == ("none found", "not measured")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (EXAMPLES, "In: new\nOut:"),
        (EXAMPLES.rstrip(), "\n\nIn: new\nOut:"),
        (EXAMPLES + "In:", " new\nOut:"),
        ("Translate.\none => un\ntwo => deux\nsix => six\n", "new =>"),
    ],
)
def test_a_new_input_continues_the_examples(text, expected):
    few_shot = FewShotFormat.from_text(text)
    assert few_shot.format_input("new", False) == expected
    assert few_shot.format_input(f"{few_shot.input_prefix} new", False) == expected


@pytest.mark.parametrize("text", [PROMPT, "Name: Ann\nAge: 3\nCity: Rome", EXAMPLES + "Thanks."])
def test_other_text_is_not_few_shot(text):
    assert FewShotFormat.from_text(text) is None


def test_study_weights_exactly_the_details(chat_model):
    material = self_study.StudyMaterial.from_text("a plan is $47")
    (group,) = material.build_sequences(chat_model, 8, (), Random(0))
    is_detail = group.loss_weights[:, :-1] == self_study.DETAIL_WEIGHT
    assert set(chat_model.tokenizer.decode(group.token_ids[:, 1:][is_detail])) == set(" $47")


@pytest.mark.parametrize(
    ("form", "text", "weight"),
    [
        *((form, FACTS, self_study.DETAIL_WEIGHT) for form in FORMS),
        ("embedding", EXAMPLES, self_study.OUTPUT_WEIGHT),
    ],
)
def test_quick_effort_trains_on_the_prompts_content(tiny_model, form, text, weight):
    config = CompressionConfig.create(8, form)
    teacher = Teacher.from_text(tiny_model, text, config)
    preset = add_study(plan_stages(tiny_model, config), teacher.material)[-1].preset
    batches = run_task(teacher.get_distillation_batches(replace(preset, sampled_sequences=2)))
    assert preset.kl_steps and any(next(batches).teacher.loss_mask.max() == weight for _ in "abcd")


def test_fewer_details_get_fewer_study_steps(tiny_model):
    stages = plan_stages(tiny_model, CompressionConfig.create())
    texts = PROMPT, "It is 1.", FACTS, FACTS + " Or 1, 2, 3, 4, 5.", EXAMPLES
    materials = map(self_study.StudyMaterial.from_text, texts)
    presets = (add_study(stages, material)[-1].preset for material in materials)
    none, one, three, eight, few_shot = (preset.kl_steps for preset in presets)
    assert none < one < three < eight == few_shot


@pytest.mark.parametrize(("n", "expected"), [(16, " Zanzibar 47"), (4, " Zanz 47"), (1, "")])
def test_literal_tokens_spell_the_details_and_omit_predictable_ones_first(gpt2, n, expected):
    material = self_study.StudyMaterial.from_text("We fly to Zanzibar for 47 days, as we often do.")
    assert gpt2.tokenizer.decode(select_literal_tokens(gpt2, material, n)) == expected


def test_each_recorded_query_has_the_index_of_its_token(model_directories):
    model = ppc.load_model(model_directories["llama"], "cpu")  # two queries for each key
    groups = [torch.arange(1, 6).repeat_interleave(64).view(5, 64), torch.full((2, 20), 6)]
    prefix = prefill_prompt(model, model.encode(PROMPT))
    recorded = run_task(record_attention_targets(model, prefix, groups, 64, torch.Generator()))
    token_ids = torch.cat([ids.flatten() for ids in groups])[recorded.token_indices]
    outputs = recorded.targets.local_outputs[0]  # in layer 0, the value of the repeated token
    is_equal = torch.cdist(outputs, outputs) < 0.1
    assert torch.equal(is_equal, token_ids[:, None] == token_ids)


def test_refitting_restores_details_on_gpt2(gpt2):
    text = f"{FACTS} {PROMPT} Write to Ilse Kovac at 308 Vene Street. The code is LIFT25."
    teacher = Teacher.from_text(gpt2, text, CompressionConfig.create())
    start = ppc.compress(gpt2, text, 10, effort="instant")
    preset = TrainingPreset(EvaluationPreset(2), refit_steps=300, recorded_study_sequences=8)
    compressor = attention_matching.AttentionMatchingCompressor(teacher, 10, preset.with_study(1))
    refitted = compressor.build_soft_prompt(run_task(compressor.initialize_state(start, 1)))
    before, after = (list_lost_details(run_task(probe_details(gpt2, s))) for s in (start, refitted))
    assert len(after) < len(before)


@pytest.mark.parametrize(("text", "expected"), [(FACTS, {"Juno", "$47"}), (EXAMPLES, {"x", "y"})])
def test_an_exact_copy_keeps_every_detail(chat_model, text, expected):
    details = run_task(probe_details(chat_model, build_exact_copy(chat_model, text)))
    assert all(each.is_kept and text[each.start : each.end] == each.text for each in details)
    assert expected & {each.text for each in details}


def test_a_changed_number_is_reported_as_lost(gpt2):
    other = replace(build_exact_copy(gpt2, FACTS.replace("47", "93")), source_text=FACTS)
    assert format_details(run_task(probe_details(gpt2, other))) == "2 of 3 kept; lost: $47"


def test_the_report_survives_the_file_and_leaves_with_the_text(tiny_model):
    soft = ppc.compress(tiny_model, FACTS, 4, steps=2)
    assert [each.text for each in soft.details] == ["Juno", "$47", "555-0142"]
    assert ppc.SoftPrompt.from_bytes(soft.to_bytes()).details == soft.details
    measured = ppc.measure_fidelity(tiny_model, replace(soft, details=None), horizon=64)
    assert measured.details == soft.details
    assert b"details" not in soft.without_text().to_bytes()
    with pytest.raises(ppc.InputError, match="not a span"):
        ppc.SoftPrompt.from_bytes(replace(soft, source_text="Hi").to_bytes())


def test_smallest_names_the_details_that_it_loses(tiny_model, monkeypatch):
    monkeypatch.setattr("ppc.compression.detail_probes.MAX_LOG_PROB_LOSS", -100)
    with pytest.warns(UserWarning, match=r"lost: Juno, \$47"):
        ppc.smallest(tiny_model, FACTS, 0, effort="instant")


def test_a_deep_document_over_the_context_length_reports_every_chunk(tmp_path):
    model = ppc.load_model(save_tiny_model(tmp_path, "llama", max_position_embeddings=160), "cpu")
    soft = ppc.compress(model, f"It is 11. {PROMPT * 2} It is 22.", 8, form="deep", steps=2)
    assert (soft.form, soft.chunk_count, soft.next_position) == ("deep", 2, 8)
    assert {"11", "22"} <= {each.text for each in soft.details}


@pytest.mark.parametrize("text", [FACTS, EXAMPLES.strip()])
def test_a_prompt_with_details_may_fill_the_context_length(tmp_path, text):
    model = ppc.load_model(save_tiny_model(tmp_path, n_positions=len(text) + 64), "cpu")
    assert ppc.compress(model, text, 4, steps=2).details


@pytest.mark.parametrize(("max_loss", "is_repaired"), [(100, False), (-100, True)])
def test_the_deep_form_is_repaired_only_if_it_loses_details(
    model_directories, monkeypatch, max_loss, is_repaired
):
    repair = replace(attention_matching.PRESETS["quick"].repair, refit_steps=5, kl_steps=3)
    repair = replace(repair, evaluation=EvaluationPreset(2), sampled_sequences=2)
    preset = TrainingPreset(EvaluationPreset(2), matching_steps=5, repair=repair)
    monkeypatch.setitem(attention_matching.PRESETS, "quick", preset)
    monkeypatch.setattr("ppc.compression.detail_probes.MAX_LOG_PROB_LOSS", max_loss)
    model = ppc.load_model(model_directories["llama-chat"], "cpu")
    job = create_compression_job(model, FACTS, CompressionConfig.create(8, "deep"))
    last = list(job)[-1]
    assert last.step == last.steps == 5 + 3 * is_repaired
    assert job.result.fidelity == job.curve[-1][1] > job.result.truncation_fidelity


def test_a_repair_that_is_worse_than_the_start_is_tried_without_kl_steps(tiny_model, monkeypatch):
    refits, refit_worst_heads = [], attention_matching.refit_worst_heads

    def record_refit(*arguments):
        refits.append(arguments)
        return refit_worst_heads(*arguments)

    monkeypatch.setattr(attention_matching, "refit_worst_heads", record_refit)
    monkeypatch.setattr(attention_matching, "DISTILLATION_LEARNING_RATE", 100)
    monkeypatch.setattr("ppc.compression.detail_probes.MAX_LOG_PROB_LOSS", -100)
    start, reports = ppc.compress(tiny_model, FACTS, 8, effort="instant"), []
    soft = ppc.compress(tiny_model, FACTS, start=start, on_progress=reports.append)
    assert len(refits) == 2 and soft.fidelity >= reports[0].fidelity
