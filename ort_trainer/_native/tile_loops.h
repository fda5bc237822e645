/* `multiply` for one instruction set. tiles.c includes this once for each, with these defined:
 * NAMED(name), TARGET, FLOATS in a vector, the most VECTORS across a tile, and ADD_PRODUCT(sum, a, b) for vectors. */

#define Vector NAMED(Vector)
typedef float Vector __attribute__((vector_size(4 * FLOATS), aligned(4), may_alias));

/* With the last three constant, all sums stay in registers. */
TARGET INLINE void NAMED(tile)(const Block *block, const Strip *strip, int64_t column, int rows, int vectors, int has_table) {
  Vector sums[STRIP][VECTORS];
  const float *left[STRIP], *right = block->right.data + column / PANEL * block->right.stride + column % PANEL;
  const int64_t *columns = block->columns, stride = block->right.stride, step = block->step, depth = block->depth;
  UNROLL for (int row = 0; row < rows; row++) {
    left[row] = strip->left[row];
    __builtin_prefetch(strip->result[row] + column, 1);
    UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = (Vector){0};
  }
  _Pragma("GCC unroll 2") for (int64_t k = 0, next = 0; k < depth; k++, next += step, right += PANEL) {
    const int64_t at = has_table ? columns[k] : next;
    Vector factors[VECTORS];
    UNROLL for (int v = 0; v < vectors; v++)
      factors[v] = *(const Vector *)(right + v * FLOATS / PANEL * stride + v * FLOATS % PANEL);
    UNROLL for (int row = 0; row < rows; row++) {
      const Vector repeated = left[row][at] - (Vector){0};
      UNROLL for (int v = 0; v < vectors; v++) {
        Vector sum = sums[row][v];
        ADD_PRODUCT(sum, repeated, factors[v]);
        sums[row][v] = sum;
      }
    }
  }
  if (column + vectors * FLOATS <= block->width) {
    UNROLL for (int row = 0; row < rows; row++) {
      Vector *result = (Vector *)(strip->result[row] + column);
      const float *start = strip->start[row];
      if (start) UNROLL for (int v = 0; v < vectors; v++) sums[row][v] += ((const Vector *)(start + column))[v];
      UNROLL for (int v = 0; v < vectors; v++) result[v] = sums[row][v];
    }
    return;
  }
  float spilled[STRIP * VECTORS * FLOATS];
  UNROLL for (int row = 0; row < rows; row++)
    UNROLL for (int v = 0; v < vectors; v++) ((Vector *)spilled)[row * VECTORS + v] = sums[row][v];
  store_edge(strip, spilled, VECTORS * FLOATS, rows, column, block->width);
}

TARGET INLINE void NAMED(strip)(const Block *block, const Strip *strip, int rows, int has_table) {
  int64_t column = 0;
  for (; block->width - column > (VECTORS - 1) * FLOATS; column += VECTORS * FLOATS)
    NAMED(tile)(block, strip, column, rows, VECTORS, has_table);
  const int64_t rest = block->width - column;
  if (VECTORS > 3 && rest > 2 * FLOATS) NAMED(tile)(block, strip, column, rows, least(3, VECTORS), has_table);
  else if (VECTORS > 2 && rest > FLOATS) NAMED(tile)(block, strip, column, rows, 2, has_table);
  else if (rest > 0) NAMED(tile)(block, strip, column, rows, 1, has_table);
}

#define STRIP_OF(rows)                                                                                    \
  TARGET __attribute__((noinline)) static void NAMED(strip_##rows)(const Block *block, const Strip *strip) { \
    if (block->columns) NAMED(strip)(block, strip, rows, 1);                                              \
    else NAMED(strip)(block, strip, rows, 0);                                                             \
  }
STRIP_OF(1) STRIP_OF(2) STRIP_OF(3) STRIP_OF(4) STRIP_OF(5) STRIP_OF(6)

static StripLoop *const NAMED(loops)[STRIP] = {NAMED(strip_1), NAMED(strip_2), NAMED(strip_3),
                                               NAMED(strip_4), NAMED(strip_5), NAMED(strip_6)};

#undef STRIP_OF
#undef Vector
#undef NAMED
#undef TARGET
#undef FLOATS
#undef VECTORS
