"""python -m benchmarks.prompts STUDY FILE: chat prompts, combinations, and what is lost."""

from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean

import plotly.graph_objects as go
import torch
import typer

import ppc
from benchmarks.charts import save_chart
from benchmarks.fidelity import FidelityBenchmark, FidelityScorer, compress_uncached
from benchmarks.inputs import read_long_prompts, read_passages
from benchmarks.tables import measure_duration, print_table
from ppc.prompting.prompt_context import Prompt, TruncatedPrompt

app = typer.Typer(add_completion=False)
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNSEEN_MESSAGES = (  # model-written, and not among the messages that ppc trains on
    "I'm planning to repaint my kitchen. Where do I start?",
    "Could you go over this for me: prices rose again in March, while wages stayed flat.",
    "What would you say to someone who wants to quit their job?",
    "Okay, I'm ready.",
    "Why is the sea salty?",
    "My team keeps missing deadlines and I'm not sure whose fault it is.",
    "Write two lines about a train station at night.",
    "Is there anything I should avoid?",
    "I've got twenty dollars and a free afternoon.",
    "Explain what a database index does.",
    "She don't like no vegetables, so what can I make her?",
    "Give me your best tip.",
)
EARLIER_TURNS = (  # model-written
    ("Good evening.", "Good evening! What would you like to talk about?"),
    ("I have had a long week at work.", "That sounds tiring. Tell me how I can help."),
    ("Let me think for a moment.", "Of course, take your time."),
)


@app.command("chat")
def benchmark_chat(
    file: Path, every: int = 6, method: list[str] | None = None, turn: int = 1
) -> None:
    """Compress system prompts 8 times, and measure the replies in the first to fourth `turn`.

    A method is "truncation" or FORM/EFFORT.
    """
    model, history = ppc.load_model(CHAT_MODEL), []
    for message, reply in EARLIER_TURNS[: turn - 1]:
        history += [{"role": "user", "content": message}, {"role": "assistant", "content": reply}]
    chats = [[*history, {"role": "user", "content": message}] for message in UNSEEN_MESSAGES]

    def compress(name: str, text: str) -> Prompt:
        n, (form, _, effort) = len(model.encode(text)) // 8, name.partition("/")
        return (
            compress_uncached(model, n, form, effort, text) if effort else TruncatedPrompt(text, n)
        )

    texts = [row.text for row in read_long_prompts(file, "persona", "system")[::every]]
    names = method or ["truncation", "adaptive/instant", "adaptive/quick", "embedding/quick"]
    benchmark = FidelityBenchmark(partial(FidelityScorer, model, messages=chats))
    benchmark.print_comparison("Chat", texts, {name: partial(compress, name) for name in names})


@app.command("compose")
def benchmark_composition(file: Path, prompts: int = 4) -> None:
    """Compress adjacent passages of 150 to 200 tokens to n = 16 each, and combine them."""
    model, rows = ppc.load_model(), []
    texts = [text for text in read_passages(file) if 150 <= len(model.encode(text)) <= 200]
    for parts in pairwise(
        ppc.compress(model, text, 16, form="embedding") for text in texts[:prompts]
    ):
        reports: list[ppc.Progress] = []
        soft, seconds = measure_duration(
            partial(ppc.compose, model, parts, on_progress=reports.append)
        )
        fidelity, _ = FidelityScorer(model, soft.source_text).compute_fidelities(soft)
        rows.append([f"{seconds:.0f} s", f"{reports[0].fidelity:.1%}", f"{fidelity:.1%}"])
    print_table("Two soft prompts of n = 16", ["Time", "Concatenated", "Refined"], rows)


@app.command("reading")
def benchmark_reading(file: Path, passages: int = 12) -> None:
    """Measure the paper's reading comprehension, with and without `details`."""
    model, results_by_name = ppc.load_model(), defaultdict(list)
    for row in read_long_prompts(file, "passage")[:passages]:
        questions = [(each.question, each.answers[0]) for each in row.questions]
        for form, n in ("embedding", 16), ("adaptive", 4), ("adaptive", 16), ("adaptive", 64):
            for details in False, True:
                soft = ppc.compress(model, row.text, n, form=form, details=details)
                result = soft.fidelity or 0, ppc.what_was_lost(model, soft, questions)
                results_by_name[f"{form}, n = {n}{', details' * details}"].append(result)
    table = {}
    for name, results in results_by_name.items():
        answers = [answer for _, lost in results for answer in lost["answers"]]
        student, truncated, hard, none = torch.tensor(
            [[each["soft"], each["truncated"], each["hard"], each["none"]] for each in answers]
        ).mean(0)
        table[name] = [
            mean(fidelity for fidelity, _ in results),
            mean(lost["recall"] for _, lost in results),
            *(float((each - none) / (hard - none)) for each in (student, truncated)),
        ]
    rows = [[name, *(f"{share:.1%}" for share in shares)] for name, shares in table.items()]
    header = "Soft prompt", "Fidelity", "Recall", "Answers", "Answers, last n tokens"
    title = f"Reading ({len(answers)} questions; log-probability {hard:.1f} to {none:.1f})"
    print_table(title, header, rows)
    columns = zip(header[1:4], zip(*table.values(), strict=True), strict=False)
    figure = go.Figure([go.Bar(name=name, x=list(table), y=shares) for name, shares in columns])
    save_chart(figure.update_layout(yaxis_tickformat=".0%", template="simple_white"), "reading")


if __name__ == "__main__":
    app()
