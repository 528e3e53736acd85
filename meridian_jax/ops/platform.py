"""Detects the platform (CPU, GPU or TPU), and makes the choices that depend on it."""

import contextlib
import functools
import math
import os
import platform
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import psutil
from jax import Array
from jax.typing import DTypeLike

from meridian_jax.errors import check_choice
from meridian_jax.ops.cpu import library

T = TypeVar("T")

XLA = "xla"
_FORCING_VARIABLE = "MERIDIAN_CPU_KERNELS"
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CPUINFO = Path("/proc/cpuinfo")
# A virtual machine may give many processors one name, and an Arm processor has only numbers.
_MODEL_KEYS = "model name", "cpu family", "model", "CPU implementer", "CPU part", "cpu"


_AMPERE = 8.0  # This is the first compute capability with bfloat16 and XLA's Triton matmuls.

# This holds the compute capability of the GPU that `as_on_gpu` simulates. Unlike a global variable,
# it is part of the key of JAX's caches.
_simulated_gpu = jax.make_user_context(None)


@contextlib.contextmanager
def as_on_gpu(compute_capability: float) -> Iterator[None]:
    """Makes this thread build models and trace programs as it would on an NVIDIA GPU.

    The programs can then be compiled for that GPU, or be run on a CPU to test them. A CPU cannot
    run the kernel that attends in 16 bits at capability 9.0.
    """
    with _simulated_gpu(compute_capability):
        yield


class ThreadPool(ThreadPoolExecutor):
    """A thread pool whose tasks keep the submitting thread's default device and `as_on_gpu`."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        """Schedules `function(*arguments, **keywords)`, and returns its future."""
        device, capability = jax.config.jax_default_device, _simulated_gpu.value

        def run() -> T:
            with jax.default_device(device), _simulated_gpu(capability):
                return function(*arguments, **keywords)

        return super().submit(run)


def is_simulated() -> bool:
    """Returns whether this thread is inside `as_on_gpu`."""
    return _simulated_gpu.value is not None


def on_cpu() -> bool:
    """Returns whether JAX's default devices are CPUs."""
    return _simulated_gpu.value is None and jax.default_backend() == "cpu"


def on_gpu() -> bool:
    """Returns whether JAX's default devices are GPUs."""
    return _simulated_gpu.value is not None or jax.default_backend() == "gpu"


def compute_capability() -> float:
    """Returns the GPU's compute capability, such as 7.5 for a T4, or 8.0 for any other device."""
    if _simulated_gpu.value is not None:
        return _simulated_gpu.value
    stated = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return float(stated) if stated[:1].isdecimal() else _AMPERE


def has_bfloat16() -> bool:
    """Returns False for a GPU that can multiply bfloat16 only by copying it to float32."""
    return compute_capability() >= _AMPERE


def has_triton() -> bool:
    """Returns False only on a GPU older than Ampere, where XLA has no fused Triton matmuls."""
    return compute_capability() >= _AMPERE


def compiler_options() -> dict[str, Any]:
    """Returns the options with which XLA should compile the step for this platform."""
    # By default, fewer than five operations in a row get no CUDA graph, however much they hold. The
    # body of a model drafter's loop can be that short, and its conditionals then wait for the host.
    return {"xla_gpu_graph_min_graph_size": 1} if on_gpu() else {}


def default_kernels(dtype: DTypeLike = jnp.bfloat16) -> str:
    """Returns the fastest kernels for a model of this dtype: `XLA`, or a CPU's instruction set.

    The native CPU kernels support bfloat16 and float32. The environment variable
    MERIDIAN_CPU_KERNELS overrides the choice on a CPU. Without it, a CPU whose native kernels were
    not built gets `XLA` and one warning.
    """
    forced = os.environ.get(_FORCING_VARIABLE)
    if not on_cpu() or forced == XLA or jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32):
        return XLA
    if forced:
        check_choice(_FORCING_VARIABLE, forced, (*library.instruction_sets(), XLA))
        return forced
    return _fastest_cpu_kernels()


def description(dtype: DTypeLike) -> str:
    """Describes the default kernels and their thread count, such as "avx2 on 8 threads"."""
    kernels = default_kernels(dtype)
    return kernels if kernels == XLA else f"{kernels} on {library.thread_count()} threads"


def processor_model() -> str:
    """Returns the name and the model numbers of the host's processor."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    lines = [line.partition(":") for line in _kernel_file(_CPUINFO).splitlines()]
    found = {(key.strip(), value.strip()) for key, _, value in lines}
    parts = [
        value if key == "model name" else f"{key} {value}"
        for wanted in _MODEL_KEYS
        for key, value in sorted(found)
        if key == wanted
    ]
    return ", ".join(parts) or platform.processor()


def padding_is_free() -> bool:
    """Returns whether matmuls and attention skip the tokens that a `Placement` calls padding."""
    return default_kernels() != XLA


def padding_is_costly() -> bool:
    """Returns whether a padding token takes as long as a real one.

    That is so for XLA on a CPU. An accelerator computes padding too, but has arithmetic to spare.
    """
    return on_cpu() and not padding_is_free()


def pass_depths(batch: int, max_depth: int) -> tuple[int, ...]:
    """Returns the depths below `max_depth` for which to compile a separate forward pass.

    On a CPU or TPU they are 0, 1, 3, 7 and so on. A GPU compiles every layer of each forward pass,
    which takes minutes, and is assumed to run 32 tokens as fast as 2. So on a GPU, a depth above 0
    is dropped if the next larger forward pass has at most 32 tokens in the whole batch.
    """
    depths = [2**n - 1 for n in range(max_depth.bit_length())]
    if not on_gpu():
        return tuple(depths)
    wider = [*depths[1:], max_depth]
    return tuple(
        d
        for d, next_depth in zip(depths, wider, strict=False)
        if not d or batch * (next_depth + 1) > 32
    )


def prefill_width() -> int:
    """Returns the number of prompt tokens per forward pass in chunked prefill."""
    if not on_cpu():
        return 512
    return 96 if padding_is_free() else 32


def catch_up_width(batch: int = 1) -> int:
    """Returns the tokens per forward pass for a drafter whose KV cache has fallen behind."""
    if not on_cpu():  # Padding is assumed to be free up to about 256 tokens in all.
        return min(max(256 // batch, 32), 128)
    return 32 if padding_is_free() else 8


def attention_span() -> int:
    """Returns how many slots of the KV cache XLA's attention reads at a time."""
    return 64 if on_cpu() else 512


def storage_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the dtype in which XLA's operations hold a stack of arrays of `dtype`.

    A CPU holds bfloat16 as its bits, because XLA there upcasts the whole of a bfloat16 array to
    read or write any part of it. No gradient passes through such an array.
    """
    return jnp.dtype(jnp.uint16 if on_cpu() and jnp.dtype(dtype) == jnp.bfloat16 else dtype)


def to_storage(x: Array, stored: DTypeLike) -> Array:
    """Converts floating-point numbers to a dtype that `storage_dtype` returned."""
    return x.astype(jnp.bfloat16).view(jnp.uint16) if stored == jnp.uint16 else x.astype(stored)


def from_storage(x: Array) -> Array:
    """Returns the floating-point numbers that an array of a storage dtype holds."""
    return x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x


def shares_host_memory(device: jax.Device) -> bool:
    """Returns whether the device uses the host's memory, as every CPU device does."""
    return device.platform == "cpu"


def memory_limit(device: jax.Device) -> float:
    """Returns how many bytes JAX may use on the device, or infinity if that is unknown."""
    if shares_host_memory(device):
        return host_memory()
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


def host_memory() -> int:
    """Returns the bytes of the machine's memory, or a container's limit if that is lower."""
    return min([psutil.virtual_memory().total, *_cgroup_memory_limits()])


def in_limited_container() -> bool:
    """Returns whether a container or a job scheduler allows less memory than the machine has."""
    return host_memory() < psutil.virtual_memory().total


def memory_advice(device: jax.Device) -> str:
    """Returns a sentence on how to get more of the device's memory, or an empty string."""
    if device.platform != "gpu":
        return ""
    return "JAX takes 75% of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise"


def _cgroup_memory_limits() -> list[int]:
    """Returns the memory limits of this process's cgroup and of those above it, in v1 or v2.

    Docker puts its limit at the root that the container sees, and Slurm and systemd further down.
    """
    files = list[Path]()
    for line in _kernel_file(_OWN_CGROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        folders = Path(group.lstrip("/")), *Path(group.lstrip("/")).parents
        if not controllers:
            files += [_CGROUP_ROOT / folder / "memory.max" for folder in folders]
        elif "memory" in controllers.split(","):
            files += [_CGROUP_ROOT / "memory" / one / "memory.limit_in_bytes" for one in folders]
    return [int(text) for text in map(_kernel_file, files) if text.isdecimal()]


def _kernel_file(path: Path) -> str:
    """Returns the text of a file under /proc or /sys, or "" if this system does not offer it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


@functools.cache
def _fastest_cpu_kernels() -> str:
    try:
        return library.fastest_instruction_set()
    except library.KernelsUnavailable as error:
        warnings.warn(f"running on the slower XLA path, because {error}", stacklevel=1)
        return XLA
