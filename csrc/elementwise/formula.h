// An elementwise function with no random input, such as a log-probability or its gradient.
//
// A *formula* is a struct with these members, listed in elementwise/formulas.h:
//
//   NAME             What Python calls it.
//   INPUTS, OUTPUTS  How many it has.
//   HAS_FLOAT32      Whether it may be worked in float32.
//   apply(x, form)   Its Outputs, as a template over Real (math/arithmetic.h).
//
// Float32 results are worked in float32 where the formula is sure of that, and else in float64.
// They agree between devices to rounding, and only a formula that feeds a sampler must do better.
#pragma once

#include "base/tensors.h"
#include "math/format.h"

namespace tmx {

constexpr int MAX_INPUTS = 4, MAX_OUTPUTS = 4;

// The bits of `Form::options`. `SKIPS_FIRST << i` says that nobody wants output i.
enum Option : int { FROM_LOGITS = 1, NEGATIVE = 2, SKIPS_FIRST = 4 };

struct FormulaJob {
  Input inputs[MAX_INPUTS];
  void* outputs[MAX_OUTPUTS];  // Contiguous. One that is null is skipped.
  int64_t count;
  int formula, options;
  int dtype;  // Of the outputs: F32 or F64.
};

// What all the elements of a call share. The format is that of the outputs.
template <class T>
struct Form {
  int options;
  Format<T> format;
  T largest[MAX_OUTPUTS];  // Of the first inputs' dtypes, in which their gradients will be held.
};

template <class T>
TMX_INLINE Form<T> form_of(const FormulaJob& job) {
  Form<T> form = {job.options, format_of<T>(job.dtype), {}};
  for (int i = 0; i < MAX_OUTPUTS; ++i) {
    const Strided& input = job.inputs[i].tensor;
    form.largest[i] = format_of<T>(input.data ? input.dtype : job.dtype).largest;
  }
  return form;
}

template <class Real>
struct Outputs {
  Real at[MAX_OUTPUTS];
  Mask<Real> sure = Real{} == Real{};
};

template <class Real>
TMX_INLINE Real nan_unless(Mask<Real> is_valid, Real x) {
  return is_valid ? x : splat<Real>(NAN);
}

template <class Real>
TMX_INLINE Real capped(Real slope, Lane<Real> largest) {
  return least(splat<Real>(largest), greatest(splat<Real>(-largest), slope));
}

// The gradient of an input, from its slope and the gradient of the result, the *pull*. If their
// product is past the range of the input's dtype, a slope that is past it too counts as the largest
// number. The product itself is never capped, since GradScaler must see it overflow.
template <class Real>
TMX_INLINE Real pulled(Real slope, Real pull, Lane<Real> largest, Real product) {
  return pull == 0                       ? Real{}
         : magnitude(product) <= largest ? product
                                         : capped(slope, largest) * pull;
}

template <class Real>
TMX_INLINE Real pulled(Real slope, Real pull, Lane<Real> largest) {
  return pulled(slope, pull, largest, slope * pull);
}

// For the slope top / bottom, which may overflow even float64 where its product does not.
template <class Real>
TMX_INLINE Real pulled_quotient(Real top, Real bottom, Real pull, Lane<Real> largest) {
  const Real slope = top / bottom;
  return pulled(slope, pull, largest, IS_FLOAT32<Real> ? slope * pull : top * pull / bottom);
}

}  // namespace tmx
