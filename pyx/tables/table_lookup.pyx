"""The CPU kernel that looks keys up."""
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from base.common cimport ALL_GOOD, Launch
from base.lanes cimport prefetch
from base.runtime cimport deliver, exported, parallel_for, prefer_huge_pages, read_tile, report
from tables.jobs cimport (NO_ROW, PAYLOAD, PRESENCE, ROW, TABLE_LAYOUT, LookupJob, StringLookupJob,
                          Table, Values)
from tables.probe cimport TILE, probe_tile
from tables.string_probe cimport TextTile, confirm_tile, identify_tile


cdef enum:
    GRAIN = 8192


cdef struct Lookup:
    const LookupJob* job
    const StringLookupJob* of_strings  # Null for integer keys.
    int64_t first_damaged


cdef int64_t copy_rows(
    const LookupJob* job, int64_t start, const uint64_t* rows, int64_t n
) noexcept nogil:
    """Copy the value in each row, or the fallback for NO_ROW. Return -1, or a row out of range."""
    cdef Values table = job.rows
    cdef const char* sources[TILE]
    cdef uintptr_t source, is_absent, fallback = <uintptr_t>job.fallback.data
    cdef char* out = job.out.data + start * table.width
    cdef int64_t i
    for i in range(n):
        if rows[i] + 1 > <uint64_t>table.count:  # NO_ROW wraps to 0.
            return i
        # In integers, since NO_ROW points outside the table. A branch would be mispredicted.
        source, is_absent = <uintptr_t>table.data + rows[i] * table.width, rows[i] == NO_ROW
        sources[i] = <const char*>(source + ((fallback - source) & -is_absent))
        if table.width <= 64:
            prefetch(sources[i])
    if table.width == 8:
        for i in range(n):
            memcpy(out + 8 * i, sources[i], 8)
    else:
        for i in range(n):
            prefetch(sources[min(i + 8, n - 1)])
            memcpy(out + table.width * i, sources[i], table.width)
    return -1


cdef int64_t probe_strings(
    const StringLookupJob* job, int64_t start, int64_t n, uint64_t* payloads, uint64_t missing
) noexcept nogil:
    """As `probe_tile`, but it also returns the place of a string that meets damaged offsets."""
    cdef const Table* table = &job.lookup.table
    cdef TextTile tile
    cdef uint64_t identities[TILE]
    cdef int64_t i, damaged
    damaged = identify_tile(&job.strings, start, n, table.header.seed, identities, &tile)
    if damaged < 0:
        damaged = probe_tile(table, <int64_t*>identities, n, payloads, NO_ROW, False)
    if damaged < 0:
        damaged = confirm_tile(&job.stored, &tile, payloads, payloads, NO_ROW)
    if job.lookup.answer == PRESENCE:
        for i in range(n):
            payloads[i] = payloads[i] != NO_ROW
    elif missing != NO_ROW:
        for i in range(n):
            payloads[i] = missing if payloads[i] == NO_ROW else payloads[i]
    return damaged


cdef void look_up_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Lookup* run = <Lookup*>context
    cdef const LookupJob* job = run.job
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
        in_place = job.answer == PAYLOAD and out.width == 8 and n % 4 == 0
        payloads = <uint64_t*>out.data + start if in_place else narrow
        if run.of_strings:
            damaged = probe_strings(run.of_strings, start, n, payloads, missing)
        elif job.answer == PRESENCE:
            keys = read_tile[int64_t](&job.keys, start, n, n, buffer)
            damaged = probe_tile(&job.table, keys, n, payloads, 0, True)
        else:
            keys = read_tile[int64_t](&job.keys, start, n, n, buffer)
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


cdef const char* run_lookup(Lookup run, const Launch* launch) noexcept nogil:
    """It reports the first key that meets damage."""
    if run.job.table.header.layout != TABLE_LAYOUT:
        return deliver(0, launch)
    prefer_huge_pages(run.job.out.data, run.job.out.count * run.job.out.width)
    parallel_for(run.job.out.count, GRAIN, look_up_range, &run)
    return deliver(run.first_damaged, launch)


cdef const char* look_up(const void* job, const Launch* launch) noexcept nogil:
    return run_lookup(Lookup(<LookupJob*>job, NULL, ALL_GOOD), launch)


cdef const char* look_up_strings(const void* job, const Launch* launch) noexcept nogil:
    cdef const StringLookupJob* whole = <StringLookupJob*>job
    return run_lookup(Lookup(&whole.lookup, whole, ALL_GOOD), launch)


ENTRIES = {"look_up": exported(look_up), "look_up_strings": exported(look_up_strings)}
