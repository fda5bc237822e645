/* The one matrix product under linear layers, convolutions, attention and recurrences. It runs on the calling thread.
 *
 * The right factor is packed into panels of PANEL columns. The left one is read where it lies, through tables of row
 * and column offsets, which is how rows are skipped and how a convolution sees its patches without copying them. */
#ifndef ORT_TRAINER_TILES_H
#define ORT_TRAINER_TILES_H

#include "kernel.h"

#define UNROLL _Pragma("GCC unroll 8")
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));

enum { STRIP = 6, PANEL = 16 };

/* Below this many multiplications, waking another thread costs more than it saves. */
enum { THREAD_WORK = 1 << 19 };

/* Row i starts at data + stride * (picks ? picks[i] : i). */
typedef struct {
  float *data;
  int64_t stride;
  const int64_t *picks;
} Matrix;

INLINE float *row_of(Matrix matrix, int64_t row) {
  return matrix.data + matrix.stride * (matrix.picks ? matrix.picks[row] : row);
}

/* The part from this row and column on. */
INLINE Matrix part_of(Matrix matrix, int64_t row, int64_t column) {
  if (matrix.picks) return (Matrix){matrix.data + column, matrix.stride, matrix.picks + row};
  return (Matrix){matrix.data + row * matrix.stride + column, matrix.stride};
}

/* Element (k, column) is data[column / PANEL * stride + k * PANEL + column % PANEL]. Unused columns are zero. */
typedef struct {
  float *data;
  int64_t stride;
} Panels;

/* An odd number of cache lines, so that neighbours do not compete for one set of the cache. */
INLINE int64_t skewed(int64_t floats) { return round_up(floats, PANEL) | PANEL; }
INLINE int64_t panels_size(int64_t depth, int64_t width) { return count_ranges(width, PANEL) * skewed(depth * PANEL); }
INLINE Panels panels_at(float *data, int64_t depth) { return (Panels){data, skewed(depth * PANEL)}; }

/* `column` is a multiple of PANEL. */
INLINE Panels panels_from(Panels panels, int64_t k, int64_t column) {
  return (Panels){panels.data + column / PANEL * panels.stride + k * PANEL, panels.stride};
}

/* result = start + left * right */
typedef struct {
  Matrix left;
  Panels right;
  Matrix result, start; /* no start is zero, and a stride of 0 makes it a bias; it may be the result itself */
  int64_t rows, depth, width;
  /* Element k of a row of `left` is at columns[k], or else at k * step. */
  int64_t step;
  const int64_t *columns;
} Block;

void multiply(const Block *);

/* From a matrix of `depth` rows, and from one of `width` rows. */
void pack(Panels, Matrix, int64_t depth, int64_t width);
void pack_transposed(Panels, Matrix, int64_t depth, int64_t width);

/* `rows` and `columns` are those of the source. */
void transpose(Matrix target, Matrix source, int64_t rows, int64_t columns);

/* Hands out a task's scratch memory. */
INLINE float *take(float **scratch, int64_t floats) {
  float *taken = *scratch;
  *scratch += round_up(floats, PANEL);
  return taken;
}
INLINE int64_t *take_offsets(float **scratch, int64_t count) { return (int64_t *)take(scratch, 2 * count); }

#endif
