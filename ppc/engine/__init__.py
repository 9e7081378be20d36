"""Load a model, and run batches of tokens after shared prefixes, with or without gradients."""

from ppc.engine.cuda_graph import CapturedStep as CapturedStep
from ppc.engine.cuda_graph import run_captured as run_captured
from ppc.engine.decode_cache import DecodeCache as DecodeCache
from ppc.engine.decode_cache import DecodeShape as DecodeShape
from ppc.engine.decode_cache import extend_prefixes as extend_prefixes
from ppc.engine.loader import load_model as load_model
from ppc.engine.memory import release_memory as release_memory
from ppc.engine.memory import translate_oom_errors as translate_oom_errors
from ppc.engine.model import Model as Model
from ppc.engine.prefix_cache import PackedKV as PackedKV
from ppc.engine.prefix_cache import PrefixCache as PrefixCache
from ppc.engine.prefix_cache import extend_prefix as extend_prefix
from ppc.engine.prefix_cache import prefill_prompt as prefill_prompt
from ppc.engine.prefix_cache import run_forward as run_forward
from ppc.engine.rotary import shift_rope_positions as shift_rope_positions
