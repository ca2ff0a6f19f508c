// The CUDA kernels of `sample_segments`. A thread takes each segment, weight or draw.
//
// With weights, counting also fills `work`: with their fine shares, or without replacement with
// their arrivals. Before the draws, the body turns those into their running sums, which wrap
// around, or into each segment's places in order of arrival.
#include "cuda/base/quads.cuh"
#include "shuffles/segments_rule.h"

namespace tmx {

// For each segment. Integers, and the bits of positive numbers, combine alike in any order.
struct Totals {
  uint64_t largest;
  int64_t coarse;
};

// The segment of a weight, or -1. The offsets are not yet known to be valid, but any will do.
__device__ __forceinline__ int64_t segment_of(const SegmentsJob& job, int64_t i) {
  const int64_t passed = count_up_to(i, job.segments + 1, [&](int64_t s) { return job.offset(s); });
  return passed > job.segments ? -1 : passed - 1;
}

// It counts the positive weights in `ends`. With replacement, it leaves their segments in `work`.
__global__ void TMX_BOUNDS(THREADS, 64)
    survey_weights(TMX_ARGUMENT SegmentsJob job, Totals* totals, int64_t* first_bad) {
  for (int64_t i = thread_index(); i < job.limit; i += thread_total()) {
    const int64_t segment = segment_of(job, i);
    const double weight = element_of(&job.weights, i);
    job.work[i] = job.replacement ? -1 : INT64_MAX;
    if (segment < 0 || weight == 0) continue;
    if (!is_weight(weight)) {
      report_bad(first_bad, segment);
      continue;
    }
    atomicAdd(atomic(job.ends + segment + 1), 1);
    if (job.replacement) {
      atomicMax(atomic(&totals[segment].largest), bits_of(weight));
      job.work[i] = segment;
    } else {
      const uint64_t place = uint64_t(i) - job.offset(segment);
      const auto bits = open_stream(job.keys + 2 * segment, SEGMENT_RACE).block(place / 2);
      job.work[i] = arrival(weight, place % 2 ? bits.word[2] : bits.word[0],
                            place % 2 ? bits.word[3] : bits.word[1]);
    }
  }
}

template <bool IS_FINE>
__global__ void TMX_BOUNDS(THREADS, 64)
    share_weights(TMX_ARGUMENT SegmentsJob job, Totals* totals) {
  for (int64_t i = thread_index(); i < job.limit; i += thread_total()) {
    if (job.work[i] < 0) {
      if (IS_FINE) job.work[i] = 0;
      continue;
    }
    Totals* own = totals + job.work[i];
    const double weight = element_of(&job.weights, i), largest = bit_cast<double>(own->largest);
    if constexpr (IS_FINE) {
      job.work[i] = fine_share(weight, largest, own->coarse);
    } else {
      atomicAdd(atomic(&own->coarse), coarse_share(weight, largest));
    }
  }
}

__global__ void __launch_bounds__(THREADS)
    count_draws(TMX_ARGUMENT SegmentsJob job, int64_t* first_bad) {
  for (int64_t segment = thread_index(); segment < job.segments; segment += thread_total()) {
    const int64_t start = job.offset(segment), end = job.offset(segment + 1);
    int64_t& count = job.ends[segment + 1];
    if (job.is_valid(start, end)) {
      count = job.draws_from(job.is_weighted ? count : end - start);
    } else {
      report_bad(first_bad, segment);
    }
  }
}

TMX_EXPORT int64_t tmx_count_segments_scratch(const SegmentsJob* job) {
  return job->is_weighted && job->replacement ? job->segments * sizeof(Totals) : 0;
}

TMX_EXPORT const char* tmx_count_segments(const SegmentsJob* job, const Launch* launch) {
  Queue queue(launch);
  Totals* totals = static_cast<Totals*>(launch->scratch);
  if (totals) queue.clear(totals, tmx_count_segments_scratch(job));
  if (job->is_weighted) queue.run(survey_weights, job->limit, *job, totals, launch->first_bad);
  if (totals) {
    queue.run(share_weights<false>, job->limit, *job, totals);
    queue.run(share_weights<true>, job->limit, *job, totals);
  }
  queue.run(count_draws, job->segments, *job, launch->first_bad);
  return queue.error();
}

__device__ __forceinline__ int64_t draw_place(const SegmentsJob& job, Ticket own, int64_t start,
                                              int64_t length) {
  if (job.replacement) {
    const uint64_t before = job.is_weighted && start ? job.work[start - 1] : 0;
    const auto sum_at = [&](int64_t i) { return int64_t(job.work[start + i] - before); };
    const uint64_t span = job.is_weighted ? sum_at(length - 1) : length;
    const int64_t target = uniform_below(span, digit_at(own, INTEGERS, 0), own, INTEGERS);
    return start + (job.is_weighted ? count_up_to(target, length, sum_at) : target);
  }
  if (job.is_weighted) return job.work[start + own.number];
  if (length <= MOST_SHUFFLED) return start + shuffled(own.key, int(length), int(own.number));
  Cipher cipher;
  cipher.open(length);
  const Philox keys = open_stream(own.key, CIPHER);
  return start + cipher.at(own.number, [&](int i) { return keys.block(i); });
}

__global__ void TMX_BOUNDS(THREADS, 64) draw_places(TMX_ARGUMENT SegmentsJob job) {
  for (int64_t draw = thread_index(); draw < job.total; draw += thread_total()) {
    const int64_t segment = count_up_to(draw, job.segments, job.ends + 1);
    const int64_t start = job.offset(segment);
    const Ticket own = {job.keys + 2 * segment, uint64_t(draw - job.ends[segment])};
    job.places[draw] = draw_place(job, own, start, job.offset(segment + 1) - start);
  }
}

TMX_EXPORT const char* tmx_draw_segments(const SegmentsJob* job, const Launch* launch) {
  Queue queue(launch);
  queue.run(draw_places, job->total, *job);
  return queue.error();
}

}  // namespace tmx
