"""DSpark and DFlash: one pass over a block of masks, beside the target's features, drafts it all.

S is the block size, and F the width of the features.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from meridian_jax.drafters.chain import draw_chain
from meridian_jax.drafters.deepspec_config import DeepSpecConfig
from meridian_jax.drafters.deepspec_layer import DraftLayer
from meridian_jax.drafters.protocol import Block, Context, Proposal
from meridian_jax.models import attention, rope
from meridian_jax.models.transformer import Cache, Tensors

_SPARE = 512  # A whole span of attention, which reads only those that are filled.

# Given a layer's index and the blocks' queries, keys and values, it returns what they find.
Attend: TypeAlias = Callable[[int, Array, Array, Array], Array]


class DSpark(nnx.Module):
    """The network that training and decoding share. They differ only in how they attend."""

    def __init__(self, config: DeepSpecConfig, tensors: Tensors) -> None:
        assert config.block_size is not None
        self.config, self.block_size, eps = config, config.block_size, config.layers.norm_eps
        markov, confident = config.markov_rank > 0, config.confidence_head
        self.embedding = tensors.linear("embed_tokens")
        self.fuse, self.fused_norm = tensors.linear("fc"), tensors.norm("hidden_norm", eps)
        self.layers = nnx.List(
            DraftLayer(config.layers, index, tensors) for index in range(config.layers.num_layers)
        )
        self.norm, self.head = tensors.norm("norm", eps), tensors.linear("lm_head")
        self.markov_in = tensors.linear("markov_head.markov_w1") if markov else None
        self.markov_out = tensors.linear("markov_head.markov_w2") if markov else None
        self.confidence = tensors.linear("confidence_head.proj", bias=True) if confident else None

    def context(self, features: Array, positions: Array) -> list[tuple[Array, Array]]:
        """Each layer's keys and values for `features` [B, W, F] at `positions` [B, W]."""
        fused = self.fused_norm(self.fuse(features))
        rotation = rope.rotation(self.config.layers, positions)
        return [layer.keys_and_values(fused, rotation) for layer in self.layers]

    def blocks(self, anchors: Array, starts: Array, attend: Attend) -> Array:
        """The states [B, A, S, hidden] of blocks that open with `anchors` at `starts` [B, A]."""
        offsets, flat = jnp.arange(self.block_size), (len(anchors), -1)
        tokens = jnp.where(offsets == 0, anchors[..., None], self.config.mask_token_id)
        rotation = rope.rotation(self.config.layers, (starts[..., None] + offsets).reshape(flat))
        x = self.embedding.embed(tokens.reshape(flat))
        for index, layer in enumerate(self.layers):
            read = layer.attention_norm(x)
            heads = layer.queries(read, rotation), *layer.keys_and_values(read, rotation)
            x = layer.finish(x, attend(index, *heads))
        return self.norm(x).reshape(*tokens.shape, -1)

    def follow(self, states: Array, logits: Array, previous: Array) -> tuple[Array, Array | None]:
        """Adds what the `previous` token says to the head's `logits`; and a confidence's logit."""
        if self.markov_in is not None and self.markov_out is not None:
            code = self.markov_in.embed(previous)
            logits += self.markov_out(code)
            if self.config.confidence_reads_markov:
                states = jnp.concatenate([states, code], axis=-1)
        return logits, None if self.confidence is None else self.confidence(states)[..., 0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DSparkDrafter:
    """Its state is a cache of the features' keys and values. It costs the same at any depth."""

    network: DSpark
    name: str = jax.tree.static()
    deterministic: ClassVar[bool] = False

    @property
    def feature_layers(self) -> tuple[int, ...]:
        """The target's layers that it reads."""
        return self.network.config.feature_layers

    @property
    def block_size(self) -> int:
        """The most that it can draft."""
        return self.network.block_size

    def init(self, batch: int, capacity: int) -> Cache:
        """An empty cache, with room for a block after the longest text."""
        config, dtype = self.network.config.layers, self.network.embedding.dtype
        shape = batch, capacity + _SPARE, config.num_kv_heads, config.head_dim
        return tuple(attention.init_cache(*shape, dtype) for _ in self.network.layers)

    def propose(self, state: Cache, context: Context) -> tuple[Cache, Proposal]:
        """Without a confidence head, its confidence is its largest probability."""
        network, start, caches = self.network, context.length[:, None] - 1, list(state)
        positions = start + jnp.arange(self.block_size)

        def attend(index: int, queries: Array, keys: Array, values: Array) -> Array:
            # The block borrows the places after the context, which the next commit overwrites.
            caches[index] = attention.write(caches[index], keys, values, positions)
            return attention.attend(queries, caches[index], positions[:, -1:] + 0 * positions)

        states = network.blocks(context.anchor[:, None], start, attend)[:, 0, : context.max_depth]
        heads = network.head(states)
        calibration = jnp.float32(network.config.calibration or [(1, 0)] * self.block_size)

        def predict(_: None, previous: Array, index: Array) -> tuple[None, Array, Array | None]:
            logits, odds = network.follow(states[:, index], heads[:, index], previous)
            slope, offset = calibration[index]
            return None, logits, None if odds is None else jax.nn.sigmoid(slope * odds + offset)

        return tuple(caches), draw_chain(context, predict, None, at_least=states.shape[1])[1]

    def commit(self, state: Cache, block: Block) -> Cache:
        """Stores every position's features. Those of rejected drafts are overwritten unread."""
        assert block.features is not None
        context = self.network.context(block.features, block.positions)
        return tuple(
            attention.write(cache, *heads, block.positions)
            for cache, heads in zip(state, context, strict=True)
        )
