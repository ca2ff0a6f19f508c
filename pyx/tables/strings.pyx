"""The CPU kernels for packed strings: identities (csrc/tables/strings.h), buckets and copies."""
from libc.stdint cimport int32_t, int64_t, uint64_t

from base.common cimport ALL_GOOD, Launch
from base.lanes cimport prefetch
from base.runtime cimport deliver, exported, parallel_for, prefer_huge_pages, report
from tables.jobs cimport NO_ROW, TABLE_LAYOUT, BucketJob, CopyJob, IdentifyJob, Span, Text
from tables.probe cimport TILE, probe_tile


cdef extern from "tables/strings.h" namespace "tmx" nogil:
    const uint64_t IMPOSTOR
    uint64_t short_identity(Span string, const Text& text)
    uint64_t long_identity(Span string, uint64_t seed)
    bint same_bytes(Span a, Span b)


cdef enum:
    GRAIN = 4096


cdef struct Identify:
    IdentifyJob job
    int64_t first_damaged


cdef struct Assign:
    BucketJob job
    int64_t first_damaged


cdef int64_t identify_tile(const IdentifyJob* job, int64_t start, int64_t n) noexcept nogil:
    """Return ALL_GOOD, or the index of a string that meets damage."""
    cdef Text strings = job.strings, stored = job.stored
    cdef Span spans[TILE]
    cdef Span matches[TILE]
    cdef int32_t places[TILE + 1]
    cdef int64_t hashes[TILE]
    cdef uint64_t rows[TILE]
    cdef uint64_t* out = job.out + start
    cdef uint64_t seed = job.table.header.seed
    cdef int64_t i, longs = 0
    # Short and long strings come in no order, so all are taken for short, and then the long redone.
    for i in range(n):
        spans[i] = strings.at(start + i)
        if spans[i].length < 0:
            return start + i
        out[i] = short_identity(Span(spans[i].data, spans[i].length & 7), strings)
    for i in range(n):
        places[longs] = i
        longs += spans[i].length >= 8
    for i in range(longs):
        out[places[i]] = hashes[i] = long_identity(spans[places[i]], seed)
    if not stored.is_given():
        return ALL_GOOD

    i = probe_tile(&job.table, hashes, longs, rows, NO_ROW, False)
    if i >= 0:
        return start + places[i]
    for i in range(0 if stored.width else longs):
        prefetch(stored.offset_address(rows[i]))
    for i in range(longs):
        matches[i] = stored.at(rows[i])
        prefetch(matches[i].data)
    for i in range(longs):
        if rows[i] != NO_ROW and not same_bytes(spans[places[i]], matches[i]):
            if matches[i].length < 0:
                return start + places[i]
            out[places[i]] = IMPOSTOR
    return ALL_GOOD


cdef void identify_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Identify* run = <Identify*>context
    while start < end and start < run.first_damaged:
        report(&run.first_damaged, identify_tile(&run.job, start, min(TILE, end - start)))
        start += TILE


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
