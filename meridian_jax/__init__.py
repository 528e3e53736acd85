"""Speculative decoding that knows when speculation pays."""

from meridian_jax.decoding import Cycle, Decoder, Options, Response, Stream
from meridian_jax.drafters import Drafter, HybridDrafter, ModelDrafter, NgramDrafter, Proposal
from meridian_jax.errors import InputError
from meridian_jax.prompts import Prompt, read_prompts
from meridian_jax.provenance import SyntheticProvenanceError
from meridian_jax.scheduler import (
    Basis,
    CostModel,
    Guard,
    GuardStatus,
    Policy,
    SpeculationConfig,
    load_config,
    save_config,
)
from meridian_jax.version import __version__

__all__ = [
    "Basis",
    "CostModel",
    "Cycle",
    "Decoder",
    "Drafter",
    "Guard",
    "GuardStatus",
    "HybridDrafter",
    "InputError",
    "ModelDrafter",
    "NgramDrafter",
    "Options",
    "Policy",
    "Prompt",
    "Proposal",
    "Response",
    "SpeculationConfig",
    "Stream",
    "SyntheticProvenanceError",
    "__version__",
    "load_config",
    "read_prompts",
    "save_config",
]
