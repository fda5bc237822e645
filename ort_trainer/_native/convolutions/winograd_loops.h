/* The transforms of winograd_tiles.c for one instruction set. Vectors lie along the channels, and `side` is a constant.
 *
 * Tiles of side 2 are interpolated at 0, 1, -1 and infinity, and those of side 4 at 0, A, -A, B, -B and infinity. Each
 * function of one axis reads and writes every `step`th vector. */

TARGET INLINE void NAMED(from_inputs)(int side, Vector *to, const Vector *from, int step) {
  const Vector d0 = from[0], d1 = from[step], d2 = from[2 * step], d3 = from[3 * step];
  if (side == 2) {
    to[0] = d0 - d2, to[step] = d2 + d1, to[2 * step] = d2 - d1, to[3 * step] = d3 - d1;
    return;
  }
  const Vector d4 = from[4 * step], d5 = from[5 * step];
  const Vector even_a = d4 - B * B * d2, odd_a = d3 - B * B * d1, even_b = d4 - A * A * d2, odd_b = d3 - A * A * d1;
  to[0] = A * A * B * B * d0 + (d4 - (A * A + B * B) * d2);
  to[step] = even_a + A * odd_a, to[2 * step] = even_a - A * odd_a;
  to[3 * step] = even_b + B * odd_b, to[4 * step] = even_b - B * odd_b;
  to[5 * step] = A * A * B * B * d1 + (d5 - (A * A + B * B) * d3);
}

TARGET INLINE void NAMED(to_outputs)(int side, Vector *to, const Vector *from, int step) {
  const Vector first = from[0], last = from[(side + 1) * step];
  const Vector even_a = from[step] + from[2 * step], odd_a = from[step] - from[2 * step];
  if (side == 2) {
    to[0] = first + even_a, to[step] = odd_a + last;
    return;
  }
  const Vector even_b = from[3 * step] + from[4 * step], odd_b = from[3 * step] - from[4 * step];
  to[0] = first + even_a + even_b;
  to[step] = A * odd_a + B * odd_b;
  to[2 * step] = A * A * even_a + B * B * even_b;
  to[3 * step] = A * A * A * odd_a + (B * B * B * odd_b + last);
}

/* The adjoint of to_outputs. */
TARGET INLINE void NAMED(from_outputs)(int side, Vector *to, const Vector *from, int step) {
  const Vector y0 = from[0], y1 = from[step];
  if (side == 2) {
    to[0] = y0, to[step] = y0 + y1, to[2 * step] = y0 - y1, to[3 * step] = y1;
    return;
  }
  const Vector y2 = from[2 * step], y3 = from[3 * step];
  const Vector even_a = y0 + A * A * y2, odd_a = y1 + A * A * y3, even_b = y0 + B * B * y2, odd_b = y1 + B * B * y3;
  to[0] = y0;
  to[step] = even_a + A * odd_a, to[2 * step] = even_a - A * odd_a;
  to[3 * step] = even_b + B * odd_b, to[4 * step] = even_b - B * odd_b;
  to[5 * step] = y3;
}

TARGET INLINE void NAMED(from_weights)(int side, Vector *to, const Vector *g) {
  const float a = side == 2 ? 1 : A, share_a = side == 2 ? 0.5f : SHARE_A;
  const Vector even_a = share_a * g[0] + share_a * a * a * g[2], even_b = SHARE_B * g[0] + SHARE_B * B * B * g[2];
  to[0] = (side == 2 ? 1 : SHARE_0) * g[0];
  to[1] = even_a + share_a * a * g[1], to[2] = even_a - share_a * a * g[1];
  if (side == 4) to[3] = even_b + SHARE_B * B * g[1], to[4] = even_b - SHARE_B * B * g[1];
  to[side + 1] = g[2];
}

/* The adjoint of from_weights. */
TARGET INLINE void NAMED(to_weights)(int side, Vector *to, const Vector *from, int step) {
  const Vector first = from[0], last = from[(side + 1) * step];
  const Vector even_a = from[step] + from[2 * step], odd_a = from[step] - from[2 * step];
  if (side == 2) {
    to[0] = first + 0.5f * even_a, to[step] = 0.5f * odd_a, to[2 * step] = 0.5f * even_a + last;
    return;
  }
  const Vector even_b = from[3 * step] + from[4 * step], odd_b = from[3 * step] - from[4 * step];
  to[0] = SHARE_0 * first + SHARE_A * even_a + SHARE_B * even_b;
  to[step] = SHARE_A * A * odd_a + SHARE_B * B * odd_b;
  to[2 * step] = SHARE_A * A * A * even_a + (SHARE_B * B * B * even_b + last);
}

TARGET INLINE void NAMED(step)(int kind, int side, Vector *to, const Vector *from, int step) {
  if (kind == FROM_INPUTS) NAMED(from_inputs)(side, to, from, step);
  else if (kind == FROM_OUTPUTS) NAMED(from_outputs)(side, to, from, step);
  else if (kind == TO_OUTPUTS) NAMED(to_outputs)(side, to, from, step);
  else NAMED(to_weights)(side, to, from, step);
}

TARGET INLINE void NAMED(transform_squares)(int kind, int side, Squares to, Squares from, int64_t count, int64_t width) {
  const int reads = kind == FROM_OUTPUTS ? side : side + 2, writes = kind == TO_OUTPUTS ? side : kind >= TO_WEIGHTS ? 3 : side + 2;
  for (int64_t index = 0; index < count; index++)
    for (int64_t channel = 0; channel < width; channel += FLOATS) {
      Vector square[POINTS * POINTS];
      const float *source = place_of(from, index, channel);
      UNROLL for (int row = 0; row < reads; row++, source += from.row) {
        UNROLL for (int i = 0; i < reads; i++) square[row * POINTS + i] = *(const Vector *)(source + i * from.column);
        NAMED(step)(kind, side, square + row * POINTS, square + row * POINTS, 1);
      }
      float *target = place_of(to, index, channel);
      UNROLL for (int column = 0; column < writes; column++, target += to.column) {
        NAMED(step)(kind, side, square + column, square + column, POINTS);
        UNROLL for (int i = 0; i < writes; i++) {
          Vector *place = (Vector *)(target + i * to.row);
          if (kind == ONTO_WEIGHTS) *place += square[i * POINTS + column];
          else *place = square[i * POINTS + column];
        }
      }
    }
}

TARGET static void NAMED(transform)(int kind, int side, const Squares *to, const Squares *from, int64_t count, int64_t width) {
#define CASE(kind)                                                              \
  case kind:                                                                    \
    if (side == 2) NAMED(transform_squares)(kind, 2, *to, *from, count, width); \
    else NAMED(transform_squares)(kind, 4, *to, *from, count, width);           \
    break;
  switch (kind) { CASE(FROM_INPUTS) CASE(FROM_OUTPUTS) CASE(TO_OUTPUTS) CASE(TO_WEIGHTS) CASE(ONTO_WEIGHTS) }
#undef CASE
}

TARGET INLINE void NAMED(transform_panel)(int side, const float *factors, Squares to, Squares from, int64_t size) {
  const float first = factors[0], second = factors[1], third = factors[2];
  for (int64_t at = 0; at < size; at += FLOATS) {
    Vector row[3], points[POINTS];
    UNROLL for (int i = 0; i < 3; i++) {
      const float *g = from.data + i * from.column + at;
      row[i] = first * *(const Vector *)g + second * *(const Vector *)(g + from.row) + third * *(const Vector *)(g + 2 * from.row);
    }
    NAMED(from_weights)(side, points, row);
    UNROLL for (int i = 0; i < side + 2; i++) *(Vector *)(to.data + i * to.column + at) = points[i];
  }
}

TARGET static void NAMED(transform_weights)(int side, int row, const Squares *to, const Squares *from, int64_t depth, int64_t width) {
  for (int64_t column = 0; column < width; column += PANEL) {
    Squares target = *to, source = *from;
    target.data = place_of(target, 0, column);
    source.data = place_of(source, 0, column);
    if (side == 2) NAMED(transform_panel)(2, WEIGHT_FACTORS_2[row], target, source, depth * PANEL);
    else NAMED(transform_panel)(4, WEIGHT_FACTORS_4[row], target, source, depth * PANEL);
  }
}
