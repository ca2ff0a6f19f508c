// Instructions on integers, bits and predicates.
#include <algorithm>

#include "opcodes.h"

namespace {

template <class T>
using Wide = std::conditional_t<sizeof(T) == 8,
                                std::conditional_t<std::is_signed_v<T>, __int128, __uint128_t>,
                                std::conditional_t<std::is_signed_v<T>, s64, u64>>;

template <class T>
T high_half(T a, T b) {
  return Wide<T>(a) * b >> BITS<T>;
}

template <class T>
Wide<T> divisor(T b) {
  if (b == 0) throw Fault("division by zero");
  return b;
}

// A shift by more than the width is one by the width.
template <class T>
T shift_right(T a, u32 count) {
  return count < BITS<T> ? a >> count : a < 0 ? -1 : 0;
}

template <class T>
void define_arithmetic() {
  const std::string type = suffix<T>();
  define("add" + type, [](T a, T b) { return T(a + b); });
  define("sub" + type, [](T a, T b) { return T(a - b); });
  define("neg" + type, [](T a) { return T(-a); });
  define("mul.lo" + type, [](T a, T b) { return T(a * b); });
  define("mul.hi" + type, [](T a, T b) { return high_half(a, b); });
  define("mad.lo" + type, [](T a, T b, T c) { return T(a * b + c); });
  define("mad.hi" + type, [](T a, T b, T c) { return T(high_half(a, b) + c); });
  if (BITS<T> < 64) define("mul.wide" + type, [](T a, T b) { return u64(Wide<T>(a) * b); });
  define("div" + type, [](T a, T b) { return T(a / divisor(b)); });
  define("rem" + type, [](T a, T b) { return T(a % divisor(b)); });
  define("min" + type, [](T a, T b) { return std::min(a, b); });
  define("max" + type, [](T a, T b) { return std::max(a, b); });
  define("shr" + type, [](T a, u32 count) { return shift_right(a, count); });
  define("setp.lt" + type, [](T a, T b) { return a < b; });
  define("setp.le" + type, [](T a, T b) { return a <= b; });
  define("setp.gt" + type, [](T a, T b) { return a > b; });
  define("setp.ge" + type, [](T a, T b) { return a >= b; });
}

// For an unsigned type. Those that only move or compare bits serve every type of its width.
template <class T>
void define_bits() {
  const std::string type = suffix<T>('b');
  for (const char kind : {'b', 'u', 's', 'f'}) {
    define("mov" + suffix<T>(kind), [](T a) { return a; });
    define("selp" + suffix<T>(kind), [](T a, T b, bool first) { return first ? a : b; });
    if (kind == 'f') continue;
    define("setp.eq" + suffix<T>(kind), [](T a, T b) { return a == b; });
    define("setp.ne" + suffix<T>(kind), [](T a, T b) { return a != b; });
  }
  define("and" + type, [](T a, T b) { return T(a & b); });
  define("or" + type, [](T a, T b) { return T(a | b); });
  define("xor" + type, [](T a, T b) { return T(a ^ b); });
  define("not" + type, [](T a) { return T(~a); });
  define("shl" + type, [](T a, u32 count) { return T(count < BITS<T> ? a << count : 0); });
  define("shr" + type, [](T a, u32 count) { return shift_right(a, count); });
  define("clz" + type, [](T a) { return std::countl_zero(a); });
  define("popc" + type, [](T a) { return std::popcount(a); });
  define("brev" + type, [](T a) {
    T reversed = 0;
    for (int bit = 0; bit < BITS<T>; ++bit) reversed = reversed << 1 | (a >> bit & 1);
    return reversed;
  });
  define("bfind.shiftamt" + suffix<T>('u'), [](T a) { return a ? u32(std::countl_zero(a)) : ~0u; });
  define("bfi" + type, [](T field, T base, u8 start, u8 length) {
    if (start >= BITS<T>) return base;
    const T mask = (length < BITS<T> ? (T(1) << length) - 1 : ~T(0)) << start;
    return T((base & ~mask) | (field << start & mask));
  });
}

template <class T>
T field_of(T a, int start, int length) {
  if (start >= BITS<T>) return 0;
  return a >> start & (length < BITS<T> ? (T(1) << length) - 1 : ~T(0));
}

// `mov d, {low, high}` and `mov {low, high}, a`, as parse.py names them.
template <class Whole, class Half>
void define_halves() {
  const std::string move = "mov" + suffix<Whole>('b');
  define(move + ".join", [](Half low, Half high) { return Whole(high) << BITS<Half> | low; });
  define(move + ".split", 3, [](Warp& warp, const Instruction& instruction, Mask lanes) {
    for_each_lane(lanes, [&](int lane) {
      const Whole whole = warp.operand(instruction, 2)[lane];
      warp.operand(instruction, 0)[lane] = Half(whole);
      warp.operand(instruction, 1)[lane] = whole >> BITS<Half>;
    });
  });
}

template <class To, class... From>
void define_conversions() {
  (define("cvt" + suffix<To>() + suffix<From>(), [](From a) { return To(a); }), ...);
}

enum Sum { ADD, SUBTRACT, ADD_TO_LOW_PRODUCT, ADD_TO_HIGH_PRODUCT };

// As on the hardware, a - b is a + ~b + 1, so its carry is the opposite of a borrow. nvcc's
// 128-bit division passes carries between additions and subtractions, and relies on that.
template <class T, Sum SUM, bool CARRY_IN, bool CARRY_OUT>
void sum_with_carry(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane = 0; lane < LANES; ++lane) {
    if (!(lanes >> lane & 1)) continue;
    const auto input = [&](int i) { return T(warp.operand(instruction, i)[lane]); };
    T a = input(1), b = SUM == SUBTRACT ? ~input(2) : input(2);
    if (SUM == ADD_TO_LOW_PRODUCT) a = a * b, b = input(3);
    if (SUM == ADD_TO_HIGH_PRODUCT) a = high_half(a, b), b = input(3);
    const Wide<T> sum = Wide<T>(a) + b + (CARRY_IN ? warp.carries >> lane & 1 : SUM == SUBTRACT);
    warp.operand(instruction, 0)[lane] = T(sum);
    if (CARRY_OUT) warp.carries = (warp.carries & ~(1u << lane)) | Mask(sum >> BITS<T>) << lane;
  }
}

template <class T, Sum SUM>
void define_carried(const std::string& name, const std::string& half, const std::string& type) {
  const int operands = half.empty() ? 3 : 4;
  define(name + half + ".cc" + type, operands, sum_with_carry<T, SUM, false, true>);
  define(name + "c" + half + type, operands, sum_with_carry<T, SUM, true, false>);
  define(name + "c" + half + ".cc" + type, operands, sum_with_carry<T, SUM, true, true>);
}

template <class T>
void define_carries() {
  for (const char kind : {'u', 's'}) {
    define_carried<T, ADD>("add", "", suffix<T>(kind));
    define_carried<T, SUBTRACT>("sub", "", suffix<T>(kind));
  }
  define_carried<T, ADD_TO_LOW_PRODUCT>("mad", ".lo", suffix<T>());
  define_carried<T, ADD_TO_HIGH_PRODUCT>("mad", ".hi", suffix<T>());
}

// Each of four selectors picks one of eight bytes or, with its top bit, that byte's sign.
u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 selector = selectors >> 4 * i;
    const s8 byte = (u64(high) << 32 | low) >> 8 * (selector & 7);
    result |= u32(u8(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

template <class... T>
void define_for_types() {
  (define_arithmetic<T>(), ...);
  (define_conversions<T, s8, u8, s16, u16, s32, u32, s64, u64>(), ...);
}

}  // namespace

void define_integers() {
  define_for_types<s16, u16, s32, u32, s64, u64>();
  define_bits<u16>();
  define_bits<u32>();
  define_bits<u64>();
  define_halves<u32, u16>();
  define_halves<u64, u32>();
  define_carries<u32>();
  define_carries<u64>();
  define("bfe.u32", [](u32 a, u8 start, u8 length) { return field_of(a, start, length); });
  define("bfe.u64", [](u64 a, u8 start, u8 length) { return field_of(a, start, length); });
  define("prmt.b32", [](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); });
  define("shf.l.wrap.b32",
         [](u32 low, u32 high, u32 count) { return (u64(high) << 32 | low) << count % 32 >> 32; });
  define("shf.r.wrap.b32",
         [](u32 low, u32 high, u32 count) { return u32((u64(high) << 32 | low) >> count % 32); });
  define("mov.pred", [](bool a) { return a; });
  define("not.pred", [](bool a) { return !a; });
  define("and.pred", [](bool a, bool b) { return a & b; });
  define("or.pred", [](bool a, bool b) { return a | b; });
  define("xor.pred", [](bool a, bool b) { return a ^ b; });
}
