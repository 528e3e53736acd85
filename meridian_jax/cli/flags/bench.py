"""Time each policy against plain decoding, taking turns a cycle at a time.

Example: meridian bench --prompts=gsm8k.jsonl,mbpp.jsonl --rows=2 --max_new_tokens=128
Or time the device, with nothing to download: meridian bench --kernels --steps
"""

from typing import Any, get_args

from absl import flags

from meridian_jax import defaults
from meridian_jax.cli.flags import decoding, devices
from meridian_jax.defaults import PolicyName


def define_flags(values: flags.FlagValues) -> None:
    """Adds this command's flags."""
    decoding.define(values)
    devices.define_hosts(values)
    values.set_default("max_new_tokens", 128)
    values["policy"].help = f"<{'|'.join(get_args(PolicyName))}>: Time this policy alone."
    where: dict[str, Any] = {"flag_values": values, "module_name": "Timing"}
    flags.DEFINE_list("depths", [], "Time each policy at each of these baselines.", **where)
    about = (
        f"Times to decode each prompt ({defaults.BENCH_REPEATS}), or to time a kernel or step "
        f"({defaults.DEVICE_BENCH_REPEATS}). Intervals need two."
    )
    flags.DEFINE_integer("repeats", None, about, **where)
    about = "Compare block passes with one-token passes."
    flags.DEFINE_bool("rounding", defaults.BENCH_ROUNDING, about, **where)
    flags.DEFINE_bool("kernels", False, "Time the kernels on random logits instead.", **where)
    flags.DEFINE_bool("steps", False, "Time the step at Qwen3-4B's shapes instead.", **where)
    about = "For --kernels (1,64) and --steps (one request a group of devices)."
    flags.DEFINE_list("batch_sizes", None, about, **where)
