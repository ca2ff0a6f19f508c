"""The CPU kernels of log-probabilities under the kept set, their gradient, and that set's bitmask.

A row is summed in one pass, relative to its largest logit so far. Only transposed rows need
scratch beyond a tile.
"""
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy, memset

from base.common cimport ALL_GOOD, F32, F64, Launch, ceil_div
from base.lanes cimport LANES, assert_when_compiled
from base.runtime cimport (OUT_OF_MEMORY, Arena, deliver, exported, parallel_for, prefer_huge_pages,
                           prepare_output, report, write_nearest)
from logits.jobs cimport (TEMPERATURE, WORD_BITS, BitmaskJob, GradientJob, LogitBatch, SoftmaxJob,
                          Summary)
from logits.masking cimport Vector, lanes_of, load_columns, real
from logits.tiles cimport (GRAIN, MOST_ROWS, PADDED_LOGITS, SHORT_ROW, TILE, Tile, largest_of,
                           read_kept, rows_in_a_tile, start_of, tile_at)
from logits.transposed cimport copy_rows, rows_to_copy


cdef extern from "cpu/logit_lanes.h" namespace "tmx" nogil:
    cppclass RowPart:
        double largest
        void open()
        void raise_to(double logit, double temperature)
        Summary summary(double temperature)

    cppclass RowLanes[T]:
        void set_temperature(int lane, double temperature)
        void open()
        void add_to_peaks(Vector[T] logits)
        void add(Vector[T] logits)
        void add_weight(Vector[T] logits)
        void close(Summary* summaries, int count)

    cppclass Cooling[T]:
        void open(double temperature)

    cppclass LogSoftmax[T]:
        void open(const Summary& row, double temperature)

    cppclass Slope[T]:
        bint is_good
        void open(const GradientJob& job, int64_t row, double pulls)

    void add_to_part[T](
        RowPart* part, Cooling[T] cool, const T* logits, int64_t n, const T* soon, bint for_entropy
    )
    bint score_sample[T](
        const SoftmaxJob& job, const LogSoftmax[T]& by, int64_t row, int64_t draw, const T* kept
    )
    bint is_pulled[T](const GradientJob& job, int64_t row, int64_t draw, const T* kept)
    double kept_sum[T](const T* logits, const T* pulls, int64_t n)
    void write_log_probs[T](LogSoftmax[T] log_softmax, const T* logits, T* out, int64_t n)
    void write_slopes[T](Slope[T] slope, const T* logits, const T* pulls, T* out, int64_t n)
    uint32_t kept_lanes[T](const T* logits)


cdef enum Work:
    SCORE
    DIFFERENTIATE
    MARK


cdef struct Run:
    const LogitBatch* job
    size_t size  # Of the whole job, of which `job` is the start.
    Work work
    int64_t first_bad


cdef inline void summarize_in_lanes(
    const SoftmaxJob* job, Tile tile, const real* logits, Summary* summaries
) noexcept nogil:
    cdef Vector[real] columns[SHORT_ROW]
    cdef RowLanes[real] rows
    cdef int64_t first, count, i, lanes = lanes_of(logits)
    for first from 0 <= first < tile.rows by lanes:
        count = min(lanes, tile.rows - first)
        if first == 0 or job.settings[TEMPERATURE].data:
            for i in range(lanes):
                rows.set_temperature(i, job.divisor(tile.row + first + min(i, count - 1)))
        rows.open()
        for i in range(0, tile.width, 4):
            load_columns(logits + first * tile.width + i, tile.width, &columns[i])
        for i in range(tile.width):
            rows.add_to_peaks(columns[i])
        for i in range(tile.width):
            if job.entropy:
                rows.add(columns[i])
            else:
                rows.add_weight(columns[i])
        rows.close(summaries + first, count)


cdef inline const real* summarize(
    const SoftmaxJob* job, int64_t row, int64_t rows, Summary* summaries, real* buffer
) noexcept nogil:
    """It returns the rows as `read_kept` gave them, if they fit one tile."""
    cdef RowPart parts[MOST_ROWS]
    cdef Cooling[real] cool
    cdef Tile tile = tile_at(job, row, rows, 0)
    cdef const real* logits = NULL
    cdef const real* soon
    cdef int64_t column, r
    if job.categories <= SHORT_ROW:
        logits = read_kept(job, tile, buffer)
        summarize_in_lanes(job, tile, logits, summaries)
        return logits
    for r in range(rows):
        parts[r].open()
    # Each step takes all of a tile's rows in turn, so that none waits for its own last step.
    for column from 0 <= column < job.categories by TILE:
        tile = tile_at(job, row, rows, column)
        logits = read_kept(job, tile, buffer)
        soon = <const real*>job.log_probs + start_of(job, tile) if job.every_category else logits
        for r in range(rows):
            parts[r].raise_to(
                max(largest_of(logits + r * tile.width, tile.width), parts[r].largest),
                job.divisor(row + r),
            )
        for r in range(rows):
            if parts[r].largest > -INFINITY:
                cool.open(job.divisor(row + r))
                add_to_part(
                    &parts[r], cool, logits + r * tile.width, tile.width, soon + r * tile.width,
                    job.entropy != NULL,
                )
    for r in range(rows):
        summaries[r] = parts[r].summary(job.divisor(row + r))
    return logits if job.categories <= TILE else NULL


cdef inline void write_log_softmax(
    const SoftmaxJob* job, int64_t row, int64_t rows, const Summary* summaries, const real* kept,
    real* buffer,
) noexcept nogil:
    """`kept` is what `summarize` returned."""
    cdef real spare[PADDED_LOGITS]
    cdef LogSoftmax[real] log_softmax
    cdef Tile tile
    cdef const real* logits
    cdef real* out
    cdef real* results
    cdef int64_t column, r
    for column from 0 <= column < job.categories by TILE:
        tile = tile_at(job, row, rows, column)
        logits = kept if kept else read_kept(job, tile, buffer)
        out = <real*>job.log_probs + start_of(job, tile)
        results = out if tile.width >= lanes_of(buffer) else &spare[0]
        for r in range(rows):
            log_softmax.open(summaries[r], job.divisor(row + r))
            write_log_probs(
                log_softmax, logits + r * tile.width, results + r * tile.width, tile.width
            )
        if results != out:
            memcpy(out, results, rows * tile.width * sizeof(real))


cdef inline void score_rows(Run* run, int64_t begin, int64_t end, real* buffer) noexcept nogil:
    cdef const SoftmaxJob* job = <const SoftmaxJob*>run.job
    cdef Summary spare[MOST_ROWS]
    cdef Summary* summaries
    cdef LogSoftmax[real] log_softmax
    cdef const real* kept
    cdef int64_t first, rows, r, draw, at_once = rows_in_a_tile(job), draws = job.draws
    for first from begin <= first < end by at_once:
        rows = min(at_once, end - first)
        summaries = job.summaries + first if job.summaries else &spare[0]
        kept = summarize(job, first, rows, summaries, buffer)
        if job.every_category:
            write_log_softmax(job, first, rows, summaries, kept, buffer)
        for r in range(rows):
            if not summaries[r].is_good():
                report(&run.first_bad, first + r)
        for r in range(rows if job.entropy else 0):
            (<real*>job.entropy)[first + r] = summaries[r].entropy()
        for r in range(rows if draws else 0):
            log_softmax.open(summaries[r], job.divisor(first + r))
            for draw in range((first + r) * draws, (first + r + 1) * draws):
                if not score_sample(job[0], log_softmax, first + r, draw, kept):
                    report(&run.first_bad, first + r)
            kept += job.categories if kept else 0


cdef inline const real* read_pulls(const GradientJob* job, Tile tile, real* buffer) noexcept nogil:
    """The gradient that reaches the log-probability of each category in a tile.

    A row's last vector may be read whole.
    """
    cdef const real* given = <const real*>job.by_log_probs
    cdef int64_t r, draw, at, start = start_of(job, tile), n = tile.rows * tile.width
    if job.every_category:
        # Past the tile, another thread may be writing the gradient over them.
        if given != job.out.data and start + n + lanes_of(buffer) <= job.out.count:
            return given + start
        return <const real*>memcpy(buffer, given + start, n * sizeof(real))
    memset(buffer, 0, n * sizeof(real))
    for r in range(tile.rows):
        for draw in range((tile.row + r) * job.draws, (tile.row + r + 1) * job.draws):
            at = job.samples[draw]
            if tile.column <= at < tile.column + tile.width:
                buffer[r * tile.width + at - tile.column] += given[draw]
    return buffer


cdef inline const real* sum_pulls(
    const GradientJob* job, int64_t first, int64_t rows, double* totals, real* buffer, real* spare
) noexcept nogil:
    """Sum the gradients that reach each row's log-probabilities. It returns as `summarize` does."""
    cdef const real* given = <const real*>job.by_log_probs
    cdef Tile tile = tile_at(job, first, rows, 0)
    cdef const real* kept = read_kept(job, tile, buffer) if job.categories <= TILE else NULL
    cdef const real* logits
    cdef const real* pulls
    cdef int64_t column, r, draw
    for r in range(rows):
        totals[r] = 0
        for draw in range((first + r) * job.draws, (first + r + 1) * job.draws):
            if is_pulled(job[0], first + r, draw, kept + r * tile.width if kept else kept):
                totals[r] += given[draw]
    for column from 0 <= column < (job.categories if job.every_category else 0) by TILE:
        tile = tile_at(job, first, rows, column)
        logits, pulls = kept if kept else read_kept(job, tile, buffer), read_pulls(job, tile, spare)
        for r in range(rows):
            totals[r] += kept_sum(logits + r * tile.width, pulls + r * tile.width, tile.width)
    return kept


cdef inline void differentiate_rows(
    Run* run, int64_t begin, int64_t end, real* buffer
) noexcept nogil:
    cdef const GradientJob* job = <const GradientJob*>run.job
    cdef real spare_pulls[PADDED_LOGITS]
    cdef real spare[PADDED_LOGITS]
    cdef double totals[MOST_ROWS]
    cdef Slope[real] slope
    cdef Tile tile
    cdef const real* kept
    cdef const real* logits
    cdef const real* pulls
    cdef real* results
    cdef bint is_direct
    cdef int64_t first, rows, column, r, at, at_once = rows_in_a_tile(job)
    memset(spare_pulls, 0, sizeof(spare_pulls))
    for first from begin <= first < end by at_once:
        rows = min(at_once, end - first)
        kept = sum_pulls(job, first, rows, totals, buffer, &spare_pulls[0])
        for column from 0 <= column < job.categories by TILE:
            tile = tile_at(job, first, rows, column)
            logits = kept if kept else read_kept(job, tile, buffer)
            pulls = read_pulls(job, tile, &spare_pulls[0])
            is_direct = job.out.dtype in (F32, F64) and tile.width >= lanes_of(buffer)
            results = <real*>job.out.data + start_of(job, tile) if is_direct else &spare[0]
            for r in range(tile.rows):
                at = r * tile.width
                slope.open(job[0], tile.row + r, totals[r])
                if slope.is_good:
                    write_slopes(slope, logits + at, pulls + at, results + at, tile.width)
                else:
                    memset(results + at, 0, tile.width * sizeof(real))
            if not is_direct:
                write_nearest(&job.out, start_of(job, tile), tile.rows * tile.width, &spare[0])


cdef inline uint32_t kept_word(const real* logits, int64_t n) noexcept nogil:
    """For the first 32 of `n`."""
    cdef uint32_t word = 0
    cdef int64_t i, lanes = lanes_of(logits)
    for i from 0 <= i < min(n, WORD_BITS) by lanes:
        word |= kept_lanes(logits + i) << i
    return word if n >= WORD_BITS else word & (<uint32_t>1 << n) - 1


cdef inline void mark_rows(Run* run, int64_t begin, int64_t end, real* buffer) noexcept nogil:
    cdef const BitmaskJob* job = <const BitmaskJob*>run.job
    cdef uint32_t* out = job.out + begin * job.words()
    cdef Tile tile
    cdef const real* logits
    cdef int64_t first, rows, column, r, i, at_once = rows_in_a_tile(job)
    for first from begin <= first < end by at_once:
        rows = min(at_once, end - first)
        for column from 0 <= column < job.categories by TILE:
            tile = tile_at(job, first, rows, column)
            logits = read_kept(job, tile, buffer)
            for r in range(tile.rows):
                for i from 0 <= i < tile.width by WORD_BITS:
                    out[0] = kept_word(logits + r * tile.width + i, tile.width - i)
                    out += 1


cdef inline void work_on_rows(Run* run, int64_t begin, int64_t end, real* buffer) noexcept nogil:
    if run.work == SCORE:
        score_rows(run, begin, end, buffer)
    elif run.work == DIFFERENTIATE:
        differentiate_rows(run, begin, end, buffer)
    else:
        mark_rows(run, begin, end, buffer)


cdef inline void work_on_range(Run* run, int64_t begin, int64_t end, real* buffer) noexcept nogil:
    """Transposed rows are copied a few at a time, and a copy of the job points to those."""
    cdef GradientJob job  # It has room for any.
    cdef Run own = Run(&job, run.size, run.work, ALL_GOOD)
    cdef Arena arena
    cdef int64_t last, rows = min(rows_to_copy(run.job), end - begin)
    if rows < 2:
        work_on_rows(run, begin, end, buffer)
        return
    cdef int64_t size = (rows * run.job.categories + LANES) * sizeof(real)
    arena.take[char](size)
    if not arena.open():
        report(&run.first_bad, OUT_OF_MEMORY)
        return
    cdef real* copy = <real*>arena.take[char](size)
    assert_when_compiled(sizeof(GradientJob) >= sizeof(SoftmaxJob))
    memcpy(<void*>&job, run.job, run.size)
    while begin < end:
        last = copy_rows(run.job, begin, min(begin + rows, end), copy, buffer, &job.logits)
        work_on_rows(&own, begin, last, buffer)
        begin = last
    report(&run.first_bad, own.first_bad)


cdef void take_rows(int64_t begin, int64_t end, void* context) noexcept nogil:
    cdef double buffer[PADDED_LOGITS]
    memset(buffer, 0, sizeof(buffer))  # Junk past a row's end could be subnormal, which is slow.
    if (<Run*>context).job.logits.dtype == F64:
        work_on_range(<Run*>context, begin, end, &buffer[0])
    else:
        work_on_range(<Run*>context, begin, end, <float*>buffer)


cdef const char* run_job(
    const LogitBatch* job, size_t size, Work work, const Launch* launch
) noexcept nogil:
    cdef Run run = Run(job, size, work, ALL_GOOD)
    parallel_for(job.rows, ceil_div(GRAIN, job.categories + 64), take_rows, &run)
    return deliver(run.first_bad, launch)


cdef const char* softmax(const void* address, const Launch* launch) noexcept nogil:
    cdef const SoftmaxJob* job = <const SoftmaxJob*>address
    if job.every_category:
        prefer_huge_pages(job.log_probs, job.logits.count * (8 if job.logits.dtype == F64 else 4))
    return run_job(job, sizeof(SoftmaxJob), SCORE, launch)


cdef const char* gradient(const void* job, const Launch* launch) noexcept nogil:
    prepare_output(&(<const GradientJob*>job).out)
    return run_job(<const GradientJob*>job, sizeof(GradientJob), DIFFERENTIATE, launch)


cdef const char* bitmask(const void* job, const Launch* launch) noexcept nogil:
    return run_job(<const BitmaskJob*>job, sizeof(BitmaskJob), MARK, launch)


ENTRIES = {
    "softmax": exported(softmax),
    "softmax_gradient": exported(gradient),
    "bitmask": exported(bitmask),
}
