"""A conditional that leaves caches where they lie."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

T = TypeVar("T")


def when(condition: Array, update: Callable[..., T], value: T, *inputs: Array) -> T:
    """`update(value, *inputs)` if the scalar `condition` holds, else `value`.

    It is a loop of one turn or none, because XLA in JAX 0.10 copies every array that a branch of
    `lax.cond` or `lax.switch` updates. XLA does a loop's unchanging work ahead of it, even if it
    takes no turn; work that depends on `inputs` stays inside.
    """

    def turn(carry: tuple[Array, T]) -> tuple[Array, T]:
        due, tied = jax.lax.optimization_barrier((carry[0], inputs))
        return ~due, update(carry[1], *tied)

    return jax.lax.while_loop(lambda carry: carry[0], turn, (condition, value))[1]
