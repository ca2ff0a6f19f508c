"""The CPU kernels for packed strings: identities (csrc/tables/strings.h), buckets and copies."""
from libc.stdint cimport int64_t, uint64_t

from base.common cimport ALL_GOOD, Launch
from base.runtime cimport deliver, exported, parallel_for, prefer_huge_pages, report
from tables.jobs cimport NO_ROW, TABLE_LAYOUT, BucketJob, CopyJob, IdentifyJob
from tables.probe cimport TILE, probe_tile
from tables.string_probe cimport IMPOSTOR, TextTile, confirm_tile, identify_tile


cdef enum:
    GRAIN = 4096


cdef struct Identify:
    IdentifyJob job
    int64_t first_damaged


cdef struct Assign:
    BucketJob job
    int64_t first_damaged


cdef void identify_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Identify* run = <Identify*>context
    cdef const IdentifyJob* job = &run.job
    cdef TextTile tile
    cdef uint64_t rows[TILE]
    cdef uint64_t* out
    cdef int64_t n, damaged
    while start < end and start < run.first_damaged:
        n, out = min(TILE, end - start), job.out + start
        damaged = identify_tile(&job.strings, start, n, job.table.header.seed, out, &tile)
        if damaged < 0 and tile.long_count and job.stored.is_given():
            damaged = probe_tile(&job.table, <int64_t*>out, n, rows, NO_ROW, False)
            if damaged < 0:
                damaged = confirm_tile(&job.stored, &tile, rows, out, IMPOSTOR)
        if damaged >= 0:
            report(&run.first_damaged, start + damaged)
        start += n


cdef const char* identify(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first string that meets damage."""
    cdef Identify run
    run.job, run.first_damaged = (<IdentifyJob*>job)[0], ALL_GOOD
    if run.job.table.header.layout != TABLE_LAYOUT:
        return deliver(0, launch)
    prefer_huge_pages(run.job.out, 8 * run.job.strings.count)
    parallel_for(run.job.strings.count, GRAIN, identify_range, &run)
    return deliver(run.first_damaged, launch)


cdef void assign_range(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef Assign* run = <Assign*>context
    cdef int64_t i
    for i in range(begin, end):
        if not run.job.assign(i):
            report(&run.first_damaged, i)
            return


cdef const char* assign_buckets(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first string with damaged offsets."""
    cdef Assign run
    run.job, run.first_damaged = (<BucketJob*>job)[0], ALL_GOOD
    parallel_for(run.job.keys.count, GRAIN, assign_range, &run)
    return deliver(run.first_damaged, launch)


cdef void copy_range(int64_t begin, int64_t end, void* job) noexcept nogil:
    cdef int64_t i
    for i in range(begin, end):
        (<CopyJob*>job).copy(i)


cdef const char* copy_strings(const void* job, const Launch* launch) noexcept nogil:
    parallel_for((<CopyJob*>job).count, GRAIN, copy_range, <void*>job)
    return NULL


ENTRIES = {
    "identify": exported(identify),
    "assign_buckets": exported(assign_buckets),
    "copy_strings": exported(copy_strings),
}
