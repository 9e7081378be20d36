"""python -m benchmarks.facts FILE: the facts and few-shot labels that survive compression."""

import json
import resource
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Annotated

import plotly.graph_objects as go
import torch
import typer
from torch.nn.utils.rnn import pad_sequence

import ppc
from benchmarks.charts import save_chart
from benchmarks.prompts import CHAT_MODEL
from benchmarks.tables import measure_duration, print_table
from ppc.compression.detail_probes import probe_details
from ppc.engine import DecodeCache, DecodeShape
from ppc.evaluation.answer_matching import contains_answer
from ppc.evaluation.check import generate_outputs
from ppc.evaluation.check_cases import CheckCase, parse_check_cases
from ppc.prompting.prompt_context import Prompt, PromptContext

MAX_NEW_TOKENS = 32


@dataclass
class Tally:
    """One method's results, with an item for each fact that the hard prompt gives."""

    is_kept: list[bool] = field(default_factory=list)
    is_named: list[bool] = field(default_factory=list)  # by the details report, as lost
    seconds: list[float] = field(default_factory=list)

    def format_cells(self) -> list[str]:
        kept_count, pairs = sum(self.is_kept), list(zip(self.is_kept, self.is_named, strict=False))
        named = [[is_named for is_kept, is_named in pairs if is_kept == each] for each in (0, 1)]
        return [
            f"{kept_count} of {len(self.is_kept)} ({fmean(self.is_kept):.0%})",
            f"{fmean(self.seconds):.1f} s",
            *(f"{sum(each)} of {len(each)}" if pairs else "" for each in named),
        ]


def generate_replies(
    model: ppc.Model, text: str, prompt: Prompt, cases: Sequence[CheckCase]
) -> list[str]:
    """Return greedy replies, or a base model's labels. All questions share one copy of `prompt`."""
    if not model.chat_template:
        return generate_outputs(model, text, prompt, cases, 1)
    prefix, columns = PromptContext.from_prompt(model, prompt).prefix, []
    turns = [torch.tensor(model.encode_user_turn(case.input)) for case in cases]
    token_ids = pad_sequence(turns, batch_first=True).to(model.device)[None]
    shape = DecodeShape.from_prefixes([prefix], len(turns), token_ids.shape[2] + MAX_NEW_TOKENS)
    (cache := DecodeCache(model, shape)).load([prefix])
    lengths: torch.Tensor | None = token_ids.new_tensor(list(map(len, turns))).view(1, -1, 1)
    for _ in range(MAX_NEW_TOKENS):
        cache.append(model, token_ids, lengths)
        token_ids, lengths = model.compute_log_probs(cache.hidden_states).argmax(2, True), None
        columns.append(token_ids[0])
    return [
        model.tokenizer.decode(list(takewhile(lambda each: each not in model.eos_token_ids, row)))
        for row in torch.cat(columns, 1).tolist()
    ]


def list_kept_facts(
    cases: Sequence[CheckCase], hard: list[str], soft: list[str]
) -> dict[CheckCase, bool]:
    """Return, for each answer that the hard prompt gives, whether the soft prompt gives it."""
    return {
        case: contains_answer(soft_reply, case.expected)
        for case, hard_reply, soft_reply in zip(cases, hard, soft, strict=True)
        if contains_answer(hard_reply, case.expected)
    }


def main(
    file: Annotated[Path, typer.Argument(help="A file of benchmarks/facts/.")],
    methods: Annotated[
        list[str], typer.Argument(help="FORM/EFFORT/RATIO, such as adaptive/instant/5.")
    ],
    model_name: Annotated[
        str, typer.Option("--model", help="Few-shot files need a base model.")
    ] = CHAT_MODEL,
    report: Annotated[bool, typer.Option(help="Also test the details report.")] = False,
    kvzip: Annotated[
        Path | None, typer.Option(help="Chart beside benchmarks.kvzip's output.")
    ] = None,
    prompts: Annotated[int | None, typer.Option(help="Use only the first few.")] = None,
) -> None:
    model, tallies = ppc.load_model(model_name), defaultdict[tuple[str, float], Tally](Tally)
    rival = json.loads(kvzip.read_bytes()) if kvzip else {}
    for prompt in tomllib.loads(file.read_text("utf-8"))["prompts"][:prompts]:
        name, text, cases = prompt["name"], prompt["text"], parse_check_cases(prompt["cases"])
        hard, last_effort = generate_replies(model, text, text, cases), None
        if not model.chat_template:  # a label is kept if it is the hard prompt's
            cases = [CheckCase(case.input, label) for case, label in zip(cases, hard, strict=True)]
        for method in methods:
            form, effort, ratio = method.split("/")
            if last_effort != (last_effort := effort):  # another form or ratio reuses the recording
                model.cache.clear()
            n, tally = (
                int(len(model.encode_prompt(text)) / float(ratio)),
                tallies[f"{form}, {effort}", float(ratio)],
            )
            soft, seconds = measure_duration(
                partial(ppc.compress, model, text, n, form=form, effort=effort)
            )
            kept = list_kept_facts(
                cases, hard, replies := generate_replies(model, text, soft, cases)
            )
            tally.is_kept += kept.values()
            tally.seconds.append(seconds)
            if report:
                lost = [
                    each.text
                    for each in soft.details or probe_details(model, soft)
                    if not each.is_kept
                ]
                tally.is_named += [
                    any(
                        contains_answer(each, case.expected) or contains_answer(case.expected, each)
                        for each in lost
                    )
                    for case in kept
                ]
            for case, reply in zip(cases, replies, strict=True):
                if not kept.get(case, True):
                    print(
                        f"{name}, {method}: {case.input} | {case.expected}: {reply!r}", flush=True
                    )
        for ratio in rival.keys() - {"1"}:
            result, tally = rival[ratio][name], tallies["KVzip", float(ratio)]
            tally.is_kept += list_kept_facts(
                cases, rival["1"][name]["replies"], result["replies"]
            ).values()
            tally.seconds.append(result["seconds"])
    rows = [
        [method, f"{ratio:g}", *tally.format_cells()]
        for (method, ratio), tally in sorted(tallies.items())
    ]
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    header = "Method", "Ratio", "Facts kept", "Time", "Misses named", "Kept, but named"
    print_table(f"{file.name}, {model}, peak memory {peak_gigabytes:.1f} GB", header, rows)
    if kvzip:
        save_facts_chart(tallies)


def save_facts_chart(tallies: dict[tuple[str, float], Tally]) -> None:
    series = defaultdict[str, dict[float, float]](dict)
    for (method, ratio), tally in sorted(tallies.items()):
        series[method][ratio] = fmean(tally.is_kept)
    figure = go.Figure(
        [
            go.Scatter(name=name, x=list(points), y=list(points.values()))
            for name, points in series.items()
        ]
    )
    ratios = sorted({ratio for _, ratio in tallies})
    figure.update_xaxes(title="Compression ratio", type="log", tickvals=ratios)
    figure.update_yaxes(title="Facts kept", tickformat=".0%", range=[0, 1.03])
    save_chart(figure.update_layout(template="simple_white"), "facts-against-compression")


if __name__ == "__main__":
    typer.run(main)
