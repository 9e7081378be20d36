"""The mix of rows that a soft prompt is trained on: likely text, quotes, recitals and questions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from math import ceil
from random import Random

import torch
from torch.nn.functional import pad

from ppc import resources
from ppc.compression.distillation import DistillationBatch, build_sampled_softmax
from ppc.compression.messages import read_generic_messages
from ppc.compression.self_study import DETAIL_WEIGHT, sample_inputs
from ppc.compression.sequences import (
    CONTINUATION_LENGTH,
    Row,
    build_row,
    get_token_ids,
    iterate_shuffled,
)
from ppc.compression.teacher import Teacher
from ppc.engine import Model
from ppc.file_io import read_text
from ppc.prompting.prompt_context import get_reconstruction_instruction_ids

QUOTE_LENGTHS, QUOTE_STRIDE = (3, 9), 6  # the range of a quote's length, and its mean
PROSE_LENGTHS = 5, 11  # between two quotes
GENERIC_LENGTH = 20  # short, since a prompt's effect is strongest on the first tokens
GENERIC_ROW_COUNT, MIN_QUESTION_COUNT = 16, 6
CHAT_GENERIC_ROW_COUNT, CHAT_MIN_QUESTION_COUNT = 12, 20
FULL_RECITAL_LENGTH = 640
MIN_TOKENS_PER_QUESTION = 14  # bounds the cost of a prompt that is dense with details
SAMPLES_PER_UNIT, MATCHED_SAMPLE_LENGTH = 6, 32
RECITED_LENGTH, RECITAL_OVERLAP = 56, 3  # the overlap tells a copying head where to continue
QUESTIONS_PER_SAMPLE = 2  # for distillation; a question is half as long
ACCELERATOR_BATCH_SIZE = 8  # rows; a GPU takes about as long for these as for one
STEPS_PER_SAMPLE, MAX_SAMPLE_COUNT = 10, 192  # more samples than this gain nothing
SAMPLES_PER_LONG_ROW, RECITAL_RATIO = 6, 0.33
FULL_STUDY_DETAIL_COUNT = 8  # a prompt with fewer details gets proportionally fewer questions
DETAIL_LOGIT_BONUS = 1.5  # a margin, so that a student's small errors do not change a digit
SAMPLED_SOFTMAX_STEPS = 32  # between new samples of the vocabulary


def build_generic_rows(teacher: Teacher, row_count: int, random: Random) -> list[Row]:
    """Return rows that need no sampling: generic prose that alternates with quotes of the prompt.

    Most of what a soft prompt loses is at the rare positions where the text repeats the prompt.
    """
    model, generic_ids, rows = teacher.model, [], []
    for document in read_text(resources.GENERIC_TEXT).split("\n\n\n"):
        generic_ids += model.encode(document, add_special_tokens=False)
        generic_ids += [] if model.chat_template else sorted(model.eos_token_ids)[:1]
    prose, quotes = cycle(generic_ids), _iterate_quotes(teacher.quoted_ids, random)
    for token_ids in _list_starts(teacher, row_count):
        length = len(token_ids) + GENERIC_LENGTH
        while len(token_ids) < length:
            token_ids += [*islice(prose, random.randint(*PROSE_LENGTHS)), *next(quotes)]
        rows.append(build_row(token_ids[:length]))
    return rows


def _list_starts(teacher: Teacher, row_count: int) -> list[list[int]]:
    """Return chat turns or, for a base model, first tokens that cover its distribution evenly."""
    model = teacher.model
    if model.chat_template:
        messages = [*teacher.user_messages, *islice(cycle(read_generic_messages()[0]), row_count)]
        return list(map(model.encode_user_turn, messages))
    cumulative = model.compute_log_probs(teacher.prefix.last_hidden[None])[0].exp().cumsum(0).cpu()
    quantiles = (torch.arange(row_count) + 0.5) / row_count
    return torch.searchsorted(cumulative, quantiles[:, None]).tolist()


def _iterate_quotes(token_ids: list[int], random: Random) -> Iterator[list[int]]:
    """Yield short spans of `token_ids` endlessly. Each epoch covers them evenly."""
    for start in iterate_shuffled(range(0, len(token_ids), QUOTE_STRIDE), random):
        start = max(start - random.randrange(QUOTE_STRIDE // 2), 0)
        yield token_ids[start : start + random.randint(*QUOTE_LENGTHS)]


def build_recital_rows(teacher: Teacher, weight: float = 1) -> list[Row]:
    """Return the whole prompt in spans, so that a query reads each of its tokens, as in KVzip."""
    token_ids, cue_ids = teacher.quoted_ids, get_reconstruction_instruction_ids(teacher.model)
    length = max(min(RECITED_LENGTH, teacher.free_length - len(cue_ids) - RECITAL_OVERLAP), 1)
    length = -(-len(token_ids) // -(-len(token_ids) // length))  # equal spans need no padding
    return [
        build_row(cue_ids + token_ids[max(start - RECITAL_OVERLAP, 0) : start + length + 1], weight)
        for start in range(0, len(token_ids), length)
    ]


def build_study_rows(teacher: Teacher, row_count: int, stream: str) -> list[Row]:
    """Return rows about the prompt's details. Half of a few-shot prompt's inputs are sampled."""
    model, inputs = teacher.model, []
    if row_count and (few_shot := teacher.detail_set.few_shot):
        generator = teacher.create_generator(stream)
        inputs = sample_inputs(model, teacher.prefix, few_shot, row_count, generator)
    return teacher.detail_set.build_rows(model, row_count, teacher.create_random(stream), inputs)


def join_rows(rows: Sequence[Row], row_count: int, length: int, random: Random) -> list[Row]:
    """Return concatenations of sampled `rows`, since a fit holds only at positions that it saw."""
    tokens = (token for row in iterate_shuffled(rows, random) for token in row[:-1])
    return [list(islice(tokens, length + 1)) for _ in range(row_count)]


def build_matching_rows(teacher: Teacher, unit_count: int, should_recite: bool) -> list[Row]:
    """Return `unit_count` units of rows for attention matching. The first needs no sampling."""
    model, detail_set, random = teacher.model, teacher.detail_set, teacher.create_random("matching")
    length, growth = len(teacher.quoted_ids), unit_count**0.5
    row_count = CHAT_GENERIC_ROW_COUNT if model.chat_template else GENERIC_ROW_COUNT
    rows = build_generic_rows(teacher, ceil(growth * row_count), random)
    # The quotes in generic rows already cover most of a short prompt.
    weight = min(length / FULL_RECITAL_LENGTH, 1) + should_recite
    rows += build_recital_rows(teacher, growth * weight)
    min_count = CHAT_MIN_QUESTION_COUNT if model.chat_template else MIN_QUESTION_COUNT
    study_count = max(min(len(detail_set.spans), length // MIN_TOKENS_PER_QUESTION), min_count)
    if unit_count == 1:
        return rows + detail_set.build_rows(model, study_count, random)
    samples = teacher.get_training_samples(SAMPLES_PER_UNIT * unit_count, MATCHED_SAMPLE_LENGTH)
    # A base model is used to continue text, and a chat model to answer questions.
    sample_weight, study_count = (
        (1, study_count * unit_count) if model.chat_template else (3, study_count)
    )
    rows += [build_row(get_token_ids(row), sample_weight) for row in samples.rows]
    return rows + build_study_rows(teacher, study_count, "matching")


def iterate_distillation_batches(
    teacher: Teacher, step_count: int, should_recite: bool
) -> Iterator[DistillationBatch]:
    """Yield batches endlessly, from as many samples and questions as `step_count` steps can use."""
    model, random = teacher.model, teacher.create_random("batches")
    batch_size = 1 if model.device.type == "cpu" else ACCELERATOR_BATCH_SIZE
    row_count = min(batch_size * max(step_count // STEPS_PER_SAMPLE, 4), MAX_SAMPLE_COUNT)
    samples, detail_set = teacher.get_training_samples(row_count), teacher.detail_set
    long_count = -(-row_count // SAMPLES_PER_LONG_ROW)
    rows = samples.rows + join_rows(samples.rows, long_count, teacher.horizon, random)
    study_ratio = 1 if detail_set.few_shot else len(detail_set.spans) / FULL_STUDY_DETAIL_COUNT
    rows += build_study_rows(
        teacher, ceil(min(study_ratio, 1) * QUESTIONS_PER_SAMPLE * row_count), "study"
    )
    if should_recite:
        recital = build_recital_rows(teacher)
        rows += recital * ceil(RECITAL_RATIO * len(rows) / len(recital))
    batches = teacher.label_rows(rows, tokens_per_batch=batch_size * CONTINUATION_LENGTH)
    batches = [add_detail_margin(model, batch) for batch in batches]
    frequencies, generator = samples.token_frequencies.clone(), teacher.create_generator("softmax")
    frequencies[teacher.quoted_ids] = 1  # or the sampled softmax would omit rare words
    for step, batch in enumerate(iterate_shuffled(batches, random)):
        if step % SAMPLED_SOFTMAX_STEPS == 0:
            sampled_softmax = build_sampled_softmax(model, frequencies, generator)
        yield replace(batch, sampled_softmax=sampled_softmax)


def add_detail_margin(model: Model, batch: DistillationBatch) -> DistillationBatch:
    """Move the teacher's hidden states so that each token of a detail gains DETAIL_LOGIT_BONUS."""
    head, is_detail = model.lm_head, batch.loss_weights[:, :-1, None] == DETAIL_WEIGHT
    directions = head.weight[batch.token_ids[:, 1:]].float() - head.weight[::97].float().mean(0)
    shifts = DETAIL_LOGIT_BONUS / head.scale * directions / directions.square().sum(2, keepdim=True)
    shifts = pad(shifts.where(is_detail, 0), (0, 0, 0, 1))
    return replace(batch, hidden_states=batch.hidden_states + shifts)
