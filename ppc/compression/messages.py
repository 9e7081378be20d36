"""The user messages on which a chat model's soft prompt is trained and evaluated."""

import re
from collections.abc import Sequence
from itertools import chain, cycle, islice, takewhile, zip_longest

import torch

from ppc import resources
from ppc.compression.sequences import get_token_ids, sample_rows
from ppc.engine import Model, PrefixCache, extend_prefix
from ppc.file_io import read_text, split_nonempty_lines

SAMPLED_MESSAGE_COUNT, SAMPLED_MESSAGE_LENGTH = 32, 24
HELD_OUT_INTERVAL = 3
INSTANT_INTERVAL = 6  # these generic messages are for instant effort, and are never held out


def read_generic_messages() -> tuple[list[str], list[str]]:
    """Return the messages that instant effort trains on, and the rest."""
    messages = split_nonempty_lines(read_text(resources.MESSAGES))
    instant = messages[::INSTANT_INTERVAL]
    return instant, [message for message in messages if message not in instant]


def build_messages(
    model: Model, prefix: PrefixCache, user_messages: Sequence[str], generator: torch.Generator
) -> tuple[list[str], list[str]]:
    """Return disjoint training and held-out messages.

    Generic messages alternate with ones that the model samples for this system prompt.
    `user_messages` all go to training, where they are every third message.
    """
    assert model.chat_template
    header_ids = model.encode_template(model.chat_template.user_prefix)
    prefix = extend_prefix(model, prefix, model.embed_tokens(header_ids))
    turns: list[list[int]] = [[]] * SAMPLED_MESSAGE_COUNT
    rows = sample_rows(model, prefix, turns, SAMPLED_MESSAGE_LENGTH, generator).rows
    sampled = [_decode_message(model, get_token_ids(row[:-1])) for row in rows]
    instant, generic = read_generic_messages()
    generic = [generic[index] for index in torch.randperm(len(generic), generator=generator)]
    interleaved = dict.fromkeys(chain.from_iterable(zip_longest(generic, sampled)))
    excluded = {None, "", *instant, *user_messages}
    training = [message for message in interleaved if message not in excluded]
    held_out = training[::HELD_OUT_INTERVAL]
    del training[::HELD_OUT_INTERVAL]
    if user_messages:
        others, triple_count = cycle(training), max(len(user_messages), len(training) // 2)
        triples = zip(cycle(user_messages), others, others)
        training = list(chain.from_iterable(islice(triples, triple_count)))
    return training, held_out


def _decode_message(model: Model, token_ids: list[int]) -> str:
    """Decode up to the end of the turn or, if there is none, of the last complete sentence."""
    turn_ids = list(takewhile(lambda token_id: token_id not in model.eos_token_ids, token_ids))
    text = model.tokenizer.decode(turn_ids, skip_special_tokens=True).strip()
    sentences = re.match(r"(?s).*[.?!]", text)
    return sentences[0] if sentences and len(turn_ids) == len(token_ids) else text
