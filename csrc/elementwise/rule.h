// What an elementwise distribution is, and the definition of a draw from one, on both devices.
//
// A *rule* is a struct with these members, listed in elementwise/rules.h:
//
//   NAME, STREAM    What Python calls it, and its stream in base/philox.h.
//   RESULT          What the value of its Outcome is.
//   PARAMETERS      How many it has.
//   NUMBERS         How many uniform numbers one attempt at a draw takes.
//   variate(i)      The distribution to which number i is brought first.
//   is_valid(p)     Whether the parameters are those of a distribution.
//   attempt(p, x, format)   The Outcome for those variates, rounded to `format`.
//   is_coarse(p)    Whether float32 cannot resolve the distribution. It is asked in float64 only.
//
// A rule of one number inverts a distribution: it never rejects, and a variate of NaN gives a value
// of NaN. A rule of several takes Squeezed variates too, and also has:
//
//   sharpness(p)    How narrow the distribution is. Float32 is never sure of one over 1.
//
// A rule whose float32 attempt is a normal quantile between two steps may say HAS_STEPS. A CPU then
// runs each as a short loop: `level(p, u)` and `from_normal(p, z, format)`.
//
// Those of `p` are templates over Real (math/arithmetic.h). They may use only operations that
// give the same bits everywhere: no `mul_add`, and `exp` and `log` from math/exp_log.h.
//
// A draw makes attempts until one is accepted. Unless the result is float64, each is first worked
// in float32, from 32 bits of each uniform number. If that is not sure, the same attempt is worked
// in float64 from more bits. So float32 sets the speed, and float64 serves far tails and extreme
// parameters. `draw_element` below is this definition. The loops of each device work attempts
// for many elements at once, and leave the rare rest to it.
#pragma once

#include "base/philox.h"
#include "base/tensors.h"
#include "math/format.h"
#include "math/normal_quantile.h"

namespace tmx {

constexpr int MAX_PARAMETERS = 4, MAX_NUMBERS = 4;

struct ElementwiseJob {
  Input inputs[MAX_PARAMETERS];
  Keys keys;
  Samples out;
  int rule;            // Its place in elementwise/rules.h, for the kernel that serves those.
  int64_t categories;  // For the kernels whose results are rows.
};

// A DRAW is the result itself. A RATE is that of a Poisson count, which is the result. A SHARE is
// one of a row that is then normalized.
enum Result { DRAW, RATE, SHARE };

// What an Outcome is rounded to, and whether an attempt starts in float32.
struct Precision {
  int dtype;
  bool starts_narrow;
};

TMX_INLINE Precision precision_of(Result result, int dtype) {
  return {result == DRAW ? dtype : int(F64), result == RATE || dtype != F64};
}

// The parameter is value + residue. In float32, the residue is what rounding a float64 left.
template <class Real>
struct Parameter {
  Real value, residue;
};

template <class T>
TMX_INLINE Parameter<T> parameter_of(double x) {
  if constexpr (IS_FLOAT32<T>) {
    const float value = float(x);
    // So small a residue could underflow. NaN is never valid, and so sends the draw to float64.
    return {(fabs(x) < 1e-30) & (value != x) ? NAN : value, float(x - value)};
  } else {
    return {x, 0};
  }
}

template <class Real>
struct Outcome {
  Real value;
  // Whether this precision sufficed. If float64 does not, the draw is bad.
  Mask<Real> sure = Real{} == Real{};
  Mask<Real> accepted = Real{} == Real{};
};

// A uniform number u has up to three words of bits, the most significant first. For each word of
// each number of each attempt there is a stream, in which the elements take a word each.
constexpr int WORDS = 3;

TMX_INLINE int stream_of_word(int stream, int numbers, int attempt, int number, int word) {
  return digit_stream(stream, (attempt * numbers + number) * WORDS + word);
}

// A rule gets u as its signed distance from the nearer end: u if that is under 1/2, else u - 1.
// Floats are dense around zero, so both tails keep their precision. This is what reading the first
// word as signed gives.
template <class I>
TMX_INLINE auto uniform_in_float32(I first) {
  return (to_float(first) + 0.5f) * 0x1p-32f;
}

// From the first word as signed, and the second as unsigned, each times its place value.
template <class D>
TMX_INLINE D join_words(D first, D second, double rest = 0.5) {
  return (first + second) + rest * 0x1p-64;
}

// `rest` is a fraction of the second word's unit.
TMX_INLINE double uniform_in_float64(double first, double second, double rest = 0.5) {
  return join_words(first * 0x1p-32, second * 0x1p-64, rest);
}

// Nearer to an end than this, the words that were read hold too few significant bits.
template <class Real>
constexpr Lane<Real> NEAR_END = IS_FLOAT32<Real> ? 0x1p-16 : 0x1p-12;

// 1 - u, from the signed distance.
template <class Real>
TMX_INLINE Scaled<Real> complement(Real u) {
  Scaled<Real> rest = scaled((u > 0 ? splat<Real>(1) : Real{}) - u);
  rest.excess = (u > 0) & (u < 0.25f) ? -u : rest.excess;  // The subtraction lost its low bits.
  return rest;
}

// A variate for a shortcut. An exponential one is only a lower bound, which takes no logarithm.
// The rule is then sure only of an attempt that the true variates would accept with the same value.
template <class Real>
struct Squeezed {
  Real value;
};

template <class Real>
TMX_INLINE Real value_in(Real x) {
  return x;
}

template <class Real>
TMX_INLINE Real value_in(Squeezed<Real> x) {
  return x.value;
}

// u itself, from the signed distance. -log(1 - u) is never less.
template <class Real>
TMX_INLINE Real least_exponential(Real u) {
  return u + (u < 0 ? splat<Real>(1) : Real{});
}

// The signed distance itself, the standard normal quantile of u, or its exponential one.
enum Variate { AS_UNIFORM, AS_NORMAL, AS_EXPONENTIAL };

template <class Real>
TMX_INLINE Real on_side_of(Real u, Real size) {
  return times_sign(size, -u);
}

template <class Real>
TMX_INLINE Real variate_of(Variate variate, Real u) {
  if (variate == AS_UNIFORM) return u;
  if (variate == AS_EXPONENTIAL) return -natural_log(complement(u));
  return on_side_of(u, normal_tail_quantile(magnitude(u)));
}

template <class Real>
TMX_INLINE Real unless_near_end(Real u, Real x, Lane<Real> near = NEAR_END<Real>) {
  return magnitude(u) > near ? x : splat<Real>(NAN);
}

// The same from one word in float32, or two in float64. It is NaN if those are too few.
template <class Real>
TMX_INLINE Real quick_variate(Variate variate, Real u) {
  return unless_near_end(u, variate_of(variate, u));
}

// A standard deviation under this share of the mean spans fewer than 8 to 16 steps of float32.
constexpr double FINEST_SPREAD = 0x1p-20;

// For `is_coarse`. A distribution of one point asks for no resolution.
template <class D>
TMX_INLINE Mask<D> is_under_resolution(D deviation, D mean) {
  return (deviation > 0) & ((deviation < magnitude(mean) * FINEST_SPREAD) | (deviation < FLT_MIN));
}

template <class Rule>
TMX_INLINE bool is_coarse_at(const ElementwiseJob& job, int64_t element) {
  double p[Rule::PARAMETERS];
  for (int i = 0; i < Rule::PARAMETERS; ++i) p[i] = job.inputs[i].at(element);
  return Rule::is_coarse(p);
}

// Whether draws must be tested with `is_coarse`. It reads no tensor, so a GPU's host may ask.
template <class Rule>
bool may_be_coarse(const ElementwiseJob* job) {
  if (!job->out.must_resolve || Rule::RESULT == RATE) return false;
  for (int i = 0; i < Rule::PARAMETERS; ++i) {
    if (job->inputs[i].tensor.data) return true;
  }
  return is_coarse_at<Rule>(*job, 0);
}

template <class Rule>
constexpr bool MAY_REJECT = Rule::NUMBERS > 1;

// What the parameters alone say of whether an attempt in Real can be sure.
template <class Rule, class Real>
TMX_INLINE Mask<Real> can_be_sure(const Parameter<Real>* p) {
  if constexpr (IS_FLOAT32<Real> && MAY_REJECT<Rule>) {
    return Rule::is_valid(p) & (Rule::sharpness(p) <= 1);
  } else {
    return Rule::is_valid(p);
  }
}

// The rule's outcome, which is sure only if no variate is NaN, and within the format's range.
template <class Rule, class Real, class X>
TMX_INLINE Outcome<Real> attempt_in_range(const Parameter<Real>* p, const X* x,
                                          const Format<Lane<Real>>& format) {
  Outcome<Real> outcome = Rule::attempt(p, x, format);
  const Mask<Real> fits = magnitude(outcome.value) <= format.largest;
  outcome.sure = outcome.sure & (fits | !outcome.accepted);
  if constexpr (MAY_REJECT<Rule>) {
    Real any_nan = value_in(x[0]);
    for (int i = 1; i < Rule::NUMBERS; ++i) any_nan += value_in(x[i]);
    outcome.sure = outcome.sure & (any_nan == any_nan);
  }
  return outcome;
}

template <class Rule, class Real>
TMX_INLINE Outcome<Real> checked_attempt(const Parameter<Real>* p, const Real* x,
                                         const Format<Lane<Real>>& format) {
  Outcome<Real> outcome = attempt_in_range<Rule>(p, x, format);
  outcome.sure = outcome.sure & can_be_sure<Rule>(p);
  return outcome;
}

template <class Rule>
TMX_INLINE uint32_t word_of_attempt(Ticket own, int attempt, int number, int which) {
  const int stream = stream_of_word(Rule::STREAM, Rule::NUMBERS, attempt, number, which);
  return head_at(open_stream(own.key, stream), own.number);
}

// One attempt at an element. On a GPU, a function for each precision needs far fewer registers.
template <class Rule, class Real>
TMX_RARE Outcome<Real> attempt_element(const ElementwiseJob* job, int64_t element, int attempt) {
  Parameter<Real> p[Rule::PARAMETERS];
  for (int i = 0; i < Rule::PARAMETERS; ++i) p[i] = parameter_of<Real>(job->inputs[i].at(element));
  if (!can_be_sure<Rule>(p)) return {0, false};
  const Ticket own = job->keys.ticket(element);
  Real x[Rule::NUMBERS];
  for (int i = 0; i < Rule::NUMBERS; ++i) {
    const auto word = [&](int which) { return word_of_attempt<Rule>(own, attempt, i, which); };
    if constexpr (IS_FLOAT32<Real>) {
      x[i] = quick_variate(Rule::variate(i), uniform_in_float32(int32_t(word(0))));
    } else {
      const double first = int32_t(word(0)), second = word(1);
      double u = uniform_in_float64(first, second);
      if (fabs(u) <= NEAR_END<double>) {
        u = uniform_in_float64(first, second, (word(2) + 0.5) * 0x1p-32);
      }
      x[i] = variate_of(Rule::variate(i), u);
    }
  }
  const int dtype = precision_of(Rule::RESULT, job->out.dtype).dtype;
  return attempt_in_range<Rule>(p, x, format_of<Real>(dtype));
}

// The value of the first accepted attempt from this one on, or NaN if the draw is bad.
template <class Rule>
TMX_INLINE double draw_element(const ElementwiseJob* job, int64_t element, int attempt) {
  for (;; ++attempt) {
    if (precision_of(Rule::RESULT, job->out.dtype).starts_narrow) {
      const auto outcome = attempt_element<Rule, float>(job, element, attempt);
      if (outcome.sure && outcome.accepted) return outcome.value;
      if (outcome.sure) continue;
    }
    const auto outcome = attempt_element<Rule, double>(job, element, attempt);
    if (!outcome.sure) return double(NAN);
    if (outcome.accepted) return outcome.value;
  }
}

}  // namespace tmx
