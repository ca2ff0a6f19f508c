// A few multinomial draws from each long row, with float64 sums. One pass over the weights sums and
// checks every segment. Then a team for each draw finds its segment, and reads that one again.
#pragma once

#include "cuda/weights/search.cuh"

namespace tmx {

static __device__ __noinline__ double sum_any_segment(Run<double> weights) {
  return checked_sum<Warp>(weights);
}

// A full segment of adjacent weights, with every load issued before the first is needed. The order
// of a sum is free, so a segment that starts off a vector's boundary is read a scalar a lane.
template <class T>
__device__ __forceinline__ double sum_full_segment(const Run<double>& run) {
  constexpr int QUADS = SEGMENT / (4 * WARP);
  static_assert(4 * QUADS == COMPENSATED_TERMS);
  const T* data = static_cast<const T*>(run.tensor->data) + run.offset;
  Quad<T> quads[QUADS];
  if (holds_quad(data)) {
#pragma unroll
    for (int q = 0; q < QUADS; ++q) {
      quads[q] = reinterpret_cast<const Quad<T>*>(data)[q * WARP + Warp::rank()];
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4 * QUADS; ++i) quads[i / 4].at[i % 4] = data[i * WARP + Warp::rank()];
  }
  const auto weight = [&](int i) -> float { return value_of(quads[i / 4].at[i % 4]); };
  // As unsigned integers, the bits of NaN and of negative numbers exceed those of other weights.
  uint32_t highest = 0;
#pragma unroll
  for (int i = 0; i < 4 * QUADS; ++i) highest = greatest(highest, bit_cast<uint32_t>(weight(i)));
  if (__any_sync(ALL_LANES, highest > bit_cast<uint32_t>(COMPENSATED_MAX_WEIGHT))) {
    return sum_any_segment(run);
  }
  return Warp::scan(compensated_sum(weight, bit_cast<float>(highest)), Add()).total;
}

__global__ void TMX_BOUNDS(PASS_THREADS, 96)
    sum_segments(TMX_ARGUMENT MultinomialJob job, double* sums) {
  const int64_t segments = segments_of(job);
  for (int64_t i = team_index<Warp>(); i < job.rows * segments; i += team_total<Warp>()) {
    const Run<double> run = segment_of(whole_row(job, i / segments), i % segments);
    const int dtype = run.offset >= 0 && run.length == SEGMENT ? job.weights.dtype : -1;
    const double sum = dtype == F32    ? sum_full_segment<float>(run)
                       : dtype == BF16 ? sum_full_segment<BFloat16>(run)
                       : dtype == F16  ? sum_full_segment<Half>(run)
                                       : sum_any_segment(run);
    if (Warp::rank() == 0) sums[i] = sum;
  }
}

template <class Team>
__global__ void __launch_bounds__(THREADS)
    draw_by_search(TMX_ARGUMENT MultinomialJob job, const double* sums, int64_t* first_bad) {
  for (int64_t draw = team_index<Team>(); draw < job.out.count; draw += team_total<Team>()) {
    const int64_t row = draw / job.draws;
    const Uniform u = job.keys.complete(draw, job.keys.head(draw));
    const double* own = sums ? sums + row * segments_of(job) : nullptr;
    const int64_t sample = search_row<Team>(whole_row(job, row), own, job.normalized, u).sample;
    if (Team::rank() == 0) {
      store_sample(&job.out, draw, sample);
      if (sample < 0) report_bad(first_bad, row);
    }
  }
}

inline int64_t few_draws_scratch(const MultinomialJob& job) {
  return segments_of(job) == 1 ? 0 : job.rows * segments_of(job) * int64_t(sizeof(double));
}

inline void queue_few_draws(Queue& queue, const MultinomialJob& job, const Launch& launch) {
  double* sums = segments_of(job) == 1 ? nullptr : static_cast<double*>(launch.scratch);
  if (sums) queue.run<PASS_THREADS>(sum_segments, job.rows * segments_of(job) * WARP, job, sums);
  if (searching_threads(job) == WARP) {
    queue.run(draw_by_search<Warp>, job.out.count * WARP, job, sums, launch.first_bad);
  } else {
    queue.run(draw_by_search<WholeBlock>, job.out.count * THREADS, job, sums, launch.first_bad);
  }
}

}  // namespace tmx
