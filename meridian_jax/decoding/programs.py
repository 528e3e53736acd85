"""The compiled programs of one run, built before any clock starts."""

import time
from collections.abc import Sequence

import jax
import numpy as np

from meridian_jax.decoding import slots
from meridian_jax.decoding.compiling import compile_with
from meridian_jax.decoding.loop import loop
from meridian_jax.decoding.sampling import Sampler
from meridian_jax.decoding.state import Caches, Info, Plan, State, Weights
from meridian_jax.decoding.step import step
from meridian_jax.models.linear import wide_pass_options

_LEAST_CAPACITY = 512

_empty_state = jax.jit(slots.empty_state, static_argnums=(1, 3, 4))
_empty_caches = jax.jit(slots.empty_caches, static_argnums=(1, 2))
_admit = jax.jit(slots.admit, donate_argnums=0)


def capacity_for(length: int) -> int:
    """The next power of two. Only a new capacity compiles anew, and unused room costs no time."""
    return max(1 << (length - 1).bit_length(), _LEAST_CAPACITY)


class Prefill:
    """Reads a prompt of any length, in pieces of one shape."""

    def __init__(self, weights: Weights, capacity: int) -> None:
        # Padding costs a CPU as much as real tokens do; an accelerator wants wide products.
        self._width = 32 if jax.default_backend() == "cpu" else _LEAST_CAPACITY
        self._weights = weights
        self._empty = _empty_caches.lower(weights, 1, capacity).compile()
        self.shapes: Caches = _empty_caches.eval_shape(weights, 1, capacity)
        arguments, options = (self.shapes, *self._piece([0], 0)), wide_pass_options(weights)
        self._read = compile_with(weights, slots.prefill, *arguments, options=options)

    def __call__(self, prompt: Sequence[int]) -> Caches:
        """The caches of a batch of one that has read all but the last token."""
        caches, context = self._empty(self._weights), prompt[:-1]
        for start in range(0, len(context), self._width):
            caches = self._read(caches, *self._piece(context[start : start + self._width], start))
        return caches

    def _piece(self, ids: Sequence[int], start: int) -> tuple[np.ndarray, ...]:
        padded = np.pad(ids, (0, self._width - len(ids)), mode="edge")
        return tuple(np.array([x], np.int32) for x in (padded, start, len(ids)))


class Programs:
    """Prefill, admission and stepping for one plan, batch size and capacity.

    Attributes:
      streaming: whether `advance` returns after every step, or runs the whole loop on the device.
      compile_seconds: how long building them took; little, if this process has built them before.
    """

    def __init__(
        self,
        weights: Weights,
        plan: Plan,
        sampler: Sampler,
        *,
        batch: int,
        capacity: int,
        streaming: bool,
    ) -> None:
        began = time.perf_counter()
        self.batch, self.streaming = batch, streaming
        self._plan, self._capacity = plan, capacity
        self._start = weights, plan, sampler, batch, capacity
        self.prefill = Prefill(weights, capacity)
        state = _empty_state.eval_shape(*self._start)
        row = jax.tree.map(lambda leaf: leaf.update(shape=(1, *leaf.shape[1:])), state.rows)
        self._admit = _admit.lower(state, np.int32(0), row, self.prefill.shapes).compile()
        if streaming:
            self._advance = compile_with(weights, step, state)
        else:
            self._advance = compile_with(weights, loop, state, np.int32(0))
        self.compile_seconds = time.perf_counter() - began

    def start(self) -> State:
        """A batch with every row free."""
        return _empty_state(*self._start)

    def admit(self, state: State, slot: int, request: slots.Request, caches: Caches) -> State:
        """Gives row `slot` to a prefilled request."""
        row = slots.new_row(self._plan, request, self._capacity)
        return jax.block_until_ready(self._admit(state, np.int32(slot), row, caches))

    def advance(self, state: State, max_steps: int) -> tuple[State, Info]:
        """Runs from one to `max_steps` steps. Returns their Info on the host: [steps, B, ...]."""
        if self.streaming:
            state, info = self._advance(state)
            return state, Info(*(field[None] for field in jax.device_get(info)))
        state, log, steps = self._advance(state, np.int32(max_steps))
        return state, Info(*(field[: int(steps)] for field in jax.device_get(log)))
