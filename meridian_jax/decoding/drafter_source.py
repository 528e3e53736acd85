"""What `--drafter` names: `none`, `ngram`, or `[ngram+]CHECKPOINT[:int8]`."""

import dataclasses
import os
from pathlib import Path
from typing import ClassVar

import jax

from meridian_jax import memory
from meridian_jax.drafters import Drafter, HybridDrafter, ModelDrafter, NgramDrafter
from meridian_jax.drafters.deepspec import DeepSpecCheckpoint
from meridian_jax.drafters.deepspec_config import is_deepspec
from meridian_jax.errors import InputError, naming
from meridian_jax.files import PathLike
from meridian_jax.models import Checkpoint, LanguageModel, ModelConfig
from meridian_jax.models.files import CONFIG, Files
from meridian_jax.models.transformer import tensor_shapes

_LOOKUP_FIRST, _INT8 = "ngram+", ":int8"


@dataclasses.dataclass(frozen=True)
class DraftModel:
    """A checkpoint that is to draft, before its weights are read."""

    checkpoint: Checkpoint | DeepSpecCheckpoint
    lookup_first: bool = False
    int8: bool = False
    deterministic: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.lookup_first and isinstance(self.checkpoint, DeepSpecCheckpoint):
            raise InputError(f"{_LOOKUP_FIRST} is not implemented for DeepSpec's drafters")

    @property
    def name(self) -> str:
        """It opens the same drafter again."""
        return _LOOKUP_FIRST * self.lookup_first + self.checkpoint.name + _INT8 * self.int8

    @property
    def block_size(self) -> int | None:
        """As the drafter's will be."""
        return getattr(self.checkpoint.config, "block_size", None)

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers in its weights, and in its cache for each token."""
        if isinstance(config := self.checkpoint.config, ModelConfig):
            return memory.count(tensor_shapes(config)), config.cache_width
        return memory.count(config.tensor_shapes()), config.layers.cache_width

    def around(self, model: LanguageModel) -> Drafter:
        """The drafter, given a language model's weights."""
        drafter = ModelDrafter(model, self.checkpoint.name + _INT8 * self.int8)
        return HybridDrafter(drafter) if self.lookup_first else drafter


def open_drafter(drafter: PathLike | Drafter | None) -> DraftModel | Drafter | None:
    """Checks a drafter, or opens the one that is named. It reads no weights."""
    if drafter is None or drafter == "none":
        return None
    if drafter == "ngram":
        return NgramDrafter()
    if isinstance(drafter, str | os.PathLike):
        return _open_model(drafter)
    if not isinstance(drafter, Drafter):
        raise InputError(
            f"{drafter!r} is no drafter: it needs name, deterministic, init, propose and commit"
        )
    if jax.tree_util.all_leaves([drafter]):
        raise InputError(
            f"the drafter {drafter.name!r} must be a pytree: register its class with "
            "jax.tree_util.register_dataclass, or register_static if it has no weights"
        )
    return drafter


def _open_model(source: PathLike) -> DraftModel:
    forms = False, False
    if isinstance(source, str) and not Path(source).expanduser().is_dir():  # Whatever it is called.
        forms = source.startswith(_LOOKUP_FIRST), source.endswith(_INT8)
        source = source.removeprefix(_LOOKUP_FIRST).removesuffix(_INT8)
    with naming("the drafter must be none, ngram or [ngram+]CHECKPOINT[:int8]"):
        files = Files.find(source)
        raw = files.json(CONFIG)
    return DraftModel((DeepSpecCheckpoint if is_deepspec(raw) else Checkpoint).open(files), *forms)
