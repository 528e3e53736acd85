"""The Qwen3 layer of DeepSpec's drafters. Each attends in its own way, so it comes in halves."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from meridian_jax.models.config import ModelConfig
from meridian_jax.models.rope import Rotation
from meridian_jax.models.transformer import Tensors


class DraftLayer(nnx.Module):
    """Keys and values have a product of their own, since the target's features need no queries."""

    def __init__(self, config: ModelConfig, index: int, tensors: Tensors) -> None:
        name, eps, bias = f"layers.{index}", config.norm_eps, config.qkv_bias
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        self.head_dim = config.head_dim
        self.attention_norm = tensors.norm(f"{name}.input_layernorm", eps)
        self.q = tensors.linear(f"{attn}.q_proj", bias=bias)
        self.kv = tensors.linear(f"{attn}.k_proj", f"{attn}.v_proj", bias=bias)
        self.q_norm = tensors.norm(f"{attn}.q_norm", eps)
        self.k_norm = tensors.norm(f"{attn}.k_norm", eps)
        self.out = tensors.linear(f"{attn}.o_proj", bias=bias)
        self.mlp_norm = tensors.norm(f"{name}.post_attention_layernorm", eps)
        self.gate_up = tensors.linear(f"{mlp}.gate_proj", f"{mlp}.up_proj")
        self.down = tensors.linear(f"{mlp}.down_proj")

    def queries(self, x: Array, rotation: Rotation) -> Array:
        """[B, W, in] to [B, W, H, D]."""
        return rotation.apply(self.q_norm(self._heads(self.q(x))))

    def keys_and_values(self, x: Array, rotation: Rotation) -> tuple[Array, Array]:
        """[B, W, in] to two of [B, W, G, D]."""
        keys, values = jnp.split(self._heads(self.kv(x)), 2, axis=2)
        return rotation.apply(self.k_norm(keys)), values

    def finish(self, x: Array, attended: Array) -> Array:
        """Adds what attention found [B, W, H * D] to `x`, and then the feed-forward part."""
        x += self.out(attended)
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up)

    def _heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.head_dim)
