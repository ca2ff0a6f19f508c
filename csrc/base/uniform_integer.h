// An exactly uniform integer under `span`: floor(u * span), for a uniform number u that has as many
// bits as it takes. Word w of draw j is word j of the stream `digit_stream(stream, w)`.
#pragma once

#include "base/philox.h"

namespace tmx {

// The product so far. The bits not yet read add less than `span` to its fraction.
struct ScaledUniform {
  uint64_t whole;
  uint64_t gap;  // What the fraction lacks to carry into `whole`, or 0 if it cannot.

  // From the first two words.
  TMX_INLINE void open(uint64_t span, uint32_t first, uint32_t second) {
    const uint128 product = uint128(join(second, first)) * span;
    whole = uint64_t(product >> 64), gap = -uint64_t(product);
    gap &= -uint64_t(gap < span);  // With no branch to mispredict.
  }

  TMX_INLINE void refine(uint64_t span, uint32_t word) {
    // If the word fills the gap, this wraps around to 2^127 or more.
    const uint128 left = (uint128(gap) << 32) - uint128(span) * word - 1;
    whole += uint64_t(left >> 127);
    gap = left < span - 1 ? uint64_t(left) + 1 : 0;
  }
};

// Whether the first word decides, in which case the integer is `by_head`.
TMX_INLINE bool head_decides(uint64_t span, uint32_t head) {
  return (span >> 32 == 0) & (uint32_t(span) - 1 <= ~(head * uint32_t(span)));
}

TMX_INLINE uint64_t by_head(uint64_t span, uint32_t head) {
  return uint64_t(head) * uint32_t(span) >> 32;
}

TMX_RARE uint64_t by_more_words(uint64_t span, uint32_t head, Ticket own, int stream) {
  ScaledUniform scaled;
  scaled.open(span, head, digit_at(own, stream, 1));
  for (int word = 2; scaled.gap; ++word) scaled.refine(span, digit_at(own, stream, word));
  return scaled.whole;
}

TMX_INLINE uint64_t uniform_below(uint64_t span, uint32_t head, Ticket own, int stream) {
  return head_decides(span, head) ? by_head(span, head) : by_more_words(span, head, own, stream);
}

}  // namespace tmx
