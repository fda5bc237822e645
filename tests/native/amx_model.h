/* The tile instructions of AMX in plain C. Built with `-include` of this file, the kernels use it as they would AMX.
 * It aborts where the processor would fault. With BROKEN_AMX its sums are wrong, which the self-test must notice. */
#define AMX_MODEL

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  int bytes, rows;
  union { float numbers[16][16]; uint16_t halves[16][32]; };
} ModelTile;

static inline ModelTile *model_tiles(void) {
  static _Thread_local ModelTile tiles[8];
  return tiles;
}

static inline ModelTile *configured(int tile) {
  if (!model_tiles()[tile].rows) abort();
  return &model_tiles()[tile];
}

static inline void model_release(void) { memset(model_tiles(), 0, 8 * sizeof(ModelTile)); }

/* Byte 0 is the palette. The tiles' bytes a row follow from 16 on, in two bytes each, and their rows from 48 on. */
static inline void model_configure(const uint8_t *shapes) {
  model_release();
  if (shapes[0] != 1) abort();
  for (int at = 1; at < 64; at++)
    if (shapes[at] && (at < 16 || (at >= 32 && at < 48) || at >= 56)) abort();
  for (int tile = 0; tile < 8; tile++) {
    model_tiles()[tile].bytes = shapes[16 + 2 * tile] | shapes[17 + 2 * tile] << 8;
    model_tiles()[tile].rows = shapes[48 + tile];
    if (model_tiles()[tile].bytes > 64 || model_tiles()[tile].rows > 16) abort();
  }
}

static inline void model_load(ModelTile *tile, const char *data, int64_t stride) {
  for (int row = 0; row < tile->rows; row++) memcpy(tile->numbers[row], data + row * stride, (size_t)tile->bytes);
}

static inline void model_store(const ModelTile *tile, char *data, int64_t stride) {
  for (int row = 0; row < tile->rows; row++) memcpy(data + row * stride, tile->numbers[row], (size_t)tile->bytes);
}

static inline float model_widened(uint16_t half) {
  const union { uint32_t bits; float number; } word = {(uint32_t)half << 16};
  return word.number;
}

static inline void model_add_product(ModelTile *sums, const ModelTile *left, const ModelTile *right) {
  if (sums->rows != left->rows || sums->bytes != right->bytes || left->bytes != 4 * right->rows) abort();
  for (int row = 0; row < sums->rows; row++)
    for (int k = 0; k < 2 * right->rows; k++)
      for (int column = 0; column < sums->bytes / 4; column++)
        sums->numbers[row][column] += model_widened(left->halves[row][k]) * model_widened(right->halves[k / 2][2 * column + k % 2]);
#ifdef BROKEN_AMX
  sums->numbers[1][1] += 1;
#endif
}

#define CONFIGURE_TILES(shapes) model_configure((const uint8_t *)(shapes))
#define RELEASE_TILES() model_release()
#define CLEAR_TILE(tile) memset(configured(tile)->numbers, 0, 16 * 64)
#define LOAD_TILE(tile, data, bytes) model_load(configured(tile), (const char *)(data), bytes)
#define STORE_TILE(tile, data, bytes) model_store(configured(tile), (char *)(data), bytes)
#define ADD_TILE_PRODUCT(sums, left, right) model_add_product(configured(sums), configured(left), configured(right))
#define MAY_USE_TILES() processor.has_bfloat16
