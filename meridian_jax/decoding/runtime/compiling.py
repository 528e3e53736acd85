"""Compiles functions of the weights ahead of time, and caches the compiled programs on disk."""

import functools
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from meridian_jax.decoding.loading.pending_weights import PendingWeights
from meridian_jax.decoding.runtime.cache_repair import repair_damaged_entries
from meridian_jax.ops import platform
from meridian_jax.utils.digests import cache_folder

# XLA compiles without holding the GIL, so the next program can be traced meanwhile.
_COMPILERS = ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 2, 2), 6), "meridian-compile")


def cache_programs_on_disk() -> None:
    """Points JAX's persistent compilation cache at `cache_folder()`, unless it has a folder.

    It sets no folder in a multi-host run. Only the first host writes the cache, so on a later start
    that host would skip a compilation that the other hosts take part in. In any folder, a damaged
    entry is replaced.
    """
    repair_damaged_entries()
    if jax.config.jax_compilation_cache_dir is None and not jax.distributed.is_initialized():
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))


@functools.cache
def bound(function: Callable[..., Any], **settings: Hashable) -> Callable[..., Any]:
    """Returns a `functools.partial` that is one object for equal arguments, so it compiles once."""
    return functools.partial(function, **settings)


class Program:
    """A function `function(weights, *args)`, compiled in a background thread for fixed shapes.

    The program holds the weights, so calling it takes only `args`.

    Args:
      weights: A pytree, or `PendingWeights`. It is flattened once, and not at every call.
      function: The function to compile. Programs of one function object and the same shapes share
        their compilation.
      *args: The function's other arguments, or their shapes. The first is donated at every call.
    """

    def __init__(self, weights: Any, function: Callable[..., Any], *args: Any) -> None:
        self._weights = PendingWeights.of(weights)
        leaves, structure = jax.tree.flatten(self._weights.shapes)
        jitted = _apply_donating if args else _apply_to_weights
        lowered = jitted.lower(function, structure, leaves, *args)
        self._compiled = _compile_in_background(lowered)
        if jax.process_count() > 1:  # Hosts must compile their programs in the same order.
            self._compiled.result()
        self._lowered = lowered

    @functools.cached_property
    def shapes(self) -> Any:
        """The shapes of the function's results, with their shardings if it runs on a mesh."""
        leaves = jax.tree.leaves(self._weights.shapes)
        on_mesh = any(isinstance(getattr(x, "sharding", None), jax.NamedSharding) for x in leaves)
        return self._compiled.result().out_info if on_mesh else self._lowered.out_info

    @property
    def memory(self) -> Any:
        """The program's memory use on each device, as `Compiled.memory_analysis` reports it."""
        return self._compiled.result().memory_analysis()

    def wait(self) -> None:
        """Blocks until the program has compiled."""
        self._compiled.result()

    def __call__(self, *args: Any) -> Any:
        """Runs the program, after waiting for it to compile and for the weights to load."""
        return self._compiled.result()(self._leaves, *args)

    @functools.cached_property
    def _leaves(self) -> list[Any]:
        return jax.tree.leaves(self._weights.wait())


def _compile_in_background(lowered: jax.stages.Lowered) -> Future[Any]:
    options = platform.compiler_options()
    try:
        return _COMPILERS.submit(lowered.compile, options)
    except RuntimeError:  # A thread pool refuses new work once the main thread has ended.
        compiled = Future[Any]()
        compiled.set_result(lowered.compile(options))
        return compiled


def _apply(function: Callable[..., Any], structure: Any, leaves: list[Any], *args: Any) -> Any:
    return function(jax.tree.unflatten(structure, leaves), *args)


_apply_donating = jax.jit(_apply, static_argnums=(0, 1), donate_argnums=3)
_apply_to_weights = jax.jit(_apply, static_argnums=(0, 1))
