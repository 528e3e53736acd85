"""Checks and times a GPU in one run, with no network and no checkpoint."""

import contextlib
import dataclasses
import json
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from meridian_jax import defaults, provenance
from meridian_jax.errors import check_int, check_number
from meridian_jax.measuring.device_timing.benchmark import QWEN3_4B, QWEN3_SAMPLING
from meridian_jax.measuring.device_timing.report import Timing
from meridian_jax.measuring.device_timing.workload import Workload, dspark_for
from meridian_jax.measuring.gpu_self_test import checks
from meridian_jax.measuring.gpu_self_test.report import PartResult, SelfTestReport
from meridian_jax.measuring.gpu_self_test.timed_steps import NoComparison, TimedSteps
from meridian_jax.ops import WeightFormat, platform
from meridian_jax.ops.gpu import attention_kernel
from meridian_jax.ops.weight_format import choose_dtype
from meridian_jax.utils.files import PathLike, write_atomically
from meridian_jax.version import __version__
from pallas_kernels import backends

# A part returns what it found, and its timings.
_Part: TypeAlias = Callable[[], tuple[str, Sequence[Timing]]]

_LEAST_MEMORY = 14e9  # The bytes that both models need in 16 bits, which is more than a T4 has.


def self_test(
    *,
    out: PathLike | None = None,
    dtype: defaults.DTypeChoice = "auto",
    layers: int | None = None,
    context: int = defaults.COMPILED_CONTEXT,
    minutes: float = defaults.SELF_TEST_MINUTES,
    on_part: Callable[[PartResult], object] = lambda part: None,
) -> SelfTestReport:
    """Checks the kernels and the step against references, and times them with random weights.

    The shapes are Qwen3-4B's and DSpark's. A CPU runs the GPU's programs at small shapes instead,
    which tests this function but says nothing of speed. A part that fails does not stop the others.

    Args:
      out: A JSON file, which is written at once and again after each part.
      dtype: As for `Decoder`.
      layers: If given, each timed model is cut to this many layers.
      context: The tokens in the KV cache while steps are timed.
      minutes: After this long it returns what it has. A part that is under way cannot be stopped,
        and ends in the background.
      on_part: Is called with each part's result as the part ends.

    Returns:
      Every part's status and timings. Print it, or read `passed`.
    """
    check_int("context", context, 1, QWEN3_4B.context_length)
    check_number("minutes", minutes, 0, 24 * 60)
    on_cpu, native = platform.on_cpu(), backends.native_backend()
    target, own_backends = (checks.SMALL, ["xla_gpu"]) if on_cpu else (QWEN3_4B, [native])
    own_backends += ["xla_gpu"] * (native == "gpu")
    shapes = "small shapes" if on_cpu else "Qwen3-4B's shapes"
    work = Workload(
        shapes, target, WeightFormat(choose_dtype(dtype)), QWEN3_SAMPLING, dspark_for(target)
    )
    if platform.memory_limit(jax.devices()[0]) < _LEAST_MEMORY and not on_cpu:
        work = work._replace(label=f"{shapes}, with DSpark in int8", drafter_quantization="int8")
    work = work if layers is None else work.cut_to(layers)
    timer = TimedSteps(work, context, "xla_gpu" if on_cpu else "auto", on_gpu=not on_cpu)

    def check(function: Callable[..., str], *arguments: Any) -> _Part:
        return lambda: (function(*arguments), ())

    attention = check(checks.check_attention, target.head_dim)
    parts: dict[str, _Part] = {
        **{f"check {b}": check(checks.check_kernels, b, target.vocab_size) for b in own_backends},
        **({"check attention": attention} if attention_kernel.suits_device() else {}),
        "start compiling the timed steps": timer.start,
        **{
            f"check the step with {d}": check(
                checks.check_step, d, work.format.dtype, timer.backend
            )
            for d in ("dspark", "self:int8")
        },
        "time plain decoding": timer.plain,
        "time each pass width": timer.widths,
        "time a DSpark cycle": timer.dspark,
        "time transformers": timer.transformers,
        "time the kernels": timer.kernels,
    }
    results = {name: PartResult(name) for name in parts}
    label = f"random weights at {work.label}, after {context} tokens"
    machine = {
        "device": jax.devices()[0].device_kind,
        "dtype": jnp.dtype(work.format.dtype).name,
        "meridian": __version__,
        "jax": jax.__version__,
    }
    saving, stopped = threading.Lock(), threading.Event()

    def saved() -> SelfTestReport:
        report = SelfTestReport(provenance.Synthetic(label), machine, list(results.values()))
        if out is not None:
            write_atomically(Path(out), json.dumps(report.to_json(), indent=1) + "\n")
        return report

    def run_parts() -> None:
        with platform.as_on_gpu(8.0) if on_cpu else contextlib.nullcontext():
            for name, part in parts.items():
                result = _result_of(name, part)
                with saving:
                    if stopped.is_set():
                        return
                    results[name] = result
                    saved()
                on_part(result)

    saved()
    worker = threading.Thread(target=run_parts, name="meridian-self-test", daemon=True)
    worker.start()
    try:
        worker.join(60 * minutes)
    finally:
        with saving:
            stopped.set()
    return saved()


def _result_of(name: str, part: _Part) -> PartResult:
    began = time.perf_counter()
    try:
        result = PartResult(name, "passed", 0, *part())
    except NoComparison as reason:
        result = PartResult(name, "skipped", detail=str(reason))
    except Exception as error:  # Whatever breaks, the remaining minutes go to the other parts.
        result = PartResult(name, "failed", detail=f"{type(error).__name__}: {error}".strip())
    return dataclasses.replace(result, seconds=time.perf_counter() - began)
