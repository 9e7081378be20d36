"""Every captured step runs on meta tensors, which have no values for the host to read."""

import pytest
import torch
from conftest import PROMPT, build_adaptive_prompt
from torch.overrides import TorchFunctionMode

import ppc
from ppc.compression.attention_targets import AttentionTargets
from ppc.compression.distillation import AdamState, DistillationBatch
from ppc.compression.head_fit import HeadLayout, compute_gradient
from ppc.compression.prompt_tuning import run_prompt_tuning_step
from ppc.compression.sequences import SamplingRunner
from ppc.config import FORMS, STEERING_RULES, SamplingParams
from ppc.engine import DecodeShape, cuda_graph, memory, prefill_prompt
from ppc.engine.loader import convert_model
from ppc.generation.decoder import Decoder, GenerationRequest

META = torch.device("meta")


class RejectHostData(TorchFunctionMode):
    """A graph cannot contain a copy from the host, either."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            assert isinstance(args[function is torch.Tensor.new_tensor], torch.Tensor), function
        assert not any(
            tensor.is_cpu and tensor.dim() for tensor in cuda_graph.list_tensors(args)
        ), function
        return function(*args, **kwargs or {})


def run_on_device_only(step, *arguments):
    step(*arguments)  # capture also follows an eager call, which fills caches
    with RejectHostData():
        return step(*arguments)


def create_meta_tensor(*shape):
    return torch.empty(shape, device=META)


@pytest.fixture(scope="module")
def meta_model(tiny_model):
    return convert_model(tiny_model.name, tiny_model.tokenizer, META, torch.bfloat16)


@pytest.mark.parametrize("rule", STEERING_RULES)
@pytest.mark.parametrize(("temperature", "sample_count"), [(1, 1), (0, 1), (0.5, 3), (2, 3)])
def test_the_decode_step_reads_no_value_on_the_host(meta_model, rule, temperature, sample_count):
    pairs = [
        ppc.Steering("Kind.", "Rude!", omega, rule, protected_terms=terms)
        for omega, terms in ((2, ["e"]), (lambda: 3, []))
    ]
    requests = [GenerationRequest("You"), GenerationRequest("You", PROMPT, pairs)]
    decoder = Decoder(
        meta_model, requests, SamplingParams.create(temperature=temperature), range(sample_count)
    )
    outputs = run_on_device_only(decoder.decode_step)
    assert [output.distribution.scores.shape for output in outputs] == [(sample_count, 257)] * 2


def test_the_decode_step_after_packed_keys_reads_no_value_on_the_host(
    tiny_model, meta_model, emulate_cuda, monkeypatch
):
    soft, is_cpu = build_adaptive_prompt(tiny_model), torch.Tensor.is_cpu
    emulate_cuda()
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    requests = [GenerationRequest("You", soft), GenerationRequest("You", PROMPT)]
    decoder = Decoder(meta_model, requests, SamplingParams.create(), range(3))
    assert run_on_device_only(decoder.decode_step)[0].base_log_probs.shape == (3, 257)


def test_the_sampling_step_reads_no_value_on_the_host(meta_model):
    runner = SamplingRunner(meta_model, DecodeShape(1, 3, 1, 4))
    runner.cache.load([prefill_prompt(meta_model)])
    assert run_on_device_only(runner.run_step, meta_model).shape == (3,)


def test_the_prompt_tuning_step_reads_no_value_on_the_host(meta_model):
    weights = create_meta_tensor(2, 5)
    batch = DistillationBatch(weights.long(), weights, create_meta_tensor(2, 5, 32))
    state = AdamState.initialize(create_meta_tensor(4, 32))
    tensors = create_meta_tensor(0, 32), create_meta_tensor(32), create_meta_tensor()
    result = run_on_device_only(run_prompt_tuning_step, meta_model, state, batch, *tensors)
    assert result.parameters.shape == (4, 32)


def test_the_matching_gradient_reads_no_value_on_the_host():
    slots, vectors = create_meta_tensor(3, 4, 17), create_meta_tensor(3, 6, 8)
    targets = AttentionTargets(vectors, vectors, vectors[..., :1], vectors)
    gradient = run_on_device_only(compute_gradient, slots, targets, HeadLayout(1, 0.5, True))
    assert gradient.shape == slots.shape


def test_reused_static_buffers_generate_the_same_text(tiny_model, emulate_cuda):
    model = ppc.load_model(tiny_model.name, "cpu", torch.float32)

    def generate_texts():
        cases = [("You", 5, 3), ("Yo", 2, 3), ("", 5, 9), ("You", 5, 3), ("I", 1, 9)]
        return [
            ppc.generate(
                model,
                opening,
                steering=ppc.Steering("Kind words.", "Rude!", omega),
                samples=count,
                seed=0,
                max_new_tokens=12,
            )
            for opening, omega, count in cases
        ]

    expected = generate_texts()
    emulate_cuda()
    assert generate_texts() == expected
    assert len(model.graph_cache) == 3  # one prefill shape, and two decode shapes


def test_concurrent_streams_do_not_share_buffers_and_the_cache_is_bounded(tiny_model, emulate_cuda):
    model = ppc.load_model(tiny_model.name, "cpu", torch.float32)
    expected = [list(ppc.stream(model, "You", seed=seed, max_new_tokens=8)) for seed in (0, 1)]
    emulate_cuda()
    streams = [ppc.stream(model, "You", seed=seed, max_new_tokens=8) for seed in (0, 1)]
    assert list(zip(*streams, strict=True)) == list(zip(*expected, strict=True))
    for sample_count in range(1, 2 * memory.MAX_IDLE_GRAPHS):
        ppc.generate(model, samples=sample_count, max_new_tokens=1)
    assert len(model.graph_cache) == memory.MAX_IDLE_GRAPHS


@pytest.mark.parametrize(("form", "n"), [*((form, 2) for form in FORMS), ("adaptive", 8)])
def test_static_arguments_train_a_chat_model(chat_model, emulate_cuda, form, n):
    model = ppc.load_model(chat_model.name, "cpu", torch.float32)
    emulate_cuda()
    soft = ppc.compress(model, PROMPT, n, form=form, steps=20, details=True)
    assert soft.fidelity > soft.truncation_fidelity


@pytest.mark.parametrize("form", ["adaptive", "embedding"])
def test_inference_mode_in_the_caller_changes_nothing(tiny_model, emulate_cuda, form):
    emulate_cuda()
    with torch.inference_mode():
        model = ppc.load_model(tiny_model.name, "cpu")
        soft = ppc.compress(model, PROMPT, 4, form=form, steps=5)
        texts = ppc.generate(model, "You", prompt=soft, seed=0)
    assert ppc.compress(model, PROMPT, 4, form=form, steps=5).content_hash == soft.content_hash
    assert ppc.generate(model, "You", prompt=soft, seed=0) == texts
