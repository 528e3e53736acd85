"""A drafter that is a smaller model with the target's tokenizer."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import pallas_kernels
from meridian_jax.drafters.protocol import Block, Context, Proposal
from meridian_jax.models import LanguageModel

# After a full accept the drafter is two tokens behind. Two cost about what one does, since the
# weights are read once, so every pass takes two and one compiled pass serves every case.
_WIDTH = 2


class ModelState(NamedTuple):
    """The drafter's cache."""

    cache: Any
    read: Array  # [B] int32, how many positions of it hold the row's text


class _Drafting(NamedTuple):
    state: ModelState
    text: Array  # [B, T] int32, the context's tokens and the drafts so far
    drafted: Array  # [B] int32, drafts so far
    logits: Array  # [B, K, V]
    confidence: Array  # [B, K]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ModelDrafter:
    """Samples its drafts as the target would. While drafting is off, it does no work at all."""

    model: LanguageModel
    name: str = jax.tree.static()
    deterministic: ClassVar[bool] = False

    def init(self, batch: int, capacity: int) -> ModelState:
        """An empty cache."""
        return ModelState(self.model.init_cache(batch, capacity), jnp.zeros(batch, jnp.int32))

    def propose(self, state: ModelState, context: Context) -> tuple[ModelState, Proposal]:
        """Reads whatever it has missed, then drafts. Confidence is its largest probability."""
        batch = len(context.length)
        drafted = jnp.zeros(batch, jnp.int32)
        logits = jnp.zeros((batch, context.max_depth, context.vocab_size))
        done = jax.lax.while_loop(
            lambda drafting: (drafting.drafted < context.depth).any(),
            lambda drafting: self._advance(drafting, context),
            _Drafting(state, context.tokens, drafted, logits, jnp.zeros(logits.shape[:2])),
        )
        drafts = _take(done.text, context.length, context.max_depth)
        return done.state, Proposal(drafts, logits=done.logits, confidence=done.confidence)

    def commit(self, state: ModelState, block: Block) -> ModelState:
        """Reads a prompt at once. After a cycle, it only forgets the rejected drafts."""
        end = block.start + block.count
        if block.is_prompt:
            return ModelState(self.model(block.tokens, block.start, state.cache)[1], end)
        return ModelState(state.cache, jnp.minimum(state.read, end))

    def _advance(self, drafting: _Drafting, context: Context) -> _Drafting:
        """One pass. A row that reaches its newest token and wants another draft draws one."""
        (cache, read), text, drafted, logits, confidence = drafting
        rows, known = jnp.arange(len(text)), context.length + drafted
        start = jnp.maximum(jnp.minimum(read, known - _WIDTH), 0)
        states, cache = self.model(_take(text, start, _WIDTH), start, cache)
        read = jnp.minimum(start + _WIDTH, known)
        raw = self.model.logits(states[rows, read - 1 - start])
        token, drawn_from = context.draw(raw, drafted)
        draws = (read == known) & (drafted < context.depth)
        slot = (
            rows,
            jnp.where(draws, drafted, context.max_depth),
        )  # Past the end, a write is dropped.
        return _Drafting(
            ModelState(cache, read),
            text.at[rows, known].set(token, mode="drop"),
            drafted + draws,
            logits.at[slot].set(drawn_from, mode="drop"),
            confidence.at[slot].set(
                pallas_kernels.probe(raw, backend="xla").mode_mass, mode="drop"
            ),
        )


def _take(text: Array, start: Array, width: int) -> Array:
    return jnp.take_along_axis(text, start[:, None] + jnp.arange(width), axis=1, mode="clip")
