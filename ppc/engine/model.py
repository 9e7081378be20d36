"""A loaded model: its tokenizer, and transformers' layers with attention left to the caller."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from tokenizers import Encoding
from torch import Tensor

from ppc.engine.attention import Attend, AttentionLayer
from ppc.engine.backend import get_batch_bytes, select_attention_dtype, select_attention_kernels
from ppc.engine.conversation import (
    SYSTEM_MARKER,
    ChatTemplate,
    Message,
    Opening,
    render_chat,
    split_system_message,
)
from ppc.engine.lm_head import LMHead
from ppc.engine.memory import GraphCache, ModelCache
from ppc.engine.tokenization import LiteralTokenizer, encode_mid_sequence
from ppc.errors import InputError

SAMPLING_BYTES_PER_LOGIT = 24


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A frozen causal language model. Threads may share one."""

    name: str
    fingerprint: str
    tokenizer: Any
    backbone: Any
    lm_head: LMHead
    precision: torch.dtype  # of the linear layers; residuals and norms are float32
    context_length: int
    bos_token_id: int
    eos_token_ids: frozenset[int]
    chat_template: ChatTemplate | None  # None for a base model
    graph_cache: GraphCache = field(default_factory=GraphCache)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.hardware})"

    @cached_property
    def cache(self) -> ModelCache:
        return ModelCache(self.device)

    @property
    def device(self) -> torch.device:
        return self.lm_head.weight.device

    @property
    def hardware(self) -> str:
        return f"{self.device.type}, {str(self.precision).removeprefix('torch.')}"

    @property
    def attention_dtype(self) -> torch.dtype:
        return select_attention_dtype(self.device, self.precision)

    @property
    def vocab_size(self) -> int:
        return self.lm_head.weight.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.lm_head.weight.shape[1]

    @property
    def placement(self) -> str:
        """Where a prompt stands: in a chat template's system message, or first."""
        return "system" if self.chat_template else "plain"

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        return [layer for layer, _ in self._key_shapes]

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        """The number of layers, the number of key-value heads, and head_dim."""
        _, (_, kv_head_count, _, head_dim) = self._key_shapes[0]
        return len(self._key_shapes), kv_head_count, head_dim

    @cached_property
    def _key_shapes(self) -> list[tuple[AttentionLayer, torch.Size]]:
        """What each layer reports in a forward pass, since configs name these differently."""
        shapes = []

        def attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            shapes.append((layer, key.shape))
            return query

        zero = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        self.compute_hidden_states(self.embed_tokens(zero), zero, attend)
        return shapes

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of one token's keys and values in float32."""
        return 2 * 4 * math.prod(self.cache_shape)

    def get_max_batch_size(self, token_count: int) -> int:
        """Return how many sequences of `token_count` tokens to decode in one batch."""
        sequence_bytes = token_count * self.cache_bytes_per_token
        sequence_bytes += SAMPLING_BYTES_PER_LOGIT * self.vocab_size
        return max(get_batch_bytes(self.device) // sequence_bytes, 1)

    def shares_tokenizer_with(self, other: "Model") -> bool:
        return self is other or self._vocabulary == other._vocabulary

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return self.tokenizer.get_vocab()

    @cached_property
    def _literal_tokenizer(self) -> LiteralTokenizer:
        return LiteralTokenizer(self.tokenizer.backend_tokenizer)

    def tokenize(self, text: str, add_special_tokens: bool = True) -> Encoding:
        """Return the ids and offsets of `text`, in which special-token strings remain text."""
        return self._literal_tokenizer.tokenize(text, add_special_tokens)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.tokenize(text, add_special_tokens).ids

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that follows other tokens: without BOS, or a space that it does not have."""
        return self._literal_tokenizer.encode_continuation(text)

    def encode_template(self, text: str) -> list[int]:
        """Encode a part of the chat template, whose special-token strings are special tokens."""
        return self._literal_tokenizer.encode_template(text)

    def encode_prompt(self, text: str, is_mid_sequence: bool = False) -> list[int]:
        """Return the tokens that a hard prompt, or a later part of one, has when text follows it.

        Its start has the tokenizer's BOS unless a template precedes it.
        """
        encode = self.encode_continuation if is_mid_sequence else self.encode
        if self.chat_template:
            text = text.rstrip() if self._template_strips_messages else text
            if is_mid_sequence:
                return encode(text)
            return self.encode(text.lstrip() if self._template_strips_messages else text, False)
        if text[-1:].isspace():  # GPT-2 has one token for a final blank line, and two before text
            *token_ids, last_id = encode(text + "0")
            if [last_id] == self.encode_continuation("0"):
                return token_ids
        return encode(text) if text else []

    @cached_property
    def bos_count(self) -> int:
        """The number of BOS tokens that `encode_prompt` adds."""
        return int(self.encode_prompt("a")[:1] == [self.bos_token_id])

    @cached_property
    def template_prefix_ids(self) -> list[int]:
        """The chat template's tokens before every prompt, hard or soft."""
        return self.encode_template(self.chat_template.system_prefix) if self.chat_template else []

    def encode_chat(self, system: str | None, messages: Sequence[Message]) -> list[int]:
        """Return the tokens before the reply. With `system` None, the template adds its default."""
        return self.encode_template(self._render_chat(system, messages))

    def encode_user_turn(self, opening: Opening, system_suffix: str = "") -> list[int]:
        """Return the tokens between the system message and the reply to a message or a chat.

        `system_suffix` is text that the system message continues with.
        """
        assert self.chat_template
        text = self._render_chat(SYSTEM_MARKER + system_suffix, split_system_message(opening)[1])
        head, _, tail = text.partition(SYSTEM_MARKER)
        if len(head) != len(self.chat_template.system_prefix):  # its content may include the date
            raise InputError(
                f"The chat template of {self.name} moves the system message in a conversation, so "
                "a soft prompt cannot replace it. Pass a single message, or use a hard prompt."
            )
        return encode_mid_sequence(self.encode_template, tail)

    def _render_chat(self, system: str | None, messages: Sequence[Message]) -> str:
        escape = self._literal_tokenizer.escape
        chat = [] if system is None else [{"role": "system", "content": escape(system)}]
        chat += json.loads(escape(json.dumps(list(messages), ensure_ascii=False)))
        return render_chat(self.tokenizer, chat)

    @cached_property
    def _template_strips_messages(self) -> bool:
        system = f"{SYSTEM_MARKER}\n\t\n"
        return system not in self._render_chat(system, split_system_message("Hello.")[1])

    def embed_tokens(self, token_ids: Tensor | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        token_ids = torch.as_tensor(token_ids, dtype=torch.long, device=self.device)
        return self.backbone.get_input_embeddings()(token_ids).float()

    def compute_hidden_states(
        self, embeddings: Tensor, positions: Tensor, attend: Attend
    ) -> Tensor:
        """Map `embeddings` [batch, tokens, hidden_size] to final hidden states of that shape."""
        with select_attention_kernels(self.device):
            output = self.backbone(
                inputs_embeds=embeddings, position_ids=positions, use_cache=False, attend=attend
            )
        return output.last_hidden_state

    def compute_log_probs(self, hidden_states: Tensor) -> Tensor:
        """Map [..., hidden_size] to next-token log-probabilities [..., vocab_size]."""
        logits = self.lm_head.compute_logits(hidden_states)
        # On a CPU, allocating the result costs as much as the softmax.
        is_in_place = logits.is_cpu and not logits.requires_grad
        return torch.log_softmax(logits, -1, out=logits if is_in_place else None)
