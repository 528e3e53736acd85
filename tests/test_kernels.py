import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import pallas_kernels
from pallas_kernels import reference


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("vocab", [7, 49_152])
def test_probe_matches_scipy_in_float64(vocab, dtype):
    logits = np.random.default_rng(0).normal(size=(5, vocab)) * [[1], [8], [0], [1], [1e4]]
    logits[3, 2:] = -np.inf
    logits = logits.astype(dtype)
    exact = logits.astype(np.float64)
    found, p = jax.jit(pallas_kernels.probe)(logits), special.softmax(exact, axis=-1)
    np.testing.assert_allclose(found.entropy, stats.entropy(p, axis=-1), atol=1e-4)
    np.testing.assert_allclose(found.mode_mass, p.max(axis=-1), rtol=1e-4)
    np.testing.assert_allclose(found.logsumexp, special.logsumexp(exact, axis=-1), rtol=1e-5)
    np.testing.assert_array_equal(found.argmax, exact.argmax(axis=-1))


def test_probe_of_no_distribution_is_nan():
    found = pallas_kernels.probe(np.float32([[0, np.nan], [-np.inf, -np.inf], [0, np.inf]]))
    assert np.isnan([found.entropy, found.mode_mass, found.logsumexp]).all()


def test_a_named_back_end_never_falls_back():
    with pytest.raises(NotImplementedError, match="tpu"):
        pallas_kernels.probe(np.zeros((1, 3)), backend="tpu")
    with pytest.raises(ValueError, match="cuda"):
        pallas_kernels.probe(np.zeros((1, 3)), backend="cuda")


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_coin_of_exactly_zero_rejects_a_draft_that_the_target_rules_out(rule):
    logits = jnp.log(jnp.array([[[1.0, 0.0], [0.5, 0.5]]]))
    odds = reference.odds(logits, jnp.array([[1]]), jnp.array([1]), rule, jnp.zeros((1, 1, 2)))
    assert reference.count_accepted(jnp.zeros((1, 1)), odds.keep, rule) == 0


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_an_empty_residual_gives_no_nan(rule):
    logits = jnp.log(jnp.tile(jnp.array([0.2, 0.8, 0.0]), (1, 3, 1)))
    odds = reference.odds(logits, jnp.array([[0, 1]]), jnp.array([2]), rule, logits[:, :2])
    assert odds.keep[0, -1] == 1
    np.testing.assert_allclose(odds.residual, jnp.exp(logits), atol=1e-6)
