"""Builds the native module. Everything else is declared in pyproject.toml."""

import platform
import sys
from glob import glob

from setuptools import Extension, setup

if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
    sys.exit(f"hangless runs on Linux on x86-64 and aarch64, not on {sys.platform} {platform.machine()}")

setup(
    ext_modules=[
        Extension(
            "hangless._native",
            sources=sorted(glob("csrc/*.c")),
            depends=sorted(glob("csrc/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030A0000"), ("_GNU_SOURCE", "1")],
            # No fused multiply-add: a sum has the same bits whichever loop computes it.
            extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"],
            libraries=["m"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
