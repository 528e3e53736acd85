"""The guard: it watches one request's acceptance, and can only lower its depth to 0."""

import dataclasses
import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from meridian_jax.errors import check_int, check_number

_MOST_CYCLES = 1_000_000  # keeps the counters well inside int32


class GuardStatus(enum.IntEnum):
    """What the guard lets a request do in a cycle."""

    DRAFTING = 0
    PAUSED = 1
    BYPASSED = 2


class GuardState(NamedTuple):
    """Each row's counters. A cycle is counted only if it verified at least one draft."""

    window: Array  # [B, 3] int32: cycles, drafts proposed and drafts accepted in this window
    lifetime: Array  # [B, 3] int32, the same since the request began
    pause_left: Array  # [B] int32, cycles until drafting is probed again
    bypassed: Array  # [B] bool

    @property
    def status(self) -> Array:
        """[B] int32, the GuardStatus of the next cycle."""
        paused = jnp.where(self.pause_left > 0, GuardStatus.PAUSED, GuardStatus.DRAFTING)
        return jnp.where(self.bypassed, GuardStatus.BYPASSED, paused).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Guard:
    """Pauses drafting after a poor window, and gives up on a hopeless request.

    Attributes:
      window_cycles: how many counted cycles are judged together.
      pause_below: a window under this many accepted drafts a cycle pauses drafting.
      pause_cycles: for how many cycles.
      bypass_below: a lifetime mean under this ends drafting for the request. It is low on
        purpose, because early readings rank text badly.
      bypass_after_windows: the first window at whose end the lifetime mean is judged. At least
        2, because one all-miss window is common in text that repays drafting.
      reference_proposal_len: both thresholds assume drafts this long, and shrink in proportion
        for shorter ones.
    """

    window_cycles: int = 4
    pause_below: float = 1.5
    pause_cycles: int = 2
    bypass_below: float = 0.5
    bypass_after_windows: int = 2
    reference_proposal_len: int = 5

    def __post_init__(self) -> None:
        check_int("window_cycles", self.window_cycles, 1, _MOST_CYCLES)
        check_int("pause_cycles", self.pause_cycles, 0, _MOST_CYCLES)
        check_int("bypass_after_windows", self.bypass_after_windows, 2, _MOST_CYCLES)
        check_int("reference_proposal_len", self.reference_proposal_len, 1, _MOST_CYCLES)
        # Any higher, and a drafter that is always right would fall under them.
        check_number("pause_below", self.pause_below, 0, self.reference_proposal_len)
        check_number("bypass_below", self.bypass_below, 0, self.reference_proposal_len)

    def init(self, batch: int) -> GuardState:
        """The state of requests that have not started."""
        return GuardState(
            window=jnp.zeros((batch, 3), jnp.int32),
            lifetime=jnp.zeros((batch, 3), jnp.int32),
            pause_left=jnp.zeros(batch, jnp.int32),
            bypassed=jnp.zeros(batch, bool),
        )

    def update(self, state: GuardState, proposed: Array, accepted: Array) -> GuardState:
        """Takes in one cycle, in which each row verified `proposed` [B] drafts."""
        cycle = jnp.stack([proposed > 0, proposed, accepted], axis=1).astype(jnp.int32)
        window, lifetime = state.window + cycle, state.lifetime + cycle
        judged = window[:, 0] == self.window_cycles
        seasoned = lifetime[:, 0] // self.window_cycles >= self.bypass_after_windows
        poor = judged & self._under(window, self.pause_below)
        hopeless = judged & seasoned & self._under(lifetime, self.bypass_below)
        return GuardState(
            window=jnp.where(judged[:, None], 0, window),
            lifetime=lifetime,
            pause_left=jnp.where(poor, self.pause_cycles, jnp.maximum(state.pause_left - 1, 0)),
            bypassed=state.bypassed | hopeless,
        )

    def _under(self, tally: Array, threshold: float) -> Array:
        """`accepted / cycles < threshold * min(1, proposed / cycles / reference)`, undivided."""
        cycles, proposed, accepted = tally.T.astype(jnp.float32)
        reference = self.reference_proposal_len
        return accepted * reference < threshold * jnp.minimum(proposed, cycles * reference)
