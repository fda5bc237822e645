/* The Euclidean distance from each row of one matrix to each of another, and its gradient.
 *
 * Each difference is taken in registers. A matrix product would lose the distances between close rows.
 * A task has LANES rows of `right`, one in each lane of a vector. */
#include "kernel.h"

enum { TILE = 4, RUN = 256 }; /* sums are taken in runs, so that long ones keep their digits */

typedef struct {
  const float *left, *right, *grad, *distances;
  float *result;
  int64_t batch, rows, columns, width, blocks;
  int is_flipped; /* grad and distances have the rows of `right` first */
} Pairs;

typedef struct {
  int64_t sample, first, count;
  const float *left;
} Part;

/* Packs the task's rows of `right` as [width, LANES]. */
INLINE Part start_task(const Pairs *job, int64_t task, float *packed) {
  const int64_t sample = task / job->blocks, first = task % job->blocks * LANES, count = least(LANES, job->columns - first);
  const float *right = job->right + (sample * job->columns + first) * job->width;
  for (int64_t at = 0; at < job->width; at++)
    for (int64_t lane = 0; lane < LANES; lane++) packed[at * LANES + lane] = right[least(lane, count - 1) * job->width + at];
  return (Part){sample, first, count, job->left + sample * job->rows * job->width};
}

VECTORIZED static void measure(void *opaque, int64_t task, float *packed) {
  const Pairs job = *(Pairs *)opaque;
  const Part part = start_task(&job, task, packed);
  for (int64_t row = 0; row < job.rows; row += TILE) {
    const float *left[TILE];
    for (int i = 0; i < TILE; i++) left[i] = part.left + least(row + i, job.rows - 1) * job.width;
    float totals[TILE][LANES] = {{0}};
    for (int64_t start = 0; start < job.width; start += RUN) {
      float sums[TILE][LANES] = {{0}};
      for (int64_t at = start; at < least(start + RUN, job.width); at++)
        _Pragma("GCC unroll 4") for (int i = 0; i < TILE; i++) SIMD for (int lane = 0; lane < LANES; lane++) {
          const float difference = left[i][at] - packed[at * LANES + lane];
          sums[i][lane] += difference * difference;
        }
      for (int i = 0; i < TILE; i++) SIMD for (int lane = 0; lane < LANES; lane++) totals[i][lane] += sums[i][lane];
    }
    for (int i = 0; i < least(TILE, job.rows - row); i++) {
      float *y = job.result + (part.sample * job.rows + row + i) * job.columns + part.first;
      SIMD for (int64_t lane = 0; lane < part.count; lane++) y[lane] = sqrtf(totals[i][lane]);
    }
  }
}

/* Packs grad / distance for a run of rows as [count, LANES]. PyTorch's subgradient at no distance is 0. */
INLINE void pack_shares(const Pairs *job, Part part, int64_t start, int64_t count, float *shares) {
  const int64_t row_step = job->is_flipped ? 1 : job->columns, lane_step = job->is_flipped ? job->rows : 1;
  for (int64_t row = 0; row < count; row++) {
    const int64_t first = part.sample * job->rows * job->columns + (start + row) * row_step + part.first * lane_step;
    SIMD for (int lane = 0; lane < LANES; lane++) {
      const int64_t at = first + least(lane, part.count - 1) * lane_step;
      const float share = job->grad[at] / job->distances[at];
      shares[row * LANES + lane] = job->distances[at] == 0 ? 0 : share;
    }
  }
}

VECTORIZED static void pull_right(void *opaque, int64_t task, float *packed) {
  const Pairs job = *(Pairs *)opaque;
  const Part part = start_task(&job, task, packed);
  float *shares = packed + job.width * LANES, *result = job.result + (part.sample * job.columns + part.first) * job.width;
  memset(result, 0, (size_t)(part.count * job.width) * sizeof(float));
  for (int64_t start = 0; start < job.rows; start += RUN) {
    const int64_t count = least(RUN, job.rows - start);
    pack_shares(&job, part, start, count, shares);
    for (int64_t at = 0; at < job.width; at += TILE) {
      int64_t places[TILE];
      for (int i = 0; i < TILE; i++) places[i] = least(at + i, job.width - 1);
      float sums[TILE][LANES] = {{0}};
      for (int64_t row = 0; row < count; row++) {
        const float *left = part.left + (start + row) * job.width;
        _Pragma("GCC unroll 4") for (int i = 0; i < TILE; i++) SIMD for (int lane = 0; lane < LANES; lane++)
          sums[i][lane] += shares[row * LANES + lane] * (packed[places[i] * LANES + lane] - left[places[i]]);
      }
      for (int i = 0; i < least(TILE, job.width - at); i++)
        for (int64_t lane = 0; lane < part.count; lane++) result[lane * job.width + at + i] += sums[i][lane];
    }
  }
}

/* Both are [batch, rows, width]. */
static int read_pairs(const Tensor *left, const Tensor *right, Pairs *job) {
  if (left->rank != 3 || right->rank != 3 || left->dims[0] != right->dims[0] || left->dims[2] != right->dims[2]) return 0;
  *job = (Pairs){left->data, right->data, .batch = left->dims[0], .rows = left->dims[1], .columns = right->dims[1],
                 .width = left->dims[2], .blocks = count_ranges(right->dims[1], LANES)};
  return 1;
}

const char *distances_kernel(Call *call, const DistancesArgs *args) {
  Pairs job;
  if (!read_pairs(args->left, args->right, &job)) return BAD_SHAPES;
  if (!(job.result = new_output(call, DISTANCES_Y, (int64_t[]){job.batch, job.rows, job.columns}, 3))) return NO_MEMORY;
  for_tasks(call, job.batch * job.blocks, (job.width + 1) * LANES, measure, &job);
  return NULL;
}

const char *distances_grad_kernel(Call *call, const DistancesGradArgs *args) {
  const Tensor *own = args->is_for_left ? args->left : args->right, *other = args->is_for_left ? args->right : args->left;
  Pairs job;
  if (!read_pairs(other, own, &job)) return BAD_SHAPES;
  if (args->y->size != job.batch * job.rows * job.columns || args->grad->size != args->y->size) return BAD_SHAPES;
  if (!(job.result = output_like(call, DISTANCES_GRAD_GRAD_X, own))) return NO_MEMORY;
  job.grad = args->grad->data;
  job.distances = args->y->data;
  job.is_flipped = args->is_for_left != 0;
  for_tasks(call, job.batch * job.blocks, (job.width + RUN) * LANES, pull_right, &job);
  return NULL;
}
