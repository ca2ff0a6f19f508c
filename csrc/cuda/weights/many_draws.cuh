// Many multinomial draws from each row. The rule's integer running sums are stored for every
// segment, and within it for every group of weights. A thread for each draw then searches both
// levels and reads one group.
#pragma once

#include "cuda/weights/rows.cuh"

namespace tmx {

constexpr int GROUP = 16;

// The scratch for rows `first` to `first + rows - 1`.
struct RowBatch {
  int64_t first, rows, segments, groups;
  uint128* segment_sums;
  uint128* group_sums;  // These start from zero in each segment.
  uint64_t* ranks;      // The highest `weight_rank` of each row.
};

__global__ void TMX_BOUNDS(PASS_THREADS, 96)
    find_largest(TMX_ARGUMENT MultinomialJob job, RowBatch batch) {
  for (int64_t i = team_index<Warp>(); i < batch.rows * batch.segments; i += team_total<Warp>()) {
    const int64_t row = i / batch.segments;
    const unsigned long long rank =
        highest_rank<Warp>(segment_of(whole_row(job, batch.first + row), i % batch.segments));
    if (Warp::rank() == 0) atomicMax(atomic(batch.ranks + row), rank);
  }
}

__global__ void __launch_bounds__(PASS_THREADS)
    sum_groups(TMX_ARGUMENT MultinomialJob job, RowBatch batch) {
  for (int64_t i = team_index<Warp>(); i < batch.rows * batch.segments; i += team_total<Warp>()) {
    const int64_t row = i / batch.segments, segment = i % batch.segments;
    const double largest = bit_cast<double>(batch.ranks[row]);
    uint128 carry = 0;
    if (is_usable_largest(largest)) {
      const FixedRun fixed(segment_of(whole_row(job, batch.first + row), segment),
                           fixed_scale(largest));
      uint128* sums = batch.group_sums + row * batch.groups + segment * (SEGMENT / GROUP);
      for (int tile = 0; tile < fixed.length; tile += 4 * WARP) {
        const int at = tile + 4 * Warp::rank();
        const uint128 own = sum_of(fixed.quad(at));
        const Scan<uint128> scan = Warp::scan(own, Add());
        if ((at + 4) % GROUP == 0 && at + 4 - GROUP < fixed.length) {
          sums[at / GROUP] = carry + scan.before + own;
        }
        carry += scan.total;
      }
    }
    if (Warp::rank() == 0) batch.segment_sums[i] = carry;
  }
}

__global__ void __launch_bounds__(THREADS) accumulate_segments(RowBatch batch) {
  for (int64_t row = team_index<WholeBlock>(); row < batch.rows; row += team_total<WholeBlock>()) {
    uint128* sums = batch.segment_sums + row * batch.segments;
    uint128 carry = 0;
    for (int64_t tile = 0; tile < batch.segments; tile += THREADS) {
      const int64_t i = tile + WholeBlock::rank();
      const uint128 own = i < batch.segments ? sums[i] : 0;
      const Scan<uint128> scan = WholeBlock::scan(own, Add());
      if (i < batch.segments) sums[i] = carry + scan.before + own;
      carry += scan.total;
    }
  }
}

// Returns -1 if the row is bad.
__device__ __forceinline__ int64_t search_sums(const MultinomialJob& job, const RowBatch& batch,
                                               int64_t row, Uniform u) {
  const uint128* sums = batch.segment_sums + row * batch.segments;
  const uint128 total = sums[batch.segments - 1];
  if (total == 0) return -1;
  const FixedScale scale = fixed_scale(bit_cast<double>(batch.ranks[row]));
  if (job.normalized && !scale.sums_to_one(total)) return -1;

  uint128 rest = fixed_target(u, total);
  const int64_t segment = count_up_to(sums, batch.segments, rest);
  if (segment) rest -= sums[segment - 1];
  const FixedRun fixed(segment_of(whole_row(job, batch.first + row), segment), scale);
  sums = batch.group_sums + row * batch.groups + segment * (SEGMENT / GROUP);
  const int group = count_up_to(sums, int(ceil_div(fixed.length, GROUP)), rest);

  uint128 sum = group ? sums[group - 1] : 0;
  int at = group * GROUP;
  for (int i = 0; i < GROUP; i += 4) {
    const Quad<uint128> quad = fixed.quad(group * GROUP + i);
#pragma unroll
    for (int j = 0; j < 4; ++j) at += (sum += quad.at[j]) <= rest;
  }
  // The bound only matters if another stream rewrites the row meanwhile.
  return least(segment * SEGMENT + at, job.categories - 1);
}

__global__ void __launch_bounds__(THREADS)
    draw_from_sums(TMX_ARGUMENT MultinomialJob job, RowBatch batch, int64_t* first_bad) {
  for (int64_t i = thread_index(); i < batch.rows * job.draws; i += thread_total()) {
    const int64_t row = i / job.draws, draw = batch.first * job.draws + i;
    const int64_t sample =
        search_sums(job, batch, row, job.keys.complete(draw, job.keys.head(draw)));
    store_sample(&job.out, draw, sample);
    if (sample < 0 && i == row * job.draws) report_bad(first_bad, batch.first + row);
  }
}

inline int64_t scratch_for_a_row(const MultinomialJob& job) {
  return (segments_of(job) + ceil_div(job.categories, GROUP)) * sizeof(uint128) + sizeof(uint64_t);
}

inline int64_t many_draws_scratch(const MultinomialJob& job) {
  return rows_in_a_batch(job.rows, scratch_for_a_row(job)) * scratch_for_a_row(job);
}

inline void queue_many_draws(Queue& queue, const MultinomialJob& job, const Launch& launch) {
  const int64_t most = rows_in_a_batch(job.rows, scratch_for_a_row(job));
  RowBatch batch = {};
  batch.segments = segments_of(job);
  batch.groups = ceil_div(job.categories, GROUP);
  batch.segment_sums = static_cast<uint128*>(launch.scratch);
  batch.group_sums = batch.segment_sums + most * batch.segments;
  batch.ranks = reinterpret_cast<uint64_t*>(batch.group_sums + most * batch.groups);
  for (; batch.first < job.rows; batch.first += most) {
    batch.rows = least(most, job.rows - batch.first);
    queue.clear(batch.ranks, batch.rows * sizeof(uint64_t));
    queue.run<PASS_THREADS>(find_largest, batch.rows * batch.segments * WARP, job, batch);
    queue.run<PASS_THREADS>(sum_groups, batch.rows * batch.segments * WARP, job, batch);
    if (batch.segments > 1) queue.run(accumulate_segments, batch.rows * THREADS, batch);
    queue.run(draw_from_sums, batch.rows * job.draws, job, batch, launch.first_bad);
  }
}

}  // namespace tmx
