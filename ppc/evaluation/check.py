"""Run a user's inputs after the hard, soft, truncated and empty prompts, and compare outputs."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import batched

from ppc.config import SamplingParams
from ppc.engine import Model
from ppc.errors import InputError
from ppc.evaluation.check_cases import (
    DEFAULT_CHECK_TOKENS,
    CheckCase,
    CheckReport,
    CheckRow,
    parse_check_cases,
)
from ppc.generation.decoder import Decoder, GenerationRequest, Token
from ppc.prompting.few_shot import FewShotFormat
from ppc.prompting.prompt_context import Prompt, TruncatedPrompt
from ppc.prompting.soft_prompt import SoftPrompt

MAX_BATCH_SIZE = 16  # inputs; the report grows after each batch


def validate_checked_prompt(soft: SoftPrompt) -> None:
    if not soft.source_text:
        raise InputError("soft has no source_text to check against. Use a copy that has its text.")
    if soft.chunk_count > 1:
        raise InputError(
            f"The source text of soft has {soft.chunk_count} chunks, so there is no hard prompt "
            "to check against. Compress a section that fits the context length, and check that."
        )


def iterate_check(
    model: Model, soft: SoftPrompt, cases: Sequence[CheckCase], max_new_tokens: int
) -> Iterator[CheckReport]:
    """Yield the report so far after each decoding step. The last one is complete."""
    validate_checked_prompt(soft)
    soft.validate_model(model)
    max_new_tokens = SamplingParams.create(max_new_tokens).max_new_tokens
    text, report = soft.source_text, CheckReport.from_rows([])
    token_count = 2 * (len(model.encode_prompt(text)) + max_new_tokens)
    rows: list[CheckRow] = []
    for batch in batched(cases, min(model.get_max_batch_size(token_count), MAX_BATCH_SIZE)):
        columns = []
        for prompt in text, soft, TruncatedPrompt(text, soft.n), None:
            for outputs in iterate_outputs(model, text, prompt, batch, max_new_tokens):  # noqa: B007
                yield report
            columns.append(outputs)
        rows += [
            CheckRow(case.input, case.expected, *outputs)
            for case, *outputs in zip(batch, *columns, strict=True)
        ]
        yield (report := CheckReport.from_rows(rows))


def iterate_outputs(
    model: Model, text: str, prompt: Prompt, cases: Sequence[CheckCase], max_new_tokens: int
) -> Iterator[list[str]]:
    """Yield the greedy outputs so far after `prompt`, which stands for the hard prompt `text`."""
    openings, is_chat = [case.input for case in cases], bool(model.chat_template)
    if not is_chat and (few_shot := FewShotFormat.from_text(text)):
        openings = [few_shot.format_input(opening, is_chat) for opening in openings]
    requests = [GenerationRequest(opening, prompt) for opening in openings]
    decoder = Decoder(model, requests, SamplingParams.create(max_new_tokens, 0, 1, 0))
    for _ in decoder.iterate_steps():
        outputs = [_read_output(tokens, is_chat) for (tokens,) in decoder.read_tokens()]
        yield [output for output, _ in outputs]
        if all(is_complete for _, is_complete in outputs):
            return


def _read_output(tokens: Sequence[Token], is_chat: bool) -> tuple[str, bool]:
    """Return the text, and whether it is complete. A base model's output is its first line."""
    text = "".join(token.text for token in tokens).lstrip()
    line, newline, _ = text.partition("\n")
    return (text.rstrip(), False) if is_chat else (line.rstrip(), bool(newline))


def check_prompt(
    model: Model,
    soft: SoftPrompt,
    inputs: Sequence[str | tuple[str, str | None]],
    *,
    max_new_tokens: int = DEFAULT_CHECK_TOKENS,
) -> CheckReport:
    """Compare the greedy outputs after `soft` with those after its hard prompt.

    Each of `inputs` is "input", "input | expected" or (input, expected). On a base model, the
    inputs of a few-shot prompt are put in its format.
    """
    return deque(iterate_check(model, soft, parse_check_cases(inputs), max_new_tokens), 1)[0]
