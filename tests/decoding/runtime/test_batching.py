"""Tests that halving a draining batch and the prefix cache change no results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meridian_jax.decoding import Plan, Sampling, Weights
from meridian_jax.decoding.runtime import programs
from meridian_jax.decoding.runtime.prefill import Prefill
from meridian_jax.drafters import NgramDrafter
from meridian_jax.models import Checkpoint
from meridian_jax.scheduler import Fixed
from tests.support.toys import THINKER, VOCAB, Markov, request, run


@pytest.mark.slow
@pytest.mark.cpu
def test_a_draining_batch_halves_and_keeps_each_rows_cycles(monkeypatch):
    monkeypatch.setenv("MERIDIAN_CPU_KERNELS", "xla")  # Idle rows cost the native kernels nothing.
    table = np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype(np.float32)
    arguments = Weights(Markov(3 * table), NgramDrafter()), Plan(vocab_size=VOCAB, policy=Fixed(1))
    requests = [request([i], budget) for i, budget in enumerate([5, 90, 8, 30, 12])]
    whole = run(*arguments, requests, sampling=Sampling(1.0), batch=4)

    sizes, shrink = [], programs.Programs.shrink
    monkeypatch.setattr(programs, "_RECOMPILE_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(
        programs.Programs, "shrink", lambda *a: sizes.append(len(a[2])) or shrink(*a)
    )
    shrunk = run(*arguments, requests, sampling=Sampling(1.0), batch=4)
    assert sizes == [2, 1]
    assert [(t.token_ids, t.cycles) for t in shrunk] == [(t.token_ids, t.cycles) for t in whole]


@pytest.mark.usefixtures("native_and_xla")
@pytest.mark.cpu
def test_a_cached_prefix_is_not_prefilled_again_and_gives_the_same_kv_cache():
    weights, rng = Weights(Checkpoint.open(THINKER).load(jnp.float32)), np.random.default_rng(0)
    system = rng.integers(300, size=70).tolist()
    prompts = [system + rng.integers(300, size=20).tolist() for _ in range(4)]
    prompts += [prompts[0][::-1], system[:65]]
    prefill, passes = Prefill(weights, 128), []
    run_chunk = prefill._run_chunk
    prefill._run_chunk = lambda *arguments: (
        passes.extend([prompt] * arguments[-1][0]) or run_chunk(*arguments)
    )
    for prompt in prompts:
        jax.tree.map(np.testing.assert_array_equal, prefill(prompt), Prefill(weights, 128)(prompt))
    assert [passes.count(prompt) for prompt in prompts] == [89, 89, 25, 25, 89, 0]
