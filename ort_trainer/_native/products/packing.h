/* Lays out the factors of a matrix product, from float32 or bfloat16 into any format. */
#ifndef ORT_TRAINER_PACKING_H
#define ORT_TRAINER_PACKING_H

#include "products/tiles.h"

/* Like a Matrix. */
typedef struct {
  const void *data;
  int64_t stride;
  const int64_t *picks;
  int is_bfloat16;
} Source;

INLINE Source source_of(Matrix matrix) { return (Source){matrix.data, matrix.stride, matrix.picks}; }
INLINE int64_t bytes_of(Source source, int64_t count) { return count * (source.is_bfloat16 ? 2 : 4); }

INLINE const char *source_row(Source source, int64_t row) {
  return (const char *)source.data + bytes_of(source, source.stride * (source.picks ? source.picks[row] : row));
}

INLINE Source source_part(Source source, int64_t row, int64_t column) {
  source.data = (const char *)source.data + bytes_of(source, column + (source.picks ? 0 : row * source.stride));
  if (source.picks) source.picks += row;
  return source;
}

/* A source that is flipped has a row for each column of the factor. */
void pack_right(Panels, Source, int64_t depth, int64_t width, int is_flipped);

/* Gives rows of words, filled up with zeros to a multiple of PANEL. */
void pack_left(Matrix packed, Source, int64_t rows, int64_t depth, int is_flipped, Format);

/* Both write whole lines of PANEL words. Line j of row i is at data + i * row_step + j * line_step. */
typedef struct {
  float *data;
  int64_t row_step, line_step;
} Lines;

/* `rows` and `columns` count the source's elements. Pairs form along its `depth_axis`. */
void lay_out_avx512(Lines, Source, int64_t rows, int64_t columns, Format, int depth_axis, int transposes);

#endif
