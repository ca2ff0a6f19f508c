"""Builds the Cython modules, and the CUDA library if there is nvcc. See pyproject.toml."""

import filecmp
import os
import runpy
import shutil
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NVCC = runpy.run_path("scripts/nvcc.py")
CUDA_LIBRARY = "torchmx._native.cuda_kernels"

# Each is translated to C++ once. The kernels' C++ is then compiled for each instruction set.
BINDINGS = sorted(Path("pyx/bindings").glob("*.pyx"))
KERNELS = sorted(set(Path("pyx").rglob("*.pyx")) - set(BINDINGS))

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt"]
AVX512 = ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
# For tests on a processor without AVX-512: the folder that holds SIMDe's `simde/`.
if simde := os.environ.get("TORCHMX_EMULATE_AVX512"):
    AVX512 = ["-DTMX_EMULATE_AVX512", "-isystem", simde, "-Wno-psabi", "-O1"]

# The flags of each SIMD path. The platform is the target's, if this is a cross-compilation.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS["avx2"] = ["-DTMX_AVX2", *AVX2]
    INSTRUCTION_SETS["avx512"] = ["-DTMX_AVX512", *AVX2, *AVX512]
elif sysconfig.get_platform().endswith(("aarch64", "arm64", "universal2")):
    INSTRUCTION_SETS["neon"] = ["-DTMX_NEON"]
    # A universal Python on macOS would compile for x86 too, which has neither NEON nor torch.
    os.environ.setdefault("ARCHFLAGS", "-arch arm64")

# A build for one machine, or for a test, may leave out paths.
if wanted := os.environ.get("TORCHMX_BUILD_SIMD", "").replace(",", " ").split():
    if not set(wanted) <= set(INSTRUCTION_SETS):
        raise SystemExit(f"TORCHMX_BUILD_SIMD may list {list(INSTRUCTION_SETS)}, not {wanted}.")
    INSTRUCTION_SETS = {name: INSTRUCTION_SETS[name] for name in wanted}

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-pthread",
    # GCC 12 reports these in its own AVX-512 headers.
    *("-Wno-maybe-uninitialized", "-Wno-uninitialized"),
    # clang reports the & and | with which rules combine conditions, so as to serve vectors too.
    *("-Wno-bitwise-conditional-parentheses", "-Wno-bitwise-instead-of-logical"),
    # It also reports a template's test of the sign, for types that have none.
    "-Wno-tautological-overlap-compare",
    # Each compiler lacks some of those.
    "-Wno-unknown-warning-option",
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

# For scripts/sanitize. Cython checks only memoryviews; the rest guards the kernels' raw pointers.
if os.environ.get("TORCHMX_SANITIZE") == "1":
    DIRECTIVES["boundscheck"] = True
    FLAGS += [
        *("-O1", "-g1", "-fno-omit-frame-pointer", "-UNDEBUG", "-D_GLIBCXX_ASSERTIONS"),
        "-fsanitize=address,undefined,float-cast-overflow",
        # Python's own flags define signed overflow, which would hide an index that overflows.
        *("-fstrict-overflow", "-fno-wrapv"),
    ]


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").rglob(pattern))


def translate(package: str, sources: list[Path]) -> list[Extension]:
    """Have Cython make C++ of each source that has changed."""
    return list(
        cythonize(
            [Extension(f"{package}.{x.stem}", [str(x)], language="c++") for x in sources],
            include_path=["pyx"],
            build_dir="build/cython",
            compiler_directives=DIRECTIVES,
            nthreads=os.cpu_count(),
        )
    )


def module(package: str, translated: Extension, flags: list[str]) -> Extension:
    """It is compiled from a stub that includes the C++, so that each path has its own object file.

    The stub also records the flags, so that new ones rebuild the module.
    """
    name, (source,) = f"{package}.{translated.name.rpartition('.')[2]}", translated.sources
    stub = Path("build/stubs", f"{name}.cpp")
    text = f'// {" ".join(FLAGS + flags)}\n#include "../../{source}"\n'
    if not (stub.exists() and stub.read_text() == text):
        stub.parent.mkdir(parents=True, exist_ok=True)
        stub.write_text(text)
    return Extension(
        name,
        [str(stub)],
        include_dirs=["csrc"],
        depends=[source, *files("*.h")],
        language="c++",
        extra_compile_args=FLAGS + flags,
        extra_link_args=FLAGS,
    )


def extensions() -> list[Extension]:
    headers = [name for name in files("*.h") + files("*.cuh") if not name.startswith("csrc/cpu/")]
    # nvcc takes longest, so it starts first and runs beside the rest.
    found = [Extension(CUDA_LIBRARY, files("*.cu"), depends=headers, optional=True)]
    for binding in translate("torchmx._native", BINDINGS):
        found.append(module("torchmx._native", binding, ["-DEMULATED_AVX512"] if simde else []))
    # A module also enters itself in sys.modules under the name that it was translated with. Were
    # that a real path's name, importing that path would give whichever had been loaded first.
    kernels = translate("torchmx._native.any_path", KERNELS)
    for name, flags in INSTRUCTION_SETS.items():
        found += [module(f"torchmx._native.{name}", kernel, flags) for kernel in kernels]
    return found


class BuildExtensions(build_ext):  # type: ignore[misc]
    has_cuda = False
    cuda_note = ""  # What the library was built with, or why it was not.

    def run(self) -> None:
        cuda_is_required = NVCC["is_required"](os.environ)
        super().run()
        library = Path(self.get_ext_fullpath(CUDA_LIBRARY))
        if not self.has_cuda:
            if cuda_is_required:
                raise SystemExit(f"TORCHMX_CUDA is 1, but {self.cuda_note}")
            library.unlink(missing_ok=True)  # That of an earlier build.
            self.warn(f"Built for the CPU alone, since {self.cuda_note}")
        # pip hides what a build prints, so this is installed for `python -m torchmx` to show.
        library.with_name("cuda_note.txt").write_text(self.cuda_note, encoding="utf-8")

    def build_extension(self, extension: Extension) -> None:
        if extension.name != CUDA_LIBRARY:
            super().build_extension(extension)
            return
        try:
            self.build_cuda_library(extension)
        except NVCC["NoCuda"] as reason:
            self.cuda_note = str(reason)

    def build_cuda_library(self, extension: Extension) -> None:
        """A plain shared library, which cuda_library.pyx opens. A new command rebuilds it too.

        It has no Python in it, so it is kept where the builds for every Python version find it.
        """
        library, record = Path("build/cuda/kernels.so"), Path("build/cuda/command")
        nvcc = NVCC["build_command"](os.environ)
        command = [*nvcc, "-Icsrc", "-o", str(library), *extension.sources]
        changed = max(Path(name).stat().st_mtime for name in extension.sources + extension.depends)
        fresh = library.exists() and record.exists() and library.stat().st_mtime > changed
        if self.force or not fresh or record.read_text() != repr(command):
            library.parent.mkdir(parents=True, exist_ok=True)
            NVCC["run"](command)
            record.write_text(repr(command))
        target = Path(self.get_ext_fullpath(extension.name))
        if not (target.exists() and filecmp.cmp(library, target)):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(library, target)
        self.has_cuda, self.cuda_note = True, NVCC["describe"](nvcc)


if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(
        ext_modules=extensions(),
        cmdclass={"build_ext": BuildExtensions},
        options={"build_ext": {"parallel": os.cpu_count()}},
    )
