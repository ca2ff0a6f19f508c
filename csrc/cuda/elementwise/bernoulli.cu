// The CUDA kernels of `sample_bernoulli` and of dropout. A thread makes four draws.
#include "cuda/elementwise/parameters.cuh"
#include "elementwise/bernoulli_rule.h"

namespace tmx {

// The leads of four draws, from the lowest byte. A shard's draws may start within a word.
__device__ __forceinline__ uint32_t leads_of(Ticket first) {
  const Philox stream = open_stream(first.key, BERNOULLI);
  const uint32_t word = head_at(stream, first.number >> 2), skipped = 8 * (first.number & 3);
  if (!skipped) return word;
  return word >> skipped | head_at(stream, (first.number >> 2) + 1) << (32 - skipped);
}

// 0 or 1 for each draw, or -1. `threshold` serves if `IS_CONSTANT`.
template <bool IS_CONSTANT>
__device__ __forceinline__ Quad<int> trials_of(const Input& p, Threshold threshold,
                                               const FourDraws& own) {
  const uint32_t leads = leads_of(own.ticket);
  Quad<Parameter<double>> each = {{{p.constant}, {p.constant}, {p.constant}, {p.constant}}};
  if constexpr (!IS_CONSTANT) each = parameters_of<double>(p, {p.constant}, own);
  Quad<int> trials;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const uint8_t lead = uint8_t(leads >> 8 * j);
    trials.at[j] = IS_CONSTANT ? threshold.trial(lead) : by_lead(each.at[j].value, lead);
    if (trials.at[j] == UNSETTLED) {
      trials.at[j] = by_later_digits(each.at[j].value, {own.ticket.key, own.ticket.number + j});
    }
  }
  return trials;
}

template <bool IS_CONSTANT>
__global__ void TMX_BOUNDS(THREADS, 64)
    draw_trials(TMX_ARGUMENT ElementwiseJob job, Threshold threshold, int64_t quads,
                int64_t* first_bad) {
  if (thread_index() >= quads) return;
  const FourDraws own(job.keys, thread_index(), quads);
  Quad<int> trials = trials_of<IS_CONSTANT>(job.inputs[0], threshold, own);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (!IS_CONSTANT && j < own.count && trials.at[j] < 0) report_bad(first_bad, own.first + j);
    trials.at[j] = stored_trial(trials.at[j], job.out);
  }
  store_quad(job.out, own.first, own.count, trials);
}

TMX_EXPORT const char* tmx_bernoulli(const ElementwiseJob* job, const Launch* launch) {
  const Input& p = job->inputs[0];
  const bool is_constant = !p.tensor.data && is_probability(p.constant);
  const int64_t quads = quads_of(job->keys, job->out);
  Threshold threshold = {};
  if (is_constant) threshold.set(p.constant);
  Queue queue(launch);
  queue.run_all(THREADS, is_constant ? draw_trials<true> : draw_trials<false>, quads, *job,
                threshold, quads, launch->first_bad);
  return queue.error();
}

template <class T, class Real>
__global__ void TMX_BOUNDS(THREADS, 64)
    drop_out(TMX_ARGUMENT ElementwiseJob job, Threshold threshold, Real scale, int64_t quads) {
  if (thread_index() >= quads) return;
  const FourDraws own(job.keys, thread_index(), quads);
  const Quad<int> trials = trials_of<true>(job.inputs[DROPOUT_P], threshold, own);
  const Strided& values = job.inputs[DROPOUT_VALUES].tensor;
  const Run<Real> run(values, own.first, own.count);
  Quad<Real> x = {};
  if (run.offset >= 0) x = run.quad(0);
  Quad<T> results;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    // Of a scattered negative number, a Run would keep only the sign.
    if (run.offset < 0 && j < own.count) x.at[j] = Real(element_of(&values, own.first + j));
    results.at[j] = encode_nearest(dropped(x.at[j], uint8_t(trials.at[j]), scale), T{});
  }
  store_first(static_cast<T*>(job.out.data) + own.first, own.count, results);
}

TMX_EXPORT const char* tmx_dropout(const ElementwiseJob* job, const Launch* launch) {
  const int64_t quads = quads_of(job->keys, job->out);
  Threshold threshold;
  threshold.set(job->inputs[DROPOUT_P].constant);
  Queue queue(launch);
  const auto run = [&](auto kernel, auto scale) {
    scale = decltype(scale)(job->inputs[DROPOUT_SCALE].constant);
    queue.run_all(THREADS, kernel, quads, *job, threshold, scale, quads);
  };
  if (job->out.dtype == F16) run(drop_out<Half, float>, float{});
  if (job->out.dtype == BF16) run(drop_out<BFloat16, float>, float{});
  if (job->out.dtype == F32) run(drop_out<float, float>, float{});
  if (job->out.dtype == F64) run(drop_out<double, double>, double{});
  return queue.error();
}

}  // namespace tmx
