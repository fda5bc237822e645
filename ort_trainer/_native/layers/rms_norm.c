/* x / sqrt(mean(x^2) + epsilon) * scale over the last axis, and its gradient, which finds that root again. */
#include "layers/row_sums.h"

typedef struct {
  const float *x, *scale, *grad;
  float *result, *partial; /* for each task, its share of the scale's gradient */
  int64_t width, rows, step;
  float epsilon;
  Epilogue epilogue;
} RmsNorm;

INLINE float inverse_root(const RmsNorm *job, const float *x) {
  float squares;
  ROW_SUM(squares, i, job->width, x[i] * x[i]);
  return 1 / sqrtf(squares / (float)job->width + job->epsilon);
}

VECTORIZED static void normalize_rows(void *opaque, int64_t begin, int64_t end) {
  const RmsNorm job = *(RmsNorm *)opaque;
  for (int64_t row = begin; row < end; row++) {
    const float *x = job.x + row * job.width, inverse = inverse_root(&job, x);
    float *y = job.result + row * job.width;
    SIMD for (int64_t i = 0; i < job.width; i++) y[i] = x[i] * inverse * job.scale[i];
  }
}

VECTORIZED static void differentiate_rows(void *opaque, int64_t begin, int64_t end) {
  const RmsNorm job = *(RmsNorm *)opaque;
  const int64_t width = job.width;
  float *grad_scale = job.partial ? job.partial + begin / job.step * width : NULL;
  if (grad_scale) memset(grad_scale, 0, (size_t)width * sizeof(float));
  for (int64_t row = begin; row < end; row++) {
    const float *grad = job.grad + row * width, *x = job.x + row * width;
    float *grad_x = job.result + row * width, slope;
    if (is_all_zero(grad, width)) {
      memset(grad_x, 0, (size_t)width * sizeof(float));
    } else {
      const float inverse = inverse_root(&job, x);
      ROW_SUM(slope, i, width, grad[i] * job.scale[i] * x[i]);
      slope *= inverse / (float)width;
      SIMD for (int64_t i = 0; i < width; i++) grad_x[i] = (grad[i] * job.scale[i] - x[i] * inverse * slope) * inverse;
      if (grad_scale) SIMD for (int64_t i = 0; i < width; i++) grad_scale[i] += grad[i] * (x[i] * inverse);
    }
    apply_epilogue(job.epilogue, job.result, row * width, width);
  }
}

/* Also makes the first output. */
static const char *read_norm(Call *call, const RmsArgs *args, RmsNorm *job) {
  const Tensor *x = args->x;
  if (!x->rank || x->dims[x->rank - 1] != args->scale->size) return BAD_SHAPES;
  const int64_t width = args->scale->size;
  *job = (RmsNorm){x->data, args->scale->data, .width = width, .rows = width ? x->size / width : 0, .epsilon = args->epsilon};
  job->step = greatest(32, rows_per_task(width)); /* so that the partial sums stay small beside the input */
  return (job->result = output_like(call, 0, x)) ? NULL : NO_MEMORY;
}

const char *rms_norm_kernel(Call *call, const RmsNormArgs *args) {
  RmsNorm job;
  const char *problem = read_norm(call, &args->norm, &job);
  if (!problem) for_ranges(call, job.rows, job.step, normalize_rows, &job);
  return problem;
}

/* The scale's gradient is zero unless it `learns_scale`. */
const char *rms_norm_grad_kernel(Call *call, const RmsNormGradArgs *args) {
  RmsNorm job;
  const char *problem = read_norm(call, &args->norm, &job);
  if (problem) return problem;
  if (args->grad->size != args->norm.x->size || !read_epilogue(&args->epilogue, args->grad->size, &job.epilogue)) return BAD_SHAPES;
  const int64_t shares = args->learns_scale ? count_ranges(job.rows, job.step) : 0;
  float *grad_scale = output_like(call, RMS_NORM_GRAD_GRAD_SCALE, args->norm.scale);
  if (!grad_scale || (shares && !(job.partial = temporary(call, shares * job.width, sizeof(float))))) return NO_MEMORY;
  job.grad = args->grad->data;
  for_ranges(call, job.rows, job.step, differentiate_rows, &job);
  memset(grad_scale, 0, (size_t)job.width * sizeof(float));
  for (int64_t share = 0; share < shares; share++)
    SIMD for (int64_t i = 0; i < job.width; i++) grad_scale[i] += job.partial[share * job.width + i];
  return NULL;
}
