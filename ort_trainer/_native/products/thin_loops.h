/* The dot products of thin_products.c for one instruction set. */

/* Takes each of the `few` rows times the first DOT_COLUMNS of the `many`. Where rows run out, the last is repeated. */
TARGET static void NAMED(find_dots)(float dots[][DOT_COLUMNS], Matrix small, int64_t few, Matrix large, int64_t many, int64_t depth) {
  enum { ROWS = FLOATS == 16 ? 4 : 2 };
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  const float *columns[DOT_COLUMNS], *next[DOT_COLUMNS], *rows[ROWS];
  UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
    columns[j] = row_of(large, least(j, many - 1));
    next[j] = row_of(large, least(DOT_COLUMNS + j, many - 1));
  }
  for (int64_t first = 0; first < few; first += ROWS) {
    Vector sums[ROWS][DOT_COLUMNS];
    UNROLL for (int i = 0; i < ROWS; i++) {
      rows[i] = row_of(small, least(first + i, few - 1));
      UNROLL for (int j = 0; j < DOT_COLUMNS; j++) sums[i][j] = (Vector){0};
    }
    int64_t k = 0;
    for (; k + FLOATS <= depth; k += FLOATS)
      UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
        const Vector x = *(const Vector *)(columns[j] + k);
        __builtin_prefetch(next[j] + k, 0, 2);
        UNROLL for (int i = 0; i < ROWS; i++) sums[i][j] += x * *(const Vector *)(rows[i] + k);
      }
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int j = 0; j < DOT_COLUMNS; j++) {
        const union { Vector whole; Four parts[FLOATS / 4]; } sum = {sums[i][j]};
        Four four = sum.parts[0];
        UNROLL for (int part = 1; part < FLOATS / 4; part++) four += sum.parts[part];
        dots[first + i][j] = (four[0] + four[2]) + (four[1] + four[3]);
      }
    for (; k < depth; k++)
      UNROLL for (int i = 0; i < ROWS; i++)
        UNROLL for (int j = 0; j < DOT_COLUMNS; j++) dots[first + i][j] += rows[i][k] * columns[j][k];
  }
}
