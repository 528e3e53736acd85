import functools
import gc
import json
import os
import shutil
import socket
import time
from pathlib import Path

import huggingface_hub  # noqa: F401  It must find its own cache before XDG_CACHE_HOME moves.
import jax
import pytest

from meridian_jax.ops.cpu import library
from tests.support.drafter_formats import write_target
from tests.support.toys import THINKER, cut_to_layers

# The tests run on a CPU, also where there is a GPU, unless JAX_PLATFORMS names another platform.
PLATFORMS = os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS") or "cpu"
jax.config.update("jax_platforms", PLATFORMS)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Test workers share a GPU.
# Compiling is most of the suite's time. Commands run in a subprocess are still fully optimised.
jax.config.update("jax_disable_most_optimizations", PLATFORMS == "cpu")
jax.config.update("jax_num_cpu_devices", 4)  # For meshes. All else runs on the first.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"  # Workers fill the cores.
gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, and few cycles.
os.environ["TOKENIZERS_PARALLELISM"] = "false"


def pytest_runtest_setup(item):
    """On an accelerator, skips the tests of a CPU's behaviour and of its native kernels."""
    if PLATFORMS != "cpu":
        cases = item.callspec.params.values() if hasattr(item, "callspec") else ()
        names = {case for case in cases if isinstance(case, str)}
        if item.get_closest_marker("cpu") or names & {"native", *library._INSTRUCTION_SETS}:
            pytest.skip("only for a CPU")


@pytest.fixture(scope="session", autouse=True)
def _own_compile_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_network(request, monkeypatch):
    def refuse(*address):
        pytest.fail(f"a default test tried the network: {address}")

    if not request.node.get_closest_marker("hub"):
        monkeypatch.setattr(socket, "getaddrinfo", refuse)


@pytest.fixture(autouse=True)
def _no_profile_is_noisy(request, monkeypatch):
    """The other test worker keeps the machine busy, which must not decide any test."""
    if not request.module.__name__.endswith("test_identity"):
        for limit in ("_MAX_SPREAD", "_MAX_FOREIGN_LOAD"):
            monkeypatch.setattr(f"meridian_jax.measuring.speed.noise.{limit}", float("inf"))


@pytest.fixture(autouse=True)
def _room_for_more_programs():
    """Frees compiled programs before their code takes up Linux's 65,530 memory maps per process."""
    began, maps = time.monotonic(), Path("/proc/self/maps")
    yield
    may_have_compiled = time.monotonic() - began > 0.5
    if may_have_compiled and maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=["native", "xla"])
def native_and_xla(request, monkeypatch):
    """Runs a test on the fastest native kernels, and again on the XLA path."""
    name = "xla" if request.param == "xla" else library.fastest_instruction_set()
    monkeypatch.setenv("MERIDIAN_CPU_KERNELS", name)


@pytest.fixture
def edited(tmp_path):
    """Copies a checkpoint, with some keys of one JSON file changed."""

    def copy(source=THINKER, file="config.json", **changes):
        folder = shutil.copytree(source, tmp_path / f"copy{len(list(tmp_path.iterdir()))}")
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        return folder

    return copy


@pytest.fixture(scope="session")
def target_folder(tmp_path_factory):
    """A function from the name of a target in `data/formats/` to its folder."""
    root = tmp_path_factory.mktemp("targets")
    written = functools.cache(lambda name: write_target(root / name, name))
    return lambda name="thinker": written(name)


@pytest.fixture
def first_layers(tmp_path):
    """A poor drafter: the target's first two layers."""
    return cut_to_layers(tmp_path / "first_layers", 2)


@pytest.fixture
def no_loading(monkeypatch):
    """Fails the test if it reads any weights."""
    monkeypatch.setattr(
        "meridian_jax.models.Checkpoint.load", lambda *_, **__: pytest.fail("weights were loaded")
    )


@pytest.fixture
def saved(tmp_path):
    def save(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save
