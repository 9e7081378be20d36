"""A text classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ppc.engine.backend import get_default_device, select_attention_kernels, select_dtype
from ppc.engine.loader import (
    compute_fingerprint,
    convert_layers,
    load_frozen_model,
    load_pretrained,
)
from ppc.errors import InputError
from ppc.validation import validate_choice

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 65_536


@dataclass(frozen=True, eq=False)
class TextClassifier:
    """The probability of one label under a sequence classification model."""

    name: str
    label: str
    fingerprint: str
    tokenizer: Any
    module: Any

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @classmethod
    def load(cls, name: str, label: str, device: torch.device | None = None) -> "TextClassifier":
        device = device or get_default_device()
        module = load_frozen_model(AutoModelForSequenceClassification, name)
        validate_choice(f"The label for {name}", label, list(module.config.id2label.values()))
        fingerprint = compute_fingerprint(module)
        # Other architectures may read their linear layers' weights directly.
        if module.config.model_type in ("bert", "distilbert", "roberta"):
            convert_layers(module, select_dtype(device), device)
        else:
            module.to(device, torch.float32)
        tokenizer = load_pretrained(AutoTokenizer, name, split_special_tokens=True)
        return cls(name, label, fingerprint, tokenizer, module)

    def score_texts(self, texts: Sequence[str]) -> list[float]:
        """Return each text's score in [0, 1]. Batches are bucketed by length to limit padding."""
        if not texts:
            return []
        rows = self.tokenizer(list(texts), verbose=False, return_attention_mask=False).input_ids
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        if (length := len(rows[order[0]])) > self.tokenizer.model_max_length:
            raise InputError(
                f"A text of {length:,} tokens exceeds the context length of {self.name}, "
                f"{self.tokenizer.model_max_length:,}. Use shorter continuations."
            )
        max_tokens = GPU_BATCH_TOKENS if self.device.type == "cuda" else CPU_BATCH_TOKENS
        batches: list[list[list[int]]] = [[]]
        for row in (rows[index] for index in order):
            if batches[-1] and (2 * len(row) < length or length * len(batches[-1]) >= max_tokens):
                batches.append([])
                length = len(row)
            batches[-1].append(row)
        scores = torch.cat(list(map(self._score_batch, batches))).tolist()
        return [score for _, score in sorted(zip(order, scores, strict=True))]

    def _score_batch(self, rows: list[list[int]]) -> torch.Tensor:
        """Score token ids, of which `rows[0]` has the most."""
        padded = torch.tensor([row + [-1] * (len(rows[0]) - len(row)) for row in rows])
        mask = (padded := padded.to(self.device)) >= 0
        input_ids = padded.where(mask, self.tokenizer.pad_token_id or 0)
        with select_attention_kernels(self.device):
            logits = self.module(input_ids=input_ids, attention_mask=mask.long()).logits.float()
        config = self.module.config
        is_binary = config.problem_type == "multi_label_classification" or config.num_labels == 1
        label_index = next(index for index, label in config.id2label.items() if label == self.label)
        return (logits.sigmoid() if is_binary else logits.softmax(-1))[:, label_index]
