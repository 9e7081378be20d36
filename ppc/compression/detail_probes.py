"""Test which of its prompt's details a soft prompt kept, with wording that no training uses."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product
from statistics import fmean

import torch
from torch import Tensor

from ppc.compression.self_study import (
    DetailSet,
    encode_answer,
    encode_input,
    encode_question,
    list_keywords,
    sample_inputs,
)
from ppc.compression.sequences import (
    CONTINUATION_LENGTH,
    TokenBatch,
    build_row,
    get_tokens_per_pass,
    group_rows,
)
from ppc.compression.teacher import Teacher
from ppc.engine import Model, PrefixCache, run_forward
from ppc.progress import checkpoint
from ppc.prompting.details import Detail, DetailSpan
from ppc.prompting.few_shot import FewShotFormat
from ppc.prompting.soft_prompt import SoftPrompt

# A question and the start of its answer. Wordings nearer to training's predict fewer real misses.
WORDINGS = ("{first}?", ""), ("Remind me?", "As for {last}, that would be ")
MAX_LOG_PROB_LOSS = 0.5  # nats, against the hard prompt; low, since an unnamed loss does most harm
KEYWORD_COUNT = 3
PROBED_INPUT_COUNT, MIN_LABEL_AGREEMENT = 24, 0.8

type Probe = tuple[list[int], list[int]]  # the tokens before an answer, and the answer's


def probe_details(model: Model, soft: SoftPrompt) -> list[Detail]:
    """Return the details of `soft.source_text`. The hard prompt's side is cached.

    A text of several chunks is probed one chunk at a time, with that chunk as the hard prompt.
    A chunk extends to the end of its last detail.
    """
    text, prefix, details = soft.source_text, soft.build_prefix_cache(model), []
    offsets = torch.tensor(model.tokenize(text, False).offsets).view(-1, 2)
    # A chunk's text can have more tokens by itself, so there is one more chunk than in training.
    chunks = offsets.tensor_split(soft.chunk_count + (soft.chunk_count > 1))
    all_spans = DetailSet.from_text(text).spans
    for start, end in pairwise([0, *(int(chunk[0, 0]) for chunk in chunks[1:]), len(text)]):
        spans = [span for span in all_spans if start <= span.start < end]
        teacher = Teacher.from_text(model, text[start : max([end, *(span.end for span in spans)])])
        details += _probe_spans(teacher, prefix, text, spans) if spans else []
        if (few_shot := FewShotFormat.from_text(teacher.text)) and few_shot.labels:
            details += _probe_labels(teacher, prefix, few_shot, start)
    return sorted(details, key=lambda detail: detail.start)


def _probe_spans(
    teacher: Teacher, prefix: PrefixCache, text: str, spans: Sequence[DetailSpan]
) -> list[Detail]:
    """Ask for each detail of `text` in each of WORDINGS, and compare its log-probability."""
    model, probes = teacher.model, []
    for span, (question, prefix_text) in product(spans, WORDINGS):
        words = list_keywords(span)
        keywords = {"first": words[0], "last": " ".join(words[-KEYWORD_COUNT:])}
        prefix_ids, answer_ids, end_ids = encode_answer(model, prefix_text.format(**keywords), span)
        question_ids = encode_question(model, question.format(**keywords))
        probes.append((question_ids + prefix_ids, answer_ids + end_ids))
    score_answers = partial(compute_answer_log_probs, model, probes=probes)
    hard = teacher.memoize(("probes", *spans), lambda: score_answers(teacher.prefix))
    losses = (hard - score_answers(prefix)).view(len(spans), -1).amax(1).tolist()
    return [
        Detail(text[span.start : span.end], span.start, span.end, loss <= MAX_LOG_PROB_LOSS)
        for span, loss in zip(spans, losses, strict=True)
    ]


def _probe_labels(
    teacher: Teacher, prefix: PrefixCache, few_shot: FewShotFormat, start: int
) -> list[Detail]:
    """A label is kept if the prompts agree on the new inputs to which the hard prompt gives it.

    `start` is the index of `teacher.text` in the source text.
    """
    model, generator = teacher.model, teacher.create_generator("probed inputs")
    arguments = model, teacher.prefix, few_shot, PROBED_INPUT_COUNT, generator
    inputs = teacher.memoize("probed_inputs", lambda: sample_inputs(*arguments))
    labels = [label.lstrip() if model.chat_template else label for label in few_shot.labels]
    # A label that begins another one, as "good" does "good enough", is scored with its line's end.
    labels = [
        each + "\n" * (sum(other.startswith(each) for other in labels) > 1) for each in labels
    ]
    label_ids = list(map(model.encode_continuation, labels))
    probes = [(encode_input(model, few_shot, text), ids) for text in inputs for ids in label_ids]

    def classify_inputs(prefix: PrefixCache) -> list[int]:
        log_probs = compute_answer_log_probs(model, prefix, probes)
        return log_probs.view(len(inputs), -1).argmax(1).tolist()

    hard = teacher.memoize("probed_labels", lambda: classify_inputs(teacher.prefix))
    pairs, details = list(zip(hard, classify_inputs(prefix), strict=True)), []
    for index, label in enumerate(few_shot.labels):
        if matches := [actual == expected for expected, actual in pairs if expected == index]:
            end, text = start + few_shot.output_ends[few_shot.outputs.index(label)], label.lstrip()
            details.append(
                Detail(text, end - len(text), end, fmean(matches) >= MIN_LABEL_AGREEMENT)
            )
    return details


def compute_answer_log_probs(model: Model, prefix: PrefixCache, probes: Sequence[Probe]) -> Tensor:
    """Return the log-probability of each probe's whole answer."""
    max_length = min(model.context_length - prefix.next_position, CONTINUATION_LENGTH)
    rows = [
        (build_row(cue_ids, 0) + build_row(answer_ids[: max_length // 2]))[-max_length - 1 :]
        for cue_ids, answer_ids in probes
    ]
    order, sums = sorted(range(len(rows)), key=lambda index: -len(rows[index])), []
    for group in group_rows(rows, get_tokens_per_pass(model.device)):
        batch = TokenBatch.from_rows(group, max_length, model.device)
        states = run_forward(model, prefix, model.embed_tokens(batch.token_ids)).hidden_states
        is_answer = batch.loss_weights > 0
        log_probs = model.compute_log_probs(states[is_answer])
        answer_log_probs = log_probs.gather(1, batch.target_ids[is_answer][:, None])[:, 0]
        sums.append(batch.loss_weights.masked_scatter(is_answer, answer_log_probs).sum(1).cpu())
        checkpoint()
    return torch.cat(sums)[torch.tensor(order).argsort()]
