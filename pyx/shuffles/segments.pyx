"""The CPU kernels of `sample_segments`."""
from libc.stdint cimport int64_t, uint16_t, uint64_t
from libc.stdlib cimport free

from base.common cimport INTEGERS, Keys, Launch
from base.heads cimport TILE
from base.integers cimport fill_below
from base.runtime cimport (OUT_OF_MEMORY, Verdict, allocate, deliver, exported, may_stop,
                           open_verdict, parallel_for, prefer_huge_pages, read_into, read_tile,
                           report)
from shuffles.jobs cimport MOST_SHUFFLED, SegmentsJob
from shuffles.permuting cimport encipher, shuffle
from shuffles.racing cimport Runner, race, room_for_runners


cdef extern from "shuffles/segments_rule.h" namespace "tmx" nogil:
    bint is_weight(double weight)
    int64_t coarse_share(double weight, double largest)
    int64_t fine_share(double weight, double largest, int64_t coarse_sum)
    int64_t count_up_to(int64_t target, int64_t n, int64_t* numbers)


cdef enum:
    GRAIN = 8192  # Of draws, weights and segments together.


cdef struct Run:
    const SegmentsJob* job
    Verdict verdict


cdef struct Segment:
    const uint64_t* key
    int64_t start, length, draws
    int64_t* places  # From its start.


cdef int64_t count_positive(const SegmentsJob* job, int64_t start, int64_t end) noexcept nogil:
    """-1 if a weight is bad."""
    cdef double buffer[TILE]
    cdef const double* weights
    cdef int64_t i, n, positive = 0, bad = 0
    while start < end:
        n = min(TILE, end - start)
        weights = read_tile[double](&job.weights, start, n, n, buffer)
        for i in range(n):
            positive += weights[i] > 0
            bad += not is_weight(weights[i])
        start += n
    return -1 if bad else positive


cdef void count_range(int64_t first, int64_t last, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef const SegmentsJob* job = run.job
    cdef int64_t segment, available, start, end = job.offset(first)
    for segment in range(first, last):
        start, end, available = end, job.offset(segment + 1), -1
        if job.is_valid(start, end):
            available = count_positive(job, start, end) if job.is_weighted else end - start
        if available < 0 or may_stop(&run.verdict, segment):
            report(&run.verdict.first_bad, segment)
            return
        job.ends[segment + 1] = job.draws_from(available)


cdef void draw_distinct(const Segment* own) noexcept nogil:
    cdef uint16_t deck[MOST_SHUFFLED]
    cdef int64_t i
    if own.length <= MOST_SHUFFLED:
        shuffle(own.key, own.length, own.draws, deck)
        for i in range(own.draws):
            own.places[i] = deck[i]
    else:
        for i in range(own.draws):
            own.places[i] = i
        encipher(own.key, own.length, own.draws, own.places)


cdef void draw_integers(const Segment* own, uint64_t span) noexcept nogil:
    cdef Keys keys
    cdef int64_t done
    keys.data, keys.words, keys.stream, keys.skipped = own.key, 2, INTEGERS, 0
    keys.draws_per_key = keys.draws_per_row = own.draws
    for done from 0 <= done < own.draws by TILE:
        fill_below(
            &keys, done, min(TILE, own.draws - done), &span, True, <uint64_t*>own.places + done
        )


cdef void draw_by_shares(const SegmentsJob* job, const Segment* own, void* scratch) noexcept nogil:
    cdef double* weights = <double*>scratch
    cdef int64_t* sums = <int64_t*>scratch
    cdef double largest = 0
    cdef int64_t i, n = own.length, coarse = 0, total = 0
    read_into[double](&job.weights, own.start, n, weights)
    for i in range(n):
        largest = max(largest, weights[i])
    for i in range(n):
        coarse += coarse_share(weights[i], largest)
    for i in range(n):
        total += fine_share(weights[i], largest, coarse)
        sums[i] = total
    draw_integers(own, total)
    for i in range(own.draws):
        own.places[i] = count_up_to(own.places[i], n, sums)


cdef void draw_by_race(const SegmentsJob* job, const Segment* own, Runner* runners) noexcept nogil:
    cdef int64_t i
    race(own.key, &job.weights, own.start, own.length, own.draws, runners)
    for i in range(own.draws):
        own.places[i] = runners[i].second


cdef inline Segment segment_at(const SegmentsJob* job, int64_t i) noexcept nogil:
    cdef int64_t start = job.offset(i), first = job.ends[i]
    return Segment(
        job.keys + 2 * i, start, job.offset(i + 1) - start, job.ends[i + 1] - first,
        job.places + first,
    )


cdef void draw_range(int64_t first, int64_t last, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef const SegmentsJob* job = run.job
    cdef void* scratch = NULL
    cdef int64_t segment, i, words = 1
    cdef Segment own
    if job.is_weighted:
        for segment in range(first, last):
            own = segment_at(job, segment)
            words = max(words, own.length if job.replacement else 2 * room_for_runners(own.draws))
        scratch = allocate(words * sizeof(int64_t))
        if scratch == NULL:
            report(&run.verdict.first_bad, OUT_OF_MEMORY)
            return
    for segment in range(first, last):
        own = segment_at(job, segment)
        if own.length == 1 or own.draws == 0:
            for i in range(own.draws):
                own.places[i] = own.start
            continue
        if job.is_weighted and job.replacement:
            draw_by_shares(job, &own, scratch)
        elif job.is_weighted:
            draw_by_race(job, &own, <Runner*>scratch)
        elif job.replacement:
            draw_integers(&own, own.length)
        else:
            draw_distinct(&own)
        for i in range(own.draws):
            own.places[i] += own.start
    free(scratch)


cdef int64_t grain_of(const SegmentsJob* job, int64_t draws) noexcept nogil:
    cdef int64_t for_each = (draws + (job.limit if job.is_weighted else 0)) // job.segments
    return GRAIN // (for_each + 1) + 1


cdef const char* count(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first bad segment."""
    cdef Run run = Run(<const SegmentsJob*>job, open_verdict(launch))
    parallel_for(run.job.segments, 8 * grain_of(run.job, 0), count_range, &run)
    return deliver(run.verdict.first_bad, launch)


cdef const char* draw(const void* job, const Launch* launch) noexcept nogil:
    cdef Run run = Run(<const SegmentsJob*>job, open_verdict(launch))
    prefer_huge_pages(run.job.places, run.job.total * sizeof(int64_t))
    parallel_for(run.job.segments, grain_of(run.job, run.job.total), draw_range, &run)
    return deliver(run.verdict.first_bad, launch)


ENTRIES = {"count_segments": exported(count), "draw_segments": exported(draw)}
