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

// Small blocks, so that few rows spread over the card.
constexpr int ROW_THREADS = 64;

// A warp takes this many `units` of the result, which lie in at most 32 rows.
TMX_INLINE int64_t span_for(int64_t units) { return WARP * least(units, int64_t(8)); }

// The lanes of a warp find the rows of its span. Then they copy it together, a `Unit` a thread, so
// that it is coalesced.
template <class Unit>
__global__ void TMX_BOUNDS(ROW_THREADS, 64) look_up_rows(TMX_ARGUMENT LookupJob job) {
  const uint64_t seed = job.table.header->seed;
  const int64_t units = job.out.width / sizeof(Unit), span = span_for(units);
  const int64_t total = job.keys.count * units;
  for (int64_t start = team_index<Warp>() * span; start < total;
       start += team_total<Warp>() * span) {
    const int64_t first = start / units, i = first + Warp::rank();
    const int64_t end = least(start + span, total);
    const uint64_t* row =
        i * units < end ? find(job.table, job.keys.plain_integer_at(i) ^ seed) : nullptr;
    const char* own = row && *row < uint64_t(job.rows.count) ? job.rows.data + *row * job.out.width
                                                             : job.fallback.data;
    for (int64_t unit = start + Warp::rank(); unit < start + span; unit += WARP) {
      const int64_t within = unit - first * units;
      const int lane = int(within / units);
      const Unit* source = reinterpret_cast<const Unit*>(from_lane(own, lane));
      if (unit < end) reinterpret_cast<Unit*>(job.out.data)[unit] = source[within - lane * units];
    }
  }
}

template <class Unit>
void queue_rows(Queue& queue, const LookupJob& job) {
  const int64_t units = job.out.width / sizeof(Unit);
  const int64_t warps = units ? ceil_div(job.keys.count * units, span_for(units)) : 0;
  queue.run<ROW_THREADS>(look_up_rows<Unit>, warps * WARP, job);
}

TMX_EXPORT const char* tmx_look_up(const LookupJob* job, const Launch* launch) {
  if (const char* error = alignment_error(job->table)) return error;
  const uintptr_t bits = job->out.width | reinterpret_cast<uintptr_t>(job->rows.data) |
                         reinterpret_cast<uintptr_t>(job->fallback.data);
  Queue queue(launch);
  if (job->answer != ROW) {
    queue.run(look_up_payloads, job->keys.count, *job);
  } else {
    (bits % 16 == 0  ? queue_rows<Quad<uint32_t>>
     : bits % 4 == 0 ? queue_rows<uint32_t>
                     : queue_rows<uint8_t>)(queue, *job);
  }
  return queue.error();
}

}  // namespace tmx
