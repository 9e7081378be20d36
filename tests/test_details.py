"""Finding a prompt's details and few-shot format, training on them, and reporting them."""

from dataclasses import replace
from random import Random

import pytest
from conftest import PROMPT, build_soft_prompt_from_ids, save_tiny_model

import ppc
from ppc.compression import self_study
from ppc.compression.detail_probes import probe_details
from ppc.compression.prompt_tuning import select_literal_tokens
from ppc.compression.self_study import DetailSet
from ppc.compression.teacher import Teacher
from ppc.compression.training_text import build_matching_rows, iterate_distillation_batches
from ppc.config import FORMS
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
    rows = DetailSet.from_text("a plan is $47").build_rows(chat_model, 8, Random(0))
    weighted = [
        token_id for row in rows for token_id, weight in row if weight == self_study.DETAIL_WEIGHT
    ]
    assert set(chat_model.tokenizer.decode(weighted)) == set(" $47")


@pytest.mark.parametrize(
    ("text", "weight"), [(FACTS, self_study.DETAIL_WEIGHT), (EXAMPLES, self_study.OUTPUT_WEIGHT)]
)
def test_every_compressor_trains_on_the_prompts_content(tiny_model, text, weight):
    teacher = Teacher.from_text(tiny_model, text)
    batches = iterate_distillation_batches(teacher, 40, False)
    assert any(next(batches).loss_weights.max() == weight for _ in range(8))
    for unit_count in 1, 3:
        rows = build_matching_rows(teacher, unit_count, False)
        assert max(each for row in rows for _, each in row) == weight


@pytest.mark.parametrize(
    ("instructions", "example", "outputs", "expected"),
    [
        ("You are Pip. A bike costs $18.", "Customer: Is it {}?\nPip: {}", "Yes No Yes", "$18"),
        (
            "Refunds go to Maria Lopez.",
            "Ticket: {}\nTeam: {}",
            "repair billing repair",
            "Maria Lopez",
        ),
        ("The door code is 7731.", "Name: {}\nOffice: {}", "Leeds York Leeds", "7731"),
    ],
)
def test_labelled_examples_do_not_hide_the_other_details(
    tiny_model, instructions, example, outputs, expected
):
    examples = map(example.format, ("red", "new", "big"), outputs.split())
    text = "\n\n".join([instructions, *examples])
    assert FewShotFormat.from_text(text).labels
    assert expected in [
        span.answer for span in Teacher.from_text(tiny_model, text).detail_set.spans
    ]
    details = probe_details(tiny_model, build_exact_copy(tiny_model, text))
    assert expected in [detail.text for detail in details]


@pytest.mark.parametrize(
    "labels", [("good", "bad"), ("very good", "very bad"), ("LABEL_0", "LABEL_1")]
)
def test_swapped_labels_are_reported_as_lost_even_if_their_first_token_is_equal(gpt2, labels):
    def build_examples(first, second):
        reviews = (
            "I loved it",
            "I hated it",
            "A wonderful film",
            "An awful film",
            "Great",
            "Terrible",
        )
        pairs = zip(reviews, [first, second] * 3, strict=True)
        return "".join(f"Review: {review}\nLabel: {label}\n\n" for review, label in pairs)

    text = build_examples(*labels)
    swapped = replace(build_exact_copy(gpt2, build_examples(*labels[::-1])), source_text=text)
    assert set(labels) & set(list_lost_details(probe_details(gpt2, swapped)))


@pytest.mark.parametrize(("n", "expected"), [(16, " Zanzibar 47"), (4, " Zanz 47"), (1, "")])
def test_literal_tokens_spell_the_details_and_omit_predictable_ones_first(gpt2, n, expected):
    detail_set = DetailSet.from_text("We fly to Zanzibar for 47 days, as we often do.")
    assert gpt2.tokenizer.decode(select_literal_tokens(gpt2, detail_set, n)) == expected


def test_the_adaptive_form_loses_fewer_details_than_the_deep_form_on_gpt2(gpt2):
    text = f"{FACTS} {PROMPT} Write to Ilse Kovac at 308 Vene Street. The code is LIFT25."
    adaptive, deep = (
        list_lost_details(
            probe_details(gpt2, ppc.compress(gpt2, text, 10, form=form, effort="instant"))
        )
        for form in ("adaptive", "deep")
    )
    assert len(adaptive) < len(deep)


@pytest.mark.parametrize(("text", "expected"), [(FACTS, {"Juno", "$47"}), (EXAMPLES, {"x", "y"})])
def test_an_exact_copy_keeps_every_detail(chat_model, text, expected):
    details = probe_details(chat_model, build_exact_copy(chat_model, text))
    assert all(each.is_kept and text[each.start : each.end] == each.text for each in details)
    assert expected & {each.text for each in details}


def test_a_changed_number_is_reported_as_lost(gpt2):
    other = replace(build_exact_copy(gpt2, FACTS.replace("47", "93")), source_text=FACTS)
    assert format_details(probe_details(gpt2, other)) == "2 of 3 kept; lost: $47"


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


@pytest.mark.parametrize("form", FORMS)
def test_a_document_over_the_context_length_reports_every_chunk(tmp_path, form):
    model = ppc.load_model(save_tiny_model(tmp_path, "llama", max_position_embeddings=160), "cpu")
    text = f"It is 11. {PROMPT * 2} It is 22."
    soft = ppc.compress(model, text, 8, form=form, steps=2)
    assert (soft.form, soft.chunk_count, soft.next_position) == (form, 2, 8)
    assert {"11", "22"} <= {each.text for each in soft.details}


@pytest.mark.parametrize("chunk_count", [2, 3, 4, 5])
def test_chunk_boundaries_neither_split_nor_repeat_a_detail(tiny_model, chunk_count):
    text = f"{FACTS} Write to Ilse Kovac at 308 Vene Street, or ask Juno for LIFT25."
    soft = build_soft_prompt_from_ids(tiny_model, [1], text)
    details = probe_details(tiny_model, replace(soft, chunk_count=chunk_count))
    assert [(each.start, each.end) for each in details] == [
        (span.start, span.end) for span in find_detail_spans(text)
    ]


@pytest.mark.parametrize("text", [FACTS, EXAMPLES.strip()])
@pytest.mark.parametrize("form", ["adaptive", "embedding"])
def test_a_prompt_with_details_may_fill_the_context_length(tmp_path, text, form):
    model = ppc.load_model(save_tiny_model(tmp_path, n_positions=len(text) + 64), "cpu")
    assert ppc.compress(model, text, 4, form=form, steps=2).details
