"""Chooses between a Pallas kernel and its interpreter."""

from pallas_kernels import backends


def on_this_device(backend):
    """Returns options that run the real kernel where this device has it, and else interpret it."""
    return {"backend": backend, "interpret": backend != backends.native_backend()}
