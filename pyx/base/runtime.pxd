"""Threads, memory and tile access for the CPU kernels."""
from libc.stdint cimport int32_t, int64_t, uintptr_t

from base.common cimport ALL_GOOD, Entry, Launch, Samples, Strided
from base.lanes cimport vdouble


cdef extern from "cpu/runtime.h" namespace "tmx" nogil:
    ctypedef void (*Task)(int64_t begin, int64_t end, void* context) noexcept nogil

    void use_pool(uintptr_t parallel_for, uintptr_t get_num_threads)
    int64_t thread_count()
    void parallel_for(int64_t n, int64_t grain, Task task, void* context)
    void delay_forks()
    void allow_forks()
    void make_forks_wait()
    void report(int64_t* shared, int64_t value)
    void prefer_huge_pages(void* data, int64_t size)
    void* allocate(int64_t size)

    cppclass Arena:
        bint open()
        T* take[T](int64_t n)


cdef extern from "cpu/convert.h" namespace "tmx" nogil:
    const T* read_tile[T](
        const Strided* tensor, int64_t start, int64_t n, int64_t padded, T* buffer
    )
    void read_into[T](const Strided* tensor, int64_t start, int64_t n, T* target)
    void gather_into[T](
        const Strided* tensor, int64_t start, const int64_t* places, int64_t n, T* to
    )
    void write_tile(const Samples* out, int64_t start, int64_t n, const int32_t* samples)
    void write_tile(const Samples* out, int64_t start, int64_t n, const int64_t* samples)
    void write_at(
        const Samples* out, int64_t start, const int32_t* places, int64_t n, const int64_t* samples
    )
    int64_t write_counts(
        const Samples* out, int64_t start, int64_t n, const double* counts, int64_t limit
    )
    void write_exact[T](const Samples* out, int64_t start, int64_t n, const T* values)
    void write_nearest[T](const Samples* out, int64_t start, int64_t n, const T* values)
    void prepare_output(const Samples* out)

    cppclass Weights:
        const float* narrow
        void read(const Strided* tensor, int64_t start, int64_t n, int64_t padded, double* buffer)
        double at(int64_t i)
        vdouble lanes(int64_t i)
        void prefetch_beyond(int64_t i)


cdef enum:
    OUT_OF_MEMORY = -1  # Reported in place of an index, and so lower than any.


cdef struct Verdict:
    # What the threads of a kernel find.
    int64_t first_bad
    bint stop_at_bad


cdef inline Verdict open_verdict(const Launch* launch) noexcept nogil:
    return Verdict(ALL_GOOD, launch.first_bad != NULL)


cdef inline bint may_stop(const Verdict* verdict, int64_t index) noexcept nogil:
    """Whether the call will raise an error for an earlier index."""
    return verdict.stop_at_bad and verdict.first_bad < index


cdef inline const char* deliver(int64_t first_bad, const Launch* launch) noexcept nogil:
    """What a kernel's entry returns."""
    if first_bad == OUT_OF_MEMORY:
        return "no memory for the scratch of one row"
    if launch.first_bad:
        launch.first_bad[0] = first_bad
    return NULL


cdef inline object exported(Entry entry):
    """For a module's ENTRIES, from which torchmx/_backend/cpu.py takes its kernels."""
    from torchmx._backend.pool import GET_NUM_THREADS, PARALLEL_FOR

    use_pool(PARALLEL_FOR, GET_NUM_THREADS)
    return <uintptr_t>entry
