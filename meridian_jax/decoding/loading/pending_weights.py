"""Weights that may still be loading, so that programs can compile from their shapes meanwhile."""

import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class PendingWeights(NamedTuple):
    """Weights that another thread may still be loading.

    Attributes:
      shapes: The weights' pytree to compile for. Until they load, each of its leaves is a
        `jax.ShapeDtypeStruct`.
      wait: A function that blocks until the weights have loaded, and returns them.
    """

    shapes: Any
    wait: Callable[[], Any]

    @classmethod
    def of(cls, weights: Any) -> "PendingWeights":
        """Wraps loaded weights as `PendingWeights`, unless the argument already is one."""
        return weights if isinstance(weights, cls) else cls(weights, lambda: weights)


class Once(Generic[T]):
    """A value that is loaded when first asked for, and only once however many threads ask."""

    def __init__(self) -> None:
        self._lock, self._values = threading.Lock(), list[T]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, (), {"_values": self._values}  # A copy needs a lock of its own.

    @property
    def is_loaded(self) -> bool:
        """True once a call of `get` has returned."""
        return bool(self._values)

    def get(self, load: Callable[[], T]) -> T:
        """Returns the value, which the first caller's `load` makes."""
        with self._lock:
            if not self._values:
                self._values.append(load())
            return self._values[0]
