/* Dropout masks from a counter: an element's draw depends only on its site's key and its position. */
#ifndef ORT_TRAINER_DROPOUT_H
#define ORT_TRAINER_DROPOUT_H

#include "kernel.h"

typedef struct {
  uint32_t low, high; /* the key */
  int32_t threshold;  /* the least draw that keeps an element */
  float scale;
} Dropout;

INLINE int read_dropout(const DrawsArgs *args, Dropout *dropout) {
  if (args->site < 0 || args->site >= args->noise_keys->size) return 0;
  const uint64_t key = ((const uint64_t *)args->noise_keys->data)[args->site];
  *dropout = (Dropout){(uint32_t)key, (uint32_t)(key >> 32), (int32_t)args->threshold, args->kept_scale};
  return 1;
}

/* Two draws of 16 bits, the low half first. `_runtime/noise.py` computes the same. */
INLINE uint32_t random_word(Dropout dropout, uint32_t position) {
  uint32_t x = position + dropout.low;
  x = (x ^ (x >> 16)) * 0x7FEB352Du ^ dropout.high;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

enum { DROPOUT_RUN = 256 };

/* Drops out up to DROPOUT_RUN elements, of which the first has this position among the site's. It may work in place. */
INLINE void drop_run(Dropout dropout, int64_t first, int64_t count, const float *x, float *y) {
  union {
    uint32_t words[DROPOUT_RUN / 2 + LANES];
    uint16_t draws[DROPOUT_RUN + 2 * LANES];
  } drawn;
  const uint32_t start = (uint32_t)(first / 2);
  for (uint32_t at = 0; 2 * at < count + first % 2; at += LANES)
    SIMD for (uint32_t i = 0; i < LANES; i++) drawn.words[(size_t)at + i] = random_word(dropout, start + at + i);
  const int64_t skipped = first % 2;
  SIMD for (int64_t i = 0; i < count; i++) y[i] = x[i] * (drawn.draws[skipped + i] < dropout.threshold ? 0 : dropout.scale);
}

#endif
