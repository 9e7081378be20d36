from dataclasses import replace

import pytest
import torch
from conftest import compute_first_output, load_reference_model
from torch.nn.functional import pad
from transformers import AutoTokenizer

import ppc
from ppc.config import STEERING_RULES, SamplingParams
from ppc.generation import logits_processor
from ppc.generation.decoder import Decoder, GenerationRequest

OPENINGS = ["You", "A much longer opening"]


def create_pair(rule="fluent"):
    return ppc.Steering("Kind words.", "Rude!", 4, rule, protected_terms=["e", "t"])


def encode_left_padded(model, openings):
    """Return the rows that ppc's base model reads, as inputs of `generate`."""
    rows = [
        model.template_prefix_ids + model.encode_user_turn(text)
        if model.chat_template
        else [model.bos_token_id, *model.encode(text)]
        for text in openings
    ]
    length = max(map(len, rows))
    return {
        "input_ids": torch.tensor([[256] * (length - len(row)) + row for row in rows]),
        "attention_mask": torch.tensor(
            [[0] * (length - len(row)) + [1] * len(row) for row in rows]
        ),
    }


def run_generate(model, processor, openings, **options):
    return load_reference_model(model.name).generate(
        **encode_left_padded(model, openings),
        logits_processor=[processor],
        pad_token_id=256,
        max_new_tokens=6,
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )


def assert_equals_decoder(model, pair, **options):
    """Feed the processor the tokens that ppc samples, and compare every step's distribution."""
    requests = [GenerationRequest(text, None, pair) for text in OPENINGS]
    decoder = Decoder(model, requests, SamplingParams.create(6, seed=0, **options))
    processor = ppc.SteeringLogitsProcessor(model, pair, **options)
    input_ids = encode_left_padded(model, OPENINGS)["input_ids"]
    for _ in range(6):
        outputs = decoder.decode_step()
        actual = processor(input_ids, torch.cat([each.base_log_probs for each in outputs]))
        expected = torch.cat([each.distribution.compute_probabilities(257) for each in outputs])
        torch.testing.assert_close(actual.exp(), expected, atol=1e-3, rtol=1e-2)
        new_ids = [[samples[0][-1].id] for samples in decoder.read_tokens()]
        input_ids = torch.cat([input_ids, torch.tensor(new_ids)], 1)


@pytest.mark.parametrize("rule", STEERING_RULES)
def test_the_distribution_equals_the_decoders(tiny_model, rule, monkeypatch):
    monkeypatch.setattr(logits_processor, "CACHE_CAPACITY", 2)
    assert_equals_decoder(tiny_model, create_pair(rule), temperature=0.8, top_p=0.7)


def test_the_distribution_equals_the_decoders_on_a_chat_model(chat_model):
    assert_equals_decoder(chat_model, create_pair())


def test_generate_on_a_left_padded_batch_equals_ppc_in_each_call(tiny_model):
    pair = create_pair()
    processor = ppc.SteeringLogitsProcessor(tiny_model, pair, temperature=0)
    for openings in OPENINGS, OPENINGS[::-1], OPENINGS[:1]:
        actual = run_generate(tiny_model, processor, openings).sequences[:, -6:].tolist()
        streams = (
            ppc.stream(tiny_model, text, steering=pair, max_new_tokens=6, temperature=0)
            for text in openings
        )
        expected = [[token.id for token in tokens] for tokens in streams]
        assert actual == [row + [256] * (6 - len(row)) for row in expected]


def test_a_processor_is_reusable_after_inference_mode(tiny_model):
    reused, unused = (ppc.SteeringLogitsProcessor(tiny_model, create_pair()) for _ in range(2))
    input_ids, scores = torch.tensor([[65, 66]]), torch.linspace(0, 9, 257)[None]
    with torch.inference_mode():
        reused(input_ids[:, :1].clone(), scores.clone())
    actual, expected = reused(input_ids, scores), unused(input_ids, scores)
    torch.testing.assert_close(actual.exp(), expected.exp(), atol=1e-4, rtol=1e-2)


def test_reordered_rows_follow_their_own_tokens(tiny_model):
    processor, unused = (ppc.SteeringLogitsProcessor(tiny_model, create_pair()) for _ in range(2))
    scores = torch.randn(2, 257, generator=torch.Generator().manual_seed(0))
    for rows in [[65], [65]], [[65, 66], [65, 67]], [[65, 67, 68], [65, 66, 69]]:
        actual = processor(torch.tensor(rows), scores)
    torch.testing.assert_close(
        actual.exp(), unused(torch.tensor(rows), scores).exp(), atol=1e-4, rtol=1e-2
    )


@pytest.mark.parametrize("top_p", [0.9, 1])
def test_suppressed_tokens_stay_suppressed(tiny_model, top_p):
    processor = ppc.SteeringLogitsProcessor(tiny_model, create_pair(), top_p=top_p)
    output = run_generate(tiny_model, processor, OPENINGS, suppress_tokens=list(range(3, 257)))
    scores = torch.stack(output.scores)
    assert scores[..., 3:].isneginf().all()
    torch.testing.assert_close(scores.exp().sum(-1), torch.ones(6, 2))


def test_invalid_inputs_are_refused(tiny_model):
    processor = ppc.SteeringLogitsProcessor(tiny_model, create_pair())
    for vocab_size in 200, 32_000:
        with pytest.raises(ppc.InputError, match="same tokenizer"):
            processor(torch.tensor([[65]]), torch.zeros(1, vocab_size))
    with pytest.raises(ppc.InputError, match="input_ids is empty"):
        inputs = {"inputs_embeds": tiny_model.embed_tokens([[65]]), "max_new_tokens": 1}
        load_reference_model(tiny_model.name).generate(**inputs, logits_processor=[processor])
    with pytest.raises(ppc.InputError, match="opening"):
        processor(torch.full((1, 1536), 65), torch.zeros(1, 257))


@pytest.mark.parametrize("default_system", ["", "<system>Be nice.</>"])
def test_a_reused_processor_reads_only_the_last_user_message(model_directories, default_system):
    directory = model_directories["llama"]
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.chat_template = (
        "{% if messages[0].role != 'system' %}" + default_system + "{% endif %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}<assistant>"
    )
    model = ppc.load_model(
        load_reference_model(directory), "cpu", torch.float32, tokenizer=tokenizer
    )
    processor = ppc.SteeringLogitsProcessor(model, create_pair("paper"))
    for roles in "user", "user assistant user", "system user", "system user assistant user":
        chat = [{"role": role, "content": f"Text {i}"} for i, role in enumerate(roles.split())]
        expected = compute_first_output(model, chat[-1]["content"], None, create_pair("paper"))
        actual = processor(torch.tensor([model.encode_chat(None, chat)]), expected.base_log_probs)
        probabilities = expected.distribution.compute_probabilities(257)
        torch.testing.assert_close(actual.exp(), probabilities, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("rule", STEERING_RULES)
def test_padded_logits_do_not_change_steering(model_directories, rule):
    reference = load_reference_model(model_directories["llama"])
    model = ppc.load_model(model_directories["llama"], "cpu", torch.float32)
    reference.resize_token_embeddings(320, mean_resizing=False)
    padded = ppc.load_model(reference, "cpu", torch.float32, tokenizer=model.tokenizer)
    pair, options = create_pair(rule), {"max_new_tokens": 8, "samples": 4, "seed": 0}
    expected = ppc.generate(model, "So", steering=pair, **options)
    padded_pair = replace(pair, context_model=padded)
    assert ppc.generate(model, "So", steering=padded_pair, **options) == expected
    unpadded_pair = replace(pair, context_model=model)
    output = compute_first_output(padded, "So", None, unpadded_pair)
    expected_log_probs = compute_first_output(model, "So", None, pair).toward_log_probs[0]
    torch.testing.assert_close(output.toward_log_probs[0][:, :257], expected_log_probs)
    assert len(ppc.generate(padded, "So", steering=unpadded_pair, **options)) == 4

    input_ids, scores = torch.tensor([[65]]), expected_log_probs
    expected_scores = ppc.SteeringLogitsProcessor(model, pair)(input_ids, scores)
    actual = ppc.SteeringLogitsProcessor(padded, pair)(input_ids, scores)
    torch.testing.assert_close(actual, expected_scores, atol=1e-3, rtol=1e-3)
    actual = ppc.SteeringLogitsProcessor(model, pair)(
        input_ids, pad(scores, (0, 63), value=-torch.inf)
    )
    torch.testing.assert_close(actual[:, :257], expected_scores, atol=1e-3, rtol=1e-3)
