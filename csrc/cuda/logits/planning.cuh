// The first stages for long rows. A pass finds the largest logit of each group and segment. From
// those a block checks the row, and finds its cut but for top-p, reading few logits again.
#pragma once

#include "cuda/logits/narrowing.cuh"

namespace tmx {

template <class Real>
__global__ void TMX_BOUNDS(PASS_THREADS, 80)
    find_peaks(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for_parts<Warp>(batch, batch.segments, [&](int64_t r, int64_t segment) {
    const LogitRow<Real> row(job, batch.first + r);
    Real peak = row.masked;
    if (job.weighted) {
      for_own_group(row, segment,
                    [&](int64_t, Real x) { peak = fmax(peak, x >= 0 ? x : Real(INFINITY)); });
    } else {
      for_own_group(row, segment, [&](int64_t, Real x) { peak = strict_max(peak, x); });
    }
    peak = fmin(peak, Real(INFINITY));  // Every bad value counts as +inf, NaN too.
    if (batch.group_peaks) {
      batch.group_peaks[r * batch.groups + segment * WARP + Warp::rank()] = order_of(float(peak));
    }
    peak = across_lanes(peak, [](Real a, Real b) { return fmax(a, b); });
    if (Warp::rank() == 0)
      batch.segment_peaks[r * batch.segments + segment] = order_of(double(peak));
  });
}

// The plan of a row with no cut yet, or one that keeps nothing if the row is bad.
__device__ __forceinline__ Plan open_plan(const CategoricalJob& job, int64_t row, double largest,
                                          int64_t* first_bad) {
  Plan plan = {settings_of(job, row), largest, job.unmasked()};
  if (!job.replacement) {
    Race race;
    race.open(&job, row, largest, plan.settings.temperature);
    plan.ticket = race.first, plan.origin = race.origin;
  }
  if (!(plan.settings.valid && job.is_usable(largest))) {
    plan.cut = empty_cut();
    report_bad(first_bad, row);
  }
  return plan;
}

// Min-p is the last of the filters.
__device__ __forceinline__ void close_plan(const CategoricalJob& job, int64_t row, Plan& plan) {
  if (plan.is_good()) plan.cut.raise_to(min_p_floor(plan.settings, plan.largest));
  job.store_cut(row, plan.cut);
}

// For one thread, when a block has found a cut. It is final unless top-k or top-p is to come.
__device__ __forceinline__ void set_cut(const CategoricalJob& job, int64_t row, Plan& plan, Cut cut,
                                        bool is_final) {
  plan.cut = cut, plan.listed = plan.relisted = 0;
  if (is_final) close_plan(job, row, plan);
  if (!job.is_greedy()) plan.find_lowest();
}

// The index of the first logit that equals the row's largest, whose `order_of` is given.
template <class Real>
__device__ __forceinline__ int64_t first_largest(const LogitRow<Real>& row, const uint64_t* peaks,
                                                 uint64_t order) {
  const auto first_of = [](uint32_t own) { return ~WholeBlock::scan(~own, Max()).total; };
  uint32_t own = UINT32_MAX;
  for (int64_t i = WholeBlock::rank(); i * SEGMENT < row.length; i += WholeBlock::size()) {
    if (peaks[i] == order) own = least(own, uint32_t(i));
  }
  const int64_t first = int64_t(first_of(own)) * SEGMENT;
  const Real largest = Real(value_in_order<double>(order));
  // The last category stands in only if another stream rewrites the row meanwhile.
  own = uint32_t(row.length - 1);
  for_each(row, first + 4 * WholeBlock::rank(), first + SEGMENT, 4 * WholeBlock::size(),
           [&](int64_t i, Real x) { own = x == largest ? least(own, uint32_t(i)) : own; });
  return first_of(own);
}

// Lists a row's logits whose `order_of`, as float32, is at least `lowest`. Few groups have any, so
// the block gathers those first, and then gives each thread a quad of one.
template <class Real>
__device__ __forceinline__ void list_from(const CategoricalJob& job, const Batch& batch, int64_t r,
                                          uint32_t lowest) {
  constexpr int TILE = 4096, QUADS = GROUP_SIZE / 4;
  __shared__ uint16_t gathered[TILE];
  __shared__ uint32_t count;
  const LogitRow<Real> row(job, batch.first + r);
  for (int64_t tile = 0; tile < batch.segments * WARP; tile += TILE) {
    const uint32_t* peaks = batch.group_peaks + r * batch.groups + tile;
    const int groups = int(least(batch.segments * WARP - tile, int64_t(TILE)));
    if (WholeBlock::rank() == 0) count = 0;
    __syncthreads();
    for (int i = WholeBlock::rank(); i < groups; i += WholeBlock::size()) {
      if (peaks[i] >= lowest) gathered[atomicAdd(&count, 1u)] = uint16_t(i);
    }
    __syncthreads();
    for (uint32_t own = WholeBlock::rank(); own < count * QUADS; own += WholeBlock::size()) {
      const uint32_t group = gathered[own / QUADS];
      const int64_t first =
          tile * GROUP_SIZE + group / WARP * SEGMENT + 4 * (own % QUADS * WARP + group % WARP);
      for_each(row, first, least(first + 4, row.length), 4, [&](int64_t i, Real x) {
        if (order_of(float(x)) >= lowest && x > row.masked) batch.list(r, i);
      });
    }
    __syncthreads();
  }
}

// The `k`th largest logit. At least k reach a bound from the groups' peaks, and those above it
// are in about k groups. Float64 logits that tie with it as float32 must be looked at too.
template <class Real>
__device__ __forceinline__ double kth_largest(const CategoricalJob& job, const Batch& batch,
                                              int64_t r, int64_t k) {
  const uint32_t* peaks = batch.group_peaks + r * batch.groups;
  const int64_t groups = batch.segments * WARP;
  const bool by_peaks = k <= groups;
  if (by_peaks) {
    const float bound = reached_by(peaks, groups, k);
    list_from<Real>(job, batch, r, order_of(bound) + IS_FLOAT32<Real>);
    if (batch.plans[r].listed < k) return IS_FLOAT32<Real> ? bound : -double(INFINITY);
  }
  const Pool pool(job, batch, r, by_peaks ? batch.plans[r].listed : Pool::WHOLE_ROW);
  return value_in_order<double>(select_in(pool, {Selection::LARGEST}, k).key);
}

// A block for each row. If the whole job is greedy, this is its last kernel.
template <class Real>
__global__ void TMX_BOUNDS(MOST_THREADS, 128)
    plan_rows(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch, int64_t* first_bad) {
  __shared__ bool is_good, is_greedy;
  for (int64_t r = blockIdx.x; r < batch.rows; r += gridDim.x) {
    const int64_t row = batch.first + r;
    const uint64_t* peaks = batch.segment_peaks + r * batch.segments;
    Plan& plan = batch.plans[r];
    uint64_t highest = 0;
    for (int64_t i = WholeBlock::rank(); i < batch.segments; i += WholeBlock::size()) {
      highest = greatest(highest, peaks[i]);
    }
    highest = WholeBlock::scan(highest, Max()).total;
    if (WholeBlock::rank() == 0) {
      plan = open_plan(job, row, value_in_order<double>(highest), first_bad);
      is_good = plan.is_good(), is_greedy = plan.settings.is_greedy();
    }
    __syncthreads();
    Cut cut = job.unmasked();
    if (is_good && is_greedy) {
      cut = {plan.largest, first_largest(LogitRow<Real>(job, row), peaks, highest)};
    } else if (is_good && plan.settings.top_k < job.categories &&
               !narrows_top_k(job, plan.settings.top_k)) {
      cut.raise_to(kth_largest<Real>(job, batch, r, plan.settings.top_k));
    }
    __syncthreads();  // Others have read the plan.
    if (WholeBlock::rank() == 0) {
      const bool is_final = !plan.has_top_p() && !is_narrowed(job, plan, Selection::LARGEST);
      set_cut(job, row, plan, is_good ? cut : plan.cut, is_final);
    }
    clear_buckets(batch, r);
    if (job.is_greedy() && job.replacement) {
      const int64_t end = (row + 1) * job.draws;
      for (int64_t i = row * job.draws + WholeBlock::rank(); i < end; i += WholeBlock::size()) {
        static_cast<int64_t*>(job.out.data)[i] = is_good ? cut.last : -1;
        if (job.log_probs) job.log_probs[i] = is_good ? 0 : NAN;
      }
    }
  }
}

// A block for each row whose top-k was narrowed.
__global__ void __launch_bounds__(MOST_THREADS)
    cut_at_top_k(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for (int64_t r = blockIdx.x; r < batch.rows; r += gridDim.x) {
    Plan& plan = batch.plans[r];
    if (!is_narrowed(job, plan, Selection::LARGEST)) continue;
    const Remainder left(job, batch, r, Selection::LARGEST);
    Cut cut = plan.cut;
    cut.raise_to(
        value_in_order<double>(select_in(left.pool, {Selection::LARGEST}, left.needed).key));
    __syncthreads();  // Others have read the plan and the buckets.
    if (WholeBlock::rank() == 0) set_cut(job, batch.first + r, plan, cut, !plan.has_top_p());
    clear_buckets(batch, r);
  }
}

}  // namespace tmx
