"""Lower bounds on the memory that decoding needs, from the models' configs alone."""

import jax.numpy as jnp
from jax.sharding import Mesh

from meridian_jax.devices import memory
from meridian_jax.devices.mesh import MODEL, rows_per_group
from meridian_jax.drafters.loaders.protocol import DrafterMemory, LoadingTarget
from meridian_jax.models import ModelConfig
from meridian_jax.ops import WeightFormat, platform
from meridian_jax.ops.gpu.attention import MOST_SCORES

_FLOAT32 = 4


def min_bytes(
    target: LoadingTarget,
    drafter: DrafterMemory | None,
    mesh: Mesh | None,
    batch: int,
    capacity: int,
    depth: int,
    target_rows: int | None,
) -> dict[str, float]:
    """Returns the fewest bytes that a run needs on each device, by a description of their use.

    `drafter` is None for plain decoding. `ModelPair.check_memory` describes the last four.
    """
    shard = target.checkpoint.config.shard(1 if mesh is None else mesh.shape[MODEL])
    dtype = jnp.dtype(target.format.dtype)
    rows = batch and rows_per_group(mesh, batch)[0] + 1  # Prefill has a row of its own.
    weights = 0 if target_rows == 0 else memory.count(shard.tensor_shapes())
    needs = {"its weights": weights * target.format.bytes_per_weight}
    caches = (rows if target_rows is None else target_rows) * shard.cache_bytes(capacity, dtype)
    if drafter is not None:
        needs["the drafter's weights"] = drafter.weight_bytes
        caches += rows * capacity * drafter.cache_width * dtype.itemsize
    needs[f"the KV caches of a batch of {batch} with room for {capacity} tokens"] = caches
    if batch and target_rows is None:
        needs["temporaries"] = min_temporary_bytes(shard, target.format, rows - 1, capacity, depth)
    return needs


def min_temporary_bytes(
    config: ModelConfig, format: WeightFormat, batch: int, capacity: int, depth: int
) -> int:
    """Returns the bytes of the largest temporary of prefill or of a step, before compiling either.

    The compiler reuses one temporary's memory for the next, so this is a lower bound on the total.

    Args:
      config: The config of the target, or of one tensor-parallel shard of it.
      format: The dtype and quantization of the target's weights.
      batch: The number of rows on one device.
      capacity: The number of token positions per row in the KV cache.
      depth: The most draft tokens in one step.
    """
    verified, prefilled = batch * (depth + 1), min(platform.prefill_width(), capacity)
    logits = _FLOAT32 * verified * config.vocab_size
    mlp = _FLOAT32 * max(verified, prefilled) * 2 * config.intermediate_size
    if not platform.on_gpu():
        return max(logits, mlp)
    # Attention holds its scores in float32, and their softmax in the KV cache's dtype.
    pairs = max(verified * capacity, min(prefilled * capacity, MOST_SCORES))
    scores = (_FLOAT32 + jnp.dtype(format.dtype).itemsize) * config.num_heads * pairs
    upcasts = format.name == "bfloat16" and not platform.has_bfloat16() and verified > 1
    head = _FLOAT32 * config.vocab_size * config.hidden_size * upcasts
    return max(logits + head, mlp, scores)
