"""Runs `meridian generate` twice from an empty cache: time to the first token, and peak memory.

Usage: python benchmarks/startup.py CHECKOUT... -- FLAGS...
Each checkout, such as this one and an earlier release, has a cache of its own. They take turns.
"""

import os
import subprocess
import sys
import tempfile
import time

from huggingface_hub.constants import HF_HOME


def start(checkout: str, cache: str, flags: list[str]) -> tuple[float, float]:
    """Returns the seconds until the command's first output, and its peak memory in gigabytes."""
    command = [sys.executable, "-m", "meridian_jax", "generate", *flags]
    environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=environment, cwd=checkout
    ) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"the command failed in {checkout}")
    return seconds, usage.ru_maxrss * 1024 / 1e9  # Linux counts it in KiB.


def main() -> None:
    """Prints a line for each start of each checkout."""
    if "--" not in sys.argv[2:]:
        sys.exit(__doc__)
    split = sys.argv.index("--")
    with tempfile.TemporaryDirectory() as caches:
        for name in ("first", "second"):
            for index, checkout in enumerate(sys.argv[1:split]):
                seconds, gigabytes = start(checkout, f"{caches}/{index}", sys.argv[split + 1 :])
                figures = f"first token in {seconds:.1f} s, peak memory {gigabytes:.2f} GB"
                print(f"{checkout}, {name} start: {figures}", flush=True)


if __name__ == "__main__":
    main()
