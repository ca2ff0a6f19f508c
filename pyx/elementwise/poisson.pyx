"""The CPU kernel of `sample_poisson`.

A rate with many draws gets a guide table. All other draws are made a tile at a time. Both give the
count of csrc/elementwise/poisson_rule.h.
"""
from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t

from base.common cimport Launch
from base.guide cimport (CELL_GROUP, Guide, draw_guided, fill_cells, place_guide, plan_guide,
                         seal_thresholds, store_thresholds)
from base.heads cimport PADDED_TILE, TILE, fill_heads
from base.lanes cimport WIDE_LANES, doubles, load_wide
from base.runtime cimport (Arena, deliver, exported, may_stop, open_verdict, parallel_for,
                           prepare_output)
from elementwise.jobs cimport PoissonJob
from elementwise.poisson_tile cimport PoissonRun, draw_tile, finish_tile
from elementwise.shortcuts cimport EXPANSION_MAX_RATE


cdef extern from "elementwise/poisson_rule.h" namespace "tmx" nogil:
    ctypedef struct Support:
        int64_t first, last
        double first_weight, total

    Support poisson_support(double rate, double cutoff)


cdef enum:
    GRAIN = 8192
    # A guide table repays its set-up after this many draws, plus some for each of its entries.
    GUIDE_MIN_DRAWS = 512
    GUIDE_DRAWS_PER_ROOT = 128


cdef void set_thresholds(Guide* guide, double rate, Support support) noexcept nogil:
    cdef double sums[WIDE_LANES]
    cdef double weight = support.first_weight, total = 0
    cdef int64_t i, lane
    for i from 0 <= i < guide.size by WIDE_LANES:
        for lane in range(WIDE_LANES):
            total += weight
            sums[lane] = total
            weight *= rate / (support.first + i + lane + 1)
        store_thresholds(guide.thresholds + i, load_wide(sums), doubles(2.0**32 / support.total))
    seal_thresholds(guide)


cdef bint draw_shared_rate(PoissonRun* run, int64_t start, int64_t end) noexcept nogil:
    """Draw a range that has one rate through a guide table. False if that would not pay."""
    cdef double rate = run.job.rates.real_at(start // run.job.draws)
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t counts[PADDED_TILE]
    cdef int32_t pending[PADDED_TILE]
    cdef Guide guide
    cdef Arena arena
    cdef int64_t n, i, doubts
    if not 0 <= rate < EXPANSION_MAX_RATE:
        return False
    if end - start < GUIDE_MIN_DRAWS + GUIDE_DRAWS_PER_ROOT * sqrt(rate):
        return False
    # What this cut-off leaves out is far under a threshold's unit, and the exact rule reaches it.
    cdef Support support = poisson_support(rate, 2.0**-42)
    if support.last > run.largest:
        return False
    plan_guide(&guide, support.last - support.first + 1, end - start)
    place_guide(&guide, &arena)
    if not arena.open():
        return False
    place_guide(&guide, &arena)
    set_thresholds(&guide, rate, support)
    fill_cells(0, guide.cells // CELL_GROUP, &guide)
    while start < end:
        n = min(TILE, end - start)
        fill_heads(&run.job.keys, start, n, heads)
        doubts = draw_guided(&guide, heads, n, counts, pending)
        for i in range(n):
            counts[i] += <int32_t>support.first
        finish_tile(run, start, n, heads, counts, pending, doubts)
        start += n
    return True


cdef void draw_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef PoissonRun* run = <PoissonRun*>context
    cdef int64_t draws = run.job.draws, stop, n
    while start < end:
        stop = end
        if draws >= GUIDE_MIN_DRAWS:
            stop = min(end, (start // draws + 1) * draws)
            if draw_shared_rate(run, start, stop):
                start = stop
        while start < stop:
            if may_stop(&run.verdict, start):
                return
            n = min(TILE, stop - start)
            draw_tile(run, start, n)
            start += n


cdef const char* sample(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first bad element of the result."""
    cdef PoissonRun run
    run.job, run.verdict = (<PoissonJob*>job)[0], open_verdict(launch)
    run.largest = run.job.out.largest()
    prepare_output(&run.job.out)
    parallel_for(run.job.out.count, GRAIN, draw_range, &run)
    return deliver(run.verdict.first_bad, launch)


ENTRIES = {"poisson": exported(sample)}
