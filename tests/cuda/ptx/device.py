"""Sends CPU tensors through torchmx's CUDA backend and nvcc's host code to the interpreter."""

import contextlib
import ctypes
import functools
import itertools
import threading
from ctypes import POINTER, c_char_p, c_int, c_void_p

import torch

from tests.cuda.ptx import build
from tests.cuda.ptx.execute import execute, link
from tests.cuda.ptx.parse import Module, PtxError
from torchmx._backend.cuda import Cuda
from torchmx._backend.devices import cpu_tensors_on

STREAM = 0x5EED
CPU_DEVICE = -1  # What `get_device` gives for the tensors that stand in for those of a GPU.
# conftest.py sets it from --architecture.
architecture = build.DEFAULT_ARCHITECTURE

# As in native/cudart.cpp. Both return whether they failed.
LAUNCH = ctypes.CFUNCTYPE(c_int, c_char_p, c_int, c_int, POINTER(c_void_p), c_void_p)
FILL = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, ctypes.c_size_t, c_void_p)

# The job that this thread is queuing: its card, the memory that it was given, and any failure.
_job = threading.local()


class Kernels:
    """What `build_kernels` left in a folder."""

    def __init__(self, folder):
        self.path = str(folder / "library.so")
        self.library = ctypes.CDLL(self.path)
        self.library.connect_runner(_launch, _fill)
        modules = [Module(path.read_text(), path.name) for path in folder.glob("*.ptx")]
        self.modules = {
            name: module
            for module in modules
            for name, function in module.functions.items()
            if function.is_kernel
        }
        self.program = functools.cache(lambda name: link(self.modules[name], name))


@functools.cache
def kernels_for(architecture):
    return Kernels(build.build_kernels(architecture))


class Card:
    """Stands in for a GPU, and for `torch.cuda`. Set `launches` to a list to have them recorded."""

    def __init__(self, kernels, processors, seed, blocks_at_once):
        self.kernels, self.processors, self.blocks_at_once = kernels, processors, blocks_at_once
        self.seeds = itertools.count(seed << 32)
        self.capturing, self.stream, self.launches = False, STREAM, None
        self.current = CPU_DEVICE

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, device
        try:
            yield
        finally:
            self.current = before

    def current_device(self):
        return self.current

    def raw_stream(self, device):
        return self.stream

    def is_capturing(self):
        return self.capturing

    def empty(self, size, stride, dtype):
        """Junk, which the job may use."""
        memory = torch.empty_strided(size, stride, dtype=dtype, device="cpu").fill_(0xAB)
        _job.regions = [*getattr(_job, "regions", ()), _region_of(memory)]
        return memory


class Backend(Cuda):
    """It tells the interpreter which memory each job was given."""

    def __init__(self, card):
        super().__init__(card.kernels.path, card)
        self.card = card

    def queue(self, kernel, job, held, check, of_table):
        _job.card, _job.regions, _job.failure = self.card, [*map(_region_of, held)], None
        self.card.kernels.library.set_processors(self.card.processors)
        try:
            return super().queue(kernel, job, held, check, of_table)
        finally:
            if _job.failure is not None:
                raise _job.failure


def _region_of(data):
    last = sum((size - 1) * stride for size, stride in zip(data.shape, data.stride(), strict=True))
    return data.data_ptr(), data.data_ptr() + (last + 1) * data.itemsize * bool(data.numel())


def _called_by_the_host_code(function):
    """An exception cannot pass through C, so it is kept for `Backend` to raise."""

    def call(*arguments):
        try:
            if arguments[-1] != STREAM:
                raise PtxError("work was queued on another stream than the current one")
            function(*arguments[:-1])
        except BaseException as error:
            _job.failure = error
        return _job.failure is not None

    return call


@LAUNCH
@_called_by_the_host_code
def _launch(name, blocks, threads, addresses):
    card, name = _job.card, name.decode()
    try:
        program = card.kernels.program(name)
        sizes = [parameter.size for parameter in program.kernel.parameters]
        arguments = [ctypes.string_at(addresses[i], size) for i, size in enumerate(sizes)]
        if card.current != CPU_DEVICE:
            raise PtxError("another device than the tensors' is current")
        order = next(card.seeds), card.blocks_at_once
        launched = execute(program, arguments, blocks, threads, _job.regions, *order)
    except PtxError as error:
        raise PtxError(f"In {name}, {error}") from None
    if card.launches is not None:
        card.launches.append(launched)


@FILL
@_called_by_the_host_code
def _fill(address, value, size):
    if not any(start <= address and address + size <= end for start, end in _job.regions):
        raise PtxError("cudaMemsetAsync writes outside the job's tensors")
    ctypes.memset(address, value, size)


@contextlib.contextmanager
def on_ptx(kernels=None, *, processors=1, seed=0, blocks_at_once=4):
    """Within this, CPU tensors go to the CUDA kernels. It gives the `Card` that they run on."""
    card = Card(kernels or kernels_for(architecture), processors, seed, blocks_at_once)
    with cpu_tensors_on(Backend(card)):
        yield card
