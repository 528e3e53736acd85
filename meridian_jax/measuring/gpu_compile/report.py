"""The result of `bench --compile_for`: one cycle's launches, bytes and memory, as table or JSON."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from meridian_jax import provenance
from meridian_jax.ops.gpu.cards import LAUNCH_SECONDS
from meridian_jax.utils.notebook_html import Tabulated

# The fixed times of the model, beside LAUNCH_SECONDS. A conditional's is rounded from a profile on
# an H100, and the other two are assumed.
CONDITIONAL_SECONDS = 10e-6
HOST_WAIT_SECONDS = 20e-6
GRAPH_SECONDS = 10e-6
USABLE_MEMORY = 0.75  # the share of a GPU that JAX takes by default


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompiledCycle:
    """Counts for one cycle at the maximum depth and one batch size. A launch is a kernel or a copy.

    Attributes:
      batch_size: The number of sequences decoded together.
      depth: The number of draft tokens verified for each sequence.
      host_waits: How often the host waits for the device inside the step.
      graphs: The CUDA graphs that the host launches.
      conditionals: The conditionals that the device evaluates inside those graphs.
      launches: All of the cycle's launches.
      launches_per_layer: The most launches in one decoder layer, of the target or the drafter.
        What all layers share, such as the rotary angles and the mask, is not counted.
      launches_per_draft: The launches that sample one draft token and compute its confidence.
      other_drafter_launches: The drafter's remaining launches outside its forward passes, for the
        whole cycle: an n-gram lookup, or a loop's counter and condition.
      launches_to_verify: The launches of scheduling, verification and commit. Those with which a
        drafter updates its KV cache count towards its layers.
      bytes_moved: What the launches read and write, if no cache on the chip helps.
      least_bytes: The weights and the filled KV caches, once for each forward pass.
      largest_temporary_bytes: The largest array that any branch writes, apart from logits.
      temporary_bytes: The memory that the compiler sets aside for all temporaries.
      peak_bytes: The weights, the state, the outputs and the temporaries.
      run_bytes: The peak of a whole run, which also holds prefill's KV caches and temporaries.
      usable_bytes: The memory that JAX takes on this card by default.
      modelled_seconds: For each launch, the longer of its bytes at the card's bandwidth and its
        matmuls at the card's peak; plus a fixed time for each launch, conditional, graph and wait.
      bandwidth_limit_seconds: `least_bytes` at the card's bandwidth.
      compile_seconds: The time that tracing and compiling took on this host, without autotuning.
    """

    batch_size: int
    depth: int
    host_waits: int
    graphs: int
    conditionals: int
    launches: int
    launches_per_layer: int
    launches_per_draft: float
    other_drafter_launches: int
    launches_to_verify: int
    bytes_moved: int
    least_bytes: int
    largest_temporary_bytes: int
    temporary_bytes: int
    peak_bytes: int
    run_bytes: int
    usable_bytes: int
    modelled_seconds: float
    bandwidth_limit_seconds: float
    compile_seconds: float

    @property
    def fits(self) -> bool:
        """True if a whole run fits in the share of the GPU's memory that JAX takes by default."""
        return self.run_bytes <= self.usable_bytes


_LINES: dict[str, Callable[[CompiledCycle], object]] = {
    "host waits": lambda c: c.host_waits,
    "CUDA graphs": lambda c: c.graphs,
    "conditionals in graphs": lambda c: c.conditionals,
    "launches": lambda c: c.launches,
    "  per layer, at most": lambda c: c.launches_per_layer,
    "  per draft token sampled": lambda c: f"{c.launches_per_draft:.1f}",
    "  other drafter launches": lambda c: c.other_drafter_launches,
    "  to schedule, verify and commit": lambda c: c.launches_to_verify,
    "GB moved": lambda c: f"{c.bytes_moved / 1e9:.2f}",
    "  over the weights and filled KV caches": lambda c: f"{c.bytes_moved / c.least_bytes:.3f}",
    "largest temporary except logits, MB": lambda c: f"{c.largest_temporary_bytes / 1e6:.1f}",
    "peak memory, GB": lambda c: f"{c.peak_bytes / 1e9:.2f}",
    "  with prefill": lambda c: f"{c.run_bytes / 1e9:.2f}",
    "  fits the card": lambda c: f"{'yes' if c.fits else 'NO'}, in {c.usable_bytes / 1e9:.2f}",
    "MODELLED time, ms": lambda c: f"{c.modelled_seconds * 1e3:.2f}",
    "limit set by memory bandwidth, ms": lambda c: f"{c.bandwidth_limit_seconds * 1e3:.2f}",
    "compiled here in, s": lambda c: f"{c.compile_seconds:.0f}",
}


@dataclasses.dataclass(frozen=True)
class CompileReport(Tabulated):
    """What XLA compiled for a GPU: counts from the compiler, and times that are modelled, not run.

    Attributes:
      provenance: Says what was compiled, and that the times are modelled.
      card: The GPU's name.
      settings: The dtype, policy, sampling and so on.
      cycles: The counts for each batch size.
    """

    provenance: provenance.Synthetic
    card: str
    settings: dict[str, object]
    cycles: Sequence[CompiledCycle]

    def to_json(self) -> dict[str, Any]:
        """Returns the report as the object that `meridian bench --compile_for --json` prints."""
        return {
            "format_version": 1,
            "provenance": provenance.as_json(self.provenance),
            "card": self.card,
            "jax": jax.__version__,
            "settings": self.settings,
            "cycles": [dataclasses.asdict(one) | {"fits": one.fits} for one in self.cycles],
        }

    def _rows(self) -> list[tuple[str, ...]]:
        header = "in one cycle", *(f"batch {one.batch_size}" for one in self.cycles)
        return [
            header,
            *((name, *map(str, map(show, self.cycles))) for name, show in _LINES.items()),
        ]

    def _notes(self) -> list[str]:
        settings = ", ".join(f"{name} {value}" for name, value in self.settings.items())
        return [
            f"SYNTHETIC: {self.provenance.label}",
            f"{settings}; JAX {jax.__version__}",
            f"The model assumes the data sheet's speeds, and {LAUNCH_SECONDS * 1e6:.0f} us for "
            "each launch. With a GPU present, autotuning may choose other kernels.",
        ]
