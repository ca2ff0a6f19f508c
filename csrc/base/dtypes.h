// Reading and writing one element of any supported dtype.
#pragma once

#include "base/common.h"

namespace tmx {

// The bindings rely on this order: floats by width, signed integers, unsigned ones.
enum Dtype : int { F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64 };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Calls `body` with a value of the C++ type that stores `dtype`.
template <class Body>
TMX_INLINE auto with_type(int dtype, Body body) {
  switch (dtype) {
    case F16:
      return body(Half{});
    case BF16:
      return body(BFloat16{});
    case F32:
      return body(float{});
    case F64:
      return body(double{});
    case I8:
      return body(int8_t{});
    case I16:
      return body(int16_t{});
    case I32:
      return body(int32_t{});
    case I64:
      return body(int64_t{});
    case U8:
      return body(uint8_t{});
    case U16:
      return body(uint16_t{});
    case U32:
      return body(uint32_t{});
    default:
      return body(uint64_t{});
  }
}

// The same for a dtype that is known to be a float.
template <class Body>
TMX_INLINE auto with_float_type(int dtype, Body body) {
  if (dtype == F16) return body(Half{});
  if (dtype == BF16) return body(BFloat16{});
  if (dtype == F32) return body(float{});
  return body(double{});
}

// Whether float32 holds every value of `dtype`.
TMX_INLINE bool fits_float(int dtype) {
  return !(dtype == F64 || dtype == I32 || dtype == I64 || dtype == U32 || dtype == U64);
}

template <class T>
TMX_INLINE T value_of(T x) {
  return x;
}

// A bfloat16 is the top half of a float32.
TMX_INLINE float value_of(BFloat16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }

// A float16 is a sign, 5 bits of exponent e and 10 of fraction f. In plain code its magnitude is
// e == 0 ? f * 2^-24 : (1 + f / 1024) * 2^(e - 15). Float32 has 13 more bits of fraction, and the
// bias of its exponent is larger by 112.
TMX_INLINE float value_of(Half x) {
  const int32_t magnitude = x.bits & 0x7fff;
  const int32_t bias = magnitude >= 0x7c00 ? 224 : 112;  // Infinity and NaN keep a full exponent.
  const float normal = bit_cast<float>((magnitude << 13) + (bias << 23));
  const float value = magnitude < 0x400 ? float(magnitude) * 0x1p-24f : normal;
  return bit_cast<float>(bit_cast<uint32_t>(value) | uint32_t(x.bits & 0x8000) << 16);
}

// Rounds to `Real`. A negative value stays negative, however small, so that it is still refused.
template <class Real, class T>
TMX_INLINE Real to_real(T x) {
  const auto value = value_of(x);
  if constexpr (sizeof(value) > sizeof(Real)) {
    return value > 0 || value == 0 ? Real(value) : Real(-1);
  } else {
    return Real(value);
  }
}

// Drops the low `shift` bits, rounding to nearest and ties to even. Adding just under a half
// carries when more than a half is dropped. Adding the last kept bit too makes an odd tie carry.
TMX_INLINE uint32_t round_off(uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

// A sample (a count or an index) in an output's type. -1 is the mark of bad input: NaN in floats.
template <class Int, class T>
TMX_INLINE T encode(Int sample, T) {
  return T(sample);
}

template <class Int>
TMX_INLINE float encode(Int sample, float) {
  return sample < 0 ? NAN : float(sample);
}

template <class Int>
TMX_INLINE double encode(Int sample, double) {
  return sample < 0 ? double(NAN) : double(sample);
}

template <class Int>
TMX_INLINE Half encode(Int sample, Half) {
  // The reverse of `value_of`, for a whole number up to 65504. 0x7e00 is NaN.
  const uint32_t bits = round_off(bit_cast<uint32_t>(float(sample)), 13) - (112 << 10);
  return {uint16_t(sample > 0 ? bits : sample == 0 ? 0 : 0x7e00)};
}

template <class Int>
TMX_INLINE BFloat16 encode(Int sample, BFloat16) {
  // Rounding twice would be wrong at ties: when float32 is inexact, truncate and set its last bit.
  // Subtracting 1 from the bits undoes a rounding upwards. 0x7fc0 is NaN.
  const float rounded = float(sample);
  const int64_t error = int64_t(rounded) - sample;
  const uint32_t bits = (bit_cast<uint32_t>(rounded) - (error > 0)) | (error != 0);
  return {uint16_t(sample < 0 ? 0x7fc0 : round_off(bits, 16))};
}

// A number that the output's type holds exactly, or NaN, in that type.
template <class Real, class T>
TMX_INLINE T encode_exact(Real x, T) {
  return T(x);
}

template <class Real>
TMX_INLINE BFloat16 encode_exact(Real x, BFloat16) {
  return {uint16_t(bit_cast<uint32_t>(float(x)) >> 16)};
}

template <class Real>
TMX_INLINE Half encode_exact(Real x, Half) {
  const float size = fabsf(float(x));
  const uint32_t sign = bit_cast<uint32_t>(float(x)) >> 16 & 0x8000;
  const uint32_t normal = (bit_cast<uint32_t>(size) >> 13) - (112 << 10);
  // Beside 0.5, the last bit of a float32 is worth 2^-24, as that of a subnormal float16 is.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) & 0x3ff;
  return {uint16_t(size < 0x1p-14f ? sign | subnormal : size == size ? sign | normal : 0x7e00)};
}

// The largest sample within the range of `dtype`.
TMX_INLINE int64_t largest_sample(int dtype) {
  switch (dtype) {
    case F16:
      return 65504;
    case I8:
      return INT8_MAX;
    case I16:
      return INT16_MAX;
    case I32:
      return INT32_MAX;
    case U8:
      return UINT8_MAX;
    case U16:
      return UINT16_MAX;
    case U32:
      return UINT32_MAX;
    default:
      return INT64_MAX;
  }
}

// The largest n such that `dtype` holds every whole number up to n.
TMX_INLINE int64_t largest_exact(int dtype) {
  if (dtype > F64) return largest_sample(dtype);
  return int64_t(1) << (dtype == F16 ? 11 : dtype == BF16 ? 8 : dtype == F32 ? 24 : 53);
}

}  // namespace tmx
