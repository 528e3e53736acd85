"""A target and its drafter: opened and checked at once, and loaded when first needed."""

import datetime
import functools
import os
import platform
from typing import Literal, get_args

import jax
import jax.numpy as jnp

from meridian_jax import provenance
from meridian_jax.decoding.drafter_source import DraftModel, Source, open_drafter
from meridian_jax.decoding.sampling import Sampling
from meridian_jax.decoding.state import Weights
from meridian_jax.drafters import Drafter
from meridian_jax.errors import check_choice, naming
from meridian_jax.mesh import MODEL, MeshLike, make_mesh, replicated
from meridian_jax.models import Checkpoint, Tokenizer, Transformer
from meridian_jax.scheduler import SpeculationConfig
from meridian_jax.version import __version__

DTypeName = Literal["bfloat16", "float32"]

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Measured, on a CPU alone: see docs/performance.md.
DEFAULT_CPU_DRAFTER = f"ngram+{DEFAULT_DRAFTER}:int8"
DEFAULT_PAIR_CPU_DEPTH = 1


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
            model = DEFAULT_CPU_DRAFTER if jax.default_backend() == "cpu" else DEFAULT_DRAFTER
            drafter = model if self.checkpoint.name == DEFAULT_TARGET else "ngram"
        self._drafter = open_drafter(drafter)
        self._draft_files = (
            self._drafter.checkpoint if isinstance(self._drafter, DraftModel) else None
        )
        self.tokenizer = Tokenizer(self.checkpoint)
        if self._draft_files is not None:
            Tokenizer(self._draft_files).check_same_as(self.tokenizer)

    @property
    def drafter_name(self) -> str:
        """As `--drafter` spells it, or the name of a drafter of your own."""
        return "none" if self._drafter is None else self._drafter.name

    @property
    def has_drafter(self) -> bool:
        """False if this can only decode plainly."""
        return self._drafter is not None

    @property
    def deterministic(self) -> bool:
        """Whether the text alone decides the drafts."""
        return self._drafter is not None and self._drafter.deterministic

    def default_config(self, policy: object = None) -> SpeculationConfig:
        """The scheduler's defaults, with a measured baseline for a policy that cannot find one."""
        names = self.checkpoint.name, self._draft_files and self._draft_files.name
        default_pair = names == (DEFAULT_TARGET, DEFAULT_DRAFTER)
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
            draft_revision=getattr(self._draft_files or self._drafter, "revision", None),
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

    def check_weights(self) -> None:
        """Downloads both models' weights, and checks their headers."""
        for files in filter(None, (self._draft_files, self.checkpoint)):
            files.check_weights()

    def weights(self, *, drafting: bool = True) -> Weights:
        """Loads what has not been loaded, after checking the files of both."""
        if not drafting:
            return Weights(self._target)
        self.check_weights()
        return Weights(self._target, self._loaded_drafter)

    @functools.cached_property
    def _target(self) -> Transformer:
        return self.checkpoint.load(self.dtype, self.mesh)

    @functools.cached_property
    def _loaded_drafter(self) -> Drafter | None:
        """Whole on every device: its passes are too small to repay talking between them."""
        drafter = self._drafter
        if isinstance(drafter, DraftModel):
            files, int8 = drafter.checkpoint, drafter.int8
            shared = files == self.checkpoint and self.mesh is None and not int8
            drafter = drafter.around(self._target if shared else files.load(self.dtype, int8=int8))
        return drafter if self.mesh is None else replicated(drafter, self.mesh)
