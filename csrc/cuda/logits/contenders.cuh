// Rules out most of a long row's race, by each category's first random byte, which bounds its score
// from both sides. A pass finds the best of either bound in each stretch of categories. With k
// draws, k categories reach the kth best lower bound, the *bar*. Only the stretches whose upper
// bound reaches it are read again, to list the categories that may.
#pragma once

#include "cuda/logits/selection.cuh"
#include "logits/race_bounds.h"

namespace tmx {

// Stretches are aligned to the stream, so the first may start before the row.
TMX_INLINE int64_t stretches_of(const CategoricalJob& job, int64_t stretch) {
  return ceil_div(job.categories + 15, stretch);
}

// A thread takes the categories of two blocks of the stream of lead bytes. For many draws it takes
// one, since the bar is close only if there are more stretches than draws.
inline int64_t stretch_for(const CategoricalJob& job) {
  return 2 * job.draws < stretches_of(job, 32) ? 32 : 16;
}

// Calls `visit(index, value, lead)` for each category of a stretch.
template <class Real, class Visit>
__device__ __forceinline__ void for_stretch(const LogitRow<Real>& row, Ticket ticket,
                                            int64_t stretch, int blocks, Visit visit) {
  const Philox leads = race_lead_stream(ticket);
#pragma unroll 1
  for (int64_t block = blocks * stretch; block < blocks * (stretch + 1); ++block) {
    Block<uint32_t> bits = leads.block(ticket.number / 16 + block);
    const int64_t first = 16 * block - int64_t(ticket.number % 16);
#pragma unroll 1
    for (int64_t i = first; i < first + 16; i += 4) {
      const Quad<Real> x = row.quad(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) visit(i + j, x.at[j], bits.word[0] >> 8 * j & 255);
      bits = {{bits.word[1], bits.word[2], bits.word[3], 0}};
    }
  }
}

// Calls `use(size)`, where `size(value)` is the rough base-2 logarithm of a weight. Each of its two
// forms gets a loop of its own.
template <class Real, class Use>
__device__ __forceinline__ void with_rough_size(const CategoricalJob& job, const Plan& plan,
                                                Use use) {
  if (job.weighted) return use([](Real weight) { return crude_log2(weight); });
  const RoughLogits<Real> logits(plan.largest, plan.settings.temperature);
  use([&](Real logit) { return logits.size(logit); });
}

template <class Real>
__global__ void TMX_BOUNDS(PASS_THREADS, 96)
    bound_scores(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for_parts<Alone>(batch, batch.stretches, [&](int64_t r, int64_t stretch) {
    const Plan& plan = batch.plans[r];
    // Any subset gives a valid bar. This leaves out subnormal weights, and ties that may be cut.
    const CutIn<Real> cut = cut_in<Real>(plan.cut);
    const Real edge = job.weighted ? Real(IS_FLOAT32<Real> ? FLT_MIN : DBL_MIN) : cut.logit;
    const bool ties = cut.last >= (stretch + 1) * batch.stretch;
    const Real lowest = ties ? edge : value_in_order<Real>(order_of(edge) + 1);
    float sure = -INFINITY, hope = -INFINITY;
    with_rough_size<Real>(job, plan, [&](auto size) {
      for_stretch(LogitRow<Real>(job, batch.first + r), plan.ticket, stretch,
                  int(batch.stretch) / 16, [&](int64_t, Real x, uint32_t lead) {
                    const float score = size(x) + least_luck(lead);
                    sure = fmaxf(sure, x >= lowest && lead < LUCKY_LEADS ? score : sure);
                    hope = fmaxf(hope, size(x) + most_luck(lead));
                  });
    });
    batch.group_peaks[r * batch.groups + stretch] = order_of(sure);
    batch.hopes[r * batch.groups + stretch] = hope;
  });
}

// A block for each row. It lists the hopeful stretches in place of the peaks.
__global__ void __launch_bounds__(MOST_THREADS)
    find_bars(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for (int64_t r = blockIdx.x; r < batch.rows; r += gridDim.x) {
    Plan& plan = batch.plans[r];
    uint32_t* peaks = batch.group_peaks + r * batch.groups;
    const int stretches = int(batch.stretches);
    if (!plan.is_good()) continue;
    const float bar = bar_for(reached_by(peaks, stretches, job.draws), plan.settings.temperature);
    __syncthreads();  // Others have read the peaks.
    for (int i = WholeBlock::rank(); i < stretches; i += WholeBlock::size()) {
      if (batch.hopes[r * batch.groups + i] >= bar) peaks[atomicAdd(&plan.hopeful, 1u)] = i;
    }
    if (WholeBlock::rank() == 0) plan.bar = bar;
  }
}

template <class Real>
__global__ void TMX_BOUNDS(PASS_THREADS, 128)
    list_contenders(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch) {
  for_parts<Alone>(batch, batch.stretches, [&](int64_t r, int64_t place) {
    const Plan& plan = batch.plans[r];
    if (place >= plan.hopeful) return;
    const int64_t stretch = batch.group_peaks[r * batch.groups + place];
    const CutIn<Real> cut = cut_in<Real>(plan.cut);
    const float bar = plan.bar;
    with_rough_size<Real>(job, plan, [&](auto size) {
      for_stretch(LogitRow<Real>(job, batch.first + r), plan.ticket, stretch,
                  int(batch.stretch) / 16, [&](int64_t i, Real x, uint32_t lead) {
                    if (size(x) + most_luck(lead) < bar) return;
                    if (i >= 0 && cut.keeps(x, i)) batch.list(r, i);
                  });
    });
  });
}

}  // namespace tmx
