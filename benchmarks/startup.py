"""Runs `meridian generate` twice from an empty cache: time to first token, peak memory.

Its arguments are passed on to the command.
"""

import os
import subprocess
import sys
import tempfile
import time

from huggingface_hub.constants import HF_HOME

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "meridian_jax", "generate", *sys.argv[1:]]
        environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
        for start in ("first", "second"):
            began = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
                process.stdout.read(1)
                seconds = time.perf_counter() - began
                process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("the command failed")
            gigabytes = usage.ru_maxrss * 1024 / 1e9  # Linux counts it in KiB.
            print(f"{start} start: first token in {seconds:.1f} s, peak memory {gigabytes:.2f} GB")
