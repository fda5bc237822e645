/* Lays out the factors of a matrix product: the portable loops, and the ways in. */
#include "products/packing.h"

#include "processor.h"

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int32_t Order __attribute__((vector_size(32)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Order){__VA_ARGS__})
#endif

INLINE void transpose_square(Matrix target, const float *const *from, int64_t row, int64_t column) {
  Eight pairs[8], fours[8];
  UNROLL for (int i = 0; i < 8; i += 2) {
    const Eight a = *(const Eight *)(from[i] + column), b = *(const Eight *)(from[i + 1] + column);
    pairs[i] = SHUFFLE(a, b, 0, 8, 1, 9, 4, 12, 5, 13);
    pairs[i + 1] = SHUFFLE(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
  }
  UNROLL for (int i = 0; i < 4; i++) {
    const Eight a = pairs[i / 2 * 4 + i % 2], b = pairs[i / 2 * 4 + i % 2 + 2];
    fours[2 * i] = SHUFFLE(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
    fours[2 * i + 1] = SHUFFLE(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
  }
  float *to = target.data + column * target.stride + row;
  UNROLL for (int i = 0; i < 4; i++) {
    *(Eight *)(to + i * target.stride) = SHUFFLE(fours[i], fours[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    *(Eight *)(to + (i + 4) * target.stride) = SHUFFLE(fours[i], fours[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

VECTORIZED static void transpose_squares(Matrix target, Matrix source, int64_t rows, int64_t columns) {
  /* The last square of a side overlaps the one before. */
  for (int64_t next_row = 0; next_row < rows; next_row += 8) {
    const int64_t row = least(next_row, rows - 8);
    const float *from[8];
    UNROLL for (int i = 0; i < 8; i++) from[i] = row_of(source, row + i);
    for (int64_t column = 0; column < columns; column += 8) transpose_square(target, from, row, least(column, columns - 8));
  }
}

void transpose(Matrix target, Matrix source, int64_t rows, int64_t columns) {
  if (rows >= 8 && columns >= 8 && !target.picks) {
    transpose_squares(target, source, rows, columns);
    return;
  }
  for (int64_t row = 0; row < rows; row++)
    for (int64_t column = 0; column < columns; column++) row_of(target, column)[row] = row_of(source, row)[column];
}

INLINE float element_of(const void *row, int64_t at, int is_bfloat16) {
  if (!is_bfloat16) return ((const float *)row)[at];
  const union { uint32_t bits; float number; } word = {(uint32_t)((const uint16_t *)row)[at] << 16};
  return word.number;
}

INLINE void fill_line(float *restrict line, const void *row, int64_t at, int64_t count, int is_bfloat16, int rounds) {
  for (int64_t i = 0; i < count; i++) {
    const float x = element_of(row, at + i, is_bfloat16);
    line[i] = rounds ? to_bfloat16(x) : x;
  }
  for (int64_t i = count; i < PANEL; i++) line[i] = 0;
}

INLINE void copy_lines_as(Lines target, Source source, int64_t rows, int64_t columns, int is_bfloat16, int rounds) {
  for (int64_t row = 0; row < rows; row++) {
    const char *from = source_row(source, row), *ahead = source_row(source, least(row + 4, rows - 1));
    float *to = target.data + row * target.row_step;
    int64_t at = 0;
    for (; at + PANEL <= columns; at += PANEL, to += target.line_step) {
      __builtin_prefetch(ahead + at * (is_bfloat16 ? 2 : 4));
      fill_line(to, from, at, PANEL, is_bfloat16, rounds);
    }
    if (at < columns) fill_line(to, from, at, columns - at, is_bfloat16, rounds);
  }
}

VECTORIZED static void copy_lines(Lines target, Source source, int64_t rows, int64_t columns, Format format) {
  if (source.is_bfloat16) copy_lines_as(target, source, rows, columns, 1, 0);
  else if (format == ROUNDED) copy_lines_as(target, source, rows, columns, 0, 1);
  else copy_lines_as(target, source, rows, columns, 0, 0);
}

static void transpose_lines(Lines target, Source source, int64_t rows, int64_t columns, Format format) {
  enum { STAGED = 8 * PANEL };
  float staged[PANEL * STAGED];
  for (int64_t row = 0; row < rows; row += PANEL) {
    const int64_t count = least(PANEL, rows - row);
    const Matrix to = {target.data + row / PANEL * target.line_step, target.row_step};
    for (int64_t at = 0; count < PANEL && at < columns; at++) memset(row_of(to, at), 0, PANEL * sizeof(float));
    if (format == FLOAT32 && !source.is_bfloat16) {
      transpose(to, part_of((Matrix){(float *)source.data, source.stride, source.picks}, row, 0), count, columns);
      continue;
    }
    for (int64_t at = 0; at < columns; at += STAGED) {
      copy_lines((Lines){staged, STAGED, PANEL}, source_part(source, row, at), count, least(STAGED, columns - at), format);
      transpose(part_of(to, at, 0), (Matrix){staged, STAGED}, count, least(STAGED, columns - at));
    }
  }
}

static void lay_out(Lines target, Source source, int64_t rows, int64_t columns, Format format, int depth_axis, int transposes) {
#ifdef HAS_X86_FORMS
  if (processor.has_avx512 && format != ROUNDED) {
    lay_out_avx512(target, source, rows, columns, format, depth_axis, transposes);
    return;
  }
#endif
  (transposes ? transpose_lines : copy_lines)(target, source, rows, columns, format);
}

void pack_right(Panels panels, Source source, int64_t depth, int64_t width, int is_flipped) {
  const Lines target = {panels.data, PANEL, panels.stride};
  if (is_flipped) lay_out(target, source, width, depth, panels.format, 1, 1);
  else lay_out(target, source, depth, width, panels.format, 0, 0);
}

void pack_left(Matrix packed, Source source, int64_t rows, int64_t depth, int is_flipped, Format format) {
  const Lines target = {packed.data, packed.stride, PANEL};
  if (is_flipped) lay_out(target, source, depth, rows, format, 0, 1);
  else lay_out(target, source, rows, depth, format, 1, 0);
}

void pack(Panels panels, Matrix source, int64_t depth, int64_t width) { pack_right(panels, source_of(source), depth, width, 0); }

void pack_transposed(Panels panels, Matrix source, int64_t depth, int64_t width) {
  pack_right(panels, source_of(source), depth, width, 1);
}

VECTORIZED static void round_each(Matrix matrix, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; row++) {
    float *x = row_of(matrix, row);
    SIMD for (int64_t i = 0; i < width; i++) x[i] = to_bfloat16(x[i]);
  }
}

void round_rows(Matrix matrix, int64_t rows, int64_t width) { round_each(matrix, rows, width); }

Panels round_panels(Panels panels, int64_t depth, int64_t width, int bfloat16) {
  panels.format = format_for(bfloat16);
  for (int64_t column = 0; bfloat16 && column < width; column += PANEL) {
    const Panels panel = panels_from(panels, 0, column);
    if (panels.format == ROUNDED) round_rows((Matrix){panel.data}, 1, depth * PANEL);
    else pack(panel, (Matrix){panel.data, PANEL}, depth, PANEL); /* each line is written after it has been read */
  }
  return panels;
}
