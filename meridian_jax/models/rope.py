"""Rotary position embeddings, in Hugging Face's convention of two halves."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from meridian_jax.models.config import ModelConfig


class Rotation(NamedTuple):
    """The angles of a block of positions, which every layer shares."""

    cos: Array  # [B, W, 1, D / 2]
    sin: Array  # [B, W, 1, D / 2]

    def apply(self, x: Array) -> Array:
        """Rotates heads [B, W, H, D]."""
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * self.cos - b * self.sin, b * self.cos + a * self.sin], axis=-1)


def rotation(config: ModelConfig, positions: Array) -> Rotation:
    """The rotation of `positions` [B, W]."""
    angles = positions[..., None, None].astype(jnp.float32) * _frequencies(config)
    return Rotation(jnp.cos(angles), jnp.sin(angles))


def _frequencies(config: ModelConfig) -> np.ndarray:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        # Frequencies that turn often within the original context are kept; slow ones are divided.
        turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
        band = scaling.low_freq_factor, scaling.high_freq_factor
        frequencies *= np.interp(turns, band, (1 / scaling.factor, 1))
    return frequencies.astype(np.float32)
