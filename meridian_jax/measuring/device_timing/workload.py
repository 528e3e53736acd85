"""Builds the models and the `Plan` for a benchmark that needs real shapes but no real weights."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meridian_jax.decoding import Options, Plan, Sampling, Weights
from meridian_jax.decoding.loading import auto_drafter
from meridian_jax.decoding.runtime.trees import check_can_run_trees
from meridian_jax.drafters import Drafter, HybridDrafter, ModelDrafter
from meridian_jax.drafters.formats.checkpoint import DrafterCheckpoint
from meridian_jax.drafters.loaders import open_drafter
from meridian_jax.drafters.loaders.in_memory import InMemoryLoader
from meridian_jax.drafters.loaders.mtp import MTP, MtpLoader
from meridian_jax.drafters.networks.build import build
from meridian_jax.drafters.networks.config import DrafterConfig
from meridian_jax.drafters.networks.dspark import DSparkDrafter
from meridian_jax.drafters.networks.eagle3 import Eagle3Drafter
from meridian_jax.drafters.networks.mtp import MtpConfig, MtpHead
from meridian_jax.drafters.protocol import block_size
from meridian_jax.errors import InputError, check_int
from meridian_jax.limits import MAX_DEPTH, MAX_TREE_SIZE
from meridian_jax.measuring.device_timing.benchmark import QWEN3_4B, QWEN3_SAMPLING
from meridian_jax.models import Checkpoint, ModelConfig, Transformer, architectures
from meridian_jax.models.layers.experts import RoutedExperts
from meridian_jax.models.layers.tensors import Tensors
from meridian_jax.ops import Quantization, WeightFormat, platform
from meridian_jax.scheduler import (
    Adaptive,
    AdaptiveTrees,
    BatchCosts,
    Fixed,
    Policy,
    Router,
    SpeculationConfig,
    make_policy,
)
from meridian_jax.scheduler.text_router import TextRouter
from meridian_jax.utils.files import PathLike
from pallas_kernels import Backend

T = TypeVar("T")

# Is called as `source(shapes_by_name, dtype, quantization=...)`, and returns synthetic tensors.
Source = Callable[..., Tensors]

QWEN3_0_6B = dataclasses.replace(
    QWEN3_4B, hidden_size=1024, intermediate_size=3072, num_heads=16, rotary_layers=(True,) * 28
)


def dspark_for(target: ModelConfig) -> DrafterConfig:
    """Returns the config of DeepSeek's DSpark drafter for Qwen3-4B, resized to fit `target`."""
    last = target.num_layers - 1
    qwen3 = {"qk_norm": True, "tied_embeddings": False, "qkv_bias": False}
    return DrafterConfig(
        layers=dataclasses.replace(target.dense_layer, rotary_layers=(True,) * 5, **qwen3),  # type: ignore[arg-type]
        feature_layers=tuple(sorted({(8 * n + 2) * last // 35 - 1 for n in range(5)})),
        target_layers=target.num_layers,
        block_size=7,
        mask_token_id=target.vocab_size - 1,
        markov_rank=256,
        confidence_head=True,
        confidence_reads_markov=True,
    )


class Workload(NamedTuple):
    """A target and a drafter, described by their architectures and without any weights.

    Attributes:
      label: A description of the two models, for reports.
      target: The target's architecture.
      format: The dtype of both models, and the quantization of the target's weights.
      sampling: The target's default sampling settings.
      drafter: The drafter's architecture, or a drafter that has no weights, or None.
      drafter_quantization: The quantization of the drafter's weights, if any.
      lookup_first: Whether an n-gram lookup is tried before the drafter's model, as with `ngram+`.
    """

    label: str
    target: ModelConfig
    format: WeightFormat
    sampling: Sampling
    drafter: ModelConfig | DrafterConfig | MtpConfig | Drafter | None
    drafter_quantization: Quantization | None = None
    lookup_first: bool = False

    @classmethod
    def named(cls, target: PathLike | None, drafter: str, format: WeightFormat) -> Self:
        """Returns the workload for models named as for `Decoder`, reading only their configs.

        Args:
          target: A hub id or folder, or None for Qwen3-4B's shapes and sampling settings.
          drafter: A drafter as `Decoder` names it; or `dspark` or `qwen3-0.6b`, which stand for
            those models' shapes. Without a `target`, `auto` means `dspark`.
          format: The dtype of both models, and the quantization of the target's weights.
        """
        if target is None:
            checkpoint = Checkpoint("Qwen3-4B's shapes", None, None, QWEN3_4B, {})  # type: ignore[arg-type]
            sampling, drafter = QWEN3_SAMPLING, "dspark" if drafter == "auto" else drafter
        else:
            checkpoint = Checkpoint.open(target)
            sampling = Sampling.from_hf(checkpoint.generation)
        if drafter == "auto":
            drafter = auto_drafter.choose(checkpoint, format, on_mesh=False).name
        found = cls(
            f"{checkpoint.name} drafted by {drafter}", checkpoint.config, format, sampling, None
        )
        name, _, bits = drafter.removeprefix("ngram+").partition(":")
        if name in ("dspark", "qwen3-0.6b"):
            return found._replace(
                drafter=dspark_for(checkpoint.config) if name == "dspark" else QWEN3_0_6B,
                drafter_quantization=WeightFormat(format.dtype, bits or None).quantization,  # type: ignore[arg-type]
                lookup_first=drafter.startswith("ngram+"),
            )
        opened = open_drafter(drafter, checkpoint)
        if isinstance(opened, InMemoryLoader):
            return found._replace(drafter=opened.drafter)
        files = opened.checkpoint
        if isinstance(files, DrafterCheckpoint):
            files = files.for_target(checkpoint)
        return found._replace(
            drafter=opened.config if isinstance(opened, MtpLoader) else files.config,
            drafter_quantization=getattr(opened, "quantization", None),
            lookup_first=getattr(opened, "lookup_first", False),
        )

    def cut_to(self, layers: int) -> Self:
        """Returns a copy in which no model has more than this many layers."""
        check_int("layers", layers, 1)

        def cut(config: ModelConfig) -> ModelConfig:
            return config.first_layers(layers)

        target, drafter = cut(self.target), self.drafter
        if isinstance(drafter, ModelConfig):
            drafter = cut(drafter)
        elif isinstance(drafter, MtpConfig):
            drafter = MtpConfig.of(target)
        elif isinstance(drafter, DrafterConfig):
            tapped = sorted({min(one, target.num_layers - 2) for one in drafter.feature_layers})
            drafter = dataclasses.replace(
                drafter,
                layers=cut(drafter.layers),
                feature_layers=tuple(tapped),
                target_layers=target.num_layers,
            )
        label = f"{self.label}, cut to {layers} layers"
        return self._replace(label=label, target=target, drafter=drafter)

    def weights(self, source: Source) -> Weights:
        """Builds both models from the synthetic tensors that `source` returns."""

        def tensors(shapes: Mapping[str, tuple[int, ...]], bits: Quantization | None) -> Tensors:
            return source(shapes, self.format.dtype, quantization=bits)

        def language_model(config: ModelConfig, bits: Quantization | None) -> Transformer:
            return architectures.build(config, tensors(config.tensor_shapes(), bits))

        target = language_model(self.target, self.format.quantization)
        drafter, bits = self.drafter, self.drafter_quantization
        if isinstance(drafter, DrafterConfig):
            if self.lookup_first:
                raise InputError("ngram+ is not implemented for EAGLE-3, DSpark and DFlash")
            own = tensors(drafter.tensor_shapes(), bits)
            first_tokens = np.zeros(drafter.draft_vocab_size or 0, int)
            return Weights(target, build(drafter, own, drafter.kind, d2t=first_tokens))
        if isinstance(drafter, MtpConfig):
            head = target.embedding if target.head is None else target.head
            network = MtpHead(
                drafter, tensors(drafter.tensor_shapes(), bits), target.embedding, head
            )
            return Weights(target, Eagle3Drafter(network, MTP))
        if isinstance(drafter, ModelConfig):
            model = ModelDrafter(language_model(drafter, bits), "model")
            return Weights(target, HybridDrafter(model) if self.lookup_first else model)
        return Weights(target, drafter)

    def plan(self, weights: Weights, options: Options, backend: Backend, batch: int) -> Plan:
        """Returns the `Plan` that a real run with these options would compile.

        The thinking markers and stop tokens are placeholders from the end of the vocabulary, and
        `adaptive` is given a synthetic cost table.

        Args:
          weights: The models, from `Workload.weights`.
          options: The run's options.
          backend: The implementation of the sampling and verification kernels.
          batch: The batch size, which decides how many forward passes a GPU compiles.

        Raises:
          InputError: If the policy's maximum depth exceeds the drafter's block size.
        """
        most = min(block_size(weights.drafter) or MAX_DEPTH, SpeculationConfig.max_proposal_len)
        default = SpeculationConfig(baseline_proposal_len=most, max_proposal_len=most)
        config, vocab = options.speculation(default), self.target.vocab_size
        policy: Policy = Fixed(0)
        if isinstance(options.policy, Policy):
            policy = options.policy
        elif weights.drafter is not None and options.depth != 0:
            deterministic = weights.drafter.deterministic
            policy = make_policy(config, deterministic=deterministic, costs=_free_drafts(config))
        if policy.max_depth > (size := block_size(weights.drafter) or MAX_DEPTH):
            raise InputError(
                f"the drafter makes blocks of {size}, short of depth {policy.max_depth}"
            )
        tree_size = options.tree_size if policy.max_depth else None
        if tree_size:
            check_can_run_trees(weights, options, options.sampling(self.sampling), tree_size)
        if tree_size and isinstance(policy, Adaptive):
            policy = AdaptiveTrees(policy, tree_size)
        return Plan(
            vocab_size=vocab,
            policy=policy,
            rule=options.rule,
            router=_router(vocab),
            stop_ids=() if options.ignore_eos else (vocab - 2, vocab - 1),
            strict_depth=max(config.max_proposal_len, policy.max_depth) if options.strict else None,
            passes=platform.pass_depths(batch, tree_size or policy.max_depth),
            backend=backend,
            tree_size=tree_size,
            top_logprobs=options.top_logprobs,
        )

    def least_bytes(self, weights: Weights, depth: int, batch: int, context: int) -> int:
        """Returns the fewest bytes that one cycle must read from memory.

        Each forward pass reads its model's weights and the filled part of its KV cache once. An
        embedding that is not also the output head is left out, since little of it is read, and so
        are all experts but those of one token.

        Args:
          weights: The models, from `Workload.weights`.
          depth: The number of draft tokens in the cycle.
          batch: The batch size.
          context: The number of tokens in each row's KV cache.
        """

        def cache(config: ModelConfig) -> int:
            return batch * config.cache_bytes(context, self.format.dtype)

        def one_pass(model: Transformer) -> int:
            table = 0 if model.head is None else _nbytes(model.embedding)
            return _nbytes(model) - table - _unread_bytes(model) + cache(model.config)

        drafter = (
            weights.drafter.model if isinstance(weights.drafter, HybridDrafter) else weights.drafter
        )
        total = one_pass(weights.target)  # type: ignore[arg-type]
        if not depth:
            return total
        if isinstance(drafter, ModelDrafter):
            return total + depth * one_pass(drafter.model)  # type: ignore[arg-type]
        if isinstance(drafter, DSparkDrafter):
            network = drafter.network
            unread = _nbytes((network.embedding, network.markov_in))
            again = (depth - 1) * _nbytes(network.markov_out)
            return total + _nbytes(network) - unread + again + cache(network.config.layers)
        if isinstance(drafter, Eagle3Drafter):
            layer, head, fuse = drafter.network.layer, drafter.network.head, drafter.network.fuse
            each = _nbytes((layer, head)) - _unused_expert_bytes(layer, self.target)
            return total + _nbytes(fuse) + depth * (each + cache(drafter.network.config.layers))
        return total


def random_like(shapes: T) -> T:
    """Fills a model's `shapes` on the device, with random matrices and with norm scales of 1."""

    def make(path: Any, shape: Any) -> jax.Array:
        name = jax.tree_util.keystr(path)
        if "matrix" not in name:
            return jnp.ones(shape.shape, shape.dtype)
        return _small_normal(zlib.crc32(name.encode()) >> 1, shape.shape, shape.dtype)

    return jax.tree.map_with_path(make, shapes)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _small_normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Returns random weights or scales, or the small integers of a quantized matrix."""
    spread = 2 if jnp.issubdtype(dtype, jnp.integer) else 0.02
    return (spread * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def _router(vocab: int) -> Router:
    """Returns Qwen3's kind of router: each marker has a token, and can also be spelled in bytes."""
    start, end = b"<think>", b"</think>"
    pieces = [bytes([token]) if token < 256 else b"word" for token in range(vocab - 4)]
    return TextRouter.of(start, end, [*pieces, start, end], Router((vocab - 4,), (vocab - 3,)))


def _free_drafts(config: SpeculationConfig) -> BatchCosts:
    """Returns synthetic costs that make `adaptive` compile a forward pass for each usual depth."""
    depths = Plan(vocab_size=1, policy=Fixed(max(config.max_proposal_len, 1))).depths
    draft, verify = [1.0 * depth for depth in depths], [1000.0 + depth for depth in depths]
    return BatchCosts(
        depths=depths,
        contexts=(128, 1000),
        draft_us=[draft, draft],
        verify_us=[verify, [1.1 * time for time in verify]],
        tree_sizes=(1, 15, MAX_TREE_SIZE),
        tree_verify_us=[[1001, 1015, 1256], [1101, 1116, 1381]],
        tree_level_us=(1, 1),
    )


def _unread_bytes(model: Transformer) -> int:
    """Returns the size of the per-layer embeddings, and of the experts that one token passes by."""
    embeddings = getattr(model, "layer_embeddings", None)
    return _nbytes(embeddings and embeddings.table) + _unused_expert_bytes(model, model.config)


def _unused_expert_bytes(module: nnx.Module, config: ModelConfig) -> int:
    """Returns the size of the experts in `module` that one token is not routed to."""
    routed = [x for _, x in nnx.iter_graph(module) if isinstance(x, RoutedExperts)]
    unused = 1 - config.experts.per_token / config.experts.count if config.experts else 0
    return int(unused * _nbytes(routed))


def _nbytes(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
