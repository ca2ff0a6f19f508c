"""Builds the Cython kernels, once for each instruction set. Metadata is in pyproject.toml."""

import os
import platform
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

KERNELS = ["keys", "poisson", "multinomial", "table_build", "table_lookup"]

INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt"]

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-Wno-maybe-uninitialized",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-trapping-math",
    # A fused multiply-add rounds differently, and samples must be the same everywhere.
    "-ffp-contract=off",
]

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
}

HEADERS = sorted(str(path) for path in Path("csrc").rglob("*.h"))


def modules(package: str, names: list[str], flags: list[str]) -> list[Extension]:
    extensions = [
        Extension(
            f"{package}.{name}",
            [f"pyx/{name}.pyx"],
            include_dirs=["csrc"],
            depends=HEADERS,
            libraries=["dl"],
            language="c++",
            extra_compile_args=FLAGS + flags,
        )
        for name in names
    ]
    return list(
        cythonize(
            extensions,
            include_path=["pyx"],
            build_dir=f"build/cython/{package}",
            compiler_directives=DIRECTIVES,
        )
    )


extensions = modules("torchmx._native", ["processor"], [])
for name, flags in INSTRUCTION_SETS.items():
    extensions += modules(f"torchmx._native.{name}", KERNELS, flags)

setup(ext_modules=extensions, options={"build_ext": {"parallel": os.cpu_count()}})
