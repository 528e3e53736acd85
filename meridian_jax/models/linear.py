"""Matrix products, with weights stored in the order that the device reads fastest.

Decoding multiplies a few rows by every weight, so its speed is the speed of reading them.
docs/performance.md has the measurements behind each choice here.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike


def best_tile(dtype: DTypeLike) -> int | None:
    """How many output features to store side by side, or None for plain `[out, in]`."""
    # Before JAX 0.12, XLA has no fast path for the batched product that tiles need.
    if jax.default_backend() != "cpu" or dtype != jnp.bfloat16 or jax.__version_info__ < (0, 12):
        return None
    simd = np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())
    return 32 if {"X86_V4", "AVX512F"}.intersection(simd) else 16  # two vectors of float32


class Linear(nnx.Module):
    """`x @ weight.T + bias`, accumulated in float32. It doubles as an embedding table.

    Attributes:
      weight: `[out, in]`, or `[ceil(out / tile), in, tile]` if tiled.
    """

    def __init__(
        self, weight: np.ndarray, bias: np.ndarray | None, *, dtype: DTypeLike, tile: int | None
    ) -> None:
        self.out_features = len(weight)
        self.tile = tile
        weight = weight.astype(dtype, copy=False)
        self.weight = nnx.Param(_to_tiles(weight, tile) if tile else jax.device_put(weight))
        self.bias = None if bias is None else nnx.Param(jax.device_put(bias.astype(np.float32)))

    def __call__(self, x: Array) -> Array:
        """[..., in] to [..., out] float32."""
        weight = self.weight[...]
        rows = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
        product = _tiled_product(rows, weight) if self.tile else _plain_product(rows, weight)
        y = product[: len(rows), : self.out_features].reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias[...]

    def embed(self, ids: Array) -> Array:
        """The weight's rows for `ids` [...], as [..., in] float32. Ids past the end are clipped."""
        ids = jnp.clip(ids, 0, self.out_features - 1)
        weight = self.weight[...]
        rows = weight[ids // self.tile, :, ids % self.tile] if self.tile else weight[ids]
        return rows.astype(jnp.float32)


def _contract(spec: str, rows: Array, weight: Array) -> Array:
    # Accelerators otherwise round float32 operands to fewer bits.
    precision = "highest" if weight.dtype == jnp.float32 else None
    return jnp.einsum(spec, rows, weight, precision=precision, preferred_element_type=jnp.float32)


def _plain_product(rows: Array, weight: Array) -> Array:
    if len(rows) == 1 and weight.dtype == jnp.bfloat16:
        rows = jnp.pad(rows, ((0, 1), (0, 0)))  # XLA's CPU path for one row is far slower.
    return _contract("mk,nk->mn", rows, weight)


def _tiled_product(rows: Array, tiles: Array) -> Array:
    # The explicit broadcast makes this a batched product, which reads the tiles where they lie.
    repeated = jnp.broadcast_to(rows, (len(tiles), *rows.shape))
    return _contract("bmk,bkt->bmt", repeated, tiles).swapaxes(0, 1).reshape(len(rows), -1)


@functools.partial(jax.jit, static_argnames="tile")
def _to_tiles(weight: Array, tile: int) -> Array:
    padded = jnp.pad(weight, ((0, -len(weight) % tile), (0, 0)))
    return padded.reshape(-1, tile, weight.shape[1]).swapaxes(1, 2)
