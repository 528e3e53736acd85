"""Measure what drafting and verifying cost here, for the adaptive policy and for replay.

Example: meridian profile --batch_sizes=1,8 --out=costs.toml
"""

from typing import Any

from absl import flags

from meridian_jax import defaults
from meridian_jax.cli.flags import decoding

_SHARED = {"target", "drafter", "dtype", "quantization", "mesh", "temperature", "top_k", "top_p"}
_SHARED |= {"batch_size", "config", "depth", "rule", "strict", "backend", "json"}


def define_flags(values: flags.FlagValues) -> None:
    """Adds this command's flags."""
    decoding.define(values)
    values.remove_flag_values([name for name in values if name not in _SHARED])
    where: dict[str, Any] = {"flag_values": values, "module_name": "Profiling"}
    flags.DEFINE_string("out", None, "The cost table to write.", **where)
    flags.DEFINE_list("batch_sizes", None, "By default, --batch_size.", **where)
    flags.DEFINE_list(
        "depths", None, "The passes to time. By default 1,3,7; on a CPU 4 too.", **where
    )
    contexts = list(map(str, defaults.PROFILE_CONTEXTS))
    flags.DEFINE_list("contexts", contexts, "Lengths of text.", **where)
    flags.DEFINE_integer("repeats", defaults.PROFILE_REPEATS, "How often to time each.", **where)
