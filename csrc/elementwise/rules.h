// The list of the rules of elementwise/rule.h.
#pragma once

#include "base/list.h"
#include "elementwise/beta.h"
#include "elementwise/exponential.h"
#include "elementwise/negative_binomial.h"
#include "elementwise/normal.h"
#include "elementwise/truncated_normal.h"
#include "elementwise/uniform.h"

namespace tmx {

using Rules =
    List<UniformRule, ExponentialRule, NormalRule, GammaRule, LogGammaRule, BetaRule, BetaLogitRule,
         NegativeBinomialRule, GeneralizedNegativeBinomialRule, TruncatedNormalRule>;

// Samplers with kernels of their own go by these numbers in place of a place in the list.
enum OwnKernel : int {
  POISSON_KERNEL = -1,
  BINOMIAL_KERNEL = -2,
  BERNOULLI_KERNEL = -3,
  INTEGERS_KERNEL = -4
};

inline int stream_of_rule(int rule) {
  constexpr int OF_OWN_KERNELS[] = {POISSON, BINOMIAL, BERNOULLI, INTEGERS};
  int stream = rule < 0 ? OF_OWN_KERNELS[~rule] : 0;
  Rules::with(rule, [&](auto found) { stream = found.STREAM; });
  return stream;
}

inline bool gives_counts(int rule) {
  bool counts = true;
  Rules::with(rule, [&](auto found) { counts = found.RESULT == RATE; });
  return counts;
}

// For the words of an error.
inline bool are_valid(int rule, const double* values) {
  Parameter<double> p[MAX_PARAMETERS];
  for (int i = 0; i < MAX_PARAMETERS; ++i) p[i] = parameter_of<double>(values[i]);
  bool valid = false;
  Rules::with(rule, [&](auto found) { valid = found.is_valid(p); });
  return valid;
}

inline bool are_coarse(int rule, const double* values) {
  bool coarse = false;
  Rules::with(rule, [&](auto found) { coarse = found.is_coarse(values); });
  return coarse;
}

}  // namespace tmx
