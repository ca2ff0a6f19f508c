"""One key's permutation, as csrc/shuffles/permutation_rule.h defines it."""
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t

from base.common cimport CIPHER, SHUFFLE, Block, open_stream
from base.heads cimport BATCH_BLOCKS, PADDED_TILE, TILE, fill_words
from base.lanes cimport LANES
from shuffles.jobs cimport MOST_SHUFFLED


cdef extern from "shuffles/permutation_rule.h" namespace "tmx" nogil:
    enum:
        MOST_PAIRS "tmx::Cipher::MOST_PAIRS"

    cppclass Cipher:
        int low_bits, pairs
        void open(int64_t count)
        uint32_t next_low(const Block& keys, uint32_t high, uint32_t low)
        uint32_t next_high(const Block& keys, uint32_t high, uint32_t low)
        uint32_t low_mask()
        int64_t joined(uint32_t high, uint32_t low)

    int swap_partner(const uint64_t* key, int n, int step, uint32_t head)


cdef inline void shuffle(const uint64_t* key, int n, int steps, uint16_t* deck) noexcept nogil:
    """Settle the first `steps` places of a deck that has room for MOST_SHUFFLED."""
    cdef int32_t heads[MOST_SHUFFLED + PADDED_TILE - TILE]
    cdef int step, partner
    for step in range((n + 15) // 16 * 16):
        deck[step] = step
    steps = min(steps, n - 1)  # The last has no choice.
    fill_words(open_stream(key, SHUFFLE), 0, steps, heads)
    for step in range(steps):
        partner = swap_partner(key, n, step, heads[step])
        deck[step], deck[partner] = deck[partner], deck[step]


cdef inline void encipher_once(
    Cipher cipher, const Block* keys, int64_t n, int64_t* places
) noexcept nogil:
    """The compiler vectorizes these loops. A processor overlaps the iterations of short ones."""
    cdef uint32_t highs[TILE]
    cdef uint32_t lows[TILE]
    cdef int64_t i, padded = (n + LANES - 1) // LANES * LANES
    cdef Block own
    cdef int pair
    for i in range(n):
        highs[i], lows[i] = places[i] >> cipher.low_bits, places[i] & cipher.low_mask()
    for i in range(n, padded):
        highs[i] = lows[i] = 0
    for pair in range(cipher.pairs):
        own = keys[pair]
        for i in range(padded):
            lows[i] = cipher.next_low(own, highs[i], lows[i])
        for i in range(padded):
            highs[i] = cipher.next_high(own, highs[i], lows[i])
    for i in range(n):
        places[i] = cipher.joined(highs[i], lows[i])


cdef inline void encipher(
    const uint64_t* key, int64_t length, int64_t n, int64_t* places
) noexcept nogil:
    """Replace `n` places by what the permutation of that length has there."""
    cdef Block keys[MOST_PAIRS + BATCH_BLOCKS]
    cdef int64_t packed[TILE]
    cdef int64_t origins[TILE]
    cdef int64_t i, start, count, left
    cdef uint64_t outside
    cdef Cipher cipher
    cipher.open(length)
    fill_words(open_stream(key, CIPHER), 0, 4 * cipher.pairs, <int32_t*>keys)
    for start from 0 <= start < n by TILE:
        count, left, outside = min(TILE, n - start), 0, 0
        encipher_once(cipher, keys, count, places + start)
        for i in range(start, start + count):
            outside |= length - 1 - places[i]
        for i in range(start, start + (count if outside >> 63 else 0)):
            if places[i] >= length:
                packed[left], origins[left] = places[i], i
                left += 1
        while left:
            encipher_once(cipher, keys, left, packed)
            count, left = left, 0
            for i in range(count):
                places[origins[i]] = packed[i]
                packed[left], origins[left] = packed[i], origins[i]
                left += packed[i] >= length
