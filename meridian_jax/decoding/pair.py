"""A target and its drafter: opened and checked at once, and loaded when first needed."""

import datetime
import functools
import os
import platform
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp

from meridian_jax import provenance
from meridian_jax.decoding.sampling import Sampling
from meridian_jax.decoding.state import Weights
from meridian_jax.drafters import Drafter, ModelDrafter, NgramDrafter
from meridian_jax.errors import InputError, check_choice, naming
from meridian_jax.mesh import MODEL, MeshLike, make_mesh, replicated
from meridian_jax.models import Checkpoint, Tokenizer, Transformer
from meridian_jax.scheduler import SpeculationConfig
from meridian_jax.version import __version__

Source: TypeAlias = str | os.PathLike[str]
DTypeName = Literal["bfloat16", "float32"]

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PAIR_CPU_DEPTH = 1  # Measured: see docs/performance.md.


class ModelPair:
    """Takes the arguments of `Decoder`."""

    def __init__(
        self,
        target: Source,
        drafter: Source | Drafter | None,
        dtype: DTypeName,
        mesh: MeshLike | None = None,
    ) -> None:
        dtype_name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
        check_choice("dtype", dtype_name, get_args(DTypeName))
        self.dtype = jnp.dtype(dtype_name)
        self.mesh = None if mesh is None else make_mesh(mesh)
        self.checkpoint = Checkpoint.open(target)
        if self.mesh is not None:
            with naming(f"the mesh does not fit {self.checkpoint.name}"):
                self.checkpoint.config.share(self.mesh.shape[MODEL])
        with naming(f"{self.checkpoint.name}: generation_config.json"):
            self.sampling = Sampling.from_hf(self.checkpoint.generation)
        if drafter == "auto":
            drafter = DEFAULT_DRAFTER if self.checkpoint.name == DEFAULT_TARGET else "ngram"
        self._drafter = _open_drafter(drafter)
        self.tokenizer = Tokenizer(self.checkpoint)
        if isinstance(self._drafter, Checkpoint):
            Tokenizer(self._drafter).check_same_as(self.tokenizer)

    @property
    def drafter_name(self) -> str:
        """`none`, `ngram`, a hub id, a folder, or the name of a drafter of your own."""
        return "none" if self._drafter is None else self._drafter.name

    @property
    def has_drafter(self) -> bool:
        """False if this can only decode plainly."""
        return self._drafter is not None

    @property
    def deterministic(self) -> bool:
        """Whether the text alone decides the drafts."""
        return isinstance(self._drafter, Drafter) and self._drafter.deterministic

    def default_config(self, policy: object = None) -> SpeculationConfig:
        """The scheduler's defaults, with a measured baseline for a policy that cannot find one."""
        default_pair = (self.checkpoint.name, self.drafter_name) == (
            DEFAULT_TARGET,
            DEFAULT_DRAFTER,
        )
        if default_pair and jax.default_backend() == "cpu" and policy != "adaptive":
            return SpeculationConfig(baseline_proposal_len=DEFAULT_PAIR_CPU_DEPTH)
        return SpeculationConfig()

    def provenance(self, sampling: Sampling, rule: str, *, thinking: bool) -> provenance.Measured:
        """What a run of these checkpoints may claim."""
        return provenance.Measured(
            harness=f"meridian-jax {__version__}",
            draft_checkpoint=self.drafter_name,
            target_model=self.checkpoint.name,
            thinking_mode=thinking,
            recorded_on=datetime.date.today(),
            draft_revision=getattr(self._drafter, "revision", None),
            target_revision=self.checkpoint.revision,
            temperature=float(sampling.temperature),
            top_k=int(sampling.top_k),
            top_p=float(sampling.top_p),
            rule=rule,
            device=jax.devices()[0].device_kind,
        )

    def setup(self, *, strict: bool) -> dict[str, str]:
        """What costs depend on, beyond their provenance."""
        mesh = (1, 1) if self.mesh is None else self.mesh.shape.values()
        return {
            "dtype": self.dtype.name,
            "jax": jax.__version__,
            "host": f"{platform.machine()}, {os.cpu_count()} cores",
            "mesh": "x".join(map(str, mesh)),
            "passes": "strict" if strict else "by depth",
        }

    def weights(self, *, drafting: bool = True) -> Weights:
        """Loads what has not been loaded, after checking the files of both."""
        if not drafting:
            return Weights(self._target)
        if isinstance(self._drafter, Checkpoint):
            self._drafter.check_weights()
        return Weights(self._target, self._loaded_drafter)

    @functools.cached_property
    def _target(self) -> Transformer:
        return self.checkpoint.load(self.dtype, self.mesh)

    @functools.cached_property
    def _loaded_drafter(self) -> Drafter | None:
        """Whole on every device: its passes are too small to repay talking between them."""
        drafter = self._drafter
        if isinstance(drafter, Checkpoint):
            shared = drafter == self.checkpoint and self.mesh is None
            drafter = ModelDrafter(
                self._target if shared else drafter.load(self.dtype), drafter.name
            )
        return drafter if self.mesh is None else replicated(drafter, self.mesh)


def _open_drafter(drafter: Source | Drafter | None) -> Checkpoint | Drafter | None:
    if drafter is None or drafter == "none":
        return None
    if drafter == "ngram":
        return NgramDrafter()
    if isinstance(drafter, str | os.PathLike):
        with naming("the drafter must be none, ngram or a checkpoint"):
            return Checkpoint.open(drafter)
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
