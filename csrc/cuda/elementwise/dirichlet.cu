// The CUDA kernels of `sample_dirichlet`. For a batch of rows, a thread draws each share into
// scratch. Then a thread normalizes each short row, or a warp each longer one.
#include "cuda/base/teams.cuh"
#include "elementwise/dirichlet_rule.h"

namespace tmx {

struct Shares {
  double* values;
  int64_t first, rows;  // The index in the result of the first value.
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

template <class Team>
__global__ void __launch_bounds__(THREADS)
    normalize_shares(TMX_ARGUMENT ElementwiseJob job, Shares shares, int64_t* first_bad) {
  static_assert(PARTIAL_SUMS == WARP);
  constexpr bool IS_WARP = std::is_same_v<Team, Warp>;
  const int64_t n = job.categories;
  const Format<double> format = format_of<double>(job.out.dtype);
  for (int64_t row = team_index<Team>(); row < shares.rows; row += team_total<Team>()) {
    double* values = shares.values + row * n;
    const int64_t first = shares.first + row * n;
    double largest = -INFINITY, partial = 0;
    for (int64_t i = Team::rank(); i < n; i += Team::size()) {
      largest = values[i] > largest ? values[i] : largest;
    }
    if (IS_WARP) largest = across_lanes(largest, Max{});
    for (int64_t i = Team::rank(); i < n; i += Team::size()) {
      partial += values[i] = dirichlet_mass(job.inputs[0].at(first + i), values[i] - largest);
    }
    double total = IS_WARP ? 0 : partial;
    for (int lane = 0; IS_WARP && lane < WARP; ++lane) total += from_lane(partial, lane);
    if (total == 0) report_bad(first_bad, first);
    const double reciprocal = 1 / total;
    for (int64_t i = Team::rank(); i < n; i += Team::size()) {
      const double draw = dirichlet_draw(values[i] * reciprocal, format);
      with_float_type(job.out.dtype, [&](auto type) {
        static_cast<decltype(type)*>(job.out.data)[first + i] = encode_exact(draw, type);
      });
    }
  }
}

static int64_t batch_of(const ElementwiseJob& job) {
  return rows_in_a_batch(job.out.count / job.categories, job.categories * sizeof(double));
}

TMX_EXPORT int64_t tmx_dirichlet_scratch(const ElementwiseJob* job) {
  return batch_of(*job) * job->categories * sizeof(double);
}

TMX_EXPORT const char* tmx_dirichlet(const ElementwiseJob* job, const Launch* launch) {
  const int64_t n = job->categories, rows = job->out.count / n, batch = batch_of(*job);
  Queue queue(launch);
  for (int64_t row = 0; row < rows; row += batch) {
    const Shares shares = {static_cast<double*>(launch->scratch), row * n,
                           least(batch, rows - row)};
    queue.run(draw_shares, shares.rows * n, *job, shares, launch->first_bad);
    if (n <= PARTIAL_SUMS) {
      queue.run(normalize_shares<Alone>, shares.rows, *job, shares, launch->first_bad);
    } else {
      queue.run(normalize_shares<Warp>, shares.rows * WARP, *job, shares, launch->first_bad);
    }
  }
  return queue.error();
}

}  // namespace tmx
