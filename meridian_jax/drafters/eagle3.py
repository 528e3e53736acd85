"""EAGLE-3: one layer that pairs each position's state with the token after it.

States come from the target's features for the text, and from the layer itself for drafts.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from meridian_jax.drafters.chain import draw_chain
from meridian_jax.drafters.deepspec_config import DeepSpecConfig
from meridian_jax.drafters.deepspec_layer import DraftLayer
from meridian_jax.drafters.protocol import Block, Context, Proposal
from meridian_jax.models import attention, rope
from meridian_jax.models.attention import LayerCache
from meridian_jax.models.transformer import Tensors


class Eagle3(nnx.Module):
    """The network."""

    def __init__(self, config: DeepSpecConfig, tensors: Tensors) -> None:
        self.config, eps = config, config.layers.norm_eps
        self.embedding, self.fuse = tensors.linear("embed_tokens"), tensors.linear("fc")
        self.state_norm = tensors.norm("layers.0.hidden_norm", eps)
        self.layer = DraftLayer(config.layers, 0, tensors)
        self.norm, self.head = tensors.norm("norm", eps), tensors.linear("lm_head")

    def __call__(
        self, states: Array, following: Array, positions: Array, cache: LayerCache
    ) -> tuple[Array, LayerCache]:
        """From `states` [B, W, hidden] and the tokens `following` them, those tokens' states."""
        layer, rotation = self.layer, rope.rotation(self.config.layers, positions)
        embedded = layer.attention_norm(self.embedding.embed(following))
        read = jnp.concatenate([embedded, self.state_norm(states)], axis=-1)
        cache = attention.write(cache, *layer.keys_and_values(read, rotation), positions)
        attended = attention.attend(layer.queries(read, rotation), cache, positions)
        return layer.finish(states, attended), cache


class Eagle3State(NamedTuple):
    """What it has read."""

    cache: LayerCache
    last: Array  # [B, hidden], the newest state, which waits for the token after it


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Eagle3Drafter:
    """It pays for each draft, and stops when the policy says so."""

    network: Eagle3
    name: str = jax.tree.static()
    deterministic: ClassVar[bool] = False

    @property
    def feature_layers(self) -> tuple[int, ...]:
        """The target's layers that it reads."""
        return self.network.config.feature_layers

    def init(self, batch: int, capacity: int) -> Eagle3State:
        """An empty cache."""
        config, dtype = self.network.config.layers, self.network.embedding.dtype
        cache = attention.init_cache(batch, capacity, config.num_kv_heads, config.head_dim, dtype)
        return Eagle3State(cache, jnp.zeros((batch, config.hidden_size)))

    def propose(self, state: Eagle3State, context: Context) -> tuple[Eagle3State, Proposal]:
        """Its confidence is its largest probability."""
        network, start = self.network, jnp.maximum(context.length[:, None] - 2, 0)

        def predict(
            before: Eagle3State, previous: Array, index: Array
        ) -> tuple[Eagle3State, Array, None]:
            x, cache = network(before.last[:, None], previous[:, None], start + index, before.cache)
            return Eagle3State(cache, x[:, 0]), network.head(network.norm(x[:, 0])), None

        after, proposal = draw_chain(context, predict, state)
        return Eagle3State(after.cache, state.last), proposal

    def commit(self, state: Eagle3State, block: Block) -> Eagle3State:
        """Replaces the drafted entries. With one layer, keys and values need no attention."""
        assert block.features is not None
        states = jnp.concatenate([state.last[:, None], self.network.fuse(block.features)], axis=1)
        # The first token of a text follows nothing. Past the capacity, its entry is dropped.
        positions = jnp.where(block.positions > 0, block.positions - 1, state.cache.keys.shape[2])
        _, cache = self.network(states[:, :-1], block.tokens, positions, state.cache)
        return Eagle3State(cache, states[jnp.arange(len(states)), block.count])
