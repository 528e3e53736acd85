"""Compare acceptance in think and in output, from one or more traces, and write a prior.

Example: meridian report trace.jsonl control.jsonl --html_out=report.html --prior_out=prior.toml
"""

from typing import Any, get_args

from absl import flags

from meridian_jax import defaults
from meridian_jax.defaults import StraddlePolicy

TAKES_FILES = True


def define_flags(values: flags.FlagValues) -> None:
    """Adds this command's flags."""
    where: dict[str, Any] = {"flag_values": values, "module_name": "Reporting"}
    for name, text in {
        "html_out": "Write a page with plots here.",
        "prior_out": "Write a config with the measured prior here, for --config.",
        "domain": "Take the prior from this domain alone. By default it pools all.",
        "provenance": "For lines made from DeepSpec's evaluator: a .toml or .json of their origin.",
        "config": "A TOML file. Its costs judge the entropy ceiling, and --prior_out keeps it all.",
    }.items():
        flags.DEFINE_string(name, None, text, **where)
    flags.DEFINE_enum(
        "straddle",
        defaults.STRADDLE,
        get_args(StraddlePolicy),
        "The side that a cycle with tokens in both phases counts to.",
        **where,
    )
    flags.DEFINE_multi_string("timeline", [], "The id of a prompt to draw on the page.", **where)
    flags.DEFINE_bool(
        "json", False, "Print one JSON object, and all else on standard error.", **where
    )
