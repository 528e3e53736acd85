"""Grouped-query attention over a KV cache, with the rotation and the cache write that precede it.

B is the batch size, W the number of tokens in the block, H the number of query heads, G the number
of KV heads, and D the head size.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from meridian_jax.ops.attention_inputs import Heads, KVCache, Placement
from meridian_jax.ops.cpu import calls
from meridian_jax.ops.platform import XLA, attention_span, from_storage, storage_dtype, to_storage
from meridian_jax.ops.rowwise import rms_norm


def init_kv_cache(
    heads: Heads, batch: int, capacity: int, dtype: DTypeLike, kernels: str = XLA
) -> KVCache:
    """Returns an empty KV cache with at least `capacity` slots for each row."""
    leading, dtype = (batch, heads.kv_heads, len(heads.frequencies)), jnp.dtype(dtype)
    if kernels != XLA:
        return calls.init_kv_cache(leading, capacity, heads.dim, dtype, kernels)
    shape, stored = (*leading, capacity, heads.dim), storage_dtype(dtype)
    return KVCache(jnp.zeros(shape, stored), jnp.zeros(shape, stored), dtype, XLA)


def attention(
    qkv: Array, cache: KVCache, placement: Placement, heads: Heads, layer: ArrayLike = 0
) -> tuple[Array, KVCache]:
    """Stores a block's keys and values in one layer of the KV cache, and attends with its queries.

    The cache is read only as far as it is filled. A token's result depends on nothing that it does
    not see, even if that holds NaN. A token that sees nothing gets zeros.

    Args:
      qkv: [B, W, (H + 2 * G) * D] float32, the queries, keys and values before norm and rotation.
        With no query heads, the call only stores.
      cache: The KV cache. Its `kernels` do the work.
      placement: The block's slots, positions and mask.
      heads: The rotation, the norm and the window.
      layer: The index into `cache` and `heads`.

    Returns:
      The attended values [B, W, H * D] in float32, and the updated cache.
    """
    if cache.kernels != XLA:
        return calls.attention(qkv, cache, placement, heads, layer)
    queries, keys, values = split_heads(qkv, placement.positions, heads, layer)
    cache = _write(cache, keys, values, placement, layer)
    if queries.size == 0:
        return qkv[..., :0], cache
    visibility = _Visibility.of(placement, heads.window)
    return _attend_filled(queries, cache, visibility, jnp.asarray(layer)), cache


def split_heads(
    qkv: Array, positions: Array, heads: Heads, layer: ArrayLike = 0
) -> tuple[Array, Array, Array]:
    """Returns normalized and rotated queries [B, W, H, D] and keys [B, W, G, D], and the values."""
    stacked = qkv.reshape(*qkv.shape[:2], -1, heads.dim)
    query_heads = stacked.shape[2] - 2 * heads.kv_heads
    queries, keys, values = jnp.split(stacked, [query_heads, query_heads + heads.kv_heads], axis=2)
    if heads.qk_norm is not None:
        queries = rms_norm(queries, heads.qk_norm[:, 0], layer, heads.eps)
        keys = rms_norm(keys, heads.qk_norm[:, 1], layer, heads.eps)
    angles = positions[..., None, None].astype(jnp.float32) * heads.frequencies[layer]
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(x: Array) -> Array:
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    return rotate(queries), rotate(keys), values


def _write(
    cache: KVCache, keys: Array, values: Array, placement: Placement, layer: ArrayLike
) -> KVCache:
    batch, width, kv_heads, _ = keys.shape
    # A hidden slot has weight 0, but 0 times a NaN value would still reach every query. Moved to
    # the key, the NaN reaches exactly the queries that see it.
    finite = jnp.isfinite(values)
    keys, values = jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)
    offsets = jnp.arange(width)
    slots = placement.start[:, None] + offsets
    stored = (offsets < placement.count[:, None]) & (slots >= 0)
    slots = jnp.where(stored, slots, cache.keys.shape[3] + offsets)
    # Heads are indexed, not sliced, or a TPU copies the cache into another order and back.
    where = jnp.arange(batch)[:, None, None], jnp.arange(kv_heads), layer, slots[..., None]

    def store(held: Array, new: Array) -> Array:
        return held.at[where].set(to_storage(new, held.dtype), mode="drop", unique_indices=True)

    keys, values = store(cache.keys, keys), store(cache.values, values)
    return dataclasses.replace(cache, keys=keys, values=values)


class _Visibility(NamedTuple):
    """Which slots each token sees."""

    first: Array  # [B, W], the first slot before the block that is inside the window
    start: Array  # [B], the block's first slot
    end: Array  # [B, W], one past the last slot that it sees
    block: Array | None  # [B, W, W], unless it sees every slot from `first` to `end`

    @staticmethod
    def of(placement: Placement, window: int | None) -> "_Visibility":
        start, positions, mask = placement.start, placement.positions, placement.mask
        offsets = jnp.arange(positions.shape[1])
        reach = offsets + 1 if mask is None else jnp.full_like(offsets, len(offsets))
        end = start[:, None] + jnp.minimum(reach, placement.count[:, None])
        if window is None:
            return _Visibility(jnp.zeros_like(positions), start, end, mask)
        near = positions[:, :, None] - positions[:, None, :] < window
        first = jnp.minimum(positions - window + 1, start[:, None])
        return _Visibility(first, start, end, near if mask is None else near & mask)

    def sees(self, slots: Array) -> Array:
        """Returns [B, W, slots] bool."""
        visible = (self.first[..., None] <= slots) & (slots < self.end[..., None])
        if self.block is None:
            return visible
        offsets = (slots - self.start[:, None])[:, None]
        return visible & ((offsets < 0) | jnp.take_along_axis(self.block, offsets, 2, mode="clip"))


def _attend(
    queries: Array, cache: KVCache, visibility: _Visibility, layer: Array, *, skip_unseen: bool
) -> Array:
    """Attends to one span of slots after another, with a running softmax.

    A span that a query does not see leaves its sums exactly as they were, so its result depends on
    neither the capacity nor the lengths of other rows.
    """
    batch, width, query_heads, dim = queries.shape
    _, kv_heads, _, capacity, _ = cache.keys.shape
    span = math.gcd(capacity, attention_span())
    grouped = (queries * dim**-0.5).swapaxes(1, 2).reshape(batch, kv_heads, -1, dim)
    precision = "highest" if cache.dtype == jnp.float32 else None

    def read(held: Array, start: Array) -> Array:
        corner = jnp.array([0, 0, layer, start, 0])
        part = jax.lax.dynamic_slice(held, tuple(corner), (batch, kv_heads, 1, span, dim))
        return from_storage(part[:, :, 0]).astype(jnp.float32)

    def add_span(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = sums
        keys, values = read(cache.keys, index * span), read(cache.values, index * span)
        visible = visibility.sees(index * span + jnp.arange(span))
        scores = jnp.einsum("bgqd,bgtd->bgqt", grouped, keys, precision=precision)
        scores = jnp.where(
            jnp.tile(visible, (query_heads // kv_heads, 1))[:, None], scores, -jnp.inf
        )
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = mixed * decay + jnp.einsum("bgqt,bgtd->bgqd", weights, values, precision=precision)
        return new_peak, total * decay + weights.sum(axis=-1, keepdims=True), mixed

    first: ArrayLike = 0
    end: ArrayLike = capacity // span
    if skip_unseen:
        first = jnp.maximum(visibility.first.min(), 0) // span
        end = jnp.minimum((visibility.end.max() + span - 1) // span, end)
    zeros = jnp.zeros_like(grouped[..., :1])
    sums = zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(grouped)
    _, total, mixed = jax.lax.fori_loop(first, end, add_span, sums)
    attended = (mixed / jnp.where(total == 0, 1, total)).reshape(batch, query_heads, width, dim)
    return attended.swapaxes(1, 2).reshape(batch, width, -1)


@jax.custom_jvp
def _attend_filled(queries: Array, cache: KVCache, visibility: _Visibility, layer: Array) -> Array:
    return _attend(queries, cache, visibility, layer, skip_unseen=True)


@_attend_filled.defjvp
def _attend_filled_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    # Reverse mode needs a loop of fixed length, so the derivative reads every span.
    return jax.jvp(functools.partial(_attend, skip_unseen=False), primals, tangents)
