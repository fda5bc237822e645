/* The mean and the variance of channels, from sums in float64: in float32, the mean's square would cancel the digits. */
#ifndef ORT_TRAINER_MOMENTS_H
#define ORT_TRAINER_MOMENTS_H

#include "products/tiles.h"

/* Each slot has `width` sums, and then as many sums of squares. Tasks that run at once add to different places. */
typedef struct {
  double *sums;
  int64_t slots, width;
} Moments;

/* All zeros, or without `sums` if memory is short. */
Moments new_moments(Call *, int64_t slots, int64_t width);

void add_moments(Moments, int64_t slot, int64_t column, Matrix rows, int64_t count, int64_t width);

/* Of `count` numbers for each group. The columns go through the channels in turn. The variance is the biased one. */
void finish_moments(Moments, int64_t channels, int64_t groups, int64_t count, float *mean, float *variance);

#endif
