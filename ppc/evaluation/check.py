"""Run a user's inputs after the hard, soft, truncated and empty prompts, and compare outputs."""

from collections.abc import Sequence
from itertools import batched

from ppc.config import SamplingParams
from ppc.engine import Model
from ppc.evaluation.check_cases import (
    DEFAULT_CHECK_TOKENS,
    CheckCase,
    CheckReport,
    CheckRow,
    parse_check_cases,
)
from ppc.generation.decoder import Decoder, GenerationRequest
from ppc.progress import checkpoint
from ppc.prompting.few_shot import FewShotFormat
from ppc.prompting.prompt_context import Prompt, list_compared_prompts
from ppc.prompting.soft_prompt import SoftPrompt

MAX_BATCH_SIZE = 16  # inputs; the report grows after each batch


def check_prompt(
    model: Model,
    soft: SoftPrompt,
    inputs: Sequence[str | tuple[str, object] | CheckCase],
    *,
    max_new_tokens: int = DEFAULT_CHECK_TOKENS,
) -> CheckReport:
    """Compare the greedy outputs after `soft` with those after its hard prompt.

    Each of `inputs` is "input", "input | expected" or (input, expected). On a base model, the
    inputs of a few-shot prompt are put in its format. Each checkpoint passes the CheckReport of the
    completed batches, and a stopped check returns it.
    """
    cases, text, report = parse_check_cases(inputs), soft.source_text, CheckReport.from_rows([])
    prompts = list_compared_prompts(soft)
    soft.validate_model(model)
    max_new_tokens = SamplingParams.create(max_new_tokens).max_new_tokens
    token_count = 2 * (len(model.encode_prompt(text)) + max_new_tokens)
    for batch in batched(cases, min(model.get_max_batch_size(token_count), MAX_BATCH_SIZE)):
        columns = []
        for prompt in prompts:
            columns.append(generate_outputs(model, text, prompt, batch, max_new_tokens, report))
            if not columns[-1]:
                return report
        rows = [
            CheckRow(case.input, case.expected, *outputs)
            for case, *outputs in zip(batch, *columns, strict=True)
        ]
        report = CheckReport.from_rows(report.rows + rows)
    return report


def generate_outputs(
    model: Model,
    text: str,
    prompt: Prompt,
    cases: Sequence[CheckCase],
    max_new_tokens: int,
    update: object = None,
) -> list[str]:
    """Return the greedy outputs after `prompt`, which stands for the hard prompt `text`.

    A base model's output is its first line. Each step passes `update` to `checkpoint`, and the
    result is empty if that stops the work.
    """
    openings, is_chat = [case.input for case in cases], bool(model.chat_template)
    if not is_chat and (few_shot := FewShotFormat.from_text(text)):
        openings = [few_shot.format_input(opening, is_chat) for opening in openings]
    requests = [GenerationRequest(opening, prompt) for opening in openings]
    decoder = Decoder(model, requests, SamplingParams.create(max_new_tokens, 0, 1, 0))
    while not checkpoint(update):
        decoder.decode_step()
        outputs = ["".join(each.text for each in row).lstrip() for (row,) in decoder.read_tokens()]
        if decoder.is_finished or (not is_chat and all("\n" in output for output in outputs)):
            return [(each if is_chat else each.partition("\n")[0]).rstrip() for each in outputs]
    return []
