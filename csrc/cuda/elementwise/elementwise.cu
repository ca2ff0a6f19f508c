// The CUDA kernel of every rule in elementwise/rules.h. A thread works the first attempt of four
// draws. A block then gathers the draws that are left, so that whole warps run the definition,
// which also finds bad parameters.
#include "cuda/elementwise/parameters.cuh"
#include "cuda/elementwise/shortcuts.cuh"
#include "elementwise/poisson_rule.h"
#include "elementwise/rules.h"

namespace tmx {

template <class Rule, class Real>
__device__ __forceinline__ Quad<Real> uniforms_of(const FourDraws& own, int number) {
  const auto words = [&](int which) {
    return own.words(stream_of_word(Rule::STREAM, Rule::NUMBERS, 0, number, which));
  };
  const Block<uint32_t> first = words(0), second = IS_FLOAT32<Real> ? first : words(1);
  Quad<Real> x;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int32_t word = int32_t(first.word[j]);
    x.at[j] = IS_FLOAT32<Real> ? Real(uniform_in_float32(word))
                               : Real(uniform_in_float64(word, second.word[j]));
  }
  return x;
}

// What the host works out, since it would cost each thread float64 instructions.
template <class Real>
struct Constants {
  Parameter<Real> parameters[MAX_PARAMETERS];
  Format<Real> format;
};

// Bit j of each mask is for a thread's draw j.
template <class Real>
struct Attempts {
  Quad<Real> values;
  uint32_t unsure, rejected;
};

template <class Rule, class Real>
__device__ __forceinline__ Attempts<Real> first_attempts(const ElementwiseJob& job,
                                                         const Constants<Real>& constants,
                                                         const FourDraws& own) {
  // The numbers of the draws wait here, and their values later, to leave the registers to one draw.
  __shared__ volatile Real held[4][Rule::NUMBERS][THREADS];
#pragma unroll
  for (int i = 0; i < Rule::NUMBERS; ++i) {
    const Quad<Real> u = uniforms_of<Rule, Real>(own, i);
    for (int j = 0; j < 4; ++j) held[j][i][threadIdx.x] = u.at[j];
  }
  // The longest attempts have no registers for the parameters of the others.
  constexpr bool IS_LONG = !IS_FLOAT32<Real> && MAY_REJECT<Rule>;
  Quad<Parameter<Real>> parameters[Rule::PARAMETERS];
#pragma unroll
  for (int i = 0; i < Rule::PARAMETERS && !IS_LONG; ++i) {
    parameters[i] = parameters_of(job.inputs[i], constants.parameters[i], own);
  }
  Attempts<Real> attempts = {};
#pragma unroll(IS_LONG ? 1 : 4)
  for (int j = 0; j < 4; ++j) {
    Parameter<Real> p[Rule::PARAMETERS];
    Real x[Rule::NUMBERS];
#pragma unroll
    for (int i = 0; i < Rule::NUMBERS; ++i) {
      x[i] = quick_variate(Rule::variate(i), Real(held[j][i][threadIdx.x]));
    }
    for (int i = 0; i < Rule::PARAMETERS; ++i) {
      p[i] = IS_LONG ? parameter_of<Real>(job.inputs[i].at(own.first + least(j, own.count - 1)))
                     : parameters[i].at[j];
    }
    const Outcome<Real> outcome = checked_attempt<Rule>(p, x, constants.format);
    held[j][0][threadIdx.x] = outcome.value;
    attempts.unsure |= uint32_t(!outcome.sure) << j;
    attempts.rejected |= uint32_t(!outcome.accepted) << j;
  }
  for (int j = 0; j < 4; ++j) attempts.values.at[j] = held[j][0][threadIdx.x];
  return attempts;
}

// Returns the mask of the draws whose counts the shortcuts leave open.
template <class Rule, class Real>
__device__ __forceinline__ uint32_t store_values(const Samples& out, const FourDraws& own,
                                                 Quad<Real> x) {
  uint32_t open = 0;
  if constexpr (Rule::RESULT == RATE) {
    const Quad<int32_t> counts = by_shortcuts(x, own.words(Rule::STREAM + 1));
    store_quad(out, own.first, own.count, counts);
#pragma unroll
    for (int j = 0; j < 4; ++j) open |= (counts.at[j] < 0 || counts.at[j] > out.largest()) << j;
  } else {
    with_float_type(IS_FLOAT32<Real> ? least<int>(out.dtype, F32) : F64, [&](auto type) {
      store_first(static_cast<decltype(type)*>(out.data) + own.first, own.count,
                  {{encode_exact(x.at[0], type), encode_exact(x.at[1], type),
                    encode_exact(x.at[2], type), encode_exact(x.at[3], type)}});
    });
  }
  return open;
}

template <class Rule>
__device__ __forceinline__ void draw_by_rule(const ElementwiseJob& job, int64_t element,
                                             int attempt, int64_t* first_bad) {
  const double value = draw_element<Rule>(&job, element, attempt);
  if constexpr (Rule::RESULT == RATE) {
    Keys keys = job.keys;
    ++keys.stream;
    const int64_t count =
        poisson_count(value, keys.complete(element, keys.head(element)), job.out.largest());
    store_sample(&job.out, element, count);
    if (count < 0) report_bad(first_bad, element);
  } else {
    with_float_type(job.out.dtype, [&](auto type) {
      static_cast<decltype(type)*>(job.out.data)[element] = encode_exact(value, type);
    });
    if (value != value) report_bad(first_bad, element);
  }
}

template <class Rule, class Real>
constexpr int REGISTERS = Rule::PARAMETERS > 2                   ? 128
                          : IS_FLOAT32<Real> || MAY_REJECT<Rule> ? 64
                                                                 : 80;

// `Real` is that in which attempts start. A thread takes one quad, with no loop: what nvcc would
// hoist out of one would not fit the registers.
template <class Rule, class Real>
__global__ void TMX_BOUNDS(THREADS, (REGISTERS<Rule, Real>))
    draw_elements(TMX_ARGUMENT ElementwiseJob job, TMX_ARGUMENT Constants<Real> constants,
                  int64_t quads, int64_t* first_bad) {
  // For each draw that is left: twice its number in the block, plus the attempt to go on from.
  __shared__ uint16_t backlog[4 * THREADS];
  __shared__ uint32_t waiting;
  if (threadIdx.x == 0) waiting = 0;
  __syncthreads();
  if (thread_index() < quads) {
    const FourDraws own(job.keys, thread_index(), quads);
    const auto [values, unsure, rejected] = first_attempts<Rule>(job, constants, own);
    uint32_t left = unsure | rejected | store_values<Rule>(job.out, own, values);
    for (left &= (1 << own.count) - 1; left; left &= left - 1) {
      const int j = __ffs(left) - 1;
      backlog[atomicAdd(&waiting, 1u)] =
          2 * (4 * threadIdx.x + j) + ((rejected & ~unsure) >> j & 1);
    }
  }
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < waiting; i += THREADS) {
    const int number = backlog[i] / 2;
    const FourDraws own(job.keys, int64_t(blockIdx.x) * THREADS + number / 4, quads);
    draw_by_rule<Rule>(job, own.first + number % 4, backlog[i] % 2, first_bad);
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
  queue.run_all(THREADS, draw_elements<Rule, Real>, quads, job, constants, quads, launch.first_bad);
}

// In a launch of its own, so that the usual call pays no float64 instruction for it.
template <class Rule>
__global__ void TMX_BOUNDS(THREADS, 64)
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
