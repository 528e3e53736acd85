"""Decides where the kernel in `split_attention.py` runs, and calls it on a KV cache.

B is the batch size, W the number of tokens per row in the forward pass, H the number of query
heads, G the number of KV heads, and D the head size.
"""

import concurrent.futures
import functools
import importlib
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from meridian_jax.errors import check_choice
from meridian_jax.ops import platform
from meridian_jax.ops.attention_inputs import Placement, Visibility
from meridian_jax.ops.gpu.kv_cache import QUERY_SLOTS, FlatKVCache

_FORCING_VARIABLE = "MERIDIAN_GPU_ATTENTION"
_OLDEST_JAX = 0, 11, 2
_HEAD_SIZES = 64, 128, 256
_TILE = 64


def suits_device() -> bool:
    """Returns True on Hopper with a recent JAX, unless MERIDIAN_GPU_ATTENTION is `xla`."""
    choice = os.environ.get(_FORCING_VARIABLE) or "auto"
    check_choice(_FORCING_VARIABLE, choice, ("auto", platform.XLA))
    is_hopper = int(platform.compute_capability()) == 9
    return is_hopper and jax.__version_info__ >= _OLDEST_JAX and choice == "auto"


def can_run(cache: FlatKVCache) -> bool:
    """Returns whether the kernel suits this device and KV cache.

    On a real GPU it must also pass a small test, which runs once for each head size and dtype. If
    it fails, there is a warning.
    """
    dim = cache.entries.shape[-1]
    return (
        suits_device()
        and cache.dtype.itemsize == 2
        and dim in _HEAD_SIZES
        and not (cache.slot_major or cache.capacity % _TILE)
        and (platform.is_simulated() or _passes_check(dim, cache.dtype))
    )


def attend(
    cache: FlatKVCache,
    queries: Array,
    visibility: Visibility,
    needed: Array,
    layer: ArrayLike,
    scale: float,
) -> tuple[Array, FlatKVCache]:
    """Returns masked attention [B, G, W * H / G, D] in float32, and the KV cache to go on with.

    Args:
      cache: The KV cache. It holds the pass's keys and values, and its queries if they fit.
      queries: [B, G, W, H / G, D], in the KV cache's dtype.
      visibility: The attention mask.
      needed: [B] int32, the number of leading slots that each row may see.
      layer: The index of the layer.
      scale: The factor on the scores.
    """
    # Pallas takes a second to load.
    kernel = importlib.import_module("meridian_jax.ops.gpu.split_attention")
    repeats, queries = queries.shape[3], jax.lax.collapse(queries, 2, 4)
    count, first_key = queries.shape[2], cache.first_key(layer)
    source, first_query = cache.entries, cache.first_query
    if count > QUERY_SLOTS:
        source, first_query = jnp.pad(queries, ((0, 0), (0, 0), (0, -count % _TILE), (0, 0))), 0
    visible = visibility.sees(jnp.arange(cache.capacity), cache.capacity if cache.ring else None)
    sums = kernel.attend(
        source,
        cache.entries,
        jnp.array([first_query, first_key, first_key + cache.capacity], jnp.int32),
        jnp.minimum(needed, cache.capacity),
        kernel.pack_mask(jnp.repeat(visible, repeats, axis=1)),
        count=count,
        scale=scale,
    )
    # Unless the next write is tied to this read, XLA copies the whole cache between them.
    (total, weighted), cache = jax.lax.optimization_barrier((sums, cache))
    return weighted / jnp.where(total == 0, 1, total), cache


def check(dim: int, dtype: DTypeLike) -> None:
    """Raises unless the kernel agrees with float64 on one small causal pass."""
    capacity, start, width = 4096, 3000, 8
    shape = 1, 8, 2 * capacity + QUERY_SLOTS, dim
    entries = np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)
    keys, values, queries = np.split(np.float64(entries), [capacity, 2 * capacity], axis=2)

    @jax.jit
    def run(entries: Array) -> Array:
        visibility = Visibility.of(Placement.chain(jnp.array([start]), width), None)
        cache, own = FlatKVCache(entries, capacity, False), entries[:, :, -width:, None]
        return attend(cache, own, visibility, jnp.array([start + width]), 0, 0.25)[0]

    scores = queries[:, :, :width] @ keys.swapaxes(2, 3) * 0.25
    weights = np.exp(scores) * np.tri(width, capacity, start)
    expected = weights @ values / weights.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(run(entries), expected, atol=0.02)


@functools.cache
def _passes_check(dim: int, dtype: jnp.dtype) -> bool:
    # The check runs on another thread, so that it executes even if the caller is being traced.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        failure = pool.submit(check, dim, dtype).exception()
    if failure is not None:
        message = f"the attention kernel failed its check, so XLA runs instead: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return failure is None
