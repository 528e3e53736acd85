"""What the operations take and return, on every back end."""

from typing import Literal, NamedTuple

from jax import Array

Rule = Literal["greedy", "coupled", "rejection", "block"]


class Probe(NamedTuple):
    """A summary of each row of logits.

    The floats are NaN for a row that is no distribution: one with NaN or +inf, or all -inf.
    """

    entropy: Array  # [...] float32, in nats
    mode_mass: Array  # [...] float32, the largest probability
    argmax: Array  # [...] int32, the lowest id among ties
    logsumexp: Array  # [...] float32
    mass: Array | None = None  # [...] float32, the probability of the given ids together


class Verdict(NamedTuple):
    """The outcome of verifying one chain of drafts a row."""

    accepted: Array  # [B] int32, how many leading drafts stand
    token: Array  # [B] int32, the target's own token, which follows them
    entropy: Array  # [B, K + 1] float32, after temperature and filters
    support: Array  # [B, K + 1] int32, tokens that survive them
    logsumexp: Array  # [B, K + 1] float32, before them; NaN for a row that is no distribution
    mode_mass: Array  # [B, K + 1] float32, the largest probability after them
    argmax: Array  # [B, K + 1] int32, its token
    mass: Array | None = None  # [B, K + 1] float32, that of the given ids together after them
