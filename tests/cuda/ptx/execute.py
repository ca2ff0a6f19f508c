"""Runs one launch of a kernel on the interpreter."""

import ctypes
import functools
from ctypes import c_char_p, c_int, c_int64, c_void_p
from typing import NamedTuple

import numpy as np

from tests.cuda.ptx.build import build_interpreter
from tests.cuda.ptx.link import Program
from tests.cuda.ptx.parse import PtxError


class _Launch(ctypes.Structure):
    """As in native/machine.h."""

    _fields_ = [
        *((name, c_void_p) for name in ("code", "constants", "regions", "parameters")),
        *((name, c_void_p) for name in ("counts", "work")),
        *((name, c_int64) for name in ("constant_count", "region_count", "parameter_bytes")),
        *((name, c_int64) for name in ("entry", "registers", "shared_bytes", "local_bytes")),
        *((name, c_int64) for name in ("blocks", "threads", "blocks_at_once", "seed")),
    ]


class Launched(NamedTuple):
    program: Program
    counts: np.ndarray  # How often a warp executed each instruction of `program.source`.
    work: np.ndarray  # The counted instructions of each warp, in a row for each block.

    @property
    def name(self):
        """The kernel's, without its namespaces and its template's arguments."""
        return self.program.kernel.plain_name

    def count(self, picks):
        """How often a warp executed the counted instructions that `picks` is true of."""
        picked = np.array([*map(picks, self.program.source)]) & self.program.code["is_counted"]
        return int(self.counts[picked].sum())


@functools.cache
def _interpreter():
    library = ctypes.CDLL(str(build_interpreter()))
    library.find_opcode.restype, library.run_launch.restype = c_void_p, c_char_p
    return library


def link(module, name):
    def find_opcode(opcode, operands):
        return _interpreter().find_opcode(opcode.encode(), operands)

    return Program(module, module.functions[name], find_opcode)


def execute(program, arguments, blocks, threads, regions, seed=0, blocks_at_once=4):
    """Runs it, and returns what it executed.

    `arguments` holds the bytes of each parameter. `regions` are the (start, end) addresses of the
    memory that the kernel may touch. `seed` decides the order in which warps take turns.
    """
    if not (blocks > 0 and 0 < threads <= program.kernel.most_threads and threads % 32 == 0):
        raise PtxError(f"{blocks} blocks of {threads} threads is no launch for this kernel")
    parameters = np.zeros(program.sizes["param"], np.uint8)
    for offset, argument in zip(program.parameter_offsets, arguments, strict=True):
        parameters[offset : offset + len(argument)] = np.frombuffer(argument, np.uint8)
    own = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in program.globals]
    regions = np.array([*regions, *own], np.uint64)
    constants = np.array(list(program.registers.constants.items()), np.uint64)
    counts, work = (
        np.zeros(len(program.code), np.int64),
        np.zeros((blocks, threads // 32), np.int64),
    )
    launch = _Launch(
        *(x.ctypes.data for x in (program.code, constants, regions, parameters, counts, work)),
        *(len(constants), len(regions), len(parameters)),
        *(program.entry, program.registers.count, program.sizes["shared"], program.sizes["local"]),
        *(blocks, threads, blocks_at_once, seed),
    )
    row = c_int()
    fault = _interpreter().run_launch(ctypes.byref(launch), ctypes.byref(row))
    if fault is not None:
        raise PtxError(f"{program.where(program.source[row.value])}: {fault.decode()}")
    return Launched(program, counts, work)
