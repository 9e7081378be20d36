"""python -m benchmarks.loading MODEL: the time and peak memory of `load_model`, on Linux."""

import resource
import time

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from ppc import load_model


def get_peak_resident_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(name: str, precision: str = "bfloat16") -> None:
    with torch.device("meta"):
        parameter_count = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(name)
        ).num_parameters()
    initial_bytes, start_time = get_peak_resident_bytes(), time.perf_counter()
    model = load_model(name, precision=getattr(torch, precision))
    print(f"{model}: {parameter_count:,} parameters in {time.perf_counter() - start_time:.1f} s")
    peaks = {"resident memory": get_peak_resident_bytes() - initial_bytes}
    if model.device.type == "cuda":
        peaks["GPU memory"] = torch.cuda.max_memory_allocated()
    for kind, byte_count in peaks.items():
        print(f"Peak {kind}: {byte_count / parameter_count:.2f} bytes per parameter")


if __name__ == "__main__":
    typer.run(main)
