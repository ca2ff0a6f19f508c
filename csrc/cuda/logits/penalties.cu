// The CUDA kernel of `penalize_`. A block takes a row at a time, and counts its tokens in an array
// of its own, of which it clears only what it will read. If the histories are few and long, several
// blocks share a row and its array, and each step is a launch.
#include "cuda/logits/rows.cuh"
#include "logits/penalty_rule.h"

namespace tmx {
namespace {

enum Step : int { CLEAR, COUNT, APPLY };

// What a launch does: some steps, for the rows before `end`.
struct Pass {
  int64_t first, end;
  int parts;  // The blocks of a row.
  int first_step, last_step;
};

// The last count is that of the tokens that are out of range.
TMX_INLINE int64_t counts_for_a_row(const PenaltyJob& job) { return job.categories + 1; }

template <class T>
__global__ void TMX_BOUNDS(THREADS, 64)
    penalize_rows(TMX_ARGUMENT PenaltyJob job, Pass pass, uint32_t* scratch, int64_t* first_bad) {
  const int array = blockIdx.x / pass.parts, rank = blockIdx.x % pass.parts * THREADS + threadIdx.x;
  uint32_t* counts = scratch + array * counts_for_a_row(job);
  for (int64_t row = pass.first + array; row < pass.end; row += gridDim.x / pass.parts) {
    const auto for_entries = [&](auto visit) {
#pragma unroll 1
      for (int64_t i = rank; i < job.length; i += pass.parts * THREADS) visit(row * job.length + i);
      __syncthreads();
    };
    const auto token_at = [&](int64_t at) { return job.as_token(job.history.integer_at(at)); };
    if (pass.first_step == CLEAR) {
      if (rank == 0) counts[job.categories] = 0;
      for_entries([&](int64_t at) { counts[job.places[at] = job.place_of(token_at(at))] = 0; });
    }
    if (pass.first_step <= COUNT && COUNT <= pass.last_step) {
      for_entries([&](int64_t at) {
        if (const int64_t token = token_at(at); token >= 0) atomicAdd(counts + token, 1u);
      });
    }
    if (pass.last_step == APPLY) {
      Penalties<T> penalties;
      const bool is_bad = !penalties.open(job, row) || counts[job.categories];
      if (is_bad && rank == 0) report_bad(first_bad, row);
      for_entries([&](int64_t at) {
        const int64_t place = job.places[at];
        const T logit = T(job.logits.real_at(row * job.categories + place));
        static_cast<T*>(job.values)[at] = is_bad ? T(NAN) : penalties.apply(logit, counts[place]);
      });
    }
  }
}

int64_t arrays_for(const PenaltyJob& job) {
  return rows_in_a_batch(job.rows, counts_for_a_row(job) * sizeof(uint32_t));
}

}  // namespace

TMX_EXPORT int64_t tmx_penalties_scratch(const PenaltyJob* job) {
  return arrays_for(*job) * counts_for_a_row(*job) * int64_t(sizeof(uint32_t));
}

TMX_EXPORT const char* tmx_penalties(const PenaltyJob* job, const Launch* launch) {
  Queue queue(launch);
  const auto kernel = job->logits.dtype == F64 ? penalize_rows<double> : penalize_rows<float>;
  uint32_t* scratch = static_cast<uint32_t*>(launch->scratch);
  const int64_t arrays = arrays_for(*job);
  const int parts = int(parts_for_a_row(arrays, job->length / (4 * THREADS)));
  // Two more launches must be repaid.
  if (parts < 4) {
    const Pass pass = {0, job->rows, 1, CLEAR, APPLY};
    queue.run(kernel, arrays * THREADS, *job, pass, scratch, launch->first_bad);
    return queue.error();
  }
  for (int64_t first = 0; first < job->rows; first += arrays) {
    for (int step = CLEAR; step <= APPLY; ++step) {
      const Pass pass = {first, least(first + arrays, job->rows), parts, step, step};
      queue.run_all(THREADS, kernel, arrays * parts * THREADS, *job, pass, scratch,
                    launch->first_bad);
    }
  }
  return queue.error();
}

}  // namespace tmx
