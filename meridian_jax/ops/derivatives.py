"""Gives a native kernel the derivative of its XLA reference."""

from collections.abc import Callable

import jax
from jax import Array


def with_derivative_of(
    reference: Callable[..., Array], native: Callable[..., Array]
) -> Callable[..., Array]:
    """Returns `native`, made differentiable. Both functions take the same arrays, by position."""
    function = jax.custom_jvp(native)
    function.defjvp(
        lambda inputs, tangents: (native(*inputs), jax.jvp(reference, inputs, tangents)[1])
    )
    return function
