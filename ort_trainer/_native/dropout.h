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

enum { FACTORS_SPARE = 2 * LANES };

/* The factors of `count` elements from `first` on, somewhere in `room`, which has FACTORS_SPARE floats to spare. */
INLINE const float *draw_factors(Dropout dropout, int64_t first, int64_t count, float *room) {
  const int64_t words = round_up(count_ranges(count + first % 2, 2), LANES / 2);
  const uint32_t start = (uint32_t)(first / 2);
  _Pragma("omp simd simdlen(8)") for (int32_t i = 0; i < (int32_t)words; i++) {
    const uint32_t word = random_word(dropout, start + (uint32_t)i);
    room[2 * (int64_t)i] = (int32_t)(word & 0xFFFF) < dropout.threshold ? 0 : dropout.scale;
    room[2 * (int64_t)i + 1] = (int32_t)(word >> 16) < dropout.threshold ? 0 : dropout.scale;
  }
  return room + first % 2;
}

#endif
