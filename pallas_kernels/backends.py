"""Which implementation an operation runs."""

from typing import Literal, get_args

Backend = Literal["auto", "xla", "tpu", "gpu"]


def resolve_backend(backend: Backend, *, interpret: bool = False) -> Literal["xla"]:
    """Returns the back end that will run. A named back end never falls back to another."""
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, not {backend!r}")
    if backend in ("tpu", "gpu"):
        mode = "interpret" if interpret else "run"
        raise NotImplementedError(f"there is no {backend} kernel to {mode}; use 'xla' or 'auto'")
    return "xla"
