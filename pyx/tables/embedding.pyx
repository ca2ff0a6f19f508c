"""The CPU kernel of csrc/tables/embedding.h: a lookup, the hash of unknown ids, and the record."""
from libc.stdint cimport int64_t, uint32_t, uint64_t

from base.common cimport ALL_GOOD, Launch
from base.runtime cimport deliver, exported, parallel_for, read_tile
from tables.jobs cimport MOST_USES, NO_ROW, RowsJob, Usage
from tables.probe cimport TILE, probe_tile


cdef extern from * nogil:
    int64_t atomic_add "__sync_fetch_and_add"(int64_t* total, int64_t amount)


cdef enum:
    GRAIN = 8192


cdef struct Run:
    const RowsJob* job
    int64_t unknown


cdef void find_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef const RowsJob* job = run.job
    cdef int64_t* out = job.out
    cdef int64_t buffer[TILE]
    cdef uint64_t payloads[TILE]
    cdef const int64_t* identities
    cdef int64_t n, i, row, unknown = 0
    cdef uint64_t own_rows = job.own_rows, beyond
    while start < end:
        n = min(TILE, end - start)
        identities = read_tile[int64_t](&job.identities, start, n, n, buffer)
        probe_tile(&job.table, identities, n, payloads, NO_ROW, False)
        beyond = 0  # Its top bit is set by any payload that is no row.
        for i in range(n):
            out[start + i] = payloads[i]
            beyond |= payloads[i] | (own_rows - 1 - payloads[i])
        for i in range(n if job.rows.width or beyond >> 63 else 0):
            out[start + i] = row = job.row_of(start + i, payloads[i])
            unknown += row >= job.own_rows and job.times_of(start + i) != 0
        start += n
    atomic_add(&run.unknown, unknown)


cdef void record(const RowsJob* job) noexcept nogil:
    cdef const int64_t* rows = job.out
    cdef const int64_t* given_times = job.times
    cdef Usage* usage = job.usage
    cdef uint32_t step = job.step
    cdef int64_t i, times, shared = 0, own_rows = job.own_rows
    for i in range(job.ids.count):
        times = given_times[i] if given_times else 1
        if rows[i] >= own_rows:
            shared += times
        elif times:
            usage[rows[i]] = Usage(step, min(usage[rows[i]].uses + times, MOST_USES))
    job.totals.calls += 1
    job.totals.shared += shared


cdef const char* find_rows(const void* job, const Launch* launch) noexcept nogil:
    cdef Run run = Run(<RowsJob*>job, 0)
    parallel_for(run.job.ids.count, GRAIN, find_range, &run)
    if run.job.totals and not (run.unknown and launch.first_bad):
        record(run.job)
    return deliver(ALL_GOOD - run.unknown, launch)


ENTRIES = {"find_rows": exported(find_rows)}
