"""Tests many seeded responses of the real step against the target's exact distribution."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from meridian_jax import HybridDrafter, InputError, ModelDrafter, NgramDrafter, SpeculationConfig
from meridian_jax.decoding import Plan, Sampling, Weights, empty_state, new_row, step
from meridian_jax.decoding.core import drawing
from meridian_jax.scheduler import Adaptive, AdaptiveTrees, Fixed, make_policy
from pallas_kernels import noise, ops
from tests.support.rules import Lenient
from tests.support.sampling import by_sorting
from tests.support.toys import COSTS, TREE_COSTS, Markov, TreeMarkov, request

ROWS, NEW_TOKENS, PROMPT = 12_000, 4, (0, 0, 1, 0, 2, 0, 3, 1, 1, 2, 1, 3, 2, 2, 3, 3, 0)
RULES = ["coupled", "rejection", "block"]
SAMPLING = Sampling(temperature=0.8, top_k=3, top_p=0.97)
TARGET, DRAFT = np.float32(np.random.default_rng(0).normal(size=(2, 4, 4)))


def responses(target, drafter, rule, sampling=SAMPLING, policy=None, tree_size=None):
    """Returns token ids [ROWS, NEW_TOKENS], and the mean number of accepted draft tokens."""
    plan = Plan(vocab_size=len(target), policy=policy or Fixed(2), rule=rule, tree_size=tree_size)
    model = TreeMarkov if tree_size else Markov

    def decode(weights):
        state = empty_state(weights, plan, sampling.sampler(), ROWS, 24)
        row = new_row(plan, request(PROMPT, NEW_TOKENS), 24)
        rows = jax.tree.map(lambda leaf: leaf.repeat(ROWS, axis=0), row)
        keys = jax.random.bits(jax.random.key(0), (ROWS, 2))
        state = dataclasses.replace(state, rows=rows._replace(key=keys))
        state, log = jax.lax.scan(lambda s, _: step(weights, s), state, length=NEW_TOKENS)
        return state.rows.tokens[:, len(PROMPT) :][:, :NEW_TOKENS], log.accepted.sum() / ROWS

    return jax.device_get(jax.jit(decode)(Weights(model(target), drafter)))


def p_value(tokens):
    table = np.array([by_sorting(row, SAMPLING) for row in TARGET])
    texts = np.array(list(itertools.product([PROMPT[-1]], *[range(4)] * NEW_TOKENS)))
    exact = table[texts[:, :-1], texts[:, 1:]].prod(axis=1)
    seen = np.bincount(np.ravel_multi_index(tokens.T, [4] * NEW_TOKENS), minlength=len(exact))
    assert not seen[exact == 0].any()
    return stats.chisquare(seen[exact > 0], ROWS * exact[exact > 0]).pvalue


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "drafter", [ModelDrafter(Markov(DRAFT), "q"), NgramDrafter()], ids=["q", "ngram"]
)
def test_the_output_has_the_targets_distribution(rule, drafter):
    config = SpeculationConfig(baseline_proposal_len=2)
    policy = make_policy(config, deterministic=drafter.deterministic)
    tokens, accepted = responses(TARGET, drafter, rule, policy=policy)
    assert accepted > 0.1
    assert p_value(tokens) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_hybrid_drafter_under_adaptive_keeps_the_targets_distribution(rule):
    drafter = HybridDrafter(ModelDrafter(Markov(DRAFT), "q"), NgramDrafter(shortest=3))
    policy = Adaptive(SpeculationConfig(baseline_proposal_len=2), COSTS, deterministic=False)
    tokens, accepted = responses(TARGET, drafter, rule, policy=policy)
    assert accepted > 0.1
    assert p_value(tokens) > 1e-3


TREE_DRAFTER = ModelDrafter(TreeMarkov(DRAFT), "q")


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["coupled", "rejection"])
def test_a_tree_keeps_the_targets_distribution_and_beats_a_chain(rule):
    tokens, accepted = responses(TARGET, TREE_DRAFTER, rule, tree_size=5)
    assert p_value(tokens) > 1e-3
    assert accepted > 1.1 * responses(TARGET, TREE_DRAFTER, rule)[1]


@pytest.mark.slow
def test_adaptive_trees_with_a_merged_lookup_keep_the_targets_distribution():
    drafter = HybridDrafter(TREE_DRAFTER, NgramDrafter(shortest=3))
    chain = Adaptive(SpeculationConfig(baseline_proposal_len=2), TREE_COSTS, deterministic=False)
    policy = AdaptiveTrees(chain, 7)
    tokens, accepted = responses(TARGET, drafter, "rejection", policy=policy, tree_size=7)
    assert accepted > 0.5
    assert p_value(tokens) > 1e-3


@pytest.mark.slow
def test_a_tree_that_is_pruned_by_its_own_sampled_tokens_is_caught(monkeypatch):
    def peeking(state, keys, logits, depth, count):
        tokens, _, logits = drawing.draw_children(state, keys, logits, depth, count)
        return tokens, jnp.take_along_axis(jax.nn.softmax(logits), tokens, axis=-1), logits

    monkeypatch.setattr("meridian_jax.decoding.core.tree_drafts.draw_children", peeking)
    assert p_value(responses(TARGET, TREE_DRAFTER, "rejection", tree_size=4)[0]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("tree_size", [None, 5])
def test_a_rule_of_ones_own_is_as_lossless_as_enumeration_says(tree_size):
    exact, lenient = (
        responses(TARGET, TREE_DRAFTER, Lenient(factor), tree_size=tree_size) for factor in (1, 1.5)
    )
    assert p_value(exact[0]) > 1e-3 > 1e-6 > p_value(lenient[0])
    assert lenient[1] > exact[1] > 0.1


@pytest.fixture
def sabotage(monkeypatch):
    """Replaces a function of `noise`, and clears the jit cache of `verify` before and after."""
    ops._verify.clear_cache()
    yield lambda name, function: monkeypatch.setattr(noise, name, function)
    ops._verify.clear_cache()


@pytest.mark.parametrize("rule", ["rejection", "block"])
@pytest.mark.cpu
def test_a_resample_that_reuses_the_drafts_noise_is_caught(rule, sabotage):
    sabotage("resample", noise.sample)
    assert p_value(responses(TARGET, ModelDrafter(Markov(DRAFT), "q"), rule)[0]) < 1e-6


@pytest.mark.cpu
def test_coupled_noise_that_is_a_tenth_too_weak_is_caught(sabotage):
    sample = noise.sample
    sabotage("sample", lambda logits, keys: sample(logits / 0.9, keys))
    assert p_value(responses(TARGET, ModelDrafter(Markov(DRAFT), "q"), "coupled")[0]) < 1e-6


@pytest.mark.parametrize(
    ("p", "q", "top_k", "dtype"),
    [
        ([0.5, 0.5, 0], [0.5, 0.3, 0.2], 2, jnp.float32),  # Unfiltered q gives token 0 at .625.
        ([0.1, 0.5, 0.4], [0.5, 0.4, 0.1], 0, jnp.float32),  # Reused noise gives token 1 at .448.
        ([0.1, 0.5, 0.4], [0.5, 0.4, 0.1], 0, jnp.bfloat16),
    ],
)
def test_a_verified_position_has_the_targets_distribution(p, q, top_k, dtype):
    target, draft = (jnp.log(jnp.array([row] * 3)) for row in (p, q))
    drafter = ModelDrafter(Markov(draft.astype(dtype)), "q")
    tokens, _ = responses(target, drafter, "rejection", Sampling(1.0, top_k), Fixed(1))
    np.testing.assert_allclose(np.bincount(tokens[:, 1], minlength=3) / ROWS, p, atol=0.015)


@pytest.mark.parametrize(("target_size", "draft_size"), [(8, 10), (10, 8)])
def test_vocabularies_may_be_padded_differently(target_size, draft_size):
    real = np.random.default_rng(1).normal(size=(10, 7))
    target, draft = (
        np.float32(np.pad(real, ((0, 0), (0, size - 7)), constant_values=-30)[:size])
        for size in (target_size, draft_size)
    )
    tokens, accepted = responses(target, ModelDrafter(Markov(draft), "q"), "block", Sampling(1.0))
    assert tokens.max() == 6
    assert accepted == pytest.approx(2, abs=1e-3)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Peeking(ModelDrafter):
    """A drafter that offers its first draft token only when that is token 0."""

    def propose(self, state, context):
        state, proposal = super().propose(state, context)
        return state, proposal._replace(lengths=jnp.int32(proposal.tokens[:, 0] == 0))


def test_a_depth_that_looks_at_the_draft_is_refused_or_harmless():
    target = jnp.log(jnp.array([[0.7, 0.3]] * 2))
    drafter = Peeking(Markov(np.zeros((2, 2), np.float32)), "peeking")
    for rule in ("rejection", "block"):
        with pytest.raises(InputError, match=f"'peeking'.*bias '{rule}'"):
            responses(target, drafter, rule, Sampling(1.0), Fixed(1))
    tokens, _ = responses(target, drafter, "coupled", Sampling(1.0), Fixed(1))
    assert (tokens[:, 1] == 0).mean() == pytest.approx(0.7, abs=0.015)
