"""The alternatives to ppc: PEFT on stock transformers, trained on natural text for a fixed time."""

import time
from dataclasses import dataclass
from typing import Any

import peft
import torch
from torch import Tensor

import ppc
from benchmarks.decoding import load_reference_model
from ppc.engine import PrefixCache, prefill_prompt

TOKENS_PER_STEP = 64


@dataclass(frozen=True)
class BaselineTrainer:
    """Each method returns its result as a SoftPrompt, so that it is evaluated as ppc's are."""

    model: ppc.Model
    corpus_ids: Tensor

    def tune_prompt(self, text: str, n: int, seconds: float) -> ppc.SoftPrompt:
        """Use the initialization, learning rate and momentum that were tuned for ppc."""
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=n)
        initial = self.model.embed_tokens(self.model.encode(text)[-n:])
        table = self._train(config, text, initial, 0.03, (0.7, 0.95), seconds)
        return ppc.SoftPrompt.from_embeddings(self.model, text, table)

    def tune_prefix(self, text: str, n: int, seconds: float) -> ppc.SoftPrompt:
        """Initialize with the keys and values of the last n tokens, not with PEFT's random ones."""
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=n)
        initial = prefill_prompt(self.model, self.model.encode(text)[-n:])
        stacked = torch.stack([initial.keys, initial.values], 1).permute(3, 0, 1, 2, 4)
        table = self._train(config, text, stacked.flatten(1), 0.02, (0.9, 0.99), seconds)
        keys, values = table.view(stacked.shape).permute(2, 1, 3, 0, 4)
        prefix = PrefixCache(keys, values, n, initial.last_hidden)
        return ppc.SoftPrompt.from_prefix_cache(self.model, text, prefix)

    def _train(
        self,
        config: Any,
        text: str,
        initial_table: Tensor,
        learning_rate: float,
        betas: tuple[float, float],
        seconds: float,
    ) -> Tensor:
        """Train in bfloat16 where ppc does, since that is then the faster dtype."""
        is_bfloat16 = self.model.precision == torch.bfloat16
        dtype = torch.bfloat16 if is_bfloat16 else torch.float32
        teacher, base_model = (load_reference_model(self.model, dtype) for _ in range(2))
        student: Any = peft.get_peft_model(base_model, config).eval()
        table = student.prompt_encoder["default"].embedding.weight
        table.data = initial_table.clone()
        optimizer = torch.optim.Adam([table], betas=betas)
        spans, generator = self.corpus_ids.unfold(0, TOKENS_PER_STEP, 1), torch.Generator()
        prompt_ids = torch.tensor([self.model.encode(text)], device=self.model.device)
        cache, start_time = teacher(prompt_ids).cache, time.perf_counter()
        while (elapsed_share := (time.perf_counter() - start_time) / seconds) < 1:
            token_ids = spans[torch.randint(len(spans), (1,), generator=generator)]
            hard = teacher(token_ids, cache=cache).logits.float().log_softmax(-1)
            cache.crop(-TOKENS_PER_STEP)
            soft = student(input_ids=token_ids).logits[:, -TOKENS_PER_STEP:].float().log_softmax(-1)
            optimizer.zero_grad()
            (hard.exp() * (hard - soft)).sum(-1).mean().backward()
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - elapsed_share)
            optimizer.step()
        return table.detach()
