"""What decoding needs of a model."""

from typing import Any, Protocol

from jax import Array


class LanguageModel(Protocol):
    """A pytree of weights. Every leaf of its cache leads with the batch axis.

    For a drafter that reads features, it also needs `Transformer.with_features`.
    """

    def init_cache(self, batch: int, capacity: int) -> Any:
        """An empty cache with room for `capacity` positions a row."""

    def __call__(self, tokens: Array, start: Array, cache: Any) -> tuple[Array, Any]:
        """Runs `tokens` [B, W] at positions `start` [B] onward; returns states [B, W, ...].

        Whatever the cache holds from `start` on is overwritten or masked, so rolling back is
        passing a smaller `start`. Positions past the capacity are not stored.
        """

    def logits(self, states: Array) -> Array:
        """The next token's logits for each state, [..., V] float32."""
