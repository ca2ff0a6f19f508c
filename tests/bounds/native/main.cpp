// Prints the largest error / bound of each sweep, and fails if one is above 1. -DSWEEP names the
// function to run: sweep_all, or one sweep, which compiles faster.
#include "approximate.h"
#include "counts.h"
#include "exp_log.h"
#include "logits.h"
#include "race.h"
#include "squeeze.h"
#include "weights.h"

namespace tmx {

inline void sweep_all() {
  sweep_uniform();
  sweep_log2();
  sweep_exp2();
  sweep_normal();
  sweep_float_log();
  sweep_double_log();
  sweep_float_exp();
  sweep_double_exp();
  sweep_short_sum();
  sweep_sum();
  sweep_dropped_terms();
  sweep_expansion_rounding();
  sweep_binomial_sum();
  sweep_binomial_dropped_terms();
  sweep_binomial_rounding();
  sweep_squeeze();
  sweep_float_margin();
  sweep_double_margin();
  sweep_compensated_sum();
  sweep_weight_at_level();
  sweep_crude_log2();
  sweep_bar();
  sweep_best_case();
#ifndef SCALAR
  sweep_rough_weight();
  sweep_rough_sum();
  sweep_finish();
#endif
}

}  // namespace tmx

int main() {
  tmx::SWEEP();
  return tmx::Worst::any_failed;
}
