"""Temperature, top-k and top-p, in XLA."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Scalars, so that a new value compiles nothing. Only turning a stage on or off does."""

    temperature: ArrayLike | None
    top_k: ArrayLike | None
    top_p: ArrayLike | None

    @property
    def greedy(self) -> bool:
        """Whether the most likely token is always taken."""
        return self.temperature is None

    def __call__(self, logits: Array) -> Array:
        """Applies temperature, then top-k, then top-p, to [..., V]. Ties are kept together.

        A row that is no distribution comes out uniform, so that it spreads no NaN.
        """
        logits = logits.astype(jnp.float32)
        peak = logits.max(axis=-1, keepdims=True)
        logits = jnp.where(_is_distribution(logits)[..., None], logits - peak, 0)
        if self.temperature is not None:
            logits /= self.temperature
        if self.top_k is not None:
            logits = _keep_largest(logits, jnp.ones_like(logits), self.top_k)
        if self.top_p is not None:
            logits = _keep_largest(logits, jax.nn.softmax(logits), self.top_p)
        return logits


def _is_distribution(logits: Array) -> Array:
    """False for each row of [..., V] that holds NaN or +inf, or is all -inf."""
    return (logits < jnp.inf).all(axis=-1) & (logits > -jnp.inf).any(axis=-1)


def _keep_largest(logits: Array, weights: Array, needed: ArrayLike) -> Array:
    """Masks all but the fewest largest `logits` whose `weights` add up to `needed`.

    The logits are at most 0, so the bits of their magnitudes order them. The cut is found one
    bit at a time, which needs no sort.
    """
    rank = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def refine(step: Array, cut: Array) -> Array:
        wider = cut | (1 << 30 >> step)
        enough = jnp.where(rank < wider, weights, 0).sum(axis=-1, keepdims=True) >= needed
        return jnp.where(enough, cut, wider)

    cut = jax.lax.fori_loop(0, 31, refine, jnp.zeros_like(rank[..., :1]))
    return jnp.where(rank <= cut, logits, -jnp.inf)
