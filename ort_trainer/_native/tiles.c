/* Chooses the instruction set of the matrix product, and packs its operands. */
#include "tiles.h"

typedef struct {
  const float *left[STRIP], *start[STRIP];
  float *result[STRIP];
} Strip;

typedef void StripLoop(const Block *, const Strip *);

INLINE void store_edge(const Strip *strip, const float *sums, int stride, int rows, int64_t begin, int64_t end) {
  for (int row = 0; row < rows; row++, sums += stride)
    for (int64_t i = begin; i < end; i++) strip->result[row][i] = sums[i - begin] + (strip->start[row] ? strip->start[row][i] : 0);
}

/* Defining PORTABLE_FLOATS leaves only the portable form, with vectors of that size. Tests use it to run the loops of
 * processors that are not at hand. */
#if defined(__x86_64__) && !defined(PORTABLE_FLOATS)
#define HAS_X86_FORMS
/* With the intrinsic, GCC loads all factors first, which pushes sums out of the registers. */
#define ADD_PRODUCT(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f")))
#define FLOATS 16
#define VECTORS 4
#include "tile_loops.h"

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define FLOATS 8
#define VECTORS 2
#include "tile_loops.h"
#undef ADD_PRODUCT
#endif

#define NAMED(name) name##_portable
#define TARGET
#if defined(PORTABLE_FLOATS)
#define FLOATS PORTABLE_FLOATS
#define VECTORS 4
#define ADD_PRODUCT(sum, a, b) (sum += a * b)
#elif defined(__aarch64__)
#include <arm_neon.h>
#define FLOATS 4
#define VECTORS 4
#define ADD_PRODUCT(sum, a, b) (sum = (Vector)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b))
#else
#define FLOATS 4
#define VECTORS 2
#define ADD_PRODUCT(sum, a, b) (sum += a * b)
#endif
#include "tile_loops.h"

static StripLoop *const *loops = loops_portable;

#ifdef HAS_X86_FORMS
__attribute__((constructor)) static void choose_loops(void) {
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) loops = loops_avx512;
  else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) loops = loops_avx2;
}
#endif

void multiply(const Block *block) {
  for (int64_t first = 0, rows; first < block->rows; first += rows) {
    const int64_t rest = block->rows - first;
    rows = rest == STRIP + 1 || rest == STRIP + 2 ? 4 : least(STRIP, rest); /* one or two rows alone are slow */
    Strip strip;
    for (int row = 0; row < rows; row++) {
      strip.left[row] = row_of(block->left, first + row);
      strip.result[row] = row_of(block->result, first + row);
      strip.start[row] = block->start.data ? row_of(block->start, first + row) : NULL;
    }
    loops[rows - 1](block, &strip);
  }
}

VECTORIZED static void pack_rows(Panels panels, Matrix source, int64_t depth, int64_t width) {
  const int64_t whole = width / PANEL;
  for (int64_t k = 0; k < depth; k++) {
    const float *from = row_of(source, k), *ahead = row_of(source, least(k + 4, depth - 1));
    float *to = panels.data + k * PANEL;
    for (int64_t panel = 0; panel < whole; panel++, from += PANEL, to += panels.stride) {
      __builtin_prefetch(ahead + panel * PANEL);
      UNROLL for (int half = 0; half < 2; half++) ((Eight *)to)[half] = ((const Eight *)from)[half];
    }
    if (width % PANEL)
      for (int i = 0; i < PANEL; i++) to[i] = i < width % PANEL ? from[i] : 0;
  }
}

void pack(Panels panels, Matrix source, int64_t depth, int64_t width) { pack_rows(panels, source, depth, width); }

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

void pack_transposed(Panels panels, Matrix source, int64_t depth, int64_t width) {
  for (int64_t first = 0; first < width; first += PANEL) {
    float *panel = panels_from(panels, 0, first).data;
    if (width - first < PANEL) memset(panel, 0, (size_t)depth * PANEL * sizeof(float));
    transpose((Matrix){panel, PANEL}, part_of(source, first, 0), least(PANEL, width - first), depth);
  }
}
