"""Runs one target of each kind through `Decoder`: rules, policies, batches, traces and profiles."""

import jax
import numpy as np
import pytest

from meridian_jax import Decoder, profile, record
from meridian_jax.measuring.speed import profiling
from meridian_jax.measuring.speed.rounding import measure_rounding
from meridian_jax.measuring.speed.timing import HeldStep
from meridian_jax.measuring.traces.files import read_trace
from meridian_jax.ops import platform
from meridian_jax.scheduler import SpeculationConfig
from tests.support.recorded_models import recording, with_tokenizer

pytestmark = pytest.mark.slow

# Between them, they have recurrent layers, experts, sliding windows, shared keys, and YaRN.
each_kind = pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
CONFIG = SpeculationConfig(baseline_proposal_len=3, max_proposal_len=3)


def prompts_of(name):
    """Three prompts of different lengths. The first two share a prefix, which is cached."""
    ids = recording(name)[0]["prompt_ids"].tolist()
    return [ids[:100], ids, ids[50:57]]


@each_kind
def test_one_seed_gives_one_text_alone_in_a_batch_and_with_a_profiled_policy(name, tmp_path):
    decoder = Decoder(with_tokenizer(name, tmp_path), "self:int4", dtype="float32")
    options = {"temperature": 0.7, "max_new_tokens": 40, "config": CONFIG}
    plain = decoder.with_drafter(None).generate_batch(prompts_of(name), batch_size=1, **options)
    options |= {"batch_size": 2}
    costs = profile(decoder, contexts=[20, 200], repeats=1, interpolate=True, **options)
    assert np.min(costs.batches[0].verify_us) > 0
    for policy in ({"policy": "guarded"}, {"policy": "adaptive", "costs": costs}):
        found = decoder.generate_batch(prompts_of(name), **options, **policy)
        assert [x.token_ids for x in found] == [x.token_ids for x in plain]


@each_kind
@pytest.mark.parametrize(("rule", "mesh"), [("rejection", (2, 2)), ("block", None)])
def test_a_recorded_sample_has_the_log_probabilities_of_a_fresh_pass(name, rule, mesh, tmp_path):
    folder, trace = with_tokenizer(name, tmp_path), tmp_path / "trace.jsonl"
    decoder = Decoder(folder, "self:int4", dtype="float32", mesh=mesh)
    options = {"temperature": 1, "top_k": 0, "max_new_tokens": 30, "rule": rule, "batch_size": 2}
    options |= {"policy": "fixed", "config": CONFIG}
    responses = decoder.generate_batch(prompts_of(name), logprobs=True, **options)
    model = decoder.models.checkpoint.load("float32")
    logits = jax.jit(lambda m, ids: m.logits(m(ids, np.int32([0]), m.init_cache(1, 256))[0])[0])
    for prompt, response in zip(prompts_of(name), responses, strict=True):
        ids = np.resize([*prompt, *response.token_ids], (1, 170))
        expected = jax.nn.log_softmax(logits(model, ids))[len(prompt) - 1 + np.arange(30)]
        np.testing.assert_allclose(
            response.logprobs, expected[np.arange(30), response.token_ids], atol=1e-3
        )
        assert any(cycle.accepted < cycle.proposed for cycle in response.cycles)
    record(decoder, prompts_of(name), trace, dense=False, **options)
    assert len(list(read_trace(trace)[1])) == 3


def test_a_quantized_mixture_of_experts_decodes_alike_with_and_without_drafts(tmp_path):
    folder = with_tokenizer("qwen3_moe", tmp_path)
    # On a GPU, wider passes round their weights to the dtype, which flips near ties in 16 bits.
    dtype = "bfloat16" if platform.on_cpu() else "float32"
    decoder = Decoder(folder, "self:int8", quantization="int8", dtype=dtype)
    prompt, options = prompts_of("qwen3_moe")[0], {"temperature": 0, "max_new_tokens": 20}
    drafted = decoder.generate(prompt, policy="fixed", depth=3, **options)
    assert drafted.token_ids == decoder.generate(prompt, depth=0, **options).token_ids
    assert all(cycle.accepted == cycle.proposed for cycle in drafted.cycles)


def test_a_mixture_of_experts_is_profiled_on_real_text(tmp_path, monkeypatch):
    decoder = Decoder(with_tokenizer("qwen3_moe", tmp_path), "ngram", dtype="float32")
    held = []
    monkeypatch.setattr(
        profiling, "HeldStep", lambda *a, **k: held.append(HeldStep(*a, **k)) or held[0]
    )
    profile(decoder, batch_sizes=[2], depths=[7], contexts=[200], repeats=1, temperature=0)
    text = decoder.models.tokenizer.decode(profiling._real_text(decoder.models))
    verified = [decoder.models.tokenizer.decode(row) for row in held[0].drafting(7)().tolist()]
    assert len(set(verified)) == 2
    assert all(len(row) == 8 and row in text for row in verified)


@pytest.mark.parametrize("name", ["qwen3_5", "mistral"])
def test_bench_finds_no_rounding_flips_in_a_response_too_long_to_roll_back(name, tmp_path):
    decoder = Decoder(with_tokenizer(name, tmp_path), "none", dtype="float32")
    response = decoder.generate(prompts_of(name)[0], temperature=0, max_new_tokens=300)
    rounding = measure_rounding(decoder.models.weights().target, [response], 4)
    assert (rounding.positions, rounding.flips) == (300, 0)
