"""Cycles a second that replay runs, on copies of a trace's responses. Compile time is left out.

Usage: python benchmarks/replay_scale.py TRACE.jsonl COSTS.toml
"""

import sys
import tempfile
import time
from pathlib import Path

from meridian_jax.measuring import Replay
from meridian_jax.scheduler import SpeculationConfig, make_policy

TOKENS = 1_000_000


def main(trace: str, costs: str) -> None:
    """Prints each built-in policy's rate."""
    header, *lines = Path(trace).read_text().splitlines()
    copies = TOKENS // sum(int(one.committed.sum()) for one in Replay(trace, costs).records) + 1
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "copies.jsonl")).write_text("\n".join([header, *lines * copies, ""]))
        replay = Replay(path, costs)
    for name in ("fixed", "guarded", "adaptive"):
        config = SpeculationConfig(policy=name)
        policy = make_policy(config, deterministic=replay.deterministic, costs=replay.costs)
        cycles = int((replay.cycles(policy).committed > 0).sum())
        replay.speedups(policy)
        began = time.perf_counter()
        replay.speedups(policy)
        print(f"{name}: {cycles / (time.perf_counter() - began):,.0f} cycles a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
