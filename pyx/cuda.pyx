"""Loads the CUDA library and queues jobs on it. The arguments are those of the CPU kernels.

`place` is (device, stream, address for the first bad index or 0).
"""
from libc.stdint cimport int64_t, uintptr_t
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym

from jobs cimport (INSERT, AliasJob, BucketJob, CategoricalJob, ChangeJob, CopyJob, DeriveJob,
                   IdentifyJob, LookupJob, MultinomialJob, PoissonJob, all_of, set_alias_job,
                   set_bucket_job, set_categorical_job, set_change_job, set_copy_job,
                   set_derive_job, set_identify_job, set_lookup_job, set_multinomial_job,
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
            launch.scratch = all_of(scratch)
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

    def categorical(
        self, place, logits, settings, key, out, log_probs, cuts, replacement, weighted, new_bytes
    ):
        cdef CategoricalJob job
        set_categorical_job(
            &job, logits, settings, key, out, log_probs, cuts, replacement, weighted
        )
        cdef int64_t size = (<ScratchSize>self.symbol("tmx_categorical_scratch"))(&job)
        self.queue("tmx_categorical", &job, place, new_bytes(size))

    def alias(self, place, table, key, out):
        cdef AliasJob job
        set_alias_job(&job, table, key, out)
        self.queue("tmx_alias", &job, place)

    def change(self, place, change, slots, keys, values, seed, new_bytes):
        cdef ChangeJob job
        set_change_job(&job, change, slots, keys, values, seed)
        scratch = new_bytes(8 * job.keys.count) if job.change == INSERT else None
        self.queue("tmx_change_table", &job, place, scratch)

    def look_up(self, place, slots, keys, fallback, rows, out):
        cdef LookupJob job
        set_lookup_job(&job, slots, keys, fallback, rows, out)
        self.queue("tmx_look_up", &job, place)

    def identify(self, place, slots, strings, stored, out):
        cdef IdentifyJob job
        set_identify_job(&job, slots, strings, stored, out)
        self.queue("tmx_identify", &job, place)

    def assign_buckets(self, place, strings, integers, needed, buckets, out):
        cdef BucketJob job
        set_bucket_job(&job, strings, integers, needed, buckets, out)
        self.queue("tmx_assign_buckets", &job, place)

    def copy_strings(self, place, source, fallback, starts, offsets, out):
        cdef CopyJob job
        set_copy_job(&job, source, fallback, starts, offsets, out)
        self.queue("tmx_copy_strings", &job, place)
