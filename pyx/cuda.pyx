"""Loads the CUDA library and queues jobs on it. The arguments are those of the CPU kernels.

`place` is (device, stream, address for the first bad index or 0).
"""
from libc.stdint cimport int64_t, uintptr_t
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym

from jobs cimport (BuildJob, DeriveJob, LookupJob, MultinomialJob, PoissonJob, address_of,
                   set_build_job, set_derive_job, set_lookup_job, set_multinomial_job,
                   set_poisson_job)


cdef extern from "cuda/api.h" namespace "tmx" nogil:
    ctypedef struct Launch:
        int device
        void* stream
        int64_t* first_bad
        void* scratch

    ctypedef const char* (*Entry)(const void* job, const Launch* launch) noexcept nogil
    ctypedef int64_t (*ScratchSize)(const void* job) noexcept nogil


cdef class Library:
    cdef void* handle

    def __init__(self, bytes path):
        self.handle = dlopen(path, RTLD_NOW)
        if self.handle == NULL:
            raise ImportError(f"torchmx: cannot load its CUDA kernels: {dlerror().decode()}")

    cdef void* symbol(self, const char* name) except NULL:
        cdef void* address = dlsym(self.handle, name)
        if address == NULL:
            raise ImportError(f"torchmx: its CUDA library lacks {name.decode()}. Reinstall it.")
        return address

    cdef int queue(self, const char* name, const void* job, tuple place, scratch=None) except -1:
        cdef Entry entry = <Entry>self.symbol(name)
        cdef Launch launch
        cdef const char* error
        launch.device = place[0]
        launch.stream = <void*><uintptr_t>place[1]
        launch.first_bad = <int64_t*><uintptr_t>place[2]
        launch.scratch = NULL
        if scratch is not None:
            launch.scratch = address_of(scratch, scratch.numel())
        with nogil:
            error = entry(job, &launch)
        if error != NULL:
            raise RuntimeError(f"torchmx: cannot run a CUDA kernel: {error.decode()}.")
        return 0

    def derive(self, place, parents, data, children, split):
        cdef DeriveJob job
        set_derive_job(&job, parents, data, children, split)
        self.queue("tmx_derive_keys", &job, place)

    def poisson(self, place, rates, key, out):
        cdef PoissonJob job
        set_poisson_job(&job, rates, key, out)
        self.queue("tmx_poisson", &job, place)

    def multinomial(self, place, weights, key, out, categories, normalized, new_bytes):
        cdef MultinomialJob job
        set_multinomial_job(&job, weights, key, out, categories, normalized)
        cdef int64_t size = (<ScratchSize>self.symbol("tmx_multinomial_scratch"))(&job)
        # torch reuses the scratch only for later work on this stream, so it can be dropped at once.
        self.queue("tmx_multinomial", &job, place, new_bytes(size) if size else None)

    def build(self, place, slots, keys, values, seed):
        cdef BuildJob job
        set_build_job(&job, slots, keys, values, seed)
        self.queue("tmx_build_table", &job, place)

    def look_up(self, place, slots, keys, fallback, rows, out):
        cdef LookupJob job
        set_lookup_job(&job, slots, keys, fallback, rows, out)
        self.queue("tmx_look_up", &job, place)
