"""Compress a hard prompt: training data, the compressors, the training loop and fidelity."""

from ppc.compression.api import compress as compress
from ppc.compression.api import create_compression_job as create_compression_job
from ppc.compression.chunking import count_chunks as count_chunks
from ppc.compression.composition import compose as compose
from ppc.compression.composition import count_composed_tokens as count_composed_tokens
from ppc.compression.composition import create_composition_job as create_composition_job
from ppc.compression.joint_pair import PairCompressionJob as PairCompressionJob
from ppc.compression.joint_pair import compress_pair as compress_pair
from ppc.compression.measurement import MeasurementJob as MeasurementJob
from ppc.compression.measurement import measure_fidelity as measure_fidelity
from ppc.compression.sweep import Sweep as Sweep
from ppc.compression.sweep import find_smallest as find_smallest
from ppc.compression.sweep import smallest as smallest
from ppc.compression.sweep import sweep_sizes as sweep_sizes
from ppc.compression.teacher import get_max_prompt_length as get_max_prompt_length
from ppc.compression.trainer import CompressionJob as CompressionJob

REVISION = 3  # raise it when results improve, so that stored ones are not returned instead
