// The squeeze of a gamma attempt, against the attempt itself, at the least number that it accepts.
#pragma once

#include "elementwise/gamma.h"
#include "exp_log.h"

namespace tmx {

template <class T>
void check_squeeze(Worst& worst, const Batch<T>& alpha, const Batch<T>& w) {
  const auto accepts = [](auto parts) {
    return parts.sure & parts.accepted ? splat<decltype(parts.t)>(1) : decltype(parts.t){};
  };
  const auto squeezed = [&](auto alpha, auto w, auto u) {
    const Squeezed<decltype(w)> x[] = {{w}, {u}};
    return accepts(gamma_parts(Parameter<decltype(w)>{alpha, {}}, x));
  };
  const auto whole = [&](auto alpha, auto w, auto u) {
    const decltype(w) x[] = {w, variate_of(AS_EXPONENTIAL, u > 0.5f ? u - 1 : u)};
    return accepts(gamma_parts(Parameter<decltype(w)>{alpha, {}}, x));
  };
  Batch<T> u = batch_of<T>([](int) { return 1 - 0x1p-24; });
  for (T step = 0.5; step > 1e-7; step /= 2) {
    const auto lower = batch_of<T>([&](int i) { return u[i] - step; });
    const auto holds = in_lanes<T>(squeezed, alpha, w, lower);
    u = batch_of<T>([&](int i) { return holds[i] && lower[i] > 0 ? lower[i] : u[i]; });
  }
  const auto quick = in_lanes<T>(squeezed, alpha, w, u), slow = in_lanes<T>(whole, alpha, w, u);
  for (int i = 0; i < BATCH; ++i) {
    if (!quick[i]) continue;
    const long double d = alpha[i] - 1 / 3.0L, t = w[i] / (3 * sqrtl(d));
    const long double series = t * t * t * t * (0.25L - t / 5 + t * t / 6);
    const long double direct = t - log1pl(t) - t * t / 2 + t * t * t / 3;
    worst.add(3 * d * (fabsl(t) < 1e-3 ? series : direct), -log1pl(-u[i]), alpha[i], w[i]);
    worst.require(slow[i], alpha[i], w[i]);
  }
}

inline void sweep_squeeze() {
  Worst worst("the gamma squeeze");
  Random random;
  for (int round = 0; round < effort(300); ++round) {
    const double top = round % 3 == 0 ? 1e30 : round % 3 == 1 ? 1000 : 3;
    const auto alpha = batch_of<double>([&](int) { return random.log_between(1, top); });
    const auto w = batch_of<double>([&](int) { return random.between(-4.5, 4.5); });
    check_squeeze(worst, alpha, w);
    check_squeeze(worst, batch_of<float>([&](int i) { return alpha[i]; }),
                  batch_of<float>([&](int i) { return w[i]; }));
  }
}

}  // namespace tmx
