"""Log-likelihoods of known text: surprisal under a judge, and the recall of a soft prompt."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ppc.config import MAX_NEW_TOKENS
from ppc.engine import Model, PrefixCache, extend_prefix, run_forward, translate_oom_errors
from ppc.evaluation.results import AnswerLogProbs, RecallResult
from ppc.prompting.prompt_context import (
    PromptContext,
    get_reconstruction_instruction_ids,
    list_compared_prompts,
)
from ppc.prompting.soft_prompt import SoftPrompt
from ppc.validation import parse_questions, validate_context_length

MAX_BATCH_TOKENS = 320
LM_HEAD_BATCH_SIZE = 4  # bounds the [batch_size, sequence_length, vocab_size] tensor
MIN_WORD_GAIN_NATS = 1.0  # a word that the hard prompt helps less than this has no recall
MIN_CHUNK_LENGTH = 32
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
WORD_PATTERN = re.compile(r"\s*(?:[\u3040-\u9fff]|[^\s\u3040-\u9fff]+)(?:\s+\Z)?")


def compute_token_log_probs(model: Model, prefix: PrefixCache, token_ids: Tensor) -> Tensor:
    """Return the log-probabilities of `token_ids` [batch_size, length >= 2] after `prefix`."""
    hidden_states = run_forward(model, prefix, model.embed_tokens(token_ids[:, :-1])).hidden_states
    first_states = prefix.last_hidden.expand(len(token_ids), 1, -1)
    state_batches = torch.cat([first_states, hidden_states], 1).split(LM_HEAD_BATCH_SIZE)
    log_probs = [
        model.compute_log_probs(states).gather(2, target_ids[..., None])[..., 0]
        for states, target_ids in zip(
            state_batches, token_ids.split(LM_HEAD_BATCH_SIZE), strict=True
        )
    ]
    return torch.cat(log_probs)


def compute_surprisals(
    judge: Model, opening: str, texts: Sequence[str]
) -> tuple[list[float], list[int]]:
    """Return each text's negative log-likelihood after `opening`, and its token count."""
    opening_ids = judge.encode(opening) or [judge.bos_token_id]
    sequences = [judge.encode_continuation(text) for text in texts]
    length = max(*map(len, sequences), 2)
    validate_context_length(
        "An opening with its continuation", len(opening_ids) + length, judge.context_length
    )
    prefix = extend_prefix(judge, None, judge.embed_tokens(opening_ids))
    padded_ids = [ids + [-1] * (length - len(ids)) for ids in sequences]
    surprisals = [
        -(compute_token_log_probs(judge, prefix, batch.clamp(min=0)) * (batch >= 0)).sum(1)
        for batch in torch.tensor(padded_ids, device=judge.device).split(
            max(MAX_BATCH_TOKENS // length, 1)
        )
    ]
    return torch.cat(surprisals).tolist(), list(map(len, sequences))


@translate_oom_errors()
def what_was_lost(
    model: Model, soft: SoftPrompt, questions: Sequence[str | tuple[str, str]] = ()
) -> RecallResult:
    """Measure how well `soft` predicts its own source text, and each (question, answer) pair."""
    text, prompts = soft.source_text, list_compared_prompts(soft)
    question_pairs = parse_questions(questions)
    instruction_ids = get_reconstruction_instruction_ids(model)
    hard_prefix, soft_prefix, _, empty_prefix = prefixes = [
        PromptContext.from_prompt(model, prompt, len(instruction_ids) + MIN_CHUNK_LENGTH).prefix
        for prompt in prompts
    ]
    encoding = model.tokenize(text, add_special_tokens=False)
    max_chunk_length = model.context_length - hard_prefix.next_position - len(instruction_ids)
    chunks = torch.tensor(encoding.ids).split(min(MAX_NEW_TOKENS, max_chunk_length))
    words = list(WORD_PATTERN.finditer(text))
    word_indices = torch.searchsorted(  # of each token
        torch.tensor([word.end() for word in words]),
        torch.tensor([end for _, end in encoding.offsets]),
    )

    def compute_word_log_probs(prefix: PrefixCache) -> Tensor:
        log_probs = [
            _score_after_instruction(model, prefix, instruction_ids, chunk.tolist())
            for chunk in chunks
        ]
        return torch.zeros(len(words)).index_add_(0, word_indices, torch.cat(log_probs))

    baseline = compute_word_log_probs(empty_prefix)
    soft_gains = compute_word_log_probs(soft_prefix) - baseline
    hard_gains = compute_word_log_probs(hard_prefix) - baseline
    word_recall = (soft_gains / hard_gains).clamp(0, 1).tolist()
    return RecallResult(
        n=soft.n,
        form=soft.form,
        words=[word[0] for word in words],
        word_recall=[
            round(recall, 3) if gain >= MIN_WORD_GAIN_NATS else None
            for recall, gain in zip(word_recall, hard_gains.tolist(), strict=True)
        ],
        recall=(soft_gains.sum() / hard_gains.sum().clamp(min=1e-6)).item(),
        answers=[_score_answer(model, prefixes, *pair) for pair in question_pairs],
    )


def _score_answer(
    model: Model, prefixes: list[PrefixCache], question: str, answer: str
) -> AnswerLogProbs:
    """`prefixes` are those of the hard, soft, truncated and empty prompts, in that order."""
    if model.chat_template:
        instruction_ids = model.encode_user_turn(question)
        answer_ids = model.encode(answer, add_special_tokens=False)
    else:
        instruction_ids = model.encode(f"\nQuestion: {question}\nAnswer:", add_special_tokens=False)
        answer_ids = model.encode(" " + answer, add_special_tokens=False)
    max_length = model.context_length - prefixes[0].next_position
    validate_context_length(
        "A question with its answer", len(instruction_ids + answer_ids), max_length
    )
    hard, soft, truncated, none = (
        _score_after_instruction(model, prefix, instruction_ids, answer_ids).sum().item()
        for prefix in prefixes
    )
    return AnswerLogProbs(
        question=question, answer=answer, hard=hard, soft=soft, truncated=truncated, none=none
    )


def _score_after_instruction(
    model: Model, prefix: PrefixCache, instruction_ids: list[int], target_ids: list[int]
) -> Tensor:
    """Return the log-probability of each of `target_ids` after `prefix` and `instruction_ids`."""
    token_ids = torch.tensor([instruction_ids + target_ids], device=model.device)
    return compute_token_log_probs(model, prefix, token_ids)[0, len(instruction_ids) :].cpu()
