/* Softmax and its logarithm along an axis that is not the last, such as the classes of an image's pixels. */
#include "kernel.h"

enum { RUN = 128 };

typedef struct {
  const float *x;
  float *y;
  int64_t length, width; /* the tensors are [any, length, width] */
  int takes_log;
} Columns;

VECTORIZED static void normalize_runs(void *opaque, int64_t begin, int64_t end) {
  const Columns job = *(Columns *)opaque;
  const int64_t runs = count_ranges(job.width, RUN), stride = job.width;
  for (int64_t run = begin; run < end; run++) {
    const int64_t column = run % runs * RUN, count = least(RUN, job.width - column);
    const float *x = job.x + run / runs * job.length * stride + column;
    float *y = job.y + (x - job.x), peaks[RUN], factors[RUN];
    double sums[RUN];
    for (int64_t i = 0; i < count; i++) peaks[i] = -INFINITY, sums[i] = 0;
    for (int64_t row = 0; row < job.length; row++)
      SIMD for (int64_t i = 0; i < count; i++) peaks[i] = larger(x[row * stride + i], peaks[i]);
    for (int64_t row = 0; row < job.length; row++)
      SIMD for (int64_t i = 0; i < count; i++) sums[i] += y[row * stride + i] = exp_of_negative(x[row * stride + i] - peaks[i]);
    for (int64_t i = 0; i < count; i++) factors[i] = job.takes_log ? logf((float)sums[i]) : 1 / (float)sums[i];
    for (int64_t row = 0; row < job.length; row++) {
      if (job.takes_log) SIMD for (int64_t i = 0; i < count; i++) y[row * stride + i] = (x[row * stride + i] - peaks[i]) - factors[i];
      else SIMD for (int64_t i = 0; i < count; i++) y[row * stride + i] *= factors[i];
    }
  }
}

const char *axis_softmax_kernel(Call *call, const AxisSoftmaxArgs *args) {
  const Tensor *x = args->x;
  if (args->axis < 0 || args->axis >= (int64_t)x->rank) return BAD_ATTRIBUTES;
  Columns job = {x->data, output_like(call, AXIS_SOFTMAX_Y, x), x->dims[args->axis], 1, args->takes_log != 0};
  if (!job.y) return NO_MEMORY;
  if (!x->size) return NULL;
  for (size_t axis = (size_t)args->axis + 1; axis < x->rank; axis++) job.width *= x->dims[axis];
  const int64_t runs = x->size / (job.length * job.width) * count_ranges(job.width, RUN);
  for_ranges(call, runs, rows_per_task(job.length * least(RUN, job.width)), normalize_runs, &job);
  return NULL;
}
