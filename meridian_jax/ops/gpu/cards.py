"""Data-sheet figures of four NVIDIA GPUs, used to compile for them and to estimate run time."""

from typing import NamedTuple

# This is the time that a small kernel adds to a CUDA graph. An H100 takes 1.2 to 2.5 us.
LAUNCH_SECONDS = 2e-6


class Card(NamedTuple):
    """The specifications of one GPU model.

    Attributes:
      name: The device name that the driver reports.
      compute_capability: The CUDA compute capability, such as "9.0".
      cores: The number of streaming multiprocessors.
      threads_per_core: The most resident threads per streaming multiprocessor.
      shared_bytes: The most shared memory that one thread block can use.
      bytes_per_second: The memory bandwidth.
      flops_per_second: The peak throughput of dense 16-bit matmuls.
      memory_bytes: The size of the device memory.
    """

    name: str
    compute_capability: str
    cores: int
    threads_per_core: int
    shared_bytes: int
    bytes_per_second: float
    flops_per_second: float
    memory_bytes: int


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", "9.0", 132, 2048, 232448, 3352e9, 989e12, 80 << 30),
    "a100": Card("NVIDIA A100-SXM4-40GB", "8.0", 108, 2048, 166912, 1555e9, 312e12, 40 << 30),
    "l4": Card("NVIDIA L4", "8.9", 58, 1536, 101376, 300e9, 121e12, 22 << 30),
    "t4": Card("Tesla T4", "7.5", 40, 1024, 65536, 320e9, 65e12, 15 << 30),
}


def nearest_card(compute_capability: float) -> Card:
    """Returns the known GPU model whose compute capability is closest to the given one."""
    return min(CARDS.values(), key=lambda c: abs(float(c.compute_capability) - compute_capability))
