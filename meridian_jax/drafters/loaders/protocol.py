"""What decoding asks of a drafter before its weights are read."""

from typing import Any, NamedTuple, Protocol

from meridian_jax.drafters.protocol import Drafter
from meridian_jax.models import Checkpoint, LanguageModel, Tokenizer
from meridian_jax.ops import WeightFormat


class LoadingTarget(NamedTuple):
    """The target model that a drafter is loaded for.

    Attributes:
      checkpoint: The target's files and architecture.
      format: How the target's weights are stored. The drafter takes its dtype.
      sharded: Whether the target is sharded over a mesh, so a drafter cannot reuse its weights.
    """

    checkpoint: Checkpoint
    format: WeightFormat
    sharded: bool = False


class DrafterMemory(NamedTuple):
    """The device memory that a drafter adds to the target's.

    Attributes:
      weight_bytes: The size of the weights that the drafter does not share with the target.
      cache_width: The number of values that the drafter's KV cache holds per token.
    """

    weight_bytes: float
    cache_width: int


class DrafterLoader(Protocol):
    """Describes a drafter, checks it against a target, and loads it.

    The methods are listed from the cheapest to the costliest, and are called in that order, so that
    a mistake is reported before a long download. A loader may also have a method
    `adapted_to(target, tokenizer)`, which returns the loader to use with that target's tokenizer.
    If it has `shares_weights(target)` and that is False, `load` may be given only a model's shapes.
    """

    @property
    def name(self) -> str:
        """The value of `--drafter` that opens the same drafter again."""

    @property
    def checkpoint(self) -> Any:
        """The drafter's opened `Files`, which also have a `config`; None if it has no files."""

    @property
    def revision(self) -> str | None:
        """The hub commit of the drafter's checkpoint, if it is known."""

    @property
    def deterministic(self) -> bool:
        """The `Drafter.deterministic` of the drafter that `load` will return."""

    @property
    def block_size(self) -> int | None:
        """The most draft tokens per cycle, for a `BlockDrafter`; otherwise None."""

    @property
    def trained_thinking(self) -> str | None:
        """`on`, `off` or `mixed`, if the checkpoint records the thinking mode of its training."""

    def check_fits(self, target: Checkpoint, tokenizer: Tokenizer) -> None:
        """Raises an InputError if the configs or tokenizers show it was made for another target."""

    def memory(self, target: LoadingTarget) -> DrafterMemory:
        """Returns the memory that the loaded drafter will need, from its config alone."""

    def check_weights(self, target: Checkpoint) -> None:
        """Downloads the weights, and raises an InputError if they fit neither config nor target."""

    def shapes(self, target: LoadingTarget) -> Drafter | None:
        """Returns what `load` would, with a `jax.ShapeDtypeStruct` for each array it would read."""

    def load(self, target: LoadingTarget, model: LanguageModel) -> Drafter | None:
        """Reads the weights onto the default device. It may reuse those of the target `model`."""
