"""Compiles and runs the sweeps in native/, with the flags and instruction sets of setup.py."""

import json
import runpy
import subprocess

import pytest

from tests.support import ROOT
from torchmx._backend import cpu


def read_setup():
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.delenv("TORCHMX_SANITIZE", raising=False)
        names = runpy.run_path("setup.py")
    return names["FLAGS"], names["INSTRUCTION_SETS"]


FLAGS, INSTRUCTION_SETS = read_setup()
FORMS = ["scalar", *INSTRUCTION_SETS]  # CUDA uses the scalar form.


def runs_here(form):
    return form == "scalar" or form in cpu.AVAILABLE


def flags_of(form):
    # `fmaf` gives the same result with any flags, but is far faster as an instruction.
    return ["-DSCALAR", "-march=native"] if form == "scalar" else INSTRUCTION_SETS[form]


def run_sweep(form, folder, sweep="all", csrc=ROOT / "csrc", exhaustive=False):
    """Return whether the sweep passed, and the report on each bound by its name."""
    program = folder / "sweep"
    flags = [*FLAGS, *flags_of(form), f"-DSWEEP=sweep_{sweep}", *["-DEXHAUSTIVE"] * exhaustive]
    source = ROOT / "tests/bounds/native/main.cpp"
    subprocess.run(["g++", *flags, "-fwrapv", f"-I{csrc}", source, "-o", program], check=True)
    done = subprocess.run([program], stdout=subprocess.PIPE, text=True, timeout=3600)
    assert done.returncode in (0, 1), f"the sweep crashed with status {done.returncode}"
    return done.returncode == 0, {x["name"]: x for x in map(json.loads, done.stdout.splitlines())}


def describe(reports):
    return "\n".join(
        f"{name:36} {x['ratio']:10.4f} of its bound at ({x['at']}), in {x['cases']:,} cases"
        for name, x in reports.items()
    )
