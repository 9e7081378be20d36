"""Training sequences that need no sampling: generic text, quotes of the prompt, position gaps.

Teacher forcing costs a third as much for each token as sampling does.
"""

from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch import Tensor

from ppc import resources
from ppc.compression.presets import CONTINUATION_LENGTH
from ppc.engine import Model
from ppc.file_io import read_text
from ppc.prompting.prompt_context import get_reconstruction_instruction_ids

MIN_PROMPT_SPAN_LENGTH, MAX_PROMPT_SPAN_LENGTH = 3, 9
GENERIC_PROMPT_SPAN_RATIO, SAMPLED_PROMPT_SPAN_RATIO = (
    0.55,
    0.35,
)  # samples already repeat the prompt
SEGMENT_LENGTH = 16  # tokens between two position gaps
MIN_GENERIC_REPLY_LENGTH = 32


def build_generic_sequences(
    model: Model,
    starts: Sequence[list[int]],
    span_source_ids: list[int],
    generator: torch.Generator,
) -> Tensor:
    """Return [len(starts), tokens] ids: each of `starts`, then generic prose with quotes in it."""
    generic_ids = []
    for document in read_text(resources.GENERIC_TEXT).split("\n\n\n"):
        generic_ids += model.encode(document, add_special_tokens=False)
        generic_ids += [] if model.chat_template else sorted(model.eos_token_ids)[:1]
    stream, lengths = cycle(generic_ids), torch.tensor(list(map(len, starts)))
    length = max(CONTINUATION_LENGTH, int(lengths.max()) + MIN_GENERIC_REPLY_LENGTH)
    token_ids = torch.tensor([[*start, *islice(stream, length - len(start))] for start in starts])
    is_replaceable = torch.arange(length) >= lengths[:, None]
    return insert_prompt_spans(
        token_ids, is_replaceable, span_source_ids, GENERIC_PROMPT_SPAN_RATIO, generator
    )


def insert_prompt_spans(
    token_ids: Tensor,
    is_replaceable: Tensor,
    span_source_ids: list[int],
    share: float,
    generator: torch.Generator,
) -> Tensor:
    """Replace `share` of the replaceable tokens with spans that cover `span_source_ids` evenly.

    Most of what a soft prompt loses is at the rare positions where the text repeats the prompt.
    """
    is_replaceable, result = is_replaceable.cpu(), token_ids.to("cpu", copy=True)
    text_ids, source = result[is_replaceable], torch.tensor(span_source_ids)
    count = int(2 * share * len(text_ids) / (MIN_PROMPT_SPAN_LENGTH + MAX_PROMPT_SPAN_LENGTH))
    lengths = torch.randint(
        MIN_PROMPT_SPAN_LENGTH, MAX_PROMPT_SPAN_LENGTH + 1, (count,), generator=generator
    )
    fractions, offsets = torch.linspace(0, 1, count), torch.rand(count, generator=generator)
    for index, cell in enumerate(torch.randperm(count, generator=generator).tolist()):
        length = min(int(lengths[index]), len(source))
        first = int(fractions[index] * (len(source) - length))
        target = text_ids[cell * len(text_ids) // count : (cell + 1) * len(text_ids) // count]
        target = target[int(offsets[index] * max(len(target) - length, 0)) :][:length]
        target.copy_(source[first : first + len(target)])
    result[is_replaceable] = text_ids
    return result.to(token_ids.device)


def build_reconstruction_sequences(
    model: Model, prompt_ids: list[int], sequence_count: int
) -> Tensor:
    """Return evenly spaced spans of the prompt itself, each after the recital cue."""
    length, instruction_ids = (
        min(CONTINUATION_LENGTH - 2, len(prompt_ids)),
        get_reconstruction_instruction_ids(model),
    )
    starts = torch.linspace(0, len(prompt_ids) - length, sequence_count).long().tolist()
    spans = [instruction_ids + prompt_ids[start : start + length] for start in starts]
    return torch.tensor(spans, device=model.device)


def spread_positions(token_ids: Tensor, horizon: int) -> Tensor:
    """Return position offsets for `token_ids` [batch, tokens], with gaps that reach `horizon`.

    The first sequence has no gaps and the last has the widest, so short sequences cover all the
    positions of a long generation.
    """
    offsets = torch.arange(token_ids.shape[1])
    segments = offsets // SEGMENT_LENGTH
    skipped = torch.linspace(0, max(horizon - len(offsets), 0), len(token_ids))[:, None]
    return (offsets + (skipped * segments / segments[-1].clamp(min=1)).long()).to(token_ids.device)
