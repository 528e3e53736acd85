"""Measurements of decoding."""

from meridian_jax.measuring.bench import bench
from meridian_jax.measuring.bench_report import BenchReport
from meridian_jax.measuring.ratios import Ratio
from meridian_jax.measuring.recording import record

__all__ = ["BenchReport", "Ratio", "bench", "record"]
