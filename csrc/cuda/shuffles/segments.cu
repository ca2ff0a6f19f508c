// The CUDA kernels of `sample_segments`. A thread makes each draw.
//
// With weights, counting also fills `work`: with each segment's running sums, or without
// replacement with the arrivals. The body then sorts those, and leaves there each segment's places
// in order.
#include "cuda/base/quads.cuh"
#include "cuda/base/teams.cuh"
#include "shuffles/segments_rule.h"

namespace tmx {

__global__ void __launch_bounds__(THREADS)
    count_unweighted(TMX_ARGUMENT SegmentsJob job, int64_t* first_bad) {
  for (int64_t segment = thread_index(); segment < job.segments; segment += thread_total()) {
    const int64_t start = job.offset(segment), end = job.offset(segment + 1);
    if (job.is_valid(start, end)) {
      job.ends[segment + 1] = job.draws_from(end - start);
    } else {
      report_bad(first_bad, segment);
    }
  }
}

template <class Team>
__device__ __forceinline__ void write_running_sums(const SegmentsJob& job, int64_t start,
                                                   int64_t end, double largest) {
  int64_t coarse = 0, before = 0;
  for (int64_t i = start + Team::rank(); i < end; i += Team::size()) {
    coarse += coarse_share(element_of(&job.weights, i), largest);
  }
  coarse = Team::scan(coarse, Add()).total;
  for (int64_t first = start; first < end; first += Team::size()) {
    const int64_t i = first + Team::rank();
    const int64_t share = i < end ? fine_share(element_of(&job.weights, i), largest, coarse) : 0;
    const Scan<int64_t> sums = Team::scan(share, Add());
    if (i < end) job.work[i] = before + sums.before + share;
    before += sums.total;
  }
}

template <class Team>
__device__ __forceinline__ void count_weights(const SegmentsJob& job, int64_t segment,
                                              int64_t start, int64_t end, int64_t* first_bad) {
  int64_t positive = 0, bad = 0;
  double largest = 0;
  for (int64_t i = start + Team::rank(); i < end; i += Team::size()) {
    const double weight = element_of(&job.weights, i);
    positive += weight > 0, bad += !is_weight(weight), largest = greatest(weight, largest);
  }
  if (Team::scan(bad, Add()).total) return report_bad(first_bad, segment);
  positive = Team::scan(positive, Add()).total;
  if (Team::rank() == 0) job.ends[segment + 1] = job.draws_from(positive);
  if (job.replacement && positive) {
    write_running_sums<Team>(job, start, end, Team::scan(largest, Max()).total);
  }
}

constexpr int LONGEST_FOR_A_WARP = 2048;

// A block takes a segment for each of its warps, and shares the long ones.
__global__ void TMX_BOUNDS(THREADS, 64)
    count_weighted(TMX_ARGUMENT SegmentsJob job, int64_t* first_bad) {
  constexpr int WARPS = THREADS / WARP;
  for (int64_t first = int64_t(blockIdx.x) * WARPS; first < job.segments;
       first += int64_t(gridDim.x) * WARPS) {
    for (int64_t segment = first; segment < least(first + WARPS, job.segments); ++segment) {
      const int64_t start = job.offset(segment), end = job.offset(segment + 1);
      if (!job.is_valid(start, end)) {
        report_bad(first_bad, segment);
      } else if (end - start > LONGEST_FOR_A_WARP) {
        count_weights<WholeBlock>(job, segment, start, end, first_bad);
      } else if (segment - first == threadIdx.x / WARP) {
        count_weights<Warp>(job, segment, start, end, first_bad);
      }
    }
  }
}

// The offsets are not yet known to be valid, but any will do.
__global__ void TMX_BOUNDS(THREADS, 64) time_arrivals(TMX_ARGUMENT SegmentsJob job) {
  for (int64_t i = thread_index(); i < job.limit; i += thread_total()) {
    const int64_t segment =
        count_up_to(i, job.segments, [&](int64_t s) { return job.offset(s); }) - 1;
    const double weight = element_of(&job.weights, i);
    job.work[i] = INT64_MAX;
    if (segment < 0 || !(weight > 0)) continue;
    const uint64_t place = uint64_t(i) - job.offset(segment);
    const Block<uint32_t> bits = open_stream(job.keys + 2 * segment, SEGMENT_RACE).block(place / 2);
    job.work[i] = arrival(weight, place % 2 ? bits.word[2] : bits.word[0],
                          place % 2 ? bits.word[3] : bits.word[1]);
  }
}

TMX_EXPORT const char* tmx_count_segments(const SegmentsJob* job, const Launch* launch) {
  Queue queue(launch);
  if (job->is_weighted) {
    queue.run(count_weighted, job->segments * WARP, *job, launch->first_bad);
    if (!job->replacement) queue.run(time_arrivals, job->limit, *job);
  } else {
    queue.run(count_unweighted, job->segments, *job, launch->first_bad);
  }
  return queue.error();
}

__device__ __forceinline__ int64_t draw_place(const SegmentsJob& job, Ticket own, int64_t start,
                                              int64_t length) {
  if (job.replacement) {
    const uint64_t span = job.is_weighted ? job.work[start + length - 1] : length;
    const int64_t target = uniform_below(span, digit_at(own, INTEGERS, 0), own, INTEGERS);
    return start + (job.is_weighted ? count_up_to(target, length, job.work + start) : target);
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
