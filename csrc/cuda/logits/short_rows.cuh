// The cut of a short row of logits, by a thread alone.
#pragma once

#include "cuda/logits/planning.cuh"

namespace tmx {

// A thread has much to do, so blocks are as small as they can be, and few rows spread over the
// card.
constexpr int SHORT_THREADS = WARP;

// A thread for each row does least work in all, but that of one row is in series: a few passes, or
// one for each category if it filters or races. So the fewer the rows, the shorter they must be.
inline bool has_short_rows(const CategoricalJob& job) {
  const bool ranks = !job.replacement || job.may_apply(TOP_K) || job.may_apply(TOP_P);
  return job.categories <= 96 &&
         job.categories * (ranks ? job.categories : 8) <= 256 + job.rows / 2;
}

template <class Visit>
__device__ __forceinline__ void for_all(const LogitRow<double>& row, Visit visit) {
#pragma unroll 1
  for (int64_t i = 0; i < row.length; ++i) visit(i, row.at(i));
}

// Takes the categories by falling logit, then rising index, until their `mass` comes to `needed`,
// which is at most their total. Returns the cut just after the last one taken.
template <class Mass>
__device__ __forceinline__ Cut take_until(const LogitRow<double>& row, uint128 needed, Mass mass) {
  Cut cut = empty_cut();
  uint128 taken = 0;
  for (int64_t step = 0; step < row.length && taken < needed; ++step) {
    Cut next = {-double(INFINITY), -1};
    for_all(row, [&](int64_t i, double x) {
      if (x > next.logit && !cut.keeps(x, i)) next = {x, i};
    });
    cut = next;
    taken += mass(cut.logit);
  }
  return cut;
}

// It also stores the weights, if the batch has room for them.
__global__ void TMX_BOUNDS(SHORT_THREADS, 128)
    plan_short_rows(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch, int64_t* first_bad) {
  for (int64_t r = thread_index(); r < batch.rows; r += thread_total()) {
    const LogitRow<double> row(job, batch.first + r);
    double largest = row.masked;
    for_all(row, [&](int64_t, double x) {
      largest = greatest(largest, x >= row.masked ? x : double(INFINITY));
    });
    Plan plan = open_plan(job, batch.first + r, largest, first_bad);
    if (plan.is_good() && plan.settings.top_k < job.categories) {
      const auto one = [](double) { return uint64_t(1); };
      plan.cut.raise_to(take_until(row, plan.settings.top_k, one).logit);
    }
    if (plan.is_good() && plan.settings.top_p < 1) {
      const auto mass = [&](double x) { return mass_of(plan.weight(x, 0)); };
      uint128 total = 0;
      for_all(row, [&](int64_t, double x) { total += mass(x); });
      plan.cut = take_until(row, nucleus_mass(plan.settings.top_p, total), mass);
    }
    close_plan(job, batch.first + r, plan);
    if (batch.weights) {
      double total = 0;
      for_all(row, [&](int64_t i, double x) {
        total += batch.weights[r * job.categories + i] = plan.weight(x, i);
      });
      const uint64_t fixed = fixed_total(total);
      plan.total = {uint32_t(fixed), uint32_t(fixed >> 32), 0};
    }
    batch.plans[r] = plan;
  }
}

}  // namespace tmx
