"""Training DSpark and DFlash drafters on a target's own responses."""

from meridian_jax.training.config import TrainingConfig, load_training_config
from meridian_jax.training.history import History
from meridian_jax.training.run import NonFiniteLossError, train

__all__ = ["History", "NonFiniteLossError", "TrainingConfig", "load_training_config", "train"]
