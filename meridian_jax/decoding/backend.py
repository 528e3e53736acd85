"""The kernels' back end for a run, settled before anything compiles."""

import jax

from meridian_jax.errors import InputError
from pallas_kernels.backends import Backend, native_backend, resolve_backend


def choose_backend(backend: Backend, *, block: bool = False) -> Backend:
    """What will run. Raises for a named kernel that this device, or the `block` rule, lacks."""
    if backend in ("auto", "xla"):
        return "xla" if block else resolve_backend(backend)
    if block:
        raise InputError(f"the block rule has no {backend} kernel; use the backend xla or auto")
    if backend != native_backend():
        raise InputError(f"the {backend} kernel cannot run on {jax.devices()[0].device_kind}")
    return backend
