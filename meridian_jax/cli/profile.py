"""Measure what drafting and verifying cost here, for the adaptive policy and for replay.

Example: meridian profile --batch_sizes=1,8 --out=costs.toml
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import tomli_w
from absl import flags

from meridian_jax.cli import decoding_flags
from meridian_jax.cli.costs import profiling
from meridian_jax.errors import InputError, naming
from meridian_jax.measuring.profiling import CONTEXTS, profile
from meridian_jax.scheduler import CostTable, load_costs, save_costs
from meridian_jax.scheduler.cost_file import as_plain

_SHARED = {"target", "drafter", "dtype", "mesh", "temperature", "top_k", "top_p", "batch_size"}
_SHARED |= {"config", "depth", "rule", "strict", "backend", "json"}


def define_flags(values: flags.FlagValues) -> None:
    """Adds this command's flags."""
    decoding_flags.define(values)
    values.remove_flag_values([name for name in values if name not in _SHARED])
    where: dict[str, Any] = {"flag_values": values, "module_name": "Profiling"}
    flags.DEFINE_string("out", None, "The cost table to write.", **where)
    flags.DEFINE_list("batch_sizes", None, "By default, --batch_size.", **where)
    flags.DEFINE_list(
        "depths", None, "The passes to time. By default 1,3,7; on a CPU 4 too.", **where
    )
    flags.DEFINE_list("contexts", list(map(str, CONTEXTS)), "Lengths of text.", **where)
    flags.DEFINE_integer("repeats", 3, "How often to time each.", **where)


def run(values: flags.FlagValues) -> int:
    """Writes the table, and prints it with the constants that fit it."""
    if not values.out:
        raise InputError("name the table to write: --out=COSTS.toml")
    if not Path(values.out).parent.is_dir():
        raise InputError(f"--out={values.out}: there is no such folder")
    if Path(values.out).exists():
        with naming("--out may only replace a cost table"):
            load_costs(values.out)
    lists = {n: decoding_flags.integers(values, n) for n in ("batch_sizes", "depths", "contexts")}
    keywords: dict[str, Any] = decoding_flags.fields(values) | lists | {"repeats": values.repeats}
    table = profile(decoding_flags.decoder(values), progress=profiling, **keywords)
    save_costs(table, values.out)
    print(json.dumps(as_plain(table)) if values.json else _text(table))
    return 0


def _text(table: CostTable) -> str:
    first = table.batches[0]
    fitted = {name: round(us, 1) for name, us in dataclasses.asdict(first.fit()).items()}
    about = f"\nFor a config, the lines that fit a batch of {first.batch_size}:\n"
    return "\n".join([str(table), about, tomli_w.dumps({"speculation": {"cost": fitted}})])
