/* An Expand of the last axes alone, as in the gradient of a mean. The runtime's makes several calls for each run. */
#include "kernel.h"

typedef struct {
  const float *x;
  float *result;
  int64_t times;
} Repetition;

VECTORIZED static void fill_runs(void *opaque, int64_t begin, int64_t end) {
  const Repetition job = *(Repetition *)opaque;
  for (int64_t run = begin / job.times; run * job.times < end; run++) {
    const int64_t start = greatest(run * job.times, begin), stop = least((run + 1) * job.times, end);
    const float value = job.x[run];
    if (stop - start < LANES) {
      for (int64_t at = start; at < stop; at++) job.result[at] = value;
      continue;
    }
    for (int64_t at = start; at < stop; at += LANES) {
      float *vector = job.result + least(at, stop - LANES); /* the last overlaps the one before */
      SIMD for (int lane = 0; lane < LANES; lane++) vector[lane] = value;
    }
  }
}

const char *repeat_kernel(Call *call, const RepeatArgs *args) {
  const int64_t *wanted = args->shape->data;
  Tensor result = *args->x;
  if (args->shape->size != (int64_t)result.rank) return BAD_SHAPES;
  Repetition job = {args->x->data, NULL, 1};
  for (size_t axis = 0; axis < result.rank; axis++) {
    if (wanted[axis] < 0 || (result.dims[axis] != 1 && (job.times != 1 || (wanted[axis] != 1 && wanted[axis] != result.dims[axis]))))
      return BAD_SHAPES;
    if (result.dims[axis] == 1) job.times *= result.dims[axis] = wanted[axis];
  }
  if (!(job.result = output_like(call, REPEAT_Y, &result))) return NO_MEMORY;
  for_ranges(call, args->x->size * job.times, 4 * TASK_ELEMENTS, fill_runs, &job);
  return NULL;
}
