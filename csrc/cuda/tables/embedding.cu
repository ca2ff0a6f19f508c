// The CUDA kernels of tables/embedding.h, with a thread for each id.
#include "cuda/tables/counting.cuh"
#include "cuda/tables/probe.cuh"
#include "tables/embedding.h"

namespace tmx {

__global__ void TMX_BOUNDS(THREADS, 80) find_own_rows(TMX_ARGUMENT RowsJob job, int64_t* report) {
  const uint64_t seed = job.table.header->seed;
  int64_t unknown = 0;
  for (int64_t i = thread_index(); i < job.ids.count; i += thread_total()) {
    const uint64_t* payload = find(job.table, job.identities.plain_integer_at(i) ^ seed);
    const int64_t row = job.out[i] = job.row_of(i, payload ? *payload : NO_ROW);
    unknown += row >= job.own_rows && job.times_of(i);
  }
  unknown = across_lanes(unknown, Add());
  if (Warp::rank() == 0 && unknown && report) atomicAdd(atomic(report), -unknown);
}

__global__ void __launch_bounds__(THREADS)
    record_uses(TMX_ARGUMENT RowsJob job, const int64_t* report) {
  if (report && *report != ALL_GOOD) return;
  int64_t shared = 0;
  for_whole_warps(job.ids.count, [&](int64_t i, bool is_inside) {
    int64_t times = is_inside ? job.times_of(i) : 0;
    const int64_t row = times ? job.out[i] : job.own_rows;
    if (row >= job.own_rows) shared += times, times = 0;
    const Alike alike(times == 1 ? row : -1);
    if (times == 1) times = alike.rank() ? 0 : alike.size();
    if (!times) return;
    Usage& usage = job.usage[row];
    usage.step = job.step;
    const uint32_t more = uint32_t(least(times, MOST_USES));
    const uint32_t uses = atomicAdd(&usage.uses, more) + more;
    if (uses > MOST_USES) atomicMin(&usage.uses, uint32_t(MOST_USES));
  });
  shared = across_lanes(shared, Add());
  if (Warp::rank() == 0 && shared) atomicAdd(atomic(&job.totals->shared), shared);
  if (thread_index() == 0) ++job.totals->calls;
}

TMX_EXPORT const char* tmx_find_rows(const RowsJob* job, const Launch* launch) {
  if (const char* error = alignment_error(job->table)) return error;
  Queue queue(launch);
  queue.run(find_own_rows, job->ids.count, *job, launch->first_bad);
  if (job->totals) queue.run(record_uses, job->ids.count, *job, launch->first_bad);
  return queue.error();
}

}  // namespace tmx
