"""`effort="paper"`: the recipe of arXiv:2210.03162, written plainly and with no speed-up."""

import torch

from ppc.compression.distillation import compute_kl
from ppc.compression.sequences import CONTINUATION_LENGTH
from ppc.compression.teacher import Teacher
from ppc.config import CompressionConfig
from ppc.engine import run_forward
from ppc.errors import InputError
from ppc.prompting.soft_prompt import SoftPrompt

LEARNING_RATE = 0.1


class PaperRecipe:
    """Adam on KL(p(. | hard, x) || q(. | soft, x)), from random tokens, with x from a corpus."""

    def __init__(
        self, teacher: Teacher, config: CompressionConfig, step_count: int, start: None
    ) -> None:
        self._teacher, self._generator = teacher, teacher.create_generator("corpus")
        model, n = teacher.model, config.n
        corpus_ids = model.encode(teacher.corpus, add_special_tokens=False)
        if len(corpus_ids) < CONTINUATION_LENGTH:
            raise InputError(
                f"corpus is {len(corpus_ids)} tokens; effort='paper' needs at least "
                f"{CONTINUATION_LENGTH}, and works best with a few megabytes."
            )
        self._spans = torch.tensor(corpus_ids).unfold(0, CONTINUATION_LENGTH, 1)
        self._turn_ids = model.encode_user_turn("") if model.chat_template else []
        initial_ids = torch.randint(len(model.tokenizer), (n,), generator=self._generator)
        self._soft = model.embed_tokens(initial_ids).requires_grad_()
        self._optimizer = torch.optim.Adam([self._soft], LEARNING_RATE)
        self._schedule = torch.optim.lr_scheduler.LinearLR(self._optimizer, 1, 0, step_count)

    @torch.enable_grad()
    def run_step(self, learning_rate_scale: float) -> None:
        """`learning_rate_scale` is unused, since the paper's schedule has no warm-up."""
        model, index = (
            self._teacher.model,
            torch.randint(len(self._spans), (), generator=self._generator),
        )
        text = model.embed_tokens(self._turn_ids + self._spans[index].tolist())
        template = model.embed_tokens(model.template_prefix_ids)
        hard_output = run_forward(model, self._teacher.prefix, text[None])
        soft_output = run_forward(model, None, torch.cat([template, self._soft, text])[None])
        hard_logits = model.lm_head.compute_logits(hard_output.hidden_states)
        soft_logits = model.lm_head.compute_logits(soft_output.hidden_states[:, -len(text) :])
        compute_kl(hard_logits, soft_logits).mean().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._schedule.step()

    def build_soft_prompt(self) -> SoftPrompt:
        return SoftPrompt.from_embeddings(self._teacher.model, self._teacher.text, self._soft)
