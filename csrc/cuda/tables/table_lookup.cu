// The CUDA kernels that look keys up.
#include "cuda/base/teams.cuh"
#include "cuda/tables/probe.cuh"

namespace tmx {

__global__ void __launch_bounds__(THREADS) look_up_payloads(TMX_ARGUMENT LookupJob job) {
  const uint64_t seed = job.table.header->seed;
  const uint64_t missing = job.answer == PRESENCE ? 0 : job.fallback.load(0);
  for (int64_t i = thread_index(); i < job.keys.count; i += thread_total()) {
    const uint64_t* payload = find(job.table, job.keys.plain_integer_at(i) ^ seed);
    job.out.store(i, !payload ? missing : job.answer == PRESENCE ? 1 : *payload);
  }
}

// A warp finds 32 rows, then copies them together, a `Unit` a thread, so that it is coalesced.
template <class Unit>
__global__ void __launch_bounds__(THREADS) look_up_rows(TMX_ARGUMENT LookupJob job) {
  const uint64_t seed = job.table.header->seed;
  const int64_t units = job.out.width / sizeof(Unit);
  for (int64_t first = team_index<Warp>() * WARP; first < job.keys.count; first += thread_total()) {
    const int64_t i = first + Warp::rank();
    const uint64_t* row =
        i < job.keys.count ? find(job.table, job.keys.plain_integer_at(i) ^ seed) : nullptr;
    const char* own = row && *row < uint64_t(job.rows.count) ? job.rows.data + *row * job.out.width
                                                             : job.fallback.data;
    Unit* out = reinterpret_cast<Unit*>(job.out.data) + first * units;
    for (int64_t unit = Warp::rank(); unit < WARP * units; unit += WARP) {
      const int lane = int(unit / units);
      const Unit* source = reinterpret_cast<const Unit*>(from_lane(own, lane));
      if (first + lane < job.keys.count) out[unit] = source[unit - lane * units];
    }
  }
}

TMX_EXPORT const char* tmx_look_up(const LookupJob* job, const Launch* launch) {
  if (const char* error = alignment_error(job->table)) return error;
  const uintptr_t bits = job->out.width | reinterpret_cast<uintptr_t>(job->rows.data) |
                         reinterpret_cast<uintptr_t>(job->fallback.data);
  Queue queue(launch);
  queue.run(job->answer != ROW ? look_up_payloads
            : bits % 16 == 0   ? look_up_rows<Quad<uint32_t>>
            : bits % 4 == 0    ? look_up_rows<uint32_t>
                               : look_up_rows<uint8_t>,
            job->keys.count, *job);
  return queue.error();
}

}  // namespace tmx
