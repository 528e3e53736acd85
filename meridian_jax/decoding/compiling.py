"""Compiling a function of the weights ahead of time, and keeping the result on disk."""

import functools
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax

from meridian_jax.models.linear import for_passes


def cache_folder() -> Path:
    """~/.cache/meridian, or its like under XDG_CACHE_HOME."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meridian"


def cache_programs_on_disk() -> None:
    """Points JAX's compilation cache at ~/.cache/meridian, unless it already has a folder.

    Not on several hosts: only the first writes it, and the others would compile without that one.
    """
    if jax.config.jax_compilation_cache_dir is None and not jax.distributed.is_initialized():
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))


@functools.cache
def bound(function: Callable[..., Any], **settings: Hashable) -> Callable[..., Any]:
    """`functools.partial`, but one object for equal settings, so that it compiles once."""
    return functools.partial(function, **settings)


def compile_with(
    weights: Any, function: Callable[..., Any], *args: Any, rows: int = 1
) -> Callable[..., Any]:
    """Compiles `function(weights, *args)` with the first of `args` donated, and binds `weights`.

    They are flattened once, because walking a model's modules takes milliseconds a call. `rows`
    is the fewest that a pass of theirs has.
    """
    weights, options = for_passes(weights, rows)
    leaves, structure = jax.tree.flatten(weights)
    return functools.partial(
        _apply.lower(function, structure, leaves, *args).compile(options or None), leaves
    )


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _apply(function: Callable[..., Any], structure: Any, leaves: list[Any], *args: Any) -> Any:
    return function(jax.tree.unflatten(structure, leaves), *args)
