// Draws with replacement from planned rows. For a few, a pass weighs and sums each segment, and
// stores no weight. For many, it stores the weights for the multinomial kernels.
#pragma once

#include "cuda/logits/plans.cuh"
#include "cuda/weights/search.cuh"

namespace tmx {

// The weights of `length` categories from `first`, as a source for cuda/weights/rows.cuh.
struct WeighedRun {
  const CategoricalJob* job;
  const Plan* plan;
  int64_t row, first, length;

  __device__ __forceinline__ WeighedRun part(int64_t from, int64_t count) const {
    return {job, plan, row, first + from, count};
  }

  // Out of line, since a search has many places that read weights, and reads few.
  __device__ __noinline__ Quad<double> quad(int64_t i) const {
    if (i >= length) return {};
    Quad<double> x = LogitRow<double>(*job, row).quad(first + i);
#pragma unroll
    for (int j = 0; j < 4; ++j) x.at[j] = plan->weight(x.at[j], first + i + j);
    return x;
  }
};

__device__ __forceinline__ WeighedRun weights_of(const CategoricalJob& job, const Batch& batch,
                                                 int64_t r) {
  return {&job, batch.plans + r, batch.first + r, 0, job.categories};
}

static __device__ __noinline__ double sum_any_weights(WeighedRun weights) {
  return checked_sum<Warp>(weights);
}

// For float32 logits, where the cut keeps all of the segment's ties or none. It counts weights
// under 2^-100 as they are, where the rule has 0; the margin of a search covers that.
__device__ __forceinline__ double sum_narrow_weights(const LogitRow<float>& row, const Plan& plan,
                                                     int64_t segment) {
  static_assert(GROUP_SIZE == COMPENSATED_TERMS);
  const float lowest = segment * SEGMENT <= plan.cut.last ? plan.lowest_before : plan.lowest_after;
  CompensatedSum own = {};
  for_own_group(row, segment, [&](int64_t, float x) {
    const float weight = power_at_level(plan.level(x));
    own.add(x >= lowest ? weight : 0);
  });
  return across_lanes(double(own.sum) + own.lost, Add());
}

__global__ void TMX_BOUNDS(PASS_THREADS, 96)
    sum_weights(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for_parts<Warp>(batch, batch.segments, [&](int64_t r, int64_t segment) {
    const Plan plan = batch.plans[r];
    double sum = 0;
    if (batch.reaches(r, segment)) {
      sum = job.logits.dtype <= F32 && uint64_t(plan.cut.last) / SEGMENT != segment
                ? sum_narrow_weights(LogitRow<float>(job, batch.first + r), plan, segment)
                : sum_any_weights(segment_of(weights_of(job, batch, r), segment));
    }
    if (Warp::rank() == 0) batch.sums[r * batch.segments + segment] = sum;
  });
}

__device__ __forceinline__ void store_log_prob(const CategoricalJob& job, const Plan& plan,
                                               int64_t draw, int64_t sample, double total) {
  const int64_t at = draw / job.draws * job.categories + sample;
  const double logit = sample < 0 ? double(NAN) : element_of(&job.logits, at);
  job.log_probs[draw] = log_probability(logit, plan.largest, plan.settings.temperature, log(total));
}

// A block for each draw.
__global__ void __launch_bounds__(THREADS)
    search_weights(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for (int64_t i = blockIdx.x; i < batch.rows * job.draws; i += gridDim.x) {
    const int64_t r = i / job.draws, draw = batch.first * job.draws + i;
    Found found = {-1, 1};
    if (batch.plans[r].is_good()) {
      found = search_row<WholeBlock>(weights_of(job, batch, r), batch.sums + r * batch.segments,
                                     false, job.keys.complete(draw, job.keys.head(draw)));
    }
    if (WholeBlock::rank()) continue;
    static_cast<int64_t*>(job.out.data)[draw] = found.sample;
    if (job.log_probs) store_log_prob(job, batch.plans[r], draw, found.sample, found.total);
  }
}

// A bad row's weights are zeros, which the multinomial kernels mark.
__global__ void TMX_BOUNDS(PASS_THREADS, 96)
    store_weights(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for_parts<Warp>(batch, batch.segments, [&](int64_t r, int64_t segment) {
    const LogitRow<double> row(job, batch.first + r);
    const Plan plan = batch.plans[r];
    double sum = 0;
    for_group(row, segment, Warp::rank(), [&](int64_t i, double x) {
      if (i >= job.categories) return;
      sum += batch.weights[r * job.categories + i] = plan.weight(x, i);
    });
    sum = across_lanes(sum, Add());
    if (Warp::rank() == 0) batch.plans[r].total.add(fixed_total(sum));
  });
}

// After the multinomial kernels.
__global__ void __launch_bounds__(THREADS)
    find_log_probs(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for (int64_t i = thread_index(); i < batch.rows * job.draws; i += thread_total()) {
    const int64_t draw = batch.first * job.draws + i;
    const Plan& plan = batch.plans[i / job.draws];
    const double total = double(join(plan.total.low, plan.total.middle)) + plan.total.high * 0x1p64;
    store_log_prob(job, plan, draw, static_cast<const int64_t*>(job.out.data)[draw],
                   total * TOTAL_UNIT);
  }
}

}  // namespace tmx
