"""Compiles a program and reads XLA's dump of its thunks, leaving the user's dump flags in force."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from meridian_jax.errors import InputError
from meridian_jax.ops import platform


class Dump(NamedTuple):
    """A compiled GPU program, with XLA's text dump of the thunks that it runs."""

    compiled: jax.stages.Compiled
    thunk_sequence: str  # every launch, conditional, loop and CUDA graph, in order
    thunk_metadata: str  # the HLO instruction that each thunk came from


def compile_with_dump(lowered: jax.stages.Lowered) -> Dump:
    """Compiles a program lowered for a GPU, and returns it with the dump of its thunks.

    If the user's XLA_FLAGS ask for a dump that lacks the thunks, it is compiled a second time.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    with _no_cache_entry():
        if "--xla_dump" in flags:
            named = re.findall(r"""--xla_dump_to=(?:"([^"]*)"|'([^']*)'|(\S+))""", flags)
            folder = Path("".join(named[-1])) if named else None
            if found := _read_new_files(lowered, folder, {}):
                return found
        with tempfile.TemporaryDirectory() as own:
            options: dict[str, str | bool] = {"xla_dump_to": own, "xla_dump_hlo_as_text": True}
            found = _read_new_files(lowered, Path(own), options | {"xla_dump_hlo_module_re": ".*"})
    if found is None:
        raise InputError(f"XLA in JAX {jax.__version__} wrote no thunks that Meridian can read")
    return found


def _read_new_files(
    lowered: jax.stages.Lowered, folder: Path | None, options: dict[str, str | bool]
) -> Dump | None:
    def written() -> set[tuple[str, int, Path]]:
        paths = folder.glob("*thunk_*.txt") if folder else ()
        return {(path.name, path.stat().st_mtime_ns, path) for path in paths}

    before, compiled = written(), lowered.compile(options | platform.compiler_options())
    new = [path for *_, path in sorted(written() - before)]
    sequences, metadata = ([p for p in new if kind in p.name] for kind in ("sequence", "metadata"))
    if not (sequences and metadata):
        return None
    # If CUDA graphs were formed, the later file by name shows them.
    return Dump(compiled, sequences[-1].read_text(), metadata[-1].read_text())


@contextlib.contextmanager
def _no_cache_entry() -> Iterator[None]:
    """Keeps the program out of JAX's cache on disk, since a cached program is not dumped."""
    name = "jax_persistent_cache_min_compile_time_secs"
    before = getattr(jax.config, name)
    jax.config.update(name, float("inf"))
    try:
        yield
    finally:
        jax.config.update(name, before)
