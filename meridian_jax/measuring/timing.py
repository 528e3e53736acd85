"""Timing compiled programs in turns, so that a change in the machine's speed hits all alike."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from meridian_jax.decoding import Info, Plan, State, Weights, empty_state, step
from meridian_jax.decoding.compiling import compile_with
from meridian_jax.decoding.programs import capacity_for
from meridian_jax.decoding.state import Finish
from meridian_jax.models.linear import pass_options
from meridian_jax.scheduler import Phase
from pallas_kernels import Sampler

K = TypeVar("K")

_TURN_SECONDS = 0.05  # Long enough to hide the wait for a device.

_empty_state = jax.jit(empty_state, static_argnums=(1, 3, 4))


def take_turns(runs: Mapping[K, Callable[[], object]], repeats: int) -> dict[K, list[float]]:
    """Seconds a call of each run, in each of `repeats` rounds. A first round is not counted."""
    calls, seconds = dict.fromkeys(runs, 1), {name: list[float]() for name in runs}
    for name, run in runs.items():
        jax.block_until_ready(run())
        calls[name] = math.ceil(_TURN_SECONDS / _seconds(run, 1))
    for _ in range(repeats):
        for name, run in runs.items():
            seconds[name].append(_seconds(run, calls[name]))
    return seconds


def _seconds(run: Callable[[], object], calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        result = run()
    jax.block_until_ready(result)
    return (time.perf_counter() - began) / calls


class HeldStep:
    """The real step, run again and again at one position of a text that is all zeros.

    Args:
      weights: the models.
      plan: its policy must ask for every depth that is to be timed, as `Fixed` does.
      sampler: the temperature and filters.
      batch: the rows.
      context: how many tokens each row has.
    """

    def __init__(
        self, weights: Weights, plan: Plan, sampler: Sampler, *, batch: int, context: int
    ) -> None:
        capacity = capacity_for(context + plan.deepest + 1)
        self._state = _empty_state(weights, plan, sampler, batch, capacity)
        self._context, options = jnp.int32(context), pass_options(weights, batch)
        arguments = self._state, self._context, jnp.int32(0)
        self._step = compile_with(weights, _step_at, *arguments, options=options)

    def at(self, depth: int) -> Callable[[], Info]:
        """A function that starts one cycle of this depth."""
        drafts = jnp.int32(depth)

        def run() -> Info:
            self._state, info = self._step(self._state, self._context, drafts)
            return info

        return run


def _step_at(weights: Weights, state: State, context: Array, depth: Array) -> tuple[State, Info]:
    """The budget leaves room for just `depth` drafts."""
    rows, ones = state.rows, jnp.ones_like(state.rows.length)
    running = rows._replace(
        length=ones * context,
        limit=ones * (context + depth + 1),
        finish=ones * Finish.RUNNING,
        router=rows.router._replace(phase=ones * Phase.OUTPUT),
    )
    return step(weights, dataclasses.replace(state, rows=running))
