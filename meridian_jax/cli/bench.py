"""Runs `meridian bench`, which times the policies or the device."""

import functools
import json
from typing import Any, get_args

import tqdm
from absl import flags

from meridian_jax import defaults
from meridian_jax.cli import decoding_flags, device_flags
from meridian_jax.cli.costs import can_have_costs, with_costs
from meridian_jax.cli.flags.bench import define_flags as define_flags
from meridian_jax.defaults import PolicyName
from meridian_jax.errors import InputError
from meridian_jax.measuring import bench, bench_kernels, bench_steps

_DEVICE_FLAGS = "kernels", "steps", "batch_sizes", "repeats", "backend", "json"
_progress = functools.partial(tqdm.tqdm, unit="trial", leave=False, disable=None)


def run(values: flags.FlagValues) -> int:
    """Prints the table, or one JSON object."""
    if values.kernels or values.steps:
        return _time_device(values)
    if values.batch_sizes is not None:
        raise InputError("--batch_sizes goes with --kernels or --steps; prompts take --batch_size")
    options, prompts = decoding_flags.options(values), decoding_flags.prompts(values)
    depths, size = decoding_flags.integers(values, "depths"), values.batch_size
    if depths and values.depth is not None:
        raise InputError("give either --depth or --depths")
    with device_flags.hosts(values):
        decoder = decoding_flags.decoder(values)
        every = [p for p in get_args(PolicyName) if p != "adaptive" or can_have_costs(options)]
        policies = [values.policy] if values.policy else every
        deepest = {"policy": policies[-1], "depth": max(depths) if depths else values.depth}
        found = with_costs(decoder, prompts, options | deepest, lambda n: (n, n % size or size))
        report = bench(
            decoder,
            prompts,
            _modes(policies, depths),
            repeats=defaults.BENCH_REPEATS if values.repeats is None else values.repeats,
            rounding=values.rounding,
            progress=_progress,
            **options | {"costs": found["costs"]},
        )
        print(json.dumps(report.to_json()) if values.json else report)
    return 0


def _time_device(values: flags.FlagValues) -> int:
    allowed = {*_DEVICE_FLAGS, *["mesh"] * values.steps}
    if unused := [name for name in values if values[name].present and name not in allowed]:
        raise InputError(f"--{unused[0]} has no effect on timings of random data")
    mesh = device_flags.mesh(values)
    keywords: dict[str, Any] = {"backend": values.backend, "progress": _progress}
    if values.repeats is not None:
        keywords["repeats"] = values.repeats
    if values.batch_sizes is not None:
        keywords["batch_sizes"] = decoding_flags.integers(values, "batch_sizes")
    timers = [bench_kernels] * values.kernels + [
        functools.partial(bench_steps, mesh=mesh)
    ] * values.steps
    for timer in timers:
        report = timer(**keywords)
        print(json.dumps(report.to_json()) if values.json else report, flush=True)
    return 0


def _modes(policies: list[str], depths: list[int] | None) -> dict[str, dict[str, Any]]:
    if not depths:
        return {policy: {"policy": policy} for policy in policies}
    return {f"{p} {depth}": {"policy": p, "depth": depth} for p in policies for depth in depths}
