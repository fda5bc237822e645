/* Makes each position along an axis a weighted sum of a few others, as resizing does, and sends gradients back.
 *
 * `sources` has a row of positions for each new one. Without `weights`, those are all 1. */
#include "kernel.h"

typedef struct {
  const float *given, *weights;
  float *result;
  int64_t *sources;
  int64_t before, after, taps, tables, width; /* the tensors are [tables, before or after, width] */
} Resampling;

INLINE float weight_at(const Resampling *job, int64_t tap) { return job->weights ? job->weights[tap] : 1; }

VECTORIZED static void gather_tables(void *opaque, int64_t begin, int64_t end) {
  const Resampling job = *(Resampling *)opaque;
  for (int64_t table = begin; table < end; table++) {
    const float *x = job.given + table * job.before * job.width;
    float *y = job.result + table * job.after * job.width;
    if (job.width == 1 && job.taps == 1 && !job.weights) {
      for (int64_t at = 0; at < job.after; at++) y[at] = x[job.sources[at]];
      continue;
    }
    for (int64_t at = 0; at < job.after; at++, y += job.width) {
      const int64_t first = at * job.taps;
      if (job.width == 1) {
        float sum = 0;
        for (int64_t tap = first; tap < first + job.taps; tap++) sum += weight_at(&job, tap) * x[job.sources[tap]];
        *y = sum;
        continue;
      }
      for (int64_t tap = first; tap < first + job.taps; tap++) {
        const float *row = x + job.sources[tap] * job.width, weight = weight_at(&job, tap);
        if (tap == first) SIMD for (int64_t i = 0; i < job.width; i++) y[i] = weight * row[i];
        else SIMD for (int64_t i = 0; i < job.width; i++) y[i] += weight * row[i];
      }
    }
  }
}

VECTORIZED static void scatter_tables(void *opaque, int64_t begin, int64_t end) {
  const Resampling job = *(Resampling *)opaque;
  const int64_t size = job.before * job.width;
  memset(job.result + begin * size, 0, (size_t)((end - begin) * size) * sizeof(float));
  /* A sum into one place waits for the one before, so single elements take several tables in turn. */
  const int64_t together = job.width == 1 ? 8 : 1;
  for (int64_t table = begin; table < end; table += together) {
    const int64_t count = least(together, end - table);
    for (int64_t at = 0; at < job.after; at++)
      for (int64_t tap = at * job.taps; tap < (at + 1) * job.taps; tap++) {
        const float *grad = job.given + (table * job.after + at) * job.width, weight = weight_at(&job, tap);
        float *sums = job.result + table * size + job.sources[tap] * job.width;
        if (job.width == 1) for (int64_t i = 0; i < count; i++) sums[i * size] += weight * grad[i * job.after];
        else SIMD for (int64_t i = 0; i < job.width; i++) sums[i] += weight * grad[i];
      }
  }
}

/* `before` is the old length of the axis, or negative if that is the length in `given`. */
static const char *resample(Call *call, const Tensor *given, const TapsArgs *args, int64_t before) {
  const Tensor *sources = args->sources;
  const int is_gradient = before >= 0;
  if (args->axis < 0 || args->axis >= (int64_t)given->rank) return BAD_ATTRIBUTES;
  if (sources->rank < 1 || sources->rank > 2 || !is_absent_or(args->weights, sources->size)) return BAD_SHAPES;
  Resampling job = {given->data, optional(args->weights), .before = is_gradient ? before : given->dims[args->axis],
                    .after = sources->dims[0], .taps = sources->rank == 2 ? sources->dims[1] : 1, .tables = 1, .width = 1};
  if (!job.taps || (is_gradient && given->dims[args->axis] != job.after)) return BAD_SHAPES;
  if (!(job.sources = temporary(call, sources->size, sizeof(int64_t)))) return NO_MEMORY;
  for (int64_t tap = 0; tap < sources->size; tap++) {
    const int64_t source = ((const int64_t *)sources->data)[tap];
    if (source < -job.before || source >= job.before) return "an index is out of range";
    job.sources[tap] = source < 0 ? source + job.before : source;
  }
  Tensor result = *given;
  result.dims[args->axis] = is_gradient ? job.before : job.after;
  if (!(job.result = output_like(call, 0, &result))) return NO_MEMORY;
  for (int64_t axis = 0; axis < (int64_t)given->rank; axis++)
    if (axis != args->axis) *(axis < args->axis ? &job.tables : &job.width) *= given->dims[axis];
  const int64_t step = round_up(rows_per_task(job.width * (sources->size + job.before)), job.width == 1 ? 8 : 1);
  if (job.width && result.dims[args->axis]) for_ranges(call, job.tables, step, is_gradient ? scatter_tables : gather_tables, &job);
  return NULL;
}

const char *resample_kernel(Call *call, const ResampleArgs *args) { return resample(call, args->x, &args->taps, -1); }

const char *resample_grad_kernel(Call *call, const ResampleGradArgs *args) {
  if (args->length->size != 1 || *(const int64_t *)args->length->data < 0) return BAD_SHAPES;
  return resample(call, args->grad, &args->taps, *(const int64_t *)args->length->data);
}
