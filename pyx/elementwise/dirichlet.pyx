"""The CPU kernel of `sample_dirichlet`. csrc/elementwise/dirichlet_rule.h defines its result.

It works on a group of whole rows at a time: as many as fill a tile, or one.
"""
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from base.common cimport ALL_GOOD, Launch, ceil_div
from base.heads cimport PADDED_TILE, TILE
from base.lanes cimport LANES, WIDE_LANES, doubles, greatest, load_wide, store, vdouble
from base.runtime cimport (OUT_OF_MEMORY, Arena, Verdict, deliver, exported, may_stop, open_verdict,
                           parallel_for, prepare_output, report, write_exact)
from elementwise.attempts cimport RuleInLanes, Tile, open_tiles, settle
from elementwise.columns cimport read_wide
from elementwise.jobs cimport ElementwiseJob


cdef extern from "elementwise/dirichlet_rule.h" namespace "tmx" nogil:
    cppclass Format "tmx::Format<double>":
        pass

    RuleInLanes dirichlet_in_lanes "tmx::rule_in_lanes<tmx::DirichletRule>"()
    Format format_of "tmx::format_of<double>"(int dtype)
    vdouble dirichlet_mass(vdouble alpha, vdouble under)
    double dirichlet_total(const double* masses, int64_t n)
    vdouble dirichlet_draw(vdouble part, const Format& format)


cdef enum:
    GRAIN = 8192


cdef struct Run:
    const ElementwiseJob* job
    Verdict verdict


cdef inline void subtract_largest(double* row, int64_t n) noexcept nogil:
    """NaN is never the largest."""
    cdef int64_t i, whole = n - n % WIDE_LANES
    cdef vdouble peaks = doubles(-INFINITY)
    cdef double largest = -INFINITY
    for i from 0 <= i < whole by WIDE_LANES:
        peaks = greatest(load_wide(row + i), peaks)
    for i in range(WIDE_LANES if whole else 0):
        largest = peaks[i] if peaks[i] > largest else largest
    for i in range(whole, n):
        largest = row[i] if row[i] > largest else largest
    for i in range(n):
        row[i] -= largest


cdef int64_t draw_rows(Tile* tile, int64_t start, int64_t count, double* values) noexcept nogil:
    """For the `count` elements from `start`. It returns the first that is bad."""
    cdef int64_t at, i, n, first_bad = ALL_GOOD, categories = tile.job.categories
    cdef const double* alpha
    cdef double reciprocal
    cdef Format format = format_of(tile.job.out.dtype)
    for at from 0 <= at < count by TILE:
        first_bad = min(first_bad, settle(tile, start + at, min(TILE, count - at), values + at))
    store(values + count, doubles(0))
    for at from 0 <= at < count by categories:
        subtract_largest(values + at, categories)
    for at from 0 <= at < count by TILE:
        n = min(TILE, count - at)
        alpha = read_wide(&tile.columns[0], start + at, n)
        for i from 0 <= i < n by WIDE_LANES:
            store(values + at + i, dirichlet_mass(load_wide(alpha + i), load_wide(values + at + i)))
    for at from 0 <= at < count by categories:
        reciprocal = 1 / dirichlet_total(values + at, categories)
        if reciprocal == INFINITY:
            first_bad = min(first_bad, start + at)
        for i in range(at, at + categories):
            values[i] *= reciprocal
    for i from 0 <= i < count by WIDE_LANES:
        store(values + i, dirichlet_draw(load_wide(values + i), format))
    write_exact[double](&tile.job.out, start, count, values)
    return first_bad


cdef void draw_range(int64_t row, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef int64_t categories = run.job.categories, group = max(1, TILE // categories), rows
    cdef double short_rows[PADDED_TILE]
    cdef double* values = short_rows
    cdef Arena arena
    cdef Tile tile
    if categories > TILE:
        arena.take[double](categories + LANES)
        if not arena.open():
            report(&run.verdict.first_bad, OUT_OF_MEMORY)
            return
        values = arena.take[double](categories + LANES)
    open_tiles(&tile, run.job, dirichlet_in_lanes())
    while row < end and not may_stop(&run.verdict, row * categories):
        rows = min(group, end - row)
        report(&run.verdict.first_bad,
               draw_rows(&tile, row * categories, rows * categories, values))
        row += rows


cdef const char* sample(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first element of the result whose concentration is bad."""
    cdef Run run
    run.job, run.verdict = <const ElementwiseJob*>job, open_verdict(launch)
    cdef int64_t categories = run.job.categories
    prepare_output(&run.job.out)
    parallel_for(run.job.out.count // categories, ceil_div(GRAIN, categories), draw_range, &run)
    return deliver(run.verdict.first_bad, launch)


ENTRIES = {"dirichlet": exported(sample)}
