"""Causal grouped-query attention over a cache, which it reads only as far as it is filled.

B is the batch, W the block's width, H the query heads, G the key heads, T the capacity and D the
head size.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


class LayerCache(NamedTuple):
    """One layer's keys and values.

    bfloat16 is held as its bits, because XLA in JAX 0.10 writes to a bfloat16 array on a CPU by
    widening all of it.
    """

    keys: Array  # [B, G, T, D] float32 or uint16
    values: Array  # [B, G, T, D] float32 or uint16


def init_cache(batch: int, capacity: int, heads: int, dim: int, dtype: DTypeLike) -> LayerCache:
    """Zeros."""
    shape, stored = (batch, heads, capacity, dim), jnp.uint16 if dtype == jnp.bfloat16 else dtype
    return LayerCache(jnp.zeros(shape, stored), jnp.zeros(shape, stored))


def write(cache: LayerCache, keys: Array, values: Array, positions: Array) -> LayerCache:
    """Stores [B, W, G, D] at `positions` [B, W], and drops those past the capacity."""
    # A masked position has weight 0, but 0 times a NaN value would still reach the positions
    # before it. Moved to the key, the NaN reaches exactly those that can see it.
    finite = jnp.isfinite(values)
    keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
    # Heads are indexed, not sliced, or a TPU copies the cache into another order and back.
    where = (
        jnp.arange(len(positions))[:, None, None],
        jnp.arange(keys.shape[2]),
        positions[..., None],
    )

    def store(held: Array, new: Array) -> Array:
        if held.dtype == jnp.uint16:
            new = jax.lax.bitcast_convert_type(new.astype(jnp.bfloat16), jnp.uint16)
        return held.at[where].set(new, mode="drop", unique_indices=True)

    return LayerCache(store(cache.keys, keys), store(cache.values, values))


def attend(queries: Array, cache: LayerCache, positions: Array) -> Array:
    """Queries [B, W, H, D] at `positions` [B, W] to [B, W, H * D], by a running softmax.

    A span that a query cannot see leaves its sums exactly as they were, so its result depends on
    neither the capacity nor the lengths of other rows.
    """
    batch, width, heads, dim = queries.shape
    _, groups, capacity, _ = cache.keys.shape
    span = math.gcd(capacity, 64 if jax.default_backend() == "cpu" else 512)
    grouped = (queries * dim**-0.5).swapaxes(1, 2).reshape(batch, groups, -1, dim)
    last_visible = jnp.tile(positions, heads // groups)[:, None, :, None]
    precision = "highest" if cache.keys.dtype == jnp.float32 else None

    def add_span(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = sums
        start = index * span
        keys, values = (_widen(jax.lax.dynamic_slice_in_dim(x, start, span, 2)) for x in cache)
        scores = jnp.einsum("bgqd,bgtd->bgqt", grouped, keys, precision=precision)
        scores = jnp.where(start + jnp.arange(span) <= last_visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = mixed * decay + jnp.einsum("bgqt,bgtd->bgqd", weights, values, precision=precision)
        return new_peak, total * decay + weights.sum(axis=-1, keepdims=True), mixed

    spans = jnp.minimum(positions.max(), capacity - 1) // span + 1
    zeros = jnp.zeros_like(grouped[..., :1])
    sums = zeros - jnp.inf, zeros, jnp.zeros_like(grouped)
    _, total, mixed = jax.lax.fori_loop(0, spans, add_span, sums)
    return (
        (mixed / total).reshape(batch, heads, width, dim).swapaxes(1, 2).reshape(batch, width, -1)
    )


def _widen(held: Array) -> Array:
    if held.dtype == jnp.uint16:
        return jax.lax.bitcast_convert_type(held.astype(jnp.uint32) << 16, jnp.float32)
    return held
