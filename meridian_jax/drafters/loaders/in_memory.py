"""The loader of a drafter that has no checkpoint: `none`, `ngram`, or a user's own object."""

import dataclasses
from typing import ClassVar

import jax

from meridian_jax.drafters.loaders.protocol import DrafterMemory, LoadingTarget
from meridian_jax.drafters.networks.config import check_feature_layers
from meridian_jax.drafters.protocol import Drafter, block_size, feature_layers
from meridian_jax.errors import InputError
from meridian_jax.models import Checkpoint, LanguageModel, Tokenizer


@dataclasses.dataclass(frozen=True)
class InMemoryLoader:
    """A `DrafterLoader` that hands over the `drafter` it was given, or None for plain decoding."""

    drafter: Drafter | None
    checkpoint: ClassVar[None] = None
    trained_thinking: ClassVar[None] = None

    def __post_init__(self) -> None:
        if self.drafter is None:
            return
        if not isinstance(self.drafter, Drafter):
            raise InputError(
                f"{self.drafter!r} is not a drafter: it needs name, deterministic, init, propose "
                "and commit; or, to run in plain Python, name and draft"
            )
        if jax.tree_util.all_leaves([self.drafter]):
            raise InputError(
                f"the drafter {self.name!r} must be a pytree: register its class with "
                "jax.tree_util.register_dataclass, or register_static if it has no weights"
            )

    @property
    def name(self) -> str:
        """The drafter's own name, or `none`."""
        return "none" if self.drafter is None else self.drafter.name

    @property
    def revision(self) -> str | None:
        """The drafter's `revision` attribute, which a user's drafter may set for provenance."""
        return getattr(self.drafter, "revision", None)

    @property
    def deterministic(self) -> bool:
        """True if there is a drafter and the text alone decides its draft tokens."""
        return self.drafter is not None and self.drafter.deterministic

    @property
    def block_size(self) -> int | None:
        """The most draft tokens per cycle, for a `BlockDrafter`; otherwise None."""
        return block_size(self.drafter)

    def check_fits(self, target: Checkpoint, tokenizer: Tokenizer) -> None:
        """Raises if the drafter reads the hidden states of a layer that the target lacks."""
        if layers := feature_layers(self.drafter):  # Unlike DeepSpec's, it may read the last.
            check_feature_layers("feature_layers", layers, target.config.num_layers + 1)

    def memory(self, target: LoadingTarget) -> DrafterMemory:
        """Returns zeros: any weights are already loaded, and the size of its state is unknown."""
        return DrafterMemory(0, 0)

    def check_weights(self, target: Checkpoint) -> None:
        """Does nothing, since there are no files to download or check."""

    def shares_weights(self, target: LoadingTarget) -> bool:
        """Returns False, since `load` takes nothing from the target."""
        return False

    def shapes(self, target: LoadingTarget) -> Drafter | None:
        """Returns the drafter itself, whose real arrays serve as their own shapes."""
        return self.drafter

    def load(self, target: LoadingTarget, model: LanguageModel) -> Drafter | None:
        """Returns the drafter itself."""
        return self.drafter
