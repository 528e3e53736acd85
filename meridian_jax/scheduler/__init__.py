"""How deep to draft: a jittable state machine over counters. It knows no model and no clock."""

from meridian_jax.scheduler.bounds import mode_mass_ceiling
from meridian_jax.scheduler.config import SpeculationConfig
from meridian_jax.scheduler.config_file import load_config, save_config
from meridian_jax.scheduler.costs import CostModel
from meridian_jax.scheduler.guard import Guard, GuardStatus
from meridian_jax.scheduler.hook import Basis, Observation, hook
from meridian_jax.scheduler.phase import Phase, Router
from meridian_jax.scheduler.policies import Decision, Fixed, Guarded, Outcome, Policy, make_policy
from meridian_jax.scheduler.prior import Measured, Prior, Uncalibrated

__all__ = [
    "Basis",
    "CostModel",
    "Decision",
    "Fixed",
    "Guard",
    "GuardStatus",
    "Guarded",
    "Measured",
    "Observation",
    "Outcome",
    "Phase",
    "Policy",
    "Prior",
    "Router",
    "SpeculationConfig",
    "Uncalibrated",
    "hook",
    "load_config",
    "make_policy",
    "mode_mass_ceiling",
    "save_config",
]
