"""The CPU kernel that builds the hash table of csrc/table.h.

Each thread owns a range of buckets and inserts, in order, the keys whose home is there, so there
are no locks and the first of equal keys wins. A key that would cross into the next range waits
until the threads are done.
"""
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

from jobs cimport (EMPTY, HEADER_TAGS, MAX_PROBES, TABLE_LAYOUT, Bucket, BuildJob, Header,
                   Table, set_build_job)
from lanes cimport lowest_bit, matching_slots, prefetch
from runtime cimport connect_to_torch, parallel_for, prefer_huge_pages, read_tile, thread_count

connect_to_torch()


cdef enum:
    TILE = 1024
    AHEAD = 32
    # Each thread reads every key to find its own, so more of them would gain little.
    MAX_PARTS = 16
    MIN_PART_BUCKETS = 16384
    MAX_WAITING = 256


cdef struct Part:
    int64_t begin, end, added, waiting
    bint crowded
    uint64_t waiting_tags[MAX_WAITING]
    uint64_t waiting_payloads[MAX_WAITING]


cdef struct Build:
    BuildJob job
    Part parts[MAX_PARTS]


cdef void postpone(Part* part, uint64_t tag, uint64_t payload) noexcept nogil:
    cdef int64_t i
    for i in range(part.waiting):
        if part.waiting_tags[i] == tag:
            return
    if part.waiting == MAX_WAITING:
        part.crowded = True
        return
    part.waiting_tags[part.waiting], part.waiting_payloads[part.waiting] = tag, payload
    part.waiting += 1


cdef inline bint insert(
    const Table* table, Part* part, int64_t index, int64_t end, uint64_t tag, uint64_t payload
) noexcept nogil:
    """Insert from bucket `index` on, but short of bucket `end`. True if the key is new."""
    cdef Bucket* bucket
    cdef uint32_t free
    cdef int64_t _
    if tag < HEADER_TAGS:
        if table.header.present[tag]:
            return False
        table.header.present[tag], table.header.payload[tag] = 1, payload
        return True
    for _ in range(MAX_PROBES):
        bucket = table.buckets + index
        if matching_slots(bucket.tag, tag):
            return False
        free = matching_slots(bucket.tag, EMPTY)
        if free:
            bucket.tag[lowest_bit(free)], bucket.payload[lowest_bit(free)] = tag, payload
            return True
        if index + 1 == end:
            postpone(part, tag, payload)
            return False
        index = table.after(index)
    part.crowded = True
    return False


cdef void fill_part(const BuildJob* job, Part* part) noexcept nogil:
    cdef Table table = job.table
    cdef int64_t buffer[TILE]
    cdef int64_t homes[TILE + 1]
    cdef int64_t places[TILE + 1]
    cdef const int64_t* keys
    cdef int64_t start = 0, n, i, own, at, added = 0, begin = part.begin, end = part.end
    memset(table.buckets + begin, 0, (end - begin) * sizeof(Bucket))
    while start < job.keys.count and not part.crowded:
        n = min(TILE, job.keys.count - start)
        keys = read_tile[int64_t](&job.keys, start, n, n, buffer)
        own = 0
        for i in range(n):
            at = table.home(keys[i] ^ job.seed)
            homes[own], places[own] = at, i
            own += (begin <= at) & (at < end)
        for i in range(min(own, AHEAD)):
            prefetch(table.buckets + homes[i])
        for i in range(own):
            prefetch(table.buckets + homes[min(i + AHEAD, own - 1)])
            at = start + places[i]
            added += insert(
                &table, part, homes[i], end, keys[places[i]] ^ job.seed,
                job.values.load(at) if job.values.data else <uint64_t>at,
            )
        start += n
    part.added = added


cdef void fill_parts(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef Build* run = <Build*>context
    cdef int64_t i
    for i in range(begin, end):
        fill_part(&run.job, run.parts + i)


def build(slots, keys, values, int64_t seed):
    """Fill the uninitialized `slots`."""
    cdef Build run
    set_build_job(&run.job, slots, keys, values, seed)
    cdef Table* table = &run.job.table
    cdef Header* header = table.header
    cdef Part* part
    cdef int64_t p, i, buckets = table.bucket_count
    cdef int64_t parts = max(1, min(thread_count(), MAX_PARTS, buckets // MIN_PART_BUCKETS))
    with nogil:
        prefer_huge_pages(header, (buckets + 1) * sizeof(Bucket))
        memset(header, 0, sizeof(Header))
        header.layout, header.seed = TABLE_LAYOUT, run.job.seed
        for p in range(parts):
            part = run.parts + p
            part.begin, part.end = buckets * p // parts, buckets * (p + 1) // parts
            part.waiting = part.crowded = 0
        parallel_for(parts, 1, fill_parts, &run)
        for p in range(parts):
            part = run.parts + p
            for i in range(part.waiting):
                part.added += insert(
                    table, part, table.home(part.waiting_tags[i]), -1,
                    part.waiting_tags[i], part.waiting_payloads[i],
                )
            header.size += part.added
            header.crowded |= part.crowded
