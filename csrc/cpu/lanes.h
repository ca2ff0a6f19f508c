// Vectors, and the operations on them, for the instruction set that setup.py names. A comparison
// gives -1 in the lanes where it holds. simd/portable.h and simd/four_lanes.h say what the others
// do.
#pragma once

#include "base/common.h"

#if defined(TMX_EMULATE_AVX512)  // For tests on a processor without it.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "cpu/simd/simde_gaps.h"
#elif defined(TMX_AVX512) || defined(TMX_AVX2)
#include <immintrin.h>
#elif defined(TMX_NEON)
#include <arm_neon.h>
#endif

namespace tmx {

TMX_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }
TMX_INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 1); }
// The bits of the first `n` of 64 places.
TMX_INLINE uint64_t first_bits(int64_t n) { return ~uint64_t(0) >> greatest<int64_t>(0, 64 - n); }
TMX_INLINE int lowest_bit(uint64_t mask) { return __builtin_ctzll(mask); }

#if defined(TMX_AVX512)
#include "cpu/simd/avx512.h"
#elif defined(TMX_AVX2)
#include "cpu/simd/avx2.h"
#elif defined(TMX_NEON)
#include "cpu/simd/neon.h"
#else
#include "cpu/simd/portable.h"
#endif

// For the result of a comparison.
template <class Mask>
TMX_INLINE bool in_any_lane(Mask holds) {
  return signs(vint(holds)) != 0;
}

template <class Mask, class = decltype(Mask{}[0])>
TMX_INLINE bool in_all_lanes(Mask holds) {
  return all_negative(vint(holds));
}

TMX_INLINE vint least_unsigned(vint a, vint b) { return vint(least(vuint(a), vuint(b))); }

// Every cache line of `n` floats.
TMX_INLINE void prefetch_floats(const float* first, int n) {
  for (int i = 0; i < n; i += 16) prefetch(first + i);
}

}  // namespace tmx
