"""Many draws from one distribution, by Chen and Asau's guide table over 32-bit thresholds.

Threshold i is the cumulative probability of outcome i in units of 2^-32, less 2^31 so that signed
compares order it, and right to within one unit. The top bits of a head pick a cell, which says how
many thresholds lie below it; if it holds any, one vector compare counts the rest. A head within a
unit of a threshold is left to the exact rule.
"""
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t, uint32_t
from libc.string cimport memset

from heads cimport list_negative
from lanes cimport (LANES, below, count_negative, doubles, gather, greatest, ints, last_lane, least,
                    load_ints, prefetch, running_max, shift_right, store, store_rounded, vdouble,
                    vint)
from runtime cimport Arena


cdef struct Guide:
    int32_t* thresholds
    # For each cell, the thresholds below it. The next entry has OPEN if any is in it.
    int32_t* starts
    int64_t size, cells
    int shift


cdef enum:
    # Past the last threshold: room for a writer's last block, and for a reader's window.
    GUIDE_PADDING = 80
    CELL_GROUP = 8
    CACHED_CELLS = 32768
    OPEN = -0x7fffffff - 1


cdef inline void plan_guide(Guide* guide, int64_t size, int64_t draws) noexcept nogil:
    """Choose the number of cells. A smaller `size` never needs more."""
    cdef int64_t wanted = max(size // 2, min(draws // 2, 64 * size, 4096))
    guide.size = size
    guide.shift = 29
    guide.cells = CELL_GROUP
    while guide.cells < wanted:
        guide.cells *= 2
        guide.shift -= 1


cdef inline void place_guide(Guide* guide, Arena* arena) noexcept nogil:
    guide.thresholds = arena.take[int32_t](guide.size + GUIDE_PADDING)
    guide.starts = arena.take[int32_t](guide.cells + 1)


cdef inline void store_thresholds(int32_t* target, vdouble sums, vdouble scale) noexcept nogil:
    """`scale` is 2^32 over the total."""
    store_rounded(target, least(sums * scale - doubles(2.0**31), doubles(INT32_MAX)))


cdef inline void seal_thresholds(Guide* guide) noexcept nogil:
    cdef int64_t i
    guide.starts[0] = 0
    for i in range(guide.size - 1, guide.size + LANES + 1):
        guide.thresholds[i] = INT32_MAX


cdef inline int64_t first_not_below(
    const int32_t* thresholds, int64_t low, int64_t high, int32_t key
) noexcept nogil:
    cdef int64_t length = high - low + 1, half
    while length > 1:
        half = length >> 1
        low += half if thresholds[low + half - 1] < key else 0
        length -= half
    return low


cdef inline int64_t thresholds_before(const Guide* guide, int64_t cell) noexcept nogil:
    if cell == guide.cells:
        return guide.size
    return first_not_below(guide.thresholds, 0, guide.size - 1, (cell << guide.shift) + INT32_MIN)


cdef inline void fill_cells(int64_t first, int64_t stop, void* context) noexcept nogil:
    """Fill a range of groups of CELL_GROUP cells from the sealed thresholds."""
    cdef Guide* guide = <Guide*>context
    cdef int32_t* ends = guide.starts + 1
    cdef int64_t begin = first * CELL_GROUP, end = stop * CELL_GROUP, cell
    cdef int64_t i = thresholds_before(guide, begin), last = thresholds_before(guide, end) - 1
    cdef int32_t cells[LANES]
    cdef vint marks, passed = ints(i)
    cdef int k
    memset(ends + begin, 0, 4 * (end - begin))
    while i <= last:
        # Rounding can leave neighbours a unit out of order, so keep to this range's own cells.
        marks = shift_right(load_ints(guide.thresholds + i) ^ ints(INT32_MIN), guide.shift)
        store(cells, least(greatest(marks, ints(begin)), ints(end - 1)))
        if last - i >= LANES:
            for k in range(LANES):
                ends[cells[k]] = i + k + 1
        else:
            for k in range(last - i + 1):
                ends[cells[k]] = i + k + 1
        i += LANES
    for cell from begin <= cell < end by LANES:
        marks = running_max(load_ints(ends + cell))
        store(ends + cell, greatest(marks, passed) | -load_ints(ends + cell) & ints(OPEN))
        passed = greatest(last_lane(marks), passed)


cdef inline int32_t search_cell(
    const int32_t* thresholds, int32_t start, int32_t head
) noexcept nogil:
    """The outcome, with OPEN if the next threshold is within a unit or there are more to count."""
    cdef int32_t key = head ^ INT32_MIN
    start += count_negative(below(load_ints(thresholds + start), ints(key)))
    return start | <int32_t>((<int64_t>thresholds[start] - key - 2) >> 32) & OPEN


cdef inline void search_all(
    const Guide* guide, const int32_t* heads, int64_t n, int32_t* samples
) noexcept nogil:
    cdef const int32_t* thresholds = guide.thresholds
    cdef const int32_t* starts = guide.starts
    cdef int shift = guide.shift
    cdef int64_t j
    if guide.cells > CACHED_CELLS:
        for j in range(n):
            prefetch(starts + (<uint32_t>heads[j] >> shift))
        for j in range(n):
            prefetch(thresholds + (starts[<uint32_t>heads[j] >> shift] & ~OPEN) + 2)
    for j in range(n):
        samples[j] = search_cell(thresholds, starts[<uint32_t>heads[j] >> shift] & ~OPEN, heads[j])


cdef inline void search_open_cells(
    const Guide* guide, const int32_t* heads, int64_t n, int32_t* samples, int32_t* pending
) noexcept nogil:
    cdef int shift = guide.shift
    cdef vint low_bits = ints((1 << shift) - 1), edge = ints((1 << shift) - 3), head
    cdef int64_t j, k
    for j from 0 <= j < n by LANES:
        head = load_ints(heads + j)
        # At the edge of a cell, the next one's first threshold may be within a unit.
        store(
            samples + j,
            gather(guide.starts + 1, shift_right(head, shift))
            | (edge - (head & low_bits)) & ints(OPEN),
        )
    for k in range(list_negative(samples, n, pending)):
        j = pending[k]
        samples[j] = search_cell(
            guide.thresholds, guide.starts[<uint32_t>heads[j] >> shift] & ~OPEN, heads[j]
        )


cdef inline int64_t draw_guided(
    const Guide* guide, const int32_t* heads, int64_t n, int32_t* samples, int32_t* pending
) noexcept nogil:
    """Write an outcome for each head, and list and count the draws that are in doubt."""
    cdef int64_t j, k, last, doubts = 0
    cdef int32_t key
    if guide.cells >= 8 * guide.size:
        search_open_cells(guide, heads, n, samples, pending)
    else:
        search_all(guide, heads, n, samples)
    for k in range(list_negative(samples, n, pending)):
        j = pending[k]
        key, last = heads[j] ^ INT32_MIN, guide.starts[(<uint32_t>heads[j] >> guide.shift) + 1]
        samples[j] = first_not_below(guide.thresholds, samples[j] & ~OPEN, last & ~OPEN, key)
        if guide.thresholds[samples[j]] <= <int64_t>key + 1:
            pending[doubts] = j
            doubts += 1
    return doubts
