"""The public operations: they check their arguments and choose a back end."""

from typing import get_args

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_kernels import reference
from pallas_kernels.backends import Backend, resolve_backend
from pallas_kernels.types import Probe, Rule, Verdict


def probe(logits: ArrayLike, *, backend: Backend = "auto", interpret: bool = False) -> Probe:
    """Returns the entropy, mode mass, argmax and logsumexp of each row of `logits` [..., V]."""
    resolve_backend(backend, interpret=interpret)
    return reference.probe(jnp.asarray(logits))


def verify(
    logits: Array,
    drafts: Array,
    lengths: Array,
    keys: Array,
    *,
    rule: Rule,
    draft_logits: Array | None = None,
    backend: Backend = "auto",
    interpret: bool = False,
) -> Verdict:
    """Decides how many drafts each row accepts, and draws the token that follows them.

    Args:
      logits: [B, K + 1, V], the target's, after temperature and filters.
      drafts: [B, K] token ids.
      lengths: [B], how many of its drafts each row offers.
      keys: [B, K + 1] random keys. A drafter may have drawn draft k by `sample` with key k:
        `coupled` reuses that noise, and `rejection` and `block` stay independent of it.
      rule: how to verify. `greedy` is what the other three become at temperature 0.
      draft_logits: [B, K, V], exactly those that the drafts were sampled from, or None if the
        drafts are deterministic. Only `rejection` and `block` read them.
      backend: which implementation to run.
      interpret: run a Pallas kernel in its interpreter. It has no effect on `xla`.
    """
    if rule not in get_args(Rule):
        raise ValueError(f"rule must be one of {get_args(Rule)}, not {rule!r}")
    resolve_backend(backend, interpret=interpret)
    batch, width, vocab = logits.shape
    chex.assert_shape(drafts, (batch, width - 1))
    chex.assert_shape(lengths, (batch,))
    chex.assert_shape(keys, (batch, width))
    if draft_logits is not None:
        chex.assert_shape(draft_logits, (batch, width - 1, vocab))
    return reference.verify(logits, drafts, lengths, keys, rule, draft_logits)
