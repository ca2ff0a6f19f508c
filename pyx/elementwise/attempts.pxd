"""A rule of csrc/elementwise/rule.h over a tile.

A *round* is one attempt, in vectors, for the elements that every earlier attempt rejected. It is
worked in float32, and again in float64 if many need that. The few that are still unsure go to the
definition, one by one.
"""
from cython cimport floating
from libc.math cimport NAN
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from base.common cimport ALL_GOOD, Keys
from base.heads cimport PADDED_TILE, fetch_heads, fill_heads, list_negative
from base.lanes cimport LANES
from elementwise.columns cimport (Column, has_residues, no_residues, open_column, read_narrow,
                                  read_wide)
from elementwise.jobs cimport MAX_NUMBERS, MAX_PARAMETERS, ElementwiseJob


cdef extern from "cpu/rule_lanes.h" namespace "tmx" nogil:
    enum:
        SETTLED
        REJECTED
        UNSURE

    enum Result:
        DRAW
        RATE

    ctypedef struct Precision:
        int dtype
        bint starts_narrow

    ctypedef struct Attempts:
        const void* values[MAX_PARAMETERS]
        const float* residues[MAX_PARAMETERS]
        const int32_t* words[MAX_NUMBERS][2]
        void* variates[MAX_NUMBERS]
        int64_t n
        int dtype
        void* results
        int32_t* states

    cppclass RuleInLanes:
        int parameters, numbers
        Result result
        void in_float32(const Attempts* attempts)
        void in_float64(const Attempts* attempts)
        double draw(const ElementwiseJob* job, int64_t element, int attempt)
        bint may_be_coarse(const ElementwiseJob* job)
        void find_coarse(const double** values, int64_t n, int32_t* states)

    Precision precision_of(Result result, int dtype)
    int stream_of_word(int stream, int numbers, int attempt, int number, int word)


cdef enum:
    # The definition takes about as long for one element as float64 vectors do for this many.
    COST_OF_FINISHING = 24


cdef struct Tile:
    const ElementwiseJob* job
    RuleInLanes rule
    Precision precision
    bint may_be_coarse
    int64_t start, n
    Column columns[MAX_PARAMETERS]
    # The parameters of the whole tile. Those in float64 are null until a round needs them.
    const float* narrow[MAX_PARAMETERS]
    const double* wide[MAX_PARAMETERS]

    # The round. After the first, its elements are at `places` in the tile, and are packed.
    int attempt
    int32_t places[PADDED_TILE]
    Attempts attempts
    double packed[MAX_PARAMETERS][PADDED_TILE]
    float packed_residues[MAX_PARAMETERS][PADDED_TILE]
    int32_t words[MAX_NUMBERS][2][PADDED_TILE]
    double variates[MAX_NUMBERS][PADDED_TILE]
    int32_t states[PADDED_TILE]
    int32_t pending[PADDED_TILE]


cdef inline void open_tiles(Tile* tile, const ElementwiseJob* job, RuleInLanes rule) noexcept nogil:
    cdef int i
    tile.job, tile.rule, tile.precision = job, rule, precision_of(rule.result, job.out.dtype)
    tile.attempts.dtype, tile.may_be_coarse = tile.precision.dtype, rule.may_be_coarse(job)
    for i in range(rule.parameters):
        open_column(&tile.columns[i], &job.inputs[i])
    for i in range(rule.numbers):
        tile.attempts.words[i][0], tile.attempts.words[i][1] = tile.words[i][0], tile.words[i][1]
        tile.attempts.variates[i] = tile.variates[i]


cdef inline const floating* in_round(
    const Tile* tile, const floating* values, floating* packed
) noexcept nogil:
    cdef int64_t i
    if tile.attempt == 0:
        return values
    for i in range(tile.attempts.n):
        packed[i] = values[tile.places[i]]
    memset(packed + tile.attempts.n, 0, LANES * sizeof(floating))
    return packed


cdef inline void fill_words(Tile* tile, int word) noexcept nogil:
    """That word of each uniform number of the round."""
    cdef Keys keys = tile.job.keys
    cdef int number
    for number in range(tile.rule.numbers):
        keys.stream = stream_of_word(
            tile.job.keys.stream, tile.rule.numbers, tile.attempt, number, word
        )
        if tile.attempt == 0:
            fill_heads(&keys, tile.start, tile.n, tile.words[number][word])
        else:
            fetch_heads(&keys, tile.start, tile.places, tile.attempts.n, tile.words[number][word])


cdef inline void attempt_in_float32(Tile* tile, float* results) noexcept nogil:
    cdef int i
    for i in range(tile.rule.parameters):
        if tile.attempt == 0:
            tile.narrow[i] = read_narrow(&tile.columns[i], tile.start, tile.n)
        tile.attempts.values[i] = in_round[float](tile, tile.narrow[i], <float*>tile.packed[i])
        tile.attempts.residues[i] = no_residues()
        if has_residues(tile.columns[i].source):
            tile.attempts.residues[i] = in_round[float](
                tile, tile.columns[i].residues, tile.packed_residues[i]
            )
    tile.attempts.results, tile.attempts.states = results, tile.states
    tile.rule.in_float32(&tile.attempts)


cdef inline void read_in_float64(Tile* tile) noexcept nogil:
    cdef int i
    for i in range(tile.rule.parameters):
        if tile.wide[i] == NULL:
            tile.wide[i] = read_wide(&tile.columns[i], tile.start, tile.n)


cdef inline void attempt_in_float64(Tile* tile, double* results, int32_t* states) noexcept nogil:
    cdef int i
    read_in_float64(tile)
    for i in range(tile.rule.parameters):
        tile.attempts.values[i] = in_round[double](tile, tile.wide[i], tile.packed[i])
    fill_words(tile, 1)
    tile.attempts.results, tile.attempts.states = results, states
    tile.rule.in_float64(&tile.attempts)


cdef inline int64_t play_round(Tile* tile, floating* results) noexcept nogil:
    """List and count the elements that it does not settle."""
    cdef float narrow[PADDED_TILE]
    cdef double wide[PADDED_TILE]
    cdef int32_t wide_states[PADDED_TILE]
    cdef int64_t i, pending, unsure = 0, n = tile.attempts.n
    cdef bint is_unsure
    fill_words(tile, 0)
    if floating is float:
        attempt_in_float32(tile, results)
    elif not tile.precision.starts_narrow:
        attempt_in_float64(tile, results, tile.states)
        return list_negative(tile.states, n, tile.pending)
    else:
        attempt_in_float32(tile, narrow)
        for i in range(n):
            results[i] = narrow[i]
    pending = list_negative(tile.states, n, tile.pending)
    if pending * COST_OF_FINISHING <= n:
        return pending
    for i in range(n):
        unsure += tile.states[i] == UNSURE
    if unsure * COST_OF_FINISHING <= n:
        return pending
    attempt_in_float64(tile, wide, wide_states)
    for i in range(n):
        is_unsure = tile.states[i] == UNSURE
        results[i] = <floating>wide[i] if is_unsure else results[i]
        tile.states[i] = wide_states[i] if is_unsure else tile.states[i]
    return list_negative(tile.states, n, tile.pending)


cdef inline int64_t mark_coarse(Tile* tile, floating* results) noexcept nogil:
    """Write NaN where float32 cannot resolve the distribution, and return the first such place."""
    cdef int64_t i, count
    read_in_float64(tile)
    tile.rule.find_coarse(tile.wide, tile.n, tile.states)
    count = list_negative(tile.states, tile.n, tile.pending)
    for i in range(count):
        results[tile.pending[i]] = NAN
    return tile.start + tile.pending[0] if count else ALL_GOOD


cdef inline int64_t settle(Tile* tile, int64_t start, int64_t n, floating* results) noexcept nogil:
    """Write the rule's values, or NaN, and return the first bad element of the job.

    `results` has room for whole vectors, and holds doubles if the precision's dtype is F64.
    """
    cdef floating retried[PADDED_TILE]
    cdef int64_t i, pending, place, first_bad = ALL_GOOD
    tile.start, tile.n, tile.attempts.n, tile.attempt = start, n, n, 0
    for i in range(MAX_PARAMETERS):
        tile.wide[i] = NULL
    while tile.attempts.n:
        if tile.attempt == 0:
            pending = play_round(tile, results)
        else:
            pending = play_round(tile, &retried[0])
            for i in range(tile.attempts.n):
                results[tile.places[i]] = retried[i]
        tile.attempts.n = 0
        for i in range(pending):
            place = tile.places[tile.pending[i]] if tile.attempt else tile.pending[i]
            if tile.states[tile.pending[i]] == REJECTED:
                tile.places[tile.attempts.n] = place
                tile.attempts.n += 1
                continue
            results[place] = tile.rule.draw(tile.job, start + place, tile.attempt)
            if results[place] != results[place]:
                first_bad = min(first_bad, start + place)
        tile.attempt += 1
    return min(first_bad, mark_coarse(tile, results)) if tile.may_be_coarse else first_bad
