"""The timed parts of `self_test`. Each returns a caption and a list of timings."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meridian_jax import defaults
from meridian_jax.decoding import Plan, Weights
from meridian_jax.measuring.device_timing import benchmark
from meridian_jax.measuring.device_timing.benchmark import Repeater
from meridian_jax.measuring.device_timing.report import Timing
from meridian_jax.measuring.device_timing.workload import Workload, random_like
from meridian_jax.measuring.gpu_self_test import transformers_baseline
from meridian_jax.measuring.speed.timing import HeldStep, time_alternately
from meridian_jax.models.layers.tensors import TensorShapes
from meridian_jax.scheduler import Fixed
from pallas_kernels import Backend, backends

_DEPTHS = 1, 3, 7
_REPEATS = defaults.DEVICE_BENCH_REPEATS


class NoComparison(Exception):
    """Raised when transformers cannot run here, so its timing is skipped and is no failure."""


@dataclasses.dataclass
class TimedSteps:
    """Steps that share their weights, and that compile together before any of them is timed."""

    work: Workload
    context: int
    backend: Backend
    on_gpu: bool

    def start(self) -> tuple[str, Sequence[Timing]]:
        """Makes the weights and traces the steps, which then compile in the background."""
        self._runs  # noqa: B018
        return f"with the backend {backends.resolve_backend(self.backend)}", ()

    def plain(self) -> tuple[str, Sequence[Timing]]:
        """Times a step with no drafter."""
        return "One step gives one token.", self._timed(["plain"])

    def widths(self) -> tuple[str, Sequence[Timing]]:
        """Times a step that verifies 1, 3 and 7 draft tokens, which cost nothing to make."""
        names = [f"depth {depth}" for depth in _DEPTHS]
        return "Drafts are free. Speed is of a cycle, over a plain step.", self._timed(names)

    def dspark(self) -> tuple[str, Sequence[Timing]]:
        """Times a whole cycle with DSpark."""
        return "It samples 7 drafts. Speed is of a cycle, over a plain step.", self._timed(
            ["DSpark"]
        )

    def transformers(self) -> tuple[str, Sequence[Timing]]:
        """Times transformers alternately with our plain step, or raises `NoComparison`."""
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise NoComparison("PyTorch or transformers is not installed.")
        dtype = jnp.dtype(self.work.format.dtype).name
        try:
            run = transformers_baseline.transformers_step(
                self.work.target, dtype, self.context, on_gpu=self.on_gpu
            )
        except (
            RuntimeError,
            AssertionError,
        ) as error:  # PyTorch has no CUDA, or no memory is left.
            raise NoComparison(f"transformers did not run: {error}") from error
        about = "One forward pass, not compiled. Speed is over our plain step."
        return about, self._timed(["transformers"], transformers=run)

    def kernels(self) -> tuple[str, Sequence[Timing]]:
        """Times verification alone, as `bench_kernels` does."""
        for cached in ("_runs", "_weights"):  # A small GPU needs their memory for the logits.
            vars(self).pop(cached, None)
        options: dict[str, Any] = {
            "vocab_size": self.work.target.vocab_size,
            "backend": self.backend,
        }
        report = benchmark.bench_kernels([64 if self.on_gpu else 1], **options)
        return f"Speed is of {report.backend}, over the XLA reference.", report.timings

    @functools.cached_property
    def _weights(self) -> Weights:
        return random_like(self.work.weights(TensorShapes))

    @functools.cached_property
    def _runs(self) -> dict[str, Callable[[], object]]:
        target, dspark = self._weights
        backend = backends.resolve_backend(self.backend)

        def held(drafter: Any, depth: int, **plan: Any) -> HeldStep:
            own = Plan(
                vocab_size=self.work.target.vocab_size, policy=Fixed(depth), backend=backend, **plan
            )
            sampler = self.work.sampling.sampler()
            return HeldStep(Weights(target, drafter), own, sampler, batch=1, context=self.context)

        max_depth = _DEPTHS[-1]
        widths, plain = held(Repeater(), max_depth, passes=_DEPTHS), held(None, 0)
        drafted = held(dspark, max_depth, passes=(max_depth,))
        runs = {f"depth {depth}": widths.at(depth) for depth in _DEPTHS}
        return {**runs, "DSpark": drafted.at(max_depth), "plain": plain.at(0)}

    def _timed(self, names: list[str], **others: Callable[[], object]) -> list[Timing]:
        jax.block_until_ready([run() for run in self._runs.values()])  # None is still compiling.
        every = {**self._runs, **others}
        runs = {name: every[name] for name in ("plain", *names)}
        seconds = time_alternately({**runs, "read": benchmark.read_memory()}, _REPEATS)

        def least(name: str) -> int:
            return self.work.least_bytes(
                self._weights, _DEPTHS[-1] * (name == "DSpark"), 1, self.context
            )

        return [benchmark.timing(name, 1, seconds, name, "plain", least(name)) for name in names]
