"""Folds on a GPU, through Mosaic GPU. A warpgroup reads its share of a row into registers."""

import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.folds import Fold, Lanes, split_refs

_LANES = 512  # four for each of a warpgroup's threads
_ENOUGH_BLOCKS = 2048
_LEAST_STEPS = 64  # Each share of a row adds its lanes to what the caller must merge.


def run(
    fold: Fold, matrices: Lanes, scalars: Lanes, rows: Lanes | None = None, *, interpret: bool
) -> Lanes:
    """A `Runner`. The grid is runs by shares of the vocabulary."""
    if (missing := _LANES - matrices[0].shape[1]) > 0:
        matrices = tuple(
            jnp.pad(x, ((0, 0), (0, missing)), constant_values=-jnp.inf) for x in matrices
        )
    runs, vocab, chosen = len(scalars[0]), matrices[0].shape[1], rows or ()
    shares = min(pl.cdiv(_ENOUGH_BLOCKS, runs), max(vocab // (_LEAST_STEPS * _LANES), 1))
    steps = pl.cdiv(vocab, shares * _LANES)
    # A vector load must be aligned, and a row starts at a multiple of the vocabulary's size.
    layout = plgpu.Layout.WG_STRIDED((_LANES,), vec_size=math.gcd(vocab, 4))

    def kernel(*refs: Any) -> None:
        row_refs, matrix_refs, scalar_refs, results = split_refs(refs, chosen, matrices, scalars)
        index, share = jax.lax.axis_index("run"), jax.lax.axis_index("share")
        sources = [ref[index] for ref in row_refs] or [index] * len(matrices)
        given = tuple(ref[index] for ref in scalar_refs)
        lane = plgpu.broadcasted_iota(jnp.int32, (_LANES,), 0, layout=layout)

        def read(step: Array, running: Lanes) -> Lanes:
            # The last piece backs up to stay inside the row, and masks what was read before.
            first = (share * steps + step) * _LANES
            start = jnp.minimum(first, vocab - _LANES)
            pieces = (
                _load(ref.at[row, pl.ds(start, _LANES)], layout=layout, optimized=False)
                for ref, row in zip(matrix_refs, sources, strict=True)
            )
            ids = start + lane
            logits = tuple(jnp.where(ids >= first, x.astype(jnp.float32), -jnp.inf) for x in pieces)
            return fold.step(running, ids, logits, given)

        running = tuple(plgpu.layout_cast(jnp.full(_LANES, value), layout) for value in fold.start)
        for ref, value in zip(results, jax.lax.fori_loop(0, steps, read, running), strict=True):
            ref[index, pl.ds(share * _LANES, _LANES)] = value

    found = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((runs, shares * _LANES), x.dtype) for x in fold.start],
        grid=(runs, shares),
        grid_names=("run", "share"),
        interpret=_interpreter() if interpret else None,
    )(*chosen, *matrices, *scalars)
    return tuple(found)


def _load(ref: Any, **options: Any) -> Array:
    # JAX 0.10 wants an index too.
    takes_index = "idx" in inspect.signature(plgpu.load).parameters
    return plgpu.load(ref, *[()] * takes_index, **options)


def _interpreter() -> object:
    # JAX does not export this name.
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()
