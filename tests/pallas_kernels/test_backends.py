"""Tests every backend against float64. A Pallas backend is interpreted on other devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import pallas_kernels
from meridian_jax.decoding import Plan, Sampling, Weights
from meridian_jax.decoding.core.sharding import on_each_device
from meridian_jax.devices.mesh import make_mesh
from meridian_jax.drafters import ModelDrafter
from meridian_jax.ops import platform
from meridian_jax.scheduler import Fixed
from pallas_kernels import acceptance_rules, backends, filters, noise
from tests.support.kernels import on_this_device
from tests.support.sampling import filtered, hard_rows
from tests.support.toys import VOCAB, Markov, column, request, run

KERNELS = [pytest.param(name, marks=pytest.mark.kernels) for name in ("tpu", "gpu")]
BACKENDS = ["xla", pytest.param("xla_gpu", marks=pytest.mark.kernels), *KERNELS]
SUITE = [*BACKENDS, *(pytest.param(f"{x}/4", marks=pytest.mark.slow) for x in ("xla", "xla_gpu"))]


def compiled(operation, backend, **options):
    """`backend/N` splits the vocabulary over N devices, with -inf to make it divide."""
    name, _, num_shards = backend.partition("/")
    run = functools.partial(operation, **on_this_device(name), **options)
    if not num_shards:
        return jax.jit(run)

    def on_device(logits, *rest, draft_logits=None, **keywords):
        width = -(-logits.shape[-1] // int(num_shards))
        fit = functools.partial(pallas_kernels.Vocabulary("model").fit, width=width)
        if draft_logits is not None:
            keywords["draft_logits"] = fit(draft_logits)
        return run(fit(logits), *rest, axis_name="model", **keywords)

    mesh = make_mesh((1, int(num_shards)))
    split = on_each_device(mesh, lambda a, k: on_device(*a, **k), (jax.P(), jax.P()), jax.P())
    return jax.jit(lambda *arguments, **keywords: split(arguments, keywords))


@pytest.mark.parametrize("backend", SUITE)
@pytest.mark.parametrize(
    ("vocab", "rows", "dtype"),
    [
        (7, 35, "float32"),
        (352, 1, "bfloat16"),
        (352, 17, "bfloat16"),
        (49_152, 7, "bfloat16"),
        (50_257, 7, "float32"),
        (128_256, 7, "bfloat16"),
        (151_936, 7, "float32"),
    ],
)
def test_probe_matches_scipy_in_float64(backend, vocab, rows, dtype):
    logits = hard_rows(vocab, rows).astype(jnp.dtype(dtype))
    found = compiled(pallas_kernels.probe, backend, temperature=0.75, ids=[1, vocab - 1])(logits)
    exact = logits.astype(np.float64) / 0.75
    p = special.softmax(exact, axis=-1)
    np.testing.assert_allclose(found.entropy, stats.entropy(p, axis=-1), atol=1e-4)
    np.testing.assert_allclose(found.mode_mass, p.max(axis=-1), rtol=1e-4)
    np.testing.assert_allclose(found.mass, p[:, 1] + p[:, -1], rtol=1e-4, atol=1e-30)
    np.testing.assert_allclose(found.logsumexp, special.logsumexp(exact, axis=-1), 1e-5, 1e-6)
    np.testing.assert_array_equal(found.argmax, exact.argmax(axis=-1))


@pytest.mark.skipif(backends.native_backend() != "gpu", reason="too slow to interpret")
def test_the_gpu_kernel_takes_more_rows_than_a_grids_second_axis():
    logits = np.random.default_rng(0).standard_normal((70_000, 8), np.float32)
    found = compiled(pallas_kernels.probe, "gpu")(logits)
    np.testing.assert_array_equal(found.argmax, logits.argmax(axis=-1))


@pytest.mark.parametrize("backend", SUITE)
def test_probe_of_invalid_logits_is_nan(backend):
    logits = np.float32([[0, np.nan], [-np.inf, -np.inf], [0, np.inf]])
    found = compiled(pallas_kernels.probe, backend)(logits)
    assert np.isnan([found.entropy, found.mode_mass, found.logsumexp]).all()


def test_the_kernels_noise_is_the_references():
    key = jax.random.key(7)
    ours = jax.jit(noise.gumbel)(noise.words(key), jnp.arange(151_936))
    np.testing.assert_array_equal(ours, jax.random.gumbel(key, (151_936,)))


@pytest.mark.parametrize("backend", SUITE)
@pytest.mark.parametrize(
    ("rule", "vocab", "batch", "sampling", "dtype", "sampled"),
    [
        ("greedy", 50_257, 3, Sampling(), "bfloat16", False),
        ("coupled", 151_936, 3, Sampling(0.7), "float32", False),
        ("coupled", 1100, 5, Sampling(1.3, 20, 0.9), "bfloat16", False),
        ("rejection", 7, 12, Sampling(1.0, 50), "float32", False),
        ("rejection", 352, 12, Sampling(0.8, 0, 0.9), "float32", True),
        ("rejection", 50_257, 3, Sampling(1.0), "bfloat16", True),
    ],
)
def test_verify_matches_a_float64_loop_on_the_same_keys(
    backend, rule, vocab, batch, sampling, dtype, sampled
):
    depth, rng = 2, np.random.default_rng(1)
    logits = hard_rows(vocab, batch * 3).astype(jnp.dtype(dtype)).reshape(batch, 3, vocab)
    keys = jax.random.split(jax.random.key(0), (batch, 3))
    gumbel = jax.jit(jax.vmap(jax.vmap(lambda key: jax.random.gumbel(key, (vocab,)))))
    greedy, lengths = rule == "greedy", np.int32([2, 2, 1, 0, 2] * 3)[:batch]
    exact = logits.astype(np.float64)
    p, support = (
        (exact.argmax(axis=-1)[..., None] == np.arange(vocab), 1)
        if greedy
        else filtered(logits, sampling)
    )
    q_logits = np.float32(exact[:, :2].clip(-30, 30) + rng.normal(size=(batch, depth, vocab)))
    with np.errstate(divide="ignore"):
        own = (exact if greedy else np.log(p) + np.array(gumbel(keys))).argmax(axis=-1)
    drafts = np.int32(
        (q_logits + np.array(gumbel(keys))[:, :2]).argmax(axis=-1) if sampled else own[:, :2]
    )
    drafts[1, 1] = 3
    q = (
        special.softmax(np.float64(q_logits), -1)
        if sampled
        else drafts[..., None] == np.arange(vocab)
    )

    found = compiled(pallas_kernels.verify, backend, rule=rule, ids=[0, vocab - 1])(
        logits,
        drafts,
        lengths,
        keys,
        sampler=sampling.sampler(),
        draft_logits=q_logits if sampled else None,
    )
    coins, fresh = (
        np.array(jax.jit(noise.coins)(keys)),
        np.array(gumbel(noise.resampling_keys(keys))),
    )
    for row, length in enumerate(lengths):
        offered = list(enumerate(drafts[row, :length]))
        if rule == "rejection":
            stands = [coins[row, k] < p[row, k, x] / q[row, k, x] for k, x in offered]
        else:
            stands = [x == own[row, k] for k, x in offered]
        accepted = [*stands, False].index(False)
        token = own[row, accepted]
        if rule == "rejection":
            residual = np.maximum(p[row, accepted] - (accepted < length and q[row, accepted]), 0)
            with np.errstate(divide="ignore"):
                token = np.argmax(np.log(residual) + fresh[row, accepted])
        assert (found.accepted[row], found.token[row]) == (accepted, token)
    assert 0 < found.accepted.sum() < lengths.sum()
    np.testing.assert_allclose(found.entropy, stats.entropy(np.float64(p), axis=-1), atol=1e-4)
    np.testing.assert_array_equal(found.support, support)
    np.testing.assert_array_equal(found.argmax, exact.argmax(axis=-1))
    np.testing.assert_allclose(found.mode_mass, p.max(axis=-1), atol=1e-5)
    np.testing.assert_allclose(found.mass, p[..., [0, -1]].sum(axis=-1), atol=1e-5)
    np.testing.assert_allclose(found.logsumexp, special.logsumexp(exact, axis=-1), 1e-5, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "rule"),
    [("xla/4", "block"), ("xla_gpu/2", "block"), ("tpu/2", "rejection"), ("gpu/2", "coupled")],
)
def test_a_split_vocabulary_changes_no_verdict(backend, rule):
    logits = np.float32(3 * np.random.default_rng(0).normal(size=(4, 2, 3301)))
    keys, q = jax.random.split(jax.random.key(0), (4, 2)), logits[:, :1] / 2
    arguments = logits, np.int32(logits[:, :1].argmax(axis=-1)), np.int32([1, 1, 0, 1]), keys
    keywords = {"sampler": Sampling(0.8, 9 * (backend != "gpu/2")).sampler(), "draft_logits": q}
    ours, theirs = (
        compiled(pallas_kernels.verify, name, rule=rule)(*arguments, **keywords)
        for name in (backend, "xla")
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), ours, theirs)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("backend", "vocab"), [("xla", 49_152), ("xla/4", 49_152), ("tpu", 49_152), ("gpu", 128_256)]
)
def test_qwen3s_filters_match_a_sort(backend, vocab):
    logits = np.float32(2 * np.random.default_rng(0).normal(size=(1, 1, vocab)))
    keys, sampling = jax.random.key(3)[None, None], Sampling(0.6, 20, 0.95)
    found = compiled(pallas_kernels.verify, backend, rule="coupled")(
        logits, np.zeros((1, 0), np.int32), np.int32([0]), keys, sampler=sampling.sampler()
    )
    p, support = filtered(logits, sampling)
    scores = np.where(p > 0, logits / 0.6 + jax.random.gumbel(keys[0, 0], (vocab,)), -np.inf)
    assert (found.token, found.support) == (scores.argmax(), support)
    np.testing.assert_allclose(found.entropy, stats.entropy(p, axis=-1), atol=1e-4)


def test_filters_search_the_whole_row_only_if_a_lane_overflows_its_shortlist():
    passes, sampling = [], Sampling(1.0, 12, 0.9)

    def sixteen_lanes(fold, matrices, scalars):
        jax.debug.callback(lambda _: passes.append(1), scalars[-1])
        [logits], given = matrices, tuple(scalar[:, None] for scalar in scalars)
        start = tuple(jnp.full((len(logits), 16), value) for value in fold.start)
        pieces = logits.reshape(len(logits), -1, 16).swapaxes(0, 1)
        return jax.lax.scan(lambda r, x: (fold.step(r, None, (x,), given), 0), start, pieces)[0]

    @jax.jit
    def kept(logits):
        whole = pallas_kernels.Vocabulary()
        p = filters.apply(sixteen_lanes, whole, logits, logits.max(axis=1), sampling.sampler())
        return logits >= p.floor[:, None]

    spread = np.float32(np.random.default_rng(0).normal(size=(3, 320)))
    crowded = spread + np.float32(9 * (np.arange(320) % 16 == 5))
    for logits, expected in ((spread, 2), (crowded, 34)):
        passes.clear()
        np.testing.assert_array_equal(kept(logits), filtered(logits, sampling)[0] > 0)
        jax.effects_barrier()
        assert len(passes) == expected


@pytest.mark.parametrize("backend", [*KERNELS, pytest.param("xla_gpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("rule", ["coupled", "rejection"])
def test_a_whole_decode_equals_the_references(backend, rule, monkeypatch):
    p, shift = np.random.default_rng(0).normal(size=(2, VOCAB, VOCAB)).astype(np.float32)
    weights, ran = Weights(Markov(2 * p), ModelDrafter(Markov(2 * p + shift), "markov")), []
    monkeypatch.setattr(
        "pallas_kernels.ops.runner", lambda *a: ran.append(a[0]) or backends.runner(*a)
    )

    def decode(backend):
        plan = Plan(vocab_size=VOCAB, policy=Fixed(1), rule=rule, **on_this_device(backend))
        found = run(
            weights, plan, [request([0], 16), request([1], 9)], sampling=Sampling(0.9), batch=2
        )
        return [(one.token_ids, column(one, "accepted")) for one in found]

    theirs = decode("xla")
    ran.clear()
    assert decode(backend) == theirs
    assert set(theirs[0][1]) == {0, 1}
    # On a GPU, the drafter's confidences always come from `xla_gpu`.
    assert set(ran) == {backend, *["xla_gpu"] * platform.on_gpu()}


@pytest.mark.cpu
def test_a_named_backend_never_falls_back():
    assert pallas_kernels.resolve_backend("auto") == "xla"
    with pytest.raises(ValueError, match="interpret"):
        pallas_kernels.probe(np.zeros((1, 3)), backend="tpu")
    with pytest.raises(ValueError, match="above 0"):
        pallas_kernels.probe(np.zeros((1, 3)), temperature=-1)
    with pytest.raises(ValueError, match="cuda"):
        pallas_kernels.probe(np.zeros((1, 3)), backend="cuda")
    with pytest.raises(ValueError, match="no gpu kernel"):
        pallas_kernels.verify(None, None, None, None, rule="block", backend="gpu")


@pytest.mark.parametrize(
    ("capability", "expected"), [("7.5", "xla_gpu"), ("8.0", "xla_gpu"), ("9.0", "gpu")]
)
def test_only_newer_gpus_have_a_kernel(monkeypatch, capability, expected):
    device = type("Device", (), {"platform": "gpu", "compute_capability": capability})
    monkeypatch.setattr(jax, "devices", lambda: [device])
    assert backends.native_backend() == expected


@pytest.mark.kernels
def test_auto_checks_the_kernel_once_and_falls_back_with_a_warning(monkeypatch):
    monkeypatch.setattr(backends, "native_backend", lambda: "tpu")
    chosen = []
    jax.jit(lambda: chosen.append(pallas_kernels.resolve_backend("auto", interpret=True)))()
    with pytest.warns(RuntimeWarning, match="failed its check") as caught:  # A CPU cannot run it.
        chosen += [pallas_kernels.resolve_backend("auto") for _ in range(2)]
    assert (chosen, len(caught)) == (["tpu", "xla", "xla"], 1)


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_uniform_draw_of_zero_rejects_a_draft_token_that_the_target_rules_out(rule):
    logits = jnp.log(jnp.array([[[1.0, 0.0], [0.5, 0.5]]]))
    odds = acceptance_rules.odds(
        logits, jnp.array([[1]]), jnp.array([1]), rule, jnp.zeros((1, 1, 2))
    )
    assert acceptance_rules.count_accepted(jnp.zeros((1, 1)), odds.keep, rule) == 0


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_an_empty_residual_gives_no_nan(rule):
    logits = jnp.log(jnp.tile(jnp.array([0.2, 0.8, 0.0]), (1, 3, 1)))
    odds = acceptance_rules.odds(logits, jnp.array([[0, 1]]), jnp.array([2]), rule, logits[:, :2])
    assert odds.keep[0, -1] == 1
    np.testing.assert_allclose(odds.residual, jnp.exp(logits), atol=1e-6)
