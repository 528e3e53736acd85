"""Speculative decoding that knows when speculation pays.

Each name is imported when it is first used, so that `meridian --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from meridian_jax.version import __version__

if TYPE_CHECKING:
    from meridian_jax.decoding import Decoder, Options, Response
    from meridian_jax.drafters import Drafter, HybridDrafter, ModelDrafter, NgramDrafter, Proposal
    from meridian_jax.errors import InputError
    from meridian_jax.measuring import Replay, bench, kept_profile, profile, record, report
    from meridian_jax.prompt_files import read_prompts, starter_prompts
    from meridian_jax.prompts import Prompt
    from meridian_jax.provenance import SyntheticProvenanceError
    from meridian_jax.scheduler import Decision, Policy, SpeculationConfig, load_config, save_config
    from meridian_jax.training import train

__all__ = [
    "Decision",
    "Decoder",
    "Drafter",
    "HybridDrafter",
    "InputError",
    "ModelDrafter",
    "NgramDrafter",
    "Options",
    "Policy",
    "Prompt",
    "Proposal",
    "Replay",
    "Response",
    "SpeculationConfig",
    "SyntheticProvenanceError",
    "__version__",
    "bench",
    "kept_profile",
    "load_config",
    "profile",
    "read_prompts",
    "record",
    "report",
    "save_config",
    "starter_prompts",
    "train",
]

# From the quickest to import to the slowest.
_HOMES = "errors provenance prompts prompt_files scheduler drafters decoding measuring training"


def _find(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES.split())
    return next(getattr(home, name) for home in homes if hasattr(home, name))


if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = _find


def __dir__() -> list[str]:
    return __all__
