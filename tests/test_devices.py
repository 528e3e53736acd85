"""What can be checked of a TPU or GPU without one, at Qwen3-4B's widths."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import pallas_kernels
from meridian_jax.decoding import Plan, Sampling, Weights, empty_state, step
from meridian_jax.drafters import NgramDrafter
from meridian_jax.models import Checkpoint
from meridian_jax.models.transformer import Tensors, Transformer, tensor_shapes
from meridian_jax.scheduler import Fixed
from tests.toys import THINKER

VOCAB, DEPTH, LAYERS = 151_936, 7, 2  # Qwen3-4B has 36 such layers.
SAMPLER = Sampling(0.6, 20, 0.95).sampler()
Shape = jax.ShapeDtypeStruct


def step_arguments(backend, batch, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)  # The model chooses layouts by it.
    config = dataclasses.replace(
        Checkpoint.open(THINKER).config,
        vocab_size=VOCAB,
        hidden_size=2560,
        intermediate_size=9728,
        num_heads=32,
        num_kv_heads=8,
        head_dim=128,
        rotary_layers=(True,) * LAYERS,
    )
    shapes, zero = tensor_shapes(config), np.zeros((), jnp.bfloat16)
    tensors = Tensors(lambda name: np.broadcast_to(zero, shapes[name]), jnp.bfloat16)
    weights = Weights(jax.eval_shape(lambda: Transformer(config, tensors)), NgramDrafter())
    strict = DEPTH if batch > 1 else None  # A wide pass is slow to compile, so one and not four.
    plan = Plan(vocab_size=VOCAB, policy=Fixed(DEPTH), backend=backend, strict_depth=strict)
    return weights, jax.eval_shape(lambda w: empty_state(w, plan, SAMPLER, batch, 2048), weights)


def kernels(backend, batch):
    """Each operation, with the shapes of its arguments."""

    def verify(rule, logits, q_logits, drafts, lengths, keys):
        # Logits come from a matrix product, as [rows, V].
        p, q = (x.reshape(batch, -1, VOCAB) for x in (logits, q_logits))
        options = {"rule": rule, "sampler": SAMPLER, "draft_logits": q, "backend": backend}
        return pallas_kernels.verify(p, drafts, lengths, keys, **options)

    logits = [Shape((batch * width, VOCAB), "float32") for width in (DEPTH + 1, DEPTH)]
    rest = Shape((batch, DEPTH), "int32"), Shape((batch,), "int32")
    keys = Shape((batch, DEPTH + 1), jax.random.key(0).dtype)
    probe = functools.partial(pallas_kernels.probe, backend=backend)
    yield probe, (Shape((batch, VOCAB), "bfloat16"),)
    for rule in ("coupled", "rejection"):
        yield functools.partial(verify, rule), (*logits, *rest, keys)


def compiled_for(chip, function, arguments, **options):
    devices = topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices[:1]
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "chip"), jax.P())
    placed = jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=sharding), arguments)
    compiled = jax.jit(function, **options).lower(*placed).compile()
    assert "tpu_custom_call" in compiled.as_text()
    return compiled.memory_analysis()


@pytest.mark.libtpu
@pytest.mark.parametrize(("chip", "batch"), [("v5e", 1), ("v5e", 64), ("v6e", 1), ("v6e", 64)])
def test_the_tpu_compiler_takes_the_kernels_and_they_write_nothing_large(chip, batch):
    for function, arguments in kernels("tpu", batch):
        memory = compiled_for(chip, function, arguments)
        assert memory.temp_size_in_bytes < batch * VOCAB * 4


@pytest.mark.libtpu
@pytest.mark.parametrize(("chip", "batch"), [("v5e", 1), ("v6e", 64)])
def test_the_tpu_compiler_takes_the_step_and_updates_the_cache_in_place(chip, batch, monkeypatch):
    weights, state = step_arguments("tpu", batch, monkeypatch)
    memory = compiled_for(chip, step, (weights, state), donate_argnums=1)
    cache = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(state.caches))
    assert memory.alias_size_in_bytes >= cache
    logits = batch * (DEPTH + 1) * VOCAB * 4
    assert memory.temp_size_in_bytes < logits + cache / (2 * LAYERS)


@pytest.mark.kernels
@pytest.mark.parametrize("batch", [1, 64])
def test_the_kernels_and_the_step_lower_for_cuda(batch, monkeypatch):
    for function, arguments in [
        *kernels("gpu", batch),
        (step, step_arguments("gpu", batch, monkeypatch)),
    ]:
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
        assert "custom_call @mosaic_gpu" in lowered.as_text()
