"""Writing a file so that a failure leaves the old one whole."""

import os
from pathlib import Path

from meridian_jax.errors import InputError, naming


def write_whole(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces the file at `path` with `content`, or raises InputError and changes nothing."""
    with naming(path):
        target = Path(path).resolve()
        if target.exists() and not target.is_file():
            raise InputError("it is not a file")
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
