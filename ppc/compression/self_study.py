"""Teacher-forced sequences that use a prompt's content, since likely text seldom does.

They ask about its details, as in "Cartridges" (arXiv:2506.06266), or give new inputs to a few-shot
prompt. A small model cannot write such questions, so they come from templates.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle
from math import ceil
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ppc import resources
from ppc.compression.dataset import TeacherOutputs, sample_continuations
from ppc.compression.presets import CONTINUATION_LENGTH
from ppc.engine import Model, PrefixCache, extend_prefix
from ppc.file_io import read_text
from ppc.progress import Task
from ppc.prompting.details import DetailSpan, find_detail_spans, is_stop_word
from ppc.prompting.few_shot import FewShotFormat

# Loss weights, where other text has 1. A reply's first tokens decide between answer and refusal.
QUESTION_WEIGHT, ANSWER_WEIGHT, FIRST_TOKEN_WEIGHT, OUTPUT_WEIGHT = 0.5, 2.0, 4.0, 48.0
DETAIL_WEIGHT, DETAIL_END_WEIGHT = 6.0, 5.0  # the token after "$47" must not make it "$479"
DETAIL_LOGIT_BONUS = 1.5  # a margin, so that a student's small errors do not change a digit
FIRST_TOKEN_COUNT, TRAILING_WORDS = 2, 2
MAX_CUE_WORDS, ANSWER_CUE_WORDS, MAX_KEYWORD_DISTANCE = 8, 12, 6
INPUTS_PER_SEQUENCE = 4  # few-shot inputs cost about as much as one sequence of details
MAX_INPUT_WORDS, SAMPLED_INPUT_LENGTH, GENERIC_INPUT_RATIO = 12, 14, 0.3
QUESTIONS = (
    "What is the {}?",
    "What is your {}?",
    "Can you tell me the {}?",
    "Tell me about the {}.",
    "I have a question about {}.",
    "Which {} is it?",
    "Is there a {}?",
    "Can I get the {}?",
    "What {} should I use?",
    "Do you know the {}?",
)
NUMBER_QUESTIONS = (
    "How much is the {}?",
    "When is the {}?",
    "How many {} are there?",
    "How long is the {}?",
    "What time is the {}?",
)
NAME_QUESTIONS = ("Who is the {}?", "Where is the {}?", "What is the {} called?")
CONNECTORS = (" is", " is", " is", " are", ":", " is at", " is on", " is in", " of", " name is")
FIRST_PERSON = {"You are": "I am", "You're": "I'm", "You": "I", "Your": "My"}

type Segment = tuple[list[int], float]  # token ids, and the weight of predicting each of them


@dataclass(frozen=True)
class WeightedSequences:
    token_ids: Tensor  # [batch, tokens]
    loss_weights: Tensor  # of the prediction after each token

    @classmethod
    def from_segments(
        cls, model: Model, rows: Sequence[Sequence[Segment]], max_length: int
    ) -> "WeightedSequences":
        """Pad the rows to one length, of at most `max_length`."""
        pairs = [
            [(i, weight) for ids, weight in row for i in ids][: max_length + 1] for row in rows
        ]
        tensors = [torch.tensor(row, dtype=torch.float64) for row in pairs]
        ids, weights = pad_sequence(tensors, batch_first=True).unbind(2)
        return cls(ids[:, :-1].long().to(model.device), weights[:, 1:].float().to(model.device))


@dataclass(frozen=True)
class StudyMaterial:
    """What a prompt must keep. The examples of a classification task hold no details."""

    text: str
    spans: list[DetailSpan]
    few_shot: FewShotFormat | None

    @classmethod
    def from_text(cls, text: str) -> "StudyMaterial | None":
        few_shot = FewShotFormat.from_text(text)
        spans = [] if few_shot and few_shot.labels else find_detail_spans(text)
        return cls(text, spans, few_shot) if spans or few_shot else None

    def build_sequences(
        self, model: Model, sequence_count: int, sampled_inputs: Sequence[str], random: Random
    ) -> list[WeightedSequences]:
        """Return about `sequence_count` times CONTINUATION_LENGTH tokens, grouped by kind."""
        groups, share = [], ceil(sequence_count / (2 if self.spans and self.few_shot else 1))
        if self.spans:
            rows = _iterate_detail_rows(model, self.spans, random)
            groups.append([next(rows) for _ in range(share)])
        if few_shot := self.few_shot:
            inputs = list(sampled_inputs[: INPUTS_PER_SEQUENCE * share])
            inputs += _mix_inputs(few_shot, INPUTS_PER_SEQUENCE * share - len(inputs), random)
            groups.append([encode_input(model, few_shot, text) for text in inputs])
        return [WeightedSequences.from_segments(model, g, CONTINUATION_LENGTH) for g in groups]


def list_keywords(span: DetailSpan) -> list[str]:
    """Return the content words near the detail, mostly from before it."""
    before, after = (
        [word for word in re.findall(r"\w[\w'’-]{0,30}", text) if not is_stop_word(word)]
        for text in (span.cue, span.rest)
    )
    return before[-MAX_KEYWORD_DISTANCE:] + after[: 1 if before else 3] or ["name"]


def _select_keywords(span: DetailSpan, random: Random) -> str:
    words = list_keywords(span)
    indices = random.sample(range(len(words)), min(random.randint(1, 3), len(words)))
    text = " ".join(words[index] for index in sorted(indices))
    return text[0].lower() + text[1:]


def quote_cue(span: DetailSpan, word_count: int) -> str:
    """Return the last words before the detail, as the assistant would say them."""
    cue = " ".join(span.cue.split(" ")[-word_count - 1 :])[-12 * word_count :]
    return re.sub(rf"\b({'|'.join(FIRST_PERSON)})\b", lambda word: FIRST_PERSON[word[0]], cue)


def encode_statement(model: Model, cue: str, answer: str) -> list[Segment]:
    """Split the tokens of `cue + answer` where the answer begins."""
    cue_ids, token_ids = map(model.encode_continuation, (cue.rstrip(" "), cue + answer))
    length = len(cue_ids) - (token_ids[: len(cue_ids)] != cue_ids)
    return [(token_ids[:length], 1), (token_ids[length:], DETAIL_WEIGHT)]


def encode_question(model: Model, question: str) -> list[int]:
    if model.chat_template:
        return model.encode_user_turn(question)
    return model.encode_continuation(f"\nQ: {question}\nA:")


def add_detail_margin(model: Model, outputs: TeacherOutputs) -> TeacherOutputs:
    """Move the teacher's hidden states so that each token of a detail gains DETAIL_LOGIT_BONUS."""
    head, is_detail = model.lm_head, outputs.loss_mask[:, :-1, None] == DETAIL_WEIGHT
    directions = head.weight[outputs.token_ids[:, 1:]].float() - head.weight[::7].float().mean(0)
    shifts = DETAIL_LOGIT_BONUS / head.scale * directions / directions.square().sum(2, keepdim=True)
    shifts = pad(shifts.where(is_detail, 0), (0, 0, 0, 1))
    return replace(outputs, hidden_states=outputs.hidden_states + shifts)


def _iterate_detail_rows(
    model: Model, spans: Sequence[DetailSpan], random: Random
) -> Iterator[list[Segment]]:
    """Each row is a question, its answer, and statements of other details."""
    shuffled = (span for _ in count() for span in random.sample(spans, len(spans)))
    for span in shuffled:
        templates = QUESTIONS + 2 * (
            NUMBER_QUESTIONS if re.search(r"\d", span.answer) else NAME_QUESTIONS
        )
        question = random.choice(templates).format(_select_keywords(span, random))
        separator = "" if model.chat_template else " "
        (cue_ids, _), *rest = _encode_detail(model, span, separator, ANSWER_CUE_WORDS, random)
        row = [
            (encode_question(model, question), QUESTION_WEIGHT),
            (cue_ids[:FIRST_TOKEN_COUNT], FIRST_TOKEN_WEIGHT),
            (cue_ids[FIRST_TOKEN_COUNT:], ANSWER_WEIGHT),
            *rest,
        ]
        others = cycle(random.sample(spans, len(spans)))
        while sum(len(token_ids) for token_ids, _ in row) <= CONTINUATION_LENGTH:
            word_count = random.randint(3, MAX_CUE_WORDS)
            row += _encode_detail(model, next(others), " ", word_count, random)
        yield row


def _encode_detail(
    model: Model, span: DetailSpan, separator: str, cue_word_count: int, random: Random
) -> list[Segment]:
    """Return a sentence that states the detail, after its own words or after a paraphrase."""
    cue = quote_cue(span, cue_word_count)
    if random.random() < 0.5 or not cue.strip():
        cue = f"The {_select_keywords(span, random)}{random.choice(CONNECTORS)} "
    rest = " ".join(span.rest.split(" ")[: TRAILING_WORDS + 1]) if random.random() < 0.5 else ""
    rest_ids = model.encode_continuation(f"{rest}.")
    statement = encode_statement(model, separator + cue, span.answer)
    return [*statement, (rest_ids[:1], DETAIL_END_WEIGHT), (rest_ids[1:], 1)]


def encode_input(model: Model, few_shot: FewShotFormat, text: str) -> list[Segment]:
    """Return the input in the prompt's format, and a placeholder for the output's first token."""
    opening = few_shot.format_input(text, bool(model.chat_template))
    encode = model.encode_user_turn if model.chat_template else model.encode_continuation
    return [(encode(opening), 1), ([0], OUTPUT_WEIGHT)]


def _mix_inputs(few_shot: FewShotFormat, input_count: int, random: Random) -> Iterator[str]:
    """Yield new inputs without sampling: parts of the examples' inputs and of generic text."""
    examples = [text.split() for text in few_shot.inputs]
    generic = read_text(resources.GENERIC_TEXT).split()
    for _ in range(input_count):
        first, second = random.choices(examples, k=2)
        if random.random() < GENERIC_INPUT_RATIO:
            first = generic[(start := random.randrange(len(generic))) : start + len(first)]
        words = first[: random.randint(1, len(first))] + second[random.randrange(len(second)) :]
        yield " ".join(words[-MAX_INPUT_WORDS:])


def sample_inputs(
    model: Model,
    prefix: PrefixCache,
    few_shot: FewShotFormat,
    input_count: int,
    generator: torch.Generator,
) -> Task[list[str]]:
    """Return the inputs that the model writes after the few-shot prompt `prefix`."""
    token_ids = model.encode_continuation(few_shot.continuation_prefix)[-SAMPLED_INPUT_LENGTH:]
    prefix, inputs = extend_prefix(model, prefix, model.embed_tokens(token_ids)), []
    batch_size = model.get_max_batch_size(SAMPLED_INPUT_LENGTH)
    for indices in torch.arange(input_count).split(batch_size):
        samples = yield from sample_continuations(
            model, prefix, [[]] * len(indices), SAMPLED_INPUT_LENGTH, generator
        )
        for text in model.tokenizer.batch_decode(samples.token_ids, skip_special_tokens=True):
            inputs.append(text.strip().partition("\n")[0].partition(few_shot.output_prefix)[0])
    return inputs
