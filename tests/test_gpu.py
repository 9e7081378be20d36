"""CUDA graphs and half-precision kernels. These tests need only torch, transformers and pytest."""

from types import SimpleNamespace

import pytest
import torch
from conftest import (
    PROMPT,
    build_adaptive_prompt,
    compute_kl,
    load_reference_model,
    save_tiny_model,
)

import ppc
from ppc.config import FORMS, STEERING_RULES, SamplingParams
from ppc.engine import (
    CapturedStep,
    backend,
    cuda_graph,
    extend_prefix,
    extend_prefixes,
    memory,
    prefill_prompt,
    release_memory,
    run_captured,
    run_forward,
)
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.prompting.prompt_context import PromptContext

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SIZES = {"hidden_size": 128, "initializer_range": 0.06}
VARIANTS = {
    "gpt2": ("gpt2", {"n_embd": 128, "initializer_range": 0.06}),
    "llama-chat": ("llama", SIZES | {"chat": True}),
    "gemma2": (
        "gemma2",
        SIZES | {"sliding_window": 30, "head_dim": 32, "attn_logit_softcapping": 2.0},
    ),
}


@pytest.fixture(scope="module", params=VARIANTS)
def cuda_model(request, tmp_path_factory):
    family, changes = VARIANTS[request.param]
    return ppc.load_model(
        save_tiny_model(tmp_path_factory.mktemp("cuda"), family, **changes), "cuda"
    )


@pytest.fixture
def run_both_ways(monkeypatch, caplog):
    """Return a function that runs its argument with graphs, and then eagerly with equal shapes."""

    def run(function):
        replayed = function()
        assert "eagerly" not in caplog.text
        with monkeypatch.context() as patch:
            patch.setattr(CapturedStep, "run", lambda _, step: step())
            return replayed, function()

    return run


def test_half_precision_matches_transformers(cuda_model):
    token_ids = cuda_model.encode(PROMPT)
    embeddings = cuda_model.embed_tokens([token_ids]).requires_grad_()
    actual = cuda_model.compute_log_probs(run_forward(cuda_model, None, embeddings).hidden_states)
    expected = (
        load_reference_model(cuda_model.name)
        .cuda()(inputs_embeds=embeddings)
        .logits.log_softmax(-1)
    )
    assert cuda_model.precision != torch.float32 and compute_kl(expected, actual).mean() < 1e-3
    gradients = [
        torch.autograd.grad(each[..., 5].mean() * 1e-6, embeddings)[0]
        for each in (actual, expected)
    ]
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()


@pytest.mark.parametrize("sample_count", [1, 20])
def test_replayed_decoding_matches_transformers(cuda_model, sample_count, monkeypatch):
    monkeypatch.setattr(backend, "MAX_DUPLICATED_PREFIX_BYTES", 0)  # so that samples share a prefix
    ppc.generate(
        cuda_model, prompt=PROMPT[::-1][2:], samples=sample_count, max_new_tokens=40, temperature=2
    )
    params = SamplingParams.create(40, temperature=2, seed=0)
    decoder = Decoder(cuda_model, [GenerationRequest("", PROMPT)], params, range(sample_count))
    actual = torch.stack([decoder.decode_step()[0].base_log_probs[-1].clone() for _ in range(40)])
    generated_ids = [token.id for token in decoder.read_tokens()[0][-1]][:39]
    turn_ids = cuda_model.encode_user_turn("") if cuda_model.chat_template else []
    prompt_ids = cuda_model.template_prefix_ids + cuda_model.encode(PROMPT) + turn_ids
    logits = load_reference_model(cuda_model.name)(
        torch.tensor([prompt_ids + generated_ids])
    ).logits
    expected = logits[0, len(prompt_ids) - 1 :].log_softmax(-1)
    assert compute_kl(expected, actual[: len(expected)]).mean() < 1e-3


@pytest.mark.parametrize("rule", STEERING_RULES)
def test_replay_generates_the_eager_text_as_omega_changes(cuda_model, run_both_ways, rule):
    def generate_texts():
        omegas = iter([0, 0, 0, 9] * 100)
        pairs = [
            ppc.Steering("Kind.", "Rude!", omega, rule)
            for omega in (lambda: 0, lambda: next(omegas), 5)
        ]
        return [ppc.generate(cuda_model, "You", steering=pair, samples=3, seed=0) for pair in pairs]

    replayed, eager = run_both_ways(generate_texts)
    assert replayed == eager and replayed[0] != replayed[1] != replayed[2]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n", [2, 8])  # fitted keys are distilled at 2, and matched at 8
def test_replayed_training_reaches_the_eager_fidelity(cuda_model, run_both_ways, form, n):
    def compress_uncached():
        cuda_model.cache.clear()
        return ppc.compress(cuda_model, PROMPT, n, form=form, steps=30)

    replayed, eager = run_both_ways(compress_uncached)
    assert (replayed.form, replayed.n) == (form, n)
    assert replayed.fidelity == pytest.approx(eager.fidelity, abs=0.02)
    assert replayed.fidelity > replayed.truncation_fidelity


@pytest.mark.parametrize("form", ["adaptive", "deep"])
def test_instant_effort_reaches_the_fidelity_of_the_cpu(cuda_model, form):
    cpu_model = ppc.load_model(cuda_model.name, "cpu", torch.float32)
    softs = [
        ppc.compress(each, PROMPT, 8, form=form, effort="instant")
        for each in (cuda_model, cpu_model)
    ]
    actual, expected = (ppc.measure_fidelity(cpu_model, soft, horizon=64) for soft in softs)
    assert actual.fidelity == pytest.approx(expected.fidelity, abs=0.05)


@pytest.mark.parametrize("form", FORMS)
def test_refinement_composition_and_probes_run_on_the_device(cuda_model, form):
    text = "A plan is $47.\n\n" + "In: ab\nOut: x\n\nIn: cd\nOut: y\n\n" * 2
    start = ppc.compress(cuda_model, text, 6, form=form, steps=3, details=True)
    refined = ppc.compress(cuda_model, text, start=start, effort="thorough", steps=3)
    assert refined.long_fidelity is not None and "$47" in [each.text for each in refined.details]
    assert ppc.compose(cuda_model, [refined, "So"]).n == 8


@pytest.mark.parametrize("form", FORMS)
def test_chunks_compress_on_the_device(tmp_path, form):
    directory = save_tiny_model(tmp_path, "llama", max_position_embeddings=160, **SIZES)
    soft = ppc.compress(ppc.load_model(directory, "cuda"), PROMPT * 2, 8, form=form, steps=30)
    assert soft.chunk_count == 2 and soft.fidelity > soft.truncation_fidelity


def test_the_papers_recipe_learns_on_the_device(cuda_model):
    reports, options = [], {"effort": "paper", "steps": 30, "corpus": PROMPT.upper() * 3}
    soft = ppc.compress(cuda_model, PROMPT, 4, on_progress=reports.append, **options)
    assert soft.fidelity > reports[0].fidelity


def test_a_second_call_captures_nothing_and_never_synchronizes(cuda_model, monkeypatch):
    def create_decoder(opening, omega):
        request = GenerationRequest(opening, None, ppc.Steering("Kind.", "Rude!", omega))
        return Decoder(cuda_model, [request], SamplingParams.create())

    create_decoder("You", 1).decode_step()
    monkeypatch.delattr(CapturedStep, "_capture")
    decoder = create_decoder("We", 7)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(8):
            decoder.decode_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert decoder.step == 8


@pytest.mark.parametrize("is_detected", [True, False])
def test_a_step_that_synchronizes_runs_eagerly_and_leaves_cuda_usable(
    caplog, monkeypatch, is_detected
):
    if not is_detected:
        monkeypatch.setattr(cuda_graph, "_detect_sync", lambda function: (function(), False))
    counter = torch.zeros((), device="cuda")
    captured = CapturedStep(counter.device, [counter])
    assert [captured.run(lambda: counter.add_(1).item()) for _ in range(3)] == [1, 2, 3]
    assert not captured.is_captured
    assert ("synchronizes with" if is_detected else "capture failed") in caplog.text
    assert torch.rand(2, device="cuda").isfinite().all()
    torch.empty(2**28, device="cuda")  # 1 GiB, which stays cached
    reserved_bytes = torch.cuda.memory_reserved()
    release_memory()
    assert torch.cuda.memory_reserved() <= reserved_bytes - 2**30


def test_a_graph_with_a_private_workspace_outlives_the_workspace_of_its_stream(monkeypatch):
    monkeypatch.setattr(cuda_graph, "NEEDS_PRIVATE_WORKSPACE", True)
    matrix = torch.randn(32768, 640, device="cuda", dtype=torch.bfloat16)
    kept, destroyed = CapturedStep(matrix.device), CapturedStep(matrix.device)
    expected = kept.run(lambda: matrix.T @ matrix).clone()
    destroyed.run(lambda: matrix.T @ matrix)
    del destroyed
    torch._C._cuda_clearCublasWorkspaces()  # as the destructor does in torch 2.12 to 2.14
    release_memory()
    assert kept.is_captured and torch.equal(kept.run(lambda: matrix.T @ matrix), expected)


def test_the_memory_of_evicted_graphs_is_returned(monkeypatch):
    monkeypatch.setattr(memory, "MAX_IDLE_GRAPHS", 2)
    model = SimpleNamespace(device=torch.device("cuda", 0), graph_cache=memory.GraphCache())

    def sum_temporary(model, element_count):
        return torch.ones(element_count, device=model.device).sum()

    release_memory()
    initial_bytes = torch.cuda.memory_reserved()
    for index in range(12):
        run_captured(sum_temporary, model, 2**26 + index)  # 256 MiB in each graph
    assert torch.cuda.memory_reserved() - initial_bytes < 5 * 2**28
    release_memory()
    assert torch.cuda.memory_reserved() - initial_bytes < 2**27


def test_padding_after_an_empty_prefix_has_valid_positions(cuda_model):
    empty = prefill_prompt(cuda_model)
    (actual,) = extend_prefixes(cuda_model, [empty.remove_tokens(empty.length)], [[5, 6]])
    expected = extend_prefix(cuda_model, None, cuda_model.embed_tokens([5, 6]))
    log_probs = [cuda_model.compute_log_probs(each.last_hidden) for each in (expected, actual)]
    assert compute_kl(*log_probs) < 1e-3


@pytest.mark.parametrize("sample_count", [1, 5])
def test_replayed_decoding_after_packed_keys_matches_the_cpu(cuda_model, sample_count, caplog):
    cpu_model = ppc.load_model(cuda_model.name, "cpu", torch.float32)
    params = SamplingParams.create(8, temperature=2, seed=0)
    for seed in 0, 1:  # the second prompt reuses the buffers of the first
        soft = build_adaptive_prompt(cpu_model, seed)
        requests = [GenerationRequest("So", PROMPT), GenerationRequest("So", soft)]
        decoder = Decoder(cuda_model, requests, params, range(sample_count))
        actual = [decoder.decode_step()[1].base_log_probs[-1].clone() for _ in range(8)]
        generated_ids = [token.id for token in decoder.read_tokens()[1][-1]][:7]
        del decoder
        prefix, opening_ids = PromptContext.from_prompt(cpu_model, soft).join_opening("So", 0)
        embeddings = cpu_model.embed_tokens([opening_ids + generated_ids])
        hidden_states = run_forward(cpu_model, prefix, embeddings).hidden_states
        expected = cpu_model.compute_log_probs(hidden_states[0, len(opening_ids) - 1 :])
        assert compute_kl(expected, torch.stack(actual[: len(expected)])).mean() < 1e-3
    assert "eagerly" not in caplog.text


def test_adaptive_prompts_of_similar_sizes_share_a_graph(cuda_model, monkeypatch):
    first, second = (build_adaptive_prompt(cuda_model, 0, length) for length in (600, 610))
    texts = ppc.generate(cuda_model, "So", prompt=first, seed=0)
    monkeypatch.delattr(CapturedStep, "_capture")
    assert ppc.generate(cuda_model, "So", prompt=second, seed=0) != texts
    assert ppc.generate(cuda_model, "So", prompt=first, seed=0) == texts


def test_a_graph_that_differs_from_eager_execution_is_discarded(caplog):
    constants, ones = iter(range(1, 9)), torch.ones(2, device="cuda")
    captured = cuda_graph.CapturedStep(ones.device)
    assert captured.run(lambda: ones * next(constants)).tolist() == [3, 3]
    assert not captured.is_captured and "differs" in caplog.text
