// A rule of elementwise/rule.h in vectors, as functions that the one tile loop can point to.
#pragma once

#include <type_traits>

#include "elementwise/rule.h"

namespace tmx {

// One attempt for `n` elements. Every array is readable to a multiple of LANES.
struct Attempts {
  const void* values[MAX_PARAMETERS];     // These, `variates` and `results` hold floats or doubles.
  const float* residues[MAX_PARAMETERS];  // In float32 only.
  const int32_t* words[MAX_NUMBERS][2];   // The second in float64 only.
  void* variates[MAX_NUMBERS];            // Of the numbers for which `is_stored`.
  int64_t n;
  Precision precision;
  void* results;
  uint64_t *unsure, *rejected;  // A bit for each element. Those past `n` mean nothing.
};

// The others take so few operations that the rule's own loop makes them.
TMX_INLINE bool is_stored(Variate variate, bool is_squeezed) {
  return variate == AS_NORMAL || (variate == AS_EXPONENTIAL && !is_squeezed);
}

template <class Real>
TMX_INLINE Real uniform_at(const int32_t* const* words, int64_t i) {
  if constexpr (IS_FLOAT32<Real>) {
    return uniform_in_float32(load(words[0] + i));
  } else {
    // The low bits of 2^20 count in units of 2^-32, and those of 2^-12 in units of 2^-64. Flipping
    // the first word's sign bit adds 1/2. Taking the excess off that is exact.
    const vdouble first = vdouble(load_words(words[0] + i) ^ raw_bits(0x1p20 + 0.5));
    const vdouble second = vdouble(load_words(words[1] + i) | raw_bits(0x1p-12));
    return join_words(first - (0x1p20 + 0.5 + 0x1p-12), second);
  }
}

// Each variate takes two loops of its own, since a processor overlaps the iterations of short loops
// only. `scratch` is as long as `to`.
template <class Real>
void fill_exponentials(const int32_t* const* shared, int64_t n, Lane<Real>* scratch,
                       Lane<Real>* to) {
  const int32_t* const words[2] = {shared[0], shared[1]};
  constexpr int STEP = sizeof(Real) / sizeof *to;
  for (int64_t i = 0; i < n; i += STEP) {
    const Real u = uniform_at<Real>(words, i);
    const Scaled<Real> rest = complement(u);
    store(scratch + i, unless_near_end(u, rest.exponent));
    store(to + i, atanh_argument(rest.excess));
  }
  for (int64_t i = 0; i < n; i += STEP) {
    store(to + i, -log_by_atanh(load_as<Real>(scratch + i), load_as<Real>(to + i)));
  }
}

template <class UniformAt>
TMX_INLINE void fill_quantiles(UniformAt uniform_at, int64_t n, float* scratch, float* to) {
  for (int64_t i = 0; i < n; i += LANES) {
    const vfloat u = uniform_at(i), q = magnitude(u);
    store(scratch + i, unless_near_end(u, on_side_of(u, between_tails(q))));
    store(to + i, narrow_depth(q));
  }
  for (int64_t i = 0; i < n; i += LANES) {
    store(to + i, narrow_quantile(load(scratch + i), load(to + i)));
  }
}

inline void fill_narrow_normals(const int32_t* words, int64_t n, float* scratch, float* to) {
  fill_quantiles([&](int64_t i) { return uniform_in_float32(load(words + i)); }, n, scratch, to);
}

template <class Real, bool IS_SQUEEZED>
TMX_INLINE Real variate_at(const Attempts& tile, Variate variate, int number, int64_t i) {
  if (is_stored(variate, IS_SQUEEZED)) {
    return load_as<Real>(static_cast<const Lane<Real>*>(tile.variates[number]) + i);
  }
  if constexpr (IS_SQUEEZED && !IS_FLOAT32<Real>) {  // The second word could only raise it.
    return least_exponential(load_wide(tile.words[number][0] + i) * 0x1p-32);
  }
  const Real u = uniform_at<Real>(tile.words[number], i);
  return unless_near_end(u, IS_SQUEEZED ? least_exponential(u) : u);
}

template <class Real>
TMX_INLINE uint64_t lane_bits(Mask<Real> holds) {
  return signs(std::conditional_t<IS_FLOAT32<Real>, vint, vdouble>(holds));
}

// The bits of the lanes in which it is worth making the attempt.
template <class Rule, bool IS_SQUEEZED, class Real>
TMX_INLINE uint64_t read_parameters(const Attempts& tile, int64_t i, Parameter<Real>* p) {
  for (int j = 0; j < Rule::PARAMETERS; ++j) {
    p[j] = {load_as<Real>(static_cast<const Lane<Real>*>(tile.values[j]) + i), Real{}};
    if constexpr (IS_FLOAT32<Real>) p[j].residue = load(tile.residues[j] + i);
  }
  Mask<Real> suits = can_be_sure<Rule>(p);
  if constexpr (IS_SQUEEZED && !IS_FLOAT32<Real>) {
    // The rule has not been tried in float32, so that must be known to fail, however it rounds.
    if (tile.precision.starts_narrow) suits &= Rule::sharpness(p) > 1.001;
  }
  return lane_bits<Real>(suits);
}

// If every element has the first one's parameters, the compiler lifts all work on them alone out
// of the loop.
template <class Rule, class Real, bool IS_SQUEEZED, bool IS_CONSTANT>
TMX_INLINE void attempt_in_lanes(const Attempts* shared, const Format<Lane<Real>> format) {
  using X = std::conditional_t<IS_SQUEEZED, Squeezed<Real>, Real>;
  const Attempts tile = *shared;  // A copy, which no store can change.
  Parameter<Real> p[Rule::PARAMETERS];
  uint64_t suits = read_parameters<Rule, IS_SQUEEZED>(tile, 0, p);
  for (int64_t first = 0; first < tile.n; first += 64) {
    uint64_t sure = 0, rejected = 0;
    for (int64_t i = first; i < least(tile.n, first + 64); i += sizeof(Real) / sizeof(Lane<Real>)) {
      if (!IS_CONSTANT) suits = read_parameters<Rule, IS_SQUEEZED>(tile, i, p);
      X x[Rule::NUMBERS];
      for (int j = 0; j < Rule::NUMBERS; ++j) {
        x[j] = bit_cast<X>(variate_at<Real, IS_SQUEEZED>(tile, Rule::variate(j), j, i));
      }
      const Outcome<Real> outcome = attempt_in_range<Rule>(p, x, format);
      store(static_cast<Lane<Real>*>(tile.results) + i, outcome.value);
      sure |= (suits & lane_bits<Real>(outcome.sure)) << (i & 63);
      if (MAY_REJECT<Rule> && !IS_SQUEEZED)
        rejected |= lane_bits<Real>(!outcome.accepted) << (i & 63);
    }
    tile.unsure[first >> 6] = ~sure, tile.rejected[first >> 6] = sure & rejected;
  }
}

// Each state is negative where the rule `is_coarse`.
template <class Rule>
void find_coarse(const double* const* values, int64_t n, int32_t* states) {
  for (int64_t i = 0; i < n; i += WIDE_LANES) {
    vdouble p[Rule::PARAMETERS];
    for (int j = 0; j < Rule::PARAMETERS; ++j) p[j] = load_wide(values[j] + i);
    store_rounded(states + i, Rule::is_coarse(p) ? doubles(-1) : vdouble{});
  }
}

// Only the first pass is worth a loop for constants. A rule that inverts is so quick that it also
// gains from one that knows the format.
template <class Rule, class Real>
void attempt_as(const Attempts* tile, bool is_squeezed, bool is_constant) {
  const auto format = format_of<Lane<Real>>(tile->precision.dtype);
  if constexpr (!MAY_REJECT<Rule>) {
    if (!format.is_narrower) {
      const auto own = format_of<Lane<Real>>(IS_FLOAT32<Real> ? F32 : F64);
      if (is_constant) return attempt_in_lanes<Rule, Real, false, true>(tile, own);
      return attempt_in_lanes<Rule, Real, false, false>(tile, own);
    }
    if (is_constant) return attempt_in_lanes<Rule, Real, false, true>(tile, format);
  } else if (is_squeezed) {
    if (is_constant) return attempt_in_lanes<Rule, Real, true, true>(tile, format);
    return attempt_in_lanes<Rule, Real, true, false>(tile, format);
  }
  attempt_in_lanes<Rule, Real, false, false>(tile, format);
}

template <class Rule>
struct LastStep : Rule {
  TMX_INLINE static Variate variate(int) { return AS_NORMAL; }

  TMX_INLINE static Outcome<vfloat> attempt(const Parameter<vfloat>* p, const vfloat* z,
                                            const Format<float>& format) {
    return Rule::from_normal(p, z, format);
  }
};

// Whether any is a number.
template <class Rule, bool IS_CONSTANT>
TMX_INLINE bool fill_levels(const Attempts tile, float* levels) {
  Parameter<vfloat> p[Rule::PARAMETERS];
  vint are_numbers = {};
  read_parameters<Rule, false>(tile, 0, p);
  for (int64_t i = 0; i < tile.n; i += LANES) {
    if (!IS_CONSTANT) read_parameters<Rule, false>(tile, i, p);
    const vfloat level = Rule::level(p, variate_at<vfloat, false>(tile, AS_UNIFORM, 0, i));
    store(levels + i, level), are_numbers |= level == level;
  }
  return in_any_lane(are_numbers);
}

template <class Rule>
void attempt_in_steps(const Attempts* tile, bool is_squeezed, bool is_constant) {
  float *levels = static_cast<float*>(tile->results), *z = static_cast<float*>(tile->variates[0]);
  if (is_constant ? fill_levels<Rule, true>(*tile, levels)
                  : fill_levels<Rule, false>(*tile, levels)) {
    fill_quantiles([&](int64_t i) { return load(levels + i); }, tile->n, levels, z);
    return attempt_as<LastStep<Rule>, vfloat>(tile, is_squeezed, is_constant);
  }
  for (int64_t i = 0; i < tile->n; i += 64) tile->unsure[i / 64] = -1, tile->rejected[i / 64] = 0;
}

template <class Rule, class = void>
constexpr auto NARROW_LOOP = &attempt_as<Rule, vfloat>;

template <class Rule>
constexpr auto NARROW_LOOP<Rule, std::enable_if_t<Rule::HAS_STEPS>> = &attempt_in_steps<Rule>;

struct RuleInLanes {
  int parameters, numbers;
  Result result;
  bool may_reject;
  Variate (*variate)(int number);
  void (*in_float32)(const Attempts*, bool is_squeezed, bool is_constant);
  void (*in_float64)(const Attempts*, bool is_squeezed, bool is_constant);
  double (*draw)(const ElementwiseJob*, int64_t element, int attempt);
  bool (*may_be_coarse)(const ElementwiseJob*);
  void (*find_coarse)(const double* const* values, int64_t n, int32_t* states);
};

template <class Rule>
RuleInLanes rule_in_lanes() {
  return {Rule::PARAMETERS,          Rule::NUMBERS,      Rule::RESULT,
          MAY_REJECT<Rule>,          Rule::variate,      NARROW_LOOP<Rule>,
          attempt_as<Rule, vdouble>, draw_element<Rule>, may_be_coarse<Rule>,
          find_coarse<Rule>};
}

template <class Rules>
RuleInLanes listed_rule_in_lanes(int place) {
  RuleInLanes found = {};
  Rules::with(place, [&](auto rule) { found = rule_in_lanes<decltype(rule)>(); });
  return found;
}

}  // namespace tmx
