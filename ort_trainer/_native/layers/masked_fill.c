/* Fills a tensor with one value wherever a broadcast mask says so, in one pass. The runtime's Where takes three. */
#include "kernel.h"

typedef struct {
  const Tensor *x, *mask;
  float *result, fill;
  uint8_t kept; /* the mask's value where x stays */
} Fill;

static int64_t mask_size(const Fill *job, size_t axis) {
  const size_t missing = job->x->rank - job->mask->rank;
  return axis < missing ? 1 : job->mask->dims[axis - missing];
}

VECTORIZED static void fill_rows(void *opaque, int64_t begin, int64_t end) {
  const Fill job = *(Fill *)opaque;
  const size_t last = job.x->rank - 1;
  const int64_t width = job.x->dims[last], mask_width = mask_size(&job, last);
  for (int64_t row = begin; row < end; row++) {
    const uint8_t *mask = job.mask->data;
    int64_t rest = row, stride = mask_width;
    for (size_t axis = last; axis-- > 0; stride *= mask_size(&job, axis)) {
      if (mask_size(&job, axis) > 1) mask += rest % job.x->dims[axis] * stride;
      rest /= job.x->dims[axis];
    }
    const float *x = (const float *)job.x->data + row * width;
    float *result = job.result + row * width;
    if (mask_width > 1) {
      _Pragma("omp simd simdlen(16)") for (int64_t i = 0; i < width; i++) {
        const float value = x[i];
        result[i] = mask[i] == job.kept ? value : job.fill;
      }
    } else if (*mask == job.kept) {
      memcpy(result, x, (size_t)width * sizeof(float));
    } else {
      for (int64_t i = 0; i < width; i++) result[i] = job.fill;
    }
  }
}

const char *masked_fill_kernel(Call *call, const MaskedFillArgs *args) {
  const Tensor *x = args->x, *mask = args->mask, *fill = args->fill;
  if (!x->rank || mask->rank > x->rank || fill->size != 1) return BAD_SHAPES;
  Fill job = {x, mask, output_like(call, MASKED_FILL_Y, x), *(float *)fill->data, args->keep_where != 0};
  for (size_t axis = 0; axis < x->rank; axis++)
    if (mask_size(&job, axis) != 1 && mask_size(&job, axis) != x->dims[axis]) return BAD_SHAPES;
  if (!job.result) return NO_MEMORY;
  const int64_t width = x->dims[x->rank - 1];
  if (x->size) for_ranges(call, x->size / width, rows_per_task(width), fill_rows, &job);
  return NULL;
}
