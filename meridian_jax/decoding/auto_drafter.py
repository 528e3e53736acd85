"""What `--drafter=auto` means for a target. docs/performance.md has the evidence behind it."""

from meridian_jax import defaults, memory
from meridian_jax.decoding.drafter_source import DraftModel
from meridian_jax.models import Checkpoint
from meridian_jax.models.transformer import tensor_shapes
from meridian_jax.ops import XLA, WeightFormat, platform

LOOKUP = "ngram"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CPU_DRAFTER = f"ngram+{DEFAULT_DRAFTER}:int8"

# A larger batch is bound by arithmetic, of which a quantized copy needs nearly as much.
LARGEST_SELF_DRAFTED_BATCH = 1

_LEAST_SELF_DRAFTED_WEIGHTS = 1e9  # Four bits cost a small model more of its drafts.
_SLOW_KERNELS = XLA, "portable"  # They multiply int4 no faster than bfloat16.
_MOST_MEMORY = 0.6  # The share that both copies' weights may take, to leave room for KV caches.


def choose(target: Checkpoint, format: WeightFormat, *, on_mesh: bool) -> str | DraftModel:
    """Returns the default pair's drafter, an int4 copy of the target, or else a lookup.

    The copy pays where a forward pass is bound by reading weights and the matmul reads int4 as it
    is stored. So far, only the native CPU kernels do that.
    """
    if target.name == defaults.TARGET:
        return DEFAULT_CPU_DRAFTER if platform.on_cpu() else DEFAULT_DRAFTER
    weights = memory.count(tensor_shapes(target.config))
    if weights < _LEAST_SELF_DRAFTED_WEIGHTS or on_mesh or format.quantization:
        return LOOKUP
    both = weights * (format.bytes_per_weight + WeightFormat(format.dtype, "int4").bytes_per_weight)
    fits = both <= _MOST_MEMORY * platform.host_memory()
    if fits and platform.default_kernels(format.dtype) not in _SLOW_KERNELS:
        return DraftModel(target, lookup_first=True, quantization="int4", is_self=True)
    return LOOKUP
