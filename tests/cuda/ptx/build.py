"""Compiles the CUDA sources and the interpreter. Results are kept in build/ptx/."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts import nvcc
from tests.support import ROOT

NATIVE = Path(__file__).parent / "native"
DEFAULT_ARCHITECTURE = "9.0"
INTERPRETER_FLAGS = [
    *("-std=c++20", "-O2", "-ftree-vectorize", "-march=native", "-shared", "-fPIC"),
    *("-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-fwrapv"),
]


def compiler():
    """The nvcc that an installation would use, or None."""
    return nvcc.find_nvcc(os.environ)


def build_kernels(architecture=DEFAULT_ARCHITECTURE, csrc=ROOT / "csrc", pattern="*.cu", flags=()):
    """A folder with the PTX of each source, and nvcc's host code for them all in library.so."""
    if compiler() is None:
        raise RuntimeError("The PTX runner needs nvcc. Put it on PATH, or set CUDA_HOME.")
    number = architecture.replace(".", "")
    # The flags of a real build, but for the runtime, and for `flags`.
    options = {flag.partition("=")[0]: flag for flag in [*nvcc.FLAGS, "--cudart=none", *flags]}
    command = nvcc.command(compiler(), options.values())
    command += [f"-gencode=arch=compute_{number},code=compute_{number}", f"-I{csrc}"]

    def compiled(source):
        arguments = [*command, "--keep", "--compile", source]
        return _built(arguments, "object.o", _with_headers(source, csrc), csrc)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = [*pool.map(compiled, sorted((csrc / "cuda").rglob(pattern)))]
    linking = [*command, NATIVE / "cudart.cpp", *(part / "object.o" for part in parts)]
    ptx = [path for part in parts for path in part.glob("*.ptx")]
    return _built(linking, "library.so", [NATIVE / "cudart.cpp"], csrc, beside=ptx)


def build_interpreter():
    sources = sorted(set(NATIVE.glob("*.cpp")) - {NATIVE / "cudart.cpp"})
    command = ["g++", *INTERPRETER_FLAGS, *sources]
    return _built(command, "library.so", NATIVE.iterdir(), NATIVE) / "library.so"


def _with_headers(source, csrc):
    found, unread = set(), {source}
    while unread:
        found.add(path := unread.pop())
        unread |= {csrc / x for x in re.findall(r'#include "(.+)"', path.read_text())} - found
    return found


def _built(command, output, inputs, top, beside=()):
    """Run a compiler, unless it has had the same command and inputs before. Returns a folder with
    its output, any PTX that it made, and copies of the files `beside`."""
    version = subprocess.check_output([command[0], "--version"])
    digest = hashlib.sha256(version + repr(command[1:]).replace(str(top), "").encode())
    for contents in sorted(path.read_bytes() for path in inputs):
        digest.update(contents)
    folder = ROOT / "build" / "ptx" / digest.hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        made = Path(command[-1]).name if output == "object.o" else output
        print(f"Building {made} for the PTX runner with {command[0]}.", file=sys.stderr)
        work = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            subprocess.run([*command, "-o", output], cwd=work, check=True)
            for path in work.iterdir():
                if path.name != output and path.suffix != ".ptx":
                    path.unlink()
            for path in beside:
                shutil.copy(path, work)
            if not folder.exists():  # Another process may have been quicker.
                work.rename(folder)
        finally:
            shutil.rmtree(work, ignore_errors=True)
    return folder
