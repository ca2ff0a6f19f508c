// The operations of lanes.h that portable.h and neon.h share. Each of those includes it last.
#pragma once

TMX_INLINE uint32_t signs(vdouble x) { return vword(x)[0] >> 63 | vword(x)[1] >> 63 << 1; }

// A bit for each lane in which a >= b.
TMX_INLINE uint32_t bits_at_least(vfloat a, vfloat b) { return signs(a >= b); }

// WIDE_LANES words, as unsigned.
TMX_INLINE vword load_words(const int32_t* from) {
  return vword{uint32_t(from[0]), uint32_t(from[1])};
}

TMX_INLINE vint lane_numbers() { return vint{0, 1, 2, 3}; }

// Writes `first` plus the place of each set bit, as 32-bit words, and counts them. It may write
// LANES words more. Listing so is faster than appending under a condition, whether by a branch,
// which mispredicts, or by an address that hangs on a load, which some processors wait for.
TMX_INLINE int list_bits(uint64_t bits, uint32_t first, void* places) {
  int count = 0;
  // bits & (bits - 1) clears the lowest set bit.
  for (; bits; bits &= bits - 1) static_cast<uint32_t*>(places)[count++] = first + lowest_bit(bits);
  return count;
}

// In each lane, the sum of the lanes up to it.
TMX_INLINE vdouble running_sum(vdouble x) { return x + vdouble{0, x[0]}; }

TMX_INLINE vfloat running_sum(vfloat x) {
  x += vfloat{0, x[0], x[1], x[2]};
  return x + vfloat{0, 0, x[0], x[1]};
}

// In each lane, the largest of the lanes up to it, none being negative.
TMX_INLINE vint running_max(vint x) {
  x = greatest(x, vint{0, x[0], x[1], x[2]});
  return greatest(x, vint{0, 0, x[0], x[1]});
}

// The last lane, in every lane.
TMX_INLINE vint last_lane(vint x) { return ints(x[3]); }
TMX_INLINE vdouble last_lane(vdouble x) { return doubles(x[1]); }

TMX_INLINE vint gather(const int32_t* from, const int32_t* places) {
  return vint{from[places[0]], from[places[1]], from[places[2]], from[places[3]]};
}

// For each of LANES targets, how many values from its start are below it. It looks at no more than
// LANES values.
TMX_INLINE vint count_below(const int32_t* values, const int32_t* starts, const int32_t* targets) {
  const auto one = [&](int i) {
    return count_negative(load(values + starts[i]) < ints(targets[i]));
  };
  return vint{one(0), one(1), one(2), one(3)};
}
