"""The one shape that every kernel here has: a fold over the vocabulary, lane by lane.

A lane sees its share of a row's tokens in rising order, and keeps a few running values. No lane
talks to another, so a fold is plain elementwise `jax.numpy` that any back end can run. The caller
merges the lanes, of which there are far fewer than tokens.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from jax import Array

Lanes: TypeAlias = tuple[Array, ...]


class Fold(NamedTuple):
    """What to compute.

    Attributes:
      start: each running value at first, as a 32-bit NumPy scalar.
      step: `step(running, ids, logits, scalars)` gives the next running values. `logits` has a
        float32 piece of each matrix, with -inf for an id that is not this lane's to read.
    """

    start: Sequence[np.number]
    step: Callable[[Lanes, Array, Lanes, Lanes], Lanes]


class Runner(Protocol):
    """A back end."""

    def __call__(
        self, fold: Fold, matrices: Lanes, scalars: Lanes, rows: Lanes | None = None
    ) -> Lanes:
        """Runs `fold` R times, and returns each running value as [R, lanes].

        Args:
          fold: what to compute.
          matrices: each [any, V], float32 or bfloat16.
          scalars: each [R], of 32 bits.
          rows: for each matrix, [R] int32: which row each run reads. By default, run r reads row r.
        """


def split_refs(refs: Sequence[Any], *inputs: Lanes) -> list[Sequence[Any]]:
    """A kernel's references, as one group for each of `inputs` and then the results."""
    edges = [0, *itertools.accumulate(map(len, inputs)), len(refs)]
    return [refs[start:end] for start, end in itertools.pairwise(edges)]
