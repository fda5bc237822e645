/* The products of a mixture of experts. Each group of rows is one product, and all their tasks run at once. */
#include "products/gemm.h"

typedef struct {
  Gemm *products;
  int64_t *task_ends;
} Groups;

static void multiply_in_group(void *opaque, int64_t index, float *scratch) {
  const Groups *groups = opaque;
  int64_t group = 0;
  while (index >= groups->task_ends[group]) group++;
  multiply_part(&groups->products[group], index - (group ? groups->task_ends[group - 1] : 0), scratch);
}

static const char *check_groups(const Tensor *ends, const Tensor *flags, int64_t rows) {
  if (ends->rank != 1 || !is_absent_or(flags, rows)) return BAD_SHAPES;
  const int64_t *end = ends->data;
  for (int64_t group = 0; group < ends->size; group++)
    if (end[group] < (group ? end[group - 1] : 0) || end[group] > rows) return "an offset falls, or is out of range";
  return NULL;
}

/* `whole` has all the rows, and the first of the stacked matrices: its right factor, or its result if it flips. */
static const char *multiply_groups(Call *call, Gemm whole, const Tensor *ends, const Tensor *flags) {
  Groups groups = {temporary(call, ends->size, sizeof(Gemm)), temporary(call, ends->size, sizeof(int64_t))};
  int64_t *picks = temporary(call, flags->size, sizeof *picks);
  if (!groups.products || !groups.task_ends || !picks) return NO_MEMORY;
  const int64_t *end = ends->data;
  int64_t tasks = 0, scratch = 0;
  for (int64_t group = 0, begin = 0; group < ends->size; begin = end[group++]) {
    Gemm job = whole;
    job.left = part_of(whole.left, begin, 0);
    if (whole.flips_left) {
      job.depth = end[group] - begin;
      job.right = part_of(whole.right, begin, 0);
      job.result = part_of(whole.result, group * whole.rows, 0);
    } else {
      job.rows = end[group] - begin;
      job.right.data = (float *)((char *)whole.right.data + group * whole.depth * whole.width * (whole.right_is_bfloat16 ? 2 : 4));
      job.result = part_of(whole.result, begin, 0);
    }
    if (job.rows && job.width) {
      if (flags->size) skip_dead_rows(&job, (const float *)flags->data + begin, picks + begin);
      scratch = greatest(scratch, plan_parts(&job, call->threads));
      tasks += job.row_parts * job.column_parts;
    }
    groups.products[group] = job;
    groups.task_ends[group] = tasks;
  }
  for_tasks(call, tasks, scratch, multiply_in_group, &groups);
  return NULL;
}

/* Rows behind the last group, and rows with a zero flag, give zeros. */
const char *grouped_gemm_kernel(Call *call, const GroupedGemmArgs *args) {
  const Tensor *x = args->x, *weights = args->weights, *ends = args->ends;
  const int flips = args->flip_weights != 0;
  if (x->rank != 2 || weights->rank != 3 || weights->dims[0] != ends->size || weights->dims[1 + flips] != x->dims[1])
    return BAD_SHAPES;
  const char *problem = check_groups(ends, args->live_rows, x->dims[0]);
  if (problem) return problem;
  const int64_t rows = x->dims[0], depth = x->dims[1], width = weights->dims[2 - flips];
  float *y = new_output(call, GROUPED_GEMM_Y, (int64_t[]){rows, width}, 2);
  if (!y) return NO_MEMORY;
  const int64_t covered = ends->size ? ((const int64_t *)ends->data)[ends->size - 1] : 0;
  memset(y + covered * width, 0, (size_t)((rows - covered) * width) * sizeof(float));
  const Gemm whole = {{x->data, depth}, {weights->data, weights->dims[2]}, {y, width},
                      .flips_right = flips, .depth = depth, .width = width,
                      .bfloat16 = args->bfloat16 != 0, .right_is_bfloat16 = weights->is_bfloat16};
  return multiply_groups(call, whole, ends, args->live_rows);
}

/* A group without rows gives zeros. Rows with a zero flag add nothing. */
const char *grouped_outer_kernel(Call *call, const GroupedOuterArgs *args) {
  const Tensor *left = args->left, *right = args->right, *ends = args->ends;
  if (left->rank != 2 || right->rank != 2 || left->dims[0] != right->dims[0]) return BAD_SHAPES;
  const char *problem = check_groups(ends, args->live_rows, left->dims[0]);
  if (problem) return problem;
  const int64_t rows = left->dims[1], width = right->dims[1];
  float *y = new_output(call, GROUPED_OUTER_Y, (int64_t[]){ends->size, rows, width}, 3);
  if (!y) return NO_MEMORY;
  const Gemm whole = {{left->data, rows}, {right->data, width}, {y, width}, .flips_left = 1, .rows = rows, .width = width,
                      .bfloat16 = args->bfloat16 != 0};
  return multiply_groups(call, whole, ends, args->live_rows);
}
