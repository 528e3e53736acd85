"""Tests quantized targets and drafters, and the drafter that `auto` chooses."""

import json

import pytest

from meridian_jax import Decoder, InputError, Options, SpeculationConfig, provenance
from meridian_jax.decoding import Sampling
from meridian_jax.decoding.loading import auto_drafter
from meridian_jax.decoding.runtime.job import Job
from meridian_jax.measuring import read_trace, record
from meridian_jax.ops import platform
from meridian_jax.scheduler import (
    BatchCosts,
    CostTable,
    MeasuredPrior,
    load_config,
    load_costs,
    save_config,
    save_costs,
)
from meridian_jax.training import train
from tests.support.toys import RECORDED, THINKER

CASE = RECORDED[0]
GREEDY = {
    "temperature": 0,
    "max_new_tokens": len(CASE["greedy_ids"]),
    "policy": "fixed",
    "depth": 1,
}
SELF = "ngram+self:int4"


def origin_of(decoder):
    return decoder.models.provenance(Sampling(), "coupled", thinking=False)


def costs_of(decoder):
    costs = BatchCosts(batch_size=8, depths=[0, 7], draft_us=[[0, 1]], verify_us=[[9, 9]])
    return CostTable(origin_of(decoder), decoder.models.setup(strict=False), [costs])


def config_of(decoder):
    return SpeculationConfig(
        acceptance_prior=MeasuredPrior(provenance=origin_of(decoder), output=0.5)
    )


def drafter_of(decoder, **options):
    job = Job(decoder.models, ["a"], Options(thinking=False, temperature=0, **options))
    return job.provenance(job.requests[0]).draft_checkpoint


@pytest.fixture
def large(monkeypatch):
    """Makes `auto` take the toy model for a large one on fast kernels."""
    monkeypatch.setattr(auto_drafter, "_MIN_SELF_DRAFTED_PARAMETERS", 0)
    monkeypatch.setattr(auto_drafter, "_SLOW_KERNELS", ["xla"])


@pytest.mark.usefixtures("native_and_xla")
def test_an_int4_copy_drafts_well_and_leaves_the_text_alone():
    found = Decoder(THINKER, "self:int4", dtype="float32").generate(CASE["prompt_ids"], **GREEDY)
    assert found.token_ids == CASE["greedy_ids"]
    assert found.accepted_length > 1.5
    assert (found.provenance.draft_checkpoint, found.provenance.quantization) == ("self:int4", None)
    assert found.to_json()["format_version"] == 1


def test_a_target_in_the_drafters_format_shares_its_weights():
    target, drafter = Decoder(THINKER, "self:int8", quantization="int8").models.weights()
    assert drafter.model is target


def test_every_stored_format_records_the_targets_quantization(tmp_path):
    decoder = Decoder(THINKER, "ngram", quantization="int8")
    record(decoder, [CASE["prompt_ids"]], tmp_path / "trace", **GREEDY)
    assert read_trace(tmp_path / "trace").header.provenance.quantization == "int8"
    assert json.loads((tmp_path / "trace").read_text().splitlines()[0])["format_version"] == 3
    for stored, save, load in (
        (costs_of(decoder), save_costs, load_costs),
        (config_of(decoder), save_config, load_config),
    ):
        save(stored, tmp_path / "a.toml")
        assert load(tmp_path / "a.toml") == stored
        assert (tmp_path / "a.toml").read_text().startswith("format_version = 2")
    assert provenance.as_json(origin_of(decoder))["quantization"] == "int8"
    with pytest.raises(InputError, match="quantization"):
        record(Decoder(THINKER, "ngram"), [CASE["prompt_ids"]], tmp_path / "trace", **GREEDY)


@pytest.mark.parametrize(("measured", "run"), [(None, "int8"), ("int8", None), ("int4", "int8")])
def test_measurements_of_another_format_do_not_apply(measured, run, no_loading):
    measured, run = (Decoder(THINKER, "ngram", quantization=name) for name in (measured, run))
    for options in ({"costs": costs_of(measured)}, {"config": config_of(measured)}):
        with pytest.raises(InputError, match="it has quantization = "):
            drafter_of(run, **options)


def test_an_unknown_format_is_refused(no_loading):
    with pytest.raises(InputError, match=r"quantization.*int3"):
        Decoder(THINKER, quantization="int3")
    with pytest.raises(InputError, match="use self:int8 or self:int4"):
        Decoder(THINKER, "self:int3")


def test_a_quantized_target_trains_no_drafter(tmp_path, no_loading):
    with pytest.raises(InputError, match="leave out quantization"):
        train(Decoder(THINKER, quantization="int8"), ["a", "b"], tmp_path / "out")


def test_a_folder_called_self_is_a_checkpoint(edited, monkeypatch):
    folder = edited()
    monkeypatch.chdir(folder.parent)
    folder = folder.rename(folder.with_name("self"))
    assert Decoder(THINKER, "self:int8").models.drafter_name == f"{folder.resolve()}:int8"


def test_auto_is_a_lookup_for_a_small_target():
    assert drafter_of(Decoder(THINKER)) == "ngram"


@pytest.mark.cpu
def test_auto_is_a_quantized_copy_only_where_that_pays_and_fits(large, monkeypatch, no_loading):
    assert drafter_of(Decoder(THINKER)) == SELF
    assert drafter_of(Decoder(THINKER, quantization="int8")) == "ngram"
    assert drafter_of(Decoder(THINKER, mesh=(2, 1))) == "ngram"
    assert Decoder(THINKER).models.for_run(Options(batch_size=8)).drafter_name == "ngram"
    with monkeypatch.context() as patch:
        patch.setenv("MERIDIAN_CPU_KERNELS", "xla")
        assert Decoder(THINKER).models.drafter_name == "ngram"
    monkeypatch.setattr(platform, "host_memory", lambda: 400_000)
    assert Decoder(THINKER).models.drafter_name == "ngram"


@pytest.mark.parametrize(("drafter", "batch_size"), [("ngram", 1), (SELF, 8)])
@pytest.mark.cpu
def test_under_auto_a_measurement_selects_its_own_drafter(large, drafter, batch_size, no_loading):
    measured = Decoder(THINKER, drafter)
    for options in ({"costs": costs_of(measured)}, {"config": config_of(measured)}):
        assert drafter_of(Decoder(THINKER), batch_size=batch_size, **options) == drafter


def test_a_drafter_that_was_asked_for_is_never_replaced(large, no_loading):
    with pytest.raises(InputError, match="draft_checkpoint"):
        drafter_of(Decoder(THINKER, SELF), costs=costs_of(Decoder(THINKER, "ngram")))


def test_under_auto_a_trace_of_the_lookup_resumes_with_it(large, tmp_path):
    trace = tmp_path / "trace"
    record(Decoder(THINKER, "ngram"), ["Hello"], trace, **GREEDY)
    assert record(Decoder(THINKER), ["Hello", "Bye"], trace, **GREEDY)[:2] == (1, 1)
    assert read_trace(trace).header.provenance.draft_checkpoint == "ngram"
