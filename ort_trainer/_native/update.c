/* Kernels over many tensors at once: optimizer updates, accumulation and the gradient norm.
 *
 * After a vector of scalars, if they have any, their inputs are rows of equally sized operands. An output may be the
 * same memory as the operand that it replaces. */
#include "kernel.h"

enum { MAX_OPERANDS = 4 };

typedef struct {
  const float *in[MAX_OPERANDS];
  float *out[MAX_OPERANDS];
  int64_t begin, end; /* with all rows laid end to end */
} Row;

/* Handles `count` elements of a row, and returns their share of a sum. */
typedef float Body(const float *scalars, const Row *row, int64_t count);

typedef struct {
  size_t scalar_count, operands;
  size_t first_written, written; /* the operands that have outputs */
  Body *body;
} Layout;

typedef struct {
  const Layout *layout;
  const float *scalars;
  Row *rows;
  size_t row_count;
  double *sums; /* one a task */
} Sweep;

static void sweep_range(void *opaque, int64_t begin, int64_t end) {
  const Sweep *sweep = opaque;
  size_t first = 0;
  for (size_t last = sweep->row_count; first < last;) {
    const size_t middle = (first + last) / 2;
    if (sweep->rows[middle].end <= begin) first = middle + 1; else last = middle;
  }
  double sum = 0;
  for (size_t index = first; index < sweep->row_count && sweep->rows[index].begin < end; index++) {
    Row part = sweep->rows[index];
    const int64_t skipped = begin > part.begin ? begin - part.begin : 0;
    for (size_t operand = 0; operand < sweep->layout->operands && skipped; operand++) {
      part.in[operand] += skipped;
      if (part.out[operand]) part.out[operand] += skipped;
    }
    sum += sweep->layout->body(sweep->scalars, &part, least(end, part.end) - part.begin - skipped);
  }
  sweep->sums[begin / TASK_ELEMENTS] = sum;
}

static const char *gather_rows(Call *call, Sweep *sweep, const Tensor *operands) {
  const Layout *layout = sweep->layout;
  for (size_t index = 0; index < sweep->row_count; index++, operands += layout->operands) {
    Row *row = &sweep->rows[index];
    *row = (Row){.begin = index ? row[-1].end : 0};
    row->end = row->begin + operands[0].size;
    for (size_t operand = 0; operand < layout->operands; operand++) {
      if (operands[operand].size != operands[0].size) return BAD_SHAPES;
      row->in[operand] = operands[operand].data;
    }
    for (size_t output = 0; output < layout->written; output++) {
      const size_t operand = layout->first_written + output;
      if (!(row->out[operand] = output_like(call, index * layout->written + output, &operands[operand]))) return NO_MEMORY;
    }
  }
  return NULL;
}

static const char *read_sweep(Call *call, const Layout *layout, Sweep *sweep) {
  const size_t skipped = layout->scalar_count > 0, operand_count = call->input_count - skipped;
  if (!operand_count || operand_count % layout->operands) return "it has the wrong number of inputs";
  if (skipped && call->inputs[0].size != (int64_t)layout->scalar_count) return BAD_SHAPES;
  *sweep = (Sweep){layout, call->inputs[0].data, .row_count = operand_count / layout->operands};
  if (!(sweep->rows = temporary(call, (int64_t)sweep->row_count, sizeof(Row)))) return NO_MEMORY;
  const char *problem = gather_rows(call, sweep, call->inputs + skipped);
  if (problem) return problem;
  sweep->sums = temporary(call, count_ranges(sweep->rows[sweep->row_count - 1].end, TASK_ELEMENTS), sizeof(double));
  return sweep->sums ? NULL : NO_MEMORY;
}

static double sum_over(Call *call, Sweep *sweep) {
  const int64_t size = sweep->rows[sweep->row_count - 1].end;
  for_ranges(call, size, TASK_ELEMENTS, sweep_range, sweep);
  double total = 0;
  for (int64_t task = 0; task < count_ranges(size, TASK_ELEMENTS) && !call->status; task++) total += sweep->sums[task];
  return total;
}

static const char *run_sweep(Call *call, Layout layout, float *total) {
  Sweep sweep;
  const char *problem = read_sweep(call, &layout, &sweep);
  const double sum = problem ? 0 : sum_over(call, &sweep);
  if (total) *total = (float)sum;
  return problem;
}

VECTORIZED static float sum_squares(const float *scalars, const Row *row, int64_t count) {
  const float *x = row->in[0];
  float sum;
  SUM(sum, i, count, x[i] * x[i]);
  return sum;
}

/* (x)... -> the sum of all squares */
const char *squared_norm(Call *call) {
  float *total = new_output(call, 0, NULL, 0);
  return total ? run_sweep(call, (Layout){.operands = 1, .body = sum_squares}, total) : NO_MEMORY;
}

VECTORIZED static float add(const float *scalars, const Row *row, int64_t count) {
  const float *sum = row->in[0], *grad = row->in[1];
  float *new_sum = row->out[0];
  SIMD for (int64_t i = 0; i < count; i++) new_sum[i] = sum[i] + grad[i];
  return 0;
}

/* (sum, gradient)... -> (sum)... */
const char *accumulate(Call *call) { return run_sweep(call, (Layout){0, 2, 0, 1, add}, NULL); }

VECTORIZED static float adam(const float *k, const Row *row, int64_t count) {
  const float raw_scale = k[0], coupled_decay = k[1], beta1 = k[2], share1 = k[3], beta2 = k[4], share2 = k[5];
  const float eps = k[6], rate = k[7], shrink = k[8];
  const float *grad = row->in[0], *weight = row->in[1], *first = row->in[2], *second = row->in[3];
  float *new_weight = row->out[1], *new_first = row->out[2], *new_second = row->out[3];
  SIMD for (int64_t i = 0; i < count; i++) {
    const float w = weight[i], g = grad[i] * raw_scale + (coupled_decay == 0 ? 0 : w * coupled_decay);
    const float m = first[i] * beta1 + g * share1, v = second[i] * beta2 + (g * share2) * (g * share2);
    new_first[i] = m;
    new_second[i] = v;
    new_weight[i] = w * shrink - m / (sqrtf(v) + eps) * rate;
  }
  return 0;
}

/* scalars, (gradient, weight, first moment, second moment)... -> (weight, first moment, second moment)... */
const char *adam_update(Call *call) { return run_sweep(call, (Layout){9, 4, 1, 3, adam}, NULL); }

VECTORIZED static float sgd(const float *k, const Row *row, int64_t count) {
  const float raw_scale = k[0], coupled_decay = k[1], momentum = k[2], share = k[3], scale = k[4], rate = k[5];
  const int nesterov = k[6] != 0;
  const float *grad = row->in[0], *weight = row->in[1], *velocity = row->in[2];
  float *new_weight = row->out[1], *new_velocity = row->out[2];
  SIMD for (int64_t i = 0; i < count; i++) {
    const float w = weight[i], g = grad[i] * raw_scale + (coupled_decay == 0 ? 0 : w * coupled_decay);
    const float v = velocity[i] * momentum + g * share;
    new_velocity[i] = v;
    new_weight[i] = w - (nesterov ? v * momentum + g * scale : v) * rate;
  }
  return 0;
}

/* scalars, (gradient, weight, velocity)... -> (weight, velocity)... */
const char *sgd_update(Call *call) { return run_sweep(call, (Layout){7, 3, 1, 2, sgd}, NULL); }

VECTORIZED static float plain_sgd(const float *k, const Row *row, int64_t count) {
  const float raw_scale = k[0], coupled_decay = k[1], rate = k[2], *grad = row->in[0], *weight = row->in[1];
  float *new_weight = row->out[1];
  SIMD for (int64_t i = 0; i < count; i++)
    new_weight[i] = weight[i] - (grad[i] * raw_scale + (coupled_decay == 0 ? 0 : weight[i] * coupled_decay)) * rate;
  return 0;
}

/* scalars, (gradient, weight)... -> (weight)... */
const char *plain_sgd_update(Call *call) { return run_sweep(call, (Layout){3, 2, 1, 1, plain_sgd}, NULL); }

typedef struct {
  float raw_scale, coupled_decay, beta1, share1, beta2, share2, eps, correction, decay, rate, ratio_min, ratio_max;
} Lamb;

typedef struct {
  float first, second, direction;
} LambElement;

/* An element whose direction is not finite, as 0/0 with no epsilon, is left alone. */
INLINE LambElement lamb_element(Lamb k, const Row *row, int64_t i) {
  const float w = row->in[1][i], first = row->in[2][i], second = row->in[3][i];
  const float g = row->in[0][i] * k.raw_scale + (k.coupled_decay == 0 ? 0 : w * k.coupled_decay);
  const float m = first * k.beta1 + g * k.share1, v = second * k.beta2 + (g * k.share2) * (g * k.share2);
  const float direction = m / (sqrtf(v) + k.eps) * k.correction + w * k.decay;
  const int is_usable = fabsf(direction) < INFINITY;
  return (LambElement){is_usable ? m : first, is_usable ? v : second, is_usable ? direction : 0};
}
INLINE float square(float x) { return x * x; }

VECTORIZED static float lamb_direction_squares(const float *scalars, const Row *row, int64_t count) {
  const Lamb k = *(const Lamb *)scalars;
  const Row local = *row;
  float sum;
  SUM(sum, i, count, square(lamb_element(k, &local, i).direction));
  return sum;
}

static float lamb_weight_squares(const float *scalars, const Row *row, int64_t count) {
  return sum_squares(scalars, &(Row){{row->in[1]}}, count);
}

VECTORIZED static float lamb(const float *scalars, const Row *row, int64_t count) {
  const Lamb k = *(const Lamb *)scalars;
  const Row local = *row;
  SIMD for (int64_t i = 0; i < count; i++) {
    const LambElement element = lamb_element(k, &local, i);
    const float weight = local.in[1][i], moved = weight - element.direction * k.rate;
    local.out[1][i] = fabsf(moved) < INFINITY ? moved : weight;
    local.out[2][i] = element.first;
    local.out[3][i] = element.second;
  }
  return 0;
}

/* As Adam's. Each row's rate follows from the norms of its weight and its direction. */
const char *lamb_update(Call *call) {
  Layout layout = {sizeof(Lamb) / sizeof(float), 4, 1, 3};
  Sweep all;
  const char *problem = read_sweep(call, &layout, &all);
  for (size_t index = 0; !problem && index < all.row_count; index++) {
    Lamb k = *(const Lamb *)all.scalars;
    Row row = all.rows[index];
    row.end -= row.begin, row.begin = 0;
    Sweep one = {&layout, (const float *)&k, &row, 1, all.sums};
    layout.body = lamb_weight_squares;
    const double weight_norm = sqrt(sum_over(call, &one));
    layout.body = lamb_direction_squares;
    const double direction_norm = sqrt(sum_over(call, &one));
    if (weight_norm && direction_norm) k.rate *= fminf(fmaxf((float)(weight_norm / direction_norm), k.ratio_min), k.ratio_max);
    layout.body = lamb;
    sum_over(call, &one);
  }
  return problem;
}
