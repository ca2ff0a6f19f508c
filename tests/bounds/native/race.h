// The crude bounds on a race's scores, which take single numbers in every form.
#pragma once

#include "logits/race_bounds.h"
#include "sweep.h"

namespace tmx {

inline void sweep_crude_log2() {
  Worst worst("crude_log2");
  over_range(1, 0x7F7FFFFF, 1 << 20, [&](const Batch<int32_t>& bits) {
    for (int32_t each : bits) {
      const float x = bit_cast<float>(each);
      const double wide = ldexp(double(x), each % 800);
      worst.add(greatest(log2(double(x)) - crude_log2(x), 0.0), CRUDE_LOG2_ERROR, x);
      worst.add(greatest(log2(wide) - crude_log2(wide), 0.0), CRUDE_LOG2_ERROR, wide);
    }
  });
}

// Luck in base 2 and less 8, where the uniform number is `leads` / 256.
inline double true_luck(double leads) { return -log2(-log1p(-leads / 256)) - 8; }

// One category sets the bar with the worst luck of its lead, and another has the best luck of its
// own. The bar must allow for what the first is overrated and the second underrated.
inline void sweep_bar() {
  Worst worst("bar_for");
  Random random;
  for (int round = 0; round < effort(1 << 20); ++round) {
    const double temperature = random.log_between(1e-3, 1e3);
    const float largest = random.between(-30, 30), far = random.log_between(1e-3, 1e9);
    double sizes[2];
    float rough[2];
    for (int i : {0, 1}) {
      if (round % 2) {
        const float weight = random.log_between(FLT_MIN, FLT_MAX);
        sizes[i] = log2(double(weight)), rough[i] = crude_log2(weight);
      } else {
        const float logit = largest - far * random.between(1, 1.01);
        sizes[i] = (double(logit) - largest) * M_LOG2E / temperature;
        rough[i] = RoughLogits<float>(largest, temperature).size(logit);
      }
    }
    const uint32_t lucky = random.under(LUCKY_LEADS), any = random.under(256);
    const float sure = rough[0] + least_luck(lucky), hope = rough[1] + most_luck(any);
    const double overrated = sure - (sizes[0] + true_luck(lucky + 1));
    const double underrated = sizes[1] + true_luck(greatest<double>(any, 0x1p-88)) - hope;
    const double room = double(sure) - bar_for(sure, temperature);
    worst.add(greatest(overrated + underrated, 0.0), room, sure, round);
  }
}

inline void sweep_best_case() {
  Worst worst("best_case");
  const CategoricalJob job = {};
  const Race race = {&job, {}, 0, 1};
  for (uint32_t lead = 0; lead < 256; ++lead) {
    const double u = greatest(lead / 256.0, 0x1p-97);
    // Compared as the speeds exp(luck), which are positive.
    worst.add(exp(luck_of(u < 0.5 ? -u : 1 - u)), exp(best_case(race, 0, 0, 0, lead).luck), lead);
  }
}

}  // namespace tmx
