"""Top-k, top-p and sampling for a GPU, as a few reductions with no loop and no sort.

A loop or a library's sort would take the decode step out of its CUDA graph. Instead, `blocks.py`
finds the vocabulary blocks with the largest maxima, which contain a row's largest logits. Those few
thousand candidates are compared pairwise, which decides both filters at once. If the filters could
keep a token that is not a candidate, a conditional searches the whole row, so the result is always
exact.

R is the number of rows of logits, and V the size of this device's shard of the vocabulary. A
token's "weight" is its unnormalized probability, exp((logit - largest logit) / temperature).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import blocks, noise
from pallas_kernels.blocks import BestBlocks
from pallas_kernels.filters import LOWEST, Filtered, float_of_rank
from pallas_kernels.sampler import Sampler
from pallas_kernels.shards import Vocabulary, agreed_any

# A function that returns each row's key, [R]. Called inside a conditional, it adds no launch.
Keys: TypeAlias = Callable[[], Array]

# With this many rows, two rounds of selection save more than their launches cost. In one round, an
# H100 takes 11 microseconds for each of Qwen3's rows.
_MANY_ROWS = 4
_DIGIT_BITS = 4  # Each pass of the radix search fixes this many of the threshold's 32 bits.


class Selected(NamedTuple):
    """Each row's distribution after temperature, top-k and top-p, and a sample from it.

    Attributes:
      filtered: The largest logit, the temperature and the threshold that define the distribution.
      total: [R] float32, the sum of the surviving tokens' weights.
      moment: [R] float32, the sum of weight * log(weight). The entropy is log(total) - moment /
        total.
      support: [R] int32, the number of surviving tokens.
      token: [R] int32, the sampled token.
    """

    filtered: Filtered
    total: Array
    moment: Array
    support: Array
    token: Array


def select(vocabulary: Vocabulary, logits: Array, keys: Keys, sampler: Sampler) -> Selected:
    """Applies temperature, top-k and top-p to each row of logits, and samples a token from it.

    Args:
      vocabulary: How the vocabulary is sharded.
      logits: [R, V], the raw logits.
      keys: A function that returns the Threefry key of each row, [R].
      sampler: The sampling settings, which must include top-k or top-p.

    Returns:
      The filtered distributions and the samples. A row that holds NaN or +inf, or is all -inf, gets
      a `filtered.peak` that is not finite and a uniformly sampled token.
    """
    logits, (rows, width) = logits.astype(jnp.float32), logits.shape
    size = blocks.block_size(width)
    best = BestBlocks.of(logits, 4 * size if rows >= _MANY_ROWS else size)
    if rows >= _MANY_ROWS:
        best = best.subdivided(max(size // 4, 1))

    # Each branch calls these two functions again, so that XLA fuses them into their consumers.
    def unfiltered() -> Filtered:
        peak = vocabulary.max(best.maxima[:, :1])
        temperature = 1 if sampler.temperature is None else sampler.temperature
        return Filtered(peak, jnp.full_like(peak, temperature), jnp.full_like(peak, LOWEST))

    def candidates() -> tuple[Array, Array]:
        found, indices = best.contents()
        return vocabulary.gather(found), vocabulary.gather(vocabulary.first_id(width) + indices)

    bound = vocabulary.max(best.maxima[:, -1:])[:, None]  # No omitted logit exceeds this bound.
    if sampler.top_k is None:
        needed, found = (
            _top_p_weight(vocabulary, _weights(logits, unfiltered()), sampler),
            candidates()[0],
        )
        certain = (_weights(found, unfiltered()) * (found > bound)).sum(axis=1, keepdims=True)
        too_few = certain < needed
    else:
        needed, kth = None, jnp.minimum(jnp.ceil(jnp.float32(sampler.top_k)), blocks.NUM_BEST) - 1
        too_few = jnp.take(best.maxima, jnp.int32(kth)[None], axis=1, mode="clip") <= bound
    peak = best.maxima[:, :1] if vocabulary.axis_name is None else unfiltered().peak[:, None]
    unsure = (too_few & (bound > -jnp.inf)) | ~jnp.isfinite(peak)

    def among_candidates() -> Selected:
        p, (found, ids) = unfiltered(), candidates()
        kept = _survivors(found, _weights(found, p), needed, sampler)
        return _summarize(Vocabulary(), found, ids, kept, p, keys())

    @jax.named_scope("rarely")
    def in_whole_rows() -> Selected:
        p, ids = unfiltered(), vocabulary.first_id(width) + jnp.arange(width, dtype=jnp.int32)
        is_valid = jnp.isfinite(p.peak)[:, None]
        kept = ~is_valid | (logits >= _search(vocabulary, logits, p, sampler)[:, None])
        valid_logits, peak = jnp.where(is_valid, logits, 0), jnp.where(is_valid[:, 0], p.peak, 0)
        found = _summarize(vocabulary, valid_logits, ids[None], kept, p._replace(peak=peak), keys())
        return found._replace(filtered=found.filtered._replace(peak=p.peak))

    return jax.lax.cond(agreed_any(unsure.any(), vocabulary), in_whole_rows, among_candidates)


def draw(logits: Array, keys: Keys, sampler: Sampler) -> tuple[Array, Array]:
    """Returns a sampled token [R] and the filtered logits [R, V], as `pallas_kernels.draw` does."""
    logits, unsharded = logits.astype(jnp.float32), Vocabulary()
    if sampler.greedy:
        return blocks.probe(unsharded, logits, jnp.float32(1)).argmax, sampler(logits)
    if sampler.top_k is None and sampler.top_p is None:
        raw = blocks.probe(unsharded, logits, jnp.float32(1))
        peak, is_valid = (
            unsharded.take(logits, raw.argmax)[:, None],
            jnp.isfinite(raw.logsumexp)[:, None],
        )
        filtered = jnp.where(is_valid, (logits - peak) / jnp.float32(sampler.temperature), 0)
        return jnp.argmax(noise.perturb(filtered, keys()), axis=1).astype(jnp.int32), filtered
    found = select(unsharded, logits, keys, sampler)
    p = _as_columns(found.filtered)
    return found.token, jnp.where(jnp.isfinite(p.peak), p.log_weight(logits), 0)


def _survivors(logits: Array, weights: Array, needed: Array | None, sampler: Sampler) -> Array:
    """Returns a mask of the candidates [R, candidates] that survive top-k and top-p.

    `needed` [R, 1] is the weight that top-p must keep. It is used only if there is no top-k.
    """
    # Without the barrier, XLA would store the pairwise comparisons that both sums have in common.
    again = jax.lax.optimization_barrier(logits)
    rank, weight_above = jax.lax.reduce(
        (
            jnp.float32(logits[:, None] > logits[..., None]),
            jnp.where(again[:, None] > again[..., None], weights[:, None], 0),
        ),
        (np.float32(0), np.float32(0)),
        lambda a, b: tuple(map(jnp.add, a, b)),
        (2,),
    )
    if sampler.top_k is None:
        return weight_above < needed
    if sampler.top_p is None:
        return rank < sampler.top_k
    needed = _top_p_weight(Vocabulary(), jnp.where(rank < sampler.top_k, weights, 0), sampler)
    return jnp.maximum(weight_above - needed, rank - sampler.top_k) < 0


def _summarize(
    vocabulary: Vocabulary, logits: Array, ids: Array, kept: Array, p: Filtered, keys: Array
) -> Selected:
    """Computes the statistics of the `kept` tokens in each row of `logits`, and samples one."""
    log_weight = _as_columns(p).log_weight(logits)
    scores = jax.lax.optimization_barrier(
        log_weight + noise.gumbel(noise.words(keys[:, None]), ids)
    )
    drawn = jnp.where(kept, scores, -jnp.inf), jnp.broadcast_to(ids, scores.shape)
    score, token = jax.lax.reduce(drawn, blocks.WORST_PAIR, blocks.better_pair, (1,))
    if vocabulary.axis_name is not None:
        token = vocabulary.winner(score[:, None], token[:, None])
    weight = jnp.where(kept, jnp.exp(log_weight), 0)
    survives = kept & (log_weight > -jnp.inf)
    return Selected(
        filtered=p._replace(floor=-vocabulary.max(jnp.where(survives, -logits, -jnp.inf))),
        total=vocabulary.sum(weight),
        moment=vocabulary.sum(jnp.where(weight > 0, weight * log_weight, 0)),
        support=vocabulary.sum(jnp.int32(survives)),
        token=token,
    )


def _as_columns(p: Filtered) -> Filtered:
    return Filtered(*(field[:, None] for field in p))


def _weights(logits: Array, p: Filtered) -> Array:
    return jnp.exp(_as_columns(p).log_weight(logits))


def _top_p_weight(vocabulary: Vocabulary, weights: Array, sampler: Sampler) -> Array:
    """Returns the weight [R, 1] that top-p must keep. It is above 0, so the top token stays."""
    top_p_weight = vocabulary.sum(weights)[:, None] * jnp.float32(sampler.top_p)
    return jnp.maximum(top_p_weight, np.finfo(np.float32).tiny)


def _search(vocabulary: Vocabulary, logits: Array, p: Filtered, sampler: Sampler) -> Array:
    """Returns each row's threshold [R] for top-k and top-p, by a radix search of the whole row."""
    highest_floor = functools.partial(_highest_floor, vocabulary, logits)
    if sampler.top_k is not None:
        needed = jnp.full((len(logits), 1), sampler.top_k, jnp.float32)
        p = p._replace(floor=jnp.fmax(highest_floor(jnp.ones_like(logits), needed), p.floor))
    if sampler.top_p is None:
        return p.floor
    weights = _weights(logits, p)
    return jnp.fmax(highest_floor(weights, _top_p_weight(vocabulary, weights, sampler)), p.floor)


@functools.partial(jax.jit, static_argnums=0)
def _highest_floor(vocabulary: Vocabulary, logits: Array, weights: Array, needed: Array) -> Array:
    """Returns the highest threshold [R] that keeps the `needed` weight, or NaN if none does."""
    # Without the barrier, XLA would store the first comparisons, which two searches have in common.
    logits, needed = jax.lax.optimization_barrier((logits, needed))
    rank = jnp.zeros(len(logits), jnp.uint32)
    digits = jnp.arange(1, 2**_DIGIT_BITS, dtype=jnp.uint32)
    for shift in reversed(range(0, 32, _DIGIT_BITS)):
        floors = float_of_rank(rank[:, None] | digits << shift)
        kept = vocabulary.sum(jnp.where(logits[:, None] >= floors[..., None], weights[:, None], 0))
        rank |= (kept >= needed).sum(axis=1, dtype=jnp.uint32) << shift
    return float_of_rank(rank)
