/* The products of a linear layer and its gradients, which skip the rows that do not matter. */
#include "products/gemm.h"

void skip_dead_rows(Gemm *job, const float *flags, int64_t *picks) {
  const int64_t count = job->flips_left ? job->depth : job->rows;
  int64_t live = 0, skipped = count;
  for (int64_t row = 0; row < count; row++) picks[flags[row] != 0 ? live++ : --skipped] = row;
  job->left.picks = picks;
  if (job->flips_left) {
    job->right.picks = picks;
    job->depth = live;
  } else {
    job->result.picks = picks;
    job->rows = live;
    job->skipped = count - live;
  }
}

/* All axes of a factor but the last count as its rows. Rows of `left` with a zero flag are left out: their rows of
 * the result are zero, without the bias, or if `left` is flipped they add nothing. */
const char *gemm_kernel(Call *call, const GemmArgs *args) {
  const Tensor *left = args->left, *right = args->right, *bias = args->bias, *flags = args->live_rows;
  Gemm job = {.bias = optional(bias), .flips_left = args->flip_left != 0, .flips_right = args->flip_right != 0,
              .bfloat16 = args->bfloat16 != 0, .rounds_bias = args->rounds_bias != 0, .keeps_sums = args->keeps_sums != 0,
              .right_is_bfloat16 = right->is_bfloat16};
  if (!left->rank || right->rank != 2 || (job.flips_left && left->rank != 2)) return BAD_SHAPES;
  const int64_t left_width = left->dims[left->rank - 1];
  int64_t left_rows = 1;
  for (size_t axis = 0; axis + 1 < left->rank; axis++) left_rows *= left->dims[axis];
  job.rows = job.flips_left ? left_width : left_rows;
  job.depth = job.flips_left ? left_rows : left_width;
  job.width = right->dims[!job.flips_right];
  if (right->dims[job.flips_right] != job.depth || !is_absent_or(bias, job.width) || !is_absent_or(flags, left_rows) ||
      !read_epilogue(&args->epilogue, job.rows * job.width, &job.epilogue))
    return BAD_SHAPES;
  if (flags->size && job.flips_left && job.flips_right) return BAD_ATTRIBUTES;
  Tensor shape = *left;
  if (job.flips_left) shape.dims[0] = job.rows;
  shape.dims[shape.rank - 1] = job.width;
  job.left = (Matrix){left->data, left_width};
  job.right = (Matrix){right->data, right->dims[1]};
  job.result = (Matrix){output_like(call, GEMM_Y, &shape), job.width};
  if (!job.result.data) return NO_MEMORY;
  if (!job.rows || !job.width) return NULL;
  prefer_thin_form(call, &job);
  if (flags->size) {
    int64_t *picks = temporary(call, left_rows, sizeof *picks);
    if (!picks) return NO_MEMORY;
    skip_dead_rows(&job, flags->data, picks);
  }
  run_gemm(call, &job);
  return NULL;
}

typedef struct {
  const float *x;
  float *partial, *flags;
  int64_t width, step;
} Sums;

VECTORIZED static void sum_rows(void *opaque, int64_t begin, int64_t end) {
  const Sums job = *(Sums *)opaque;
  float *sums = job.partial + begin / job.step * job.width;
  memset(sums, 0, (size_t)job.width * sizeof(float));
  for (int64_t row = begin; row < end; row++) {
    const float *x = job.x + row * job.width;
    if ((job.flags[row] = !is_all_zero(x, job.width))) SIMD for (int64_t i = 0; i < job.width; i++) sums[i] += x[i];
  }
}

VECTORIZED static void flag_rows(void *opaque, int64_t begin, int64_t end) {
  const Sums job = *(Sums *)opaque;
  for (int64_t row = begin; row < end; row++) job.flags[row] = !is_all_zero(job.x + row * job.width, job.width);
}

/* Sums the rows of a matrix, and flags those that are not all zero. If it `skips_sums`, they are zero. */
const char *column_sums_kernel(Call *call, const ColumnSumsArgs *args) {
  const Tensor *x = args->x;
  if (x->rank != 2) return BAD_SHAPES;
  const int64_t rows = x->dims[0], width = x->dims[1], step = greatest(64, rows_per_task(width));
  const int64_t tasks = args->skips_sums ? 0 : count_ranges(rows, step);
  float *total = new_output(call, COLUMN_SUMS_SUMS, &width, 1);
  float *flags = new_output(call, COLUMN_SUMS_LIVE_ROWS, &rows, 1);
  Sums job = {x->data, temporary(call, tasks * width, sizeof(float)), flags, width, step};
  if (!total || !job.partial || !job.flags) return NO_MEMORY;
  for_ranges(call, rows, step, args->skips_sums ? flag_rows : sum_rows, &job);
  memset(total, 0, (size_t)width * sizeof(float));
  for (int64_t task = 0; task < tasks; task++)
    SIMD for (int64_t i = 0; i < width; i++) total[i] += job.partial[task * width + i];
  return NULL;
}
