"""Smoke tests of the scripts in benchmarks/, on toy checkpoints. No test asserts on a time."""

import importlib.util
import re
import shutil
import sys
import unittest.mock

import numpy as np
import pytest

from meridian_jax.measuring.speed import timing
from meridian_jax.scheduler import load_config
from tests.support.toys import DATA, RECORDED, ROOT, THINKER, cut_to_layers

BENCHMARKS = ROOT / "benchmarks"
SCRIPTS = sorted(path.stem for path in BENCHMARKS.glob("*.py"))
NUMBER = r"\d[\d,.]*"


@pytest.fixture
def script(monkeypatch):
    """Returns a function that imports a script by name. Its subprocesses stay offline."""
    monkeypatch.syspath_prepend(BENCHMARKS)  # One script imports another.
    monkeypatch.setitem(sys.modules, "gguf", unittest.mock.MagicMock())  # It is no dependency.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)  # Each timing is then a single call.

    def load(name):
        spec = importlib.util.spec_from_file_location(name, BENCHMARKS / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Returns the folder of a one-layer toy model, which compiles quickly."""
    return cut_to_layers(tmp_path_factory.mktemp("benchmarks") / "small", 1)


@pytest.fixture
def prompts(saved):
    return saved("sums.txt", "\n".join(case["prompt"] for case in RECORDED[:2]))


def assert_prints(capsys, *patterns):
    """Asserts that standard output is one line per pattern. In a pattern, # is any number."""
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(patterns), lines
    for line, pattern in zip(lines, patterns, strict=True):
        assert re.fullmatch(pattern.replace("#", NUMBER), line), line


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--no_such_flag", 2)])
def test_each_script_imports_and_parses_its_flags(script, capsys, name, flag, status):
    with pytest.raises(SystemExit) as exited:
        script(name).main([flag])
    assert exited.value.code == status
    assert "usage:" in "".join(capsys.readouterr())


def test_the_bypass_config_loads():
    assert load_config(BENCHMARKS / "bypass.toml").baseline_proposal_len == 1


@pytest.mark.slow
def test_the_readmes_plot_shows_the_speedups_in_the_manual(script, tmp_path):
    script("headline").main([f"--out={tmp_path}/speed.svg"])
    drawn, committed = (
        re.findall(r">([^<]+)</text>", path.read_text("utf-8"))
        for path in (tmp_path / "speed.svg", ROOT / "docs/reference/speed.svg")
    )
    assert "Copying and editing" in drawn
    assert drawn == committed, "run benchmarks/headline.py"


@pytest.mark.slow
def test_adaptive_compares_modes_with_plain_decoding(script, capsys, small, prompts):
    models = [f"--target={small}", "--drafter=ngram", f"--small_model={small}"]
    flags = [f"--prompts={prompts}", "--rows=1", "--tokens=8", "--fixed"]
    script("adaptive").main(["pair", "useless", *models, *flags])
    mode, summary = r"# \(# tokens per cycle\)", "# times plain, worst #; the first mode is # times"
    assert_prints(
        capsys,
        ". pair",
        f"sums:0: plain # tokens per second; adaptive {mode}; adaptive at 0.7 {mode}",
        f"adaptive: {summary} as fast",
        f"adaptive at 0.7: {summary} as fast",
        ". useless",
        r"sums:0: plain # tokens per second; adaptive # \(1.00 tokens per cycle\)",
        f"adaptive: {summary} as fast",
    )


@pytest.mark.slow
def test_growth_compares_small_and_large_jobs(script, capsys, small):
    growth = script("growth")
    growth.TOY, growth.ROUNDS = small, 1
    growth.main(["prompts", "trace", "response", "--size=2"])
    ratios = r"# times the time \(# to # s\), # times the memory \(# to # MB\)"
    assert_prints(
        capsys,
        f"20 to 200 prompts: {ratios}",
        f"2 to 20 responses in a trace: {ratios}",
        f"8 to 80 tokens in a response: {ratios}",
    )


@pytest.mark.slow
def test_overhead_reports_each_depth(script, capsys, small):
    script("overhead").main([f"--target={small}", f"--drafter={small}", "--repeats=1"])
    assert_prints(capsys, *(f"depth {depth}: # of # ms, # %" for depth in (1, 3, 7)))


@pytest.mark.slow
def test_parity_accepts_transformers_tokens_and_refuses_others(script, capsys, tmp_path):
    case, path = RECORDED[0], tmp_path / "recording.npz"
    logits = np.eye(352)[case["greedy_ids"][:4]]
    arguments = [str(THINKER), str(path), f"--prompt={case['prompt']}"]
    np.savez(path, prompt_ids=case["prompt_ids"], logits=logits, date="2026-01-01")
    script("parity").main(arguments)
    assert_prints(
        capsys,
        f"{len(case['prompt_ids'])} prompt ids and 4 greedy tokens agree.",
        "Their log-probabilities differ by at most #e.#",
    )
    np.savez(path, prompt_ids=case["prompt_ids"], logits=logits[::-1], date="2026-01-01")
    with pytest.raises(AssertionError, match="not equal"):
        script("parity").main(arguments)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="it compiles limits.cc")
def test_passes_reports_the_limits_and_each_width(script, capsys, small):
    passes = script("passes")
    passes.READ_BYTES = passes.MULTIPLY_ADDS = 1 << 20
    passes.main([f"--model={small}", "--repeats=1", "--widths", "1", "2"])
    fractions = "# ms, #% of the bandwidth, #% of the arithmetic"
    assert_prints(
        capsys,
        ".+: # GB/s, # billion multiply-adds per second",
        *(f"  {width} tokens: +{fractions}" for width in (1, 2)),
    )


@pytest.mark.slow
def test_peers_compares_two_engines_in_worker_processes(script, capsys, small, prompts):
    flags = [f"--target={small}", "--our_drafter=ngram", f"--prompts={prompts}", "--tokens=8"]
    script("peers").main(["meridian:1", "meridian:0", "--rows=1", *flags])
    assert_prints(
        capsys,
        "After sums:0:",
        "  meridian:1 against meridian:0: prefill # s, the first takes # times that; "
        "# and # tokens per second, # times as fast",
    )


@pytest.mark.slow
def test_replay_scale_reports_each_policy(script, capsys):
    files = [str(DATA / "released" / name) for name in ("dense.jsonl", "costs.toml")]
    script("replay_scale").main([*files, "--tokens=1000"])
    assert_prints(
        capsys, *(f"{name}: # cycles per second" for name in ("fixed", "guarded", "adaptive"))
    )


@pytest.mark.slow
def test_report_scale_reports_on_a_synthetic_trace(script, capsys):
    script("report_scale").main(["--cycles=100", "--tokens=100"])
    assert_prints(capsys, "# cycles of # responses, # MB: # s, # GB at the peak")


@pytest.mark.slow
def test_startup_starts_a_checkout_twice(script, capsys, small):
    flags = [f"--target={small}", "--drafter=none", "--prompt=a", "--max_new_tokens=2"]
    script("startup").main([str(ROOT), "--", *flags])
    figures = "first token in # s, peak memory # GB"
    assert_prints(capsys, f".+, first start: {figures}", f".+, second start: {figures}")


@pytest.mark.slow
def test_gpu_steps_times_a_step_and_a_whole_response(script, capsys):
    arguments = f"--target={THINKER}", "--layers=2", "--context=100", "--repeats=2"
    script("gpu_steps").main(["tree16", "stream", *arguments])
    timing = r"# ms, # \[#, #\] plain steps"
    patterns = f"plain: {timing}", f"tree16: {timing}", f"stream: {timing}; prefill # ms"
    assert_prints(capsys, "cpu, JAX #", *patterns)
