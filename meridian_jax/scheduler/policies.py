"""Depth policies: each is an `init`, a `decide` and an `update` over a state of its own."""

import dataclasses
import warnings
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array

from meridian_jax.scheduler.config import SpeculationConfig
from meridian_jax.scheduler.guard import GuardState, GuardStatus
from meridian_jax.scheduler.hook import Basis, Observation, hook, measured_depths
from meridian_jax.scheduler.phase import is_decoding


class Decision(NamedTuple):
    """A policy's choice for one cycle."""

    depth: Array  # [B] int32
    basis: Array  # [B] int32, a Basis
    guard: Array  # [B] int32, a GuardStatus


class Outcome(NamedTuple):
    """What came of one cycle."""

    proposed: Array  # [B] int32, drafts verified; under the depth if the drafter had fewer
    accepted: Array  # [B] int32


@runtime_checkable
class Policy(Protocol):
    """A hashable state machine. Every leaf of its state leads with the batch axis."""

    @property
    def max_depth(self) -> int:
        """The most that `decide` can choose."""

    def init(self, batch: int) -> Any:
        """The state of requests that have not started."""

    def decide(self, state: Any, seen: Observation) -> Decision:
        """Chooses the depth, before any of the cycle's drafts exists."""

    def update(self, state: Any, outcome: Outcome) -> Any:
        """Takes in the finished cycle."""


@dataclasses.dataclass(frozen=True)
class Fixed:
    """The same depth, always."""

    max_depth: int

    def init(self, batch: int) -> None:
        """There is no state."""

    def decide(self, state: None, seen: Observation) -> Decision:
        """The baseline, for every row that is decoding."""
        decoding = is_decoding(seen.phase)
        return Decision(
            depth=jnp.where(decoding, jnp.int32(self.max_depth), 0),
            basis=jnp.where(decoding, jnp.int32(Basis.BASELINE), Basis.NOT_DECODING),
            guard=jnp.full_like(seen.phase, GuardStatus.DRAFTING),
        )

    def update(self, state: None, outcome: Outcome) -> None:
        """Nothing is learnt."""


@dataclasses.dataclass(frozen=True)
class Guarded:
    """The hook's depth, unless the guard has paused or bypassed the request."""

    config: SpeculationConfig
    deterministic: bool  # whether the drafter is

    @property
    def max_depth(self) -> int:
        """The baseline, or the most that a measured prior raises it to."""
        return max([self.config.baseline_proposal_len, *measured_depths(self.config).values()])

    def init(self, batch: int) -> GuardState:
        """Clean counters."""
        return self.config.guard.init(batch)

    def decide(self, state: GuardState, seen: Observation) -> Decision:
        """Hook, then guard."""
        depth, basis = hook(self.config, seen, deterministic=self.deterministic)
        status = state.status
        return Decision(jnp.where(status == GuardStatus.DRAFTING, depth, 0), basis, status)

    def update(self, state: GuardState, outcome: Outcome) -> GuardState:
        """Counts the cycle."""
        return self.config.guard.update(state, outcome.proposed, outcome.accepted)


def make_policy(config: SpeculationConfig, *, deterministic: bool) -> Policy:
    """The policy that `config` names, for a drafter that is or is not deterministic."""
    if config.policy == "fixed":
        return Fixed(config.baseline_proposal_len)
    policy = Guarded(config, deterministic)
    if policy.max_depth > config.baseline_proposal_len and config.cost.is_placeholder:
        warnings.warn(
            f"the prior raises depth from {config.baseline_proposal_len} to {policy.max_depth} on "
            "placeholder costs; put measured ones in [speculation.cost]",
            stacklevel=2,
        )
    return policy
