"""Loads the CUDA library and queues jobs on it.

It exports `tmx_NAME` for each kernel, and `tmx_NAME_scratch` for those that need some.
"""
import ctypes

from libc.stdint cimport int64_t, uintptr_t

from base.common cimport Entry, Launch, ScratchSize


cdef class Library:
    cdef object library
    cdef dict symbols

    def __init__(self, path):
        try:
            self.library, self.symbols = ctypes.CDLL(path), {}
        except OSError as error:
            raise ImportError(f"torchmx: cannot load its CUDA kernels: {error}") from None

    cdef object address(self, str name):
        """0 if there is no such function."""
        return ctypes.cast(getattr(self.library, name, None), ctypes.c_void_p).value or 0

    cdef tuple find(self, str kernel):
        """The addresses of its entry, and of its ScratchSize or 0."""
        if kernel not in self.symbols:
            entry = self.address(f"tmx_{kernel}")
            if not entry:
                raise ImportError(f"torchmx: its CUDA library lacks {kernel}. Reinstall it.")
            self.symbols[kernel] = entry, self.address(f"tmx_{kernel}_scratch")
        return self.symbols[kernel]

    def scratch_size(self, str kernel, uintptr_t job):
        cdef ScratchSize size_of = <ScratchSize><uintptr_t>self.find(kernel)[1]
        return 0 if size_of == NULL else size_of(<void*>job)

    def queue(
        self, str kernel, uintptr_t job, int device, uintptr_t stream, uintptr_t first_bad,
        uintptr_t scratch,
    ):
        cdef Entry entry = <Entry><uintptr_t>self.find(kernel)[0]
        cdef Launch launch = Launch(device, <void*>stream, <int64_t*>first_bad, <void*>scratch)
        cdef const char* error
        with nogil:
            error = entry(<void*>job, &launch)
        if error != NULL:
            raise RuntimeError(f"torchmx: cannot run a CUDA kernel: {error.decode()}.")
