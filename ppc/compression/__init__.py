"""Compress a hard prompt, and measure what the soft prompt kept. Start at `training.py`."""

from ppc.compression.chunking import count_chunks as count_chunks
from ppc.compression.composition import compose as compose
from ppc.compression.composition import count_composed_tokens as count_composed_tokens
from ppc.compression.fidelity import measure_fidelity as measure_fidelity
from ppc.compression.operations import compress as compress
from ppc.compression.operations import compress_pair as compress_pair
from ppc.compression.operations import export_peft as export_peft
from ppc.compression.operations import prepare_for_peft as prepare_for_peft
from ppc.compression.operations import resolve_config as resolve_config
from ppc.compression.sweep import find_smallest as find_smallest
from ppc.compression.sweep import smallest as smallest
from ppc.compression.sweep import sweep_sizes as sweep_sizes
from ppc.compression.teacher import get_max_prompt_length as get_max_prompt_length

REVISION = 4  # raise it when results improve, so that stored ones are not returned instead
