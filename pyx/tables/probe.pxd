"""Probing the hash table of csrc/tables/slots.h on the CPU.

Each key's bucket is prefetched some keys ahead, so that many cache misses overlap. The few keys
that their home bucket does not settle wait until the end of the tile, and try the next together.
"""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from base.lanes cimport lowest_bit, match_four, matching_slots, prefetch
from tables.jobs cimport EMPTY, HEADER_TAGS, MAX_PROBES, SLOTS, Table


cdef enum:
    TILE = 1024
    AHEAD = 32
    # A key tries so many buckets in vectors, as long as FEW_KEYS keys are left to do so.
    ROUNDS = 4
    FEW_KEYS = 4


cdef enum Outcome:
    ABSENT
    FOUND
    ENDLESS


cdef inline Outcome find(const Table* table, uint64_t tag, uint64_t** payload) noexcept nogil:
    """The whole probe for one key, and where its payload is."""
    cdef int64_t _, index = table.home(tag)
    cdef uint32_t matches
    if tag < HEADER_TAGS:
        payload[0] = &table.header.payload[tag]
        return FOUND if table.header.present[tag] else ABSENT
    for _ in range(MAX_PROBES):
        matches = matching_slots(table.buckets[index].tag, tag)
        if matches:
            payload[0] = &table.buckets[index].payload[lowest_bit(matches)]
            return FOUND
        if table.buckets[index].tag[SLOTS - 1] == EMPTY:
            return ABSENT
        index = table.after(index)
    return ENDLESS


cdef struct Probes:
    # For each key that is still sought: its tag, the bucket to try, and its place in the tile.
    uint64_t tags[TILE + AHEAD + 8]
    const uint64_t* buckets[TILE + AHEAD + 8]
    int32_t places[TILE]
    uint8_t unsettled[TILE]  # Bit k % 4 of byte k // 4 is set if key k must go on.


cdef inline int64_t advance(
    const Table* table, Probes* probes, int64_t n, bint are_in_place
) noexcept nogil:
    """Keep the unsettled among `n` probes, move them to their next buckets, and count them."""
    cdef const uint64_t* first = table.buckets[0].tag
    cdef const uint64_t* last = table.buckets[table.bucket_count - 1].tag
    cdef uint64_t bits
    cdef int64_t i, k, left = 0
    if n % 4:
        probes.unsettled[n // 4] &= (1 << n % 4) - 1
    memset(probes.unsettled + (n + 3) // 4, 0, 8)
    for i from 0 <= i < n by 32:
        memcpy(&bits, probes.unsettled + (i >> 2), 8)
        while bits:
            k = i + (lowest_bit(bits) >> 3) * 4 + (lowest_bit(bits) & 3)
            probes.tags[left] = probes.tags[k]
            probes.places[left] = k if are_in_place else probes.places[k]
            probes.buckets[left] = first if probes.buckets[k] == last else probes.buckets[k] + 8
            prefetch(probes.buckets[left])
            left += 1
            bits &= bits - 1
    return left


cdef inline int64_t probe_tile(
    const Table* shared, const int64_t* keys, int64_t n, uint64_t* payloads, uint64_t missing,
    bint presence,
) noexcept nogil:
    """Write each key's payload (1 for `presence`), or `missing`. Return -1, or an endless probe.

    `payloads` has room for a multiple of four. The result is that of calling `find` on each key.
    """
    cdef Table table = shared[0]
    cdef Probes probes
    cdef uint64_t* tags = probes.tags
    cdef const uint64_t** buckets = probes.buckets
    cdef uint8_t* unsettled = probes.unsettled
    cdef uint64_t found[TILE]
    cdef uint64_t* payload
    cdef uint64_t seed = table.header.seed
    cdef int64_t _, i, k
    cdef Outcome outcome
    for i in range(n):
        tags[i] = keys[i] ^ seed
    memset(tags + n, 0, 8 * (AHEAD + 4))
    for i in range(AHEAD):
        buckets[i] = table.buckets[table.home(tags[i])].tag
        prefetch(buckets[i])
    # Hits and misses come in no order, so no branch and no store's address here depends on them.
    for i from 0 <= i < n by 4:
        for k in range(4):
            buckets[i + AHEAD + k] = table.buckets[table.home(tags[i + AHEAD + k])].tag
            prefetch(buckets[i + AHEAD + k])
        prefetch(keys + i + TILE)
        unsettled[i >> 2] = match_four(buckets + i, tags + i, missing, presence, payloads + i)
    n = advance(&table, &probes, n, True)
    for _ in range(1, ROUNDS):
        if n < FEW_KEYS:
            break
        for i from 0 <= i < n by 4:  # Past `n` lie the probes of earlier rounds.
            unsettled[i >> 2] = match_four(buckets + i, tags + i, missing, presence, found + i)
        for i in range(n):
            payloads[probes.places[i]] = found[i]
        n = advance(&table, &probes, n, False)
    for i in range(n):
        outcome, k = find(&table, tags[i], &payload), probes.places[i]
        if outcome == ENDLESS:
            return k
        payloads[k] = missing if outcome == ABSENT else 1 if presence else payload[0]
    return -1
