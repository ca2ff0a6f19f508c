"""Loads the CUDA library and queues jobs on it.

It exports `tmx_NAME` for each kernel, and `tmx_NAME_scratch` for those that need some.
"""
import ctypes

import torch

from torchmx._backend import graphs

from libc.stdint cimport int64_t, uintptr_t

from base.common cimport ALL_GOOD, Entry, Launch, ScratchSize

cdef object int64 = torch.int64, uint8 = torch.uint8


cdef class Kernel:
    cdef Entry entry
    cdef ScratchSize scratch_size  # NULL if it needs no scratch.


cdef class Cuda:
    """The kernels of the library at `path`. `runtime` is `TORCH` of torchmx/_backend/cuda.py.

    Entering a device costs several microseconds, so that is done only if it is not current.
    """
    cdef object library, enter_device, current_device, is_capturing, raw_stream, empty
    cdef dict kernels
    cdef Entry reset_first_bad
    is_host = False

    def __init__(self, path, runtime):
        try:
            self.library, self.kernels = ctypes.CDLL(path), {}
        except OSError as error:
            raise ImportError(f"torchmx: cannot load its CUDA kernels: {error}") from None
        self.enter_device, self.current_device = runtime.device, runtime.current_device
        self.is_capturing, self.raw_stream = runtime.is_capturing, runtime.raw_stream
        self.empty, self.reset_first_bad = runtime.empty, self.find("reset_first_bad").entry

    def can_wait(self, tensor):
        """Whether a result may be read on the host, which a graph being captured forbids."""
        device = tensor.get_device()
        if device == self.current_device():
            return not self.is_capturing()
        with self.enter_device(device):
            return not self.is_capturing()

    def note_reads(self, *tensors):
        """For the tensors of a table, which may be replaced while a graph still points to them."""
        if not self.can_wait(tensors[0]):
            graphs.note_captured(tensors)

    def queue(self, str kernel, uintptr_t job, held, bint check, of_table):
        """Queue a job on the device of `held[0]`. With `check` it waits, and only then.

        It returns the first bad index, or None. `of_table` is as for `note_reads`.
        """
        device = held[0].get_device()
        if device == self.current_device():
            return self.queue_here(self.find(kernel), <void*>job, device, check, of_table)
        with self.enter_device(device):
            return self.queue_here(self.find(kernel), <void*>job, device, check, of_table)

    cdef object queue_here(self, Kernel kernel, const void* job, device, bint check, of_table):
        cdef Launch launch = Launch(device, <void*><uintptr_t>self.raw_stream(device), NULL, NULL)
        cdef int64_t size = 0 if kernel.scratch_size == NULL else kernel.scratch_size(job)
        cdef const char* error
        if (check or of_table) and self.is_capturing():
            graphs.note_captured(of_table)
            check = False
        if check:
            # A new one each time: one that was kept might belong to a CUDA graph's memory pool.
            first_bad = self.empty((), (), int64)
            launch.first_bad = <int64_t*><uintptr_t>first_bad.data_ptr()
        if size:
            # torch reuses it only for later work on this stream, so it can be dropped.
            scratch = self.empty((size,), (1,), uint8)
            launch.scratch = <void*><uintptr_t>scratch.data_ptr()
        with nogil:
            error = self.reset_first_bad(NULL, &launch) if check else NULL
            if error == NULL:
                error = kernel.entry(job, &launch)
        if error != NULL:
            raise RuntimeError(f"torchmx: cannot run a CUDA kernel: {error.decode()}.")
        cdef int64_t index = first_bad.item() if check else ALL_GOOD
        return None if index == ALL_GOOD else index

    cdef Kernel find(self, str name):
        cdef Kernel kernel = self.kernels.get(name)
        if kernel is None:
            kernel = Kernel()
            kernel.entry = <Entry>self.address(f"tmx_{name}")
            kernel.scratch_size = <ScratchSize>self.address(f"tmx_{name}_scratch")
            if kernel.entry == NULL:
                raise ImportError(f"torchmx: its CUDA library lacks {name}. Reinstall it.")
            self.kernels[name] = kernel
        return kernel

    cdef uintptr_t address(self, str name) except? 0:
        """0 if there is no such function."""
        return ctypes.cast(getattr(self.library, name, None), ctypes.c_void_p).value or 0
