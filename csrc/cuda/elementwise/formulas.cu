// The CUDA kernel of every formula in elementwise/formulas.h, with a thread for each element.
#include <type_traits>

#include "cuda/base/quads.cuh"
#include "elementwise/formulas.h"

namespace tmx {

template <class Formula, class Real>
__device__ __forceinline__ Outputs<Real> outputs_at(const FormulaJob& job, int64_t element) {
  Real x[Formula::INPUTS];
#pragma unroll
  for (int i = 0; i < Formula::INPUTS; ++i) {
    const Strided& tensor = job.inputs[i].tensor;
    if (tensor.data && tensor.dtype == F32) {
      x[i] = static_cast<const float*>(tensor.data)[tensor.offset(element)];
    } else {
      x[i] = Real(tensor.data ? element_of(&tensor, element) : job.inputs[i].constant);
    }
  }
  return Formula::apply(x, form_of<Real>(job));
}

template <class Formula, class T, class Real>
__device__ __forceinline__ void store_outputs(const FormulaJob& job, int64_t element,
                                              const Outputs<Real>& outputs) {
#pragma unroll
  for (int i = 0; i < Formula::OUTPUTS; ++i) {
    if (job.outputs[i]) static_cast<T*>(job.outputs[i])[element] = T(outputs.at[i]);
  }
}

template <class Formula>
static __device__ __noinline__ void apply_in_float64(const FormulaJob* job, int64_t element) {
  const Outputs<double> outputs = outputs_at<Formula, double>(*job, element);
  if (job->dtype == F32) return store_outputs<Formula, float>(*job, element, outputs);
  store_outputs<Formula, double>(*job, element, outputs);
}

template <class Formula>
__global__ void TMX_BOUNDS(THREADS, (std::is_same_v<Formula, BetaSlopes> ? 80 : 64))
    apply_formula(TMX_ARGUMENT FormulaJob job) {
  for (int64_t i = thread_index(); i < job.count; i += thread_total()) {
    if constexpr (Formula::HAS_FLOAT32) {
      if (job.dtype == F32) {
        const Outputs<float> outputs = outputs_at<Formula, float>(job, i);
        if (outputs.sure) {
          store_outputs<Formula, float>(job, i, outputs);
          continue;
        }
      }
    }
    apply_in_float64<Formula>(&job, i);
  }
}

TMX_EXPORT const char* tmx_formula(const FormulaJob* job, const Launch* launch) {
  Queue queue(launch);
  Formulas::with(job->formula, [&](auto formula) {
    queue.run(apply_formula<decltype(formula)>, job->count, *job);
  });
  return queue.error();
}

}  // namespace tmx
