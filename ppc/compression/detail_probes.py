"""Test which of its prompt's details a soft prompt kept, with wording that no training uses."""

from collections.abc import Sequence
from itertools import batched
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ppc.compression.presets import CONTINUATION_LENGTH
from ppc.compression.self_study import (
    Segment,
    StudyMaterial,
    encode_input,
    encode_question,
    encode_statement,
    list_keywords,
    quote_cue,
    sample_inputs,
)
from ppc.compression.teacher import Teacher
from ppc.config import CompressionConfig
from ppc.engine import Model, PrefixCache, extend_prefix, run_forward
from ppc.progress import Task
from ppc.prompting.details import Detail, DetailSpan
from ppc.prompting.few_shot import FewShotFormat
from ppc.prompting.soft_prompt import SoftPrompt

QUESTION = "Remind me?"
MAX_LOG_PROB_LOSS = 1.0  # nats, against the hard prompt, in the mean over a detail's two wordings
QUOTED_CUE_WORDS, KEYWORD_COUNT = 4, 3
ROWS_PER_PASS = 8
PROBED_INPUT_COUNT, MIN_LABEL_AGREEMENT = 24, 0.8

type Verdict = tuple[int, int, bool]  # a span of the teacher's text, and whether it is kept


def probe_details(model: Model, soft: SoftPrompt) -> Task[list[Detail]]:
    """Return the details of `soft.source_text`. The hard prompt's side is cached.

    A text of several chunks is probed one chunk at a time, with that chunk as the hard prompt.
    """
    text, prefix, details = soft.source_text, soft.build_prefix_cache(model), []
    offsets = torch.tensor(model.tokenize(text, False).offsets).view(-1, 2)
    # A chunk's text can have more tokens by itself, so there is one more chunk than in training.
    chunks = offsets.tensor_split(soft.chunk_count + (soft.chunk_count > 1))
    starts = [0, *(int(chunk[0, 0]) for chunk in chunks[1:])]
    for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
        if not (material := StudyMaterial.from_text(text[start:end])):
            continue
        teacher = Teacher.from_text(model, text[start:end], CompressionConfig.create())
        if material.few_shot and material.few_shot.labels:
            spans = yield from _probe_labels(teacher, prefix, material.few_shot)
        else:
            spans = yield from _probe_spans(teacher, prefix, material.spans)
        details += [
            Detail(text[start + first : start + last], start + first, start + last, is_kept)
            for first, last, is_kept in sorted(spans)
        ]
    return details


def _probe_spans(
    teacher: Teacher, prefix: PrefixCache, spans: Sequence[DetailSpan]
) -> Task[list[Verdict]]:
    """Complete each detail after a quotation of the words before it, and after a paraphrase."""
    model, rows = teacher.model, []
    for span in spans:
        keywords = " ".join(list_keywords(span)[-KEYWORD_COUNT:])
        quote = quote_cue(span, QUOTED_CUE_WORDS)
        for cue in f"Well, {quote}", f"As for {keywords}, that would be ":
            rows.append(encode_statement(model, " " * (not model.chat_template) + cue, span.answer))
    question_ids = encode_question(model, QUESTION)[-CONTINUATION_LENGTH // 2 :]

    def score_answers(prefix: PrefixCache) -> Task[list[float]]:
        prefix = extend_prefix(model, prefix, model.embed_tokens(question_ids))
        return [float(p.sum()) for p in (yield from _predict(model, prefix, rows))]

    hard = yield from teacher.memoize(("probes", teacher.text), score_answers(teacher.prefix))
    losses = (torch.tensor(hard) - torch.tensor((yield from score_answers(prefix)))).view(-1, 2)
    is_kept = (losses.mean(1) <= MAX_LOG_PROB_LOSS).tolist()
    return [(span.start, span.end, kept) for span, kept in zip(spans, is_kept, strict=True)]


def _probe_labels(
    teacher: Teacher, prefix: PrefixCache, few_shot: FewShotFormat
) -> Task[list[Verdict]]:
    """A label is kept if the prompts agree on the new inputs to which the hard prompt gives it."""
    model, generator = teacher.model, teacher.create_generator("held_out")
    task = sample_inputs(model, teacher.prefix, few_shot, PROBED_INPUT_COUNT, generator)
    inputs = yield from teacher.memoize("probed_inputs", task)
    rows = [encode_input(model, few_shot, text) for text in inputs]
    labels = [label.lstrip() if model.chat_template else label for label in few_shot.labels]
    label_ids = [model.encode_continuation(label)[0] for label in labels]

    def classify_inputs(prefix: PrefixCache) -> Task[list[int]]:
        predictions = yield from _predict(model, prefix, rows, label_ids)
        return [label_ids[int(p.argmax())] for p in predictions]

    hard = yield from teacher.memoize("probed_labels", classify_inputs(teacher.prefix))
    pairs, verdicts = list(zip(hard, (yield from classify_inputs(prefix)), strict=True)), []
    for label, label_id in zip(few_shot.labels, label_ids, strict=True):
        if matches := [actual == expected for expected, actual in pairs if expected == label_id]:
            end = few_shot.output_ends[few_shot.outputs.index(label)]
            verdicts.append((end - len(label.lstrip()), end, fmean(matches) >= MIN_LABEL_AGREEMENT))
    return verdicts


def _predict(
    model: Model,
    prefix: PrefixCache,
    rows: Sequence[list[Segment]],
    candidate_ids: list[int] | None = None,
) -> Task[list[Tensor]]:
    """Return the log-probabilities of the answer in each row, which is a cue and an answer.

    `candidate_ids` are scored in place of an answer of one token.
    """
    max_length = min(model.context_length - prefix.next_position, CONTINUATION_LENGTH)
    answers = [answer_ids[: max_length // 2] for _, (answer_ids, _) in rows]
    sequences = [
        torch.tensor(row[0][0] + answer_ids[:-1])[-max_length:]
        for row, answer_ids in zip(rows, answers, strict=True)
    ]
    order, results = sorted(range(len(rows)), key=lambda index: len(sequences[index])), {}
    for indices in batched(order, ROWS_PER_PASS):  # sorted, so that a batch has little padding
        token_ids = pad_sequence([sequences[index] for index in indices], batch_first=True)
        batch_states = run_forward(model, prefix, model.embed_tokens(token_ids)).hidden_states
        for index, states in zip(indices, batch_states, strict=True):
            answer_ids = answers[index]
            log_probs = model.compute_log_probs(states[: len(sequences[index])][-len(answer_ids) :])
            results[index] = log_probs[range(len(answer_ids)), candidate_ids or answer_ids]
        yield token_ids.numel()
    return [results[index] for index in range(len(rows))]
