"""A tile of consecutive draws: their first 32 random bits, and which of them need more work."""
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from base.common cimport Block, Keys, Philox, Ticket
from base.lanes cimport (LANES, assert_when_compiled, first_bits, list_bits, load_ints, signs,
                         vdouble)


cdef extern from "cpu/philox_lanes.h" namespace "tmx" nogil:
    enum:
        BATCH_BLOCKS

    cppclass PhiloxQueue:
        void set(int i, Philox stream, uint64_t index)
        void write(int count, int32_t* words)

    void write_blocks(Philox stream, uint64_t first, int64_t count, int32_t* words)
    vdouble signed_ends(const int32_t* heads, const uint64_t* extensions)


cdef enum:
    # Draws handled at once: whole Philox batches, with all of a kernel's buffers in the L1 cache.
    TILE = 960
    # Loops take up to two vectors a step, and may write or read that far past the end of a tile.
    OVERRUN = 2 * LANES
    # A Philox batch runs past it too. Buffers 4 KiB apart would alias in the store queue.
    PADDED_TILE = TILE + 96 + OVERRUN
    # A word by itself costs about as much as this many in a row.
    COST_OF_FETCHING = 6


cdef inline void fill_words(
    Philox stream, uint64_t first, int64_t n, int32_t* words
) noexcept nogil:
    """Write `n` words of a stream from word `first` on, and up to a batch more."""
    cdef int64_t done = 0, skipped
    cdef Block block
    assert_when_compiled(TILE % (4 * BATCH_BLOCKS) == 0)
    assert_when_compiled(TILE + 4 * BATCH_BLOCKS + OVERRUN <= PADDED_TILE)
    while done < n and ((first + done) & 3 or n <= 12):
        block = stream.block((first + done) >> 2)
        skipped = (first + done) & 3
        if skipped:
            memcpy(words + done, block.word + skipped, 4 * (4 - skipped))
        else:
            memcpy(words + done, block.word, 16)
        done += 4 - skipped
    if done < n:
        write_blocks(stream, (first + done) >> 2, (n - done + 3) >> 2, words + done)


cdef inline const uint8_t* fill_bytes(
    Philox stream, uint64_t first, int64_t n, int32_t* words
) noexcept nogil:
    """`n` bytes of a stream from byte `first` on, somewhere in `words`."""
    fill_words(stream, first >> 2, ((first & 3) + n + 3) // 4, words)
    return <const uint8_t*>words + (first & 3)


cdef inline void fill_short_runs(
    const Keys* keys, int64_t key, int64_t index, int64_t n, int32_t* heads
) noexcept nogil:
    """Keys with few draws each take a lane for every block."""
    cdef int32_t words[4 * BATCH_BLOCKS + 4]
    cdef int32_t skips[BATCH_BLOCKS]
    cdef int32_t counts[BATCH_BLOCKS]
    cdef int64_t i, queued, per_key = keys.draws_per_key
    cdef PhiloxQueue queue
    cdef Ticket own
    while n > 0:
        queued = 0
        while queued < BATCH_BLOCKS and n > 0:
            own = keys.first_of(key)
            queue.set(queued, keys.heads(own), (own.number + index) >> 2)
            skips[queued] = (own.number + index) & 3
            counts[queued] = min(4 - skips[queued], per_key - index)
            n, index, queued = n - counts[queued], index + counts[queued], queued + 1
            if index == per_key:
                key, index = key + 1, 0
        queue.write(queued, words)
        for i in range(queued):
            memcpy(heads, words + 4 * i + skips[i], 16)
            heads += counts[i]


cdef inline void fill_heads(
    const Keys* keys, int64_t start, int64_t n, int32_t* heads
) noexcept nogil:
    start += keys.skipped
    cdef int64_t key = start // keys.draws_per_key, index = start % keys.draws_per_key, count
    cdef Ticket first
    if keys.draws_per_key <= 16 and n > 4 * keys.draws_per_key:
        fill_short_runs(keys, key, index, n, heads)
        heads, n = heads + n, 0
    while n > 0:
        count, first = min(n, keys.draws_per_key - index), keys.first_of(key)
        fill_words(keys.heads(first), first.number + index, count, heads)
        heads += count
        n -= count
        key += 1
        index = 0
    memset(heads, 0, 4 * OVERRUN)


cdef inline void fetch_heads(
    const Keys* keys, int64_t start, const int32_t* places, int64_t n, int32_t* heads
) noexcept nogil:
    """The heads of the `n` draws at rising `places` from `start`, and a vector of zeros."""
    cdef int32_t words[4 * BATCH_BLOCKS]
    cdef int32_t skips[BATCH_BLOCKS]
    cdef PhiloxQueue queue
    cdef Ticket first = keys.ticket(start), own
    cdef bint one_key = keys.ticket(start + places[n - 1]).key == first.key
    cdef int64_t done, i, count
    for done from 0 <= done < n by BATCH_BLOCKS:
        count = min(BATCH_BLOCKS, n - done)
        for i in range(count):
            if one_key:
                own = Ticket(first.key, first.number + places[done + i])
            else:
                own = keys.ticket(start + places[done + i])
            queue.set(i, keys.heads(own), own.number >> 2)
            skips[i] = own.number & 3
        queue.write(count, words)
        for i in range(count):
            heads[done + i] = words[4 * i + skips[i]]
    memset(heads + n, 0, 4 * LANES)


cdef inline void fetch_extensions(
    const Keys* keys, int64_t start, const int32_t* places, int64_t n, uint64_t* extensions
) noexcept nogil:
    """The extensions of the `n` draws at rising `places` from `start`, and a vector of zeros."""
    cdef int32_t words[TILE]
    cdef PhiloxQueue queue
    cdef Ticket first = keys.ticket(start), own
    cdef bint one_key = keys.ticket(start + places[n - 1]).key == first.key
    cdef bint in_a_row = one_key and n > 8 and places[n - 1] - places[0] == n - 1
    cdef int64_t done, i, count, step = TILE // 4 if in_a_row else <int>BATCH_BLOCKS
    for done from 0 <= done < n by step:
        count = min(step, n - done)
        if in_a_row:
            write_blocks(keys.extensions(first), first.number + places[done], count, words)
        else:
            for i in range(count):
                if one_key:
                    own = Ticket(first.key, first.number + places[done + i])
                else:
                    own = keys.ticket(start + places[done + i])
                queue.set(i, keys.extensions(own), own.number)
            queue.write(count, words)
        for i in range(count):
            memcpy(extensions + done + i, words + 4 * i, 8)
    memset(extensions + n, 0, 4 * LANES)


cdef inline int64_t list_negative(const int32_t* values, int64_t n, int32_t* places) noexcept nogil:
    """List and count the places of the negative values in a padded tile.

    That is [i for i in range(n) if values[i] < 0], by gathering 64 signs into a word at a time.
    """
    cdef int64_t i, k, found = 0
    cdef uint64_t bits
    assert_when_compiled(TILE % 64 == 0)
    assert_when_compiled(64 % LANES == 0)
    for i from 0 <= i < n by 64:
        bits = 0
        for k from 0 <= k < 64 by LANES:
            bits |= <uint64_t>signs(load_ints(values + i + k)) << k
        if bits:
            found += list_bits(bits & first_bits(n - i), i, places + found)
    return found
