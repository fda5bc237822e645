/* Shares out the gradient of a convolution's weight. A task sums one block of it over one share of the positions. */
#ifndef ORT_TRAINER_WEIGHT_SUMS_H
#define ORT_TRAINER_WEIGHT_SUMS_H

#include "convolutions/patches.h"

typedef struct {
  const Pass *pass;
  int64_t block_reads, block_writes;
  int64_t shares, tasks; /* set by plan_weight_sums, as is the rest */
  float *others;         /* the sums of all shares but the first */
} WeightSums;

/* The ranges count all groups' channels. `result` has a row for each output, from the block's first input on. */
typedef struct {
  int64_t share;
  Range reads, writes;
  Matrix result;
} WeightBlock;

/* May make the blocks smaller. Returns 0 if memory is short. */
int plan_weight_sums(Call *, WeightSums *, int64_t positions);
WeightBlock weight_block(const WeightSums *, int64_t task);

/* From sums that have a row for each of so many outputs, with `tap_stride` between the inputs of two taps. */
void store_weight_sums(const Pass *, Matrix result, Matrix sums, int64_t outputs, int64_t inputs, int64_t tap_stride);

void add_weight_shares(Call *, WeightSums *);

#endif
