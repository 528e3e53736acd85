"""Temperature, top-k and top-p. Target and drafter both pass through here, and nowhere else."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from meridian_jax.errors import InputError, check_int, check_number

# Settings of generation_config.json that Meridian does not apply, with their neutral values.
_NOT_APPLIED: Mapping[str, object] = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The distribution to decode from. Temperature 0 is greedy; top-k 0 and top-p 1 are off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 1_000_000)
        check_int("top_k", self.top_k, 0, 2**31 - 1)
        check_number("top_p", self.top_p, 0, 1)
        if self.top_p == 0:
            raise InputError("top_p must be above 0; for greedy decoding, use temperature 0")

    @classmethod
    def from_hf(cls, generation: Mapping[str, Any]) -> Self:
        """A checkpoint's defaults. Warns by name of any that Meridian does not apply."""
        given = {key: value for key, value in generation.items() if value is not None}
        for key, neutral in _NOT_APPLIED.items():
            if given.get(key, neutral) != neutral:
                message = f"the checkpoint suggests {key} = {given[key]!r}, which is not applied"
                warnings.warn(message, stacklevel=2)
        temperature = given.get("temperature", 1.0) if given.get("do_sample") else 0.0
        return cls(temperature, given.get("top_k", 0), given.get("top_p", 1.0))

    def sampler(self) -> "Sampler":
        """These settings as arrays, with None for a stage that is off."""
        if self.temperature == 0:
            return Sampler(None, None, None)
        return Sampler(
            np.float32(max(self.temperature, 1e-30)),
            np.float32(self.top_k) if self.top_k else None,
            np.float32(self.top_p) if self.top_p < 1 else None,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Scalars, so that a new value compiles nothing. Only turning a stage on or off does."""

    temperature: ArrayLike | None
    top_k: ArrayLike | None
    top_p: ArrayLike | None

    @property
    def greedy(self) -> bool:
        """Whether the most likely token is always taken."""
        return self.temperature is None

    def __call__(self, logits: Array) -> Array:
        """Applies temperature, then top-k, then top-p, to [..., V]. Ties are kept together.

        A row that is no distribution comes out uniform, so that it spreads no NaN.
        """
        logits = logits.astype(jnp.float32)
        peak = logits.max(axis=-1, keepdims=True)
        logits = jnp.where(is_distribution(logits)[..., None], logits - peak, 0)
        if self.temperature is not None:
            logits /= self.temperature
        if self.top_k is not None:
            logits = _keep_largest(logits, jnp.ones_like(logits), self.top_k)
        if self.top_p is not None:
            logits = _keep_largest(logits, jax.nn.softmax(logits), self.top_p)
        return logits


def is_distribution(logits: Array) -> Array:
    """False for each row of [..., V] that holds NaN or +inf, or is all -inf."""
    return (logits < jnp.inf).all(axis=-1) & (logits > -jnp.inf).any(axis=-1)


def _keep_largest(logits: Array, weights: Array, needed: ArrayLike) -> Array:
    """Masks all but the fewest largest `logits` whose `weights` add up to `needed`.

    The logits are at most 0, so the bits of their magnitudes order them. The cut is found one
    bit at a time, which needs no sort.
    """
    rank = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def refine(step: Array, cut: Array) -> Array:
        wider = cut | (1 << 30 >> step)
        enough = jnp.where(rank < wider, weights, 0).sum(axis=-1, keepdims=True) >= needed
        return jnp.where(enough, cut, wider)

    cut = jax.lax.fori_loop(0, 31, refine, jnp.zeros_like(rank[..., :1]))
    return jnp.where(rank <= cut, logits, -jnp.inf)
