"""The CPU kernel of every rule in csrc/elementwise/rules.h."""
from cython cimport floating
from libc.stdint cimport int64_t

from base.common cimport ALL_GOOD, F32, F64, Launch
from base.heads cimport PADDED_TILE, TILE
from base.lanes cimport LANES
from base.runtime cimport (Verdict, deliver, exported, may_stop, open_verdict, parallel_for,
                           prepare_output, report, write_exact)
from elementwise.attempts cimport RATE, RuleInLanes, Tile, open_tiles, settle
from elementwise.jobs cimport ElementwiseJob
from elementwise.poisson_tile cimport PoissonRun, draw_tile


cdef extern from "elementwise/rules.h" namespace "tmx" nogil:
    RuleInLanes rule_at "tmx::listed_rule_in_lanes<tmx::Rules>"(int place)


cdef enum:
    GRAIN = 16384


cdef struct Run:
    const ElementwiseJob* job
    Verdict verdict


cdef int64_t write_draws(Tile* tile, int64_t start, int64_t n, floating* buffer) noexcept nogil:
    cdef int64_t first_bad
    if tile.job.out.dtype == (F32 if sizeof(floating) == 4 else F64) and n % LANES == 0:
        return settle(tile, start, n, <floating*>tile.job.out.data + start)
    first_bad = settle(tile, start, n, buffer)
    write_exact(&tile.job.out, start, n, buffer)
    return first_bad


cdef int64_t write_poisson_counts(
    Tile* tile, int64_t start, int64_t n, double* rates
) noexcept nogil:
    """The tile's rates are a Poisson job of their own, which also finds those that are NaN."""
    cdef PoissonRun run
    settle(tile, start, n, rates)
    run.job.rates.data, run.job.rates.dtype, run.job.rates.dims = rates, F64, 1
    run.job.rates.count, run.job.rates.sizes[0], run.job.rates.strides[0] = n, n, 1
    run.job.keys, run.job.out, run.job.draws = tile.job.keys, tile.job.out.part(start, n), 1
    run.job.keys.stream += 1
    run.job.keys.skipped += start
    run.largest, run.verdict = run.job.out.largest(), Verdict(ALL_GOOD, False)
    draw_tile(&run, 0, n)
    return ALL_GOOD if run.verdict.first_bad == ALL_GOOD else start + run.verdict.first_bad


cdef void draw_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef Tile tile
    cdef double buffer[PADDED_TILE]
    cdef int64_t n, first_bad
    open_tiles(&tile, run.job, rule_at(run.job.rule))
    while start < end and not may_stop(&run.verdict, start):
        n = min(TILE, end - start)
        if tile.rule.result == RATE:
            first_bad = write_poisson_counts(&tile, start, n, buffer)
        elif run.job.out.dtype == F64:
            first_bad = write_draws(&tile, start, n, &buffer[0])
        else:
            first_bad = write_draws(&tile, start, n, <float*>buffer)
        report(&run.verdict.first_bad, first_bad)
        start += n


cdef const char* sample(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first bad element of the result."""
    cdef Run run
    run.job, run.verdict = <const ElementwiseJob*>job, open_verdict(launch)
    prepare_output(&run.job.out)
    parallel_for(run.job.out.count, GRAIN, draw_range, &run)
    return deliver(run.verdict.first_bad, launch)


ENTRIES = {"elementwise": exported(sample)}
