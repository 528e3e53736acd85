"""One decoder for Llama, Qwen2, Qwen3 and SmolLM3. Modules hold weights and nothing else.

Weights, the operands of their products and the cache have the model's dtype. The residual
stream, norms, softmax and logits are always float32.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from meridian_jax.mesh import MODEL
from meridian_jax.models import attention, rope
from meridian_jax.models.attention import LayerCache
from meridian_jax.models.config import ModelConfig
from meridian_jax.models.int8 import Int8Linear
from meridian_jax.models.linear import Linear, tiles_pay
from pallas_kernels import Vocabulary

Cache: TypeAlias = tuple[LayerCache, ...]


class Tensors:
    """Builds modules from tensors that have Hugging Face's names. `wide` stores no tiles."""

    def __init__(
        self,
        read: Callable[[str], np.ndarray],
        dtype: DTypeLike,
        *,
        int8: bool = False,
        wide: bool = False,
    ) -> None:
        self.read, self.dtype = read, dtype
        self.tiled = not wide and tiles_pay(jnp.int8 if int8 else dtype)
        self._linear = Int8Linear if int8 else Linear

    def linear(self, *names: str, bias: bool = False) -> Linear | Int8Linear:
        """One product for all of `names`, whose outputs lie side by side."""
        weights = [self.read(f"{name}.weight") for name in names]
        biases = np.concatenate([self.read(f"{name}.bias") for name in names]) if bias else None
        return self._linear(weights, biases, dtype=self.dtype, tiled=self.tiled)

    def norm(self, name: str, eps: float) -> "RMSNorm":
        """The norm called `name`."""
        return RMSNorm(self.read(f"{name}.weight"), eps)


class RMSNorm(nnx.Module):
    """Root-mean-square normalisation of the last axis."""

    def __init__(self, scale: np.ndarray, eps: float) -> None:
        self.scale = nnx.Param(jax.device_put(scale.astype(np.float32)))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        """Keeps the shape."""
        return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + self.eps) * self.scale[...]


class Layer(nnx.Module):
    """Grouped-query attention, then a gated feed-forward part."""

    def __init__(self, config: ModelConfig, index: int, tensors: Tensors, shares: int = 1) -> None:
        name, eps = f"model.layers.{index}", config.norm_eps
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        self.config, self.shares = config.share(shares), shares
        self.attention_norm = tensors.norm(f"{name}.input_layernorm", eps)
        self.qkv = tensors.linear(*(f"{attn}.{x}_proj" for x in "qkv"), bias=config.qkv_bias)
        self.q_norm = tensors.norm(f"{attn}.q_norm", eps) if config.qk_norm else None
        self.k_norm = tensors.norm(f"{attn}.k_norm", eps) if config.qk_norm else None
        self.out = tensors.linear(f"{attn}.o_proj", bias=config.attention_out_bias)
        self.mlp_norm = tensors.norm(f"{name}.post_attention_layernorm", eps)
        self.gate_up = tensors.linear(f"{mlp}.gate_proj", f"{mlp}.up_proj", bias=config.mlp_bias)
        self.down = tensors.linear(f"{mlp}.down_proj", bias=config.mlp_bias)

    @jax.jit  # Layers are alike, so this traces and lowers one of them, not all.
    def __call__(
        self, x: Array, cache: LayerCache, positions: Array, rotation: rope.Rotation | None
    ) -> tuple[Array, LayerCache]:
        """Advances the residual stream `x` [B, W, hidden], and stores its keys and values."""
        config = self.config
        heads = self.qkv(self.attention_norm(x)).reshape(*positions.shape, -1, config.head_dim)
        q, k, v = jnp.split(heads, [config.num_heads, config.num_heads + config.num_kv_heads], 2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = rotation.apply(q), rotation.apply(k)
        cache = attention.write(cache, k, v, positions)
        x += _summed(self.out(attention.attend(q, cache, positions)), self.shares)
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x)), 2, axis=-1)
        return x + _summed(self.down(jax.nn.silu(gate) * up), self.shares), cache


class Transformer(nnx.Module):
    """A `LanguageModel`, over a cache that the caller owns.

    Layers are unrolled: a scan over stacked weights would copy each layer's weights on a CPU.
    They are built through `each`, which may be a thread pool's `map`.

    With several `shares`, `tensors` gives one device's share of the heads, the feed-forward width
    and the vocabulary. The model then runs under `jax.shard_map`, and so do its cache and logits.
    """

    def __init__(
        self,
        config: ModelConfig,
        tensors: Tensors,
        each: Callable[..., Iterable[Layer]] = map,
        *,
        shares: int = 1,
    ) -> None:
        self.config, self.shares = config, shares
        self.embedding = tensors.linear("model.embed_tokens")
        layers = each(lambda i: Layer(config, i, tensors, shares), range(config.num_layers))
        self.layers = nnx.List(layers)
        self.norm = tensors.norm("model.norm", config.norm_eps)
        self.head = None if config.tied_embeddings else tensors.linear("lm_head")

    def init_cache(self, batch: int, capacity: int) -> Cache:
        """An empty cache with room for `capacity` positions a row."""
        shape = batch, capacity, self.config.share(self.shares).num_kv_heads, self.config.head_dim
        return tuple(attention.init_cache(*shape, self.embedding.dtype) for _ in self.layers)

    def __call__(self, tokens: Array, start: Array, cache: Cache) -> tuple[Array, Cache]:
        """Runs `tokens` [B, W] at positions `start` [B] onward; returns states [B, W, hidden]."""
        streams, cache = self._streams(tokens, start, cache)
        return streams[-1], cache

    def with_features(
        self, tokens: Array, start: Array, cache: Cache, layers: Sequence[int]
    ) -> tuple[Array, Array, Cache]:
        """Between states and cache, the outputs of `layers` side by side. -1 is the embedding."""
        streams, cache = self._streams(tokens, start, cache)
        return streams[-1], jnp.concatenate([streams[i + 1] for i in layers], axis=-1), cache

    def logits(self, states: Array) -> Array:
        """[..., hidden] to [..., vocabulary] float32."""
        logits = (self.embedding if self.head is None else self.head)(self.norm(states))
        if self.config.vocab_size % self.shares == 0:
            return logits
        ids = Vocabulary(MODEL).first_id(logits.shape[-1]) + jnp.arange(logits.shape[-1])
        return jnp.where(ids < self.config.vocab_size, logits, -jnp.inf)

    def _streams(self, tokens: Array, start: Array, cache: Cache) -> tuple[list[Array], Cache]:
        positions = start[:, None] + jnp.arange(tokens.shape[1])
        rotation = rope.rotation(self.config, positions)
        streams, written = [self._embed(tokens)], []
        for layer, past, rotary in zip(self.layers, cache, self.config.rotary_layers, strict=True):
            x, present = layer(streams[-1], past, positions, rotation if rotary else None)
            streams.append(x)
            written.append(present)
        return streams, tuple(written)

    def _embed(self, tokens: Array) -> Array:
        if self.shares == 1:
            return self.embedding.embed(tokens)
        width = self.embedding.out_features
        own = tokens - Vocabulary(MODEL).first_id(width)
        held = ((own >= 0) & (own < width))[..., None]
        return _summed(jnp.where(held, self.embedding.embed(own), 0), self.shares)


def _summed(partial: Array, shares: int) -> Array:
    return partial if shares == 1 else jax.lax.psum(partial, MODEL)


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor that `Transformer` reads."""
    hidden, wide = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    products = {
        "self_attn.q_proj": (queries, hidden, config.qkv_bias),
        "self_attn.k_proj": (keys, hidden, config.qkv_bias),
        "self_attn.v_proj": (keys, hidden, config.qkv_bias),
        "self_attn.o_proj": (hidden, queries, config.attention_out_bias),
        "mlp.gate_proj": (wide, hidden, config.mlp_bias),
        "mlp.up_proj": (wide, hidden, config.mlp_bias),
        "mlp.down_proj": (hidden, wide, config.mlp_bias),
    }
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        **{f"self_attn.{x}_norm.weight": (config.head_dim,) for x in "qk" if config.qk_norm},
        **{f"{name}.weight": (out, in_) for name, (out, in_, _) in products.items()},
        **{f"{name}.bias": (out,) for name, (out, _, bias) in products.items() if bias},
    }
    tables = ["model.embed_tokens"] + ([] if config.tied_embeddings else ["lm_head"])
    return {
        **{f"{name}.weight": (config.vocab_size, hidden) for name in tables},
        **{f"model.layers.{i}.{k}": v for i in range(config.num_layers) for k, v in layer.items()},
        "model.norm.weight": (hidden,),
    }
