"""Tests `draw` on every backend against a sort in float64 and `jax.random.gumbel`."""

import functools

import jax
import numpy as np
import pytest

import pallas_kernels
from meridian_jax.decoding import Sampling
from pallas_kernels import selection
from tests.support.kernels import on_this_device
from tests.support.sampling import filtered, hard_rows

VOCAB = 5003
SETTINGS = [
    Sampling(0.6, 20, 0.95),
    Sampling(1.0, 64, 0.98),
    Sampling(1.0, 300, 0.9),
    Sampling(3.0, 5, 1e-9),
    Sampling(0.7, 1),
    Sampling(1.0, 9999),
    Sampling(0.3, 0, 0.9),
    Sampling(2.0, 0, 0.95),
    Sampling(0.8),
]
BACKENDS = ["xla", "xla_gpu", pytest.param("tpu", marks=pytest.mark.kernels)]


def draw(logits, sampling, backend):
    keys = jax.random.split(jax.random.key(1), len(logits))
    options = {"sampler": sampling.sampler(), **on_this_device(backend)}
    gumbel = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:]))(keys)
    return *map(np.asarray, pallas_kernels.draw(logits, keys, **options)), np.asarray(gumbel)


def assert_draws_as_a_sort_does(logits, sampling, backend):
    tokens, drawn_from, gumbel = draw(logits, sampling, backend)
    p, support = filtered(logits, sampling)
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(tokens, (np.log(p) + gumbel).argmax(axis=1))
    np.testing.assert_array_equal((drawn_from > -np.inf).sum(axis=1), support)
    np.testing.assert_allclose(jax.nn.softmax(drawn_from), p, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
def test_a_draw_is_the_gumbel_argmax_of_the_filtered_row(backend, sampling):
    ordinary = np.float32(3 * np.random.default_rng(0).normal(size=(7, VOCAB)))
    crowded = ordinary + np.float32(9 * (np.arange(VOCAB) < 40))  # The top logits are adjacent.
    for logits in (ordinary, crowded, np.float32(hard_rows(VOCAB, 7))):
        assert_draws_as_a_sort_does(logits, sampling, backend)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "vocab"), [(64, 40_000), (64, 300), (2, 151_936), (3, 5)])
def test_many_rows_and_any_vocabulary(rows, vocab):
    logits = np.float32(3 * np.random.default_rng(0).normal(size=(rows, vocab)))
    for sampling in SETTINGS[:3]:
        assert_draws_as_a_sort_does(logits, sampling, "xla_gpu")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sampling", [SETTINGS[0], SETTINGS[6], SETTINGS[8]], ids=str)
def test_a_row_of_invalid_logits_is_sampled_uniformly(backend, sampling):
    logits = np.float32(np.random.default_rng(0).normal(size=(7, VOCAB)))
    logits[0, 77], logits[1, 4000], logits[2], logits[3, 9] = np.nan, np.inf, -np.inf, -np.nan
    tokens, drawn_from, gumbel = draw(logits, sampling, backend)
    np.testing.assert_array_equal(drawn_from[:4], 0)
    np.testing.assert_array_equal(tokens, (drawn_from + gumbel).argmax(axis=1))


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_greedy_takes_the_lowest_of_the_likeliest_ids(backend):
    logits = np.float32(hard_rows(VOCAB, 7))
    np.testing.assert_array_equal(draw(logits, Sampling(), backend)[0], logits.argmax(axis=1))


def test_the_whole_row_is_searched_only_if_the_candidates_may_be_too_few(monkeypatch):
    searches, search = [], selection._search

    def counted(*arguments):
        jax.debug.callback(lambda: searches.append(1))
        return search(*arguments)

    monkeypatch.setattr(selection, "_search", counted)
    logits = np.float32(3 * np.random.default_rng(0).normal(size=(7, VOCAB)))
    keys = jax.random.split(jax.random.key(1), len(logits))
    run = jax.jit(functools.partial(selection.draw, logits, lambda: keys))
    for top_k, expected in ((20, 0), (64, 0), (65, 1)):
        jax.block_until_ready(run(Sampling(1.0, top_k).sampler()))
        jax.effects_barrier()
        assert len(searches) == expected
