"""Teacher-forced rows that use a prompt's content, since likely text seldom does.

They ask about its details, as in "Cartridges" (arXiv:2506.06266), or give new inputs to a few-shot
prompt. A small model cannot write such questions, so they come from templates.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random

import torch

from ppc import resources
from ppc.compression.sequences import (
    CONTINUATION_LENGTH,
    Row,
    build_row,
    get_token_ids,
    iterate_shuffled,
    sample_rows,
)
from ppc.engine import Model, PrefixCache, extend_prefix
from ppc.file_io import read_text
from ppc.prompting.details import DetailSpan, find_detail_spans, is_stop_word
from ppc.prompting.few_shot import FewShotFormat

# Loss weights, where other text has 1. A reply's first tokens decide between answer and refusal.
QUESTION_WEIGHT, ANSWER_WEIGHT, FIRST_TOKEN_WEIGHT, OUTPUT_WEIGHT = 0.5, 2.0, 4.0, 48.0
DETAIL_WEIGHT, DETAIL_END_WEIGHT = 6.0, 5.0  # the token after "$47" must not make it "$479"
FIRST_TOKEN_COUNT, QUOTED_WORD_COUNT, MAX_KEYWORD_DISTANCE = 2, 12, 6
INPUTS_PER_ROW = 2  # this many few-shot inputs cost about as much as one question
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


@dataclass(frozen=True)
class DetailSet:
    """What a prompt must keep: its details, and the format and labels of any examples."""

    text: str
    spans: list[DetailSpan]
    few_shot: FewShotFormat | None

    @classmethod
    def from_text(cls, text: str) -> "DetailSet":
        """A label is not among `spans`, since it is tested by classification."""
        few_shot = FewShotFormat.from_text(text)
        labels = [label.strip() for label in few_shot.labels] if few_shot else []
        spans = [span for span in find_detail_spans(text) if span.answer not in labels]
        return cls(text, spans, few_shot)

    def build_rows(
        self, model: Model, row_count: int, random: Random, sampled_inputs: Sequence[str] = ()
    ) -> list[Row]:
        """Return `row_count` questions, or as many tokens of a few-shot prompt's new inputs."""
        question_count = row_count // 3 if self.few_shot else row_count
        spans = islice(iterate_shuffled(self.spans, random), question_count if self.spans else 0)
        rows = [_build_question_row(model, span, random) for span in spans]
        if not (few_shot := self.few_shot):
            return rows
        input_count = INPUTS_PER_ROW * (row_count - len(rows))
        inputs = list(sampled_inputs[:input_count])
        inputs += _mix_inputs(few_shot, input_count - len(inputs), random)
        output = build_row([0], OUTPUT_WEIGHT)  # a placeholder: only its prediction counts
        return rows + [build_row(encode_input(model, few_shot, text)) + output for text in inputs]


def list_keywords(span: DetailSpan) -> list[str]:
    """Return the content words near the detail, mostly from before it."""
    before, after = (
        [word for word in re.findall(r"\w[\w'’-]{0,30}", text) if not is_stop_word(word)]
        for text in (span.prefix_text, span.suffix_text)
    )
    return before[-MAX_KEYWORD_DISTANCE:] + after[: 1 if before else 3] or ["name"]


def _select_keywords(span: DetailSpan, random: Random) -> str:
    words = list_keywords(span)
    indices = random.sample(range(len(words)), min(random.randint(1, 3), len(words)))
    text = " ".join(words[index] for index in sorted(indices))
    return text[0].lower() + text[1:]


def _quote_prefix(span: DetailSpan) -> str:
    """Return the last words before the detail, as the assistant would say them."""
    text = " ".join(span.prefix_text.split(" ")[-QUOTED_WORD_COUNT - 1 :])[
        -12 * QUOTED_WORD_COUNT :
    ]
    return re.sub(rf"\b({'|'.join(FIRST_PERSON)})\b", lambda word: FIRST_PERSON[word[0]], text)


def encode_answer(model: Model, prefix_text: str, span: DetailSpan) -> tuple[list[int], ...]:
    """Return the tokens of a reply's `prefix_text`, of the detail, and of the one that ends it."""
    prefix_text = " " * (not model.chat_template) + prefix_text
    prefix_ids = model.encode_continuation(prefix_text.rstrip(" "))
    token_ids = model.encode_continuation(prefix_text + span.answer)
    length = len(prefix_ids) - (token_ids[: len(prefix_ids)] != prefix_ids)
    end_ids = model.encode_continuation(span.suffix_text.rstrip() + ".")[:1]
    return token_ids[:length], token_ids[length:], end_ids


def encode_question(model: Model, question: str) -> list[int]:
    if model.chat_template:
        return model.encode_user_turn(question)
    return model.encode_continuation(f"\nQ: {question}\nA:")


def _build_question_row(model: Model, span: DetailSpan, random: Random) -> Row:
    """Return a question about the detail, and an answer in its own words or in a paraphrase."""
    specific = NUMBER_QUESTIONS if re.search(r"\d", span.answer) else NAME_QUESTIONS
    question = random.choice(QUESTIONS + 2 * specific).format(_select_keywords(span, random))
    prefix_text = _quote_prefix(span)
    if random.random() < 0.5 or not prefix_text.strip():
        prefix_text = f"The {_select_keywords(span, random)}{random.choice(CONNECTORS)} "
    prefix_ids, answer_ids, end_ids = encode_answer(model, prefix_text, span)
    row = build_row(encode_question(model, question), QUESTION_WEIGHT)
    row += build_row(prefix_ids[:FIRST_TOKEN_COUNT], FIRST_TOKEN_WEIGHT)
    row += build_row(prefix_ids[FIRST_TOKEN_COUNT:], ANSWER_WEIGHT)
    row += build_row(answer_ids, DETAIL_WEIGHT) + build_row(end_ids, DETAIL_END_WEIGHT)
    return row[: CONTINUATION_LENGTH + 1]


def encode_input(model: Model, few_shot: FewShotFormat, text: str) -> list[int]:
    """Return the input `text` in the format of the prompt's examples."""
    opening = few_shot.format_input(text, bool(model.chat_template))
    return (model.encode_user_turn if model.chat_template else model.encode_continuation)(opening)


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
) -> list[str]:
    """Return the inputs that the model writes after the few-shot prompt `prefix`."""
    token_ids = model.encode_continuation(few_shot.continuation_prefix)[-SAMPLED_INPUT_LENGTH:]
    prefix = extend_prefix(model, prefix, model.embed_tokens(token_ids))
    rows = sample_rows(model, prefix, [[]] * input_count, SAMPLED_INPUT_LENGTH, generator).rows
    sampled_ids = [get_token_ids(row[:-1]) for row in rows]
    texts = model.tokenizer.batch_decode(sampled_ids, skip_special_tokens=True)
    return [text.strip().split("\n")[0].split(few_shot.output_prefix)[0] for text in texts]
