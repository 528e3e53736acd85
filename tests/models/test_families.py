"""Tests each family against what data/record.py took from transformers, and under rollback.

Every recorded prompt has 140 tokens, and every sliding window 12.
"""

import contextlib
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meridian_jax.decoding import Plan, Weights
from meridian_jax.decoding.core import sharding
from meridian_jax.devices.mesh import make_mesh
from meridian_jax.drafters import ModelDrafter, Proposal
from meridian_jax.models import Checkpoint
from meridian_jax.ops import Placement, platform, ring
from meridian_jax.scheduler import Fixed
from tests.support.recorded_models import FAMILIES, recording
from tests.support.toys import DATA, column, request, run

ROOM = 1024  # A sliding layer's ring buffer is shorter than this.
QUICK = "qwen3_5", "gemma4"


def each(names=FAMILIES, quick=QUICK):
    cases = [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]
    return pytest.mark.parametrize("name", cases)


def load(name, dtype=jnp.float32, **options):
    return Checkpoint.open(DATA / name).load(dtype, **options)


def logits_of(model, ids):
    states, _ = model(ids, jnp.zeros(1, jnp.int32), model.init_cache(1, ROOM))
    return model.logits(states)[0]


def assert_recorded(name, found, expected):
    """Changing each of gemma4's weights by one unit in the last place moves a logit by 1.6e-3."""
    np.testing.assert_allclose(found, expected, atol=5e-3 if name == "gemma4" else 1e-3)


@pytest.mark.filterwarnings("error")  # The other modalities' tensors are no cause for a warning.
@each(quick=FAMILIES)
def test_logits_match_transformers_at_every_position(name):
    expected, ids = recording(name)
    assert_recorded(name, jax.jit(logits_of)(load(name), ids), expected["logits"])


@each(quick=())
def test_logits_match_transformers_under_xla_and_as_on_a_gpu(name):
    expected, ids = recording(name)
    assert_recorded(name, jax.jit(logits_of)(load(name, kernels="xla"), ids), expected["logits"])
    with platform.as_on_gpu(9.0):
        assert_recorded(name, jax.jit(logits_of)(load(name), ids), expected["logits"])


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("gemma4", "cpu"),
        *(pytest.param("gemma4", where, marks=pytest.mark.slow) for where in ("xla", "gpu")),
        pytest.param("mistral", "cpu", marks=pytest.mark.slow),
    ],
)
def test_a_prompt_longer_than_the_ring_gets_the_states_of_a_plain_cache(name, where, monkeypatch):
    """It goes in prefill chunks, and in passes too wide for the ring's spare slots."""
    text = np.random.default_rng(0).integers(50, size=(1, 1200))

    def states(width):
        forward, found = jax.jit(lambda *arguments: model(*arguments)), []
        cache, padded = model.init_cache(1, 2048), np.pad(text, ((0, 0), (0, width)))
        for start in range(0, 1200, width):
            chunk, cache = forward(padded[:, start : start + width], np.int32([start]), cache)
            found.append(chunk[0])
        return np.concatenate(found)[:1200], cache[0] if isinstance(cache, tuple) else cache

    with platform.as_on_gpu(9.0) if where == "gpu" else contextlib.nullcontext():
        model = load(name, kernels="xla" if where == "xla" else None)
        (chunked, cache), (wide, _) = states(platform.prefill_width()), states(600)
        assert cache.ring
        assert cache.capacity < 600
        monkeypatch.setattr(ring, "SPARE", 2048)
        expected, cache = states(600)
    assert not cache.ring
    # XLA's rounding moves a few states by 0.007, even with a plain cache. A lost key gives 8.
    tolerance = 0 if where == "cpu" else 0.05
    np.testing.assert_allclose([chunked, wide], [expected] * 2, rtol=0, atol=tolerance)


@each(quick=())
def test_logits_match_transformers_on_a_mesh(name):
    (expected, ids), mesh = recording(name), make_mesh((1, 4))
    split = sharding.on_each_device(
        mesh, lambda model: logits_of(model, ids), (jax.P("model"),), jax.P(None, "model")
    )
    assert_recorded(name, jax.jit(split)(load(name, mesh=mesh))[:, :50], expected["logits"])


@each(quick=())
def test_quantized_logits_stay_near_the_recorded_ones(name):
    (expected, ids), checkpoint = recording(name), Checkpoint.open(DATA / name)
    model = checkpoint.load(jnp.bfloat16, quantization="int8")
    shapes = checkpoint.shapes(jnp.bfloat16, "int8")
    assert jax.tree.map(jnp.shape, jax.tree.leaves(shapes)) == [
        x.shape for x in jax.tree.leaves(model)
    ]
    assert jax.tree.structure(shapes) == jax.tree.structure(model)
    error = np.abs(jax.jit(logits_of)(model, ids) - expected["logits"])
    assert 1e-3 < np.median(error) / np.abs(expected["logits"]).mean() < 0.1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MostlyWrong:
    """A drafter that knows the `text`, and whose cycles get 0, 0, 1, 0 and 3 draft tokens right."""

    text: np.ndarray
    name: ClassVar = "mostly wrong"
    deterministic: ClassVar = True

    def init(self, batch, capacity):
        return jnp.zeros(batch, jnp.int32)

    def propose(self, cycles, context):
        offsets = jnp.arange(context.max_depth)
        right = jnp.take(self.text, context.length[:, None] + offsets, mode="clip")
        is_wrong = offsets >= jnp.array([0, 0, 1, 0, 3])[cycles % 5][:, None]
        return cycles + 1, Proposal((right + is_wrong) % 50)

    def commit(self, cycles, block):
        return cycles


def assert_decodes_the_recording(name, drafter, model=None):
    expected, ids = recording(name)
    asked = request(expected["prompt_ids"], len(expected["greedy_ids"]))
    weights = Weights(model or load(name), drafter or MostlyWrong(np.int32(ids[0])))
    plan = Plan(vocab_size=50, policy=Fixed(5), passes=())
    other = request(expected["prompt_ids"][:20], 5)  # Its row ends early, and then idles.
    found, _ = run(weights, plan, [asked, other], batch=2, room=ROOM)
    assert found.token_ids == expected["greedy_ids"].tolist()
    logprobs = jax.nn.log_softmax(expected["logits"][len(asked.prompt) - 1 : -1]).max(axis=-1)
    assert_recorded(name, found.logprobs, logprobs)
    return found


@each()
def test_greedy_tokens_match_transformers_with_a_drafter_that_is_mostly_wrong(name):
    accepted = column(assert_decodes_the_recording(name, None), "accepted")
    assert {0, 1, 3} <= {*accepted}


@each(["qwen3_5", "gemma4", "qwen3_moe"], quick=())
def test_greedy_tokens_match_transformers_as_on_a_gpu(name):
    with platform.as_on_gpu(9.0):
        assert 3 in column(assert_decodes_the_recording(name, None), "accepted")


@pytest.mark.usefixtures("native_and_xla")
@each(QUICK, quick=())
def test_a_draft_model_is_rolled_back_over_several_forward_passes(name):
    """A quantized copy is sometimes wrong. It must draft as if nothing had been rejected."""
    expected, ids = recording(name)
    copy = load(name, quantization="int8" if name == "gemma4" else "int4")
    found = assert_decodes_the_recording(name, ModelDrafter(copy, "copy"))
    agrees = np.asarray(jax.jit(logits_of)(copy, ids)).argmax(axis=-1)[:-1] == ids[0, 1:]
    position = len(expected["prompt_ids"])
    for cycle in found.cycles:
        run_length = np.cumprod(agrees[position : position + cycle.proposed]).sum()
        assert cycle.accepted == run_length
        position += cycle.accepted + 1
    assert any(0 < cycle.accepted < cycle.proposed for cycle in found.cycles)


@pytest.mark.usefixtures("native_and_xla")
@each(["qwen3_5", "gemma4", "mistral"], quick=["qwen3_5"])
def test_after_500_tokens_of_rollbacks_the_caches_are_those_of_plain_decoding(name):
    model, random = load(name), np.random.default_rng(0)
    text = random.integers(50, size=520)

    @jax.jit
    def forward(cache, tokens, start, count):
        states, _, cache = model.forward_pass(tokens[None], Placement.chain(start, 8, count), cache)
        return states[0], cache

    def decode(accepts):
        cache, position, states = model.init_cache(1, ROOM), 0, []
        while position < 500:
            kept, drafted = accepts()
            kept = min(kept, 500 - position)
            tokens = np.where(np.arange(8) < kept, text[position:][:8], random.integers(50, size=8))
            found, cache = forward(cache, tokens, np.array([position]), np.array([drafted]))
            states, position = [*states, *np.asarray(found)[:kept]], position + kept
        return np.array(states), forward(cache, text[500:508], np.array([500]), np.array([1]))[1]

    plain, plain_cache = decode(lambda: (1, 1))
    speculated, cache = decode(lambda: (random.choice([1, 1, 1, 2, 8]), 8))
    np.testing.assert_array_equal(speculated, plain)
    if name == "qwen3_5":
        assert (cache[0].settled == 500).all()
        assert np.abs(cache[0].memory).mean() > 0.01
        np.testing.assert_array_equal(cache[0].memory, plain_cache[0].memory)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.cpu
def test_the_memory_check_knows_the_size_of_the_caches(name, monkeypatch):
    monkeypatch.setenv("MERIDIAN_CPU_KERNELS", "xla")  # Packing would pad so small a model.
    checkpoint = Checkpoint.open(DATA / name)

    def size(capacity):
        model = checkpoint.shapes(jnp.float32)
        cache = jax.eval_shape(lambda model: model.init_cache(1, capacity), model)
        return sum(leaf.size * 4 for leaf in jax.tree.leaves(cache))

    assert size(4096) == checkpoint.config.cache_bytes(4096, jnp.float32)
    assert size(8192) - size(4096) == 4096 * 4 * checkpoint.config.cache_width
    assert (size(8192) == size(4096)) == (name == "mistral")


@each(QUICK, quick=())
def test_the_first_layers_are_a_model_whose_states_are_the_whole_models_features(name):
    ids, start = recording(name)[1], jnp.zeros(1, jnp.int32)
    whole, first = load(name), load(name, num_layers=2)
    features = whole.with_features(ids, start, whole.init_cache(1, ROOM), [1])[1]
    np.testing.assert_array_equal(first(ids, start, first.init_cache(1, ROOM))[0], features)
