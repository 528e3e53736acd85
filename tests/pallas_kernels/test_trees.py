"""Tests the structure of draft trees against Python loops, and each backend's verification."""

import jax
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels import Sampler, Tree
from tests.support.kernels import on_this_device

BATCH, WIDTH, DEPTH, VOCAB = 24, 9, 3, 256
RANDOM = np.random.default_rng(0)
PARENTS = np.int32(RANDOM.random((BATCH, WIDTH)) ** 0.5 * np.arange(WIDTH))


def lineage(parents, node):
    return [*lineage(parents, parents[node]), node] if node else [0]


def test_depths_paths_and_the_mask_are_those_of_following_parents():
    tree = jax.device_get(Tree.of(PARENTS, DEPTH))
    mask = np.array(tree.mask)
    assert (tree.depths > DEPTH).any()
    for row, node in np.ndindex(BATCH, WIDTH):
        path = lineage(PARENTS[row], node)
        assert tree.depths[row, node] == min(len(path) - 1, DEPTH + 1)
        if len(path) <= DEPTH + 1:
            assert tree.paths[row, node].tolist() == (path + [node] * DEPTH)[: DEPTH + 1]
            assert np.flatnonzero(mask[row, node]).tolist() == path


def test_a_chain_is_a_tree():
    expected = Tree.of(np.int32([[0, 0, 1, 2]] * 2), 3)
    jax.tree.map(np.testing.assert_array_equal, Tree.chain(2, 4), expected)


@pytest.mark.parametrize("rule", ["greedy", "coupled"])
@pytest.mark.parametrize(
    "backend",
    ["xla", "xla_gpu", *(pytest.param(x, marks=pytest.mark.kernels) for x in ("tpu", "gpu"))],
)
def test_the_accepted_path_is_what_plain_decoding_would_walk(rule, backend):
    random, rows = np.random.default_rng(1), 4 if backend in ("tpu", "gpu") else BATCH
    logits = np.float32(random.normal(size=(rows, WIDTH, VOCAB)))
    logits[..., :2] += 8
    tokens, offered = random.integers(2, size=(rows, WIDTH)), random.random((rows, WIDTH)) < 0.9
    keys = jax.random.split(jax.random.key(0), (rows, DEPTH + 1))
    sampler = Sampler(None, None, None) if rule == "greedy" else Sampler(0.9, 20.0, 0.99)
    options = {"rule": rule, "sampler": sampler, **on_this_device(backend)}
    tree = Tree.of(PARENTS[:rows], DEPTH)
    verdict, paths = pallas_kernels.verify_tree(logits, tokens, tree, offered, keys, **options)

    filtered = np.array(sampler(logits))
    noise = np.array(jax.vmap(jax.vmap(lambda key: jax.random.gumbel(key, (VOCAB,))))(keys))
    for row in range(rows):
        path = [0]
        while True:
            own = np.argmax(
                filtered[row, path[-1]] + noise[row, len(path) - 1] * (rule != "greedy")
            )
            matches = (PARENTS[row] == path[-1]) & (tokens[row] == own) & offered[row]
            if not matches[1:].any() or len(path) > DEPTH:
                break
            path.append(1 + matches[1:].argmax())
        assert (verdict.accepted[row], verdict.token[row]) == (len(path) - 1, own)
        assert paths[row, : len(path)].tolist() == path
        expected = jax.nn.logsumexp(logits[row, path], axis=-1)
        np.testing.assert_allclose(verdict.logsumexp[row, : len(path)], expected, rtol=1e-5)
    assert verdict.accepted.max() >= (2 if rows == BATCH else 1)
