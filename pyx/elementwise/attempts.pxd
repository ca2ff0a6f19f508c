"""A rule of csrc/elementwise/rule.h over a tile.

An attempt goes through *passes*, each in vectors and over the elements that the earlier ones left:
the rule's squeeze in float32 and in float64, then the rule itself in each. The few that are still
unsure go to the definition, one by one. The rejected ones make the next attempt together.
"""
from cython cimport floating
from libc.math cimport NAN
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memset

from base.common cimport ALL_GOOD, Keys
from base.heads cimport COST_OF_FETCHING, PADDED_TILE, TILE, fetch_heads, fill_heads, list_negative
from base.lanes cimport LANES, WIDE_LANES, first_bits, list_bits, store, vdouble
from elementwise.columns cimport (Column, has_residues, is_constant_over, no_residues, open_column,
                                  read_narrow, read_wide)
from elementwise.jobs cimport MAX_NUMBERS, MAX_PARAMETERS, ElementwiseJob
from elementwise.quantiles cimport quantiles_at


cdef extern from "cpu/rule_lanes.h" namespace "tmx" nogil:
    const double WIDE_NEAR_END "tmx::NEAR_END<double>"

    enum Result:
        DRAW
        RATE

    enum Variate:
        AS_UNIFORM
        AS_NORMAL

    ctypedef struct Precision:
        int dtype
        bint starts_narrow

    ctypedef struct Attempts:
        const void* values[MAX_PARAMETERS]
        const float* residues[MAX_PARAMETERS]
        const int32_t* words[MAX_NUMBERS][2]
        void* variates[MAX_NUMBERS]
        int64_t n
        Precision precision
        void* results
        uint64_t* unsure
        uint64_t* rejected

    cppclass RuleInLanes:
        int parameters, numbers
        Result result
        bint may_reject
        Variate variate(int number)
        void in_float32(const Attempts* attempts, bint is_squeezed, bint is_constant)
        void in_float64(const Attempts* attempts, bint is_squeezed, bint is_constant)
        double draw(const ElementwiseJob* job, int64_t element, int attempt)
        bint may_be_coarse(const ElementwiseJob* job)
        void find_coarse(const double** values, int64_t n, int32_t* states)

    Precision precision_of(Result result, int dtype)
    int stream_of_word(int stream, int numbers, int attempt, int number, int word)
    bint is_stored(Variate variate, bint is_squeezed)
    vdouble wide_uniform_at "tmx::uniform_at<tmx::vdouble>"(const int32_t** words, int64_t i)
    void fill_narrow_normals(const int32_t* words, int64_t n, float* scratch, float* to)
    void fill_narrow_exponentials "tmx::fill_exponentials<tmx::vfloat>"(
        const int32_t** words, int64_t n, float* scratch, float* to
    )
    void fill_wide_exponentials "tmx::fill_exponentials<tmx::vdouble>"(
        const int32_t** words, int64_t n, double* scratch, double* to
    )


cdef enum:
    BIT_WORDS = TILE // 64
    # A squeeze that settles under a third of its elements is left out for this many tiles.
    TILES_OF_REST = 15


cdef struct Tile:
    const ElementwiseJob* job
    RuleInLanes rule
    bint may_be_coarse, is_constant
    int64_t start, n
    Column columns[MAX_PARAMETERS]
    # The parameters and the words of the whole tile. Each is missing until a pass needs it.
    const float* narrow[MAX_PARAMETERS]
    const double* wide[MAX_PARAMETERS]
    int32_t words[MAX_NUMBERS][2][PADDED_TILE]
    bint has_words[MAX_NUMBERS][2]
    int rests[2]  # For the squeeze in float32, and in float64.

    int attempt
    uint64_t rejected[BIT_WORDS]  # A bit for each place in the tile.

    # The pass. Unless its elements are the whole tile, they are at `places`, and are packed.
    Attempts attempts
    int32_t places[PADDED_TILE]
    double packed[MAX_PARAMETERS][PADDED_TILE]
    float packed_residues[MAX_PARAMETERS][PADDED_TILE]
    int32_t packed_words[MAX_NUMBERS][2][PADDED_TILE]
    double variates[MAX_NUMBERS][PADDED_TILE]
    double scratch[PADDED_TILE]  # For making variates, and then for results.
    uint64_t unsure_in_pass[BIT_WORDS]
    uint64_t rejected_in_pass[BIT_WORDS]


ctypedef fused Element:
    int32_t
    float
    double


cdef inline void open_tiles(Tile* tile, const ElementwiseJob* job, RuleInLanes rule) noexcept nogil:
    cdef int i
    tile.job, tile.rule, tile.may_be_coarse = job, rule, rule.may_be_coarse(job)
    tile.rests[0] = tile.rests[1] = 0
    tile.attempts.precision = precision_of(rule.result, job.out.dtype)
    tile.attempts.unsure, tile.attempts.rejected = tile.unsure_in_pass, tile.rejected_in_pass
    for i in range(rule.parameters):
        open_column(&tile.columns[i], &job.inputs[i])
    for i in range(rule.numbers):
        tile.attempts.variates[i] = tile.variates[i]


cdef inline bint is_packed(const Tile* tile) noexcept nogil:
    return tile.attempts.n < tile.n


cdef inline const Element* in_pass(
    const Tile* tile, const Element* values, Element* packed
) noexcept nogil:
    cdef int64_t i, n = tile.attempts.n
    if not is_packed(tile):
        return values
    for i in range(n):
        packed[i] = values[tile.places[i]]
    memset(packed + n, 0, LANES * sizeof(Element))
    return packed


cdef inline void read_words(Tile* tile, int number, int word) noexcept nogil:
    cdef Keys keys = tile.job.keys
    cdef int32_t* packed = tile.packed_words[number][word]
    keys.stream = stream_of_word(keys.stream, tile.rule.numbers, tile.attempt, number, word)
    if not tile.has_words[number][word] and tile.attempts.n * COST_OF_FETCHING >= tile.n:
        fill_heads(&keys, tile.start, tile.n, tile.words[number][word])
        tile.has_words[number][word] = True
    if tile.has_words[number][word]:
        tile.attempts.words[number][word] = in_pass[int32_t](tile, tile.words[number][word], packed)
    else:
        fetch_heads(&keys, tile.start, tile.places, tile.attempts.n, packed)
        tile.attempts.words[number][word] = packed


cdef inline void attempt_in_float32(Tile* tile, bint is_squeezed) noexcept nogil:
    cdef Attempts* own = &tile.attempts
    cdef float* scratch = <float*>tile.scratch
    cdef int i
    for i in range(tile.rule.parameters):
        if tile.narrow[i] == NULL:
            tile.narrow[i] = read_narrow(&tile.columns[i], tile.start, tile.n)
        own.values[i] = in_pass[float](tile, tile.narrow[i], <float*>tile.packed[i])
        own.residues[i] = no_residues()
        if has_residues(tile.columns[i].source):
            own.residues[i] = in_pass[float](
                tile, tile.columns[i].residues, tile.packed_residues[i]
            )
    for i in range(tile.rule.numbers):
        read_words(tile, i, 0)
        if tile.rule.variate(i) == AS_NORMAL:
            fill_narrow_normals(own.words[i][0], own.n, scratch, <float*>tile.variates[i])
        elif is_stored(tile.rule.variate(i), is_squeezed):
            fill_narrow_exponentials(own.words[i], own.n, scratch, <float*>tile.variates[i])
    tile.rule.in_float32(own, is_squeezed, tile.is_constant)


cdef inline void read_in_float64(Tile* tile) noexcept nogil:
    cdef int i
    for i in range(tile.rule.parameters):
        if tile.wide[i] == NULL:
            tile.wide[i] = read_wide(&tile.columns[i], tile.start, tile.n)


cdef inline void fill_wide_normals(
    const int32_t** shared, int64_t n, double* ends, double* to
) noexcept nogil:
    cdef const int32_t* words[2]
    cdef int64_t i
    words[0], words[1] = shared[0], shared[1]
    for i from 0 <= i < n by WIDE_LANES:
        store(ends + i, -wide_uniform_at(words, i))
    quantiles_at(ends, n, WIDE_NEAR_END, to)


cdef inline void attempt_in_float64(Tile* tile, bint is_squeezed) noexcept nogil:
    cdef Attempts* own = &tile.attempts
    cdef Variate variate
    cdef int i
    read_in_float64(tile)
    for i in range(tile.rule.parameters):
        own.values[i] = in_pass[double](tile, tile.wide[i], tile.packed[i])
    for i in range(tile.rule.numbers):
        variate = tile.rule.variate(i)
        read_words(tile, i, 0)
        if variate == AS_UNIFORM or is_stored(variate, is_squeezed):
            read_words(tile, i, 1)
        if variate == AS_NORMAL:
            fill_wide_normals(own.words[i], own.n, tile.scratch, tile.variates[i])
        elif is_stored(variate, is_squeezed):
            fill_wide_exponentials(own.words[i], own.n, tile.scratch, tile.variates[i])
    tile.rule.in_float64(own, is_squeezed, tile.is_constant)


cdef inline void unpack(const Tile* tile, const Element* found, floating* results) noexcept nogil:
    cdef int64_t i, n = tile.attempts.n
    if is_packed(tile):
        for i in range(n):
            results[tile.places[i]] = <floating>found[i]
    else:
        for i in range(n):
            results[i] = <floating>found[i]


cdef inline int64_t list_places(const uint64_t* bits, int64_t n, int32_t* places) noexcept nogil:
    cdef int64_t first, found = 0
    for first from 0 <= first < n by 64:
        if bits[first // 64]:
            found += list_bits(bits[first // 64] & first_bits(n - first), first, places + found)
    return found


cdef inline void make_pass(
    Tile* tile, bint is_wide, bint is_squeezed, floating* results
) noexcept nogil:
    """Write the value of each element that it settles, and keep those of which it is unsure."""
    cdef int32_t listed[PADDED_TILE]
    cdef int64_t i, place, count, n = tile.attempts.n
    cdef bint is_direct = not is_packed(tile) and is_wide == (sizeof(floating) == 8)
    if n == 0 or not (is_wide or tile.attempts.precision.starts_narrow):
        return
    if is_squeezed and tile.rests[is_wide]:
        tile.rests[is_wide] -= 1
        return
    tile.attempts.results = <void*>results if is_direct else <void*>tile.scratch
    if is_wide:
        attempt_in_float64(tile, is_squeezed)
        if not is_direct:
            unpack(tile, &tile.scratch[0], results)
    else:
        attempt_in_float32(tile, is_squeezed)
        if not is_direct:
            unpack(tile, <float*>tile.scratch, results)
    for i in range(list_places(tile.rejected_in_pass, n, listed)):
        place = tile.places[listed[i]] if is_packed(tile) else listed[i]
        tile.rejected[place >> 6] |= <uint64_t>1 << (place & 63)
    count = list_places(tile.unsure_in_pass, n, listed)
    if is_squeezed and 3 * count > 2 * n:
        tile.rests[is_wide] = TILES_OF_REST
        return
    for i in range(count):
        tile.places[i] = tile.places[listed[i]] if is_packed(tile) else listed[i]
    tile.attempts.n = count


cdef inline int64_t mark_coarse(Tile* tile, floating* results) noexcept nogil:
    """Write NaN where float32 cannot resolve the distribution, and return the first such place."""
    cdef int32_t states[PADDED_TILE]
    cdef int64_t i, count
    read_in_float64(tile)
    tile.rule.find_coarse(tile.wide, tile.n, states)
    count = list_negative(states, tile.n, tile.places)
    for i in range(count):
        results[tile.places[i]] = NAN
    return tile.start + tile.places[0] if count else ALL_GOOD


cdef inline int64_t settle(Tile* tile, int64_t start, int64_t n, floating* results) noexcept nogil:
    """Write the rule's values, or NaN, and return the first bad element of the job.

    `results` has room for whole vectors, and holds doubles if the precision's dtype is F64.
    """
    cdef int64_t i, place, first_bad = ALL_GOOD
    tile.start, tile.n, tile.attempts.n, tile.attempt, tile.is_constant = start, n, n, 0, True
    for i in range(tile.rule.parameters):
        tile.narrow[i] = NULL
        tile.wide[i] = NULL
        tile.is_constant &= is_constant_over(tile.columns[i].source, start, n)
    while tile.attempts.n:
        memset(tile.has_words, 0, sizeof(tile.has_words))
        memset(tile.rejected, 0, sizeof(tile.rejected))
        if tile.rule.may_reject and tile.attempt == 0 and n > 2 * LANES:
            make_pass(tile, False, True, results)
            make_pass(tile, True, True, results)
        make_pass(tile, False, False, results)
        make_pass(tile, True, False, results)
        for i in range(tile.attempts.n):
            place = tile.places[i]
            results[place] = tile.rule.draw(tile.job, start + place, tile.attempt)
            if results[place] != results[place]:
                first_bad = min(first_bad, start + place)
        tile.attempts.n = list_places(tile.rejected, n, tile.places)
        tile.attempt += 1
    return min(first_bad, mark_coarse(tile, results)) if tile.may_be_coarse else first_bad
