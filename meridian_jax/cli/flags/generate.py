"""Decode prompts, then say how fast it went and what the scheduler did.

Example: meridian generate --prompt='Write a Python function that reverses a string.'
"""

from typing import Any

from absl import flags

from meridian_jax import defaults
from meridian_jax.cli.flags import decoding, devices


def define_flags(values: flags.FlagValues) -> None:
    """Adds this command's flags."""
    decoding.define(values)
    devices.define_hosts(values)
    where: dict[str, Any] = {"flag_values": values, "module_name": "Generating"}
    flags.DEFINE_integer("samples", defaults.SAMPLES, "Responses a prompt.", **where)
    flags.DEFINE_bool("logprobs", defaults.LOGPROBS, "Print each token's log-probability.", **where)
