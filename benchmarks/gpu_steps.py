"""Times decoding cycles of many kinds on a GPU, with random weights at Qwen3-4B's shapes.

Every case is timed in alternation with a plain step of one request. The cases `generate`, `stream`
and `generate-plain` decode a response as `Decoder` does, so they include the host's share. The
others repeat one step on the device. Random drafts are rejected, so this says nothing of the
accepted length.

`--transformers` adds that library's `generate`, with a static KV cache and `torch.compile`. It
needs PyTorch, and room on the GPU beside JAX: set XLA_PYTHON_CLIENT_PREALLOCATE=false.

Usage: python benchmarks/gpu_steps.py [CASE ...] [--transformers] [--layers=N]
"""

import argparse
import dataclasses
import functools
import multiprocessing
import statistics
import time
import types
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from meridian_jax.decoding import Options, Request, Sampling, Weights
from meridian_jax.decoding.core.random_keys import request_key
from meridian_jax.decoding.runtime.backend import choose_backend
from meridian_jax.decoding.runtime.driver import drive
from meridian_jax.decoding.runtime.programs import Programs
from meridian_jax.decoding.runtime.transcript import Transcript
from meridian_jax.measuring.device_timing.workload import Workload, random_like
from meridian_jax.measuring.gpu_self_test.transformers_baseline import random_qwen3
from meridian_jax.measuring.speed.ratios import Ratio
from meridian_jax.measuring.speed.timing import HeldStep, time_alternately
from meridian_jax.models import ModelConfig
from meridian_jax.models.layers.tensors import TensorShapes
from meridian_jax.ops import Quantization, WeightFormat, platform
from meridian_jax.ops.weight_format import choose_dtype

DEPTH, NEW_TOKENS = 7, 64


class Case(NamedTuple):
    """The settings of one timing. `streaming` is None unless a whole response is decoded."""

    drafter: str = "none"
    batch: int = 1
    quantization: Quantization | None = None
    tree_size: int | None = None
    streaming: bool | None = None


class Times(NamedTuple):
    """The seconds that a response took until its first token, and for each cycle after that."""

    prefill: float
    cycle: float


CASES = {
    "plain": Case(),
    "ngram": Case("ngram"),
    "dspark": Case("dspark"),
    "qwen3-0.6b": Case("qwen3-0.6b"),
    "generate": Case("dspark", streaming=False),
    "generate-plain": Case(streaming=False),
    "stream": Case("dspark", streaming=True),
    "tree16": Case("dspark", tree_size=16),
    "tree64": Case("dspark", tree_size=64),
    "plain32": Case(batch=32),
    "dspark32": Case("dspark", batch=32),
    "int8": Case(quantization="int8"),
    "int4": Case(quantization="int4"),
    "ngram-int4": Case("ngram", quantization="int4"),
}


class Timer:
    """Builds the cases, which share their weights.

    Attributes:
      responses: For each case that decodes whole responses, their times so far.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._filled = args, dict[object, object]()
        self.responses: dict[str, list[Times]] = {}

    def prepare(self, name: str) -> Callable[[], Callable[[], object]]:
        """Makes a case's weights, and returns a function that compiles and returns its run."""
        case, args = CASES[name], self._args
        work = self._workload(case)
        target, drafter = work.weights(TensorShapes)
        weights = Weights(self._fill(case.quantization, target), self._fill(case.drafter, drafter))
        options = Options(policy="fixed", depth=DEPTH, tree_size=case.tree_size, ignore_eos=True)
        plan = work.plan(weights, options, choose_backend("auto"), case.batch)
        # Only the widest pass is timed, so the others need not compile.
        plan = dataclasses.replace(plan, passes=plan.depths[-1:])
        arguments = weights, plan, work.sampling.sampler()
        shape = {"batch": case.batch, "capacity": 2 << (args.context - 1).bit_length()}
        if case.streaming is None:
            return lambda: HeldStep(*arguments, context=args.context, **shape).at(plan.max_depth)
        self.responses[name] = []
        return lambda: functools.partial(
            self._decode, name, Programs(*arguments, streaming=case.streaming, **shape)
        )

    def _fill(self, key: object, shapes: object) -> object:
        if key not in self._filled:
            self._filled[key] = random_like(shapes)
        return self._filled[key]

    def _decode(self, name: str, programs: Programs) -> None:
        """Decodes the last tokens before `context`, after a prompt that no cache has seen."""
        count, limit = len(self.responses[name]), self._args.context
        prompt = np.random.default_rng(count).integers(256, size=limit - NEW_TOKENS).tolist()
        request = Request(id=name, prompt=tuple(prompt), limit=limit, key=request_key(0, name, 0))
        *_, done = drive(programs, [Transcript(request, lambda ids: "")], overlap=True)
        cycle = statistics.fmean(one.seconds for one in done.cycles)
        self.responses[name].append(Times(done.prefill_seconds, cycle))

    def start_transformers(self) -> Callable[[], object]:
        """Returns the run of transformers, which compiles meanwhile in a process of its own."""
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        work = self._workload(Case())
        arguments = work.target, work.format.name, work.sampling, self._args.context
        decode = functools.partial(process.submit, decode_in_transformers, *arguments)
        decode()
        self.responses["transformers"] = []
        return lambda: self.responses["transformers"].append(Times(*decode().result()))

    def _workload(self, case: Case) -> Workload:
        weight_format = WeightFormat(choose_dtype("auto"), case.quantization)
        work = Workload.named(self._args.target, case.drafter, weight_format)
        return work if self._args.layers is None else work.cut_to(self._args.layers)


_peer_model = functools.cache(random_qwen3)


def decode_in_transformers(
    config: ModelConfig, dtype: str, sampling: Sampling, context: int
) -> tuple[float, float]:
    """Samples the last tokens before `context` with `generate`, and returns the `Times`."""
    import torch

    model, stamps = _peer_model(config, dtype, on_gpu=True), list[float]()
    clock = types.SimpleNamespace(put=lambda _: stamps.append(time.perf_counter()), end=list)
    model.generate(
        torch.randint(256, (1, context - NEW_TOKENS), device=model.device),
        max_new_tokens=NEW_TOKENS,
        cache_implementation="static",
        streamer=clock,
        do_sample=True,
        **{name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p")},
    )
    return stamps[1] - stamps[0], float(np.diff(stamps[1:]).mean())


def compile_cases(timer: Timer, names: Sequence[str]) -> dict[str, Callable[[], object]]:
    """Returns each case's run, once all have compiled."""
    with platform.ThreadPool(len(names)) as pool:
        compiling = {name: pool.submit(timer.prepare(name)) for name in names}
    runs = {name: future.result() for name, future in compiling.items()}
    jax.block_until_ready([run() for run in runs.values()])
    return runs


def main(argv: Sequence[str] | None = None) -> None:
    """Prints each case's time for one cycle, and its ratio to a plain step."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all")
    add("--transformers", action="store_true", help="time transformers too")
    add("--target", help="a hub id or folder whose shapes to use")
    add("--layers", type=int, help="cut each model to this many layers")
    add("--context", type=int, default=1000, help="the tokens in each row's KV cache")
    add("--repeats", type=int, default=9, help="how often to time each case")
    args = parser.parse_args(argv)
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    timer = Timer(args)
    peer = {"transformers": timer.start_transformers()} if args.transformers else {}
    runs = compile_cases(timer, [*dict.fromkeys(["plain", *(args.cases or CASES)])])
    seconds = time_alternately(runs | peer, args.repeats)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name, times in seconds.items():
        prefill = ""
        if responses := timer.responses.get(name, [])[-args.repeats :]:
            prefills, times = zip(*responses, strict=True)
            prefill = f"; prefill {np.median(prefills) * 1e3:.1f} ms"
        ratio = Ratio.of([np.divide(times, seconds["plain"])])
        print(f"{name}: {np.median(times) * 1e3:.2f} ms, {ratio} plain steps{prefill}")


if __name__ == "__main__":
    main()
