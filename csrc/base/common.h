// What every header needs to compile for both the CPU and CUDA.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define TMX_INLINE __host__ __device__ __forceinline__
#define TMX_RARE __host__ __device__ __noinline__ inline
#else
#define TMX_INLINE inline __attribute__((always_inline))
#define TMX_RARE inline
#endif

namespace tmx {

using uint128 = unsigned __int128;

template <class To, class From>
TMX_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
TMX_INLINE T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
TMX_INLINE T greatest(T a, T b) {
  return a > b ? a : b;
}

TMX_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The index reported when no input is bad. It is above every other, so that reports combine by
// `least`, and its bytes are equal, so that a memset writes it.
constexpr int64_t ALL_GOOD = 0x7F7F7F7F7F7F7F7F;

}  // namespace tmx
