// The CUDA kernel of every rule in elementwise/rules.h. A thread works the first attempt of four
// draws, and sends the rest to the definition, which also finds bad parameters.
#include "cuda/elementwise/parameters.cuh"
#include "cuda/elementwise/shortcuts.cuh"
#include "elementwise/poisson_rule.h"
#include "elementwise/rules.h"

namespace tmx {

template <class Rule, class Real>
__device__ __forceinline__ Quad<Real> variates_of(const FourDraws& own, int number) {
  const auto words = [&](int which) {
    return own.words(stream_of_word(Rule::STREAM, Rule::NUMBERS, 0, number, which));
  };
  const Block<uint32_t> first = words(0), second = IS_FLOAT32<Real> ? first : words(1);
  Quad<Real> x;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int32_t word = int32_t(first.word[j]);
    const Real u = IS_FLOAT32<Real> ? Real(uniform_in_float32(word))
                                    : Real(uniform_in_float64(word, second.word[j]));
    x.at[j] = quick_variate(Rule::variate(number), u);
  }
  return x;
}

// What the host works out, since it would cost each thread float64 instructions.
template <class Real>
struct Constants {
  Parameter<Real> parameters[MAX_PARAMETERS];
  Format<Real> format;
};

// The rule's values. A bad one is NaN, and is reported.
template <class Rule, class Value, class Real>
__device__ __forceinline__ Quad<Value> values_of(const ElementwiseJob& job,
                                                 const Constants<Real>& constants,
                                                 const FourDraws& own, int64_t* first_bad) {
  Quad<Parameter<Real>> parameters[Rule::PARAMETERS];
  Quad<Real> variates[Rule::NUMBERS];
#pragma unroll
  for (int i = 0; i < Rule::PARAMETERS; ++i) {
    parameters[i] = parameters_of(job.inputs[i], constants.parameters[i], own);
  }
#pragma unroll
  for (int i = 0; i < Rule::NUMBERS; ++i) variates[i] = variates_of<Rule, Real>(own, i);
  Quad<Value> values;
  uint32_t unsure = 0, rejected = 0;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    Parameter<Real> p[Rule::PARAMETERS];
    Real x[Rule::NUMBERS];
    for (int i = 0; i < Rule::PARAMETERS; ++i) p[i] = parameters[i].at[j];
    for (int i = 0; i < Rule::NUMBERS; ++i) x[i] = variates[i].at[j];
    const Outcome<Real> outcome = checked_attempt<Rule>(p, x, constants.format);
    values.at[j] = outcome.value;
    unsure |= uint32_t(!outcome.sure) << j, rejected |= uint32_t(!outcome.accepted) << j;
  }
  // In one loop, threads make their further attempts together, whichever of the four needs one.
  for (uint32_t left = (unsure | rejected) & ((1 << own.count) - 1); left; left &= left - 1) {
    const int place = __ffs(left) - 1;
    const Value value = draw_element<Rule>(&job, own.first + place, ~unsure >> place & 1);
    if (value != value) report_bad(first_bad, own.first + place);
#pragma unroll
    for (int j = 0; j < 4; ++j) values.at[j] = j == place ? value : values.at[j];
  }
  return values;
}

static __device__ __noinline__ void count_by_rule(const ElementwiseJob* job, int64_t element,
                                                  double rate, int64_t* first_bad) {
  Keys keys = job->keys;
  ++keys.stream;
  const int64_t count =
      poisson_count(rate, keys.complete(element, keys.head(element)), job->out.largest());
  store_sample(&job->out, element, count);
  if (count < 0) report_bad(first_bad, element);
}

// `Real` is that in which attempts start.
template <class Rule, class Real>
__global__ void __launch_bounds__(THREADS)
    draw_elements(TMX_ARGUMENT ElementwiseJob job, Constants<Real> constants, int64_t quads,
                  int64_t* first_bad) {
  for (int64_t quad = thread_index(); quad < quads; quad += thread_total()) {
    const FourDraws own(job.keys, quad, quads);
    if constexpr (Rule::RESULT == RATE) {
      const Quad<double> rates = values_of<Rule, double>(job, constants, own, first_bad);
      const Quad<int32_t> counts = by_shortcuts(rates, own.words(Rule::STREAM + 1));
      store_quad(job.out, own.first, own.count, counts);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (j < own.count && (counts.at[j] < 0 || counts.at[j] > job.out.largest())) {
          count_by_rule(&job, own.first + j, rates.at[j], first_bad);
        }
      }
    } else {
      const Quad<Real> x = values_of<Rule, Real>(job, constants, own, first_bad);
      with_float_type(IS_FLOAT32<Real> ? least<int>(job.out.dtype, F32) : F64, [&](auto type) {
        store_first(static_cast<decltype(type)*>(job.out.data) + own.first, own.count,
                    {{encode_exact(x.at[0], type), encode_exact(x.at[1], type),
                      encode_exact(x.at[2], type), encode_exact(x.at[3], type)}});
      });
    }
  }
}

template <class Rule, class Real>
void queue_elements(Queue& queue, const ElementwiseJob& job, const Launch& launch) {
  const int dtype = precision_of(Rule::RESULT, job.out.dtype).dtype;
  Constants<Real> constants = {{}, format_of<Real>(dtype)};
  for (int i = 0; i < Rule::PARAMETERS; ++i) {
    constants.parameters[i] = parameter_of<Real>(job.inputs[i].constant);
  }
  const int64_t quads = quads_of(job.keys, job.out);
  queue.run(draw_elements<Rule, Real>, quads, job, constants, quads, launch.first_bad);
}

// In a launch of its own, so that the usual call pays no float64 instruction for it.
template <class Rule>
__global__ void __launch_bounds__(THREADS)
    mark_coarse(TMX_ARGUMENT ElementwiseJob job, int64_t* first_bad) {
  for (int64_t i = thread_index(); i < job.out.count; i += thread_total()) {
    if (!is_coarse_at<Rule>(job, i)) continue;
    store_sample(&job.out, i, -1);
    report_bad(first_bad, i);
  }
}

TMX_EXPORT const char* tmx_elementwise(const ElementwiseJob* job, const Launch* launch) {
  Queue queue(launch);
  Rules::with(job->rule, [&](auto rule) {
    using Rule = decltype(rule);
    if constexpr (Rule::RESULT == DRAW) {
      if (job->out.dtype == F64) return queue_elements<Rule, double>(queue, *job, *launch);
    }
    queue_elements<Rule, float>(queue, *job, *launch);
    if constexpr (Rule::RESULT == DRAW && !std::is_same_v<Rule, BetaLogitRule>) {
      if (!may_be_coarse<Rule>(job)) return;
      queue.run(mark_coarse<Rule>, job->out.count, *job, launch->first_bad);
    }
  });
  return queue.error();
}

}  // namespace tmx
