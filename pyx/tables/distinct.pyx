"""The CPU kernel of csrc/tables/distinct.h, which numbers the distinct keys of a batch.

A batch with few of them is numbered in one pass, through a hash table that stays in the cache. Any
other is first dealt into *parts* by hash, so that each part's table does. Threads then take turns
at the parts, and at *chunks*, which are runs of positions:

1. Each chunk finds the part of each key, and counts those of each part.
2. Each chunk deals its keys. A part has them in the order of their positions.
3. Each part numbers and counts its own keys.
4. Each chunk reads back the part's number for each key. Where that is the part's next, the key is
   new, and takes the chunk's next number in the result.
5. If the inverse is wanted, each chunk turns the parts' numbers into those of the result.
"""
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from base.common cimport ALL_GOOD, Launch, ceil_div
from base.lanes cimport prefetch
from base.runtime cimport (OUT_OF_MEMORY, Arena, deliver, exported, parallel_for,
                           prefer_huge_pages, read_tile, report, thread_count)
from tables.jobs cimport DistinctJob, place_among, scrambled
from tables.probe cimport TILE
from tables.string_probe cimport TextTile, confirm_tile, identify_tile, open_tile


cdef enum:
    # The single pass gives up past FEW distinct keys, unless it is sure to end within MOST_IN_ONE.
    FEW = 1 << 15
    MOST_IN_ONE = 3 * FEW
    # Parts have this many keys, until there are MOST_PARTS. Dealing to more would be slow.
    PART_KEYS = 8192
    MOST_PARTS = 1024
    MIN_CHUNK = 16384
    # So many slots to a key make a collision, and with it a mispredicted branch, rare.
    SLOTS_PER_KEY = 8


cdef struct Numbering:
    # A hash table with linear probing. A slot holds 1 more than a key's number, or 0.
    uint32_t* slots
    uint64_t* identities  # Indexed as the slots are filled.
    int64_t slot_count, size
    # Of a hash, the share that picked the part is multiplied away, and the rest picks a slot.
    uint64_t seed, parts


cdef inline void number(
    Numbering* table, const uint64_t* keys, int64_t n, uint32_t first, uint32_t* numbers
) noexcept nogil:
    """Write the number of each key, counting from `first`. New ones get the next."""
    cdef uint32_t* slots = table.slots
    cdef uint64_t* identities = table.identities
    cdef uint64_t key, seed = table.seed, parts = table.parts
    cdef int64_t i, at, slot_count = table.slot_count
    cdef uint32_t held, is_new, size = table.size
    for i in range(n):
        # An empty slot then matches too, so no branch depends on whether the key is new.
        identities[0] = key = keys[i]
        at = place_among(scrambled(key ^ seed) * parts, slot_count)
        while identities[slots[at]] != key:
            at = 0 if at + 1 == slot_count else at + 1
        held = slots[at]
        is_new = held == 0
        identities[size + 1] = key
        size += is_new
        slots[at] = held = held | (size & -is_new)
        numbers[i] = first + held - 1
    table.size = size


cdef inline int64_t slots_for(int64_t keys) noexcept nogil:
    """A table too large for the cache gains nothing by being sparse."""
    return max(SLOTS_PER_KEY * min(keys, FEW), 2 * keys) + 1


cdef inline void take_table(Numbering* table, Arena* arena, int64_t keys) noexcept nogil:
    table.slots = arena.take[uint32_t](slots_for(keys))
    table.identities = arena.take[uint64_t](keys + 2)


cdef inline void clear(Numbering* table, int64_t keys) noexcept nogil:
    table.slot_count, table.size = slots_for(keys), 0
    memset(table.slots, 0, 4 * table.slot_count)


cdef inline const uint64_t* identities_of(
    const DistinctJob* job, int64_t start, int64_t n, uint64_t seed, uint64_t* buffer
) noexcept nogil:
    cdef TextTile tile
    cdef int64_t i
    if not job.keys.text.is_given():
        return <uint64_t*>read_tile[int64_t](&job.keys.integers, start, n, n, <int64_t*>buffer)
    if identify_tile(&job.keys.text, start, n, seed, buffer, &tile) >= 0:
        for i in range(n):  # Some are damaged.
            buffer[i] = job.keys.identity(start + i, seed)
    return buffer


cdef bint number_few(const DistinctJob* job) noexcept nogil:
    """The single pass. False if it cannot finish."""
    cdef Arena arena
    cdef Numbering table
    cdef uint64_t buffer[TILE]
    cdef uint32_t numbers[TILE]
    cdef int64_t* inverse = job.inverse
    cdef int64_t start, n, i, known, room = min(job.keys.count, MOST_IN_ONE)
    take_table(&table, &arena, room)
    if not arena.open():
        return False
    take_table(&table, &arena, room)
    clear(&table, room)
    table.seed, table.parts = job.seed, 1
    for start from 0 <= start < job.keys.count by TILE:
        known, n = table.size, min(TILE, job.keys.count - start)
        if known > FEW and known + job.keys.count - start > MOST_IN_ONE:
            return False
        number(&table, identities_of(job, start, n, job.seed, buffer), n, 0, numbers)
        for i in range(n if job.wants_inverse else 0):
            inverse[start + i] = numbers[i]
        if job.counts:
            memset(job.counts + known, 0, 8 * (table.size - known))
            for i in range(n):
                job.counts[numbers[i]] += 1
        i = 0
        while known < table.size:
            job.index[known] = start + i
            known += numbers[i] == known
            i += 1
    job.sizes[0] = table.size
    return True


cdef struct Run:
    const DistinctJob* job
    int64_t chunks, chunk_size, parts, parts_a_rank, first_bad
    # By position.
    uint32_t* part_of
    # Part after part. `dealt` is in the memory of the inverse, which is written after it is used.
    uint64_t* dealt
    uint32_t* numbers
    # A part numbers its keys from its start. For each number: the count, and later the result's.
    uint32_t* by_number
    # A row for each chunk and one after, with an entry for each part: where the chunk's keys start,
    # and where in `by_number` its new ones do.
    uint32_t* starts
    uint32_t* new_starts
    # The first number in the result: of each chunk, or with several ranks of each part.
    uint32_t* first_numbers


cdef inline int64_t end_of(const Run* run, int64_t chunk) noexcept nogil:
    return min((chunk + 1) * run.chunk_size, run.job.keys.count)


cdef void find_parts(int64_t first, int64_t last, void* context) noexcept nogil:
    cdef const Run* run = <Run*>context
    cdef const DistinctJob* job = run.job
    cdef uint64_t buffer[TILE]
    cdef const uint64_t* keys
    cdef uint32_t* parts
    cdef uint32_t* sizes
    cdef uint64_t seed = job.seed
    cdef int64_t chunk, start, n, i, each = run.parts_a_rank
    for chunk in range(first, last):
        sizes = run.starts + chunk * run.parts
        memset(sizes, 0, 4 * run.parts)
        for start from chunk * run.chunk_size <= start < end_of(run, chunk) by TILE:
            n, parts = min(TILE, end_of(run, chunk) - start), run.part_of + start
            keys = identities_of(job, start, n, seed, buffer)
            for i in range(n):
                parts[i] = place_among(scrambled(keys[i] ^ seed), each)
            if job.keys.text.is_given():  # Kept for dealing.
                memcpy(job.index + start, keys, 8 * n)
            if job.ranks > 1:
                keys = identities_of(job, start, n, 0, buffer)
                for i in range(n):
                    parts[i] += job.owner(keys[i]) * each
            for i in range(n):
                sizes[parts[i]] += 1


cdef void deal(int64_t first, int64_t last, void* context) noexcept nogil:
    cdef const Run* run = <Run*>context
    cdef uint64_t buffer[TILE]
    cdef const uint64_t* keys
    cdef const uint32_t* parts
    cdef uint64_t* dealt = run.dealt
    cdef uint32_t* places
    cdef int64_t chunk, start, n, i, part, place
    for chunk in range(first, last):
        places = run.new_starts + chunk * run.parts  # It is not yet needed.
        memcpy(places, run.starts + chunk * run.parts, 4 * run.parts)
        for start from chunk * run.chunk_size <= start < end_of(run, chunk) by TILE:
            n, parts = min(TILE, end_of(run, chunk) - start), run.part_of + start
            if run.job.keys.text.is_given():
                keys = <uint64_t*>run.job.index + start
            else:
                keys = identities_of(run.job, start, n, 0, buffer)
            for i in range(n):
                part = parts[i]
                place = places[part]
                places[part], dealt[place] = place + 1, keys[i]
                prefetch(dealt + place + 8)


cdef inline int64_t size_of(const Run* run, int64_t part) noexcept nogil:
    return run.starts[run.chunks * run.parts + part] - run.starts[part]


cdef void number_parts(int64_t first, int64_t last, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef Arena arena
    cdef Numbering table
    cdef uint32_t* counts
    cdef const uint32_t* numbers
    cdef int64_t part, at, i, start, n, largest = 0
    for part in range(first, last):
        largest = max(largest, size_of(run, part))
    take_table(&table, &arena, largest)
    if not arena.open():
        report(&run.first_bad, OUT_OF_MEMORY)
        return
    take_table(&table, &arena, largest)
    table.seed, table.parts = run.job.seed, run.parts_a_rank
    for part in range(first, last):
        clear(&table, size_of(run, part))
        for i in range(run.chunks):
            at = i * run.parts + part
            start, run.new_starts[at] = run.starts[at], run.starts[part] + table.size
            n = run.starts[at + run.parts] - start
            number(&table, run.dealt + start, n, run.starts[part], run.numbers + start)
        run.new_starts[run.chunks * run.parts + part] = run.starts[part] + table.size
        if run.job.counts:
            counts, numbers = run.by_number, run.numbers + run.starts[part]
            memset(counts + run.starts[part], 0, 4 * table.size)
            for i in range(size_of(run, part)):
                counts[numbers[i]] += 1


cdef struct Cursor:
    # Of a chunk in a part: where its next key is, and the number of its next new one.
    uint32_t place, next_new


cdef void read_back(int64_t first, int64_t last, void* context) noexcept nogil:
    """It leaves in the inverse each key's place in `by_number`."""
    cdef Run* run = <Run*>context
    cdef const DistinctJob* job = run.job
    cdef Arena arena
    cdef int32_t firsts[TILE + 1]
    cdef uint32_t own[TILE]
    cdef const uint32_t* parts
    cdef const uint32_t* numbers = run.numbers
    cdef uint32_t* by_number = run.by_number
    cdef int64_t* index = job.index
    cdef int64_t* counts = job.counts
    cdef int64_t* inverse = job.inverse
    cdef Cursor* cursor
    cdef int64_t chunk, start, n, i, new, part, at, result
    cdef uint32_t is_new
    arena.take[Cursor](run.parts)
    if not arena.open():
        report(&run.first_bad, OUT_OF_MEMORY)
        return
    cdef Cursor* cursors = arena.take[Cursor](run.parts)
    for chunk in range(first, last):
        for part in range(run.parts):
            at = chunk * run.parts + part
            cursors[part] = Cursor(run.starts[at], run.new_starts[at])
        result = run.first_numbers[chunk]
        for start from chunk * run.chunk_size <= start < end_of(run, chunk) by TILE:
            n, new, parts = min(TILE, end_of(run, chunk) - start), 0, run.part_of + start
            for i in range(n):
                cursor = cursors + parts[i]
                own[i] = numbers[cursor.place]
                prefetch(numbers + cursor.place + 16)
                is_new = own[i] == cursor.next_new
                cursor.place += 1
                cursor.next_new += is_new
                firsts[new] = i
                new += is_new
            if job.ranks == 1 and not (counts or job.wants_inverse):
                for i in range(new):
                    index[result + i] = start + firsts[i]
                result += new
                continue
            for i in range(n):
                inverse[start + i] = own[i]
            for i in range(new):
                at = own[firsts[i]]
                if job.ranks > 1:
                    part = parts[firsts[i]]
                    result = run.first_numbers[part] + at - run.starts[part]
                index[result] = start + firsts[i]
                if counts:
                    counts[result] = by_number[at]
                by_number[at] = result
                prefetch(by_number + at + 16)
                result += 1


cdef void renumber(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef const uint32_t* by_number = (<Run*>context).by_number
    cdef int64_t* inverse = (<Run*>context).job.inverse
    cdef int64_t i
    for i in range(begin, end):
        inverse[i] = by_number[inverse[i]]


cdef void confirm(int64_t begin, int64_t end, void* context) noexcept nogil:
    """That keys with one identity are equal."""
    cdef Run* run = <Run*>context
    cdef const DistinctJob* job = run.job
    cdef TextTile tile
    cdef uint64_t firsts[TILE]
    cdef uint64_t differ[TILE]
    cdef int64_t start, i, at, n, first
    for start from begin <= start < end by TILE:
        n = min(TILE, end - start)
        if open_tile(&job.keys.text, start, n, &tile) >= 0:
            for i in range(n):  # Some are damaged.
                differ[i] = not job.keys.are_equal(start + i, job.index[job.inverse[start + i]])
        else:
            for i in range(tile.long_count):
                at = start + tile.longs[i]
                first = job.index[job.inverse[at]]
                firsts[tile.longs[i]] = first | -<uint64_t>(first == at)  # NO_ROW is not compared.
            memset(differ, 0, 8 * n)
            confirm_tile(&job.keys.text, &tile, firsts, differ, True)
        for i in range(n):
            if differ[i]:
                report(&run.first_bad, start + i)
                return


cdef void place_chunks(Run* run) noexcept nogil:
    """Turn the sizes in `starts` into starts."""
    cdef int64_t part, chunk
    cdef uint32_t size, total = 0
    for part in range(run.parts):
        for chunk in range(run.chunks):
            size = run.starts[chunk * run.parts + part]
            run.starts[chunk * run.parts + part] = total
            total += size
        run.starts[run.chunks * run.parts + part] = total


cdef void find_first_numbers(Run* run) noexcept nogil:
    cdef const uint32_t* ends = run.new_starts + run.chunks * run.parts
    cdef int64_t part, chunk, total = 0
    memset(run.first_numbers, 0, 4 * max(run.chunks, run.parts))
    memset(run.job.sizes, 0, 8 * run.job.ranks)
    for part in range(run.parts):
        if run.job.ranks > 1:
            run.first_numbers[part] = total
        else:
            for chunk in range(run.chunks):
                run.first_numbers[chunk] += (
                    run.new_starts[chunk * run.parts + part] - run.starts[part]
                )
        total += ends[part] - run.starts[part]
        run.job.sizes[part // run.parts_a_rank] += ends[part] - run.starts[part]


cdef void take_arrays(Run* run, Arena* arena) noexcept nogil:
    cdef int64_t n = run.job.keys.count, cells = (run.chunks + 1) * run.parts
    run.part_of, run.numbers = arena.take[uint32_t](n), arena.take[uint32_t](n)
    run.by_number = arena.take[uint32_t](n)
    run.starts, run.new_starts = arena.take[uint32_t](cells), arena.take[uint32_t](cells)
    run.first_numbers = arena.take[uint32_t](max(run.chunks, run.parts))


cdef void number_many(Run* run) noexcept nogil:
    cdef Arena arena
    cdef int64_t n = run.job.keys.count
    run.chunks = max(1, min(n // MIN_CHUNK, 4 * thread_count()))
    run.chunk_size, run.dealt = ceil_div(n, run.chunks), <uint64_t*>run.job.inverse
    run.parts_a_rank = ceil_div(min(ceil_div(n, PART_KEYS), MOST_PARTS), run.job.ranks)
    run.parts = run.parts_a_rank * run.job.ranks
    take_arrays(run, &arena)
    if not arena.open():
        run.first_bad = OUT_OF_MEMORY
        return
    take_arrays(run, &arena)
    parallel_for(run.chunks, 1, find_parts, run)
    place_chunks(run)
    parallel_for(run.chunks, 1, deal, run)
    parallel_for(run.parts, ceil_div(run.parts, run.chunks), number_parts, run)
    if run.first_bad == ALL_GOOD:
        find_first_numbers(run)
        parallel_for(run.chunks, 1, read_back, run)
    if run.first_bad == ALL_GOOD and run.job.wants_inverse:
        parallel_for(n, MIN_CHUNK, renumber, run)


cdef const char* distinct(const void* job, const Launch* launch) noexcept nogil:
    cdef Run run
    run.job, run.first_bad = <DistinctJob*>job, ALL_GOOD
    cdef int64_t n = run.job.keys.count
    prefer_huge_pages(run.job.inverse, 8 * n)
    prefer_huge_pages(run.job.index, 8 * n)
    if run.job.counts:
        prefer_huge_pages(run.job.counts, 8 * n)
    if run.job.ranks > 1 or not number_few(run.job):
        number_many(&run)
    if run.first_bad == ALL_GOOD and run.job.keys.text.is_given():
        parallel_for(n, MIN_CHUNK, confirm, &run)
    return deliver(run.first_bad, launch)


ENTRIES = {"distinct": exported(distinct)}
