/* Sums along the rows that normalization reads. */
#ifndef ORT_TRAINER_ROW_SUMS_H
#define ORT_TRAINER_ROW_SUMS_H

#include "kernel.h"

/* Like SUM, but in four vectors of running sums, since each addition has to wait for the last to the same vector. */
#define ROW_SUM(result, i, count, term)                                                      \
  do {                                                                                       \
    float first_[LANES] = {0}, second_[LANES] = {0}, third_[LANES] = {0}, fourth_[LANES] = {0}; \
    int64_t done_ = 0;                                                                       \
    for (; done_ + 4 * LANES <= (count); done_ += 4 * LANES) {                               \
      ADD_VECTOR(first_, done_, i, term);                                                    \
      ADD_VECTOR(second_, done_ + LANES, i, term);                                           \
      ADD_VECTOR(third_, done_ + 2 * LANES, i, term);                                        \
      ADD_VECTOR(fourth_, done_ + 3 * LANES, i, term);                                       \
    }                                                                                        \
    for (; done_ + LANES <= (count); done_ += LANES) ADD_VECTOR(first_, done_, i, term);     \
    SUM(result, at_, LANES, (first_[at_] + second_[at_]) + (third_[at_] + fourth_[at_]));    \
    for (int64_t i = done_; i < (count); i++) (result) += (term);                            \
  } while (0)

#define ADD_VECTOR(sums, start, i, term)            \
  SIMD for (int lane_ = 0; lane_ < LANES; lane_++) { \
    const int64_t i = (start) + lane_;              \
    (sums)[lane_] += (term);                        \
  }

#endif
