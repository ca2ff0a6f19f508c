"""Many draws from one distribution, by Chen and Asau's guide table over 32-bit thresholds.

Threshold i is the cumulative probability of outcome i in units of 2^-32, less 2^31 so that signed
compares order it, and right to within one unit. The top bits of a head pick a cell, which says how
many thresholds lie below it; one vector compare then counts the rest. A head within a unit of a
threshold is left to the exact rule.
"""
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t, uint32_t
from libc.string cimport memset

from lanes cimport (LANES, below, count_negative, doubles, ints, least, load_ints, prefetch,
                    store_rounded, vdouble)


cdef struct Guide:
    int32_t* thresholds
    int32_t* starts
    int64_t size, cells
    int shift


cdef enum:
    # Past the last threshold: room for a writer's last block, and for a reader's window.
    GUIDE_PADDING = 80


cdef inline int64_t plan_guide(Guide* guide, int64_t size, int64_t draws) noexcept nogil:
    """Choose the number of cells, and return the bytes that `place_guide` needs."""
    cdef int64_t wanted = max(size // 2, min(min(draws // 8, 16 * size), 4096))
    guide.size = size
    guide.shift = 31
    guide.cells = 2
    while guide.cells < wanted:
        guide.cells *= 2
        guide.shift -= 1
    return 4 * (size + GUIDE_PADDING + guide.cells + 1)


cdef inline void place_guide(Guide* guide, void* memory) noexcept nogil:
    guide.thresholds = <int32_t*>memory
    guide.starts = guide.thresholds + guide.size + GUIDE_PADDING


cdef inline void store_thresholds(int32_t* target, vdouble sums, vdouble scale) noexcept nogil:
    """`scale` is 2^32 over the total."""
    store_rounded(target, least(sums * scale - doubles(2.0**31), doubles(INT32_MAX)))


cdef inline void seal_thresholds(Guide* guide) noexcept nogil:
    cdef int64_t i
    for i in range(guide.size - 1, guide.size + LANES + 1):
        guide.thresholds[i] = INT32_MAX
    guide.starts[guide.cells] = guide.size - 1


cdef inline int64_t first_not_below(
    const int32_t* thresholds, int64_t low, int64_t high, int32_t key
) noexcept nogil:
    cdef int64_t length = high - low + 1, half
    while length > 1:
        half = length >> 1
        low += half if thresholds[low + half - 1] < key else 0
        length -= half
    return low


cdef inline void fill_cells(int64_t begin, int64_t end, void* context) noexcept nogil:
    """Fill a range of cells from the sealed thresholds."""
    cdef Guide* guide = <Guide*>context
    cdef int32_t* starts = guide.starts
    cdef const int32_t* thresholds = guide.thresholds
    cdef int shift = guide.shift
    cdef int64_t cell
    cdef int32_t last = guide.size - 1
    cdef int32_t i = first_not_below(thresholds, 0, last, <int32_t>((begin << shift) + INT32_MIN))
    cdef int32_t passed = i
    memset(starts + begin, 0, 4 * (end - begin))
    while True:
        cell = (<uint32_t>(thresholds[i] ^ INT32_MIN) >> shift) + 1
        if cell >= end:
            break
        i += 1
        starts[cell] = i
    for cell in range(begin, end):
        passed = max(passed, starts[cell])
        starts[cell] = passed


cdef inline int64_t draw_guided(
    const Guide* guide, const int32_t* heads, int64_t n, int32_t* samples, int32_t* pending
) noexcept nogil:
    """Write an outcome for each head, and list and count the draws that are in doubt."""
    cdef const int32_t* thresholds = guide.thresholds
    cdef const int32_t* starts = guide.starts
    cdef int shift = guide.shift
    cdef int64_t j, i, doubts = 0
    cdef int32_t key
    for j in range(n):
        samples[j] = starts[<uint32_t>heads[j] >> shift]
        prefetch(thresholds + samples[j])
    for j in range(n):
        key = heads[j] ^ INT32_MIN
        i = samples[j]
        i += count_negative(below(load_ints(thresholds + i), ints(key)))
        if thresholds[i] <= <int64_t>key + 1:
            i = first_not_below(thresholds, i, starts[(<uint32_t>heads[j] >> shift) + 1], key)
            if thresholds[i] <= <int64_t>key + 1:
                pending[doubts] = j
                doubts += 1
        samples[j] = i
    return doubts
