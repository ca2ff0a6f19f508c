// Puts a row's race in order by the rule. Its categories are dealt to *heats*. In each, a team
// keeps the leaders so far in a list, which it sorts and cuts back whenever it is full. Then the
// whole card merges the heats' leaders.
#pragma once

#include "cuda/logits/plans.cuh"
#include "cuda/logits/sorting.cuh"

namespace tmx {

// Past this many draws, one block would take too long over its list, so a heat is a single step.
constexpr int64_t MOST_LEADERS = 4096;

inline int64_t heats_for(const CategoricalJob& job, int team) {
  if (job.draws == 0 || job.draws > job.categories) return 1;
  const int64_t steps = ceil_div(job.categories, team);
  return job.draws > MOST_LEADERS ? steps : parts_for_a_row(job.rows, steps);
}

// Room for all of a heat, or else a power of two with room for the leaders and for a step.
inline int64_t places_for_leaders(const CategoricalJob& job, int team, int64_t heats) {
  const int64_t all = ceil_div(job.categories, heats * team) * team;
  int64_t places = 1;
  while (places < least(2 * job.draws, all) + team) places *= 2;
  return least(places, all);
}

// One that is not kept has a masked value, and follows all that are.
static __device__ __noinline__ Ranked enter_race(const CategoricalJob* job, const Plan* plan,
                                                 int64_t category, double value) {
  if (!(plan->is_good() && plan->cut.keeps(value, category)))
    return {-double(INFINITY), job->masked(), 0, category};
  const Race race = {job, plan->ticket, plan->origin, plan->settings.temperature};
  return race.enter(category, value, race.head(category));
}

__device__ __forceinline__ int64_t* draws_of(const CategoricalJob& job, int64_t row) {
  return static_cast<int64_t*>(job.out.data) + row * job.draws;
}

// A team for each heat. `listed` says whether contenders.cuh has run. If a row has one heat, this
// is its last kernel.
template <class Team>
__global__ void TMX_BOUNDS(THREADS, 80)
    race_heats(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch, bool listed,
               int64_t* first_bad) {
  for_parts<Team>(batch, batch.heats, [&](int64_t r, int64_t heat) {
    const Plan* plan = batch.plans + r;
    const Pool pool(job, batch, r, listed ? plan->listed : Pool::WHOLE_ROW);
    Ranked* list = batch.leaders.entries + (r * batch.heats + heat) * batch.places;
    Ranked last = {-double(INFINITY), job.masked(), double(INFINITY), -1};
    const int64_t end = plan->is_good() && job.draws <= pool.count ? pool.count : 0;
    int count = 0;
    for (int64_t tile = heat * Team::size(); tile < end; tile += batch.heats * Team::size()) {
      if (count + Team::size() > batch.places) {
        sort_ranked<Team>(list, count);
        count = int(job.draws), last = list[job.draws - 1];
      }
      Ranked entry = last;
      if (tile + Team::rank() < end) {
        const int64_t category = pool.category(tile + Team::rank());
        entry = enter_race(&job, plan, category, pool.row.at(category));
      }
      const bool joins = Precedes()(entry, last);
      const Scan<int> scan = Team::scan(int(joins), Add());
      if (joins) list[count + scan.before] = entry;
      count += scan.total;
    }
    sort_ranked<Team>(list, count);
    if (Team::rank() == 0)
      batch.leaders.lengths[r * batch.heats + heat] = least(int64_t(count), job.draws);
    if (batch.heats > 1) return;
    for (int64_t i = Team::rank(); i < job.draws; i += Team::size()) {
      draws_of(job, batch.first + r)[i] = count < job.draws ? -1 : list[i].index;
    }
    if (count < job.draws && Team::rank() == 0) report_bad(first_bad, batch.first + r);
  });
}

// A round of a merge sort that keeps only the leaders.
struct Merge {
  Lists from, to;
  int64_t lists, stride;  // How many a row has in `from`, and how far apart they start.
  int64_t longest;
  int ways;  // How many become one.

  TMX_INLINE bool is_last() const { return lists <= ways; }

  TMX_INLINE Merge next(int64_t draws) const {
    const int64_t merged = least(longest * ways, draws);
    return {to, from, ceil_div(lists, ways), merged, merged, ways};
  }
};

// More ways take fewer launches, and more searches for each entry.
inline Merge first_merge(const CategoricalJob& job, const Batch& batch) {
  const int ways = job.draws > THREADS ? 4 : 16;
  return {batch.leaders, batch.spare, batch.heats, batch.places, least(batch.places, job.draws),
          ways};
}

// A thread for each entry. Its new place is its place in its own list, plus how many of the other
// lists precede it. The last round writes the draws.
__global__ void __launch_bounds__(THREADS)
    merge_leaders(TMX_ARGUMENT CategoricalJob job, TMX_ARGUMENT Batch batch,
                  TMX_ARGUMENT Merge merge, int64_t* first_bad) {
  for_parts<Alone>(batch, merge.lists * merge.longest, [&](int64_t r, int64_t i) {
    const int64_t own = i / merge.longest, group = own / merge.ways, first = group * merge.ways;
    const int64_t end = least(first + merge.ways, merge.lists);
    const int64_t* lengths = merge.from.lengths + r * batch.heats;
    const int64_t start = r * batch.heats * batch.places;
    int64_t place = i - own * merge.longest, total = 0;
    const bool is_entry = place < lengths[own], is_first = own == first && place == 0;
    if (merge.is_last() ? is_entry || i < job.draws : is_first) {
      for (int64_t other = first; other < end; ++other) total += lengths[other];
    }
    if (!merge.is_last()) {
      if (is_first) merge.to.lengths[r * batch.heats + group] = least(total, job.draws);
    } else if (total < job.draws) {
      if (i < job.draws) draws_of(job, batch.first + r)[i] = -1;
      if (i == 0) report_bad(first_bad, batch.first + r);
      return;
    }
    if (!is_entry) return;
    const Ranked *lists = merge.from.entries + start, entry = lists[own * merge.stride + place];
    for (int64_t other = first; other < end && place < job.draws; ++other) {
      if (other == own) continue;
      const int64_t count = least(lengths[other], job.draws - place);
      place += count_before(lists + other * merge.stride, count, entry);
    }
    if (place >= job.draws) return;
    if (merge.is_last()) {
      draws_of(job, batch.first + r)[place] = entry.index;
    } else {
      merge.to.entries[start + group * merge.next(job.draws).stride + place] = entry;
    }
  });
}

}  // namespace tmx
