"""Model the speed of policies from a dense trace and a cost table. It loads no model.

Example: meridian replay trace.jsonl --costs=costs.toml --policy=mine.py:policy --plot_out=speed.svg
"""

from typing import Any

from absl import flags

TAKES_FILES = True


def define_flags(values: flags.FlagValues) -> None:
    """Adds this command's flags."""
    where: dict[str, Any] = {"flag_values": values, "module_name": "Replaying"}
    flags.DEFINE_string("costs", None, "A table that `meridian profile` wrote.", **where)
    flags.DEFINE_string("config", None, "The settings of guarded and adaptive.", **where)
    flags.DEFINE_multi_string("policy", [], "FILE.py:NAME, a policy of your own.", **where)
    flags.DEFINE_string("plot_out", None, "Write the plot to this .svg file.", **where)
    about = "Whether the text alone decides the drafts. By default, only for ngram."
    flags.DEFINE_bool("deterministic", None, about, **where)
    flags.DEFINE_bool("json", False, "Print one JSON object.", **where)
