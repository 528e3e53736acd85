"""Reading prompts into caches, and a shared start of them only once."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from meridian_jax.decoding import slots
from meridian_jax.decoding.compiling import bound, compile_with
from meridian_jax.decoding.state import Caches, Weights

_empty_caches = jax.jit(slots.empty_caches, static_argnums=(1, 2, 3))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class Prefill:
    """Reads a prompt of any length, in pieces of one shape.

    Once two prompts in a row begin with the same pieces, as under one system prompt, the caches
    after those pieces are kept, and later prompts start from a copy.
    """

    def __init__(self, weights: Weights, capacity: int, mesh: Mesh | None = None) -> None:
        # Padding costs a CPU as much as real tokens do; an accelerator wants wide products.
        self._width = 32 if jax.default_backend() == "cpu" else min(capacity, 512)
        self._weights = weights
        self._empty = _empty_caches.lower(weights, 1, capacity, mesh).compile()
        self.shapes: Caches = self._empty.out_info
        read = bound(slots.prefill, mesh=mesh)
        self._read = compile_with(
            weights, read, self.shapes, *self._piece([0], 0), rows=self._width
        )
        self._previous: tuple[int, ...] = ()
        self._kept: tuple[tuple[int, ...], Caches] | None = None

    def __call__(self, prompt: Sequence[int]) -> Caches:
        """The caches of a batch of one that has read all but the last token."""
        context = tuple(prompt[:-1])
        shared = shared_length(context, self._previous) // self._width * self._width
        self._previous = context
        read, caches = self._head_start(context)
        for start in range(read, len(context), self._width):
            caches = self._read(caches, *self._piece(context[start : start + self._width], start))
            if start + self._width == shared:
                self._kept = context[:shared], jax.tree.map(jnp.copy, caches)
        return caches

    def _head_start(self, context: tuple[int, ...]) -> tuple[int, Caches]:
        if self._kept is not None:
            ids, caches = self._kept
            if context[: len(ids)] == ids:
                return len(ids), jax.tree.map(jnp.copy, caches)
        return 0, self._empty(self._weights)

    def _piece(self, ids: Sequence[int], start: int) -> tuple[np.ndarray, ...]:
        padded = np.pad(ids, (0, self._width - len(ids)), mode="edge")
        return tuple(np.array([x], np.int32) for x in (padded, start, len(ids)))
