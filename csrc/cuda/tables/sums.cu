// The CUDA kernel of tables/sums.h. Each element of the totals is added up in order: by a thread,
// or if its key has many rows by a warp, which loads 32 of them at once.
#include "cuda/base/teams.cuh"
#include "tables/sums.h"

namespace tmx {

// Small blocks, so that the warps of one key spread over the card.
constexpr int SUM_THREADS = 64;

// A key with this many rows has a warp for each column. The threads of wide rows load together
// anyway, so they gain less.
TMX_INLINE int64_t many_rows(const SumJob& job) { return 2 * WARP * job.width; }

// One column of one key's rows.
template <class T>
struct Terms {
  const SumJob& job;
  int64_t column, begin, end;
  T* total;

  __device__ __forceinline__ Terms(const SumJob& of, int64_t number, int64_t at)
      : job(of),
        column(at),
        begin(number ? job.ends[number - 1] : 0),
        end(job.ends[number]),
        total(static_cast<T*>(job.totals.data) + number * job.width + column) {}

  __device__ __forceinline__ bool are_many() const { return end - begin >= many_rows(job); }

  __device__ __forceinline__ T at(int64_t i) const {
    return static_cast<const T*>(job.values)[job.order[i] * job.width + column];
  }

  __device__ __forceinline__ void add_alone(T sum, int64_t first) const {
    for (int64_t i = first; i < end; ++i) sum = plus(sum, at(i));
    *total = sum;
  }

  // Every lane makes the same sum. The next terms load while it does.
  __device__ __forceinline__ void add_by_warp() const {
    T sum = *total;
    T next = at(begin + Warp::rank());
    int64_t i = begin;
    for (; i + WARP <= end; i += WARP) {
      const T own = next;
      next = at(least(i + WARP + Warp::rank(), end - 1));
#pragma unroll
      for (int lane = 0; lane < WARP; ++lane) sum = plus(sum, from_lane(own, lane));
    }
    if (Warp::rank() == 0) add_alone(sum, i);
  }
};

// Among the sorted rows, every `many_rows`th is a *mark*. A key of many rows has at least one, and
// the warps of its first take it.
TMX_INLINE int64_t warps_for_marks(const SumJob& job) {
  return job.count < many_rows(job) ? 0 : ceil_div(job.count, many_rows(job)) * job.width;
}

template <class T>
__device__ __forceinline__ void add_up(const SumJob& job, int64_t warps) {
  for (int64_t i = team_index<Warp>(); i < warps; i += team_total<Warp>()) {
    const int64_t mark = i / job.width * many_rows(job);
    const Terms<T> terms(job, job.numbers[job.order[mark]], i % job.width);
    if (terms.are_many() && mark - terms.begin < many_rows(job)) terms.add_by_warp();
  }
  for (int64_t i = thread_index(); i < job.totals.count; i += thread_total()) {
    const Terms<T> terms(job, i / job.width, i % job.width);
    if (!terms.are_many()) terms.add_alone(*terms.total, terms.begin);
  }
}

// Integers add up alike in any order, so they are left to torch.
__global__ void TMX_BOUNDS(SUM_THREADS, 80)
    add_sorted_rows(TMX_ARGUMENT SumJob job, int64_t warps) {
  if (job.totals.dtype == F16) return add_up<Half>(job, warps);
  if (job.totals.dtype == BF16) return add_up<BFloat16>(job, warps);
  job.totals.dtype == F32 ? add_up<float>(job, warps) : add_up<double>(job, warps);
}

TMX_EXPORT const char* tmx_add_rows(const SumJob* job, const Launch* launch) {
  Queue queue(launch);
  const int64_t warps = job->totals.count ? warps_for_marks(*job) : 0;
  queue.run<SUM_THREADS>(add_sorted_rows, greatest(job->totals.count, warps * WARP), *job, warps);
  return queue.error();
}

}  // namespace tmx
