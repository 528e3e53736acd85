"""Compiles the real step with XLA's GPU compiler, for a GPU that need not be here."""

import collections
import re
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from meridian_jax import defaults, provenance
from meridian_jax.decoding import Options, empty_state, step
from meridian_jax.decoding.core.rules import BLOCK, is_built_in_lossless
from meridian_jax.decoding.loading.memory_needs import min_temporary_bytes
from meridian_jax.decoding.runtime.processing import make_processing, recorded_options
from meridian_jax.errors import InputError, check_choice, check_int
from meridian_jax.measuring.device_timing.benchmark import check_sizes
from meridian_jax.measuring.device_timing.workload import Workload
from meridian_jax.measuring.gpu_compile import report
from meridian_jax.measuring.gpu_compile.absent_device import absent_device
from meridian_jax.measuring.gpu_compile.dump import compile_with_dump
from meridian_jax.measuring.gpu_compile.report import CompiledCycle, CompileReport
from meridian_jax.measuring.gpu_compile.thunks import CycleLaunches
from meridian_jax.models.layers.tensors import TensorShapes
from meridian_jax.ops import Quantization, WeightFormat, platform
from meridian_jax.ops.gpu.cards import CARDS, LAUNCH_SECONDS, Card
from meridian_jax.ops.weight_format import choose_dtype
from meridian_jax.utils.files import PathLike
from meridian_jax.utils.terminal import ProgressBar
from pallas_kernels import Backend
from pallas_kernels.backends import backend_for

# Named scopes of the step, from the innermost out.
_PARTS = "schedule", "forward_pass", "draw", "draft"


def bench_compiled(
    card: defaults.CardName,
    batch_sizes: Sequence[int] = (1,),
    *,
    target: PathLike | None = None,
    drafter: str = "auto",
    dtype: defaults.DTypeChoice = "auto",
    quantization: Quantization | None = None,
    layers: int | None = None,
    context: int = defaults.COMPILED_CONTEXT,
    capacity: int | None = None,
    progress: ProgressBar = iter,
    **options: Any,
) -> CompileReport:
    """Compiles the step for a GPU, and counts what one cycle at the greatest depth would do.

    It needs JAX's CUDA plugin, but no GPU and no weights. On a host without a GPU, set
    JAX_PLATFORMS=cpu before JAX starts, or the plugin will not load.

    Args:
      card: `h100`, `a100`, `l4` or `t4`.
      batch_sizes: One step is compiled for each.
      target: A hub id or folder, of which only the configs are read. By default, Qwen3-4B's shapes
        and sampling settings.
      drafter: As for `Decoder`; or `dspark` or `qwen3-0.6b`, for those shapes. Without a `target`,
        `auto` is `dspark`.
      dtype: As for `Decoder`.
      quantization: The target's, as for `Decoder`.
      layers: If given, each model is cut to this many layers, which compiles sooner.
      context: The number of tokens already in each sequence's KV cache.
      capacity: The slots of the KV cache. By default, a power of two from 4,096 up.
      progress: Wraps a list of work, as `tqdm` does.
      **options: The fields of `Options` that change the step, such as `temperature` and `policy`.

    Returns:
      The counts and the modelled time for each batch size. Print it, or call `to_json`.
    """
    check_choice("card", card, CARDS)
    check_sizes(batch_sizes, 1)
    check_int("context", context, 1, 2**24)
    chosen, settings = CARDS[card], Options.from_keywords(**options)
    backend = _backend(chosen, settings)
    with platform.as_on_gpu(float(chosen.compute_capability)):
        work = Workload.named(target, drafter, WeightFormat(choose_dtype(dtype), quantization))
        work = work if layers is None else work.cut_to(layers)
        weights, sampling = work.weights(TensorShapes), settings.sampling(work.sampling)
        plans = {batch: work.plan(weights, settings, backend, batch) for batch in batch_sizes}
        policy = plans[batch_sizes[0]].policy
        weights = weights if policy.max_depth else weights._replace(drafter=None)
        if capacity is None:
            capacity = max(defaults.COMPILED_CAPACITY, 1 << (context - 1).bit_length())
        check_int("capacity", capacity, context, 2**24)
        sampler, closing = sampling.sampler(), plans[batch_sizes[0]].router.think_end
        processing = make_processing(sampling, settings, closing)
        sharding = jax.NamedSharding(jax.sharding.Mesh([absent_device(chosen)], "gpu"), jax.P())

        def compile_batch(batch: int) -> CompiledCycle:
            began, plan, depth = time.perf_counter(), plans[batch], plans[batch].max_depth
            state = jax.eval_shape(
                lambda weights: empty_state(weights, plan, sampler, batch, capacity, processing),
                weights,
            )
            arguments = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
                (weights, state),
            )
            dump = compile_with_dump(jax.jit(step, donate_argnums=1).lower(*arguments))
            cycle = CycleLaunches(dump, min(context + plan.max_drafts, capacity))
            memory: Any = dump.compiled.memory_analysis()
            held = memory.argument_size_in_bytes + memory.output_size_in_bytes
            held -= memory.alias_size_in_bytes
            one_row = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state.caches)) // batch
            prefill = min_temporary_bytes(work.target, work.format, 1, capacity, 0)
            least = work.least_bytes(weights, depth, batch, context)
            return CompiledCycle(
                batch_size=batch,
                depth=depth,
                **_count_launches(cycle, depth),
                **_model_traffic(cycle, chosen),
                least_bytes=least,
                largest_temporary_bytes=_largest_temporary(
                    cycle, batch * (plan.max_drafts + 1), plan.vocab_size
                ),
                temporary_bytes=memory.temp_size_in_bytes,
                peak_bytes=held + memory.temp_size_in_bytes,
                run_bytes=held + one_row + max(memory.temp_size_in_bytes, prefill),
                usable_bytes=int(report.USABLE_MEMORY * chosen.memory_bytes),
                bandwidth_limit_seconds=least / chosen.bytes_per_second,
                compile_seconds=time.perf_counter() - began,
            )

        cycles = [compile_batch(batch) for batch in progress(batch_sizes)]
    label = f"{work.label}, compiled for {chosen.name} and not run; times are MODELLED"
    rule = settings.acceptance_rule
    label += "" if rule.lossless else f"; the rule is {provenance.LOSSY}"
    further = recorded_options(settings) | {"tree_size": plans[batch_sizes[0]].tree_size}
    described: dict[str, object] = {
        "dtype": np.dtype(work.format.dtype).name,
        "quantization": quantization or "none",
        "policy": type(policy).__name__.lower(),
        "rule": "greedy" if not sampling.temperature and is_built_in_lossless(rule) else rule.name,
        **{name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p")},
        **sampling.further_settings,
        **{name: value for name, value in further.items() if value is not None},
        "backend": backend,
        "context": context,
        "capacity": capacity,
    }
    return CompileReport(provenance.Synthetic(label), chosen.name, described, cycles)


def _backend(card: Card, settings: Options) -> Backend:
    own = (
        "xla_gpu"
        if settings.acceptance_rule == BLOCK
        else backend_for("gpu", card.compute_capability)
    )
    if settings.backend not in ("auto", "xla", "xla_gpu", own):
        raise InputError(f"the {settings.backend} kernel cannot run {settings.rule} on {card.name}")
    return own if settings.backend == "auto" else settings.backend


def _count_launches(cycle: CycleLaunches, depth: int) -> dict[str, Any]:
    passes, parts = collections.defaultdict[object, list[int]](list), collections.Counter[str]()
    for launch in cycle.launches:
        scopes = re.split("[/ ]", launch.scope)
        part = next((name for name in _PARTS if name in scopes), "")
        # XLA shares equal branches between layers, so the outermost scope is the true one.
        if layer := re.search(r"\blayer_(\d+)", launch.scope):
            passes["draft" in scopes, part, launch.turn].append(int(layer[1]))
        else:
            parts[part] += 1

    def per_layer(layers: list[int]) -> int:
        """Counts from the end of one layer to the end of the next, to leave out what all share."""
        ends = sorted({layer: place for place, layer in enumerate(layers)}.values())
        return int(np.diff(ends).max()) if len(ends) > 1 else len(layers)

    return {
        "host_waits": cycle.host_waits,
        "graphs": cycle.graphs,
        "conditionals": cycle.conditionals,
        "launches": len(cycle.launches),
        "launches_per_layer": max(map(per_layer, passes.values()), default=0),
        "launches_per_draft": parts["draw"] / max(depth, 1),
        "other_drafter_launches": parts["draft"],
        "launches_to_verify": parts[""] + parts["schedule"],
    }


def _model_traffic(cycle: CycleLaunches, card: Card) -> dict[str, Any]:
    module, instructions = cycle.module, [launch.instruction for launch in cycle.launches]
    moved = [cycle.bytes_moved(one) for one in instructions]
    flops = [module.flops(one) for one in instructions]
    busy = np.maximum(
        np.divide(moved, card.bytes_per_second), np.divide(flops, card.flops_per_second)
    )
    overhead = (
        LAUNCH_SECONDS * len(instructions)
        + report.CONDITIONAL_SECONDS * cycle.conditionals
        + report.GRAPH_SECONDS * cycle.graphs
        + report.HOST_WAIT_SECONDS * cycle.host_waits
    )
    return {"bytes_moved": sum(moved), "modelled_seconds": float(busy.sum() + overhead)}


def _largest_temporary(cycle: CycleLaunches, tokens: int, vocab: int) -> int:
    """Returns the bytes of the largest array written, leaving out the logits of `tokens`."""
    shapes = (shape for one in cycle.all_launches for shape in cycle.module.written(one))
    return max(s.nbytes for s in shapes if s.size % vocab or s.size > tokens * vocab)
