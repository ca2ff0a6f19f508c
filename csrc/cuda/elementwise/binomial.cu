// The CUDA kernel of `sample_binomial`. A thread makes the four draws of one Philox block by the
// float32 shortcuts, and leaves the rare rest to the rule, which also finds bad parameters.
#include "cuda/elementwise/parameters.cuh"
#include "cuda/elementwise/shortcuts.cuh"

namespace tmx {

static __device__ __noinline__ void binomial_by_rule(const ElementwiseJob* job, int64_t element,
                                                     uint32_t head, int64_t* first_bad) {
  const int64_t count =
      binomial_count(trials_at(job->inputs[0], element), job->inputs[1].at(element),
                     job->keys.complete(element, head));
  const bool is_good = count >= 0 && count <= largest_binomial(job->inputs[0], job->out);
  store_sample(&job->out, element, is_good ? count : -1);
  if (!is_good) report_bad(first_bad, element);
}

__global__ void __launch_bounds__(THREADS)
    draw_binomials(TMX_ARGUMENT ElementwiseJob job, int64_t quads, int64_t* first_bad) {
  const double largest =
      double(least(largest_binomial(job.inputs[0], job.out), int64_t(MAX_TRIALS)));
  for (int64_t quad = thread_index(); quad < quads; quad += thread_total()) {
    const FourDraws own(job.keys, quad, quads);
    const auto trials = parameters_of<double>(job.inputs[0], {job.inputs[0].constant}, own);
    const auto p = parameters_of<double>(job.inputs[1], {job.inputs[1].constant}, own);
    const Block<uint32_t> heads = own.words(BINOMIAL);
    Quad<int64_t> counts;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const double count = binomial_by_shortcuts(trials.at[j].value, p.at[j].value, heads.word[j]);
      counts.at[j] = count <= largest ? int64_t(count) : UNDECIDED;
    }
    store_quad(job.out, own.first, own.count, counts);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < own.count && counts.at[j] < 0) {
        binomial_by_rule(&job, own.first + j, heads.word[j], first_bad);
      }
    }
  }
}

TMX_EXPORT const char* tmx_binomial(const ElementwiseJob* job, const Launch* launch) {
  const int64_t quads = quads_of(job->keys, job->out);
  Queue queue(launch);
  queue.run(draw_binomials, quads, *job, quads, launch->first_bad);
  return queue.error();
}

}  // namespace tmx
