"""A conditional that updates KV caches in place."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

from meridian_jax.ops.platform import on_cpu

T = TypeVar("T")


def when(condition: Array, update: Callable[..., T], value: T, *inputs: Array) -> T:
    """Returns `update(value, *inputs)` if the scalar `condition` holds, and otherwise `value`.

    Everything costly in `update` must depend on `inputs`, or a CPU may compute it in either case.
    """
    if not on_cpu():
        return jax.lax.cond(condition, update, _unchanged, value, *inputs)
    return _loop_at_most_once(condition, update, value, inputs)


def _unchanged(value: T, *_: Array) -> T:
    return value


def _loop_at_most_once(
    condition: Array, update: Callable[..., T], value: T, inputs: tuple[Array, ...]
) -> T:
    # On a CPU, XLA in JAX 0.10 copies every array that a branch of `lax.cond` updates, but a loop
    # updates its carry in place. The barrier keeps XLA from hoisting the work out of the loop.
    def iterate(carry: tuple[Array, T]) -> tuple[Array, T]:
        due, tied = jax.lax.optimization_barrier((carry[0], inputs))
        return ~due, update(carry[1], *tied)

    return jax.lax.while_loop(lambda carry: carry[0], iterate, (condition, value))[1]
