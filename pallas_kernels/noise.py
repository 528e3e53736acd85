"""All the randomness of decoding. One key serves one position, in three independent streams."""

import jax
import jax.numpy as jnp
from jax import Array

_COIN, _RESAMPLE = 1, 2


def sample(logits: Array, keys: Array) -> Array:
    """Draws a token from each row by the Gumbel-max trick: [..., V] and keys [...] to [...].

    Two rows that are given one key get the same noise, which is what couples a drafter to
    its target.
    """
    vocab = logits.shape[-1]
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (vocab,), jnp.float32))(keys.ravel())
    return jnp.argmax(logits + noise.reshape(logits.shape), axis=-1).astype(jnp.int32)


def coins(keys: Array) -> Array:
    """One uniform draw on [0, 1) a key, independent of what `sample` draws from that key."""
    draw = jax.vmap(lambda key: jax.random.uniform(key, dtype=jnp.float32))
    return draw(_stream(keys, _COIN).ravel()).reshape(keys.shape)


def resample(logits: Array, keys: Array) -> Array:
    """Like `sample`, with noise independent of both `sample` and `coins`."""
    return sample(logits, _stream(keys, _RESAMPLE))


def _stream(keys: Array, stream: int) -> Array:
    return jax.vmap(lambda key: jax.random.fold_in(key, stream))(keys.ravel()).reshape(keys.shape)
