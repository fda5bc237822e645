/* One matrix product as tasks for the threads. A kernel may run the tasks of several products at once. */
#ifndef ORT_TRAINER_GEMM_H
#define ORT_TRAINER_GEMM_H

#include "tiles.h"

typedef struct {
  Matrix left, right, result;
  const float *bias;
  int flips_left, flips_right;
  int64_t rows, depth, width;
  int64_t skipped; /* so many more rows follow in the result's picks, and are zero */
  int64_t row_parts, column_parts, block_depth, block_width;
  Epilogue epilogue;
} Gemm;

/* Leaves out the rows of `left` whose flag is zero. `picks` has room for a number for each row. */
void skip_dead_rows(Gemm *, const float *flags, int64_t *picks);

/* Cuts a product with rows and columns into row_parts * column_parts tasks. Returns the floats of scratch they need. */
int64_t plan_parts(Gemm *, int64_t threads);

void multiply_part(void *gemm, int64_t index, float *scratch);

#endif
