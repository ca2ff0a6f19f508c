// The CUDA kernels of `sample_counts`. For a batch of rows, each level of the trees in
// weights/counts_rule.h is one launch going up and one going down, with a thread for each node.
#include "cuda/elementwise/shortcuts.cuh"
#include "elementwise/rule.h"
#include "weights/counts_rule.h"

namespace tmx {

// Going down, the count of each node takes the place of its sum. A bad row's counts are -1.
struct Trees {
  double* nodes;  // The levels, from the weights up.
  int64_t first, rows;
  int levels;

  TMX_INLINE int64_t size(int level) const { return rows << (levels - level); }
  TMX_INLINE double* at(int level) const { return nodes + 2 * (size(0) - size(level)); }
};

__global__ void __launch_bounds__(THREADS)
    sum_level(TMX_ARGUMENT ElementwiseJob job, Trees trees, int level) {
  for (int64_t i = thread_index(); i < trees.size(level); i += thread_total()) {
    const int64_t row = trees.first + (i >> (trees.levels - level));
    double sum = 0;
    if (level) {
      sum = trees.at(level - 1)[2 * i] + trees.at(level - 1)[2 * i + 1];
    } else if (const int64_t own = i & ((int64_t(1) << trees.levels) - 1); own < job.categories) {
      sum = leaf_of(element_of(&job.inputs[1].tensor, row * job.categories + own));
    }
    if (level == trees.levels) {
      sum = total_at_root(trials_at(job.inputs[0], row), sum, job.out.dtype);
    }
    trees.at(level)[i] = sum;
  }
}

__global__ void __launch_bounds__(THREADS)
    split_level(TMX_ARGUMENT ElementwiseJob job, Trees trees, int level) {
  for (int64_t i = thread_index(); i < trees.size(level); i += thread_total()) {
    const double total = trees.at(level)[i];
    double* halves = trees.at(level - 1) + 2 * i;
    if (total <= 0) {
      halves[0] = halves[1] = total;
      continue;
    }
    const int64_t row = trees.first + (i >> (trees.levels - level));
    const Ticket own = job.keys.ticket(row * job.categories +
                                       number_of_node(i, level, trees.levels, job.categories));
    const uint32_t head = head_at(job.keys.heads(own), own.number);
    const double p = lighter_chance(halves[0], halves[1]);
    double lighter = binomial_by_shortcuts(total, p, head);
    if (lighter < 0) lighter = binomial_count(total, p, job.keys.complete(own, head));
    halves[0] = left_count(halves[0], halves[1], total, lighter);
    halves[1] = total - halves[0];
  }
}

__global__ void __launch_bounds__(THREADS)
    write_leaves(TMX_ARGUMENT ElementwiseJob job, Trees trees, int64_t* first_bad) {
  for (int64_t i = thread_index(); i < trees.size(0); i += thread_total()) {
    const int64_t own = i & ((int64_t(1) << trees.levels) - 1);
    if (own >= job.categories) continue;
    const int64_t element = (trees.first + (i >> trees.levels)) * job.categories + own;
    const int64_t count = int64_t(trees.nodes[i]);
    const bool is_exact = count <= largest_exact(job.out.dtype);
    job.out.store(element, is_exact ? count : -1);
    if (!is_exact || (own == 0 && count < 0)) report_bad(first_bad, element);
  }
}

static int64_t bytes_of_tree(const ElementwiseJob& job) {
  return 2 * sizeof(double) << levels_for(job.categories);
}

static int64_t batch_of(const ElementwiseJob& job) {
  return rows_in_a_batch(job.out.count / job.categories, bytes_of_tree(job));
}

TMX_EXPORT int64_t tmx_counts_scratch(const ElementwiseJob* job) {
  return batch_of(*job) * bytes_of_tree(*job);
}

TMX_EXPORT const char* tmx_counts(const ElementwiseJob* job, const Launch* launch) {
  const int64_t rows = job->out.count / job->categories, batch = batch_of(*job);
  const int levels = levels_for(job->categories);
  Queue queue(launch);
  for (int64_t row = 0; row < rows; row += batch) {
    const Trees trees = {static_cast<double*>(launch->scratch), row, least(batch, rows - row),
                         levels};
    for (int level = 0; level <= levels; ++level) {
      queue.run(sum_level, trees.size(level), *job, trees, level);
    }
    for (int level = levels; level > 0; --level) {
      queue.run(split_level, trees.size(level), *job, trees, level);
    }
    queue.run(write_leaves, trees.size(0), *job, trees, launch->first_bad);
  }
  return queue.error();
}

}  // namespace tmx
