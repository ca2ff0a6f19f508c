"""The CPU kernel of csrc/tables/sums.h.

Threads share out the columns of wide rows, or else the totals. Either keeps the order of each sum.
"""
from libc.stdint cimport int64_t, uint64_t

from base.common cimport Launch
from base.runtime cimport exported, parallel_for, thread_count
from tables.jobs cimport SumJob, place_among


cdef enum:
    TILE = 512
    WIDE = 256
    # Every thread reads all the numbers, so more threads than this would gain little.
    MOST_SHARES = 8
    GRAIN = 1 << 16  # In elements.
    # So many neighbouring totals have one thread, so that two rarely write to one cache line.
    NEIGHBOURS = 16


cdef struct Run:
    const SumJob* job
    int64_t shares


cdef void add_share(const Run* run, int64_t share, int64_t begin, int64_t end) noexcept nogil:
    """For columns `begin` to `end`."""
    cdef const uint64_t* numbers = <const uint64_t*>run.job.numbers
    cdef int64_t places[TILE]
    cdef int64_t start, i, n, count = run.job.count, shares = run.shares
    for start from 0 <= start < count by TILE:
        n = 0
        for i in range(start, min(start + TILE, count)):
            places[n] = i
            n += shares == 1 or share == place_among(
                numbers[i] // NEIGHBOURS * <uint64_t>0x9E3779B97F4A7C15, shares
            )
        run.job.add_in_turn(places, n, begin, end)


cdef void add_columns(int64_t begin, int64_t end, void* run) noexcept nogil:
    add_share(<Run*>run, 0, begin, end)


cdef void add_shares(int64_t first, int64_t last, void* run) noexcept nogil:
    cdef int64_t share
    for share in range(first, last):
        add_share(<Run*>run, share, 0, (<Run*>run).job.width)


cdef const char* add_rows(const void* job, const Launch* launch) noexcept nogil:
    cdef Run run = Run(<SumJob*>job, 1)
    if run.job.width > WIDE:
        parallel_for(run.job.width, WIDE, add_columns, &run)
    else:
        run.shares = min(thread_count(), MOST_SHARES, 1 + run.job.count * run.job.width // GRAIN)
        parallel_for(run.shares, 1, add_shares, &run)
    return NULL


ENTRIES = {"add_rows": exported(add_rows)}
