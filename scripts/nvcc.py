"""How setup.py finds nvcc and what it asks of it."""

import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

# Turing. The driver compiles its PTX for any later card.
OLDEST = 75

FAMILIES = {
    # PTX serves cards that have no code of their own.
    "All": "7.5 8.0 9.0+PTX 10.0 12.0+PTX",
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


class NoCuda(Exception):
    """Why the kernels cannot be built."""


def is_required(environment: Mapping[str, str]) -> bool:
    wanted = environment.get("TORCHMX_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"TORCHMX_CUDA must be 1 (required), 0 (skipped) or unset: {wanted!r}.")
    return wanted == "1"


def find_nvcc(environment: Mapping[str, str]) -> str | None:
    home = environment.get("CUDA_HOME")
    folders = [str(Path(home, "bin"))] if home else []
    return shutil.which("nvcc", path=":".join([*folders, environment.get("PATH", "")]))


def command(nvcc: str, flags: Iterable[str] = FLAGS) -> list[str]:
    # pip's toolkit has its libraries in lib, where its nvcc does not look.
    libraries = Path(nvcc).resolve().parent.parent / "lib"
    found = (libraries / "libcudart_static.a").exists()
    return [nvcc, *flags, *([f"-L{libraries}"] if found else [])]


def build_command(environment: Mapping[str, str]) -> list[str]:
    """What builds the library, less its files."""
    if environment.get("TORCHMX_CUDA") == "0":
        raise NoCuda("TORCHMX_CUDA was 0.")
    nvcc = find_nvcc(environment)
    if nvcc is None:
        raise NoCuda("nvcc was neither in $CUDA_HOME/bin nor on PATH.")
    listed = environment.get("TORCH_CUDA_ARCH_LIST", "").strip()
    flags = architecture_flags(listed) if listed else flags_for_this_machine(nvcc, environment)
    return [*command(nvcc), *flags]


def cards(environment: Mapping[str, str]) -> set[int]:
    """The compute capabilities of this machine's GPUs, as 86 for 8.6."""
    program = shutil.which("nvidia-smi", path=environment.get("PATH", ""))
    if program is None:
        return set()
    query = [program, "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        printed = subprocess.check_output(query, stderr=subprocess.DEVNULL, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):  # As where the driver is not loaded.
        return set()
    return {int(x.replace(".", "")) for x in re.findall(r"(?m)^\d+\.\d$", printed)}


def flags_for_this_machine(nvcc: str, environment: Mapping[str, str]) -> list[str]:
    """Code for each card that is present, and PTX for later ones."""
    known = {int(x) for x in re.findall(r"compute_(\d+)", run([nvcc, "--list-gpu-arch"]))}
    present = sorted(card for card in cards(environment) & known if card >= OLDEST)
    # The PTX is that which the oldest card's code was made from, and so takes no time.
    oldest = min(present, default=OLDEST)
    return [*(gencode(card, "sm") for card in present), gencode(oldest, "compute")]


def gencode(number: int | str, kind: str) -> str:
    """The kind is "sm" for a card's own code, and "compute" for PTX."""
    return f"-gencode=arch=compute_{number},code={kind}_{number}"


def architecture_flags(listed: str) -> list[str]:
    """From TORCH_CUDA_ARCH_LIST, in torch's syntax: '8.0;9.0a', '8.6 9.0+PTX' or 'Hopper'."""
    for family, versions in FAMILIES.items():
        listed = listed.replace(family, versions)
    flags = []
    for entry in listed.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise NoCuda(f"TORCH_CUDA_ARCH_LIST had {entry!r}, not a version like 9.0+PTX.")
        kinds = ["sm", "compute"] if match[3] else ["sm"]
        flags += [gencode(match[1] + match[2], kind) for kind in kinds]
    return list(dict.fromkeys(flags))


def describe(command: list[str]) -> str:
    version = re.findall(r"release ([\d.]+)", run([command[0], "--version"]))
    codes = [flag.partition(",code=")[2] for flag in command if flag.startswith("-gencode")]
    return f"nvcc {''.join(version[:1])}, for {' '.join(codes)}"


def run(arguments: list[str]) -> str:
    """Run nvcc, and return what it printed."""
    try:
        return subprocess.check_output(
            arguments, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except (OSError, subprocess.CalledProcessError) as error:
        said = getattr(error, "output", str(error)).strip()
        raise NoCuda(
            f"{arguments[0]} failed. torchmx is tested with nvcc 12.8 and 13.0: CUDA_HOME chooses "
            f"the toolkit, and TORCH_CUDA_ARCH_LIST the GPUs. It said:\n{said[:2000]}"
        ) from None
