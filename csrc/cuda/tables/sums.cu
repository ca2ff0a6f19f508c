// The CUDA kernel of tables/sums.h. A thread adds up each element of the totals, in order.
#include "cuda/base/launch.cuh"
#include "tables/sums.h"

namespace tmx {

TMX_INLINE void add_up(const SumJob& job, int64_t at) {
  const int64_t number = at / job.width, column = at - number * job.width;
  const int64_t begin = number ? job.ends[number - 1] : 0, end = job.ends[number];
  with_type(job.totals.dtype, [&](auto type) {
    using T = decltype(type);
    const T* values = static_cast<const T*>(job.values) + column;
    T total = static_cast<T*>(job.totals.data)[at];
    for (int64_t i = begin; i < end; ++i) total = plus(total, values[job.order[i] * job.width]);
    static_cast<T*>(job.totals.data)[at] = total;
  });
}

__global__ void __launch_bounds__(THREADS) add_sorted_rows(TMX_ARGUMENT SumJob job) {
  for (int64_t at = thread_index(); at < job.totals.count; at += thread_total()) add_up(job, at);
}

TMX_EXPORT const char* tmx_add_rows(const SumJob* job, const Launch* launch) {
  Queue queue(launch);
  queue.run(add_sorted_rows, job->totals.count, *job);
  return queue.error();
}

}  // namespace tmx
