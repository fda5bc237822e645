/* The multi-tensor kernels: optimizer updates, accumulation and the gradient norm. */
#include "kernel.h"

enum { MAX_OPERANDS = 4, RUN = 64, AHEAD = 512 };

typedef struct {
  const float *in[MAX_OPERANDS];
  float *out[MAX_OPERANDS];
  int64_t begin, end; /* with all rows laid end to end */
} Row;

/* Handles `count` elements of a row, and returns their share of a sum. */
typedef float Body(const void *scalars, const Row *row, int64_t count);

typedef struct {
  size_t scalar_count, operands;
  unsigned written; /* a bit for each operand that has an output */
} RowLayout;

typedef struct {
  RowLayout layout;
  Body *body;
  const void *scalars;
  Row *rows;
  size_t row_count;
  double *sums; /* one a task */
} MultiTensor;

static void run_range(void *opaque, int64_t begin, int64_t end) {
  const MultiTensor *job = opaque;
  size_t first = 0;
  for (size_t last = job->row_count; first < last;) {
    const size_t middle = (first + last) / 2;
    if (job->rows[middle].end <= begin) first = middle + 1; else last = middle;
  }
  double sum = 0;
  for (size_t index = first; index < job->row_count && job->rows[index].begin < end; index++) {
    Row part = job->rows[index];
    const int64_t skipped = begin > part.begin ? begin - part.begin : 0;
    for (size_t operand = 0; operand < job->layout.operands && skipped; operand++) {
      part.in[operand] += skipped;
      if (part.out[operand]) part.out[operand] += skipped;
    }
    sum += job->body(job->scalars, &part, least(end, part.end) - part.begin - skipped);
  }
  job->sums[begin / TASK_ELEMENTS] = sum;
}

static const char *gather_rows(Call *call, MultiTensor *job) {
  const RowLayout *layout = &job->layout;
  const Tensor *operands = call->operands;
  size_t output = 0;
  for (size_t index = 0; index < job->row_count; index++, operands += layout->operands) {
    Row *row = &job->rows[index];
    *row = (Row){.begin = index ? row[-1].end : 0};
    row->end = row->begin + operands[0].size;
    for (size_t operand = 0; operand < layout->operands; operand++) {
      if (operands[operand].size != operands[0].size) return BAD_SHAPES;
      row->in[operand] = operands[operand].data;
    }
    for (size_t operand = 0; operand < layout->operands; operand++) {
      if (!(layout->written >> operand & 1)) continue;
      if (!call->context) row->out[operand] = operands[operand].data;
      else if (!(row->out[operand] = output_like(call, output++, &operands[operand]))) return NO_MEMORY;
    }
  }
  return NULL;
}

/* `scalars` is NULL for a kernel that has none. */
static const char *read_rows(Call *call, RowLayout layout, const Tensor *scalars, MultiTensor *job) {
  if (!call->operand_count || call->operand_count % layout.operands) return "it has the wrong number of inputs";
  if (scalars && scalars->size != (int64_t)layout.scalar_count) return BAD_SHAPES;
  *job = (MultiTensor){layout, .scalars = scalars ? scalars->data : NULL, .row_count = call->operand_count / layout.operands};
  if (!(job->rows = temporary(call, (int64_t)job->row_count, sizeof(Row)))) return NO_MEMORY;
  const char *problem = gather_rows(call, job);
  if (problem) return problem;
  job->sums = temporary(call, count_ranges(job->rows[job->row_count - 1].end, TASK_ELEMENTS), sizeof(double));
  return job->sums ? NULL : NO_MEMORY;
}

static double sum_over(Call *call, MultiTensor *job, Body *body) {
  job->body = body;
  const int64_t size = job->rows[job->row_count - 1].end;
  for_ranges(call, size, TASK_ELEMENTS, run_range, job);
  double total = 0;
  for (int64_t task = 0; task < count_ranges(size, TASK_ELEMENTS) && !call->status; task++) total += job->sums[task];
  return total;
}

static const char *run_rows(Call *call, RowLayout layout, const Tensor *scalars, Body *body, float *total) {
  MultiTensor job;
  const char *problem = read_rows(call, layout, scalars, &job);
  const double sum = problem ? 0 : sum_over(call, &job, body);
  if (total) *total = (float)sum;
  return problem;
}

/* A vector loop that asks for each operand well ahead. The processor's own prefetch stops at every page. */
#define STREAMED(i, count, row, operands)                                                            \
  for (int64_t run_ = 0, end_; (end_ = fetch_ahead(row, operands, run_, count)) > run_; run_ = end_) \
    SIMD for (int64_t i = run_; i < end_; i++)

/* Returns the end of the run that starts here. */
INLINE int64_t fetch_ahead(const Row *row, size_t operands, int64_t at, int64_t count) {
  for (size_t operand = 0; operand < operands; operand++)
    for (int64_t line = 0; line < RUN; line += LANES)
      __builtin_prefetch((const void *)((uintptr_t)row->in[operand] + (size_t)(at + line + AHEAD) * sizeof(float)));
  return least(at + RUN, count);
}

VECTORIZED static float sum_squares(const void *scalars, const Row *row, int64_t count) {
  const float *x = row->in[SQUARED_NORM_X];
  float sum;
  SUM(sum, i, count, x[i] * x[i]);
  return sum;
}

const char *squared_norm_kernel(Call *call, const SquaredNormArgs *args) {
  float *total = new_output(call, SQUARED_NORM_TOTAL, NULL, 0);
  return total ? run_rows(call, SQUARED_NORM_ROWS, NULL, sum_squares, total) : NO_MEMORY;
}

VECTORIZED static float add(const void *scalars, const Row *row, int64_t count) {
  const float *sum = row->in[ACCUMULATE_SUM], *grad = row->in[ACCUMULATE_GRAD];
  float *new_sum = row->out[ACCUMULATE_SUM];
  SIMD for (int64_t i = 0; i < count; i++) new_sum[i] = sum[i] + grad[i];
  return 0;
}

const char *accumulate_kernel(Call *call, const AccumulateArgs *args) { return run_rows(call, ACCUMULATE_ROWS, NULL, add, NULL); }

VECTORIZED static float adam(const void *scalars, const Row *row, int64_t count) {
  const AdamUpdateScalars k = *(const AdamUpdateScalars *)scalars;
  const float *grad = row->in[ADAM_UPDATE_GRAD], *weight = row->in[ADAM_UPDATE_WEIGHT];
  const float *first = row->in[ADAM_UPDATE_EXP_AVG], *second = row->in[ADAM_UPDATE_EXP_AVG_SQ];
  float *new_weight = row->out[ADAM_UPDATE_WEIGHT];
  float *new_first = row->out[ADAM_UPDATE_EXP_AVG], *new_second = row->out[ADAM_UPDATE_EXP_AVG_SQ];
  STREAMED(i, count, row, ADAM_UPDATE_ROWS.operands) {
    const float w = weight[i], g = grad[i] * k.raw_scale + (k.coupled_decay == 0 ? 0 : w * k.coupled_decay);
    const float m = first[i] * k.beta1 + g * k.share1, v = second[i] * k.beta2 + (g * k.share2) * (g * k.share2);
    new_first[i] = m;
    new_second[i] = v;
    new_weight[i] = w * k.shrink - m / (sqrtf(v) + k.eps) * k.rate;
  }
  return 0;
}

const char *adam_update_kernel(Call *call, const AdamUpdateArgs *args) {
  return run_rows(call, ADAM_UPDATE_ROWS, args->scalars, adam, NULL);
}

VECTORIZED static float sgd(const void *scalars, const Row *row, int64_t count) {
  const SgdUpdateScalars k = *(const SgdUpdateScalars *)scalars;
  const int nesterov = k.nesterov != 0;
  const float *grad = row->in[SGD_UPDATE_GRAD], *weight = row->in[SGD_UPDATE_WEIGHT];
  const float *velocity = row->in[SGD_UPDATE_MOMENTUM_BUFFER];
  float *new_weight = row->out[SGD_UPDATE_WEIGHT], *new_velocity = row->out[SGD_UPDATE_MOMENTUM_BUFFER];
  STREAMED(i, count, row, SGD_UPDATE_ROWS.operands) {
    const float w = weight[i], g = grad[i] * k.raw_scale + (k.coupled_decay == 0 ? 0 : w * k.coupled_decay);
    const float v = velocity[i] * k.momentum + g * k.share;
    new_velocity[i] = v;
    new_weight[i] = w - (nesterov ? v * k.momentum + g * k.scale : v) * k.rate;
  }
  return 0;
}

const char *sgd_update_kernel(Call *call, const SgdUpdateArgs *args) {
  return run_rows(call, SGD_UPDATE_ROWS, args->scalars, sgd, NULL);
}

VECTORIZED static float plain_sgd(const void *scalars, const Row *row, int64_t count) {
  const PlainSgdUpdateScalars k = *(const PlainSgdUpdateScalars *)scalars;
  const float *grad = row->in[PLAIN_SGD_UPDATE_GRAD], *weight = row->in[PLAIN_SGD_UPDATE_WEIGHT];
  float *new_weight = row->out[PLAIN_SGD_UPDATE_WEIGHT];
  SIMD for (int64_t i = 0; i < count; i++)
    new_weight[i] = weight[i] - (grad[i] * k.raw_scale + (k.coupled_decay == 0 ? 0 : weight[i] * k.coupled_decay)) * k.rate;
  return 0;
}

const char *plain_sgd_update_kernel(Call *call, const PlainSgdUpdateArgs *args) {
  return run_rows(call, PLAIN_SGD_UPDATE_ROWS, args->scalars, plain_sgd, NULL);
}

typedef struct {
  float first, second, direction;
} LambElement;

/* An element whose direction is not finite, as 0/0 with no epsilon, is left alone. */
INLINE LambElement lamb_element(LambUpdateScalars k, const Row *row, int64_t i) {
  const float w = row->in[LAMB_UPDATE_WEIGHT][i];
  const float first = row->in[LAMB_UPDATE_EXP_AVG][i], second = row->in[LAMB_UPDATE_EXP_AVG_SQ][i];
  const float g = row->in[LAMB_UPDATE_GRAD][i] * k.raw_scale + (k.coupled_decay == 0 ? 0 : w * k.coupled_decay);
  const float m = first * k.beta1 + g * k.share1, v = second * k.beta2 + (g * k.share2) * (g * k.share2);
  const float direction = m / (sqrtf(v) + k.eps) * k.correction + w * k.weight_decay;
  const int is_usable = fabsf(direction) < INFINITY;
  return (LambElement){is_usable ? m : first, is_usable ? v : second, is_usable ? direction : 0};
}
INLINE float square(float x) { return x * x; }

VECTORIZED static float lamb_direction_squares(const void *scalars, const Row *row, int64_t count) {
  const LambUpdateScalars k = *(const LambUpdateScalars *)scalars;
  const Row local = *row;
  float sum;
  SUM(sum, i, count, square(lamb_element(k, &local, i).direction));
  return sum;
}

static float lamb_weight_squares(const void *scalars, const Row *row, int64_t count) {
  return sum_squares(scalars, &(Row){.in[SQUARED_NORM_X] = row->in[LAMB_UPDATE_WEIGHT]}, count);
}

VECTORIZED static float lamb(const void *scalars, const Row *row, int64_t count) {
  const LambUpdateScalars k = *(const LambUpdateScalars *)scalars;
  const Row local = *row;
  SIMD for (int64_t i = 0; i < count; i++) {
    const LambElement element = lamb_element(k, &local, i);
    const float weight = local.in[LAMB_UPDATE_WEIGHT][i], moved = weight - element.direction * k.lr;
    local.out[LAMB_UPDATE_WEIGHT][i] = fabsf(moved) < INFINITY ? moved : weight;
    local.out[LAMB_UPDATE_EXP_AVG][i] = element.first;
    local.out[LAMB_UPDATE_EXP_AVG_SQ][i] = element.second;
  }
  return 0;
}

/* Each row's rate follows from the norms of its weight and its direction. */
const char *lamb_update_kernel(Call *call, const LambUpdateArgs *args) {
  MultiTensor all;
  const char *problem = read_rows(call, LAMB_UPDATE_ROWS, args->scalars, &all);
  for (size_t index = 0; !problem && index < all.row_count; index++) {
    LambUpdateScalars k = *(const LambUpdateScalars *)all.scalars;
    Row row = all.rows[index];
    row.end -= row.begin;
    row.begin = 0;
    MultiTensor one = {all.layout, .scalars = &k, .rows = &row, .row_count = 1, .sums = all.sums};
    const double weight_norm = sqrt(sum_over(call, &one, lamb_weight_squares));
    const double direction_norm = sqrt(sum_over(call, &one, lamb_direction_squares));
    if (weight_norm && direction_norm) k.lr *= fminf(fmaxf((float)(weight_norm / direction_norm), k.ratio_min), k.ratio_max);
    sum_over(call, &one, lamb);
  }
  return problem;
}
