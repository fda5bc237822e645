/* activation(x) * factor, and its gradient, which computes the activation again. Runs of zeros are skipped. */
#include "layers/activations.h"

enum { RUN = 256 };

/* x and the factor have rows of `width` elements, `stride` apart. Where they are separate tensors, there is one row. */
typedef struct {
  const float *x, *factor, *grad;
  float *y, *grad_x, *grad_factor;
  int64_t size, width, stride, curve;
  int64_t x_offset, factor_offset; /* within a joined row */
  float steepness;
} Unit;

INLINE Curve curve_at(int curve, float steepness, float x) {
  return curve == GATE_CURVE_SILU ? silu(steepness * x) : curve == GATE_CURVE_GELU ? erf_gelu(x) : tanh_gelu(x);
}

/* `at` counts the result's elements, and `from` the inputs'. */
INLINE void forward_run(const Unit *job, int curve, int64_t at, int64_t from, int64_t count) {
  const float *x = job->x + job->x_offset + from, *factor = job->factor ? job->factor + job->factor_offset + from : NULL;
  float *y = job->y + at;
  if (is_all_zero(x, count) && (!factor || is_all_zero(factor, count))) memset(y, 0, (size_t)count * sizeof(float));
  else if (factor) SIMD for (int64_t i = 0; i < count; i++) y[i] = x[i] * curve_at(curve, job->steepness, x[i]).share * factor[i];
  else SIMD for (int64_t i = 0; i < count; i++) y[i] = x[i] * curve_at(curve, job->steepness, x[i]).share;
}

INLINE void backward_run(const Unit *job, int curve, int64_t at, int64_t from, int64_t count) {
  const float *x = job->x + job->x_offset + from, *factor = job->factor ? job->factor + job->factor_offset + from : NULL;
  const float *grad = job->grad + at;
  float *grad_x = job->grad_x + job->x_offset + from, *grad_factor = factor ? job->grad_factor + job->factor_offset + from : NULL;
  if (is_all_zero(grad, count)) {
    memset(grad_x, 0, (size_t)count * sizeof(float));
    if (factor) memset(grad_factor, 0, (size_t)count * sizeof(float));
  } else if (factor) {
    SIMD for (int64_t i = 0; i < count; i++) {
      const float share = curve_at(curve, job->steepness, x[i]).share, slope = curve_at(curve, job->steepness, x[i]).slope;
      const float activation = x[i] * share, incoming = grad[i];
      grad_x[i] = incoming * factor[i] * slope;
      grad_factor[i] = incoming * activation;
    }
  } else {
    SIMD for (int64_t i = 0; i < count; i++) grad_x[i] = grad[i] * curve_at(curve, job->steepness, x[i]).slope;
  }
}

INLINE void run_with(const Unit *job, int curve, int64_t begin, int64_t end) {
  int64_t row = begin / job->width, column = begin % job->width;
  for (int64_t at = begin, count; at < end; at += count) {
    count = least(RUN, least(end - at, job->width - column));
    if (job->grad) backward_run(job, curve, at, row * job->stride + column, count);
    else forward_run(job, curve, at, row * job->stride + column, count);
    if ((column += count) == job->width) column = 0, row++;
  }
}

VECTORIZED static void run_range(void *opaque, int64_t begin, int64_t end) {
  const Unit job = *(Unit *)opaque;
  if (job.curve == GATE_CURVE_SILU) run_with(&job, GATE_CURVE_SILU, begin, end);
  else if (job.curve == GATE_CURVE_GELU) run_with(&job, GATE_CURVE_GELU, begin, end);
  else run_with(&job, GATE_CURVE_TANH_GELU, begin, end);
}

static const char *read_unit(const UnitArgs *args, Unit *job) {
  const Tensor *x = args->x;
  *job = (Unit){x->data, optional(args->factor), .size = x->size, .width = x->size, .curve = args->curve, .steepness = args->steepness};
  if (args->curve < GATE_CURVE_SILU || args->curve > GATE_CURVE_TANH_GELU || args->factor_place < FACTOR_PLACE_APART ||
      args->factor_place > FACTOR_PLACE_SECOND_HALF)
    return BAD_ATTRIBUTES;
  if (args->factor_place == FACTOR_PLACE_APART) return is_absent_or(args->factor, x->size) ? NULL : BAD_SHAPES;
  if (!x->rank || x->dims[x->rank - 1] % 2 || job->factor) return BAD_SHAPES;
  job->factor = job->x;
  job->size /= 2;
  job->stride = x->dims[x->rank - 1];
  job->width = job->stride / 2;
  if (args->factor_place == FACTOR_PLACE_FIRST_HALF) job->x_offset = job->width;
  else job->factor_offset = job->width;
  return NULL;
}

const char *gated_unit_kernel(Call *call, const GatedUnitArgs *args) {
  Unit job;
  const char *problem = read_unit(&args->unit, &job);
  if (problem) return problem;
  Tensor shape = *args->unit.x;
  if (args->unit.factor_place != FACTOR_PLACE_APART) shape.dims[shape.rank - 1] = job.width;
  if (!(job.y = output_like(call, GATED_UNIT_Y, &shape))) return NO_MEMORY;
  for_ranges(call, job.size, TASK_ELEMENTS / 4, run_range, &job);
  return NULL;
}

/* The second output is empty unless the factor is a tensor of its own. */
const char *gated_unit_grad_kernel(Call *call, const GatedUnitGradArgs *args) {
  Unit job;
  const char *problem = read_unit(&args->unit, &job);
  if (problem) return problem;
  if (args->grad->size != job.size) return BAD_SHAPES;
  job.grad = args->grad->data;
  if (!(job.grad_x = output_like(call, GATED_UNIT_GRAD_GRAD_X, args->unit.x)) ||
      !(job.grad_factor = output_like(call, GATED_UNIT_GRAD_GRAD_FACTOR, args->unit.factor)))
    return NO_MEMORY;
  if (args->unit.factor_place != FACTOR_PLACE_APART) job.grad_factor = job.grad_x;
  for_ranges(call, job.size, TASK_ELEMENTS / 4, run_range, &job);
  return NULL;
}
