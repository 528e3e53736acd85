"""Decode prompts and write each response's acceptance to a trace. Run it again to resume.

Example: meridian record --target=HuggingFaceTB/SmolLM3-3B --thinking --out=trace.jsonl
"""

import json
import re
import shlex
import sys
from typing import Any

from absl import flags

from meridian_jax.cli import decoding_flags
from meridian_jax.cli.costs import with_costs
from meridian_jax.decoding import Options
from meridian_jax.errors import InputError
from meridian_jax.measuring import record
from meridian_jax.prompt_files import starter_prompts


def define_flags(values: flags.FlagValues) -> None:
    """Adds this command's flags."""
    decoding_flags.define(values)
    values.set_default("batch_size", 8)
    values.set_default("max_new_tokens", 2048)
    values["prompts"].help += " A file's stem is its domain. By default, a built-in set."
    values["policy"].help = values["policy"].help.replace("adaptive.", "fixed.")
    values["depth"].help = "The depth to draft. By default 7."
    values["json"].help = "Print the counts of responses as JSON."
    where: dict[str, Any] = {"flag_values": values, "module_name": "Recording"}
    flags.DEFINE_string("out", None, "The trace to write, or to resume.", **where)
    flags.DEFINE_string(
        "control_out", None, "Also record with thinking off, to this trace.", **where
    )
    flags.DEFINE_string("shard", "0/1", "I/N records every Nth response, from I = 0 on.", **where)
    flags.DEFINE_integer("samples", Options.samples, "Responses a prompt.", **where)
    flags.DEFINE_bool(
        "dense", None, "Draft at every position. By default, wherever that is exact.", **where
    )
    flags.DEFINE_bool("store_text", False, "Keep prompts, text and token ids too.", **where)


def run(values: flags.FlagValues) -> int:
    """1 means that a response failed."""
    if not values.out:
        raise InputError("name the trace to write: --out=TRACE.jsonl")
    shard = re.fullmatch(r"(\d{1,9})/(\d{1,9})", values.shard)
    if not shard or int(shard[1]) >= int(shard[2]):
        raise InputError(f"--shard must be I/N with I from 0 to N - 1, not {values.shard!r}")
    options = decoding_flags.options(values)
    given = values.prompt or values.prompts
    prompts = decoding_flags.prompts(values) if given else starter_prompts(values.rows)
    decoder = decoding_flags.decoder(values)
    options = with_costs(decoder, prompts, options)
    done = record(
        decoder,
        prompts,
        values.out,
        control_out=values.control_out,
        shard=(int(shard[1]), int(shard[2])),
        dense=values.dense,
        store_text=values.store_text,
        progress=True,
        **options,
    )
    report = shlex.join(["meridian", "report", *filter(None, [values.out, values.control_out])])
    print(
        f"Recorded {done.written} responses; {done.resumed} were there already. Next: {report}",
        file=sys.stderr,
    )
    if values.json:
        print(json.dumps(done._asdict()))
    return int(done.failed > 0)
