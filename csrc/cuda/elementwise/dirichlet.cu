// The CUDA kernels of `sample_dirichlet`. For a batch of rows, a thread draws each share into
// scratch. Then a thread normalizes each short row, or a warp each longer one. The longest are cut
// into parts, and take a launch for each step.
#include "cuda/base/order.cuh"
#include "cuda/base/teams.cuh"
#include "elementwise/dirichlet_rule.h"

namespace tmx {
namespace {

constexpr int PART = 1024;

// Small blocks, so that few rows spread over the card.
constexpr int PART_THREADS = 64;

// What the parts of a row tell each other.
struct RowSums {
  uint64_t largest;  // The `order_of` its largest share.
  double total;
};

struct Shares {
  int64_t first, rows;  // The index in the result of the first value.
  double* values;
  RowSums* sums;  // Null if a row has one part.

  Shares(const ElementwiseJob& job, Scratch& scratch)
      : first(0),
        rows(rows_in_a_batch(job.out.count / job.categories, job.categories * sizeof(double))),
        values(scratch.take<double>(rows * job.categories)),
        sums(scratch.take<RowSums>(job.categories > PART ? rows : 0)) {}
};

__global__ void TMX_BOUNDS(THREADS, 80)
    draw_shares(TMX_ARGUMENT ElementwiseJob job, Shares shares, int64_t* first_bad) {
  for (int64_t i = thread_index(); i < shares.rows * job.categories; i += thread_total()) {
    const int64_t element = shares.first + i;
    const bool is_coarse = job.out.must_resolve && is_coarse_at<DirichletRule>(job, element);
    const double share = is_coarse ? double(NAN) : draw_element<DirichletRule>(&job, element, 0);
    shares.values[i] = share;
    if (share != share) report_bad(first_bad, element);
  }
}

// A team's part of a row. A thread reads the same values at each step.
template <class Team>
struct Part {
  static constexpr bool IS_WARP = std::is_same_v<Team, Warp>;
  static_assert(PARTIAL_SUMS == WARP);

  const ElementwiseJob& job;
  double* values;
  int64_t first, length;  // `first` is its index in the result.

  __device__ __forceinline__ double largest() const {
    double own = -INFINITY;
    for (int64_t i = Team::rank(); i < length; i += Team::size()) {
      own = values[i] > own ? values[i] : own;
    }
    return IS_WARP ? across_lanes(own, Max{}) : own;
  }

  // Turns the shares into masses.
  __device__ __forceinline__ void weigh(double largest) const {
    for (int64_t i = Team::rank(); i < length; i += Team::size()) {
      values[i] = dirichlet_mass(job.inputs[0].at(first + i), values[i] - largest);
    }
  }

  // For a whole row, since the rule fixes the order of its sum.
  __device__ __forceinline__ double total(int64_t* first_bad) const {
    double partial = 0;
#pragma unroll 8
    for (int64_t i = Team::rank(); i < length; i += Team::size()) partial += values[i];
    double sum = IS_WARP ? 0 : partial;
    for (int lane = 0; IS_WARP && lane < WARP; ++lane) sum += from_lane(partial, lane);
    if (sum == 0) report_bad(first_bad, first);
    return sum;
  }

  __device__ __forceinline__ void store(double total) const {
    const Format<double> format = format_of<double>(job.out.dtype);
    const double reciprocal = 1 / total;
    for (int64_t i = Team::rank(); i < length; i += Team::size()) {
      const double draw = dirichlet_draw(values[i] * reciprocal, format);
      with_float_type(job.out.dtype, [&](auto type) {
        static_cast<decltype(type)*>(job.out.data)[first + i] = encode_exact(draw, type);
      });
    }
  }
};

enum Step : int { FIND_LARGEST, WEIGH, ADD_UP, STORE, EVERY_STEP };

TMX_INLINE int64_t parts_at(int step, int64_t categories) {
  return step == ADD_UP ? 1 : ceil_div(categories, PART);
}

// A team for each part.
template <class Team>
__global__ void TMX_BOUNDS(PART_THREADS, 64)
    normalize_shares(TMX_ARGUMENT ElementwiseJob job, Shares shares, int step, int64_t* first_bad) {
  const int64_t n = job.categories, parts = parts_at(step, n);
  for (int64_t i = team_index<Team>(); i < shares.rows * parts; i += team_total<Team>()) {
    const int64_t row = i / parts, skipped = (i - row * parts) * PART, at = row * n + skipped;
    const int64_t length = parts == 1 ? n : least(n - skipped, int64_t(PART));
    const Part<Team> part = {job, shares.values + at, shares.first + at, length};
    if (!Part<Team>::IS_WARP || step == EVERY_STEP) {
      part.weigh(part.largest());
      part.store(part.total(first_bad));
      continue;
    }
    RowSums& sums = shares.sums[row];
    if (step == FIND_LARGEST) {
      const unsigned long long order = order_of(part.largest());
      if (Team::rank() == 0) atomicMax(atomic(&sums.largest), order);
    } else if (step == WEIGH) {
      part.weigh(value_in_order<double>(sums.largest));
    } else if (step == ADD_UP) {
      const double total = part.total(first_bad);
      if (Team::rank() == 0) sums.total = total;
    } else {
      part.store(sums.total);
    }
  }
}

void queue_normalizing(Queue& queue, const ElementwiseJob& job, const Shares& shares,
                       int64_t* first_bad) {
  const bool is_short = job.categories <= PARTIAL_SUMS;
  const auto run = [&](int step) {
    const int64_t threads = shares.rows * parts_at(step, job.categories) * (is_short ? 1 : WARP);
    queue.run<PART_THREADS>(is_short ? normalize_shares<Alone> : normalize_shares<Warp>, threads,
                            job, shares, step, first_bad);
  };
  if (!shares.sums) return run(EVERY_STEP);
  queue.clear(shares.sums, shares.rows * sizeof(RowSums));
  for (int step = FIND_LARGEST; step <= STORE; ++step) run(step);
}

}  // namespace

TMX_EXPORT int64_t tmx_dirichlet_scratch(const ElementwiseJob* job) {
  Scratch scratch(nullptr);
  Shares(*job, scratch);
  return scratch.size();
}

TMX_EXPORT const char* tmx_dirichlet(const ElementwiseJob* job, const Launch* launch) {
  Queue queue(launch);
  Scratch scratch(launch->scratch);
  Shares shares(*job, scratch);
  const int64_t n = job->categories;
  for (const int64_t most = shares.rows; shares.first < job->out.count; shares.first += most * n) {
    shares.rows = least(most, (job->out.count - shares.first) / n);
    queue.run(draw_shares, shares.rows * n, *job, shares, launch->first_bad);
    queue_normalizing(queue, *job, shares, launch->first_bad);
  }
  return queue.error();
}

}  // namespace tmx
