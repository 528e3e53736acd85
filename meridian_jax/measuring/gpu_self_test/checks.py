"""Checks that the default device computes what the references do. Each raises if it does not."""

import dataclasses
import functools
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import pallas_kernels
from meridian_jax.decoding import Options, Request, Sampling
from meridian_jax.decoding.core.random_keys import request_key
from meridian_jax.decoding.runtime.driver import drive
from meridian_jax.decoding.runtime.programs import Programs
from meridian_jax.decoding.runtime.transcript import Transcript
from meridian_jax.measuring.device_timing.benchmark import QWEN3_4B, QWEN3_SAMPLING
from meridian_jax.measuring.device_timing.workload import Workload, dspark_for
from meridian_jax.measuring.gpu_self_test import float64_model
from meridian_jax.models.architectures.transformer import tensor_shapes
from meridian_jax.models.layers.tensors import Tensors
from meridian_jax.ops import WeightFormat
from meridian_jax.ops.gpu import attention_kernel
from pallas_kernels import Backend, backends

SMALL = dataclasses.replace(
    QWEN3_4B,
    vocab_size=8192,
    hidden_size=256,
    intermediate_size=512,
    num_heads=4,
    num_kv_heads=2,
    rotary_layers=(True,) * 2,
)

_TOLERANCE = {"bfloat16": 0.15, "float16": 0.03, "float32": 1e-3}  # of a log-probability, in nats
_PROMPT_LENGTHS = 500, 5  # The first crosses from one prefix of the KV cache to the next.
_NEW_TOKENS, _CAPACITY = 24, 1024


def check_kernels(backend: Backend, vocab: int) -> str:
    """Checks a backend's verification and top-k/top-p sampling against the XLA reference.

    Returns a sentence for the report, or raises an AssertionError.
    """
    backends.check(pallas_kernels.resolve_backend(backend))
    logits = 3 * np.random.default_rng(0).standard_normal((4, vocab), np.float32)
    keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), len(logits))
    for sampling in (QWEN3_SAMPLING, Sampling(1.0, 300, 0.99)):
        draw = functools.partial(pallas_kernels.draw, logits, keys, sampler=sampling.sampler())
        ours, theirs = draw(backend=backend), draw(backend="xla")
        np.testing.assert_array_equal(ours[0], theirs[0], "the tokens drawn differ")
        np.testing.assert_allclose(ours[1], theirs[1], atol=1e-3, err_msg="the filters differ")
    return f"{backend} gives the reference's tokens"


def check_attention(dim: int) -> str:
    """Checks Hopper's attention kernel at this head size, or raises an AssertionError."""
    attention_kernel.check(dim, jnp.bfloat16)
    return "the kernel agrees with float64"


def check_step(drafter: str, dtype: DTypeLike, backend: Backend) -> str:
    """Decodes two requests with a small random model, and checks each token against float64.

    Args:
      drafter: `dspark`, which is run with sampling, or `self:int8`, which is run greedily and must
        have drafts accepted.
      dtype: The dtype of the weights and the KV cache.
      backend: The implementation of sampling and verification.
    """
    work = Workload(drafter, SMALL, WeightFormat(dtype), Sampling(), SMALL, "int8")
    if drafter == "dspark":
        work = work._replace(sampling=QWEN3_SAMPLING, drafter=dspark_for(SMALL)).cut_to(2)
        work = work._replace(drafter_quantization=None)
    weights = work.weights(lambda shapes, *a, **k: Tensors(_tensors(shapes).__getitem__, *a, **k))
    plan = work.plan(weights, Options(policy="fixed", depth=3), backend, len(_PROMPT_LENGTHS))
    shape: dict[str, Any] = {"batch": len(_PROMPT_LENGTHS), "capacity": _CAPACITY}
    plan = dataclasses.replace(plan, stop_ids=())
    programs = Programs(weights, plan, work.sampling.sampler(), **shape, streaming=True)
    transcripts = [Transcript(_request(length), lambda ids: "") for length in _PROMPT_LENGTHS]
    for _ in drive(programs, transcripts, overlap=True):
        pass

    tensors, error, allowed = _tensors(tensor_shapes(SMALL)), 0.0, _TOLERANCE[jnp.dtype(dtype).name]
    for one in transcripts:
        text = [*one.request.prompt, *one.token_ids]
        if len(one.token_ids) != _NEW_TOKENS:
            raise AssertionError(f"a response ended with {one.finish.name}, at {len(text)} tokens")
        exact = float64_model.log_probabilities(SMALL, tensors, text[:-1])[-_NEW_TOKENS:]
        own = exact[np.arange(_NEW_TOKENS), one.token_ids]
        error = max(error, np.abs(own - one.logprobs).max())
        least = np.sort(exact)[:, -max(work.sampling.top_k, 1)]
        np.testing.assert_array_less(
            least - own, 2 * allowed, "a token was not among the likeliest"
        )
    np.testing.assert_array_less(error, allowed, "the log-probabilities differ")
    accepted = sum(cycle.accepted for one in transcripts for cycle in one.cycles)
    if drafter != "dspark" and accepted < _NEW_TOKENS:
        raise AssertionError(f"only {accepted} drafts of the target's own copy were accepted")
    return f"log-probabilities within {error:.2g} nats of float64; {accepted} drafts accepted"


def _request(length: int) -> Request:
    prompt = np.random.default_rng(length).integers(SMALL.vocab_size, size=length)
    key = request_key(0, str(length), 0)
    return Request(
        id=str(length), prompt=tuple(prompt.tolist()), limit=length + _NEW_TOKENS, key=key
    )


def _tensors(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Returns random bfloat16 tensors, each of which depends only on its name and shape."""

    def make(name: str, shape: tuple[int, ...]) -> np.ndarray:
        normal = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        return (1 + 0.2 * normal if "norm" in name else normal / shape[-1] ** 0.5).astype(
            jnp.bfloat16
        )

    return {name: make(name, shape) for name, shape in shapes.items()}
