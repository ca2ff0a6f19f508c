"""The CPU kernel of `sample_counts`. csrc/weights/counts_rule.h defines its result.

It works on a group of rows at a time, so that even the upper levels of their trees fill vectors.
Going down, it lists the nodes of each level that have a count, and visits no others.
"""
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memmove, memset

from base.common cimport ALL_GOOD, Launch, Samples, Strided, ceil_div, largest_exact
from base.heads cimport PADDED_TILE, TILE, fetch_heads, fill_heads
from base.runtime cimport (OUT_OF_MEMORY, Arena, Verdict, Weights, deliver, exported, may_stop,
                           open_verdict, parallel_for, prepare_output, report, write_at)
from elementwise.binomial_tile cimport Binomials, draw_binomials
from elementwise.jobs cimport ElementwiseJob, trials_at


cdef extern from "weights/counts_rule.h" namespace "tmx" nogil:
    enum:
        MAX_COUNTED_LOG2

    int levels_for(int64_t categories)
    double leaf_of(double weight)
    double total_at_root(double total, double sum, int dtype)
    int64_t number_of_node(int64_t place, int level, int levels, int64_t categories)
    double lighter_chance(double left, double right)
    double left_count(double left, double right, double total, double lighter)


cdef enum:
    GRAIN = 8192
    GROUP = 8192  # The categories of a group, with their padding, unless one row has more.
    # One head by itself costs as much as this many in a run.
    HEADS_PER_FETCH = 8


cdef struct Run:
    const ElementwiseJob* job
    Verdict verdict


cdef struct Nodes:
    # Those of one level whose count is not 0, in order.
    int32_t* places
    double* counts
    int64_t n


cdef struct Trees:
    const ElementwiseJob* job
    int64_t first, rows
    int levels
    double* sums[MAX_COUNTED_LOG2 + 1]  # By level.
    Nodes live, below
    int32_t* heads
    bint has_heads  # If not, the totals are so small that each node fetches its own.


cdef void place_trees(Trees* trees, int64_t rows, Arena* arena) noexcept nogil:
    cdef int64_t leaves = rows * trees.job.categories
    cdef int level
    for level in range(trees.levels + 1):
        trees.sums[level] = arena.take[double]((rows << (trees.levels - level)) + 1)
    trees.live = Nodes(arena.take[int32_t](leaves + 1), arena.take[double](leaves + 1), 0)
    trees.below = Nodes(arena.take[int32_t](leaves + 1), arena.take[double](leaves + 1), 0)
    trees.heads = arena.take[int32_t](leaves + PADDED_TILE)


cdef void read_leaves(
    const Strided* weights, int64_t start, int64_t count, double* leaves
) noexcept nogil:
    cdef double buffer[TILE]
    cdef Weights tile
    cdef int64_t at, n, i
    for at from 0 <= at < count by TILE:
        n = min(TILE, count - at)
        tile.read(weights, start + at, n, n, buffer)
        for i in range(n):
            leaves[at + i] = leaf_of(tile.at(i))


cdef void sum_up(Trees* trees) noexcept nogil:
    """Of the last row's padding, each level has only the first node."""
    cdef int64_t categories = trees.job.categories, width = <int64_t>1 << trees.levels, row, i
    cdef int64_t n = (trees.rows - 1) * width + categories
    cdef double* below = trees.sums[0]
    cdef double* above
    cdef int level
    read_leaves(
        &trees.job.inputs[1].tensor, trees.first * categories, trees.rows * categories, below
    )
    for row in reversed(range(1, trees.rows if width > categories else 0)):
        memmove(below + row * width, below + row * categories, 8 * categories)
    for row in range(trees.rows - 1 if width > categories else 0):
        memset(below + row * width + categories, 0, 8 * (width - categories))
    for level in range(1, trees.levels + 1):
        below, above = trees.sums[level - 1], trees.sums[level]
        below[n], n = 0, (n + 1) >> 1
        for i in range(n):
            above[i] = below[2 * i] + below[2 * i + 1]


cdef inline void add_if_counted(Nodes* nodes, int32_t place, double count) noexcept nogil:
    nodes.places[nodes.n], nodes.counts[nodes.n] = place, count
    nodes.n += count > 0


cdef void split(Trees* trees, int level, int64_t start, int64_t n) noexcept nogil:
    """Deal out the counts of `n` live nodes from `start` to the level below."""
    cdef double trials[TILE]
    cdef double p[TILE]
    cdef double lefts[TILE]
    cdef double rights[TILE]
    cdef double drawn[TILE]
    cdef int32_t heads[PADDED_TILE]
    cdef int32_t draws[TILE]
    cdef const int32_t* places = trees.live.places + start
    cdef const double* counts = trees.live.counts + start
    cdef const double* halves = trees.sums[level - 1]
    cdef int64_t i, categories = trees.job.categories
    cdef int levels = trees.levels
    cdef Nodes below = trees.below
    cdef Binomials tile
    for i in range(n):
        trials[i], draws[i] = counts[i], (places[i] >> (levels - level)) * categories
        draws[i] += number_of_node(places[i], level, levels, categories)
    for i in range(n):
        lefts[i], rights[i] = halves[2 * places[i]], halves[2 * places[i] + 1]
    if trees.has_heads:
        for i in range(n):
            heads[i] = trees.heads[draws[i]]
    else:
        fetch_heads(&trees.job.keys, trees.first * categories, draws, n, heads)
    for i in range(n):
        p[i] = lighter_chance(lefts[i], rights[i])
    tile.n, tile.trials, tile.p, tile.heads = n, trials, p, heads
    tile.keys, tile.start, tile.places = &trees.job.keys, trees.first * categories, draws
    draw_binomials(&tile, drawn)
    for i in range(n):
        lefts[i] = left_count(lefts[i], rights[i], counts[i], drawn[i])
    for i in range(n):
        add_if_counted(&below, 2 * places[i], lefts[i])
        add_if_counted(&below, 2 * places[i] + 1, counts[i] - lefts[i])
    trees.below.n = below.n


cdef int64_t write_leaves(Trees* trees) noexcept nogil:
    """It returns the first element whose count the dtype could round, or ALL_GOOD."""
    cdef const Samples* out = &trees.job.out
    cdef int32_t places[TILE]
    cdef int64_t counts[TILE]
    cdef int64_t categories = trees.job.categories, start = trees.first * categories
    cdef int64_t padding = (<int64_t>1 << trees.levels) - categories, first_bad = ALL_GOOD
    cdef int64_t limit = largest_exact(out.dtype), at, n, i, place
    for at from 0 <= at < trees.live.n by TILE:
        n = min(TILE, trees.live.n - at)
        for i in range(n):
            place = trees.live.places[at + i]
            places[i] = place - (place >> trees.levels) * padding
            counts[i] = <int64_t>trees.live.counts[at + i]
            if counts[i] > limit:
                counts[i], first_bad = -1, min(first_bad, start + places[i])
        write_at(out, start, places, n, counts)
    return first_bad


cdef int64_t draw_rows(Trees* trees) noexcept nogil:
    """It returns the first element of the first bad row."""
    cdef const ElementwiseJob* job = trees.job
    cdef int64_t categories = job.categories, start = trees.first * categories
    cdef int64_t count = trees.rows * categories, first_bad = ALL_GOOD, row, at
    cdef char* memory = <char*>job.out.part(start, 0).data
    cdef double total, totals = 0
    cdef int level
    sum_up(trees)
    memset(memory, 0, <char*>job.out.part(start + count, 0).data - memory)
    trees.live.n = 0
    for row in range(trees.rows):
        total = total_at_root(
            trials_at(job.inputs[0], trees.first + row), trees.sums[trees.levels][row],
            job.out.dtype,
        )
        add_if_counted(&trees.live, row, total)
        totals += total
        for at in range(row * categories, (row + (total < 0)) * categories):
            job.out.store(start + at, -1)
            first_bad = min(first_bad, start + at)
    trees.has_heads = totals * trees.levels * HEADS_PER_FETCH > count
    for at from 0 <= at < (count if trees.has_heads else 0) by TILE:
        fill_heads(&job.keys, start + at, min(TILE, count - at), trees.heads + at)
    for level in range(trees.levels, 0, -1):
        trees.below.n = 0
        for at from 0 <= at < trees.live.n by TILE:
            split(trees, level, at, min(TILE, trees.live.n - at))
        trees.live, trees.below = trees.below, trees.live
    return min(first_bad, write_leaves(trees))


cdef void draw_range(int64_t row, int64_t end, void* context) noexcept nogil:
    cdef Run* run = <Run*>context
    cdef Trees trees
    cdef Arena arena
    trees.job, trees.levels = run.job, levels_for(run.job.categories)
    cdef int64_t group = min(end - row, max(1, <int64_t>GROUP >> trees.levels))
    place_trees(&trees, group, &arena)
    if not arena.open():
        report(&run.verdict.first_bad, OUT_OF_MEMORY)
        return
    place_trees(&trees, group, &arena)
    while row < end and not may_stop(&run.verdict, row * run.job.categories):
        trees.first, trees.rows = row, min(group, end - row)
        report(&run.verdict.first_bad, draw_rows(&trees))
        row += group


cdef const char* sample(const void* job, const Launch* launch) noexcept nogil:
    """It reports the first element of the first bad row."""
    cdef Run run
    run.job, run.verdict = <const ElementwiseJob*>job, open_verdict(launch)
    cdef int64_t categories = run.job.categories
    prepare_output(&run.job.out)
    parallel_for(run.job.out.count // categories, ceil_div(GRAIN, categories), draw_range, &run)
    return deliver(run.verdict.first_bad, launch)


ENTRIES = {"counts": exported(sample)}
