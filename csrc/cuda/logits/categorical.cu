// The CUDA kernels of `sample_categorical`, and of draws without replacement from weights: which
// run, and in what scratch. For a long row, passes by the whole card take turns with steps of a
// block:
//
//   planning.cuh     the largest logit, top-k and min-p
//   top_p.cuh        with narrowing.cuh, which serves a large top-k too
//   draws.cuh        or, without replacement, contenders.cuh and race.cuh
#include "cuda/logits/contenders.cuh"
#include "cuda/logits/draws.cuh"
#include "cuda/logits/race.cuh"
#include "cuda/logits/short_rows.cuh"
#include "cuda/logits/top_p.cuh"

namespace tmx {

TMX_EXPORT int64_t tmx_multinomial_scratch(const MultinomialJob* job);
TMX_EXPORT const char* tmx_multinomial(const MultinomialJob* job, const Launch* launch);

namespace {

// The choices that a job's sizes and settings make.
struct Method {
  bool is_short, is_narrow, has_top_k, has_top_p;
  bool searches, stores_weights, has_bar, narrows_k, narrows_p;
  int team, racers;  // The threads that share a row, and a heat of its race.

  explicit Method(const CategoricalJob& job) {
    is_short = has_short_rows(job), is_narrow = fits_float(job.logits.dtype);
    const bool filters = !is_short && !job.is_greedy();
    has_top_k = filters && job.may_apply(TOP_K), has_top_p = filters && job.may_apply(TOP_P);
    const int64_t k = int64_t(least(greatest(job.constants[TOP_K], 0.0), double(job.categories)));
    narrows_k = has_top_k && (job.settings[TOP_K].data ? may_narrow(job) : narrows_top_k(job, k));
    narrows_p = has_top_p && may_narrow(job);
    const bool weighs = job.replacement && job.draws && (is_short || filters);
    searches = weighs && !is_short && has_few_draws(job), stores_weights = weighs && !searches;
    has_bar = !job.replacement && !is_short && job.draws < stretches_of(job, 16) * 3 / 4;
    team = is_short ? 1 : int(least(segments_of(job) * WARP, int64_t(MOST_THREADS)));
    // Sorting costs less in a small team, unless the leaders are many.
    const int64_t most = job.draws > THREADS / 2 ? THREADS : THREADS / 2;
    const int64_t warps = parts_for_a_row(job.rows, ceil_div(job.categories, WARP));
    racers = is_short ? 1 : int(least(greatest(warps * WARP, int64_t(team)), most));
  }
};

Batch place_batch(const CategoricalJob& job, const Method& method, int64_t rows, Scratch& scratch) {
  Batch batch = {0, rows, segments_of(job)};
  // A race lists one category in 256 by chance, and up to about twice its draws.
  batch.room = least(job.categories, job.categories / 8 + 4 * MOST_LEADERS);
  batch.heats = method.is_short ? 1 : heats_for(job, method.racers);
  batch.places = places_for_leaders(job, method.racers, batch.heats);
  batch.stretch = stretch_for(job), batch.stretches = stretches_of(job, batch.stretch);
  batch.groups = greatest(batch.segments * WARP, method.has_bar ? batch.stretches : 0);
  const auto each = [&](bool used, int64_t count) { return used ? rows * count : 0; };
  const auto lists = [&](bool used) {
    return Lists{scratch.take<Ranked>(each(used, batch.heats * batch.places)),
                 scratch.take<int64_t>(each(used, batch.heats))};
  };
  const bool selects = method.has_top_k || method.has_bar;
  const bool narrows = method.narrows_k || method.narrows_p;
  batch.plans = scratch.take<Plan>(rows);
  batch.segment_peaks = scratch.take<uint64_t>(each(!method.is_short, batch.segments));
  batch.group_peaks = scratch.take<uint32_t>(each(selects, batch.groups));
  batch.hopes = scratch.take<float>(each(method.has_bar, batch.groups));
  batch.lists = scratch.take<uint32_t>(each(selects || method.has_top_p, batch.room));
  batch.bins = scratch.take<Tally>(each(method.has_top_p, BINS));
  batch.buckets = scratch.take<Tally>(each(narrows, BUCKETS));
  batch.splitters = scratch.take<Ranked>(each(narrows, BUCKETS));
  batch.sums = scratch.take<double>(each(method.searches, batch.segments));
  batch.weights = scratch.take<float>(each(method.stores_weights, job.categories));
  batch.leaders = lists(!job.replacement);
  batch.spare = lists(!job.replacement && !first_merge(job, batch).is_last());
  return batch;
}

// For as many rows as a batch may have. The multinomial kernels' scratch comes after it.
Batch largest_batch(const CategoricalJob& job, const Method& method, Scratch& scratch) {
  Scratch one_row(nullptr);
  place_batch(job, method, 1, one_row);
  return place_batch(job, method, rows_in_a_batch(job.rows, one_row.size()), scratch);
}

void queue_narrowing(Queue& queue, const CategoricalJob& job, const Batch& batch,
                     Selection::Kind kind) {
  // A part is long enough to repay the sorting of the sample. Many rows may have one that is flat.
  const int64_t parts = greatest(parts_for_a_row(job.rows, ceil_div(job.categories, 8 * BUCKETS)),
                                 ceil_div(job.categories, 32 * BUCKETS));
  for (const auto pass : {tally_buckets, list_edge_buckets}) {
    queue.run<BUCKETS>(pass, batch.rows * parts * BUCKETS, job, batch, parts, kind);
  }
}

template <class Real>
void queue_cuts(Queue& queue, const CategoricalJob& job, const Method& method, const Batch& batch,
                int64_t* first_bad) {
  const int64_t pass = batch.rows * batch.segments * WARP, steps = batch.rows * method.team;
  queue.run<PASS_THREADS>(find_peaks<Real>, pass, job, batch);
  // Only top-k has work for more than a few warps.
  const int planners = method.has_top_k ? method.team : least(method.team, 4 * WARP);
  queue.run_in_blocks(planners, plan_rows<Real>, batch.rows * planners, job, batch, first_bad);
  if (method.narrows_k) {
    queue_narrowing(queue, job, batch, Selection::LARGEST);
    queue.run_in_blocks(method.team, cut_at_top_k, steps, job, batch);
  }
  if (!method.has_top_p) return;
  constexpr int TALLIERS = TALLY_SEGMENTS * WARP;
  queue.clear(batch.bins, batch.rows * BINS * sizeof(Tally));
  queue.run<TALLIERS>(tally_masses<Real>,
                      batch.rows * ceil_div(batch.segments, TALLY_SEGMENTS) * TALLIERS, job, batch);
  queue.run<PASS_THREADS>(find_edge_bins, batch.rows * WARP, batch);
  queue.run<PASS_THREADS>(list_edge_bins<Real>, pass, job, batch);
  if (method.narrows_p) queue_narrowing(queue, job, batch, Selection::HEAVIEST);
  queue.run_in_blocks(method.team, cut_at_edges, steps, job, batch);
}

template <class Real>
void queue_race(Queue& queue, const CategoricalJob& job, const Method& method, const Batch& batch,
                int64_t* first_bad) {
  if (method.is_short) {
    return queue.run<SHORT_THREADS>(race_heats<Alone>, batch.rows, job, batch, false, first_bad);
  }
  if (method.has_bar) {
    const int64_t pass = batch.rows * batch.stretches;
    queue.run<PASS_THREADS>(bound_scores<Real>, pass, job, batch);
    queue.run_in_blocks(method.team, find_bars, batch.rows * method.team, job, batch);
    queue.run<PASS_THREADS>(list_contenders<Real>, pass, job, batch);
  }
  queue.run_in_blocks(method.racers, race_heats<WholeBlock>,
                      batch.rows * batch.heats * method.racers, job, batch, method.has_bar,
                      first_bad);
  for (Merge merge = first_merge(job, batch); merge.lists > 1; merge = merge.next(job.draws)) {
    queue.run(merge_leaders, batch.rows * merge.lists * merge.longest, job, batch, merge,
              first_bad);
  }
}

}  // namespace

TMX_EXPORT int64_t tmx_categorical_scratch(const CategoricalJob* job) {
  const Method method(*job);
  Scratch scratch(nullptr);
  const int64_t rows = largest_batch(*job, method, scratch).rows;
  if (!method.stores_weights) return scratch.size();
  const MultinomialJob drawing = drawing_job(*job, 0, rows, nullptr, job->categories);
  return scratch.size() + tmx_multinomial_scratch(&drawing);
}

TMX_EXPORT const char* tmx_categorical(const CategoricalJob* job, const Launch* launch) {
  Queue queue(launch);
  const Method method(*job);
  Scratch scratch(launch->scratch);
  Batch batch = largest_batch(*job, method, scratch);
  const Launch unchecked = {launch->device, launch->stream, nullptr, scratch.take<char>(1)};
  for (const int64_t most = batch.rows; batch.first < job->rows; batch.first += most) {
    batch.rows = least(most, job->rows - batch.first);
    const int64_t pass = batch.rows * batch.segments * WARP, draws = batch.rows * job->draws;
    if (method.is_short) {
      queue.run<SHORT_THREADS>(plan_short_rows, batch.rows, *job, batch, launch->first_bad);
    } else {
      (method.is_narrow ? queue_cuts<float> : queue_cuts<double>)(queue, *job, method, batch,
                                                                  launch->first_bad);
    }
    if (!job->replacement) {
      (method.is_narrow ? queue_race<float> : queue_race<double>)(queue, *job, method, batch,
                                                                  launch->first_bad);
    } else if (method.searches) {
      const int team = searching_threads(*job);
      queue.run<PASS_THREADS>(sum_weights, pass, *job, batch);
      queue.run_in_blocks(team, search_weights, draws * team, *job, batch);
    } else if (method.stores_weights) {
      if (!method.is_short) queue.run<PASS_THREADS>(store_weights, pass, *job, batch);
      if (queue.error()) break;
      const MultinomialJob drawing =
          drawing_job(*job, batch.first, batch.rows, batch.weights, job->categories);
      if (const char* error = tmx_multinomial(&drawing, &unchecked)) return error;
      if (job->log_probs) queue.run(find_log_probs, draws, *job, batch);
    }
  }
  return queue.error();
}

}  // namespace tmx
