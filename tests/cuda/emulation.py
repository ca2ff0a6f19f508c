"""Compiles the CUDA sources for the CPU, and runs them through the real CUDA backend."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

from tests.support import ROOT
from torchmx import _backend
from torchmx._backend.cuda import Cuda

EMULATOR = Path(__file__).parent / "emulator"
STREAM = 0x5EED
FLAGS = [
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"),
    # Fibers jump between stacks, which fortified code takes for corruption.
    *("-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-fwrapv"),
    # A GPU faults on a misaligned access.
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
]


def build(csrc=ROOT / "csrc", pattern="*.cu"):
    """The library for these sources, compiled unless an earlier run did."""
    sources = sorted(path for top in (csrc, EMULATOR) for path in top.rglob("*.*"))
    contents = b"".join(path.read_bytes() for path in sources) + repr((FLAGS, pattern)).encode()
    library = ROOT / "build" / "emulated" / f"{hashlib.sha256(contents).hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        files = [EMULATOR / "emulator.cpp", *(csrc / "cuda").glob(pattern)]
        command = ["g++", *FLAGS, f"-I{EMULATOR}", f"-I{csrc}", "-o", partial, "-xc++", *files]
        subprocess.run(command, check=True)
        partial.replace(library)
    return library


class Runtime:
    """Stands in for `torch.cuda`."""

    def __init__(self):
        self.capturing = False
        self.stream = STREAM

    def device(self, device):
        return contextlib.nullcontext()

    def current_stream(self):
        return SimpleNamespace(cuda_stream=self.stream)

    def is_current_stream_capturing(self):
        return self.capturing


default_library = functools.cache(build)


@contextlib.contextmanager
def emulated(library=None, processors=1):
    """Within this, CPU tensors go to the CUDA kernels. It gives the stand-in for `torch.cuda`."""
    path, runtime = str(library or default_library()), Runtime()
    settings = ctypes.CDLL(path)
    ctypes.c_int.in_dll(settings, "emulated_processors").value = processors
    ctypes.c_void_p.in_dll(settings, "emulated_stream").value = STREAM
    before, _backend.for_cpu_tensors = _backend.for_cpu_tensors, Cuda(path, runtime)
    try:
        yield runtime
    finally:
        _backend.for_cpu_tensors = before
