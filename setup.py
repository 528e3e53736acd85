"""Builds the native CPU kernels. Everything else about the package is in pyproject.toml."""

import zlib
from pathlib import Path

import jaxlib
from setuptools import Extension, setup

folder = Path("meridian_jax/ops/cpu")
sources, headers = sorted(folder.glob("*.cc")), sorted(folder.glob("*.h"))
# ops/cpu/library.py computes the same, to notice a library that is older than its checkout.
checksum = zlib.crc32(b"".join(path.read_bytes() for path in sources + headers))

kernels = Extension(
    "meridian_jax.ops.cpu._kernels",
    sources=[path.as_posix() for path in sources],
    depends=[path.as_posix() for path in headers],
    define_macros=[("MERIDIAN_CHECKSUM", f"{checksum}u")],
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-pthread", "-fvisibility=hidden", "-ffp-contract=off"),
        *("-isystem", str(Path(jaxlib.__file__).parent / "include")),
    ],
    extra_link_args=["-pthread"],
    language="c++",
    optional=True,  # Without a compiler, the install succeeds and models run on XLA.
    py_limited_api=True,  # It is loaded with ctypes, so one build serves every Python.
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
