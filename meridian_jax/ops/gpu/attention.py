"""Attention for a GPU, with no loop, so that it stays inside a CUDA graph.

A Hopper card runs the kernel in `split_attention.py` where it can. Otherwise a conditional picks
the shortest of a few fixed prefixes of the KV cache that covers the filled slots.

B is the batch size, W the number of tokens per row in the forward pass, H the number of
query heads, G the number of KV heads, and D the head size.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from meridian_jax.ops import platform
from meridian_jax.ops.attention_inputs import Heads, Placement, Visibility
from meridian_jax.ops.derivatives import with_derivative_of
from meridian_jax.ops.gpu import attention_kernel
from meridian_jax.ops.gpu.kv_cache import QUERY_SLOTS, FlatKVCache
from meridian_jax.ops.gpu.softmax import MASKED_SCORE, merge_softmaxes
from meridian_jax.ops.rotary import split_heads

_SHORTEST_PREFIX = 512
# To save memory, queries attend in chunks with at most this many scores per head and row.
MOST_SCORES = 1 << 21


def prefix_lengths(capacity: int) -> list[int]:
    """Returns the KV cache lengths to compile attention for: powers of two, and the capacity."""
    powers = (_SHORTEST_PREFIX << n for n in range(capacity.bit_length()))
    return [*(length for length in powers if 4 * length <= 3 * capacity), capacity]


def attention(
    qkv: Array, cache: FlatKVCache, placement: Placement, heads: Heads, layer: ArrayLike
) -> tuple[Array, FlatKVCache]:
    """Stores keys and values and attends, as `ops.attention` does, with a `FlatKVCache`.

    The operands of both matmuls have the KV cache's dtype.
    """
    queries, keys, values = split_heads(qkv, placement.positions, heads, layer)
    batch, width, query_heads, dim = queries.shape
    repeats, scale = query_heads // heads.kv_heads, heads.score_scale
    fits = width * repeats <= QUERY_SLOTS
    cache = cache.store(queries if fits else queries[:, :, :0], keys, values, placement, layer)
    if queries.size == 0:
        return qkv[..., :0], cache
    grouped = queries.astype(cache.dtype).reshape(batch, width, heads.kv_heads, repeats, dim)
    visibility = Visibility.of(placement, heads.window)
    # A row with no real token, such as a free one, needs none of its slots.
    needed = jnp.where(placement.count > 0, placement.start + placement.count, 0)
    attend: Callable[..., Any] = functools.partial(_attend_to_a_prefix, layer=layer, scale=scale)
    if attention_kernel.can_run(cache):
        kernel = functools.partial(attention_kernel.attend, layer=layer, scale=scale)
        attend = with_derivative_of(attend, kernel)
    attended, cache = attend(cache, grouped.swapaxes(1, 2), visibility, needed)
    by_token = attended.reshape(batch, heads.kv_heads, width, -1).swapaxes(1, 2)
    return by_token.reshape(batch, width, -1), cache


def _attend_to_a_prefix(
    cache: FlatKVCache,
    queries: Array,
    visibility: Visibility,
    needed: Array,
    layer: ArrayLike,
    scale: float,
) -> tuple[Array, FlatKVCache]:
    """Attends in plain XLA. The arguments and the result are those of `attention_kernel.attend`."""
    lengths, count = prefix_lengths(cache.capacity), queries.shape[2] * queries.shape[3]
    # Made outside the conditional, the masks are made once for all layers.
    ring_size = cache.capacity if cache.ring else None
    masks = {length: visibility.sees(jnp.arange(length), ring_size) for length in lengths}
    starts = cache.first_query, cache.first_key(layer), cache.first_key(layer) + cache.capacity
    if not cache.slot_major:  # Inside a conditional, Triton's matmuls fuse only a dynamic slice.
        starts = jax.lax.optimization_barrier(tuple(map(jnp.int32, starts)))

    def attend_to_prefix(length: int) -> Array:
        with jax.named_scope(f"slots_{length}"):
            cached = cache.read(starts[1], length), cache.read(starts[2], length)
            if count > QUERY_SLOTS:
                return _attend_in_chunks(cache, scale, queries, *cached, masks[length])
            return _attend(cache.axes, scale, cache.read(starts[0], count), *cached, masks[length])

    attended = jax.lax.switch(
        sum((needed.max() > length).astype(jnp.int32) for length in lengths[:-1]),
        [functools.partial(attend_to_prefix, length) for length in lengths],
    )
    # Unless the next write is tied to this read, XLA copies the whole cache between them.
    return jax.lax.optimization_barrier((attended, cache))


def _attend_in_chunks(
    cache: FlatKVCache, scale: float, queries: Array, keys: Array, values: Array, visible: Array
) -> Array:
    """Attends in chunks, with `queries` [B, G, W, H / G, D] that do not fit the scratch slots."""
    batch, kv_heads, width, _, dim = queries.shape
    size, results = max(MOST_SCORES // visible.shape[2], 1), []
    for start in range(0, width, size):
        chunk = queries[:, :, start : start + size].reshape(batch, kv_heads, -1, dim)
        chunk = jnp.einsum(f"bgtd->{cache.axes}", chunk)
        mask = visible[:, start : start + size]
        results.append(_attend(cache.axes, scale, chunk, keys, values, mask))
    return jnp.concatenate(results, axis=2)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _attend(
    axes: str, scale: float, queries: Array, keys: Array, values: Array, visible: Array
) -> Array:
    """Computes masked attention [B, G, W * H / G, D]. `axes` names the operands' einsum axes."""
    precision = "highest" if keys.dtype == jnp.float32 else None
    matmul = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    scores = matmul(f"{axes.replace('t', 'q')},{axes}->bgqt", queries, keys)
    visible = jnp.repeat(visible, scores.shape[2] // visible.shape[1], axis=1)[:, None]
    scores = jnp.where(visible, scores * scale, MASKED_SCORE)
    if platform.has_triton():  # A softmax is one kernel launch with Triton, and three without.
        weights = jax.nn.softmax(scores)
    else:
        merged = merge_softmaxes(scores, jnp.ones_like(scores), axis=3)
        peak, total = (x[..., None] for x in merged)
        weights = jnp.exp(scores - peak) / total
    return matmul(f"bgqt,{axes}->bgqd", jnp.where(visible, weights, 0).astype(values.dtype), values)
