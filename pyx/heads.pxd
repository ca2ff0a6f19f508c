"""A tile of consecutive draws: their first 32 random bits, and which of them need more work."""
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from common cimport Block, Keys, Philox, Ticket
from lanes cimport LANES, load_ints, lowest_bit, signs


cdef extern from "cpu/philox_lanes.h" namespace "tmx" nogil:
    enum:
        BATCH_BLOCKS

    cppclass PhiloxBatch:
        void open(Philox stream)
        void write(uint64_t first, int32_t* words)


cdef enum:
    # Draws handled at once: whole Philox batches, with all of a kernel's buffers in the L1 cache.
    TILE = 960
    # Vector loops run past the end of a tile. Buffers 4 KiB apart would alias in the store queue.
    PADDED_TILE = TILE + 96


cdef inline void fill_words(
    Philox stream, uint64_t first, int64_t n, int32_t* words
) noexcept nogil:
    """Write `n` words of a stream from word `first` on, and up to a batch more."""
    cdef int64_t done = 0, skipped
    cdef PhiloxBatch batch
    cdef Block block
    while done < n and ((first + done) & 3 or n <= 12):
        block = stream.block((first + done) >> 2)
        skipped = (first + done) & 3
        if skipped:
            memcpy(words + done, block.word + skipped, 4 * (4 - skipped))
        else:
            memcpy(words + done, block.word, 16)
        done += 4 - skipped
    if done < n:
        batch.open(stream)
    while done < n:
        batch.write((first + done) >> 2, words + done)
        done += 4 * BATCH_BLOCKS


cdef inline void fill_heads(
    const Keys* keys, int64_t start, int64_t n, int32_t* heads
) noexcept nogil:
    start += keys.skipped
    cdef int64_t key = start // keys.draws_per_key, index = start % keys.draws_per_key, count
    cdef Ticket first
    while n > 0:
        count, first = min(n, keys.draws_per_key - index), keys.first_of(key)
        fill_words(keys.heads(first), first.number + index, count, heads)
        heads += count
        n -= count
        key += 1
        index = 0
    memset(heads, 0, 4 * 16)


cdef inline int64_t list_negative(const int32_t* values, int64_t n, int32_t* places) noexcept nogil:
    """List and count the places of the negative values in a padded tile."""
    cdef int64_t i, k, found = 0
    cdef uint64_t bits
    for i from 0 <= i < n by 64:
        bits = 0
        for k from 0 <= k < 64 by LANES:
            bits |= <uint64_t>signs(load_ints(values + i + k)) << k
        bits &= ~<uint64_t>0 >> max(0, i + 64 - n)
        while bits:
            places[found] = i + lowest_bit(bits)
            found += 1
            bits &= bits - 1
    return found
