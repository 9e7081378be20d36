"""python -m scripts.build_first_screen: rebuild the Compress tab's initial result."""

import json
from dataclasses import replace

from ppc import resources
from ppc.jobs.compression import attach_soft_prompt, run_measurement
from ppc.jobs.compute import get_model
from ppc.jobs.inspection import run_comparison
from ppc.jobs.job import Job
from ppc.storage.prompt_library import load_soft_prompt
from ppc.ui import example_runs


def build_first_screen() -> None:
    """Store the soft prompt in float16, and omit its duration, which is another machine's."""
    run = example_runs.warm_up(resources.BUNDLED_MODEL)
    soft = load_soft_prompt(run)
    tensors = {k: v.half() if v.is_floating_point() else v for k, v in soft.tensors.items()}
    rounded = replace(soft, tensors={k: v.to(soft.tensors[k].dtype) for k, v in tensors.items()})
    measurement = run_measurement(Job(is_preview=True), run.model, rounded, horizon=64)
    measured = load_soft_prompt(measurement)
    replace(measured, tensors=tensors).save(example_runs.FIRST_SCREEN_SOFT_PROMPT)
    run = attach_soft_prompt(get_model(run.model), measured)
    opening, sampling = example_runs.DEFAULT_EXAMPLE.opening, example_runs.COMPARISON_SAMPLING
    for each in run, run_comparison(Job(is_preview=True), run.model, measured, opening, sampling):
        path = example_runs.FIRST_SCREEN_DIRECTORY / f"{each.kind}.json"
        path.write_text(json.dumps(each.to_json()) + "\n")


if __name__ == "__main__":
    build_first_screen()
