// The list of the formulas of elementwise/formula.h.
#pragma once

#include "base/list.h"
#include "elementwise/cdf_formulas.h"
#include "elementwise/density_formulas.h"
#include "elementwise/entropy_formulas.h"
#include "elementwise/implicit_slopes.h"
#include "elementwise/poisson_formulas.h"
#include "elementwise/trials_formulas.h"
#include "elementwise/truncated_normal.h"

namespace tmx {

using Formulas =
    List<PoissonLogProb, PoissonLogProbGradient, PoissonDivergence, PoissonDivergenceGradient,
         CategoryLogProb, CategoryLogProbGradient, TrialsLogProb, TrialsLogProbGradient,
         GammaLogProb, GammaLogProbGradient, BetaLogProb, BetaLogProbGradient, GammaEntropy,
         GammaEntropyGradient, GammaDivergence, GammaDivergenceGradient, NormalDivergence,
         NormalDivergenceGradient, CategoryDivergence, CategoryDivergenceGradient, Exp, GammaSlope,
         BetaSlopes, NormalCdf, NormalCdfGradient, NormalQuantile, NormalQuantileGradient, GammaCdf,
         GammaCdfGradient, TruncatedNormalSlopes>;

}  // namespace tmx
