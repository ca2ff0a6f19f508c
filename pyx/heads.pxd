"""The first 32 random bits of consecutive draws."""
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from common cimport Block, Keys, Philox


cdef extern from "cpu/philox_lanes.h" namespace "tmx" nogil:
    enum:
        BATCH_BLOCKS

    cppclass PhiloxBatch:
        void open(Philox stream)
        void write(uint64_t first, int32_t* words)


cdef enum:
    # Draws handled at once: whole Philox batches, with all of a kernel's buffers in the L1 cache.
    TILE = 960
    # Vector loops run past the end of a tile, by less than this.
    PADDED_TILE = TILE + 64


cdef inline void fill_heads(
    const Keys* keys, int64_t start, int64_t n, int32_t* heads
) noexcept nogil:
    cdef int64_t key = start // keys.draws_per_key, index = start % keys.draws_per_key
    cdef int64_t count, done, skipped
    cdef Philox stream
    cdef PhiloxBatch batch
    cdef Block block
    while n > 0:
        count = min(n, keys.draws_per_key - index)
        stream = keys.heads(key)
        done = 0
        while done < count and ((index + done) & 3 or count <= 12):
            block = stream.block((index + done) >> 2)
            skipped = (index + done) & 3
            if skipped:
                memcpy(heads + done, block.word + skipped, 4 * (4 - skipped))
            else:
                memcpy(heads + done, block.word, 16)
            done += 4 - skipped
        if done < count:
            batch.open(stream)
        while done < count:
            batch.write((index + done) >> 2, heads + done)
            done += 4 * BATCH_BLOCKS
        heads += count
        n -= count
        key += 1
        index = 0
    memset(heads, 0, 4 * 16)
