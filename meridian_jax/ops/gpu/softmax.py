"""The online softmax, as a single XLA reduction."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MASKED_SCORE = np.finfo(np.float32).min


def merge_softmaxes(peak: Array, *sums: Array, axis: int) -> tuple[Array, ...]:
    """Merges partial softmaxes along an axis.

    Args:
      peak: The largest score of each part.
      *sums: Sums over each part, whose terms were weighted by `exp(score - peak)`. They have the
        shape of `peak`.
      axis: The axis of the parts.

    Returns:
      The largest score of all, and each of `sums` over all parts, weighted for that score.
    """

    def merge(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        peak = jnp.maximum(a[0], b[0])
        first, second = jnp.exp(a[0] - peak), jnp.exp(b[0] - peak)
        return peak, *(x * first + y * second for x, y in zip(a[1:], b[1:], strict=True))

    start = MASKED_SCORE, *[np.float32(0)] * len(sums)
    return jax.lax.reduce((peak, *sums), start, merge, (axis,))
