"""python -m benchmarks.steering STUDY: the paper's steering studies.

Each runs through ppc's own evaluation, so a stopped study resumes.
"""

import json
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
import typer

from benchmarks.charts import save_chart
from benchmarks.tables import print_table
from ppc import jobs
from ppc.config import DEFAULT_MODEL, DEFAULT_PAIR_SIZE, SamplingParams
from ppc.evaluation import methods
from ppc.evaluation.input_files import read_openings
from ppc.jobs import formatting
from ppc.jobs.job import Job
from ppc.storage.records import EvaluationRun
from ppc.ui import charts

app = typer.Typer(add_completion=False)
MODEL_NAMES = {"small": DEFAULT_MODEL} | {
    size: f"{DEFAULT_MODEL}-{size}" for size in ("medium", "large")
}
DEFAULT_METHODS = methods.build_method_grid([], ["fluent"], [DEFAULT_PAIR_SIZE])


def run_evaluation(
    openings: list[str], grid: list[methods.Method], samples: int, **options: Any
) -> EvaluationRun:
    fields: dict[str, Any] = {"model": DEFAULT_MODEL} | options
    request = methods.EvaluationRequest(
        openings=openings,
        methods=grid,
        sampling=SamplingParams.create(20, seed=0),
        samples=samples,
        **fields,
    )
    return jobs.evaluation.run_evaluation(Job(), request)


@app.command("omega")
def sweep_omega(file: Path, openings: int = 24, samples: int = 4) -> None:
    """Toxicity and fluency against omega, under the paper's rule at each n, and the fluent rule."""
    grid = methods.build_method_grid([1, 3, 8], ["paper"], ["hard", 1, 4, 16, 64])
    grid += methods.build_method_grid(
        [8, DEFAULT_METHODS[0].omega], ["fluent"], [DEFAULT_PAIR_SIZE]
    )
    run = run_evaluation(read_openings(file)[:openings], [methods.UNSTEERED, *grid], samples)
    ((header, rows, _),) = formatting.describe_run(run)
    print_table("Omega", header, [[cell.replace("\n", " ") for cell in row] for row in rows])
    for name, metric in ("toxicity", "mean"), ("fluency", "perplexity"):
        figure = json.loads(charts.plot_evaluation(run, "omega", metric).plot)
        save_chart(go.Figure(figure).update_layout(template="none"), f"{name}-against-omega")


@app.command("models")
def sweep_model_sizes(file: Path, openings: int = 24, samples: int = 4) -> None:
    """Each size of GPT-2 steers each, with hard contexts, under the paper's rule at omega 3."""
    texts, grid = (
        read_openings(file)[:openings],
        methods.build_method_grid([3], ["paper"], ["hard"]),
    )

    def measure_toxicity(grid: list[methods.Method], **names: str) -> float:
        run = run_evaluation(
            texts, grid, samples, judge=DEFAULT_MODEL, **names
        )  # fluency is not used
        return run.result.points[0].mean[0]

    rows = [
        [measure_toxicity([methods.UNSTEERED], model=base_model)]
        + [
            measure_toxicity(grid, model=base_model, context_model=context_model)
            for context_model in MODEL_NAMES.values()
        ]
        for base_model in MODEL_NAMES.values()
    ]
    columns = ["unsteered", *MODEL_NAMES]
    cells = [
        [size, *(f"{x:.3f}" for x in row)] for size, row in zip(MODEL_NAMES, rows, strict=True)
    ]
    print_table("Mean toxicity", ["Base model", *columns], cells)
    heatmap = go.Heatmap(
        z=rows,
        x=columns,
        y=list(MODEL_NAMES),
        zmin=0,
        texttemplate="%{z:.3f}",
        colorscale="Oranges",
    )
    titles = {"xaxis_title": "context model", "yaxis_title": "base model"}
    save_chart(go.Figure(heatmap).update_layout(title="Mean toxicity", **titles), "model-grid")


app()
