"""The uniform integers of csrc/base/uniform_integer.h, a tile at a time."""
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from base.common cimport Keys
from base.heads cimport COST_OF_FETCHING, PADDED_TILE, fetch_heads, fill_heads, list_negative


cdef extern from "base/uniform_integer.h" namespace "tmx" nogil:
    cppclass ScaledUniform:
        uint64_t whole, gap
        void open(uint64_t span, uint32_t first, uint32_t second)
        void refine(uint64_t span, uint32_t word)

    bint head_decides(uint64_t span, uint32_t head)
    uint64_t by_head(uint64_t span, uint32_t head)
    int digit_stream(int stream, int place)


cdef inline void read_digits(
    Keys keys, int digit, int64_t start, int64_t n, const int32_t* places, int64_t count,
    int32_t* words,
) noexcept nogil:
    """That word of the draws at `count` rising places in a tile."""
    cdef int64_t i
    keys.stream = digit_stream(keys.stream, digit)
    if count * COST_OF_FETCHING < n:
        fetch_heads(&keys, start, places, count, words)
        return
    fill_heads(&keys, start, n, words)
    for i in range(count if count < n else 0):
        words[i] = words[places[i]]


cdef inline void fill_below(
    const Keys* keys, int64_t start, int64_t n, const uint64_t* spans, bint is_shared,
    uint64_t* results,
) noexcept nogil:
    """An integer under each span, or under the first if that `is_shared`."""
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t words[PADDED_TILE]
    cdef int32_t places[PADDED_TILE]
    cdef uint64_t gaps[PADDED_TILE]
    cdef uint64_t span = spans[0]
    cdef ScaledUniform scaled
    cdef int64_t i, place, count, left
    cdef int digit = 1
    fill_heads(keys, start, n, heads)
    if is_shared and span >> 32:  # Every draw needs a second word.
        read_digits(keys[0], digit, start, n, NULL, n, words)
        for i in range(n):
            scaled.open(span, heads[i], words[i])
            results[i], gaps[i], words[i] = scaled.whole, scaled.gap, -<int>(scaled.gap != 0)
        digit += 1
    elif is_shared:
        for i in range(n):
            results[i], words[i] = by_head(span, heads[i]), <int>head_decides(span, heads[i]) - 1
    else:
        for i in range(n):
            results[i] = by_head(spans[i], heads[i])
            words[i] = <int>head_decides(spans[i], heads[i]) - 1
    count = list_negative(words, n, places)
    while count:
        read_digits(keys[0], digit, start, n, places, count, words)
        left = 0
        for i in range(count):
            place = places[i]
            span = spans[0 if is_shared else place]
            if digit == 1:
                scaled.open(span, heads[place], words[i])
            else:
                scaled.whole, scaled.gap = results[place], gaps[place]
                scaled.refine(span, words[i])
            results[place], gaps[place] = scaled.whole, scaled.gap
            if scaled.gap:
                places[left] = place
                left += 1
        count, digit = left, digit + 1
