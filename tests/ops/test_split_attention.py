"""Tests Hopper's attention kernel against float64. Any other device runs it in an interpreter."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from meridian_jax import ops
from meridian_jax.ops import platform
from meridian_jax.ops.gpu import attention_kernel, split_attention
from meridian_jax.ops.gpu.kv_cache import FlatKVCache
from pallas_kernels import gpu
from tests.support.attention import (
    HEADS,
    PATHS,
    attend,
    make_heads,
    make_qkv,
    reference,
    tree_placement,
)

pytestmark = pytest.mark.kernels
ON_HOPPER = int(platform.compute_capability()) == 9
CAPACITY = 384


@pytest.fixture(autouse=True)
def _kernel_runs(monkeypatch):
    monkeypatch.delenv("MERIDIAN_GPU_ATTENTION", raising=False)
    if not ON_HOPPER:
        interpreted = functools.partial(plgpu.kernel, interpret=gpu._interpreter())
        monkeypatch.setattr(plgpu, "kernel", interpreted)
        monkeypatch.setattr(split_attention, "_THREAD_BLOCKS", 8)  # Each block takes several tiles.
    with contextlib.nullcontext() if ON_HOPPER else platform.as_on_gpu(9.0):
        yield
    jax.clear_caches()


def after_prefix(qkv, lengths, heads, dtype=jnp.bfloat16, capacity=CAPACITY, ring=False):
    cache = FlatKVCache.empty(heads, len(qkv), capacity, dtype, slot_major=False, ring=ring)
    assert attention_kernel.can_run(cache)
    placement = ops.Placement.chain(np.zeros(len(qkv)), qkv.shape[1], np.array(lengths))
    return attend(qkv[..., HEADS * heads.dim :], cache, placement, heads)[1]


@pytest.mark.parametrize(
    ("dim", "window", "dtype", "starts", "counts"),
    [
        (128, None, jnp.bfloat16, [0, 373], [11, 9]),
        (64, 67, jnp.float16, [59, 200, 7], [1, 1, 0]),
        (256, None, jnp.bfloat16, [60], [90]),  # Its queries do not fit the scratch slots.
    ],
)
def test_causal_attention_matches_float64(dim, window, dtype, starts, counts):
    heads, qkv = make_heads(dim, True, window), make_qkv(len(starts), CAPACITY, dim)
    block = np.stack([row[at : at + max(counts)] for row, at in zip(qkv, starts, strict=True)])
    placement = ops.Placement.chain(np.array(starts), max(counts), np.array(counts))
    found, _ = attend(block, after_prefix(qkv, starts, heads, dtype), placement, heads)
    for row, (start, count) in enumerate(zip(starts, counts, strict=True)):
        expected = [reference(qkv[row, : start + i + 1], heads) for i in range(count)]
        np.testing.assert_allclose(found[row, : count or None], expected or 0, atol=2e-2)


def test_a_tree_node_sees_the_prefix_and_its_own_path():
    heads, qkv = make_heads(64), make_qkv(1, 68, 64)
    found, _ = attend(qkv[:, 61:], after_prefix(qkv, [61], heads), tree_placement(61), heads)
    expected = [reference(qkv[0, [*range(61), *np.add(61, path)]], heads) for path in PATHS]
    np.testing.assert_allclose(found[0], expected, atol=2e-2)


def test_a_ring_that_has_wrapped_around_gives_the_window():
    heads, qkv = make_heads(64, window=30), make_qkv(1, 500, 64)
    cache = after_prefix(qkv, [497], heads, ring=True)
    found, _ = attend(qkv[:, 497:], cache, ops.Placement.chain(np.array([497]), 3), heads)
    expected = [reference(qkv[0, :end], heads) for end in (498, 499, 500)]
    np.testing.assert_allclose(found[0], expected, atol=2e-2)


def test_nan_reaches_only_the_tokens_that_see_it():
    heads, qkv = make_heads(64), make_qkv(1, 4, 64)
    qkv[0, 2, -1] = np.nan
    placement = ops.Placement.chain(np.array([0]), 4)
    found, _ = attend(qkv, after_prefix(qkv, [0], heads), placement, heads)
    assert np.isfinite(found[0]).all(axis=-1).tolist() == [True, True, False, False]


def test_a_gpu_that_fails_the_check_warns_once_and_runs_xla(monkeypatch):
    cache = FlatKVCache.empty(make_heads(64), 1, CAPACITY, jnp.bfloat16, slot_major=False)
    assert attention_kernel.can_run(cache)
    monkeypatch.setattr(platform, "is_simulated", lambda: False)
    monkeypatch.setattr(attention_kernel, "attend", lambda *_: (jnp.zeros((1, 8, 8, 64)), None))
    fresh = functools.cache(attention_kernel._passes_check.__wrapped__)
    monkeypatch.setattr(attention_kernel, "_passes_check", fresh)
    with pytest.warns(RuntimeWarning, match="failed its check") as caught:
        found = [attention_kernel.can_run(cache) for _ in range(2)]
    assert (found, len(caught)) == ([False, False], 1)


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "dtype"), [(256, jnp.bfloat16), (64, jnp.float16)])
def test_the_kernel_passes_its_own_check(dim, dtype):
    attention_kernel.check(dim, dtype)


def test_the_gradient_is_that_of_xla_which_a_variable_selects(monkeypatch):
    heads, qkv = make_heads(64), make_qkv(1, 4, 64)
    cache, placement = after_prefix(qkv, [0], heads), ops.Placement.chain(np.array([0]), 4)

    def gradient():
        return jax.jit(jax.grad(lambda x: ops.attention(x, cache, placement, heads)[0].sum()))(qkv)

    found = gradient()
    monkeypatch.setenv("MERIDIAN_GPU_ATTENTION", "xla")
    assert not attention_kernel.can_run(cache)
    np.testing.assert_allclose(found, gradient(), atol=1e-2)
    assert np.abs(found).max() > 1
