// The CUDA kernels of log-probabilities under the kept set, their gradient, and that set's bitmask.
// Each pass gives a segment to a warp, or a shorter row to as few of its lanes as that needs.
#include "cuda/logits/rows.cuh"
#include "logits/softmax_rule.h"

namespace tmx {
namespace {

// A row's logits, with -inf outside the kept set.
template <class T>
struct KeptRow {
  LogitRow<T> logits;
  CutIn<T> cut;
  bool has_cut;

  __device__ __forceinline__ KeptRow(const LogitBatch& job, int64_t row)
      : logits(job, row), cut(), has_cut(job.cuts) {
    if (has_cut) cut = cut_in<T>(job.stored_cut(row));
  }

  __device__ __forceinline__ Quad<T> quad(int64_t i) const {
    Quad<T> x = logits.quad(i);
    if (!has_cut) return x;
#pragma unroll
    for (int j = 0; j < 4; ++j) x.at[j] = cut.keeps(x.at[j], i + j) ? x.at[j] : -T(INFINITY);
    return x;
  }
};

// The lanes that share a segment: a power of two, which gives each up to two quads of a short row.
TMX_INLINE int lanes_for(const LogitBatch& job) {
  int lanes = 1;
  while (lanes < WARP && 8 * lanes < job.categories) lanes *= 2;
  return lanes;
}

// The quads of a row that a lane reads: from `first`, `step` apart, and starting before `end`.
struct Share {
  int64_t row, segment, first, end;
  int step;

  // Whether this is the first lane of a segment.
  __device__ __forceinline__ bool is_first() const { return first == segment * SEGMENT && end; }

  template <class Visit>
  __device__ __forceinline__ void for_quads(Visit visit) const {
#pragma unroll 1
    for (int64_t i = first; i < end; i += step) visit(i);
  }
};

// Calls `visit(share)` in every lane of a warp together. Lanes past the last row have no quads.
template <class Visit>
__device__ __forceinline__ void for_shares(const LogitBatch& job, int lanes, Visit visit) {
  const int64_t segments = segments_of(job), threads = job.rows * segments * lanes;
  for (int64_t thread = thread_index(); thread - Warp::rank() < threads; thread += thread_total()) {
    const int64_t piece = least(thread, threads - 1) >> (31 - __clz(lanes));
    const int64_t row = piece / segments, segment = piece - row * segments;
    const int64_t end = thread < threads ? least((segment + 1) * SEGMENT, job.categories) : 0;
    visit(Share{row, segment, segment * SEGMENT + 4 * (thread & (lanes - 1)), end, 4 * lanes});
  }
}

template <class T>
__global__ void TMX_BOUNDS(PASS_THREADS, 96)
    sum_parts(TMX_ARGUMENT SoftmaxJob job, int lanes, RowPart* parts) {
  for_shares(job, lanes, [&](const Share& share) {
    const KeptRow<T> row(job, share.row);
    T largest = -T(INFINITY);
    share.for_quads([&](int64_t i) {
      for (const T x : row.quad(i).at) largest = strict_max(largest, x);
    });
    largest = fmin(largest, T(INFINITY));  // NaN counts as +inf.
    largest = across_lanes(largest, [](T a, T b) { return fmax(a, b); }, lanes);
    Cooling<T> cool;
    cool.open(job.divisor(share.row));
    Moments<T> sums = {};
    if (largest > -T(INFINITY)) {
      share.for_quads([&](int64_t i) {
        for (const T x : row.quad(i).at) sums.add_gap(cool(x - largest));
      });
    }
    sums = across_lanes(sums, Add(), lanes);
    if (share.is_first()) {
      parts[share.row * segments_of(job) + share.segment] = {largest,
                                                             {sums.total, sums.first, sums.second}};
    }
  });
}

// `lanes` lanes for each row: one, or a warp.
__global__ void __launch_bounds__(PASS_THREADS)
    summarize(TMX_ARGUMENT SoftmaxJob job, int lanes, const RowPart* parts, int64_t* first_bad) {
  const int64_t segments = segments_of(job), rank = threadIdx.x % lanes;
  for (int64_t row = thread_index() / lanes; row < job.rows; row += thread_total() / lanes) {
    const RowPart* own = parts + row * segments;
    const double temperature = job.divisor(row);
    RowPart whole;
    whole.open();
    for (int64_t i = rank; i < segments; i += lanes)
      whole.largest = fmax(whole.largest, own[i].largest);
    whole.largest = across_lanes(whole.largest, Max(), lanes);
    for (int64_t i = rank; i < segments; i += lanes) {
      RowPart part = own[i];
      part.raise_to(whole.largest, temperature);
      whole.moments = whole.moments + part.moments;
    }
    whole.moments = across_lanes(whole.moments, Add(), lanes);
    if (rank) continue;
    const Summary summary = job.summaries[row] = whole.summary(temperature);
    if (!summary.is_good()) report_bad(first_bad, row);
    if (job.logits.dtype == F64) {
      static_cast<double*>(job.entropy)[row] = summary.entropy();
    } else {
      static_cast<float*>(job.entropy)[row] = float(summary.entropy());
    }
  }
}

template <class T>
__global__ void TMX_BOUNDS(THREADS, 64)
    score_samples(TMX_ARGUMENT SoftmaxJob job, int64_t* first_bad) {
  for (int64_t draw = thread_index(); draw < job.rows * job.draws; draw += thread_total()) {
    const int64_t row = draw / job.draws;
    LogSoftmax<T> log_softmax;
    log_softmax.open(job.summaries[row], job.divisor(row));
    if (!score_sample(job, log_softmax, row, draw)) report_bad(first_bad, row);
  }
}

template <class T>
__global__ void __launch_bounds__(PASS_THREADS) score_all(TMX_ARGUMENT SoftmaxJob job, int lanes) {
  for_shares(job, lanes, [&](const Share& share) {
    const KeptRow<T> row(job, share.row);
    LogSoftmax<T> log_softmax;
    log_softmax.open(job.summaries[share.row], job.divisor(share.row));
    T* out = static_cast<T*>(job.log_probs) + share.row * job.categories;
    share.for_quads([&](int64_t i) {
      Quad<T> x = row.quad(i);
      for (T& logit : x.at) logit = log_softmax(logit);
      store_first(out + i, int(least(share.end - i, int64_t(4))), x);
    });
  });
}

template <class T>
void queue_softmax(Queue& queue, const SoftmaxJob& job, const Launch& launch) {
  RowPart* parts = static_cast<RowPart*>(launch.scratch);
  const int lanes = lanes_for(job), summers = segments_of(job) == 1 ? 1 : WARP;
  const int64_t pass = job.rows * segments_of(job) * lanes;
  queue.run<PASS_THREADS>(sum_parts<T>, pass, job, lanes, parts);
  queue.run<PASS_THREADS>(summarize, job.rows * summers, job, summers, parts, launch.first_bad);
  queue.run(score_samples<T>, job.rows * job.draws, job, launch.first_bad);
  if (job.every_category) queue.run<PASS_THREADS>(score_all<T>, pass, job, lanes);
}

// The gradients that reach the log-probabilities of a quad, if every category has one.
template <class T>
__device__ __forceinline__ Quad<T> pulls_at(const GradientJob& job, int64_t row, int64_t i) {
  if (!job.every_category) return {};
  const T* pulls = static_cast<const T*>(job.by_log_probs) + row * job.categories;
  return Stored<T>{pulls, job.categories}.quad(i);
}

// If every category has a pull, sums those of each segment.
template <class T>
__global__ void TMX_BOUNDS(PASS_THREADS, 96)
    sum_pulls(TMX_ARGUMENT GradientJob job, int lanes, double* parts) {
  for_shares(job, lanes, [&](const Share& share) {
    const KeptRow<T> kept(job, share.row);
    double total = 0;
    share.for_quads([&](int64_t i) {
      const Quad<T> x = kept.quad(i);
      Quad<T> pulls = pulls_at<T>(job, share.row, i);
      for (int j = 0; j < 4; ++j) pulls.at[j] = x.at[j] > -T(INFINITY) ? pulls.at[j] : 0;
      total += sum_of(pulls);
    });
    total = across_lanes(total, Add(), lanes);
    if (share.is_first()) parts[share.row * segments_of(job) + share.segment] = total;
  });
}

// `lanes` lanes for each row, one or a warp, add up its `parts`, if any, and its samples' pulls.
template <class T>
__global__ void TMX_BOUNDS(PASS_THREADS, 64)
    total_pulls(TMX_ARGUMENT GradientJob job, int lanes, const double* parts, double* totals) {
  const int64_t segments = parts ? segments_of(job) : 0, rank = threadIdx.x % lanes;
  for (int64_t row = thread_index() / lanes; row < job.rows; row += thread_total() / lanes) {
    double total = 0;
    for (int64_t i = rank; i < segments; i += lanes) total += parts[row * segments + i];
    for (int64_t draw = row * job.draws + rank; draw < (row + 1) * job.draws; draw += lanes) {
      if (is_pulled<T>(job, row, draw)) total += static_cast<const T*>(job.by_log_probs)[draw];
    }
    total = across_lanes(total, Add(), lanes);
    if (rank == 0) totals[row] = total;
  }
}

// Stores the first `count` of four gradients.
template <class T>
__device__ __forceinline__ void store_gradients(const Samples& out, int64_t at, int count,
                                                Quad<T> x) {
  with_float_type(out.dtype, [&](auto type) {
    if constexpr (IS_FLOAT32<T> == (sizeof type < 8)) {
      store_first(static_cast<decltype(type)*>(out.data) + at, count,
                  {{encode_nearest(x.at[0], type), encode_nearest(x.at[1], type),
                    encode_nearest(x.at[2], type), encode_nearest(x.at[3], type)}});
    }
  });
}

// It leaves out the pulls on samples.
template <class T>
__global__ void __launch_bounds__(PASS_THREADS)
    write_gradient(TMX_ARGUMENT GradientJob job, int lanes, const double* totals) {
  for_shares(job, lanes, [&](const Share& share) {
    const KeptRow<T> row(job, share.row);
    Slope<T> slope;
    slope.open(job, share.row, totals[share.row]);
    share.for_quads([&](int64_t i) {
      const Quad<T> pulls = pulls_at<T>(job, share.row, i);
      Quad<T> x = row.quad(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) x.at[j] = slope.is_good ? slope(x.at[j], pulls.at[j]) : 0;
      store_gradients(job.out, share.row * job.categories + i,
                      int(least(share.end - i, int64_t(4))), x);
    });
  });
}

// Writes the gradient at each sample again, with the pulls of all that equal it. A row has few.
template <class T>
__global__ void TMX_BOUNDS(THREADS, 64)
    add_pulls(TMX_ARGUMENT GradientJob job, const double* totals) {
  for (int64_t draw = thread_index(); draw < job.rows * job.draws; draw += thread_total()) {
    const int64_t row = draw / job.draws, sample = job.samples[draw];
    Slope<T> slope;
    slope.open(job, row, totals[row]);
    if (!(slope.is_good && job.is_category(sample))) continue;
    T pull = 0;
    for (int64_t other = row * job.draws; other < (row + 1) * job.draws; ++other) {
      if (job.samples[other] == sample) pull += static_cast<const T*>(job.by_log_probs)[other];
    }
    const Quad<T> gradient = {{slope(T(kept_logit(job, row, sample)), pull)}};
    store_gradients(job.out, row * job.categories + sample, 1, gradient);
  }
}

struct PullSums {
  double *totals, *parts;

  PullSums(const GradientJob& job, Scratch& scratch)
      : totals(scratch.take<double>(job.rows)),
        parts(scratch.take<double>(job.every_category ? job.rows * segments_of(job) : 0)) {}
};

template <class T>
void queue_gradient(Queue& queue, const GradientJob& job, const PullSums& sums) {
  const auto [totals, parts] = sums;
  const int lanes = lanes_for(job);
  const int adders = (parts ? segments_of(job) : 0) + job.draws > 4 ? WARP : 1;
  const int64_t pass = job.rows * segments_of(job) * lanes;
  if (parts) queue.run<PASS_THREADS>(sum_pulls<T>, pass, job, lanes, parts);
  queue.run<PASS_THREADS>(total_pulls<T>, job.rows * adders, job, adders, parts, totals);
  queue.run<PASS_THREADS>(write_gradient<T>, pass, job, lanes, totals);
  queue.run(add_pulls<T>, job.rows * job.draws, job, totals);
}

// A thread for each word.
template <class T>
__global__ void __launch_bounds__(THREADS) write_bitmask(TMX_ARGUMENT BitmaskJob job) {
  for (int64_t at = thread_index(); at < job.rows * job.words(); at += thread_total()) {
    const int64_t row = at / job.words(), first = at % job.words() * WORD_BITS;
    const KeptRow<T> kept(job, row);
    uint32_t word = 0;
    Share{row, 0, first, least(first + WORD_BITS, job.categories), 4}.for_quads([&](int64_t i) {
      const Quad<T> x = kept.quad(i);
      for (int j = 0; j < 4; ++j) word |= uint32_t(x.at[j] > -T(INFINITY)) << (i + j - first);
    });
    job.out[at] = word;
  }
}

}  // namespace

TMX_EXPORT int64_t tmx_softmax_scratch(const SoftmaxJob* job) {
  return job->rows * segments_of(*job) * int64_t(sizeof(RowPart));
}

TMX_EXPORT const char* tmx_softmax(const SoftmaxJob* job, const Launch* launch) {
  Queue queue(launch);
  (job->logits.dtype == F64 ? queue_softmax<double> : queue_softmax<float>)(queue, *job, *launch);
  return queue.error();
}

TMX_EXPORT int64_t tmx_softmax_gradient_scratch(const GradientJob* job) {
  Scratch scratch(nullptr);
  PullSums(*job, scratch);
  return scratch.size();
}

TMX_EXPORT const char* tmx_softmax_gradient(const GradientJob* job, const Launch* launch) {
  Queue queue(launch);
  Scratch scratch(launch->scratch);
  const PullSums sums(*job, scratch);
  (job->logits.dtype == F64 ? queue_gradient<double> : queue_gradient<float>)(queue, *job, sums);
  return queue.error();
}

TMX_EXPORT const char* tmx_bitmask(const BitmaskJob* job, const Launch* launch) {
  Queue queue(launch);
  queue.run(job->logits.dtype == F64 ? write_bitmask<double> : write_bitmask<float>,
            job->rows * job->words(), *job);
  return queue.error();
}

}  // namespace tmx
