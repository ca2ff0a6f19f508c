// Top-p on long rows. A pass tallies the rule's masses in bins of levels, which shows the bin of
// the edge. A second lists the logits of that bin, and a block selects among those, after
// narrowing.cuh if they are many.
#pragma once

#include "cuda/logits/planning.cuh"

namespace tmx {

// A block adds its own tallies to the row's after this many segments, a warp for each.
constexpr int TALLY_SEGMENTS = 4;

template <class Real>
__global__ void __launch_bounds__(TALLY_SEGMENTS* WARP)
    tally_masses(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  __shared__ Tally bins[BINS];
  const int64_t parts = ceil_div(batch.segments, TALLY_SEGMENTS);
  for_parts<WholeBlock>(batch, parts, [&](int64_t r, int64_t part) {
    const Plan plan = batch.plans[r];
    if (!plan.has_top_p()) return;
    for (int i = WholeBlock::rank(); i < BINS; i += WholeBlock::size()) bins[i] = {};
    __syncthreads();
    const int64_t segment = part * TALLY_SEGMENTS + WholeBlock::rank() / WARP;
    if (segment < batch.segments && batch.reaches(r, segment)) {
      const Real lowest = IS_FLOAT32<Real> ? plan.lowest_before : Real(plan.cut.logit);
      for_own_group(LogitRow<Real>(job, batch.first + r), segment, [&](int64_t, Real x) {
        int32_t level = plan.level(x);
        asm("" : "+r"(level));  // Or nvcc would work it out again for each atomic.
        const uint32_t bin = bin_of(level);
        if (x >= lowest && bin < BINS) bins[bin].add(mass_of(power_at_level(level)));
      });
    }
    __syncthreads();
    for (int i = WholeBlock::rank(); i < BINS; i += WholeBlock::size()) {
      batch.bins[r * BINS + i].add(bins[i]);
    }
  });
}

// A warp for each row.
__global__ void TMX_BOUNDS(PASS_THREADS, 80) find_edge_bins(TMX_ARGUMENT Batch batch) {
  for_parts<Warp>(batch, 1, [&](int64_t r, int64_t) {
    Plan& plan = batch.plans[r];
    if (!plan.has_top_p()) return;
    const Tally* bins = batch.bins + r * BINS;
    uint128 total = 0;
    for (int i = Warp::rank(); i < BINS; i += WARP) total += bins[i].value();
    total = across_lanes(total, Add());
    const Edge edge = find_bin(bins, BINS, nucleus_mass(plan.settings.top_p, total));
    if (Warp::rank()) return;
    // Two levels more than cover the rounding of these bounds and of a level.
    const double top = -double(edge.key << BIN_SHIFT), bottom = top - (1 << BIN_SHIFT);
    plan.nucleus = {int(edge.key), plan.largest + (bottom - 2) / plan.settings.scale,
                    plan.largest + (top + 2) / plan.settings.scale, edge.needed};
  });
}

template <class Real>
__global__ void __launch_bounds__(PASS_THREADS)
    list_edge_bins(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for_parts<Warp>(batch, batch.segments, [&](int64_t r, int64_t segment) {
    const Plan& plan = batch.plans[r];
    if (!plan.has_top_p() || !batch.reaches(r, segment)) return;
    const Real finite = Real(IS_FLOAT32<Real> ? -FLT_MAX : -DBL_MAX),
               high = Real(plan.nucleus.high);
    const Real low = greatest(Real(greatest(plan.nucleus.low, plan.cut.logit)), finite);
    for_own_group(LogitRow<Real>(job, batch.first + r), segment, [&](int64_t i, Real x) {
      if (x >= low && x <= high) batch.list(r, i);
    });
  });
}

// A block for each row.
__global__ void TMX_BOUNDS(MOST_THREADS, 128)
    cut_at_edges(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for (int64_t r = blockIdx.x; r < batch.rows; r += gridDim.x) {
    Plan& plan = batch.plans[r];
    if (!plan.has_top_p()) continue;
    const Remainder left(job, batch, r, Selection::HEAVIEST);
    const Edge edge = select_in(left.pool, {Selection::HEAVIEST, &plan}, left.needed);
    Cut cut = {value_in_order<double>(edge.key), INT64_MAX};
    const uint64_t each = greatest(mass_of(weight_at_level(plan.level(cut.logit))), uint64_t(1));
    // Later buckets may hold more ties.
    if (left.is_bucket || edge.needed + each <= edge.mass) {
      const Selection ties = {Selection::FIRST_TIES, &plan, cut.logit};
      cut.last = int64_t(~select_in(left.pool, ties, (edge.needed + each - 1) / each).key);
    }
    __syncthreads();  // Others have read the plan.
    if (WholeBlock::rank() == 0) set_cut(job, batch.first + r, plan, cut, true);
  }
}

}  // namespace tmx
