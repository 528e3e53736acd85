"""What XLA's GPU compiler makes of the step, at two layers of Qwen3-4B's widths.

By default each of the H100 and the T4 compiles four cases, which between them have every drafter,
both batch sizes and both kinds of sampling. MERIDIAN_TEST_ALL_CARDS=1 compiles all 48, in an hour.
"""

import functools
import itertools
import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from meridian_jax.cli.main import main
from meridian_jax.measuring.device_timing.benchmark import QWEN3_4B
from meridian_jax.measuring.gpu_compile import benchmark
from meridian_jax.measuring.gpu_compile.absent_device import absent_device
from meridian_jax.measuring.gpu_compile.dump import compile_with_dump
from meridian_jax.measuring.gpu_compile.thunks import CycleLaunches
from meridian_jax.ops.gpu.cards import CARDS
from tests.support.toys import THINKER

cuda = pytest.mark.cuda
CASES = [
    ("h100", 1, "dspark", "sampled"),
    ("h100", 32, "qwen3-0.6b", "sampled"),
    ("h100", 1, "qwen3-0.6b", "greedy"),
    ("h100", 1, "ngram", "sampled"),
    ("t4", 1, "dspark:int8", "sampled"),
    ("t4", 32, "dspark", "greedy"),
    ("t4", 1, "qwen3-0.6b", "sampled"),
    ("t4", 1, "ngram", "greedy"),
]
if os.environ.get("MERIDIAN_TEST_ALL_CARDS"):
    drafters = "ngram", "qwen3-0.6b", "dspark"
    CASES = list(itertools.product(CARDS, (1, 32), drafters, ("greedy", "sampled")))
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))

HIDDEN, QUERIES, KEYS, MLP, VOCAB = 2560, 4096, 1024, 9728, 151_936
MATRICES = (QUERIES + 2 * KEYS) * HIDDEN, HIDDEN * QUERIES, 2 * MLP * HIDDEN, HIDDEN * MLP
LAYER, TABLE = sum(MATRICES), VOCAB * HIDDEN


@functools.cache
def compiled(card, batch, drafter, sampling, quantization=None):
    """The report's cycle, and the compiler's own text."""
    dumps = []

    def spy(lowered):
        dumps.append(compile_with_dump(lowered))
        return dumps[0]

    options = {"temperature": 0} if sampling == "greedy" else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(benchmark, "compile_with_dump", spy)
        report = benchmark.bench_compiled(
            card, [batch], drafter=drafter, quantization=quantization, layers=2, **options
        )
    cycle = CycleLaunches(dumps[0], 1007)
    written = [shape for one in cycle.all_launches for shape in cycle.module.written(one)]
    return report.cycles[0], dumps[0].thunk_sequence, dumps[0].compiled.as_text(), written


@cuda
@every_case
def test_the_step_never_waits_for_the_host(case):
    cycle, thunks, hlo, _ = compiled(*case)
    assert cycle.host_waits == 0
    # Apart from the report: only CUDA graphs and a loop of fixed length are left to the host.
    outermost = set(re.findall(r"^\d+: (\w+)", thunks, re.MULTILINE))
    assert "kConditional" not in outermost
    loops = [line for line in hlo.splitlines() if " while(" in line]
    assert all('"known_trip_count":{"n":"7"}' in line for line in loops)
    is_model = case[2] == "qwen3-0.6b"
    assert (len(loops), cycle.graphs) == ((1, 2 + 7) if is_model else (0, 1))


@cuda
@every_case
def test_launches_are_few(case):
    cycle = compiled(*case)[0]
    assert 10 <= cycle.launches_per_layer <= 16
    assert cycle.launches_per_draft <= (12 if case[1] == 1 else 16)  # Top-k takes two rounds.
    assert (cycle.launches_per_draft >= 2) == (case[2] != "ngram")
    assert 20 <= cycle.launches_to_verify <= 60


@cuda
@every_case
def test_no_weight_or_cache_is_copied(case):
    (cycle, _, _, written), batch = compiled(*case), case[1]
    assert not {shape.size for shape in written} & {*MATRICES, TABLE}
    # Not even the shortest prefix of a layer's keys, whose last axis is a head of 128.
    # A model drafter that catches up stores 128 tokens' heads, which are just as many numbers.
    most = batch * 512 * KEYS - (case[2] != "qwen3-0.6b")
    assert all(s.size <= most for s in written if s.dims[-1:] == (128,) and s.bits == 16)
    if batch == 1:
        assert cycle.bytes_moved <= 1.15 * cycle.least_bytes
        # A model drafter that catches up has attention scores for 128 tokens, which are larger.
        assert cycle.largest_temporary_bytes < 2 * min(MATRICES) or case[2] == "qwen3-0.6b"
    assert cycle.bytes_moved >= cycle.least_bytes
    assert cycle.temporary_bytes < batch * 4096 * KEYS * 2 * 2 + 64e6  # one layer's cache


@cuda
def test_the_least_bytes_are_the_weights_and_the_filled_cache():
    expected = 2 * (TABLE + 2 * LAYER) + 1000 * 2 * 2 * KEYS * 2
    assert compiled("t4", 1, "ngram", "greedy")[0].least_bytes == pytest.approx(expected, rel=1e-3)


@cuda
def test_qwen3_4b_with_dspark_in_int8_fits_a_t4_at_4096_tokens():
    cycle = compiled("t4", 1, "dspark:int8", "sampled")[0]
    target, drafter, slots = QWEN3_4B.num_layers - 2, 5 - 2, 2 * 2 * 2 * KEYS  # and prefill's row
    weights = 2 * target * LAYER + 1.0625 * (drafter * (LAYER + 2 * KEYS * HIDDEN) + 3 * HIDDEN**2)
    assert cycle.run_bytes + weights + slots * (target * 4096 + drafter * 4608) < cycle.usable_bytes


@cuda
@pytest.mark.parametrize(
    ("card", "batch", "quantization"), [("h100", 1, "int4"), ("t4", 4, "int8")]
)
def test_quantized_weights_are_never_whole_in_floating_point(card, batch, quantization):
    cycle, _, _, written = compiled(card, batch, "ngram", "greedy", quantization)
    assert cycle.host_waits == 0
    assert not {shape.size for shape in written if shape.size % (HIDDEN * 32) == 0} & {
        *MATRICES[::2],
        TABLE,
    }
    assert cycle.largest_temporary_bytes <= (8e6 if batch == 1 else 2 * 2**25)
    assert batch > 1 or cycle.bytes_moved <= 1.15 * cycle.least_bytes


def lowered(function, *shapes):
    mesh = jax.sharding.Mesh([absent_device(CARDS["t4"])], "gpu")
    placed = jax.NamedSharding(mesh, jax.P())
    arguments = (jax.ShapeDtypeStruct(shape, "float16", sharding=placed) for shape in shapes)
    return jax.jit(function).lower(*arguments)


@cuda
def test_the_counts_are_right_for_programs_that_are_known():
    def product(x, w):
        return x @ w[:512].T

    cycle = CycleLaunches(compile_with_dump(lowered(product, (8, 512), (4096, 512))), 1)
    [(one, _, _)] = cycle.launches
    assert cycle.module.bytes_read(one) == 2 * (8 * 512 + 512 * 512)
    assert [shape.nbytes for shape in cycle.module.written(one)] == [2 * 8 * 512]
    assert cycle.module.flops(one) == 2 * 8 * 512 * 512

    def thrice(x, w):
        return jax.lax.fori_loop(0, 3, lambda _, x: x @ w, x)

    def until_small(x, w):
        return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x @ w, x)

    def perhaps_thrice(x, w):
        return jax.lax.cond(x[0, 0] > 0, thrice, lambda x, _: jnp.sin(x), x, w)

    for function, waits, matmuls in ((thrice, 0, 3), (until_small, 2, 1), (perhaps_thrice, 1, 3)):
        cycle = CycleLaunches(compile_with_dump(lowered(function, (8, 512), (512, 512))), 1)
        found = sum(cycle.module.flops(launch.instruction) > 0 for launch in cycle.launches)
        assert (cycle.host_waits, found) == (waits, matmuls)


def command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "meridian_jax", "bench", "--compile_for=t4", *arguments],
        env={k: v for k, v in os.environ.items() if k != "JAX_PLATFORMS"} | environment,
        capture_output=True,
        text=True,
    )


@cuda
@pytest.mark.parametrize("flag", ["--xla_dump_hlo_as_text", "--xla_dump_hlo_as_proto"])
def test_the_command_takes_named_models_and_keeps_a_users_dump_flags(flag, tmp_path):
    arguments = f"--target={THINKER}", "--drafter=none", "--layers=1", "--capacity=512", "--json"
    done = command(
        *arguments, "--context=9", "--temperature=0", XLA_FLAGS=f"--xla_dump_to={tmp_path} {flag}"
    )
    report = json.loads(done.stdout)
    assert "MODELLED" in report["provenance"]["label"]
    assert (report["settings"]["dtype"], report["cycles"][0]["host_waits"]) == ("float16", 0)
    assert "no bfloat16" in done.stderr
    ending = "txt" if flag.endswith("text") else "pb"
    assert list(tmp_path.glob(f"*jit_step*after_optimizations*.{ending}"))


def test_without_the_plugin_it_says_what_to_install(capsys, monkeypatch):
    def missing(**_):
        raise NotImplementedError("get_topology_desc(platform='cuda') is not implemented")

    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", missing)
    assert main(["bench", "--compile_for=h100"]) == 2
    assert (
        f"pip install 'jax-cuda13-plugin[with-cuda]=={jax.__version__}'" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--compile_for=v100", "h100|a100|l4|t4"),
        ("--compile_for=t4 --prompt=Hi", "--prompt has no effect on --compile_for"),
        ("--compile_for=t4 --backend=gpu", "cannot run"),
        ("--compile_for=h100 --layers=0", "layers must be"),
        ("--compile_for=h100 --depth=8", "blocks of 7"),
        ("--compile_for=h100 --drafter=dspark:int3", "unknown quantization"),
        ("--compile_for=h100 --context=600 --capacity=512", "capacity must be"),
        ("--compile_for=h100 --batch_size=2 --batch_sizes=2", "either"),
        ("--self_test --kernels", "--kernels has no effect on --self_test"),
        ("--layers=2 --prompt=Hi", "--layers has no effect"),
    ],
)
def test_bad_flags_exit_with_2(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
