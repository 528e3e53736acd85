"""Runs folds (streaming reductions over the vocabulary) on a GPU, as Mosaic GPU kernels.

Each row of logits is split into chunks. One warpgroup reduces one chunk, in registers.
"""

import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.folds import Fold, Lanes, split_refs

_LANES = 512  # Each of a warpgroup's 128 threads holds four lanes.
_TARGET_GRID_SIZE = 2048  # Rows are split no further once the grid has this many thread blocks.
_MIN_TILES_PER_CHUNK = 64  # Smaller chunks would leave the caller too many lanes to merge.


def run(
    fold: Fold, matrices: Lanes, scalars: Lanes, rows: Lanes | None = None, *, interpret: bool
) -> Lanes:
    """Implements `Runner` on a GPU, with a grid of reductions by chunks of the vocabulary."""
    if (missing := _LANES - matrices[0].shape[1]) > 0:
        matrices = tuple(
            jnp.pad(x, ((0, 0), (0, missing)), constant_values=-jnp.inf) for x in matrices
        )
    runs, vocab, chosen = len(scalars[0]), matrices[0].shape[1], rows or ()
    num_chunks = min(
        pl.cdiv(_TARGET_GRID_SIZE, runs), max(vocab // (_MIN_TILES_PER_CHUNK * _LANES), 1)
    )
    steps = pl.cdiv(vocab, num_chunks * _LANES)
    # A vector load must be aligned, and a row starts at a multiple of the vocabulary's size.
    layout = plgpu.Layout.WG_STRIDED((_LANES,), vec_size=math.gcd(vocab, 4))

    def kernel(*refs: Any) -> None:
        row_refs, matrix_refs, scalar_refs, results = split_refs(refs, chosen, matrices, scalars)
        block = jax.lax.axis_index("block")
        index, chunk = jax.lax.div(block, num_chunks), jax.lax.rem(block, num_chunks)
        sources = [ref[index] for ref in row_refs] or [index] * len(matrices)
        row_scalars = tuple(ref[index] for ref in scalar_refs)
        lane = plgpu.broadcasted_iota(jnp.int32, (_LANES,), 0, layout=layout)

        def read(step: Array, accumulators: Lanes) -> Lanes:
            # The last tile is moved back to stay inside the row, and its overlap is masked.
            first = (chunk * steps + step) * _LANES
            start = jnp.minimum(first, vocab - _LANES)
            tiles = (
                _load(ref.at[row, pl.ds(start, _LANES)], layout=layout, optimized=False)
                for ref, row in zip(matrix_refs, sources, strict=True)
            )
            ids = start + lane
            logits = tuple(jnp.where(ids >= first, x.astype(jnp.float32), -jnp.inf) for x in tiles)
            return fold.step(accumulators, ids, logits, row_scalars)

        accumulators = tuple(
            plgpu.layout_cast(jnp.full(_LANES, value), layout) for value in fold.start
        )
        for ref, value in zip(
            results, jax.lax.fori_loop(0, steps, read, accumulators), strict=True
        ):
            ref[index, pl.ds(chunk * _LANES, _LANES)] = value

    outputs = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((runs, num_chunks * _LANES), x.dtype) for x in fold.start],
        grid=(runs * num_chunks,),  # Any further axis of a CUDA grid ends at 65,535.
        grid_names=("block",),
        interpret=_interpreter() if interpret else None,
    )(*chosen, *matrices, *scalars)
    return tuple(outputs)


def _load(ref: Any, **options: Any) -> Array:
    # In JAX 0.10, `plgpu.load` also takes an index.
    takes_index = "idx" in inspect.signature(plgpu.load).parameters
    return plgpu.load(ref, *[()] * takes_index, **options)


def _interpreter() -> object:
    # JAX does not export this name.
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()
