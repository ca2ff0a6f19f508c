"""The CPU kernel of `sample_poisson`.

A tile of draws goes through the float32 shortcut that suits most of its rates. What that leaves
goes through the other shortcuts, and the rare rest to the float64 rule. A rate with many draws gets
a guide table in place of the shortcuts. All give the count of csrc/poisson_rule.h.
"""
from libc.math cimport sqrt
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libc.stdlib cimport free

from common cimport ALL_GOOD, Uniform, ceil_div, fits_float, largest_sample, to_float32
from guide cimport (CELL_GROUP, Guide, draw_guided, fill_cells, place_guide, plan_guide,
                    seal_thresholds, store_thresholds)
from heads cimport PADDED_TILE, TILE, fill_heads, list_negative
from jobs cimport PoissonJob, set_poisson_job
from lanes cimport (LANES, WIDE_LANES, all_negative, below, bits_of,
                    count_negative, doubles, floats, ints, load_floats, load_ints, load_wide,
                    prefetch, store, vfloat, vint)
from runtime cimport (allocate, connect_to_torch, parallel_for, prepare_output, read_tile, report,
                      write_tile)

connect_to_torch()


cdef extern from "poisson_rule.h" namespace "tmx" nogil:
    ctypedef struct PoissonSupport:
        int64_t first, last
        double first_weight, total

    PoissonSupport poisson_support(double rate, double cutoff)
    int64_t poisson_count(double rate, Uniform u, int64_t largest)


cdef extern from "poisson_fast.h" namespace "tmx" nogil:
    const float SHORT_SUM_MAX_RATE, SUM_MAX_RATE, EXPANSION_MAX_RATE
    enum:
        SUM_TERMS

    cppclass PoissonSum "tmx::PoissonSum<tmx::vfloat, tmx::vint, tmx::vuint>":
        vfloat rest
        void start(vfloat rate, vfloat total, vint head)
        void step(float factor)
        vint count(int steps)

    vfloat poisson_sum_total(vfloat rate)
    float sum_factor(int step)
    vint poisson_short_sum(vfloat rate, vint head)
    vfloat normal_depth(vint head)
    vfloat approximate_normal(vint head, vfloat depth)
    vint poisson_expansion(vfloat rate, vfloat residue, vfloat w)


cdef enum:
    GRAIN = 8192
    PAIR = 2 * LANES
    # A guide table repays its set-up after this many draws, plus some for each of its entries.
    GUIDE_MIN_DRAWS = 512
    GUIDE_DRAWS_PER_ROOT = 128


cdef struct Run:
    PoissonJob job
    int64_t largest, first_bad
    bint stop_at_bad


cdef struct Draws:
    # A draw's rate is rates[i] + residues[i]. The arrays are readable to a multiple of PAIR.
    const float* rates
    const float* residues
    const int32_t* heads
    int64_t n


ctypedef void (*Shortcut)(const Draws* draws, int32_t* counts) noexcept nogil

cdef float NO_RESIDUES[PADDED_TILE]


cdef void by_sum(const Draws* draws, int32_t* counts) noexcept nogil:
    cdef PoissonSum a, b  # Two at once, since each step waits for the one before.
    cdef int64_t i, j, n = draws.n
    cdef int steps, k
    cdef float totals[PADDED_TILE]
    cdef const float* rates = draws.rates
    cdef const int32_t* heads = draws.heads
    for i from 0 <= i < n by PAIR:
        prefetch(rates + i + TILE)
        store(totals + i, poisson_sum_total(load_floats(rates + i)))
        store(totals + i + LANES, poisson_sum_total(load_floats(rates + i + LANES)))
    for i from 0 <= i < n by PAIR:
        j = i + LANES
        a.start(load_floats(rates + i), load_floats(totals + i), load_ints(heads + i))
        b.start(load_floats(rates + j), load_floats(totals + j), load_ints(heads + j))
        steps = 0
        while True:
            for k in range(4):
                a.step(sum_factor(steps + k))
                b.step(sum_factor(steps + k))
            steps += 4
            if all_negative(bits_of(a.rest) & bits_of(b.rest)) or steps == SUM_TERMS:
                break
        store(counts + i, a.count(steps))
        store(counts + j, b.count(steps))


cdef void by_short_sum(const Draws* draws, int32_t* counts) noexcept nogil:
    cdef const float* rates = draws.rates
    cdef const int32_t* heads = draws.heads
    cdef int64_t i, n = draws.n
    for i from 0 <= i < n by LANES:
        prefetch(rates + i + TILE)
        store(counts + i, poisson_short_sum(load_floats(rates + i), load_ints(heads + i)))


cdef void by_expansion(const Draws* draws, int32_t* counts) noexcept nogil:
    cdef float w[PADDED_TILE]
    cdef int64_t i
    for i from 0 <= i < draws.n by LANES:
        prefetch(draws.rates + i + TILE)
        store(w + i, normal_depth(load_ints(draws.heads + i)))
    for i from 0 <= i < draws.n by LANES:
        store(w + i, approximate_normal(load_ints(draws.heads + i), load_floats(w + i)))
    for i from 0 <= i < draws.n by LANES:
        store(counts + i, poisson_expansion(
            load_floats(draws.rates + i), load_floats(draws.residues + i), load_floats(w + i)
        ))


cdef Shortcut best_shortcut(const Draws* draws) noexcept nogil:
    """Judged by a sample of the rates."""
    cdef int64_t i, seen = 0, tiny = 0, small = 0
    for i from 0 <= i < draws.n by 7 * LANES:
        tiny += count_negative(below(load_floats(draws.rates + i), floats(SHORT_SUM_MAX_RATE)))
        small += count_negative(below(load_floats(draws.rates + i), floats(SUM_MAX_RATE)))
        seen += LANES
    return by_short_sum if 8 * tiny >= 7 * seen else by_sum if 2 * small >= seen else by_expansion


cdef int64_t list_unsettled(
    int32_t* counts, int64_t n, int64_t largest, int32_t* pending
) noexcept nogil:
    """List the counts that are undecided, or too large for the output."""
    cdef int64_t i
    if largest < INT32_MAX:
        for i from 0 <= i < n by LANES:
            store(counts + i, load_ints(counts + i) | below(ints(largest), load_ints(counts + i)))
    return list_negative(counts, n, pending)


cdef int64_t try_again(
    Shortcut shortcut, const Draws* draws, int64_t largest, int32_t* counts, int32_t* pending,
    int64_t n,
) noexcept nogil:
    """Pack the `n` pending draws, give them to another shortcut, and keep those it leaves."""
    cdef float rates[PADDED_TILE]
    cdef float residues[PADDED_TILE]
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t results[PADDED_TILE]
    cdef Draws packed = Draws(&rates[0], &residues[0], &heads[0], n)
    cdef int64_t i, at, left = 0
    for i in range(ceil_div(n, PAIR) * PAIR):
        at = pending[min(i, n - 1)]
        rates[i], residues[i], heads[i] = draws.rates[at], draws.residues[at], draws.heads[at]
    shortcut(&packed, results)
    for i in range(n):
        counts[pending[i]] = results[i]
        if not 0 <= results[i] <= largest:
            pending[left] = pending[i]
            left += 1
    return left


cdef void finish_tile(
    Run* run, int64_t start, int64_t n, const int32_t* heads, const int32_t* counts,
    const int32_t* pending, int64_t doubts,
) noexcept nogil:
    cdef int64_t i, draw, count
    write_tile(&run.job.out, start, n, counts)
    for i in range(doubts):
        draw = start + pending[i]
        count = poisson_count(
            run.job.rates.real_at(draw // run.job.draws),
            run.job.keys.complete(draw, heads[pending[i]]),
            run.largest,
        )
        run.job.out.store(draw, count)
        if count < 0:
            report(&run.first_bad, draw)


cdef const float* repeated(
    const float* values, int64_t times, int64_t skip, int64_t n, float* buffer
) noexcept nogil:
    """Each value `times` times, less the first `skip` results, up to `n` and its padding."""
    cdef int64_t at = 0, end = times - skip
    while at < n:
        end = min(end, n)
        while at < end:
            store(buffer + at, floats(values[0]))
            at += LANES
        at, end, values = end, end + times, values + 1
    store(buffer + n, floats(0))
    store(buffer + n + LANES, floats(0))
    return buffer


cdef void draw_tile(Run* run, int64_t start, int64_t n) noexcept nogil:
    cdef const PoissonJob* job = &run.job
    cdef double wide_buffer[TILE]
    cdef float rates[2][PADDED_TILE]
    cdef float residues[2][PADDED_TILE]
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t counts[PADDED_TILE]
    cdef int32_t pending[PADDED_TILE]
    cdef Draws draws = Draws(&rates[0][0], &NO_RESIDUES[0], &heads[0], n)
    cdef int64_t first = start // job.draws, i, doubts
    cdef int64_t sources = (start + n - 1) // job.draws - first + 1
    cdef int64_t padded = ceil_div(sources, PAIR) * PAIR
    cdef const double* wide
    cdef Shortcut shortcut
    if fits_float(job.rates.dtype):
        draws.rates = read_tile[float](&job.rates, first, sources, padded, rates[0])
    else:
        wide = read_tile[double](&job.rates, first, sources, padded, wide_buffer)
        draws.residues = residues[0]
        for i in range(padded):
            rates[0][i] = to_float32(wide[i])
            residues[0][i] = wide[i] - rates[0][i]
    if job.draws > 1:
        draws.rates = repeated(draws.rates, job.draws, start % job.draws, n, rates[1])
        if not fits_float(job.rates.dtype):
            draws.residues = repeated(residues[0], job.draws, start % job.draws, n, residues[1])

    fill_heads(&job.keys, start, n, heads)
    shortcut = best_shortcut(&draws)
    shortcut(&draws, counts)
    doubts = list_unsettled(counts, n, run.largest, pending)
    if doubts and shortcut != by_sum:
        doubts = try_again(by_sum, &draws, run.largest, counts, pending, doubts)
    if doubts and shortcut != by_expansion:
        doubts = try_again(by_expansion, &draws, run.largest, counts, pending, doubts)
    finish_tile(run, start, n, heads, counts, pending, doubts)


cdef void set_thresholds(Guide* guide, double rate, PoissonSupport support) noexcept nogil:
    cdef double sums[WIDE_LANES]
    cdef double weight = support.first_weight, total = 0
    cdef int64_t i, lane
    for i from 0 <= i < guide.size by WIDE_LANES:
        for lane in range(WIDE_LANES):
            total += weight
            sums[lane] = total
            weight *= rate / (support.first + i + lane + 1)
        store_thresholds(guide.thresholds + i, load_wide(sums), doubles(2.0**32 / support.total))
    seal_thresholds(guide)


cdef bint draw_shared_rate(Run* run, int64_t start, int64_t end) noexcept nogil:
    """Draw a range that has one rate through a guide table. False if that would not pay."""
    cdef double rate = run.job.rates.real_at(start // run.job.draws)
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t counts[PADDED_TILE]
    cdef int32_t pending[PADDED_TILE]
    cdef Guide guide
    cdef int64_t n, i, doubts
    if not 0 <= rate < EXPANSION_MAX_RATE:
        return False
    if end - start < GUIDE_MIN_DRAWS + GUIDE_DRAWS_PER_ROOT * sqrt(rate):
        return False
    # What this cut-off leaves out is far under a threshold's unit, and the exact rule reaches it.
    cdef PoissonSupport support = poisson_support(rate, 2.0**-42)
    if support.last > run.largest:
        return False
    cdef void* memory = allocate(plan_guide(&guide, support.last - support.first + 1, end - start))
    if memory == NULL:
        return False
    place_guide(&guide, memory)
    set_thresholds(&guide, rate, support)
    fill_cells(0, guide.cells // CELL_GROUP, &guide)
    while start < end:
        n = min(TILE, end - start)
        fill_heads(&run.job.keys, start, n, heads)
        doubts = draw_guided(&guide, heads, n, counts, pending)
        for i in range(n):
            counts[i] += <int32_t>support.first
        finish_tile(run, start, n, heads, counts, pending, doubts)
        start += n
    free(memory)
    return True


cdef void draw_range(int64_t start, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef int64_t draws = run.job.draws, stop, n
    while start < end:
        stop = end
        if draws >= GUIDE_MIN_DRAWS:
            stop = min(end, (start // draws + 1) * draws)
            if draw_shared_rate(run, start, stop):
                start = stop
        while start < stop:
            if run.stop_at_bad and run.first_bad < start:
                return
            n = min(TILE, stop - start)
            draw_tile(run, start, n)
            start += n


def sample(rates, key, out, bint check):
    """Fill `out`, and return the index of its first bad element, or None."""
    cdef Run run
    set_poisson_job(&run.job, rates, key, out)
    run.largest = largest_sample(run.job.out.dtype)
    run.first_bad = ALL_GOOD
    run.stop_at_bad = check
    with nogil:
        prepare_output(&run.job.out)
        parallel_for(run.job.out.count, GRAIN, draw_range, &run)
    return None if run.first_bad == ALL_GOOD else run.first_bad
