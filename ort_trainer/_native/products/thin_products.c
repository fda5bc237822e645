/* Products with a very short side, in float32. Packing would take longer than they do, so both factors stay where they lie. */
#include "products/gemm.h"

enum { DOT_COLUMNS = 4, SHORTEST_DOT = 128, MOST_DOTS = 8, MOST_SCALED = 4 };

#define LOOPS "products/thin_loops.h"
#include "each_form.h"

static void multiply_by_dots(const Gemm *job, int64_t row, int64_t rows, int64_t column, int64_t width) {
  const Matrix left = part_of(job->left, row, 0), right = part_of(job->right, column, 0), result = part_of(job->result, row, column);
  const float *bias = job->bias ? job->bias + column : NULL;
  /* The larger factor is read once, and the smaller stays in cache. */
  const int streams_left = job->width <= MOST_DOTS;
  const int64_t many = streams_left ? rows : width, few = streams_left ? width : rows;
  for (int64_t first = 0; first < many; first += DOT_COLUMNS) {
    float dots[MOST_DOTS][DOT_COLUMNS];
    CHOSEN(find_dots)(dots, streams_left ? right : left, few, part_of(streams_left ? left : right, first, 0), many - first, job->depth);
    for (int64_t i = 0; i < few; i++)
      for (int64_t j = 0; j < least(DOT_COLUMNS, many - first); j++) {
        const int64_t at = streams_left ? i : first + j;
        row_of(result, streams_left ? first + j : i)[at] = dots[i][j] + (bias ? bias[at] : 0);
      }
  }
}

INLINE void add_scaled(float *restrict sums, const Gemm *job, int64_t row, int64_t k, int count, int64_t column, int64_t width) {
  const float *lines[8];
  float factors[8];
  UNROLL for (int i = 0; i < count; i++) {
    lines[i] = row_of(job->right, k + i) + column;
    factors[i] = job->flips_left ? row_of(job->left, k + i)[row] : row_of(job->left, row)[k + i];
  }
  SIMD for (int64_t at = 0; at < width; at++) {
    float sum = factors[0] * lines[0][at];
    UNROLL for (int i = 1; i < count; i++) sum += factors[i] * lines[i][at];
    sums[at] += sum;
  }
}

/* Each row of the result is a weighted sum of the right factor's rows. */
VECTORIZED static void multiply_by_scaling(const Gemm *job, int64_t first_row, int64_t rows, int64_t first_column, int64_t all) {
  enum { LONGEST_RUN = 2048 };
  for (int64_t column = first_column; column < first_column + all; column += LONGEST_RUN)
    for (int64_t first = first_row; first < first_row + rows; first += MOST_SCALED) {
      const int64_t width = least(LONGEST_RUN, first_column + all - column), end = least(first + MOST_SCALED, first_row + rows);
      for (int64_t row = first; row < end; row++) {
        if (job->bias) memcpy(row_of(job->result, row) + column, job->bias + column, (size_t)width * sizeof(float));
        else memset(row_of(job->result, row) + column, 0, (size_t)width * sizeof(float));
      }
      int64_t k = 0;
      for (; k + 8 <= job->depth; k += 8)
        for (int64_t row = first; row < end; row++) add_scaled(row_of(job->result, row) + column, job, row, k, 8, column, width);
      for (; k < job->depth; k++)
        for (int64_t row = first; row < end; row++) add_scaled(row_of(job->result, row) + column, job, row, k, 1, column, width);
    }
}

/* One column lies in memory as one row does. So the transposed product gives the same result. */
static void swap_factors(Gemm *job) {
  const Matrix left = job->left;
  job->left = (Matrix){job->right.data, 1};
  job->right = left;
  job->width = job->result.stride = job->rows;
  job->rows = 1;
  job->flips_right = 0;
}

void prefer_thin_form(Call *call, Gemm *job) {
  if (job->bfloat16 || job->right_is_bfloat16) return;
  if (job->width == 1 && job->flips_left && !job->bias) swap_factors(job);
  if (job->depth == 1 && job->flips_right) {
    job->flips_right = 0;
    job->right.stride = job->width;
  }
  const int suits_dots = !job->flips_left && job->depth >= SHORTEST_DOT;
  float *flipped;
  if (suits_dots && job->width <= MOST_DOTS && !job->flips_right && (flipped = temporary(call, job->depth * job->width, sizeof(float)))) {
    if (job->width > 1) transpose((Matrix){flipped, job->depth}, job->right, job->depth, job->width);
    job->right = (Matrix){job->width > 1 ? flipped : job->right.data, job->depth};
    job->flips_right = 1;
  }
  if (job->flips_right) job->thin_form = suits_dots && least(job->rows, job->width) <= MOST_DOTS ? multiply_by_dots : NULL;
  else if (job->width >= 4 * PANEL && (job->rows <= MOST_SCALED || job->depth == 1)) job->thin_form = multiply_by_scaling;
}
