// The CUDA kernel of `sample_integers`. A thread makes the four draws of one Philox block.
#include "cuda/elementwise/four_draws.cuh"
#include "elementwise/integers_rule.h"

namespace tmx {

static __device__ __noinline__ int64_t integer_of(const Strided* tensor, int64_t index) {
  return tensor->plain_integer_at(index);
}

__global__ void TMX_BOUNDS(THREADS, 80)
    draw_integers(TMX_ARGUMENT ElementwiseJob job, IntegerLimits limits, int64_t quads,
                  int64_t* first_bad) {
  if (thread_index() >= quads) return;
  const FourDraws own(job.keys, thread_index(), quads);
  const Block<uint32_t> heads = own.words(INTEGERS);
  Quad<int64_t> x = {};
  uint32_t bad = 0;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (j >= own.count) continue;
    const auto end = [&](const Input& input) {
      return input.tensor.data ? integer_of(&input.tensor, own.first + j) : input.integer;
    };
    const int64_t low = end(job.inputs[0]), high = end(job.inputs[1]);
    const Ticket ticket = {own.ticket.key, own.ticket.number + j};
    if (limits.allow(low, high)) {
      x.at[j] = low + uniform_below(uint64_t(high) - low, heads.word[j], ticket, INTEGERS);
    } else {
      bad |= 1 << j;
    }
  }
  store_exact(job.out, own.first, own.count, x);
  for (; bad; bad &= bad - 1) {
    store_sample(&job.out, own.first + __ffs(bad) - 1, -1);
    report_bad(first_bad, own.first + __ffs(bad) - 1);
  }
}

TMX_EXPORT const char* tmx_integers(const ElementwiseJob* job, const Launch* launch) {
  const int64_t quads = quads_of(job->keys, job->out);
  Queue queue(launch);
  queue.run_all(THREADS, draw_integers, quads, *job, limits_of(job), quads, launch->first_bad);
  return queue.error();
}

}  // namespace tmx
