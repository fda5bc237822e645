/* Compares `multiply` with plain sums, for each way to read the left factor and to fill the panels, on random shapes.
 * Each buffer has its exact size, for AddressSanitizer. It prints whether AMX was used. */
#include <stdio.h>
#include <stdlib.h>

#include "products/amx.h"

enum { DENSE, SIDE_BY_SIDE, STEPPED, WAYS };

/* Whole numbers of 10 bits need rounding. Times those of 3 bits, their sums are exact in any order. */
static float *numbers(int64_t count, int range) {
  float *x = malloc((size_t)(count + !count) * sizeof *x);
  for (int64_t i = 0; i < count; i++) x[i] = (float)(rand() % range - range / 2);
  return x;
}

static Panels filled_panels(float *room, float *right, int64_t depth, int64_t width, int bfloat16, int way) {
  const Panels panels = panels_as(room, depth, way ? bfloat16 : 0);
  if (way == 2) pack_transposed(panels, (Matrix){right, depth}, depth, width);
  else pack(panels, (Matrix){right, width}, depth, width);
  return way ? panels : round_panels(panels, depth, width, bfloat16);
}

static int agrees(int64_t rows, int64_t depth, int64_t width, int bfloat16, int way) {
  const int packing = rand() % 3, left_is_long = rand() % 2, has_start = rand() % 2;
  const int64_t step = way == SIDE_BY_SIDE ? rows : way == STEPPED ? 2 : 1;
  const int64_t length = depth ? (depth - 1) * step + 1 : 0, stride = way == SIDE_BY_SIDE ? 1 : length;
  float *left = numbers((rows - 1) * stride + length, left_is_long ? 1024 : 8), *right = numbers(depth * width, left_is_long ? 8 : 1024);
  float *start = numbers(rows * width, 99), *result = numbers(rows * width, 99), *room = numbers(panels_size(depth, width), 99);
  for (int64_t i = 0; i < panels_size(depth, width); i++) room[i] = NAN;
  const Block block = {{left, stride}, filled_panels(room, right, depth, width, bfloat16, packing), {result, width},
                       {has_start ? start : NULL, width}, rows, depth, width, step, rand() % 2};
  multiply(&block);
  int is_right = 1;
  for (int64_t at = 0; at < rows * width; at++) {
    float sum = has_start ? start[at] : 0;
    for (int64_t k = 0; k < depth; k++) {
      const float a = left[at / width * stride + k * step], b = right[packing == 2 ? at % width * depth + k : k * width + at % width];
      sum += bfloat16 ? to_bfloat16(a) * to_bfloat16(b) : a * b;
    }
    is_right &= result[at] == (block.rounds_result ? to_bfloat16(sum) : sum);
  }
  free(left), free(right), free(start), free(result), free(room);
  return is_right;
}

int main(void) {
  for (int trial = 0; trial < 600; trial++) {
    const int64_t rows = 1 + rand() % 70, depth = rand() % (trial % 7 ? 70 : 1100), width = trial % 11 ? 1 + rand() % 100 : 80;
    if (agrees(rows, depth, width, trial % 4 > 0, trial % WAYS)) continue;
    printf("trial %d differs\n", trial);
    return 1;
  }
  puts(format_for(1) != PAIRS ? "no bfloat16" : amx_is_usable() ? "AMX" : "no AMX");
  return 0;
}
