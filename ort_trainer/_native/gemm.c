/* The products of a linear layer and its gradients, which skip the rows that do not matter. */
#include "gemm.h"

/* A packed block of the right factor stays in the second-level cache. */
enum { BLOCK_DEPTH = 512, BLOCK_WIDTH = 128, STRIPS_AT_ONCE = 8 };

/* Lays a flipped left factor out as [strip][k][STRIP]. */
VECTORIZED static void pack_strips(float *strips, int64_t stride, Matrix source, int64_t depth, int64_t rows) {
  for (int64_t k = 0; k < depth; k++) {
    const float *from = row_of(source, k), *ahead = row_of(source, least(k + 8, depth - 1));
    float *to = strips + k * STRIP;
    for (int64_t at = 0; at < rows + PANEL; at += PANEL) __builtin_prefetch(ahead + at);
    int64_t row = 0;
    for (; row + STRIP <= rows; row += STRIP, to += stride) memcpy(to, from + row, STRIP * sizeof(float));
    for (; row < rows; row++) *to++ = from[row];
  }
}

VECTORIZED static void epilogue_of_rows(const Gemm *job, Matrix part, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; row++)
    apply_epilogue(job->epilogue, job->result.data, row_of(part, row) - job->result.data, width);
}

/* Where part `index` of `parts` begins, when `count` is shared out in multiples of `unit`. */
INLINE int64_t part_start(int64_t count, int64_t unit, int64_t index, int64_t parts) {
  return least(count, count_ranges(count, unit) * index / parts * unit);
}

void multiply_part(void *opaque, int64_t index, float *scratch) {
  const Gemm *job = opaque;
  const int64_t row_part = index / job->column_parts, column_part = index % job->column_parts;
  const int64_t first_row = part_start(job->rows, STRIP, row_part, job->row_parts);
  const int64_t end_row = part_start(job->rows, STRIP, row_part + 1, job->row_parts);
  const int64_t column = part_start(job->width, PANEL, column_part, job->column_parts);
  const int64_t width = part_start(job->width, PANEL, column_part + 1, job->column_parts) - column;
  const Panels panels = panels_at(take(&scratch, panels_size(job->block_depth, job->block_width)), job->block_depth);
  const int64_t strip_stride = skewed(job->block_depth * STRIP);
  const Matrix bias = {job->bias ? (float *)job->bias + column : NULL};
  for (int64_t k = 0; first_row < end_row && (!k || k < job->depth); k += job->block_depth) {
    const int64_t depth = least(job->block_depth, job->depth - k);
    if (job->flips_right) pack_transposed(panels, part_of(job->right, column, k), depth, width);
    else pack(panels, part_of(job->right, k, column), depth, width);
    for (int64_t row = first_row; row < end_row; row += STRIPS_AT_ONCE * STRIP) {
      const int64_t rows = least(STRIPS_AT_ONCE * STRIP, end_row - row);
      const Matrix result = part_of(job->result, row, column);
      if (job->flips_left) {
        pack_strips(scratch, strip_stride, part_of(job->left, k, row), depth, rows);
        for (int64_t at = 0; at < rows; at += STRIP) {
          const Matrix left = {scratch + at / STRIP * strip_stride, 1}, part = part_of(result, at, 0);
          multiply(&(Block){left, panels, part, k ? part : bias, least(STRIP, rows - at), depth, width, STRIP});
        }
      } else {
        multiply(&(Block){part_of(job->left, row, k), panels, result, k ? result : bias, rows, depth, width, 1});
      }
      if (k + depth == job->depth) epilogue_of_rows(job, result, rows, width);
    }
  }
  const int64_t end_skipped = job->rows + part_start(job->skipped, 1, row_part + 1, job->row_parts);
  for (int64_t row = job->rows + part_start(job->skipped, 1, row_part, job->row_parts); row < end_skipped; row++) {
    memset(row_of(job->result, row) + column, 0, (size_t)width * sizeof(float));
    epilogue_of_rows(job, part_of(job->result, row, column), 1, width);
  }
}

/* Each part packs its own columns of the right factor, so rows are split only where they are many or columns few. */
int64_t plan_parts(Gemm *job, int64_t available) {
  const int64_t work = (job->rows + STRIP) * job->depth * job->width + job->skipped * job->width * LANES;
  const int64_t threads = least(available, 1 + work / THREAD_WORK), panels = count_ranges(job->width, PANEL);
  job->column_parts = count_ranges(job->width, BLOCK_WIDTH);
  job->row_parts = 1;
  while (job->row_parts * job->column_parts % threads && job->row_parts * job->column_parts < 8 * threads) {
    const int is_wide = panels > job->column_parts && job->width / job->column_parts > job->rows / job->row_parts / 2;
    if (is_wide) job->column_parts++;
    else job->row_parts++;
  }
  job->block_width = count_ranges(panels, job->column_parts) * PANEL;
  job->block_depth = greatest(1, count_ranges(job->depth, greatest(1, count_ranges(job->depth, BLOCK_DEPTH))));
  const int64_t strips = job->flips_left ? STRIPS_AT_ONCE * skewed(job->block_depth * STRIP) : 0;
  return panels_size(job->block_depth, job->block_width) + strips;
}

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
  Gemm job = {.bias = optional(bias), .flips_left = args->flip_left != 0, .flips_right = args->flip_right != 0};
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
  if (flags->size) {
    int64_t *picks = temporary(call, left_rows, sizeof *picks);
    if (!picks) return NO_MEMORY;
    skip_dead_rows(&job, flags->data, picks);
  }
  const int64_t scratch = plan_parts(&job, call->threads);
  for_tasks(call, job.row_parts * job.column_parts, scratch, multiply_part, &job);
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

/* Sums the rows of a matrix, and flags those that are not all zero. */
const char *column_sums_kernel(Call *call, const ColumnSumsArgs *args) {
  const Tensor *x = args->x;
  if (x->rank != 2) return BAD_SHAPES;
  const int64_t rows = x->dims[0], width = x->dims[1], step = greatest(64, rows_per_task(width));
  const int64_t tasks = count_ranges(rows, step);
  float *total = new_output(call, COLUMN_SUMS_SUMS, &width, 1);
  float *flags = new_output(call, COLUMN_SUMS_LIVE_ROWS, &rows, 1);
  Sums job = {x->data, temporary(call, tasks * width, sizeof(float)), flags, width, step};
  if (!total || !job.partial || !job.flags) return NO_MEMORY;
  for_ranges(call, rows, step, sum_rows, &job);
  memset(total, 0, (size_t)width * sizeof(float));
  for (int64_t task = 0; task < tasks; task++)
    SIMD for (int64_t i = 0; i < width; i++) total[i] += job.partial[task * width + i];
  return NULL;
}
