"""Tests EAGLE-3's loss against speculators', and short runs on the tiny thinking model."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from meridian_jax import InputError
from meridian_jax.training import train
from meridian_jax.training.data import Batch
from meridian_jax.training.drafter_init import differentiable
from meridian_jax.training.eagle3_loss import divergences, eagle3_loss
from meridian_jax.training.learner import Learner
from tests.data.exports import cases
from tests.data.exports.cases import DEPTH, QUESTIONS, TOKENS
from tests.support.exports import EXPECTED, assert_laid_out_as_recorded, supervised

CASE = "eagle3_reduced"
SETTINGS = cases.settings(CASE)


@pytest.mark.parametrize(
    "name", [CASE, *(pytest.param(x, marks=pytest.mark.slow) for x in ("eagle3", "eagle3_llama"))]
)
def test_the_loss_and_its_gradient_equal_speculators(name, tmp_path):
    """speculators drafts from every position, and divides each step's sum by that step's count."""
    config, weights = cases.export_seeded(name, tmp_path)
    length, steps, expected = len(TOKENS), np.arange(DEPTH), EXPECTED[name]
    batch = Batch(TOKENS[None], np.int32([length]), np.arange(1, length, dtype=np.int32)[None])
    supervision, counts = supervised(config, weights, batch), length - 2 - steps

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(weights):
        network = differentiable(config, weights)
        [each] = divergences(network, batch, supervision)
        means = (each * (np.arange(length - 1)[:, None] < counts)).sum(0) / counts
        loss = means @ 0.8**steps
        return loss, (loss, means, eagle3_loss(network, batch, supervision))

    with jax.default_matmul_precision("highest"):  # Training lets a GPU round to TensorFloat-32.
        found, (loss, means, sums) = gradient(weights := jax.tree.map(jnp.float32, weights))
    np.testing.assert_allclose(means * 0.8**steps, expected["step_losses"], rtol=1e-4)
    assert loss == pytest.approx(expected["loss"], rel=1e-4)
    mean = counts @ expected["step_losses"] / (counts @ 0.8**steps)
    assert sums.loss / sums.weight == pytest.approx(mean, rel=1e-4)
    assert config.tensor_shapes().keys() - expected["gradients"].keys() == {
        "embed_tokens.weight",
        "lm_head.weight",
    }
    for key, figures in expected["gradients"].items():
        ours = np.linalg.norm(found[key]), np.vdot(found[key], weights[key])
        np.testing.assert_allclose(ours, figures, rtol=1e-3, atol=1e-4, err_msg=key)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eagle3")
    return folder, train(cases.thinker(), QUESTIONS, folder, SETTINGS)


def test_a_run_raises_the_accepted_length_and_exports_what_speculators_loads(run):
    folder, history = run
    first, last = (max(one["accepted_length"].values()) for one in history.held_out)
    assert first < 1.2 < 1.3 < last
    assert history.losses[-1]["loss"] < 0.7 * history.losses[0]["loss"]
    assert_laid_out_as_recorded(CASE, folder)


def test_the_draft_vocabulary_holds_the_responses_tokens_and_their_rows_of_the_head(run):
    tensors = safetensors.numpy.load_file(run[0] / "model.safetensors")
    ids = np.arange(96) + tensors["d2t"]
    lines = map(json.loads, (run[0] / "responses/0000000.jsonl").read_text().splitlines())
    counts = np.bincount(
        [x for one in lines for x in one["ids"][one["prompt_length"] :]], None, 352
    )
    assert counts[ids].min() >= np.delete(counts, ids).max()
    np.testing.assert_array_equal(np.flatnonzero(tensors["t2d"]), ids)
    head = cases.thinker().models.checkpoint.head()
    np.testing.assert_array_equal(tensors["lm_head.weight"], head[ids])


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(run, tmp_path, monkeypatch):
    update, calls = Learner.update, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 27:
            raise KeyboardInterrupt
        return update(*arguments)

    monkeypatch.setattr(Learner, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(cases.thinker(), QUESTIONS, tmp_path, SETTINGS)
    assert train(cases.thinker(), QUESTIONS, tmp_path, SETTINGS) == run[1]
    assert len(calls) == 27 + 20
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / name).read_bytes() == (run[0] / name).read_bytes()


@pytest.mark.parametrize("name", ["draft_vocab_size", "ttt_steps"])
def test_a_run_does_not_resume_without_one_of_its_settings(name, run, tmp_path):
    shutil.copy(run[0] / "run.json", tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["format_version"] == 3
    with pytest.raises(InputError, match=rf"{name} = \d+, and this one has None"):
        train(cases.thinker(), QUESTIONS, tmp_path, SETTINGS, **{name: None})
