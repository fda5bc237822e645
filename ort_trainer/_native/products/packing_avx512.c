/* Packing with AVX-512. In every format a line is 16 words, so only the way to read one differs. */
#include "products/packing.h"
#include "processor.h"

#ifdef HAS_X86_FORMS
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw")))
#define UNROLL_LINE _Pragma("GCC unroll 16")

typedef enum { SINGLY, PAIRS_IN_A_ROW, PAIRS_OF_ROWS } Reading;

INLINE uint32_t first_bits(int64_t count) { return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1; }

TARGET INLINE __m512 load_floats(const char *from, int64_t count) {
  return count >= PANEL ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps((__mmask16)first_bits(count), from);
}

TARGET INLINE __m512i load_widened(const char *from, int64_t count) {
  if (count >= PANEL) return _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
  return _mm512_cvtepu16_epi32(_mm512_castsi512_si256(_mm512_maskz_loadu_epi16(first_bits(count), from)));
}

TARGET INLINE __m512i narrow(__m512 first, __m512 second) {
  __m512i halves = _mm512_setzero_si512();
#ifdef HAS_BFLOAT16_FORMS
  __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first), "v"(second));
#endif
  return halves;
}

/* Reads a line of words from `row` on, where `count` elements are left. `next_row` may be NULL, for zeros. */
TARGET INLINE __m512 read_line(const char *row, const char *next_row, int64_t count, Reading reading, int is_bfloat16) {
  static const uint16_t in_turn[2 * PANEL] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                              8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  if (reading == SINGLY) return is_bfloat16 ? (__m512)_mm512_slli_epi32(load_widened(row, count), 16) : load_floats(row, count);
  if (reading == PAIRS_IN_A_ROW) {
    if (!is_bfloat16) return (__m512)narrow(load_floats(row, count), load_floats(row + LINE_BYTES, count - PANEL));
    return count >= 2 * PANEL ? _mm512_loadu_ps(row) : (__m512)_mm512_maskz_loadu_epi16(first_bits(count), row);
  }
  if (is_bfloat16) {
    const __m512i second = next_row ? load_widened(next_row, count) : _mm512_setzero_si512();
    return (__m512)_mm512_or_si512(load_widened(row, count), _mm512_slli_epi32(second, 16));
  }
  const __m512i halves = narrow(load_floats(row, count), next_row ? load_floats(next_row, count) : _mm512_setzero_ps());
  return (__m512)_mm512_permutexvar_epi16(_mm512_loadu_si512(in_turn), halves);
}

TARGET INLINE void transpose_square(__m512 *lines) {
  __m512 mixed[PANEL];
  UNROLL for (int i = 0; i < PANEL; i += 2) {
    mixed[i] = _mm512_unpacklo_ps(lines[i], lines[i + 1]);
    mixed[i + 1] = _mm512_unpackhi_ps(lines[i], lines[i + 1]);
  }
  UNROLL for (int i = 0; i < PANEL / 2; i++) {
    const int from = i / 2 * 4 + i % 2;
    lines[2 * i] = _mm512_shuffle_ps(mixed[from], mixed[from + 2], 0x44);
    lines[2 * i + 1] = _mm512_shuffle_ps(mixed[from], mixed[from + 2], 0xee);
  }
  UNROLL for (int i = 0; i < PANEL / 2; i++) {
    const int from = i / 4 * 8 + i % 4;
    mixed[from] = _mm512_shuffle_f32x4(lines[from], lines[from + 4], 0x88);
    mixed[from + 4] = _mm512_shuffle_f32x4(lines[from], lines[from + 4], 0xdd);
  }
  UNROLL for (int i = 0; i < PANEL / 2; i++) {
    lines[i] = _mm512_shuffle_f32x4(mixed[i], mixed[i + 8], 0x88);
    lines[i + 8] = _mm512_shuffle_f32x4(mixed[i], mixed[i + 8], 0xdd);
  }
}

INLINE int64_t rows_in_word(Reading reading) { return reading == PAIRS_OF_ROWS ? 2 : 1; }
INLINE int64_t columns_in_line(Reading reading) { return reading == PAIRS_IN_A_ROW ? 2 * PANEL : PANEL; }
INLINE const char *moved(const char *row, int64_t bytes) { return row ? row + bytes : NULL; }

TARGET INLINE void copy_lines(Lines target, Source source, int64_t rows, int64_t columns, Reading reading) {
  const int64_t span = columns_in_line(reading);
  for (int64_t row = 0; row < rows; row += rows_in_word(reading), target.data += target.row_step) {
    const char *from = source_row(source, row), *next = row + 1 < rows ? source_row(source, row + 1) : NULL;
    float *to = target.data;
    int64_t at = 0;
    for (; at + span <= columns; at += span, to += target.line_step)
      _mm512_storeu_ps(to, read_line(from + bytes_of(source, at), moved(next, bytes_of(source, at)), span, reading, source.is_bfloat16));
    if (at < columns)
      _mm512_storeu_ps(to, read_line(from + bytes_of(source, at), moved(next, bytes_of(source, at)), columns - at, reading, source.is_bfloat16));
  }
}

TARGET INLINE void transpose_lines(Lines target, Source source, int64_t rows, int64_t columns, Reading reading) {
  const int64_t span = columns_in_line(reading), apart = rows_in_word(reading);
  for (int64_t first = 0; first < rows; first += apart * PANEL, target.data += target.line_step) {
    const char *from[2 * PANEL + 1] = {NULL};
    for (int64_t i = 0; i < least(apart * PANEL, rows - first); i++) from[i] = source_row(source, first + i);
    float *to = target.data;
    int64_t at = 0;
    __m512 lines[PANEL];
    for (; first + apart * PANEL <= rows && at + span <= columns; at += span) {
      const int64_t offset = bytes_of(source, at);
      UNROLL_LINE for (int i = 0; i < PANEL; i++)
        lines[i] = read_line(from[apart * i] + offset, from[apart * i + apart - 1] + offset, span, reading, source.is_bfloat16);
      transpose_square(lines);
      UNROLL_LINE for (int i = 0; i < PANEL; i++, to += target.row_step) _mm512_storeu_ps(to, lines[i]);
    }
    for (; at < columns; at += span) {
      const int64_t offset = bytes_of(source, at), count = least(span, columns - at);
      __m512 edge[PANEL];
      _Pragma("GCC unroll 1") for (int i = 0; i < PANEL; i++) {
        const char *row = moved(from[apart * i], offset), *next = moved(from[apart * i + 1], offset);
        edge[i] = row ? read_line(row, next, count, reading, source.is_bfloat16) : _mm512_setzero_ps();
      }
      transpose_square(edge);
      for (int64_t i = 0; i < count_ranges(count, span / PANEL); i++, to += target.row_step) _mm512_storeu_ps(to, edge[i]);
    }
  }
}

TARGET INLINE void lay_out_as(Lines target, Source source, int64_t rows, int64_t columns, Reading reading, int transposes) {
  const Source floats = {source.data, source.stride, source.picks, 0}, halves = {source.data, source.stride, source.picks, 1};
  if (transposes && source.is_bfloat16) transpose_lines(target, halves, rows, columns, reading);
  else if (transposes) transpose_lines(target, floats, rows, columns, reading);
  else if (source.is_bfloat16) copy_lines(target, halves, rows, columns, reading);
  else copy_lines(target, floats, rows, columns, reading);
}

TARGET void lay_out_avx512(Lines target, Source source, int64_t rows, int64_t columns, Format format, int depth_axis, int transposes) {
  if (format != PAIRS) lay_out_as(target, source, rows, columns, SINGLY, transposes);
  else if (depth_axis) lay_out_as(target, source, rows, columns, PAIRS_IN_A_ROW, transposes);
  else lay_out_as(target, source, rows, columns, PAIRS_OF_ROWS, transposes);
}
#endif
