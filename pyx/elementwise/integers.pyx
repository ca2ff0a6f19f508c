"""The CPU kernel of `sample_integers`."""
from libc.stdint cimport int64_t, uint64_t

from base.common cimport I64, Input, Launch
from base.heads cimport TILE
from base.integers cimport fill_below
from base.runtime cimport (Verdict, deliver, exported, may_stop, open_verdict, parallel_for,
                           prepare_output, read_tile, report, write_exact)
from elementwise.columns cimport is_constant_over
from elementwise.jobs cimport ElementwiseJob


cdef extern from "elementwise/integers_rule.h" namespace "tmx" nogil:
    cppclass IntegerLimits:
        bint allow(int64_t low, int64_t high)

    IntegerLimits limits_of(const ElementwiseJob* job)


cdef enum:
    GRAIN = 32768


cdef struct Run:
    const ElementwiseJob* job
    Verdict verdict


cdef const int64_t* read_ends(
    const Input* source, int64_t start, int64_t n, int64_t* buffer
) noexcept nogil:
    cdef int64_t i, number = source.integer
    if source.tensor.data:
        return read_tile[int64_t](&source.tensor, start, n, n, buffer)
    for i in range(n):
        buffer[i] = number
    return buffer


cdef void draw_tile(Run* run, IntegerLimits limits, int64_t start, int64_t n) noexcept nogil:
    cdef const ElementwiseJob* job = run.job
    cdef int64_t buffers[3][TILE + 8]
    cdef uint64_t spans[TILE]
    cdef bint is_shared = (
        is_constant_over(&job.inputs[0], start, n) and is_constant_over(&job.inputs[1], start, n)
    )
    cdef int64_t i, ranges = 1 if is_shared else n, good = 0
    cdef const int64_t* lows = read_ends(&job.inputs[0], start, ranges, buffers[0])
    cdef const int64_t* highs = read_ends(&job.inputs[1], start, ranges, buffers[1])
    cdef uint64_t low = lows[0]
    cdef uint64_t* results = <uint64_t*>buffers[2]
    for i in range(ranges):
        good += limits.allow(lows[i], highs[i])
        spans[i] = <uint64_t>highs[i] - <uint64_t>lows[i]
    if job.out.dtype == I64:
        results = <uint64_t*>job.out.data + start
    fill_below(&job.keys, start, n, spans, is_shared, results)
    if not is_shared:
        for i in range(n):
            results[i] += <uint64_t>lows[i]
    elif low:
        for i in range(n):
            results[i] += low
    if job.out.dtype != I64:
        write_exact(&job.out, start, n, <int64_t*>results)
    for i in range(n if good < ranges else 0):
        if is_shared or not limits.allow(lows[i], highs[i]):
            job.out.store(start + i, -1)
            report(&run.verdict.first_bad, start + i)


cdef void draw_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef IntegerLimits limits = limits_of(run.job)
    while start < end and not may_stop(&run.verdict, start):
        draw_tile(run, limits, start, min(TILE, end - start))
        start += TILE


cdef const char* sample(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first bad element of the result."""
    cdef Run run = Run(<const ElementwiseJob*>job, open_verdict(launch))
    prepare_output(&run.job.out)
    parallel_for(run.job.out.count, GRAIN, draw_range, &run)
    return deliver(run.verdict.first_bad, launch)


ENTRIES = {"integers": exported(sample)}
