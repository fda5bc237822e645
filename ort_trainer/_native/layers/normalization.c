/* Layer normalization, and its and softmax's gradients, a row at a time while it is in cache. */
#include "layers/row_sums.h"

typedef struct {
  const float *grad, *y;
  float *result;
  int64_t width;
} Softmax;

VECTORIZED static void softmax_rows(void *opaque, int64_t begin, int64_t end) {
  const Softmax job = *(Softmax *)opaque;
  for (int64_t row = begin; row < end; row++) {
    const float *grad = job.grad + row * job.width, *y = job.y + row * job.width;
    float *result = job.result + row * job.width, mean;
    ROW_SUM(mean, i, job.width, grad[i] * y[i]);
    SIMD for (int64_t i = 0; i < job.width; i++) result[i] = (grad[i] - mean) * y[i];
  }
}

const char *softmax_grad_kernel(Call *call, const SoftmaxGradArgs *args) {
  const Tensor *grad = args->grad, *y = args->y;
  if (!y->rank || grad->size != y->size) return BAD_SHAPES;
  Softmax job = {grad->data, y->data, output_like(call, SOFTMAX_GRAD_GRAD_X, y), y->dims[y->rank - 1]};
  if (!job.result) return NO_MEMORY;
  if (y->size) for_ranges(call, y->size / job.width, rows_per_task(job.width), softmax_rows, &job);
  return NULL;
}

typedef struct {
  const float *x, *scale, *bias;
  float *y, *mean, *inverse_deviation, epsilon;
  int64_t width;
} Normalization;

VECTORIZED static void normalize_rows(void *opaque, int64_t begin, int64_t end) {
  const Normalization job = *(Normalization *)opaque;
  const int64_t width = job.width;
  for (int64_t row = begin; row < end; row++) {
    const float *x = job.x + row * width;
    float *y = job.y + row * width, total, squares;
    ROW_SUM(total, i, width, x[i]);
    const float mean = job.mean[row] = total / (float)width;
    ROW_SUM(squares, i, width, (x[i] - mean) * (x[i] - mean));
    const float inverse = job.inverse_deviation[row] = 1 / sqrtf(squares / (float)width + job.epsilon);
    SIMD for (int64_t i = 0; i < width; i++) y[i] = (x[i] - mean) * inverse * job.scale[i] + (job.bias ? job.bias[i] : 0);
  }
}

/* A row is all axes from `axis` on. */
const char *layer_norm_kernel(Call *call, const LayerNormArgs *args) {
  const Tensor *x = args->x, *scale = args->scale, *bias = args->bias;
  if (args->axis < 0 || args->axis >= (int64_t)x->rank) return BAD_ATTRIBUTES;
  Tensor column = *x;
  int64_t width = 1;
  for (size_t axis = (size_t)args->axis; axis < x->rank; axis++) width *= x->dims[axis], column.dims[axis] = 1;
  if (!width || scale->size != width || !is_absent_or(bias, width)) return BAD_SHAPES;
  Normalization job = {x->data, scale->data, optional(bias), .epsilon = args->epsilon, .width = width};
  if (!(job.y = output_like(call, LAYER_NORM_Y, x)) || !(job.mean = output_like(call, LAYER_NORM_MEAN, &column)) ||
      !(job.inverse_deviation = output_like(call, LAYER_NORM_INVERSE_DEVIATION, &column)))
    return NO_MEMORY;
  for_ranges(call, x->size / width, rows_per_task(2 * width), normalize_rows, &job);
  return NULL;
}

typedef struct {
  const float *grad, *x, *scale, *mean, *inverse_deviation;
  float *grad_x, *partial; /* for each task, its share of the scale's gradient and then of the bias's */
  int64_t width, step;
  Epilogue epilogue;
  const float *bias;
  float *y; /* the layer's own result, if that is wanted again */
} LayerNorm;

VECTORIZED static void layer_norm_rows(void *opaque, int64_t begin, int64_t end) {
  const LayerNorm job = *(LayerNorm *)opaque;
  const int64_t width = job.width;
  float *grad_scale = job.partial + begin / job.step * 2 * width, *grad_bias = grad_scale + width;
  memset(grad_scale, 0, 2 * (size_t)width * sizeof(float));
  for (int64_t row = begin; row < end; row++) {
    const float *grad = job.grad + row * width, *x = job.x + row * width;
    const float mean = job.mean[row], inverse = job.inverse_deviation[row];
    float *grad_x = job.grad_x + row * width, offset, slope;
    if (job.y) {
      float *y = job.y + row * width;
      SIMD for (int64_t i = 0; i < width; i++) y[i] = (x[i] - mean) * inverse * job.scale[i] + (job.bias ? job.bias[i] : 0);
    }
    if (is_all_zero(grad, width)) {
      memset(grad_x, 0, (size_t)width * sizeof(float));
      apply_epilogue(job.epilogue, job.grad_x, row * width, width);
      continue;
    }
    ROW_SUM(offset, i, width, grad[i] * job.scale[i]);
    ROW_SUM(slope, i, width, grad[i] * job.scale[i] * (x[i] - mean));
    offset /= (float)width;
    slope *= inverse / (float)width;
    SIMD for (int64_t i = 0; i < width; i++) {
      const float normal = (x[i] - mean) * inverse;
      grad_x[i] = (grad[i] * job.scale[i] - offset - normal * slope) * inverse;
      grad_scale[i] += grad[i] * normal;
      grad_bias[i] += grad[i];
    }
    apply_epilogue(job.epilogue, job.grad_x, row * width, width);
  }
}

static const char *pull_back_rows(Call *call, const LayerNormGradArgs *args, const float *bias, float *y) {
  const Tensor *grad = args->grad, *x = args->x, *scale = args->scale, *mean = args->mean, *inverse = args->inverse_deviation;
  const int64_t width = scale->size, rows = mean->size;
  if (grad->size != rows * width || x->size != rows * width || inverse->size != rows) return BAD_SHAPES;
  /* Enough rows a task that the partial sums stay small beside the input. */
  const int64_t step = rows_per_task(width) < 32 ? 32 : rows_per_task(width), tasks = count_ranges(rows, step);
  float *grad_x = output_like(call, LAYER_NORM_GRAD_GRAD_X, x);
  float *totals[] = {output_like(call, LAYER_NORM_GRAD_GRAD_SCALE, scale), output_like(call, LAYER_NORM_GRAD_GRAD_BIAS, scale)};
  if (!grad_x || !totals[0] || !totals[1]) return NO_MEMORY;
  float *partial = temporary(call, tasks * 2 * width, sizeof(float));
  if (!partial) return NO_MEMORY;
  LayerNorm job = {grad->data, x->data, scale->data, mean->data, inverse->data, grad_x, partial, width, step, .bias = bias, .y = y};
  if (!read_epilogue(&args->epilogue, grad->size, &job.epilogue)) return BAD_SHAPES;
  if (width) for_ranges(call, rows, step, layer_norm_rows, &job);
  for (int which = 0; which < 2; which++) {
    memset(totals[which], 0, (size_t)width * sizeof(float));
    for (int64_t task = 0; task < tasks; task++)
      for (int64_t i = 0; i < width; i++) totals[which][i] += partial[(task * 2 + which) * width + i];
  }
  return NULL;
}

const char *layer_norm_grad_kernel(Call *call, const LayerNormGradArgs *args) { return pull_back_rows(call, args, NULL, NULL); }

const char *layer_norm_and_grad_kernel(Call *call, const LayerNormAndGradArgs *args) {
  if (!is_absent_or(args->bias, args->scale->size)) return BAD_SHAPES;
  const LayerNormGradArgs plain = {args->grad, args->x, args->scale, args->mean, args->inverse_deviation, args->epilogue};
  float *y = output_like(call, LAYER_NORM_AND_GRAD_Y, args->x);
  return y ? pull_back_rows(call, &plain, optional(args->bias), y) : NO_MEMORY;
}
