/* Batch normalization in training mode and its gradient, a channel at a time while it is in cache. */
#include "kernel.h"

typedef struct {
  const float *x, *scale, *bias, *grad;
  float *mean, *variance, *result, *grad_scale, *grad_bias;
  int64_t batch, channels, plane;
  float epsilon;
  Epilogue epilogue;
} Norm;

/* The offset of each of a channel's planes. */
#define FOR_PLANES(norm, channel, at)                                                             \
  for (int64_t sample_ = 0, at = (channel) * (norm).plane; sample_ < (norm).batch; sample_++, \
               at += (norm).channels * (norm).plane)

static int read_sizes(Norm *norm, const Tensor *x, const Tensor *scale, float epsilon) {
  if (x->rank < 2) return 0;
  *norm = (Norm){.x = x->data, .scale = scale->data, .batch = x->dims[0], .channels = x->dims[1], .plane = 1, .epsilon = epsilon};
  for (size_t axis = 2; axis < x->rank; axis++) norm->plane *= x->dims[axis];
  return scale->size == norm->channels;
}

VECTORIZED static void normalize_channels(void *opaque, int64_t begin, int64_t end) {
  const Norm norm = *(Norm *)opaque;
  const double count = (double)(norm.batch * norm.plane);
  const int64_t next = norm.channels * norm.plane;
  for (int64_t channel = begin; channel < end; channel++) {
    /* Each plane is measured around a center of its own, and those around the first, so that nothing cancels. */
    double total = 0, squares = 0, origin = 0;
    FOR_PLANES(norm, channel, at) {
      const float *x = norm.x + at;
      float center, rest, part;
      prefetch_run(x + next, norm.plane);
      SUM(center, i, norm.plane, x[i]);
      center /= (float)norm.plane;
      SUM(rest, i, norm.plane, x[i] - center);
      SUM(part, i, norm.plane, (x[i] - center) * (x[i] - center));
      if (at == channel * norm.plane) origin = center;
      const double shift = center - origin;
      total += rest + shift * (double)norm.plane;
      squares += part + shift * (2 * (double)rest + shift * (double)norm.plane);
    }
    const float mean = norm.mean[channel] = (float)(origin + total / count);
    norm.variance[channel] = (float)((squares - total * total / count) / count);
    const float gain = norm.scale[channel] / sqrtf(norm.variance[channel] + norm.epsilon), bias = norm.bias[channel];
    FOR_PLANES(norm, channel, at) {
      prefetch_run(norm.result + at + next, norm.plane);
      if (norm.epilogue.addend) prefetch_run(norm.epilogue.addend + at + next, norm.plane);
      SIMD for (int64_t i = at; i < at + norm.plane; i++) norm.result[i] = (norm.x[i] - mean) * gain + bias;
      apply_epilogue(norm.epilogue, norm.result, at, norm.plane);
    }
  }
}

/* The variance is the biased one. */
const char *batch_norm_training_kernel(Call *call, const BatchNormTrainingArgs *args) {
  Norm norm;
  if (!read_sizes(&norm, args->x, args->scale, args->epsilon) || args->bias->size != norm.channels ||
      !read_epilogue(&args->epilogue, args->x->size, &norm.epilogue))
    return BAD_SHAPES;
  norm.bias = args->bias->data;
  if (!(norm.result = output_like(call, BATCH_NORM_TRAINING_Y, args->x)) ||
      !(norm.mean = output_like(call, BATCH_NORM_TRAINING_MEAN, args->scale)) ||
      !(norm.variance = output_like(call, BATCH_NORM_TRAINING_VARIANCE, args->scale)))
    return NO_MEMORY;
  for_ranges(call, norm.channels, rows_per_task(norm.batch * norm.plane), normalize_channels, &norm);
  return NULL;
}

VECTORIZED static void differentiate_channels(void *opaque, int64_t begin, int64_t end) {
  const Norm norm = *(Norm *)opaque;
  const double count = (double)(norm.batch * norm.plane);
  const int64_t next = norm.channels * norm.plane;
  for (int64_t channel = begin; channel < end; channel++) {
    const float mean = norm.mean[channel], inverse = 1 / sqrtf(norm.variance[channel] + norm.epsilon);
    double total = 0, weighted = 0;
    float part;
    FOR_PLANES(norm, channel, at) {
      prefetch_run(norm.grad + at + next, norm.plane);
      prefetch_run(norm.x + at + next, norm.plane);
      SUM(part, i, norm.plane, norm.grad[at + i]);
      total += part;
      SUM(part, i, norm.plane, norm.grad[at + i] * (norm.x[at + i] - mean));
      weighted += part;
    }
    norm.grad_bias[channel] = (float)total;
    norm.grad_scale[channel] = (float)(weighted * inverse);
    const float offset = (float)(total / count), slope = (float)(weighted * inverse * inverse / count);
    const float gain = norm.scale[channel] * inverse;
    FOR_PLANES(norm, channel, at) {
      prefetch_run(norm.result + at + next, norm.plane);
      SIMD for (int64_t i = at; i < at + norm.plane; i++)
        norm.result[i] = (norm.grad[i] - offset - (norm.x[i] - mean) * slope) * gain;
    }
  }
}

const char *batch_norm_grad_kernel(Call *call, const BatchNormGradArgs *args) {
  Norm norm;
  if (!read_sizes(&norm, args->x, args->scale, args->epsilon) || args->grad->size != args->x->size ||
      args->mean->size != norm.channels || args->variance->size != norm.channels)
    return BAD_SHAPES;
  norm.grad = args->grad->data;
  norm.mean = args->mean->data;
  norm.variance = args->variance->data;
  if (!(norm.result = output_like(call, BATCH_NORM_GRAD_GRAD_X, args->x)) ||
      !(norm.grad_scale = output_like(call, BATCH_NORM_GRAD_GRAD_SCALE, args->scale)) ||
      !(norm.grad_bias = output_like(call, BATCH_NORM_GRAD_GRAD_BIAS, args->scale)))
    return NO_MEMORY;
  for_ranges(call, norm.channels, rows_per_task(norm.batch * norm.plane), differentiate_channels, &norm);
  return NULL;
}
