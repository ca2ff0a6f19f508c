// A rule of elementwise/rule.h in vectors, as functions that the one tile loop can point to.
#pragma once

#include "elementwise/rule.h"

namespace tmx {

// What one attempt did for an element. Only the first is not negative.
enum State : int32_t { SETTLED = 0, REJECTED = -1, UNSURE = -2 };

// One attempt for `n` elements. Every array is readable to a multiple of LANES.
struct Attempts {
  const void* values[MAX_PARAMETERS];     // These, `variates` and `results` hold floats or doubles.
  const float* residues[MAX_PARAMETERS];  // In float32 only.
  const int32_t* words[MAX_NUMBERS][2];   // The second in float64 only.
  void* variates[MAX_NUMBERS];            // Scratch.
  int64_t n;
  int dtype;
  void* results;
  int32_t* states;
};

// Variates have loops of their own, since a processor overlaps the iterations of short loops only.
template <Variate VARIATE>
void narrow_variates(const int32_t* words, int64_t n, float* to) {
  for (int64_t i = 0; i < n; i += LANES) {
    store(to + i, quick_variate(VARIATE, uniform_in_float32(load(words + i))));
  }
}

// In two passes, since the processor cannot overlap chains of operations as long as the whole.
template <>
inline void narrow_variates<AS_NORMAL>(const int32_t* words, int64_t n, float* to) {
  for (int64_t i = 0; i < n; i += LANES) {
    store(to + i, narrow_depth(magnitude(uniform_in_float32(load(words + i)))));
  }
  for (int64_t i = 0; i < n; i += LANES) {
    const vfloat u = uniform_in_float32(load(words + i));
    const vfloat size = narrow_tail_quantile(magnitude(u), load(to + i));
    store(to + i, unless_near_end(u, on_side_of(u, size)));
  }
}

template <Variate VARIATE>
void wide_variates(const int32_t* firsts, const int32_t* seconds, int64_t n, double* to) {
  for (int64_t i = 0; i < n; i += WIDE_LANES) {
    const vdouble second = load_wide(seconds + i);
    const vdouble u =
        uniform_in_float64(load_wide(firsts + i), second < 0 ? second + 0x1p32 : second);
    store(to + i, quick_variate(VARIATE, u));
  }
}

template <class Rule>
void attempt_in_float32(const Attempts* shared) {
  constexpr decltype(&narrow_variates<AS_UNIFORM>) MAKERS[] = {
      narrow_variates<AS_UNIFORM>, narrow_variates<AS_NORMAL>, narrow_variates<AS_EXPONENTIAL>};
  const Attempts tile = *shared;  // A copy, which no store can change.
  const Format<float> format = format_of<float>(tile.dtype);
  for (int j = 0; j < Rule::NUMBERS; ++j) {
    MAKERS[Rule::variate(j)](tile.words[j][0], tile.n, static_cast<float*>(tile.variates[j]));
  }
  for (int64_t i = 0; i < tile.n; i += LANES) {
    Parameter<vfloat> p[Rule::PARAMETERS];
    vfloat x[Rule::NUMBERS];
    for (int j = 0; j < Rule::PARAMETERS; ++j) {
      p[j] = {load(static_cast<const float*>(tile.values[j]) + i), load(tile.residues[j] + i)};
    }
    for (int j = 0; j < Rule::NUMBERS; ++j) x[j] = load(static_cast<float*>(tile.variates[j]) + i);
    const Outcome<vfloat> outcome = checked_attempt<Rule>(p, x, format);
    store(static_cast<float*>(tile.results) + i, outcome.value);
    store(tile.states + i,
          outcome.sure ? (outcome.accepted ? ints(SETTLED) : ints(REJECTED)) : ints(UNSURE));
  }
}

template <class Rule>
void attempt_in_float64(const Attempts* shared) {
  constexpr decltype(&wide_variates<AS_UNIFORM>) MAKERS[] = {
      wide_variates<AS_UNIFORM>, wide_variates<AS_NORMAL>, wide_variates<AS_EXPONENTIAL>};
  const Attempts tile = *shared;
  const Format<double> format = format_of<double>(tile.dtype);
  for (int j = 0; j < Rule::NUMBERS; ++j) {
    double* variates = static_cast<double*>(tile.variates[j]);
    MAKERS[Rule::variate(j)](tile.words[j][0], tile.words[j][1], tile.n, variates);
  }
  for (int64_t i = 0; i < tile.n; i += WIDE_LANES) {
    Parameter<vdouble> p[Rule::PARAMETERS];
    vdouble x[Rule::NUMBERS];
    for (int j = 0; j < Rule::PARAMETERS; ++j) {
      p[j] = {load_wide(static_cast<const double*>(tile.values[j]) + i), vdouble{}};
    }
    for (int j = 0; j < Rule::NUMBERS; ++j) {
      x[j] = load_wide(static_cast<double*>(tile.variates[j]) + i);
    }
    const Outcome<vdouble> outcome = checked_attempt<Rule>(p, x, format);
    store(static_cast<double*>(tile.results) + i, outcome.value);
    store_rounded(tile.states + i, outcome.sure
                                       ? (outcome.accepted ? doubles(SETTLED) : doubles(REJECTED))
                                       : doubles(UNSURE));
  }
}

// Each state is UNSURE where the rule `is_coarse`, and else SETTLED.
template <class Rule>
void find_coarse(const double* const* values, int64_t n, int32_t* states) {
  for (int64_t i = 0; i < n; i += WIDE_LANES) {
    vdouble p[Rule::PARAMETERS];
    for (int j = 0; j < Rule::PARAMETERS; ++j) p[j] = load_wide(values[j] + i);
    store_rounded(states + i, Rule::is_coarse(p) ? doubles(UNSURE) : doubles(SETTLED));
  }
}

struct RuleInLanes {
  int parameters, numbers;
  Result result;
  void (*in_float32)(const Attempts*);
  void (*in_float64)(const Attempts*);
  double (*draw)(const ElementwiseJob*, int64_t element, int attempt);
  bool (*may_be_coarse)(const ElementwiseJob*);
  void (*find_coarse)(const double* const* values, int64_t n, int32_t* states);
};

template <class Rule>
RuleInLanes rule_in_lanes() {
  return {
      Rule::PARAMETERS,         Rule::NUMBERS,      Rule::RESULT,        attempt_in_float32<Rule>,
      attempt_in_float64<Rule>, draw_element<Rule>, may_be_coarse<Rule>, find_coarse<Rule>};
}

template <class Rules>
RuleInLanes listed_rule_in_lanes(int place) {
  RuleInLanes found = {};
  Rules::with(place, [&](auto rule) { found = rule_in_lanes<decltype(rule)>(); });
  return found;
}

}  // namespace tmx
