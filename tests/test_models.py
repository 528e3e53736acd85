"""The decoder against logits and greedy tokens recorded from transformers by data/record.py."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meridian_jax.decoding import Plan, Weights
from meridian_jax.models import Checkpoint, attention, linear
from meridian_jax.models.int8 import Int8Linear
from meridian_jax.scheduler import Fixed
from tests.toys import DATA, RECORDED, THINKER, request, run

ARCHITECTURES = ["llama", "llama3", "qwen2", "qwen3", "smollm3"]


@functools.cache
def load(folder, dtype=jnp.float32):
    return Checkpoint.open(folder).load(dtype)


@jax.jit
def logits_of(model, ids):
    states, _ = model(ids, jnp.zeros(len(ids), jnp.int32), model.init_cache(len(ids), 256))
    return model.logits(states)


def recording(name):
    found = np.load(DATA / name / "expected.npz")
    return found, np.concatenate([found["prompt_ids"], found["greedy_ids"]])[None]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_match_transformers_at_every_position(name):
    expected, ids = recording(name)
    np.testing.assert_allclose(logits_of(load(DATA / name), ids)[0], expected["logits"], atol=2e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_greedy_tokens_match_transformers(name):
    expected, _ = recording(name)
    asked = request(expected["prompt_ids"], len(expected["greedy_ids"]))
    plan = Plan(vocab_size=50, policy=Fixed(0))
    [found] = run(Weights(load(DATA / name)), plan, [asked], room=256)
    assert found.token_ids == expected["greedy_ids"].tolist()
    logprobs = jax.nn.log_softmax(expected["logits"][len(asked.prompt) - 1 : -1]).max(axis=-1)
    np.testing.assert_allclose(found.logprobs, logprobs, atol=2e-4)


def test_the_trained_model_matches_its_recorded_logits():
    ids = np.array([np.resize(case["prompt_ids"], 32) for case in RECORDED])
    for row, case in zip(logits_of(load(THINKER), ids), RECORDED, strict=True):
        np.testing.assert_allclose(row[len(case["prompt_ids"]) - 1], case["last_logits"], atol=2e-4)


def test_bfloat16_stays_near_float32():
    expected, ids = recording("llama")
    error = np.abs(logits_of(load(DATA / "llama", jnp.bfloat16), ids)[0] - expected["logits"])
    assert 1e-4 < error.mean() < 0.03 * np.abs(expected["logits"]).mean()


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("rows", [1, 3])
def test_every_weight_layout_gives_the_same_product(tiled, rows, monkeypatch):
    monkeypatch.setattr(linear, "_PIECE", 3072)
    rng = np.random.default_rng(0)
    weight, bias, x = (np.float32(rng.integers(-4, 5, s)) for s in [(150, 24), 150, (1, rows, 24)])
    layout = {"dtype": jnp.bfloat16, "tiled": tiled}
    product = linear.Linear([weight[:64], weight[64:]], bias, **layout)
    assert len(product.pieces) == (3 if tiled else 1)
    np.testing.assert_array_equal(jax.jit(lambda f: f(x))(product), x @ weight.T + bias)
    np.testing.assert_array_equal(product.embed(jnp.arange(150)), weight)


@pytest.mark.skipif(not linear.tiles_pay(jnp.bfloat16), reason="weights are not tiled here")
def test_a_wide_pass_gets_small_pieces_of_the_same_memory(monkeypatch):
    tile = 32 * 24 * 2
    for name, value in {"_NARROW_PRODUCTS": True, "_PIECE": 4 * tile, "_SMALL_PIECE": tile}.items():
        monkeypatch.setattr(linear, name, value)
    rng = np.random.default_rng(0)
    weight, x = (np.float32(rng.integers(-4, 5, s)) for s in [(192, 24), (8, 24)])
    held = linear.Linear([weight[:64], weight[64:]], dtype=jnp.bfloat16, tiled=True)
    wide, _ = linear.for_passes(held, 8)
    np.testing.assert_array_equal(jax.jit(lambda f: f(x))(wide), x @ weight.T)
    large, small = ([a.unsafe_buffer_pointer() for a in jax.tree.leaves(f)] for f in (held, wide))
    assert np.subtract(large, large[0]).tolist() == [0, 4 * tile]
    assert np.subtract(small, large[0]).tolist() == [i * tile for i in range(6)]


@pytest.mark.parametrize("tiled", [False, True])
def test_int8_errs_by_no_more_than_its_steps_allow(tiled, monkeypatch):
    monkeypatch.setattr(linear, "_NARROW_PRODUCTS", False)  # So that any CPU tests fusion.
    rng = np.random.default_rng(0)
    weight, bias, x = (np.float32(rng.normal(size=s)) for s in [(40, 24), 40, (3, 24)])
    weight, x[2] = weight * np.float32(np.logspace(-3, 3, 40))[:, None], 0
    product = Int8Linear([weight[:8], weight[8:]], bias, dtype=jnp.float32, tiled=tiled)
    found, rows = jax.jit(lambda f: (f(x), f.embed(jnp.arange(40))))(product)
    dw, dx = (np.abs(a).max(axis=1, keepdims=True) / 254 + 0 * a for a in (weight, x))
    bound = (np.abs(x) + dx) @ dw.T + dx @ np.abs(weight).T
    assert (np.abs(found - (x @ weight.T + bias)) <= bound + 1e-6).all()
    wide, options = linear.for_passes(product, 32)
    np.testing.assert_allclose(jax.jit(lambda f: f(x), compiler_options=options)(wide), found, 1e-5)
    assert (np.abs(rows - weight) <= 1.001 * dw).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_write_past_the_capacity_is_dropped_and_not_clamped(dtype):
    @jax.jit
    def mean_value_after(start):
        cache, ones = attention.init_cache(1, 8, 1, 2, dtype), jnp.ones((1, 4, 1, 2))
        cache = attention.write(cache, ones, ones, start + jnp.arange(4)[None])
        return attention.attend(0 * ones[:, :1], cache, jnp.array([[7]]))

    np.testing.assert_allclose(mean_value_after(6), 2 / 8)


def test_nan_in_a_rejected_draft_does_not_reach_earlier_positions():
    cache, positions = attention.init_cache(1, 8, 1, 2, jnp.float32), jnp.array([[0, 1]])
    block = jnp.array([3.0, jnp.nan]).reshape(1, 2, 1, 1).repeat(2, axis=-1)
    attended = attention.attend(block, attention.write(cache, block, block, positions), positions)
    np.testing.assert_array_equal(attended[0, 0], [3, 3])
