"""Top-k, top-p and min-p with no sort: vector passes leave a few candidates to select among."""
from libc.math cimport INFINITY, log, log2, sqrt
from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.string cimport memcpy
from libcpp.algorithm cimport nth_element

from exact_row cimport BLOCK, uint128
from lanes cimport (LANES, at_least, below, floats, ints, load_floats, lowest_bit, only, signs,
                    store, to_float, to_int, vfloat, vint)
from logit_row cimport (LogitRow, Precedes, Ranked, block_of, mass_of, min_p_floor, nucleus_mass,
                        set_entries, value_at, weigh)


cdef enum:
    # A mass is summed as three pieces of 20 bits, of which an int32 lane holds this many blocks'.
    PIECE_BITS = 20
    PIECE_BLOCKS = 64
    # Up to this many entries, selecting among them all is cheaper than narrowing them first.
    FEW_ENTRIES = 256


cdef inline uint64_t bits_between(const float* values, float low, float high) noexcept nogil:
    """A bit for each value of a block that is in [low, high]."""
    cdef uint64_t bits = 0
    cdef vfloat x
    cdef int i
    for i from 0 <= i < BLOCK by LANES:
        x = load_floats(values + i)
        bits |= <uint64_t>signs(at_least(x, floats(low)) & at_least(floats(high), x)) << i
    return bits


cdef inline float top_k_bound(LogitRow* row) noexcept nogil:
    """A value that k entries reach: the kth largest among the peaks of groups of blocks."""
    cdef int64_t k = row.settings.top_k, groups = min(row.blocks, max(4 * k, 64)), first, i
    cdef float* peaks = row.weights
    if groups < k:
        return -INFINITY
    memcpy(peaks, row.peaks, 4 * groups)
    for first from groups <= first < row.blocks by groups:
        for i in range(min(groups, row.blocks - first)):
            peaks[i] = max(peaks[i], row.peaks[first + i])
    nth_element(peaks, peaks + groups - k, peaks + groups)
    return peaks[groups - k]


cdef inline void keep_top_k(LogitRow* row) noexcept nogil:
    """Make the row compact."""
    cdef float bound = top_k_bound(row)
    cdef double* values = <double*>row.ranked
    cdef int64_t block, i, found = 0, kept = 0, k = row.settings.top_k
    cdef uint64_t bits
    for block in range(row.blocks):
        if row.peaks[block] < bound:
            continue
        bits = bits_between(block_of(row, block), bound, INFINITY)
        while bits:
            i = block * BLOCK + lowest_bit(bits)
            bits &= bits - 1
            if i < row.n and value_at(row, i) > -INFINITY:
                values[found] = value_at(row, i)
                row.wide[found], row.places[found] = values[found], i
                found += 1
    if found >= k:
        nth_element(values, values + found - k, values + found)
        row.cut.raise_to(values[found - k])
    for i in range(found):
        if row.wide[i] >= row.cut.logit:
            row.wide[kept], row.places[kept] = row.wide[i], row.places[i]
            kept += 1
    row.compact = row.is_wide = True
    set_entries(row, kept)


cdef inline uint128 mass_above(const LogitRow* row, float bound, bint everything) noexcept nogil:
    """The exact mass of the entries above `bound`, or of them all."""
    cdef vfloat rest, unit = floats(1 << PIECE_BITS)
    cdef vint pieces[3]
    cdef vint piece
    cdef const float* values
    cdef int64_t first, block, i, j
    cdef uint128 total = 0
    for first from 0 <= first < row.blocks by PIECE_BLOCKS:
        pieces[0] = pieces[1] = pieces[2] = ints(0)
        for block in range(first, min(first + PIECE_BLOCKS, row.blocks)):
            values = block_of(row, block)
            for i from 0 <= i < BLOCK by LANES:
                rest = load_floats(row.weights + block * BLOCK + i)
                if not everything:
                    rest = only(below(floats(bound), load_floats(values + i)), rest)
                for j in range(3):
                    rest = rest * unit
                    piece = to_int(rest)
                    pieces[j], rest = pieces[j] + piece, rest - to_float(piece)
        for j in range(3):
            for i in range(LANES):
                total += <uint128>pieces[j][i] << PIECE_BITS * (2 - j)
    return total


cdef inline double weight_below(const LogitRow* row, float bound) noexcept nogil:
    """Roughly the sum of the weights under `bound`."""
    cdef vfloat sums[4]
    cdef vfloat x
    cdef int64_t first, i, j
    cdef double total = 0
    for first from 0 <= first < row.blocks by PIECE_BLOCKS:
        sums[0] = sums[1] = sums[2] = sums[3] = floats(0)
        for i from first * BLOCK <= i < min(first + PIECE_BLOCKS, row.blocks) * BLOCK by 4 * LANES:
            for j in range(4):
                x = load_floats(row.weights + i + j * LANES)
                sums[j] = sums[j] + only(below(x, floats(bound)), x)
        x = (sums[0] + sums[1]) + (sums[2] + sums[3])
        for j in range(LANES):
            total += x[j]
    return total


cdef inline void guess_edge(
    const LogitRow* row, double dropped, float* low, float* high
) noexcept nogil:
    """Logits that likely lie on either side of where the weight below comes to `dropped`."""
    cdef double light = dropped / row.n, heavy = 1, middle
    for _ in range(<int>log2(row.n) // 3):
        middle = sqrt(light * heavy)
        if weight_below(row, middle) > dropped:
            heavy = middle
        else:
            light = middle
    low[0] = row.largest + row.settings.temperature * (log(light) - 1e-3)
    high[0] = row.largest + row.settings.temperature * (log(heavy) + 1e-3)


cdef inline bint cut_between(LogitRow* row, uint128 needed, float low, float high) noexcept nogil:
    """Cut the row where its mass reaches `needed`. False if that is outside [low, high]."""
    cdef Ranked* ranked = row.ranked
    cdef uint128 taken = 0 if high == INFINITY else mass_above(row, high, False), more
    cdef int64_t block, i, begin = 0, end = 0, middle
    cdef uint64_t bits
    for block in range(row.blocks):
        bits = bits_between(block_of(row, block), low, high)
        while bits:
            i = block * BLOCK + lowest_bit(bits)
            bits &= bits - 1
            if row.weights[i] > 0:
                ranked[end] = Ranked(value_at(row, i), 0, 0, i)
                end += 1
    while end - begin > 1:
        middle = (begin + end) // 2
        nth_element(ranked + begin, ranked + middle, ranked + end, Precedes())
        more = taken
        for i in range(begin, middle):
            more += mass_of(row.weights[ranked[i].index])
        if more >= needed:
            end = middle
        else:
            begin, taken = middle, more
    if end == 0 or not taken < needed <= taken + mass_of(row.weights[ranked[begin].index]):
        return False
    row.cut.logit, row.cut.last = ranked[begin].score, ranked[begin].index
    return True


cdef inline void keep_top_p(LogitRow* row) noexcept nogil:
    cdef uint128 total = mass_above(row, 0, True), needed = nucleus_mass(row.settings.top_p, total)
    cdef float low, high
    if row.n > FEW_ENTRIES:
        guess_edge(row, <double>(total - needed + 1) * 2.0**-(3 * PIECE_BITS), &low, &high)
        if cut_between(row, needed, low, high):
            return
    cut_between(row, needed, -INFINITY, INFINITY)


cdef inline void zero_outside_cut(LogitRow* row) noexcept nogil:
    cdef float edge = row.cut.logit
    cdef float* weights
    cdef const float* values
    cdef int64_t block, i
    cdef uint64_t bits
    cdef vint inside
    for block in range(row.blocks):
        values, weights = block_of(row, block), row.weights + block * BLOCK
        for i from 0 <= i < BLOCK by LANES:
            inside = at_least(load_floats(values + i), floats(edge))
            store(weights + i, only(inside, load_floats(weights + i)))
        bits = bits_between(values, edge, edge)
        while bits:
            i = block * BLOCK + lowest_bit(bits)
            bits &= bits - 1
            if i < row.n and not row.cut.keeps(value_at(row, i), i):
                row.weights[i] = 0


cdef inline bint filter_and_weigh(LogitRow* row) noexcept nogil:
    """Set the cut, and the weights inside it. False if another thread has emptied the row."""
    if row.settings.top_k < row.n:
        keep_top_k(row)
        if row.n == 0:
            return False
    weigh(row)
    if row.settings.top_p < 1:
        keep_top_p(row)
    row.cut.raise_to(min_p_floor(row.settings, row.largest))
    if row.settings.top_p < 1 or row.settings.min_p > 0:
        zero_outside_cut(row)
    return True


cdef inline int64_t last_category(const LogitRow* row) noexcept nogil:
    """The cut's `last`, counted in categories and not in entries."""
    cdef int64_t last = row.cut.last
    return row.places[last] if row.compact and 0 <= last < INT64_MAX else last
