// The CUDA kernels of tables/updates.h. A few neighbouring threads share each row.
#include "cuda/base/teams.cuh"
#include "tables/updates.h"

namespace tmx {

__global__ void __launch_bounds__(THREADS)
    find_missing_rows(TMX_ARGUMENT UpdateJob job, int64_t* first_bad) {
  for (int64_t i = thread_index(); i < job.count; i += thread_total()) {
    if (!job.has_row(i)) report_bad(first_bad, i);
  }
}

template <class T>
__device__ __forceinline__ void update_as(const UpdateJob& job) {
  using Update = RowUpdate<T, ROW_PARTS>;
  const int rank = threadIdx.x % ROW_PARTS;
  // Whole warps go round together, since their lanes exchange sums.
  for (int64_t at = thread_index(); at - Warp::rank() < job.count * ROW_PARTS;
       at += thread_total()) {
    const int64_t i = least(at / ROW_PARTS, job.count - 1);
    // A CUDA graph has no report to stop it, so each row is checked here too.
    const bool is_inside = i == at / ROW_PARTS && job.has_row(i);
    const Update update(job, i);
    if (job.rule == ROWWISE_ADAGRAD) {
      const auto squares = across_lanes(update.part_of_squares(rank), Add(), ROW_PARTS);
      const auto own = is_inside && rank == 0 ? update.accumulate(squares) : 0;
      const auto factor = from_lane(own, Warp::rank() - rank);
      if (is_inside) update.descend_by(factor, rank);
    } else if (is_inside) {
      job.rule == ADAM ? update.adam(rank) : update.adagrad(rank);
    }
  }
}

__global__ void TMX_BOUNDS(THREADS, 64)
    update_touched_rows(TMX_ARGUMENT UpdateJob job, const int64_t* first_bad) {
  if (first_bad && *first_bad != ALL_GOOD) return;
  if (job.dtype == F16) return update_as<Half>(job);
  if (job.dtype == BF16) return update_as<BFloat16>(job);
  job.dtype == F32 ? update_as<float>(job) : update_as<double>(job);
}

TMX_EXPORT const char* tmx_update_rows(const UpdateJob* job, const Launch* launch) {
  Queue queue(launch);
  queue.run(find_missing_rows, job->count, *job, launch->first_bad);
  queue.run(update_touched_rows, job->count * ROW_PARTS, *job, launch->first_bad);
  return queue.error();
}

}  // namespace tmx
