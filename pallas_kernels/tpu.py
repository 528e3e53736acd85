"""Folds on a TPU, through Mosaic. Blocks of logits stream through vector memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.folds import Fold, Lanes, split_refs

_LANES = 256
_BLOCK_ROWS = 16  # a whole tile of bfloat16
_BLOCK_TOKENS = 16384  # 1 MB a block in float32


def run(
    fold: Fold, matrices: Lanes, scalars: Lanes, rows: Lanes | None = None, *, interpret: bool
) -> Lanes:
    """A `Runner`. The grid is blocks of runs by blocks of tokens, along which results stay put."""
    runs, vocab = len(scalars[0]), matrices[0].shape[1]
    width = min(_BLOCK_TOKENS, pl.cdiv(vocab, _LANES) * _LANES)
    # Chosen rows lie in different tiles, so each is a block of its own.
    height = min(runs, _BLOCK_ROWS) if rows is None else 1
    blocks, chosen = pl.cdiv(runs, height), rows or ()

    def kernel(*refs: Any) -> None:
        row_refs, matrix_refs, scalar_refs, results = split_refs(refs, chosen, matrices, scalars)
        block, first = pl.program_id(0), pl.program_id(1) * width

        @pl.when(first == 0)
        def _() -> None:
            for ref, value in zip(results, fold.start, strict=True):
                ref[...] = jnp.full(ref.shape, value)

        given = tuple(jnp.broadcast_to(ref[...], (height, _LANES)) for ref in scalar_refs)

        def read(index: Array, running: Lanes) -> Lanes:
            offset = pl.multiple_of(index * _LANES, _LANES)
            ids = first + offset + jax.lax.broadcasted_iota(jnp.int32, (height, _LANES), 1)
            pieces = [ref[:, pl.ds(offset, _LANES)].astype(jnp.float32) for ref in matrix_refs]
            for number, ref in enumerate(row_refs):
                pieces[number] = _row(pieces[number], ref[block])
            logits = tuple(jnp.where(ids < vocab, piece, -jnp.inf) for piece in pieces)
            return fold.step(running, ids, logits, given)

        steps = pl.cdiv(jnp.minimum(vocab - first, width), _LANES)
        running = jax.lax.fori_loop(0, steps, read, tuple(ref[...] for ref in results))
        for ref, value in zip(results, running, strict=True):
            ref[...] = value

    def matrix_spec(number: int) -> pl.BlockSpec:
        tall = min(len(matrices[number]), _BLOCK_ROWS)
        return pl.BlockSpec(
            (tall, width),
            lambda i, j, *refs: (jax.lax.div(refs[number][i], tall) if refs else i, j),
        )

    def by_run(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, height, columns), lambda i, *_: (i, 0, 0))

    found = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct((blocks, height, _LANES), value.dtype) for value in fold.start],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(chosen),
            grid=(blocks, pl.cdiv(vocab, width)),
            in_specs=[*map(matrix_spec, range(len(matrices))), *[by_run(1)] * len(scalars)],
            out_specs=[by_run(_LANES)] * len(fold.start),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=pltpu.InterpretParams() if interpret else False,
    )(*chosen, *matrices, *(jnp.resize(scalar, (blocks, height, 1)) for scalar in scalars))
    return tuple(lanes.reshape(-1, _LANES)[:runs] for lanes in found)


def _row(piece: Array, row: Array) -> Array:
    """The one row of a block that is the matrix's row `row`, as [1, lanes]."""
    wanted = jax.lax.broadcasted_iota(jnp.int32, piece.shape, 0) == jax.lax.rem(row, len(piece))
    return jnp.where(wanted, piece, -jnp.inf).max(axis=0, keepdims=True)
