"""A target and its drafter: opened and checked at once, and loaded when first needed."""

import copy
import datetime
import functools
import os
import platform
import warnings
from typing import Literal, Self, get_args

import jax
import jax.numpy as jnp

from meridian_jax import memory, provenance
from meridian_jax.decoding.drafter_source import DraftModel, open_drafter
from meridian_jax.decoding.sampling import Sampling
from meridian_jax.decoding.state import Weights
from meridian_jax.drafters import Drafter
from meridian_jax.drafters.deepspec import DeepSpecCheckpoint
from meridian_jax.drafters.deepspec_config import check_feature_layers
from meridian_jax.drafters.protocol import block_size, feature_layers
from meridian_jax.errors import check_choice, naming
from meridian_jax.files import PathLike
from meridian_jax.limits import MAX_DEPTH
from meridian_jax.mesh import MODEL, MeshLike, make_mesh, replicated, rows_a_group
from meridian_jax.models import Checkpoint, Tokenizer, Transformer
from meridian_jax.models.transformer import tensor_shapes
from meridian_jax.scheduler import SpeculationConfig
from meridian_jax.version import __version__

DTypeName = Literal["bfloat16", "float32"]

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Measured, on a CPU alone: see docs/performance.md.
DEFAULT_CPU_DRAFTER = f"ngram+{DEFAULT_DRAFTER}:int8"
DEFAULT_PAIR_CPU_DEPTH = 3


class ModelPair:
    """Takes the arguments of `Decoder`."""

    def __init__(
        self,
        target: PathLike,
        drafter: PathLike | Drafter | None,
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
        self._trained_thinking: str | None
        self.tokenizer = Tokenizer(self.checkpoint)
        self._take(drafter)

    def with_drafter(self, drafter: PathLike | Drafter | None) -> Self:
        """Another pair, which shares this one's target once that is loaded."""
        pair = copy.copy(self)
        vars(pair).pop("_loaded_drafter", None)
        pair._take(drafter)
        return pair

    @property
    def drafter_name(self) -> str:
        """As `--drafter` spells it, or the name of a drafter of your own."""
        return "none" if self._drafter is None else self._drafter.name

    @property
    def spans_hosts(self) -> bool:
        """Whether other processes hold some of its devices."""
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def has_drafter(self) -> bool:
        """False if this can only decode plainly."""
        return self._drafter is not None

    @property
    def deterministic(self) -> bool:
        """Whether the text alone decides the drafts."""
        return self._drafter is not None and self._drafter.deterministic

    @property
    def block_size(self) -> int | None:
        """The most that the drafter can draft, if it drafts a block at a time."""
        return block_size(self._drafter)

    def note_thinking(self, thinking: bool) -> None:
        """Warns, once, if the drafter was trained in the other mode alone."""
        mode, other = ("on", "off") if thinking else ("off", "on")
        if self._trained_thinking == other:
            self._trained_thinking = None
            warnings.warn(
                f"the drafter {self.drafter_name} was trained with thinking {other}, and this run "
                f"has it {mode}. Decoding stays lossless, but fewer drafts may stand",
                stacklevel=2,
            )

    def default_config(self, policy: object = None) -> SpeculationConfig:
        """The scheduler's defaults, with a measured baseline for a policy that cannot find one."""
        names = self.checkpoint.name, self._draft_files and self._draft_files.name
        default_pair = names == (DEFAULT_TARGET, DEFAULT_DRAFTER)
        if default_pair and jax.default_backend() == "cpu" and policy != "adaptive":
            return SpeculationConfig(baseline_proposal_len=DEFAULT_PAIR_CPU_DEPTH)
        most = min(self.block_size or MAX_DEPTH, SpeculationConfig.max_proposal_len)
        return SpeculationConfig(baseline_proposal_len=most, max_proposal_len=most)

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

    def check_memory(
        self, batch: int = 0, capacity: int = 0, *, drafting: bool = True, training: int = 0
    ) -> None:
        """Raises if the weights, a batch's caches and `training` bytes cannot fit together."""
        size, drafter = self.dtype.itemsize, self._drafter
        own = self.checkpoint.config.share(1 if self.mesh is None else self.mesh.shape[MODEL])
        needs, width = {"its weights": size * memory.count(tensor_shapes(own))}, own.cache_width
        if drafting and isinstance(drafter, DraftModel):
            weights, drafter_width = drafter.sizes
            weight_size = 0 if self._shares_weights else 1 if drafter.int8 else size
            needs["the drafter's"], width = weights * weight_size, width + drafter_width
        rows = batch and rows_a_group(self.mesh, batch)[0] + 1  # Prefill has a row of its own.
        needs[f"a batch of {batch} with room for {capacity} tokens"] = (
            rows * capacity * width * size
        )
        advice = "use a smaller model, batch_size or max_new_tokens, bfloat16, or a mesh"
        memory.check_fits(self.checkpoint.name, needs | {"training": training}, self.mesh, advice)

    def check_weights(self) -> None:
        """Downloads both models' weights, and checks their headers."""
        if isinstance(self._draft_files, DeepSpecCheckpoint):
            self._draft_files.check_weights_fit(self.checkpoint)
        elif self._draft_files is not None:
            self._draft_files.check_weights()
        self.checkpoint.check_weights()

    def weights(self, *, drafting: bool = True) -> Weights:
        """Loads what has not been loaded, after checking the files of both."""
        self.check_memory(drafting=drafting)
        if not drafting:
            return Weights(self._target)
        self.check_weights()
        return Weights(self._target, self._loaded_drafter)

    def _take(self, drafter: PathLike | Drafter | None) -> None:
        if drafter == "auto":
            model = DEFAULT_CPU_DRAFTER if jax.default_backend() == "cpu" else DEFAULT_DRAFTER
            drafter = model if self.checkpoint.name == DEFAULT_TARGET else "ngram"
        self._drafter = opened = open_drafter(drafter)
        self._draft_files = opened.checkpoint if isinstance(opened, DraftModel) else None
        self._trained_thinking = None
        if isinstance(self._draft_files, DeepSpecCheckpoint):
            self._draft_files.check_fits(self.checkpoint)
            self._trained_thinking = self._draft_files.config.thinking
        elif self._draft_files is not None:
            Tokenizer(self._draft_files).check_same_as(self.tokenizer)
        if layers := feature_layers(opened):
            check_feature_layers("feature_layers", layers, self.checkpoint.config.num_layers)

    @property
    def _shares_weights(self) -> bool:
        """Whether the target drafts for itself, as it is."""
        same = self._draft_files == self.checkpoint and self.mesh is None
        return same and isinstance(self._drafter, DraftModel) and not self._drafter.int8

    @functools.cached_property
    def _target(self) -> Transformer:
        return self.checkpoint.load(self.dtype, self.mesh)

    @functools.cached_property
    def _loaded_drafter(self) -> Drafter | None:
        """Whole on every device: its passes are too small to repay talking between them."""
        drafter = self._drafter
        if isinstance(drafter, DraftModel):
            files, int8 = drafter.checkpoint, drafter.int8
            if isinstance(files, DeepSpecCheckpoint):
                drafter = files.load(self.dtype, drafter.name, int8=int8)
            elif self._shares_weights:
                drafter = drafter.around(self._target)
            else:
                drafter = drafter.around(files.load(self.dtype, int8=int8))
        return drafter if self.mesh is None else replicated(drafter, self.mesh)
