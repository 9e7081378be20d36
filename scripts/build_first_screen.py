"""python -m scripts.build_first_screen: rebuild the Compress tab's initial result."""

import json
from dataclasses import replace

from ppc import resources
from ppc.jobs.compression import MeasurementRequest, attach_soft_prompt
from ppc.jobs.compute import get_model
from ppc.jobs.preview import create_comparison_request
from ppc.jobs.runner import JobContext, JobRequest, run_job
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import Run
from ppc.ui import example_runs


def run_preview(request: JobRequest) -> Run:
    *_, update = run_job(request, JobContext(is_preview=True))
    return update.run


def build_first_screen() -> None:
    """Store the soft prompt in float16, and omit its duration, which is another machine's."""
    run = example_runs.warm_up(resources.BUNDLED_MODEL)
    soft = load_soft_prompt(run)
    tensors = {name: tensor.half() for name, tensor in soft.tensors.items()}
    rounded = replace(soft, tensors={name: tensor.float() for name, tensor in tensors.items()})
    measurement = run_preview(MeasurementRequest(run.model, rounded, horizon=64))
    measured = load_soft_prompt(measurement)
    replace(measured, tensors=tensors).save(example_runs.FIRST_SCREEN_SOFT_PROMPT)
    run = attach_soft_prompt(get_model(run.model), measured)
    opening, sampling = example_runs.DEFAULT_EXAMPLE.opening, example_runs.COMPARISON_SAMPLING
    for each in run, run_preview(create_comparison_request(run, opening, sampling)):
        path = example_runs.FIRST_SCREEN_DIRECTORY / f"{each.kind}.json"
        path.write_text(json.dumps(each.to_json()) + "\n")


if __name__ == "__main__":
    build_first_screen()
