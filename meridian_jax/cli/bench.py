"""Time each policy against plain decoding, taking turns a cycle at a time.

Example: meridian bench --prompts=gsm8k.jsonl,mbpp.jsonl --rows=2 --max_new_tokens=128
"""

import functools
import json
from typing import Any, get_args

import tqdm
from absl import flags

from meridian_jax.cli import decoding_flags
from meridian_jax.errors import InputError, naming
from meridian_jax.measuring import bench
from meridian_jax.scheduler.config import PolicyName


def define_flags(values: flags.FlagValues) -> None:
    """Adds this command's flags."""
    decoding_flags.define(values)
    values.set_default("max_new_tokens", 128)
    values["policy"].help = f"<{'|'.join(get_args(PolicyName))}>: Time this policy alone."
    where: dict[str, Any] = {"flag_values": values, "module_name": "Timing"}
    flags.DEFINE_list("depths", [], "Time each policy at each of these baselines.", **where)
    flags.DEFINE_integer("repeats", 2, "Times to decode each prompt; intervals need two.", **where)
    flags.DEFINE_bool("rounding", True, "Compare block passes with one-token passes.", **where)


def run(values: flags.FlagValues) -> int:
    """Prints the table, or one JSON object."""
    options, prompts = decoding_flags.options(values), decoding_flags.prompts(values)
    modes = _modes(values)
    report = bench(
        decoding_flags.decoder(values),
        prompts,
        modes,
        repeats=values.repeats,
        rounding=values.rounding,
        progress=functools.partial(tqdm.tqdm, unit="trial", leave=False, disable=None),
        **options,
    )
    print(json.dumps(report.to_json()) if values.json else report)
    return 0


def _modes(values: flags.FlagValues) -> dict[str, dict[str, Any]]:
    policies = [values.policy] if values.policy else get_args(PolicyName)
    if not values.depths:
        return {policy: {"policy": policy} for policy in policies}
    if values.depth is not None:
        raise InputError("give either --depth or --depths")
    with naming("--depths"):
        depths = [int(depth) for depth in values.depths]
    return {f"{p} {depth}": {"policy": p, "depth": depth} for p in policies for depth in depths}
