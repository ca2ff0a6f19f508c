"""Prints the registers and spills that ptxas gives each kernel on an H100."""

import re
import subprocess
import tempfile
from typing import NamedTuple

from scripts import nvcc
from tests.cuda.ptx import build


class Usage(NamedTuple):
    registers: int  # Of a thread. With 64, a multiprocessor runs half of the threads that it can.
    spilled: int  # The bytes stored, by the kernel and the functions that it calls.


def usage_of_kernels():
    """By each kernel's name in C++."""
    usage = {}
    for path in sorted(build.build_kernels("9.0").glob("*.ptx")):
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--cubin", "-arch=sm_90", "-fmad=false", "--resource-usage"]
            printed = nvcc.run([build.compiler(), *flags, "-o", f"{folder}/code", str(path)])
        printed = subprocess.check_output(["c++filt", "--no-params"], input=printed, text=True)
        printed = re.sub(r"tmx::|\(anonymous namespace\)::", "", printed)
        for entry in printed.split("Compiling entry function '")[1:]:
            registers = int(re.search(r"Used (\d+) registers", entry)[1])
            spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", entry)))
            usage[entry.partition("'")[0]] = Usage(registers, spilled)
    return usage


if __name__ == "__main__":
    print("| Kernel | Registers | Bytes spilled |\n| --- | --- | --- |")
    for name, (registers, spilled) in usage_of_kernels().items():
        print(f"| {name} | {registers} | {spilled} |")
