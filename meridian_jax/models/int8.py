"""A product with 8-bit weights, for a drafter: its errors can cost drafts, but change no output."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from meridian_jax.models.linear import Linear


class Int8Linear(nnx.Module):
    """A `Linear` whose weights are rounded with a scale an output, and its rows with one a row.

    `dtype` is only that of the model's cache.
    """

    def __init__(
        self,
        parts: Sequence[np.ndarray],
        bias: np.ndarray | None = None,
        *,
        dtype: DTypeLike,
        tiled: bool,
    ) -> None:
        steps, scale = jax.device_get(_rounded(np.concatenate(parts)))
        self.out_features, self.dtype = len(steps), jnp.dtype(dtype)
        self.steps = Linear([steps], dtype=jnp.int8, tiled=tiled)
        self.scale = nnx.Param(jax.device_put(scale[:, 0]))
        self.bias = None if bias is None else nnx.Param(jax.device_put(bias.astype(np.float32)))

    def __call__(self, x: Array) -> Array:
        """[..., in] to [..., out] float32."""
        steps, scale = _rounded(x)
        y = self.steps(steps) * scale * self.scale[...]
        return y if self.bias is None else y + self.bias[...]

    def embed(self, ids: Array) -> Array:
        """As `Linear.embed`."""
        return self.steps.embed(ids) * jnp.take(self.scale[...], ids[..., None], mode="clip")


@jax.jit
def _rounded(x: Array) -> tuple[Array, Array]:
    """Steps [..., n] int8, and their size [..., 1] float32."""
    x = x.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True), 1e-30) / 127
    return jnp.round(x / scale).astype(jnp.int8), scale
