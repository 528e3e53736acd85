"""Decode prompts and write each response's acceptance to a trace. Run it again to resume.

Example: meridian record --target=HuggingFaceTB/SmolLM3-3B --thinking --out=trace.jsonl
"""

from typing import Any

from absl import flags

from meridian_jax import defaults
from meridian_jax.cli.flags import decoding


def define_flags(values: flags.FlagValues) -> None:
    """Adds this command's flags."""
    decoding.define(values)
    values.set_default("batch_size", 8)
    values.set_default("max_new_tokens", 2048)
    values["prompts"].help += " A file's stem is its domain. By default, a built-in set."
    values["policy"].help = values["policy"].help.replace("adaptive.", "fixed.")
    values["depth"].help = f"The depth to draft. By default {defaults.DEPTH}."
    values["json"].help = "Print the counts of responses as JSON."
    where: dict[str, Any] = {"flag_values": values, "module_name": "Recording"}
    flags.DEFINE_string("out", None, "The trace to write, or to resume.", **where)
    flags.DEFINE_string(
        "control_out", None, "Also record with thinking off, to this trace.", **where
    )
    shard = "/".join(map(str, defaults.SHARD))
    flags.DEFINE_string("shard", shard, "I/N records every Nth response, from I = 0 on.", **where)
    flags.DEFINE_integer("samples", defaults.SAMPLES, "Responses a prompt.", **where)
    flags.DEFINE_bool(
        "dense", None, "Draft at every position. By default, wherever that is exact.", **where
    )
    about = "Keep prompts, text and token ids too."
    flags.DEFINE_bool("store_text", defaults.STORE_TEXT, about, **where)
