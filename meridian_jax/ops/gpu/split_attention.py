"""Split-KV attention (flash decoding) for Hopper GPUs, as a Mosaic GPU kernel.

A thread block takes 64 queries of one KV head, and every S-th tile of that row's filled KV cache,
which it reads in place. XLA then merges the S partial softmaxes. Unlike `attention.py`, this needs
no conditional, writes no scores to memory, and reads no more for a short row in a long batch.

B is the batch size, G the number of KV heads, Q the queries for each KV head, D the head size, and
T the capacity of one layer's KV cache.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from meridian_jax.ops.gpu.softmax import MASKED_SCORE, merge_softmaxes

TILE = 64  # The queries of one thread block, and the keys of one step. A `wgmma` needs 64 rows.

_WORD = 32  # The mask has one bit for each slot, packed in words of this many.
_STAGES = 2  # The tiles of keys and values that are on their way to shared memory at once.
_THREAD_BLOCKS = 256  # The KV cache is split until there are about two for each of an H100's cores.
_MOST_SPLITS = 16


@functools.partial(jax.jit, static_argnames=("count", "scale"))
@jax.named_scope("split_attention")
def attend(
    queries: Array,
    entries: Array,
    starts: Array,
    needed: Array,
    mask: Array,
    *,
    count: int,
    scale: float,
) -> tuple[Array, ...]:
    """Returns the softmax's denominators and the weighted sums of values, each [B, G, Q, D].

    Args:
      queries: [B, G, any, D], with room for whole tiles of queries after the first.
      entries: [B, G, any, D], an array that holds T keys and T values, in the queries' dtype.
      starts: [3] int32, the index of the first query, the first key and the first value.
      needed: [B] int32, the number of leading slots that any of a row's queries may see.
      mask: The result of `pack_mask`.
      count: Q.
      scale: The factor on the scores.
    """
    (batch, kv_heads, _, dim), (_, words, padded) = entries.shape, mask.shape
    groups = batch * kv_heads * (padded // TILE)
    splits = min(max(_THREAD_BLOCKS // groups, 1), _MOST_SPLITS, words * _WORD // TILE)
    shape = batch, kv_heads, splits, padded
    layout = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    tiles = plgpu.SMEM((_STAGES, TILE, dim), entries.dtype, transforms=layout)
    weighted, peak, total = plgpu.kernel(
        functools.partial(_kernel, scale),
        out_type=[jax.ShapeDtypeStruct(x, jnp.float32) for x in ((*shape, dim), shape, shape)],
        scratch_types=[
            plgpu.SMEM((TILE, dim), entries.dtype, transforms=layout),
            tiles,
            tiles,
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        ],
        grid=(groups * splits,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        kernel_name="split_attention",
    )(queries, entries, starts, needed, mask)
    parts = jnp.broadcast_arrays(peak[..., None], total[..., None], weighted)
    return merge_softmaxes(*(part[:, :, :, :count] for part in parts), axis=2)[1:]


def pack_mask(visible: Array) -> Array:
    """Packs `visible` [B, Q, T] bool as [B, T / 32, Q] int32, with Q padded to whole tiles."""
    bits = jnp.int32(visible).reshape(*visible.shape[:2], -1, _WORD) << jnp.arange(_WORD)
    words = bits.sum(axis=-1).swapaxes(1, 2)
    return jnp.pad(words, ((0, 0), (0, 0), (0, -words.shape[2] % TILE)))


def _kernel(scale: float, *refs: Any) -> None:
    queries, entries, starts, needed, mask, weighted_out, peak_out, total_out, *scratch = refs
    query_tile, key_tiles, value_tiles, has_queries, has_tiles = scratch
    _, kv_heads, splits, padded, dim = weighted_out.shape
    rest, split = _divmod(jax.lax.axis_index("block"), splits)
    rest, query_block = _divmod(rest, padded // TILE)
    row, head = _divmod(rest, kv_heads)
    own_queries = pl.ds(query_block * TILE, TILE)
    first_query, first_key, first_value = (starts[index] for index in range(3))
    steps = jax.lax.div(jax.lax.div(needed[row] + TILE - 1, TILE) + splits - 1 - split, splits)

    def first_slot(step: Any) -> Array:
        return (step * splits + split) * TILE

    def fetch(step: Any, stage: Any) -> None:
        @pl.when(step < steps)
        def _() -> None:
            for first, tiles in ((first_key, key_tiles), (first_value, value_tiles)):
                source = entries.at[row, head, pl.ds(first + first_slot(step), TILE)]
                plgpu.copy_gmem_to_smem(source, tiles.at[stage], has_tiles.at[stage])

    def visible_at(step: Array) -> Array:
        """Unpacks the mask [queries, slots] of one step."""
        first_word = jax.lax.div(first_slot(step), _WORD)
        low, high = (
            _as_columns(
                plgpu.load(
                    mask.at[row, first_word + word, own_queries],
                    layout=plgpu.Layout.WGMMA.reduce(1),
                    optimized=False,
                ),
                TILE,
            )
            for word in range(TILE // _WORD)
        )
        slot = plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), 1, layout=plgpu.Layout.WGMMA)
        return (jnp.where(slot < _WORD, low, high) >> (slot & _WORD - 1)) & 1 != 0

    def attend_to_tile(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        (weighted, peak, total), stage = carry, jax.lax.rem(step, _STAGES)
        visible = visible_at(step)
        plgpu.barrier_wait(has_tiles.at[stage])

        def score(accumulator: Any) -> Array:
            plgpu.wgmma(accumulator, query_tile, key_tiles.at[stage].transpose((1, 0)))
            return accumulator[...]

        scores = pl.run_scoped(score, plgpu.ACC((TILE, TILE), jnp.float32))
        scores = jnp.where(visible, scores * scale, MASKED_SCORE)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights = jnp.where(visible, jnp.exp(scores - _as_columns(new_peak, TILE)), 0)
        decay = jnp.exp(peak - new_peak)

        def add_values(accumulator: Any) -> None:
            plgpu.wgmma(accumulator, weights.astype(entries.dtype), value_tiles.at[stage])

        weighted = pl.run_state(add_values)(plgpu.ACC.init(weighted * _as_columns(decay, dim)))
        fetch(step + _STAGES, stage)
        return weighted, new_peak, total * decay + weights.sum(axis=1)

    source = queries.at[row, head, pl.ds(first_query + query_block * TILE, TILE)]
    plgpu.copy_gmem_to_smem(source, query_tile, has_queries)
    for stage in range(_STAGES):
        fetch(stage, stage)
    plgpu.barrier_wait(has_queries)
    start = (
        plgpu.layout_cast(jnp.zeros((TILE, dim)), plgpu.Layout.WGMMA),
        *(
            plgpu.layout_cast(jnp.full(TILE, value), plgpu.Layout.WGMMA.reduce(1))
            for value in (MASKED_SCORE, np.float32(0))
        ),
    )
    results = jax.lax.fori_loop(0, steps, attend_to_tile, start)
    for ref, result in zip((weighted_out, peak_out, total_out), results, strict=True):
        ref[row, head, split, own_queries] = result


def _divmod(index: Array, size: int) -> tuple[Array, Array]:
    return jax.lax.div(index, size), jax.lax.rem(index, size)


def _as_columns(vector: Array, count: int) -> Array:
    return jax.lax.broadcast_in_dim(vector, (len(vector), count), (0,))
