"""Gives a native kernel the derivative of its XLA reference."""

from collections.abc import Callable
from typing import TypeVar

import jax

T = TypeVar("T")


def with_derivative_of(reference: Callable[..., T], native: Callable[..., T]) -> Callable[..., T]:
    """Returns `native`, made differentiable. Both functions take the same pytrees, by position."""
    # A `partial` with keywords would have them passed again, as arrays.
    function = jax.custom_jvp(lambda *inputs: native(*inputs))
    function.defjvp(
        lambda inputs, tangents: (native(*inputs), jax.jvp(reference, inputs, tangents)[1])
    )
    return function
