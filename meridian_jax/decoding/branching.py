"""A conditional that leaves caches where they lie."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

T = TypeVar("T")


def when(condition: Array, update: Callable[[T], T], value: T) -> T:
    """`update(value)` if the scalar `condition` holds, else `value`.

    It is a loop of one turn or none, because XLA in JAX 0.10 copies every array that a branch of
    `lax.cond` or `lax.switch` updates.
    """
    return jax.lax.while_loop(lambda c: c[0], lambda c: (~c[0], update(c[1])), (condition, value))[
        1
    ]
