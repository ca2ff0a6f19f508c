"""The CPU kernel of `sample_binomial`."""
from libc.stdint cimport int32_t, int64_t

from base.common cimport I64, U64, Launch
from base.heads cimport PADDED_TILE, TILE, fill_heads
from base.runtime cimport (Verdict, deliver, exported, may_stop, open_verdict, parallel_for,
                           prepare_output, report, write_counts)
from elementwise.binomial_tile cimport Binomials, draw_binomials
from elementwise.columns cimport Column, open_column, read_wide
from elementwise.jobs cimport MAX_TRIALS, ElementwiseJob, largest_binomial, trials_at


cdef enum:
    GRAIN = 8192


cdef struct Run:
    const ElementwiseJob* job
    Verdict verdict


cdef void refuse_rounded_trials(
    const ElementwiseJob* job, const Binomials* tile, double* successes
) noexcept nogil:
    cdef int64_t i, at_the_limit = 0
    if job.inputs[0].tensor.data == NULL or job.inputs[0].tensor.dtype not in (I64, U64):
        return
    for i in range(tile.n):
        at_the_limit += tile.trials[i] == MAX_TRIALS
    for i in range(tile.n if at_the_limit else 0):
        if trials_at(job.inputs[0], tile.start + i) != tile.trials[i]:
            successes[i] = -1


cdef void draw_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef Column trials, p
    cdef int32_t heads[PADDED_TILE]
    cdef double successes[TILE]
    cdef Binomials tile
    cdef int64_t limit = largest_binomial(run.job.inputs[0], run.job.out)
    tile.heads, tile.keys = heads, &run.job.keys
    tile.places = NULL
    open_column(&trials, &run.job.inputs[0])
    open_column(&p, &run.job.inputs[1])
    while start < end and not may_stop(&run.verdict, start):
        tile.start, tile.n = start, min(TILE, end - start)
        tile.trials, tile.p = read_wide(&trials, start, tile.n), read_wide(&p, start, tile.n)
        fill_heads(tile.keys, start, tile.n, heads)
        draw_binomials(&tile, successes)
        refuse_rounded_trials(run.job, &tile, successes)
        report(&run.verdict.first_bad, write_counts(&run.job.out, start, tile.n, successes, limit))
        start += TILE


cdef const char* sample(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first bad element of the result."""
    cdef Run run
    run.job, run.verdict = <const ElementwiseJob*>job, open_verdict(launch)
    prepare_output(&run.job.out)
    parallel_for(run.job.out.count, GRAIN, draw_range, &run)
    return deliver(run.verdict.first_bad, launch)


ENTRIES = {"binomial": exported(sample)}
