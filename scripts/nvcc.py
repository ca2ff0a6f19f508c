"""How setup.py finds nvcc and what it asks of it."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path

DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"

FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}

FLAGS = [
    "-std=c++17",
    "-O3",
    # A fused multiply-add rounds differently, and samples must be the same everywhere.
    "-fmad=false",
    "--shared",
    "--cudart=static",
    "--threads=0",
    "--compiler-options=-fPIC,-fvisibility=hidden",
    # Keeps this copy of the CUDA runtime apart from torch's.
    "--linker-options=--exclude-libs=ALL",
]


def find_nvcc(environment: Mapping[str, str]) -> str | None:
    """The compiler, or None for a build without CUDA."""
    wanted, home = environment.get("TORCHMX_CUDA", ""), environment.get("CUDA_HOME")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"TORCHMX_CUDA must be 1 (required), 0 (skipped) or unset: {wanted!r}.")
    if wanted == "0":
        return None
    folders = [str(Path(home, "bin"))] if home else []
    nvcc = shutil.which("nvcc", path=":".join([*folders, environment.get("PATH", "")]))
    if nvcc is None and wanted == "1":
        raise SystemExit("TORCHMX_CUDA is 1, but nvcc is neither in $CUDA_HOME/bin nor on PATH.")
    return nvcc


def architecture_flags(environment: Mapping[str, str]) -> list[str]:
    """From TORCH_CUDA_ARCH_LIST, in torch's syntax: '8.0;9.0a', '8.6 9.0+PTX' or 'Hopper'."""
    listed = environment.get("TORCH_CUDA_ARCH_LIST", "").strip() or DEFAULT_ARCHITECTURES
    for family, versions in FAMILIES.items():
        listed = listed.replace(family, versions)
    flags = []
    for entry in listed.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}, not a version like 9.0+PTX.")
        number = match[1] + match[2]
        for code in ("sm", "compute") if match[3] else ("sm",):
            flags.append(f"-gencode=arch=compute_{number},code={code}_{number}")
    return list(dict.fromkeys(flags))
