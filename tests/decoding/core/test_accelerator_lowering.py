"""Lowers and compiles the step and the kernels for absent TPUs and GPUs, at Qwen3-4B's widths.

The model has 2 of its 36 layers, unless MERIDIAN_TEST_ALL_LAYERS is set.
"""

import dataclasses
import functools
import math
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import pallas_kernels
from meridian_jax.decoding import Plan, Weights, empty_state, step
from meridian_jax.decoding.core import sharding
from meridian_jax.devices.mesh import make_mesh
from meridian_jax.drafters import NgramDrafter, deepspec
from meridian_jax.drafters.deepspec.config import DeepSpecConfig
from meridian_jax.measuring.device_timing.benchmark import QWEN3_4B, QWEN3_SAMPLING
from meridian_jax.models.architectures.transformer import Transformer, tensor_shapes
from meridian_jax.models.layers.tensors import TensorShapes
from meridian_jax.ops.platform import as_on_gpu
from meridian_jax.scheduler import Fixed

FULL = bool(os.environ.get("MERIDIAN_TEST_ALL_LAYERS"))
VOCAB, DEPTH, LAYERS = QWEN3_4B.vocab_size, 7, QWEN3_4B.num_layers if FULL else 2
CAPACITY = 1024 if FULL else 8192  # With two layers, each array of the cache outweighs the logits.
SAMPLER = QWEN3_SAMPLING.sampler()
Shape = jax.ShapeDtypeStruct


def shapes_of(shapes):
    return TensorShapes(shapes, jnp.bfloat16)


def step_arguments(backend, batch, monkeypatch, mesh=None, drafter=NgramDrafter, layers=LAYERS):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)  # The model chooses layouts by it.
    config = dataclasses.replace(QWEN3_4B, rotary_layers=(True,) * layers)
    shares = mesh.shape["model"] if mesh else 1
    tensors = shapes_of(tensor_shapes(config.shard(shares)))
    own = Transformer(config, tensors, shares=shares)
    target = jax.tree.map(lambda x: Shape((shares * len(x), *x.shape[1:]), x.dtype), own)
    weights = Weights(target, drafter())
    strict = DEPTH if batch > 1 and not FULL else None  # One wide pass to compile, and not four.
    plan = Plan(
        vocab_size=VOCAB, policy=Fixed(DEPTH), backend=backend, strict_depth=strict, mesh=mesh
    )
    return weights, jax.eval_shape(
        lambda w: empty_state(w, plan, SAMPLER, batch, CAPACITY), weights
    )


def kernels(backend, batch, vocab=VOCAB):
    """Yields each kernel's function, with the shapes of its arguments."""

    def verify(rule, logits, q_logits, drafts, lengths, keys):
        # Logits come from a matmul, as [batch * width, V].
        p, q = (x.reshape(batch, -1, vocab) for x in (logits, q_logits))
        options = {"rule": rule, "sampler": SAMPLER, "draft_logits": q, "backend": backend}
        return pallas_kernels.verify(p, drafts, lengths, keys, **options)

    logits = [Shape((batch * width, vocab), "float32") for width in (DEPTH + 1, DEPTH)]
    rest = Shape((batch, DEPTH), "int32"), Shape((batch,), "int32")
    keys = Shape((batch, DEPTH + 1), jax.random.key(0).dtype)
    probe = functools.partial(pallas_kernels.probe, backend=backend)
    yield probe, (Shape((batch, vocab), "bfloat16"),)
    for rule in ("coupled", "rejection"):
        yield functools.partial(verify, rule), (*logits, *rest, keys)


def tpu_mesh(chip, shape=(1, 1)):
    devices = topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices[: math.prod(shape)]
    return make_mesh(jax.sharding.Mesh(np.reshape(devices, shape), ("data", "model")))


def compiled_for(mesh, function, arguments, specs=None, **options):
    def place(spec, tree):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=sharding), tree)

    placed = jax.tree.map(place, specs or jax.P(), arguments)
    compiled = jax.jit(function, **options).lower(*placed).compile()
    assert "tpu_custom_call" in compiled.as_text()
    return compiled


@pytest.mark.libtpu
@pytest.mark.parametrize(("chip", "batch"), [("v5e", 1), ("v5e", 64), ("v6e", 1), ("v6e", 64)])
def test_the_tpu_compiler_takes_the_kernels_and_they_write_nothing_large(chip, batch):
    def temporaries(vocab):
        programs = (compiled_for(tpu_mesh(chip), *each) for each in kernels("tpu", batch, vocab))
        return np.array([program.memory_analysis().temp_size_in_bytes for program in programs])

    # For one request, small buffers add up to about a row of logits. They must not grow with it.
    grown = temporaries(VOCAB) if batch > 1 else temporaries(2 * VOCAB) - temporaries(VOCAB)
    assert (grown < batch * VOCAB * (4 if batch > 1 else 1)).all()


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("chip", "batch", "shape"),
    [
        *((chip, batch, (1, 1)) for chip in ("v5e", "v6e") for batch in (1, 64)),
        *((chip, 64, (2, 2)) for chip in ("v5e", "v6e")),
    ],
)
def test_the_tpu_compiler_takes_the_step_and_updates_the_cache_in_place(
    chip, batch, shape, monkeypatch
):
    mesh = tpu_mesh(chip, shape)
    weights, state = step_arguments("tpu", batch, monkeypatch, mesh if mesh.size > 1 else None)
    specs = sharding.of_weights(mesh), sharding.of_state(state.plan)
    compiled = compiled_for(mesh, step, (weights, state), specs, donate_argnums=1)
    memory = compiled.memory_analysis()
    cache = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(state.caches))
    assert memory.alias_size_in_bytes >= cache / mesh.size
    # With two layers, no array of the cache can have a copy. With all, only the whole cannot.
    assert memory.temp_size_in_bytes < cache / mesh.size / (1 if FULL else 4)
    assert ("all-reduce" in compiled.as_text()) == (mesh.size > 1)


RELEASED = {
    "dspark": (5, {"markov_rank": 256, "confidence_head": True, "confidence_reads_markov": True}),
    "dflash": (5, {}),
    "eagle3": (1, {"block_size": None}),
}


def released(kind, monkeypatch, *, whole_target):
    """Returns the step's arguments for a DeepSpec drafter at its released shapes.

    Without `whole_target`, the target has five layers, enough for five layers' hidden states.
    """
    layers, own = RELEASED[kind]
    config = DeepSpecConfig(
        layers=dataclasses.replace(QWEN3_4B, rotary_layers=(True,) * layers, tied_embeddings=False),
        feature_layers=(1, 9, 17, 25, 33) if whole_target else (-1, 0, 1, 2, 3),
        target_layers=36 if whole_target else 5,
        **{"block_size": DEPTH, "mask_token_id": 151669} | own,
    )
    assert config.kind == kind
    drafter = functools.partial(deepspec.build, config, shapes_of(config.tensor_shapes()), kind)
    return step_arguments("tpu", 2, monkeypatch, drafter=drafter, layers=config.target_layers)


@pytest.mark.libtpu
@pytest.mark.parametrize("kind", RELEASED)
def test_the_tpu_compiler_takes_deepspecs_drafters_at_their_released_shapes(kind, monkeypatch):
    compiled_for(tpu_mesh("v5e"), step, released(kind, monkeypatch, whole_target=FULL))


@pytest.mark.kernels
@pytest.mark.parametrize("kind", RELEASED)
def test_deepspecs_drafters_lower_for_tpu_at_their_released_shapes(kind, monkeypatch):
    traced = jax.jit(step).trace(*released(kind, monkeypatch, whole_target=True))
    assert "custom_call @tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.kernels
@pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_the_kernels_lower_on_any_supported_jax(backend, platform):
    *_, (function, arguments) = kernels(backend, 1)
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))
    assert re.search("custom_call @(mosaic_gpu|tpu_custom_call)", lowered.as_text())


@pytest.mark.kernels
@pytest.mark.parametrize(("batch", "shape"), [(1, None), (64, None), (64, (2, 2))])
def test_the_kernels_and_the_step_lower_for_cuda(batch, shape, monkeypatch):
    whole = step, step_arguments("gpu", batch, monkeypatch, shape and make_mesh(shape))
    for function, arguments in [whole] if shape else [*kernels("gpu", batch), whole]:
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
        assert "custom_call @mosaic_gpu" in lowered.as_text()


@pytest.mark.kernels
def test_hoppers_attention_kernel_lowers_on_a_mesh(monkeypatch):
    with as_on_gpu(9.0):
        traced = jax.jit(step).trace(*step_arguments("xla_gpu", 2, monkeypatch, make_mesh((2, 2))))
    assert "split_attention" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.kernels
def test_the_tpu_step_has_none_of_the_cpus_workarounds(monkeypatch):
    traced = jax.jit(step).trace(*released("dspark", monkeypatch, whole_target=False))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "xui16>" not in text
    assert "stablehlo.case" in text
    # Every matmul of two arrays has 16-bit operands, attention's too.
    operands = re.findall(
        r"stablehlo.dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", text
    )
    assert set(operands) == {("bf16", "bf16")}
    # A search for a threshold reads a shortlist, and only the kernels read whole rows of logits.
    assert not re.search(rf"stablehlo.bitcast_convert.*x{VOCAB}xi32>", text)
