import os
from contextlib import contextmanager

import pytest
import torch
import transformers
from hypothesis import settings
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import ppc
from ppc.compression import fidelity
from ppc.config import SamplingParams
from ppc.engine import PackedKV, backend, cuda_graph, decode_cache, release_memory, run_forward
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.progress import observe
from ppc.prompting.prompt_context import PromptContext

settings.register_profile("ppc", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("ppc")
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

SAMPLE_COUNTS = fidelity.SAMPLE_COUNTS  # before `limit_fidelity_samples` shortens it
PROMPT = "The quick brown fox jumps over the lazy dog, again and again."
SIZES = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "initializer_range": 0.15}
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1536,
}
TEMPLATE = (
    "{% if messages[0].role != 'system' %}[system]Be nice.;{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}[assistant]"
)


def save_tiny_model(directory, family="gpt2", seed=0, chat=False, **changes):
    """A random-weight model whose tokens are single bytes, so that every accent is split."""
    if family == "gpt2":
        shape = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 1536}
    else:
        shape = LLAMA | {"pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **SIZES | shape | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if model.get_output_embeddings().bias is not None:  # transformers initializes it to 0
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    model.save_pretrained(directory)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    end = "<|endoftext|>"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=end, eos_token=end
    )
    tokenizer.chat_template = TEMPLATE if chat else None
    tokenizer.save_pretrained(directory)
    return str(directory)


def load_reference_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    ).requires_grad_(False)


def compute_kl(p, q):
    return (p.cpu().exp() * (p.cpu() - q.cpu())).sum(-1)


def compute_first_output(model, opening, prompt=None, steering=None):
    return Decoder(
        model, [GenerationRequest(opening, prompt, steering)], SamplingParams.create()
    ).compute_step_outputs()[0]


def compute_log_probs_after(model, prompt, token_ids):
    """Return [batch, tokens, vocab_size], for `token_ids` [batch, tokens] after any `prompt`."""
    prefix = PromptContext.from_prompt(model, prompt).prefix
    output = run_forward(model, prefix, model.embed_tokens(token_ids))
    return model.compute_log_probs(output.hidden_states)


@contextmanager
def record_updates(update_type):
    """Yield a list that receives each update of `update_type` that is passed to `checkpoint`."""
    updates = []
    with observe(lambda update: isinstance(update, update_type) and updates.append(update)):
        yield updates


def build_soft_prompt_from_ids(model, token_ids, text=""):
    return ppc.SoftPrompt.from_embeddings(model, text, model.embed_tokens(token_ids))


def build_adaptive_prompt(model, seed=0, max_length=40, text=PROMPT):
    """Random slots and biases, with an empty head, a head of `max_length`, and short ones."""
    generator = torch.Generator().manual_seed(seed)
    layer_count, kv_head_count, head_dim = model.cache_shape
    lengths = torch.randint(1, 9, (layer_count, kv_head_count), generator=generator)
    lengths[seed % 2, 0], lengths[seed % 3 % 2, 1] = 0, max_length
    keys, values = torch.randn(2, int(lengths.sum()), head_dim, generator=generator)
    packed = PackedKV(keys, values, torch.randn(len(keys), generator=generator), lengths)
    last_hidden = torch.randn(model.hidden_size, generator=generator)
    next_position = len(model.template_prefix_ids) + len(text)
    return ppc.SoftPrompt.from_packed_kv(model, text, packed, next_position, last_hidden)


def build_run(text="text", **files):
    from ppc.storage.records import CompressionResult, CompressionSettings, Run

    settings, result = CompressionSettings(text, 1, "embedding"), CompressionResult([(0, 0.5)])
    return Run("compression", "model", settings, result, "summary", files)


def pytest_collection_modifyitems(items):
    """Start the browser tests first, since they take one worker for most of the run."""
    items.sort(key=lambda item: not item.path.name.startswith("test_page"))


@pytest.fixture(scope="session")
def model_directories(tmp_path_factory):
    return {
        name + "-chat" * chat: save_tiny_model(tmp_path_factory.mktemp(name), name, chat=chat)
        for name in ("gpt2", "llama")
        for chat in (False, True)
    }


@pytest.fixture(scope="session", params=["gpt2-chat", "llama-chat"])
def chat_model(request, model_directories):
    return ppc.load_model(model_directories[request.param], "cpu", torch.float32)


@pytest.fixture(scope="session", params=["gpt2", "llama"])
def tiny_model(request, model_directories):
    return ppc.load_model(model_directories[request.param], "cpu", torch.float32)


@pytest.fixture(scope="session")
def gpt2():
    from ppc.jobs.compute import get_model

    return get_model("openai-community/gpt2")


@pytest.fixture(scope="session", autouse=True)
def limit_fidelity_samples():
    """Measure fidelity on 8 samples, since a random model can need all 256."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fidelity, "SAMPLE_COUNTS", SAMPLE_COUNTS[:1])
        yield


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PPC_DB", str(tmp_path / "history.db"))
    monkeypatch.delenv("PPC_MODEL", raising=False)


@pytest.fixture
def emulate_cuda(monkeypatch):
    """Return a function that enables padded shapes, reused buffers and dense kernels on the CPU."""

    def enable():
        for module in cuda_graph, decode_cache:
            monkeypatch.setattr(module, "is_capture_enabled", lambda _: True)
        monkeypatch.setattr(cuda_graph.CapturedStep, "run", lambda _, step: step())
        monkeypatch.setattr(decode_cache, "should_share_prefixes", lambda _, size: size > 60_000)
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))

    assert backend.find_columns_above(torch.zeros(1, 1), torch.zeros(1, 1)) is not None
    yield enable
    release_memory()


@pytest.fixture
def store():
    from ppc.storage.run_store import RunStore  # a GPU host has only the core's dependencies

    return RunStore()
