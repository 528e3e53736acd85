"""`probe` and `verify` as folds, for any back end. Nothing the size of the vocabulary is written.

R is the rows of logits. `reference.py` defines the results.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import noise, reference
from pallas_kernels.folds import Fold, Lanes, Runner
from pallas_kernels.sampler import Sampler
from pallas_kernels.types import Probe, Rule, Verdict

_ZERO, _LOWEST, _FIRST_ID = np.float32(0), np.finfo(np.float32).min, np.int32(0)
_NOTHING_DRAWN = np.float32(-np.inf), _FIRST_ID
_DIGIT_BITS = 2  # A pass of the search for a threshold settles this many of its 32 bits.


class _Filtered(NamedTuple):
    """With its row of logits, this defines a distribution. Each field is [R] float32."""

    peak: Array  # the largest logit
    temperature: Array
    floor: Array  # the least logit that survives the filters

    def log_weight(self, logits: Array) -> Array:
        return jnp.where(logits >= self.floor, (logits - self.peak) / self.temperature, -jnp.inf)


def probe(run: Runner, logits: Array, temperature: Array) -> Probe:
    """One pass over `logits` [R, V], by a running softmax."""

    def step(running: Lanes, ids: Array, pieces: Lanes, scalars: Lanes) -> Lanes:
        (peak, total, moment, best), [logit], [temperature] = running, pieces, scalars
        # Whichever of the old peak and this logit is lower is scaled down: one exp serves both.
        rises, gap = logit > peak, -jnp.abs(logit - peak) / temperature
        scale = jnp.exp(gap)
        gap = jnp.where(scale > 0, gap, 0)
        return (
            jnp.where(rises, logit, peak),
            jnp.where(rises, total * scale + 1, total + scale),
            jnp.where(rises, (moment + gap * total) * scale, moment + gap * scale),
            jnp.where(rises, ids, best),
        )

    temperature = jnp.broadcast_to(temperature, len(logits))
    fold = Fold((_LOWEST, _ZERO, _ZERO, _FIRST_ID), step)
    peaks, totals, moments, best = run(fold, (logits,), (temperature,))
    peak = peaks.max(axis=1)
    gaps = (peaks - peak[:, None]) / temperature[:, None]
    scales = jnp.exp(gaps)
    total = (scales * totals).sum(axis=1)
    total = jnp.where(total > 0, total, jnp.nan)
    moment = jnp.where(scales > 0, scales * (moments + gaps * totals), 0).sum(axis=1)
    entropy, logsumexp = jnp.log(total) - moment / total, peak / temperature + jnp.log(total)
    return Probe(entropy, 1 / total, _winner(peaks, best), logsumexp)


def verify(
    run: Runner,
    logits: Array,
    drafts: Array,
    lengths: Array,
    keys: Array,
    rule: Rule,
    sampler: Sampler,
    q_logits: Array | None,
) -> Verdict:
    """`greedy`, `coupled` or `rejection`. The arguments are those of `pallas_kernels.verify`."""
    shape, flat = logits.shape[:2], logits.reshape(-1, logits.shape[-1])
    raw = probe(run, flat, jnp.float32(1))
    if rule == "greedy":
        entropy, support = jnp.zeros(shape), jnp.ones(shape, jnp.int32)
        accepted, token = reference.match(drafts, lengths, raw.argmax.reshape(shape))
        return Verdict(accepted, token, entropy, support, raw.logsumexp.reshape(shape))
    p = _filtered(run, flat, _at(flat, raw.argmax), sampler)
    total, entropy, support, drawn = _summary(
        run, flat, p, keys.ravel() if rule == "coupled" else None
    )
    if drawn is not None:
        accepted, token = reference.match(drafts, lengths, drawn.reshape(shape))
    else:
        accepted, token = _reject(run, flat, p, total, drafts, lengths, keys, q_logits)
    return Verdict(accepted, token, *(x.reshape(shape) for x in (entropy, support, raw.logsumexp)))


def _filtered(run: Runner, logits: Array, peak: Array, sampler: Sampler) -> _Filtered:
    temperature = jnp.full_like(peak, 1 if sampler.temperature is None else sampler.temperature)
    p = _Filtered(peak, temperature, jnp.full_like(peak, _LOWEST))
    if sampler.top_k is not None:
        p = p._replace(floor=_threshold(run, logits, p, jnp.float32(sampler.top_k), by_mass=False))
    if sampler.top_p is not None:
        needed = _summary(run, logits, p)[0] * sampler.top_p
        p = p._replace(floor=_threshold(run, logits, p, needed, by_mass=True))
    return p


def _threshold(run: Runner, logits: Array, p: _Filtered, needed: Array, *, by_mass: bool) -> Array:
    """The highest floor that keeps `needed` tokens, or that much weight, by a radix search."""
    digits = np.arange(1, 2**_DIGIT_BITS, dtype=np.uint32)

    def step(sums: Lanes, ids: Array, pieces: Lanes, scalars: Lanes) -> Lanes:
        [logit], floors = pieces, scalars[len(p) :]
        weight = jnp.exp(_Filtered(*scalars[: len(p)]).log_weight(logit)) if by_mass else 1.0
        return tuple(
            s + jnp.where(logit >= f, weight, 0) for s, f in zip(sums, floors, strict=True)
        )

    def refine(index: Array, rank: Array) -> Array:
        shift = (32 - _DIGIT_BITS * (index + 1)).astype(jnp.uint32)
        floors = (_float_of_rank(rank | (digit << shift)) for digit in jnp.asarray(digits))
        sums = run(Fold([_ZERO] * len(digits), step), (logits,), (*p, *floors))
        digit = (jnp.stack(sums).sum(axis=2) >= needed).sum(axis=0, dtype=jnp.uint32)
        return rank | (digit << shift)

    rank = jax.lax.fori_loop(0, 32 // _DIGIT_BITS, refine, jnp.zeros(len(logits), jnp.uint32))
    return jnp.fmax(_float_of_rank(rank), p.floor)  # Rank 0 is a NaN: no floor kept enough.


def _float_of_rank(rank: Array) -> Array:
    """The float32 at this place among all of them, from the lowest up."""
    sign = np.uint32(1 << 31)
    return jax.lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)


def _summary(
    run: Runner, logits: Array, p: _Filtered, keys: Array | None = None
) -> tuple[Array, Array, Array, Array | None]:
    """Each row's total weight, entropy and support, and the token that `keys` [R] draw."""

    def step(running: Lanes, ids: Array, pieces: Lanes, scalars: Lanes) -> Lanes:
        total, moment, count, *draw = running
        log_weight = _Filtered(*scalars[: len(p)]).log_weight(*pieces)
        weight = jnp.exp(log_weight)
        moment += weight * jnp.where(weight > 0, log_weight, 0)
        sums = total + weight, moment, jnp.where(log_weight > -jnp.inf, count + 1, count)
        if keys is None:
            return sums
        return *sums, *_higher(draw, log_weight + noise.gumbel(scalars[len(p) :], ids), ids)

    start, words = ((), ()) if keys is None else (_NOTHING_DRAWN, noise.words(keys))
    found = run(Fold((_ZERO, _ZERO, np.int32(0), *start), step), (logits,), (*p, *words))
    total, moment, support = (lanes.sum(axis=1, dtype=lanes.dtype) for lanes in found[:3])
    drawn = None if keys is None else _winner(*found[3:])
    return total, jnp.log(total) - moment / total, support, drawn


def _reject(
    run: Runner,
    logits: Array,
    p: _Filtered,
    total: Array,
    drafts: Array,
    lengths: Array,
    keys: Array,
    q_logits: Array | None,
) -> tuple[Array, Array]:
    """Tosses the coins, and then reads just the row where they stopped, to draw the residual."""
    (batch, depth), each = drafts.shape, jnp.arange(len(drafts))
    proposed = jnp.pad(drafts, ((0, 0), (0, 1))).ravel()
    ratio = (jnp.exp(p.log_weight(_at(logits, proposed))) / total).reshape(batch, -1)[:, :-1]
    sampled = q_logits is not None and depth > 0
    if q_logits is not None and sampled:
        q_flat = q_logits.reshape(batch * depth, -1)
        q_normaliser = probe(run, q_flat, jnp.float32(1)).logsumexp
        q_draft = jnp.exp(_at(q_flat, drafts.ravel()) - q_normaliser).reshape(batch, depth)
        ratio = jnp.where(q_draft > 0, ratio / q_draft, 0)
    keep = jnp.where(jnp.arange(depth) < lengths[:, None], ratio, 0)
    accepted = reference.count_accepted(noise.coins(keys[:, :-1]), keep, "rejection")

    def step(running: Lanes, ids: Array, pieces: Lanes, scalars: Lanes) -> Lanes:
        *given, total, key, tweak, of_q = scalars
        chance = jnp.exp(_Filtered(*given).log_weight(pieces[0])) / total
        q = jnp.exp(pieces[1] - of_q) if sampled else jnp.where(ids == of_q, chance, 0)
        gumbel = noise.gumbel((key, tweak), ids)
        residual = _higher(running[:2], jnp.log(jnp.maximum(chance - q, 0)) + gumbel, ids)
        return *residual, *_higher(running[2:], jnp.log(chance) + gumbel, ids)

    # Where nothing was rejected, q is made 0, so that the residual is p.
    row, rejected = each * (depth + 1) + accepted, accepted < lengths
    matrices, rows, of_q = [logits], [row], jnp.where(rejected, proposed[row], -1)
    if sampled:
        q_row = each * depth + jnp.minimum(accepted, depth - 1)
        matrices, rows = [logits, q_flat], [row, q_row]
        of_q = jnp.where(rejected, q_normaliser[q_row], jnp.inf)
    words = noise.words(noise.resampling_keys(keys[each, accepted]))
    scalars = *(field[row] for field in (*p, total)), *words, of_q
    found = run(Fold(_NOTHING_DRAWN * 2, step), tuple(matrices), scalars, tuple(rows))
    empty = found[0].max(axis=1) == -jnp.inf  # Only rounding selects an empty residual.
    return accepted, jnp.where(empty, _winner(*found[2:]), _winner(*found[:2]))


def _higher(running: Sequence[Array], score: Array, ids: Array) -> Lanes:
    top, best = running
    return jnp.where(score > top, score, top), jnp.where(score > top, ids, best)


def _winner(scores: Array, ids: Array) -> Array:
    """The lowest id among the lanes with each row's top score."""
    return jnp.where(scores == scores.max(axis=1, keepdims=True), ids, 2**31 - 1).min(axis=1)


def _at(logits: Array, ids: Array) -> Array:
    return logits[jnp.arange(len(logits)), ids].astype(jnp.float32)
