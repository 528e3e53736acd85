"""The step's pass of the target over the drafts, and the rule's verdict on them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import pallas_kernels
from meridian_jax.decoding.branching import when
from meridian_jax.decoding.drafting import Drafts
from meridian_jax.decoding.state import State
from meridian_jax.mesh import model_axis
from meridian_jax.models import LanguageModel
from pallas_kernels.shards import Vocabulary, agreed_max


class Verified(NamedTuple):
    """The accepted drafts and then the target's own token. Later columns mean nothing."""

    tested: Array  # [B] int32, drafts that the rule was given
    accepted: Array  # [B] int32
    tokens: Array  # [B, K + 1] int32
    logprobs: Array  # [B, K + 1] float32, before temperature and filters
    entropy: Array  # [B, K + 1] float32, after them
    support: Array  # [B, K + 1] int32, tokens that survive them
    sound: Array  # [B, K + 1] bool, the logits were a distribution


_COLUMN_TYPES = jnp.int32, jnp.float32, jnp.float32, jnp.int32, jnp.bool


def verify(
    target: LanguageModel, state: State, drafts: Drafts, keys: Array
) -> tuple[Any, Verified]:
    """Runs the smallest compiled pass that holds every row's drafts. Returns the new cache too."""
    depths, (batch, width) = state.plan.depths, drafts.block.shape
    if state.plan.dense:
        drafts = drafts._replace(lengths=jnp.zeros_like(drafts.lengths))
    smallest = jnp.sum(jnp.array(depths) < agreed_max(drafts.lengths.max()))
    columns = (jnp.zeros((batch, width), dtype) for dtype in _COLUMN_TYPES)
    result = state.caches.target, Verified(drafts.lengths, jnp.zeros(batch, jnp.int32), *columns)
    for index, depth in enumerate(depths):
        run_pass = functools.partial(_verify_at, depth, target, state, drafts, keys)
        result = when(smallest == index, run_pass, result)
    return result


def _verify_at(
    depth: int,
    target: LanguageModel,
    state: State,
    drafts: Drafts,
    keys: Array,
    before: tuple[Any, Verified],
) -> tuple[Any, Verified]:
    cache, _ = before
    block = drafts.block[:, : depth + 1]
    states, cache = target(block, state.rows.length - 1, cache)
    # Or XLA draws this pass's noise ahead of `when`, in every cycle.
    raw, keys = jax.lax.optimization_barrier((target.logits(states), keys))
    vocabulary, q = Vocabulary(model_axis(state.plan.mesh)), drafts.logits
    found = pallas_kernels.verify(
        raw,
        block[:, 1:],
        drafts.lengths,
        keys[:, : depth + 1],
        rule=state.rule,
        sampler=state.sampler,
        draft_logits=None if q is None else vocabulary.fit(q[:, :depth], raw.shape[-1]),
        backend=state.plan.backend,
        interpret=state.plan.interpret,
        axis_name=vocabulary.axis_name,
    )
    tokens = jnp.roll(block, -1, axis=1).at[jnp.arange(len(block)), found.accepted].set(found.token)
    logprobs = vocabulary.take(raw, tokens) - found.logsumexp
    columns = tokens, logprobs, found.entropy, found.support, ~jnp.isnan(found.logsumexp)
    padding = (0, 0), (0, state.plan.deepest - depth)
    padded = (jnp.pad(column, padding) for column in columns)
    return cache, Verified(drafts.lengths, found.accepted, *padded)
