"""Tests the logits processors against transformers and Python loops, with and without drafts."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meridian_jax import Decoder, InputError, Options
from meridian_jax.decoding import Plan, Sampling, Weights, empty_state
from meridian_jax.decoding.core import distribution
from meridian_jax.decoding.runtime.processing import make_processing, recorded_options
from meridian_jax.ops import platform
from meridian_jax.scheduler import Fixed
from tests.data.processors import CASES, LOGITS, TOKENS
from tests.support.recorded_models import with_tokenizer
from tests.support.toys import DATA, THINKER, Markov

QUESTION = "What is 7 plus 4 cups?"


def probabilities(sampling):
    """Of `TOKENS`, the first 4 are the prompt, the next 3 are committed, and 2 are drafts."""
    plan, processing = Plan(vocab_size=16, policy=Fixed(3)), make_processing(sampling, Options())
    state = empty_state(Weights(Markov(None)), plan, sampling.sampler(), 3, 12, processing)
    tokens, threes = np.pad(TOKENS[:, :7], ((0, 0), (0, 5))), np.ones(3, np.int32)
    rows = state.rows._replace(tokens=tokens, length=7 * threes, prompt_length=4 * threes)
    state = dataclasses.replace(state, rows=rows)
    drafts = np.pad(TOKENS[:, None, 7:], ((0, 0), (0, 0), (0, 1)), constant_values=-1)
    logits = distribution.process(state, LOGITS[:, None], drafts)
    return jax.nn.softmax(distribution.filtered(state, logits))[:, 0]


@pytest.mark.parametrize("index", range(len(CASES)))
def test_the_distribution_is_transformers(index):
    expected = json.loads((DATA / "processors.json").read_text())[index]
    sampling = Sampling.from_hf({"do_sample": True, **CASES[index]})
    np.testing.assert_allclose(jax.jit(lambda: probabilities(sampling))(), expected, atol=1e-6)


def test_presence_and_frequency_count_the_response_and_the_drafts_but_not_the_prompt():
    counts = np.array([np.bincount(row[4:], minlength=16) for row in TOKENS])
    expected = jax.nn.softmax(LOGITS - 0.7 * (counts > 0) + 0.3 * counts)
    sampling = Sampling(1.0, presence_penalty=0.7, frequency_penalty=-0.3)
    np.testing.assert_allclose(jax.jit(lambda: probabilities(sampling))(), expected, atol=1e-6)


@pytest.fixture(scope="module")
def decoder():
    return Decoder(THINKER, "self:int4", dtype="float32")


def no_token_twice_in_a_row(logits, text):
    return logits.at[text.tokens[text.length - 1]].set(-jnp.inf)


EVERYTHING = {"temperature": 1.3, "min_p": 0.002, "repetition_penalty": 1.3, "top_logprobs": 3}
EVERYTHING |= {"presence_penalty": 0.4, "frequency_penalty": 0.2, "ignore_eos": True}
EVERYTHING |= {"logits_processors": [no_token_twice_in_a_row], "max_new_tokens": 60}


@pytest.mark.slow
def test_one_seed_gives_one_text_and_one_budget_for_plain_decoding_chains_and_trees(decoder):
    drafting = {"policy": "fixed", "depth": 4}
    for budget in (0, 5, 6, 7):  # A new budget compiles nothing.
        plain, *others = (
            decoder.generate(QUESTION, thinking_budget=budget, seed=budget, **EVERYTHING, **how)
            for how in ({"depth": 0}, drafting, drafting | {"tree_size": 9})
        )
        start, end = map(plain.token_texts.index, ("<think>", "</think>"))
        assert (end - start - 1, len(plain.token_ids)) == (budget, 60)
        assert all(np.diff(plain.token_ids))
        for other in others:
            assert (other.token_ids, other.token_phases) == (plain.token_ids, plain.token_phases)
            slack = 0 if platform.on_cpu() else 1e-4  # Only a CPU gives equal bits at any width.
            assert other.top_logprobs == [pytest.approx(x, 0, slack) for x in plain.top_logprobs]
            assert other.accepted_length > 2
    found = plain.to_json()
    assert found["format_version"] == 5
    recorded = EVERYTHING | {"thinking_budget": 7, "logits_processors": "no_token_twice_in_a_row"}
    del recorded["max_new_tokens"]
    assert recorded.items() <= found["provenance"].items()


def test_log_probabilities_are_the_targets_own_whatever_the_processors(decoder):
    found = decoder.generate(QUESTION, depth=0, thinking_budget=3, logprobs=True, **EVERYTHING)
    model, text = decoder.models.weights().target, np.int32([found.prompt_ids + found.token_ids])
    logits = jax.jit(lambda m: m.logits(m(text, np.int32([0]), m.init_cache(1, 128))[0]))(model)
    expected = np.array(jax.nn.log_softmax(logits[0, len(found.prompt_ids) - 1 : -1]))
    np.testing.assert_allclose(found.logprobs, expected[range(60), found.token_ids], atol=1e-3)
    assert [[*top] for top in found.top_logprobs] == np.argsort(-expected)[:, :3].tolist()
    values = [[*top.values()] for top in found.top_logprobs]
    np.testing.assert_allclose(values, -np.sort(-expected)[:, :3], atol=1e-3)


@pytest.mark.slow
def test_the_drafter_is_processed_too_so_a_copy_of_the_target_is_always_right():
    options = EVERYTHING | {"thinking_budget": 4, "policy": "fixed", "rule": "rejection"}
    found = Decoder(THINKER, "self", dtype="float32").generate(QUESTION, **options)
    assert all(cycle.accepted == cycle.proposed for cycle in found.cycles)


@pytest.mark.slow
def test_a_budget_forces_a_marker_of_several_tokens(decoder):
    options = {"markers": ("<think>", "7 cups in all"), "thinking_budget": 2, "temperature": 0}
    found = decoder.generate(QUESTION, policy="fixed", max_new_tokens=20, **options)
    thought = [
        x
        for x, phase in zip(found.token_texts, found.token_phases, strict=True)
        if phase == "think"
    ]
    assert "".join(thought[3:]) == "7 cups in all"


@pytest.mark.slow
def test_a_processor_that_allows_nothing_ends_the_response_with_an_error(decoder):
    def nothing_after_three(logits, text):
        return jnp.where(text.length < text.prompt_length + 3, logits, -jnp.inf)

    options = {"logits_processors": [nothing_after_three], "min_p": 0.1, "temperature": 1}
    with pytest.warns(RuntimeWarning, match="at new token 3.*a logits processor"):
        assert len(decoder.generate(QUESTION, policy="fixed", **options).token_ids) == 3


@pytest.mark.filterwarnings("error")
def test_a_checkpoints_own_settings_apply_unless_they_are_overridden(edited):
    folder = edited(file="generation_config.json", repetition_penalty=1.05, min_p=0.1)
    default = Decoder(folder, "none").models.sampling
    assert default.further_settings == {"repetition_penalty": 1.05, "min_p": 0.1}
    assert Options(repetition_penalty=1).sampling(default).further_settings == {"min_p": 0.1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_p": 1.5}, "min_p must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"presence_penalty": float("nan")}, "presence_penalty must be"),
        ({"thinking_budget": -1}, "thinking_budget must be"),
        ({"top_logprobs": 101}, "top_logprobs must be"),
        ({"logits_processors": no_token_twice_in_a_row}, "must be a list of functions"),
    ],
)
def test_a_bad_setting_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Options(**options)


@dataclasses.dataclass(eq=False)
class Bias:
    added: object

    def __call__(self, logits, text):
        return logits + self.added


def test_a_processor_whose_changes_jit_would_miss_is_refused():
    with pytest.raises(InputError, match="must be a function, a frozen dataclass without arrays"):
        make_processing(Sampling(), Options(logits_processors=[Bias(1.0)]))


def test_processors_that_differ_deep_inside_an_array_are_told_apart():
    pytree = jax.tree_util.register_dataclass(dataclasses.dataclass(type("Tree", (Bias,), {})))
    first, same, other = (
        recorded_options(Options(logits_processors=[pytree(np.eye(1, 5000, k)[0])]))
        for k in (100, 100, 777)
    )
    assert first == same != other


def test_a_budget_without_markers_is_refused(tmp_path, no_loading):
    decoder = Decoder(with_tokenizer("mistral", tmp_path), "none")
    with pytest.raises(InputError, match="thinking_budget needs a tokenizer that has <think>"):
        decoder.generate("abc", thinking_budget=5)
