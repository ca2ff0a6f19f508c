"""The CPU kernel that probes the hash table of csrc/table.h.

Each key's bucket is prefetched some keys ahead, so that many cache misses overlap. The few keys
that their home bucket does not settle wait until the end of the tile.
"""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from common cimport ALL_GOOD
from jobs cimport (EMPTY, HEADER_TAGS, MAX_PROBES, NO_ROW, PAYLOAD, PRESENCE, ROW, SLOTS,
                   TABLE_LAYOUT, LookupJob, Table, Values, set_lookup_job)
from lanes cimport lowest_bit, match_four, matching_slots, prefetch
from runtime cimport connect_to_torch, parallel_for, prefer_huge_pages, read_tile, report

connect_to_torch()


cdef enum:
    TILE = 1024
    AHEAD = 32
    GRAIN = 8192


cdef struct Lookup:
    LookupJob job
    int64_t first_damaged


cdef enum Outcome:
    ABSENT
    FOUND
    ENDLESS


cdef Outcome find(const Table* table, uint64_t tag, uint64_t* payload) noexcept nogil:
    """The whole probe for one key."""
    cdef int64_t _, index = table.home(tag)
    cdef uint32_t matches
    if tag < HEADER_TAGS:
        payload[0] = table.header.payload[tag]
        return FOUND if table.header.present[tag] else ABSENT
    for _ in range(MAX_PROBES):
        matches = matching_slots(table.buckets[index].tag, tag)
        if matches:
            payload[0] = table.buckets[index].payload[lowest_bit(matches)]
            return FOUND
        if table.buckets[index].tag[SLOTS - 1] == EMPTY:
            return ABSENT
        index = table.after(index)
    return ENDLESS


cdef inline int64_t probe_tile(
    const Table* shared, const int64_t* keys, int64_t n, uint64_t* payloads, uint64_t missing,
    bint presence,
) noexcept nogil:
    """Write each key's payload (1 for `presence`), or `missing`. Return -1, or an endless probe.

    `payloads` has room for a multiple of four.
    """
    cdef Table table = shared[0]
    cdef uint64_t tags[TILE + AHEAD + 8]
    cdef const uint64_t* homes[TILE + AHEAD + 8]
    cdef uint8_t unsettled[TILE]
    cdef int32_t pending[TILE + 1]
    cdef uint64_t payload, bits, seed = table.header.seed
    cdef int64_t i, k, doubts = 0
    cdef Outcome outcome
    for i in range(n):
        tags[i] = keys[i] ^ seed
    memset(tags + n, 0, 8 * (AHEAD + 4))
    for i in range(AHEAD):
        homes[i] = table.buckets[table.home(tags[i])].tag
        prefetch(homes[i])
    # Hits and misses come in no order, so no branch and no store's address here depends on them.
    for i from 0 <= i < n by 4:
        for k in range(4):
            homes[i + AHEAD + k] = table.buckets[table.home(tags[i + AHEAD + k])].tag
            prefetch(homes[i + AHEAD + k])
        prefetch(keys + i + TILE)
        unsettled[i >> 2] = match_four(homes + i, tags + i, missing, presence, payloads + i)
    memset(unsettled + (n + 3) // 4, 0, 8)
    for i from 0 <= i < n by 32:
        memcpy(&bits, unsettled + (i >> 2), 8)
        while bits:
            k = i + (lowest_bit(bits) >> 3) * 4 + (lowest_bit(bits) & 3)
            prefetch(homes[k] + 8)
            pending[doubts] = k
            doubts += k < n
            bits &= bits - 1
    for i in range(doubts):
        outcome = find(&table, tags[pending[i]], &payload)
        if outcome == ENDLESS:
            return pending[i]
        payloads[pending[i]] = missing if outcome == ABSENT else 1 if presence else payload
    return -1


cdef int64_t copy_rows(
    const LookupJob* job, int64_t start, const uint64_t* rows, int64_t n
) noexcept nogil:
    """Copy the value in each row, or the fallback for NO_ROW. Return -1, or a row out of range."""
    cdef int64_t i, width = job.out.width
    for i in range(n):
        if i + 8 < n:
            prefetch(job.rows.data + rows[i + 8] * width)
        if rows[i] >= <uint64_t>job.rows.count and rows[i] != NO_ROW:
            return i
        memcpy(
            job.out.data + (start + i) * width,
            job.fallback.data if rows[i] == NO_ROW else job.rows.data + rows[i] * width,
            width,
        )
    return -1


cdef void look_up_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Lookup* run = <Lookup*>context
    cdef const LookupJob* job = &run.job
    cdef Values out = job.out
    cdef int64_t buffer[TILE]
    cdef uint64_t narrow[TILE]
    cdef const int64_t* keys
    cdef uint64_t* payloads
    cdef uint64_t missing = job.fallback.load(0) if job.answer == PAYLOAD else NO_ROW
    cdef bint in_place
    cdef int64_t n, i, damaged
    while start < end:
        n = min(TILE, end - start)
        keys = read_tile[int64_t](&job.keys, start, n, n, buffer)
        in_place = job.answer == PAYLOAD and out.width == 8 and n % 4 == 0
        payloads = <uint64_t*>out.data + start if in_place else narrow
        if job.answer == PRESENCE:
            damaged = probe_tile(&job.table, keys, n, payloads, 0, True)
        else:
            damaged = probe_tile(&job.table, keys, n, payloads, missing, False)
        if job.answer == ROW:
            damaged = damaged if damaged >= 0 else copy_rows(job, start, payloads, n)
        elif not in_place:
            for i in range(n):
                out.store(start + i, payloads[i])
        if damaged >= 0:
            report(&run.first_damaged, start + damaged)
            return
        start += n


def look_up(slots, keys, fallback, rows, out):
    """Fill `out`, and return None, or the index of a key whose probe shows the table is damaged."""
    cdef Lookup run
    set_lookup_job(&run.job, slots, keys, fallback, rows, out)
    if run.job.table.header.layout != TABLE_LAYOUT:
        return 0
    run.first_damaged = ALL_GOOD
    with nogil:
        prefer_huge_pages(run.job.out.data, run.job.out.count * run.job.out.width)
        parallel_for(run.job.keys.count, GRAIN, look_up_range, &run)
    return None if run.first_damaged == ALL_GOOD else run.first_damaged
