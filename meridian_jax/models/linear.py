"""Matrix products, with weights stored in the order that the device reads fastest.

Decoding multiplies a few rows by every weight, so its speed is the speed of reading them.
docs/performance.md has the measurements behind each choice here.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from numpy._core._multiarray_umath import __cpu_features__

_TILE = 32  # outputs that lie side by side
_ALIGNMENT = 64  # bytes. XLA copies an array that starts elsewhere.
_FUSED_ROWS = 6
_FUSING = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT"}
_MATRIX_ROWS = 64  # From here on, the matrix product beats multiplying and summing.
# Such a CPU multiplies bfloat16 and int8 as they are, and is slowed by what spares others widening.
_NARROW_PRODUCTS = __cpu_features__.get("AVX512BF16", False)
# Bytes. Small pieces suit a cache, but XLA's time to load a program grows as their number squared.
_SMALL_PIECE = 8 << 20
_PIECE = 32 << 20 if _NARROW_PRODUCTS else _SMALL_PIECE


def tiles_pay(dtype: DTypeLike) -> bool:
    """Whether to store tiles. Before JAX 0.12, XLA has no fast path for their batched product."""
    narrow = jnp.dtype(dtype) == jnp.bfloat16 or (dtype == jnp.int8 and not _NARROW_PRODUCTS)
    return narrow and jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 12)


def for_passes(weights: Any, rows: int) -> tuple[Any, dict[str, str]]:
    """The weights and compiler options of a program whose passes have at least this many rows.

    A tiled product repeats its rows for each tile. A CPU with narrow products wants smaller pieces
    for several rows, so that the copies stay in cache. On any other, fusing the repeat into the
    product pays from about six rows on, and XLA can only be asked for that in all of a program.
    """
    tiled = any(tiles_pay(jnp.result_type(leaf)) for leaf in jax.tree.leaves(weights))
    if not tiled or rows < (2 if _NARROW_PRODUCTS else _FUSED_ROWS):
        return weights, {}

    def suited(node: Any) -> Any:
        if isinstance(node, Linear) and node.tiled:
            node = jax.tree.map(lambda leaf: leaf, node)  # a copy that shares the arrays
            node.fused = not _NARROW_PRODUCTS
            node.pieces = _params(view for piece in node.pieces for view in _views(piece[...]))
        return node

    weights = jax.tree.map(suited, weights, is_leaf=lambda node: isinstance(node, Linear))
    return weights, {} if _NARROW_PRODUCTS else _FUSING


class Linear(nnx.Module):
    """`x @ weight.T + bias`, accumulated in float32.

    Args:
      parts: each [some outputs, in]. Their outputs lie side by side.
      bias: [all outputs], or None.
      dtype: of the weights, and of the rows that they multiply.
      tiled: store [out / 32, in, 32] and not [out, in].
    """

    def __init__(
        self,
        parts: Sequence[np.ndarray],
        bias: np.ndarray | None = None,
        *,
        dtype: DTypeLike,
        tiled: bool,
    ) -> None:
        self.out_features, self.dtype, self.tiled = sum(map(len, parts)), jnp.dtype(dtype), tiled
        self.fused = False  # See `for_passes`.
        parts = [part.astype(dtype, copy=False) for part in parts]
        pieces = _split(_to_tiles(parts), _PIECE) if tiled else [_join(parts)]
        self.pieces = _params(jax.device_put(pieces))
        self.bias = None if bias is None else nnx.Param(jax.device_put(bias.astype(np.float32)))

    def __call__(self, x: Array) -> Array:
        """[..., in] to [..., out] float32."""
        pieces = [piece[...] for piece in self.pieces]
        rows = x.reshape(-1, x.shape[-1]).astype(self.dtype)
        if self.fused and self.tiled:
            # The fused product widens its weights, which a loop would hoist. It takes no integers.
            rows, pieces = jax.lax.optimization_barrier((rows, pieces))
            if self.dtype == jnp.int8:
                rows, pieces = jax.tree.map(jnp.float32, (rows, pieces))
        product = _tiled_product(rows, pieces) if self.tiled else _plain_product(rows, *pieces)
        y = product[: len(rows), : self.out_features].reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias[...]

    def embed(self, ids: Array) -> Array:
        """The weight's rows for `ids` [...], as [..., in] float32. Ids past the end are clipped."""
        ids = jnp.clip(ids, 0, self.out_features - 1)
        if self.tiled:
            return _tiled_rows([piece[...] for piece in self.pieces], ids)
        [weight] = self.pieces
        if jax.default_backend() != "cpu":
            return weight[...][ids].astype(jnp.float32)
        # As bits, or XLA in JAX 0.10 widens the whole table first. A TPU would copy it to get them.
        table, ids = jax.lax.optimization_barrier((weight[...], ids))
        bits = jax.lax.bitcast_convert_type(table, f"uint{8 * self.dtype.itemsize}")
        return jax.lax.bitcast_convert_type(bits[ids], self.dtype).astype(jnp.float32)


def _contract(spec: str, rows: Array, weight: Array) -> Array:
    if weight.dtype == jnp.int8:
        return jnp.einsum(spec, rows, weight, preferred_element_type=jnp.int32).astype(jnp.float32)
    # Accelerators otherwise round float32 operands to fewer bits.
    precision = "highest" if weight.dtype == jnp.float32 else None
    return jnp.einsum(spec, rows, weight, precision=precision, preferred_element_type=jnp.float32)


def _plain_product(rows: Array, weight: Array) -> Array:
    direct = weight.dtype == jnp.int8 or (len(rows) == 1 and weight.dtype == jnp.float32)
    if direct or len(rows) >= _MATRIX_ROWS or jax.default_backend() != "cpu":
        return _contract("mk,nk->mn", rows, weight)
    # On a CPU, XLA runs this sum as one library call that is faster than its matrix product,
    # provided that there are two rows. The barrier keeps a loop from hoisting the widened weights.
    rows = jnp.pad(rows.astype(jnp.float32), ((0, int(len(rows) == 1)), (0, 0)))
    weight, rows = jax.lax.optimization_barrier((weight, rows))
    return (weight[:, None].astype(jnp.float32) * rows).sum(axis=-1).T


def _tiled_product(rows: Array, pieces: Sequence[Array]) -> Array:
    # Repeating the rows makes this a batched product, which reads the tiles where they lie. XLA
    # writes the copies out, but once for pieces of one size, and then they stay in cache.
    products = [
        _contract("bmk,bkt->bmt", jnp.broadcast_to(rows, (len(piece), *rows.shape)), piece)
        for piece in pieces
    ]
    return jnp.concatenate(products).swapaxes(0, 1).reshape(len(rows), -1)


def _tiled_rows(pieces: Sequence[Array], ids: Array) -> Array:
    (tile, lane), found = jnp.divmod(ids, _TILE), jnp.float32(0)
    for piece in pieces:
        rows = piece[jnp.clip(tile, 0, len(piece) - 1), :, lane].astype(jnp.float32)
        found, tile = jnp.where(tile[..., None] >= 0, rows, found), tile - len(piece)
    return found


def _join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _to_tiles(parts: Sequence[np.ndarray]) -> np.ndarray:
    """[out / 32, in, 32], in memory that a CPU device can use where it lies."""
    if any(len(part) % _TILE for part in parts):
        joined = _join(parts)
        parts = [np.pad(joined, ((0, -len(joined) % _TILE), (0, 0)))]
    size, width, dtype = sum(part.nbytes for part in parts), parts[0].shape[1], parts[0].dtype
    # NumPy asks Linux for huge pages, which are quicker to touch first and to read; XLA does not.
    room = np.empty(size + _ALIGNMENT, np.uint8)
    bits = f"u{dtype.itemsize}"  # NumPy copies these a little faster than bfloat16.
    tiles = room[-room.ctypes.data % _ALIGNMENT :][:size].view(bits).reshape(-1, width, _TILE)
    np.concatenate([p.view(bits).reshape(-1, _TILE, width).mT for p in parts], out=tiles)
    return tiles.view(dtype)


def _split(tiles: np.ndarray, nbytes: int) -> list[np.ndarray]:
    count = max(nbytes // tiles[0].nbytes, 1)
    return np.split(tiles, range(count, len(tiles), count))


def _views(piece: Array) -> list[Array]:
    """Small pieces that share this one's memory. One that lies on a mesh stays whole."""
    if piece.nbytes <= _SMALL_PIECE or isinstance(piece.sharding, jax.NamedSharding):
        return [piece]
    return jax.device_put(_split(np.asarray(piece), _SMALL_PIECE))


def _params(pieces: Iterable[Array]) -> nnx.List[nnx.Param[Array]]:
    return nnx.List([nnx.Param(piece) for piece in pieces])
