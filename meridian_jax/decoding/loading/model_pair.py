"""A target and its drafter, which are opened and checked at once but loaded when first needed."""

import copy
import dataclasses
import datetime
import os
import warnings
from platform import machine
from typing import Any, Self

import jax
import jax.numpy as jnp

from meridian_jax import defaults, provenance
from meridian_jax.decoding.core.state import Weights
from meridian_jax.decoding.loading import auto_drafter
from meridian_jax.decoding.loading.auto_drafter import DEFAULT_CPU_DRAFTER as DEFAULT_CPU_DRAFTER
from meridian_jax.decoding.loading.auto_drafter import DEFAULT_DRAFTER as DEFAULT_DRAFTER
from meridian_jax.decoding.loading.memory_needs import min_bytes
from meridian_jax.decoding.loading.pending_weights import Once, PendingWeights
from meridian_jax.decoding.loading.target import open_target
from meridian_jax.decoding.options import Options
from meridian_jax.decoding.sampling import Sampling
from meridian_jax.defaults import DTypeName as DTypeName
from meridian_jax.devices import memory
from meridian_jax.devices.mesh import MODEL, MeshLike, make_mesh, replicated
from meridian_jax.drafters import Drafter, HostDrafter
from meridian_jax.drafters.host import HostCallback
from meridian_jax.drafters.loaders import DrafterLoader, open_drafter
from meridian_jax.drafters.loaders.protocol import LoadingTarget
from meridian_jax.errors import InputError, error_context
from meridian_jax.limits import MAX_DEPTH
from meridian_jax.models import LanguageModel, Tokenizer, Transformer
from meridian_jax.models.hub.identity import (
    array_hashes,
    identify,
    model_configs,
    text_digests,
)
from meridian_jax.ops import Quantization, platform
from meridian_jax.provenance import Measured
from meridian_jax.scheduler import SpeculationConfig
from meridian_jax.utils.digests import digest_of
from meridian_jax.utils.files import PathLike
from meridian_jax.utils.waiting import waiting_for
from meridian_jax.version import __version__

DEFAULT_TARGET = defaults.TARGET
DEFAULT_PAIR_CPU_DEPTH = defaults.PAIR_CPU_DEPTH

_DRAFTER_USAGE = "lookup_first", "quantization"  # A loader may have these attributes.


class ModelPair:
    """A target and a drafter with their tokenizer. It loads their weights once, on demand.

    The constructor opens the configs and checks that the drafter and the mesh fit the target.

    Args:
      target: The target's hub id or folder, or a model.
      drafter: The drafter, in any form that `Decoder` accepts.
      dtype: The dtype of the weights and the KV caches, or `auto`.
      mesh: The device counts `(data, model)` or a `jax.sharding.Mesh`, or None for one device.
      quantization: `int8` or `int4` to quantize the target's weights, or None.
      tokenizer: The tokenizer of a `target` that is a model, as `Decoder` takes it.

    Attributes:
      checkpoint: The target's checkpoint.
      tokenizer: The target's tokenizer and chat template.
      sampling: The default sampling settings of the target's checkpoint.
      dtype: The dtype in use, with `auto` resolved.
      format: The dtype and quantization of the target's weights.
      mesh: The `jax.sharding.Mesh`, or None for one device.
    """

    def __init__(
        self,
        target: PathLike | LanguageModel,
        drafter: PathLike | Drafter | HostDrafter | None,
        dtype: defaults.DTypeChoice,
        mesh: MeshLike | None = None,
        quantization: Quantization | None = None,
        tokenizer: Any = None,
    ) -> None:
        self.mesh = None if mesh is None else make_mesh(mesh)
        self.checkpoint, self.format = open_target(
            target, tokenizer, dtype, quantization, self.mesh
        )
        self.dtype = jnp.dtype(self.format.dtype)
        if self.mesh is not None:
            with error_context(f"the mesh does not fit {self.checkpoint.name}"):
                self.checkpoint.config.shard(self.mesh.shape[MODEL])
        with error_context(f"{self.checkpoint.name}: generation_config.json"):
            self.sampling = Sampling.from_hf(self.checkpoint.generation)
        self._trained_thinking: str | None
        self._loading_target = LoadingTarget(self.checkpoint, self.format, self.mesh is not None)
        self.tokenizer = Tokenizer(self.checkpoint)
        self._target = Once[Transformer]()
        self._target_identity = identify(self.checkpoint)
        self._text_digests = text_digests(self.checkpoint)
        self._checks_digests = False
        self._set_drafter(drafter)

    def with_drafter(self, drafter: PathLike | Drafter | HostDrafter | None) -> Self:
        """Returns a new pair with another drafter. The two pairs share the target's weights."""
        pair = copy.copy(self)
        pair._set_drafter(drafter)
        return pair

    def for_run(self, options: Options, *stored: object) -> Self:
        """Settles an `auto` drafter for one run, and returns the pair that the run should use.

        Where `auto` chose a quantized copy of the target, a plain n-gram lookup is the other
        candidate. A prior or a cost table that was measured with either one selects it, and
        otherwise the batch size decides. Likewise, where `auto` chose the lookup for the default
        target, such a measurement can select the default draft model. Any other pair keeps its
        drafter. If the prior or the cost table has digests, so has the returned pair's provenance.

        Args:
          options: The run's options, which hold the batch size and any prior or cost table.
          *stored: The provenances of other measurements to match, such as a trace being resumed.
        """
        measurements = options.speculation(SpeculationConfig()).acceptance_prior, options.costs
        sources = [getattr(measured, "provenance", None) for measured in measurements]
        names = [getattr(source, "draft_checkpoint", None) for source in (*stored, *sources)]
        pair = self._with_settled_drafter(options, names)
        if any(map(provenance.has_digests, sources)):
            pair = copy.copy(pair)
            pair._checks_digests = True
        return pair

    def _with_settled_drafter(self, options: Options, names: list[str | None]) -> Self:
        if not (self._may_use_lookup or self._may_use_model):
            return self
        if self._may_use_model:
            return self.with_drafter(DEFAULT_DRAFTER) if DEFAULT_DRAFTER in names else self
        small = options.batch_size <= auto_drafter.LARGEST_SELF_DRAFTED_BATCH
        is_named = {self.drafter_name, provenance.portable_name(self.drafter_name)} & {*names}
        if is_named or (small and auto_drafter.LOOKUP not in names):
            pair = copy.copy(self)
            pair._may_use_lookup = False
            return pair
        return self.with_drafter(auto_drafter.LOOKUP)

    @property
    def drafter_name(self) -> str:
        """The drafter's name as `--drafter` spells it, or the `name` of a user's own drafter."""
        return self._loader.name

    @property
    def spans_hosts(self) -> bool:
        """True if the mesh includes devices that belong to other processes."""
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def has_drafter(self) -> bool:
        """False if the drafter is `none`, so that only plain decoding is possible."""
        return self._has_drafter

    @property
    def deterministic(self) -> bool:
        """True if the drafter does not sample: its draft tokens depend on the text alone."""
        return self._loader.deterministic

    @property
    def block_size(self) -> int | None:
        """The most draft tokens per cycle of a block drafter such as DSpark, or None for others."""
        return self._loader.block_size

    @property
    def host_drafter(self) -> HostCallback | None:
        """The adapter of a drafter that runs in plain Python, or None for any other drafter."""
        drafter = getattr(self._loader, "drafter", None)
        return drafter if isinstance(drafter, HostCallback) else None

    @property
    def drafts_through_text(self) -> bool:
        """True if the draft model's tokens are converted to the target's on the host."""
        return self._draft_tokenizer == provenance.TEXT

    @property
    def shares_weights(self) -> bool:
        """True if the drafter may use some of the target's weights, so that both must be loaded."""
        return getattr(self._loader, "shares_weights", lambda _: True)(self._loading_target)

    def note_thinking(self, thinking: bool) -> None:
        """Warns, once, if the drafter was trained only with the opposite setting of thinking."""
        mode, other = ("on", "off") if thinking else ("off", "on")
        if self._trained_thinking == other:
            self._trained_thinking = None
            warnings.warn(
                f"the drafter {self.drafter_name} was trained with thinking {other}, and this run "
                f"has it {mode}. Decoding stays lossless, but the acceptance rate may be lower",
                stacklevel=2,
            )

    def default_config(self, policy: object = None) -> SpeculationConfig:
        """Returns the scheduler's config for a run that gives none.

        The depth is capped at a block drafter's block size. On a CPU, the default target and
        drafter get a measured baseline depth, unless `policy` is `adaptive`, which finds its own.
        """
        names = self.checkpoint.name, getattr(self._loader.checkpoint, "name", None)
        default_pair = names == (DEFAULT_TARGET, DEFAULT_DRAFTER)
        if default_pair and platform.on_cpu() and policy != "adaptive":
            return SpeculationConfig(baseline_proposal_len=DEFAULT_PAIR_CPU_DEPTH)
        most = min(self.block_size or MAX_DEPTH, SpeculationConfig.max_proposal_len)
        return SpeculationConfig(baseline_proposal_len=most, max_proposal_len=most)

    def provenance(self, sampling: Sampling, rule: str, *, thinking: bool) -> Measured:
        """Returns the provenance of a run: its checkpoints, sampling settings, device and date.

        Args:
          sampling: The run's temperature, filters and penalties.
          rule: The name of the acceptance rule.
          thinking: Whether the responses can have a thinking phase.
        """
        names = {"draft_checkpoint": self.drafter_name, "target_model": self.checkpoint.name}
        run = Measured(
            harness=f"meridian-jax {__version__}",
            draft_checkpoint=provenance.portable_name(self.drafter_name),
            target_model=provenance.portable_name(self.checkpoint.name),
            thinking_mode=thinking,
            recorded_on=datetime.date.today(),
            draft_revision=self._loader.revision,
            target_revision=self.checkpoint.revision,
            temperature=float(sampling.temperature),
            top_k=int(sampling.top_k),
            top_p=float(sampling.top_p),
            rule=rule,
            device=jax.devices()[0].device_kind,
            quantization=self.format.quantization,
            draft_tokenizer=self._draft_tokenizer,
            **sampling.further_settings,  # type: ignore[arg-type]
            paths={(field, provenance.portable_name(name)): name for field, name in names.items()},
        )
        return self.identified(run) if self._checks_digests else run

    def identified(self, run: Measured) -> Measured:
        """Returns a run's provenance with the digests that identify its models by content.

        The weights are downloaded if necessary, and each local file is hashed on its first use.
        """
        digests: dict[str, Any] = self.target_digests() | {"draft_digest": self._draft_digest()}
        return dataclasses.replace(run, **digests)

    def target_digests(self) -> dict[str, str]:
        """Returns the digests of the target's weights, tokenizer and chat template, by field."""
        self.checkpoint.check_weights()
        with waiting_for("Hashing weights"):
            return {"target_digest": self._target_identity.digest(), **self._text_digests}

    def setup(self, *, strict: bool) -> dict[str, str]:
        """Returns what a cost table must match besides provenance, such as dtype and host."""
        mesh = (1, 1) if self.mesh is None else self.mesh.shape.values()
        return {
            "dtype": self.dtype.name,
            "jax": jax.__version__,
            "host": f"{machine()}, {os.cpu_count()} cores",
            "processor": platform.processor_model(),
            "mesh": "x".join(map(str, mesh)),
            "passes": "strict" if strict else "by depth",
        }

    def check_memory(
        self,
        batch: int = 0,
        capacity: int = 0,
        *,
        drafting: bool = True,
        training: int = 0,
        max_depth: int = 0,
        target_rows: int | None = None,
    ) -> None:
        """Checks that a lower bound on a run's memory fits each device, before any weights load.

        Args:
          batch: The batch size. With 0, no KV caches or temporaries are counted.
          capacity: The number of token positions per row in the KV caches.
          drafting: Whether to count the drafter's weights and KV cache.
          training: The further bytes that training a drafter needs.
          max_depth: The most draft tokens in one step.
          target_rows: The rows that hold the target's KV cache, if not all do. With 0, the target's
            weights are not counted either.

        Raises:
          InputError: If the run is certain not to fit.
        """
        drafter = self._loader.memory(self._loading_target) if drafting else None
        shape = batch, capacity, max_depth
        needs = min_bytes(self._loading_target, drafter, self.mesh, *shape, target_rows)
        advice = "use a smaller model, batch_size or max_new_tokens, 16 bits or fewer, or a mesh"
        memory.check_fits(self.checkpoint.name, needs | {"training": training}, self.mesh, advice)

    def check_weights(self) -> None:
        """Downloads the weight files of the drafter and the target, and checks their headers."""
        self._loader.check_weights(self.checkpoint)
        self.checkpoint.check_weights()

    def weights(self, *, drafting: bool = True) -> Weights:
        """Returns the weights of the target and the drafter, and loads any that are not yet loaded.

        Args:
          drafting: If False, the drafter is not loaded, and is None in the result.

        Raises:
          InputError: If a weight file is invalid, or the weights cannot fit in memory.
        """
        self._check_loadable(drafting)
        with waiting_for("Loading weights"):
            return self._load(drafting)

    def drafter_alone(self) -> Drafter | None:
        """Returns the drafter, and loads the target's weights only if the drafter shares them."""
        if self.shares_weights:
            return self.weights().drafter
        self._loader.check_weights(self.checkpoint)
        with waiting_for("Loading weights"):
            return self._loaded_drafter.get(lambda: self._load_drafter(self.shapes().target))

    def shapes(self, *, drafting: bool = True) -> Weights:
        """Returns what `weights` would on one device, with the shape of each array in its place."""
        target = self.checkpoint.shapes(self.dtype, self.format.quantization)
        return Weights(target, self._loader.shapes(self._loading_target) if drafting else None)

    def start_loading(self, *, drafting: bool = True) -> PendingWeights:
        """Starts loading the weights in another thread, so that programs can compile meanwhile.

        On a mesh, the weights are loaded before this method returns.

        Args:
          drafting: If False, the drafter is not loaded, and is None in the weights.

        Returns:
          The shapes of the `Weights`, and a function that waits for their values.
        """
        loaded = self._target.is_loaded and (self._loaded_drafter.is_loaded or not drafting)
        if loaded or self.mesh is not None:
            return PendingWeights.of(self.weights(drafting=drafting))
        self._check_loadable(drafting)
        shapes = self.shapes(drafting=drafting)
        loader = platform.ThreadPool(1, "meridian-load")
        loading = loader.submit(self._load, drafting)
        loader.shutdown(wait=False)
        return PendingWeights(shapes, loading.result)

    def _set_drafter(self, drafter: PathLike | Drafter | HostDrafter | None) -> None:
        self._may_use_lookup = self._may_use_model = False
        self._loader: DrafterLoader
        if drafter == "auto":
            on_mesh = self.mesh is not None
            self._loader = auto_drafter.choose(self.checkpoint, self.format, on_mesh=on_mesh)
            is_default = self.checkpoint.name == DEFAULT_TARGET
            self._may_use_lookup = self._loader.checkpoint == self.checkpoint
            self._may_use_model = is_default and self._loader.name == auto_drafter.LOOKUP
        else:
            self._loader = open_drafter(drafter, self.checkpoint)
        if adapted_to := getattr(self._loader, "adapted_to", None):
            self._loader = adapted_to(self.checkpoint, self.tokenizer)
        self._draft_tokenizer: str | None = getattr(self._loader, "draft_tokenizer", None)
        if self.mesh is not None and (self.host_drafter or self.drafts_through_text):
            raise InputError(f"the drafter {self.drafter_name} runs on the host, so not on a mesh")
        self._has_drafter = drafter is not None and drafter != "none"
        self._loader.check_fits(self.checkpoint, self.tokenizer)
        self._loaded_drafter = Once[Drafter | None]()
        self._trained_thinking = self._loader.trained_thinking
        files = self._loader.checkpoint
        self._draft_identity = None if files is None else identify(files)

    def _draft_digest(self) -> str | None:
        """Hashes the drafter's weights and the way it uses them. None if it has no weights."""
        if self._draft_identity is None:
            drafter = self._loader.shapes(self._loading_target)
            name, arrays = provenance.portable_name(self.drafter_name), array_hashes(drafter)
            parts = [name, self._loader.revision, model_configs(drafter), arrays]
            return digest_of(parts) if arrays else None
        if not self._loaded_drafter.is_loaded:
            self._loader.check_weights(self.checkpoint)
        usage = [getattr(self._loader, name, None) or None for name in _DRAFTER_USAGE]
        if part := getattr(self._loader, "part", None):
            usage.append(part)
        with waiting_for("Hashing weights"):
            return digest_of([self._draft_identity.digest(), usage])

    def _check_loadable(self, drafting: bool) -> None:
        self.check_memory(drafting=drafting)
        if drafting:
            self.check_weights()

    def _load(self, drafting: bool) -> Weights:
        target = self._target.get(self._load_target)
        if not drafting:
            return Weights(target)
        return Weights(target, self._loaded_drafter.get(lambda: self._load_drafter(target)))

    def _load_target(self) -> Transformer:
        self.checkpoint.check_weights()
        return self._target_identity.load(
            lambda: self.checkpoint.load(
                self.dtype, self.mesh, quantization=self.format.quantization
            )
        )

    def _load_drafter(self, target: LanguageModel) -> Drafter | None:
        """Loads the drafter, replicated on a mesh: it is too small to gain from being sharded."""

        def load() -> Drafter | None:
            drafter = self._loader.load(self._loading_target, target)
            return drafter if self.mesh is None else replicated(drafter, self.mesh)

        return load() if self._draft_identity is None else self._draft_identity.load(load)
