/* Softmax cross-entropy of a matrix of logits against class labels. Ignored rows cost nothing. */
#include "kernel.h"

typedef struct {
  const float *logits;
  const int64_t *labels;
  int64_t rows, classes, ignored, reduction, counted;
  float *statistics; /* for each row: its largest logit, and the log of its sum of exponentials after that shift */
  const float *grad;
  float *grad_logits;
} Loss;

static const char *read_loss(const LossArgs *args, Loss *loss) {
  const Tensor *logits = args->logits;
  if (logits->rank != 2 || args->labels->size != logits->dims[0]) return BAD_SHAPES;
  *loss = (Loss){logits->data, args->labels->data, logits->dims[0], logits->dims[1], args->ignore_index, args->reduction};
  for (int64_t row = 0; row < loss->rows; row++) {
    const int64_t label = loss->labels[row];
    if (label != loss->ignored && (label < 0 || label >= loss->classes)) return "a label is out of range";
    loss->counted += label != loss->ignored;
  }
  return NULL;
}

VECTORIZED static void measure_rows(void *opaque, int64_t begin, int64_t end) {
  const Loss loss = *(Loss *)opaque;
  for (int64_t row = begin; row < end; row++) {
    const float *x = loss.logits + row * loss.classes;
    float peak = 0, sum = 1;
    if (loss.labels[row] != loss.ignored) {
      FOLD(peak, -INFINITY, larger, i, loss.classes, x[i]);
      SUM(sum, i, loss.classes, exp_of_negative(x[i] - peak));
    }
    loss.statistics[2 * row] = peak;
    loss.statistics[2 * row + 1] = logf(sum);
  }
}

const char *cross_entropy_kernel(Call *call, const CrossEntropyArgs *args) {
  Loss loss;
  const char *problem = read_loss(&args->loss, &loss);
  if (problem) return problem;
  float *result = new_output(call, CROSS_ENTROPY_LOSS, &loss.rows, loss.reduction == REDUCTION_NONE);
  if (!result || !(loss.statistics = new_output(call, CROSS_ENTROPY_STATISTICS, (int64_t[]){loss.rows, 2}, 2))) return NO_MEMORY;
  for_ranges(call, loss.rows, rows_per_task(loss.classes), measure_rows, &loss);
  double total = 0;
  for (int64_t row = 0; row < loss.rows; row++) {
    const float *statistics = loss.statistics + 2 * row;
    const int64_t label = loss.labels[row];
    const float one = label == loss.ignored ? 0 : statistics[1] - (loss.logits[row * loss.classes + label] - statistics[0]);
    if (loss.reduction == REDUCTION_NONE) result[row] = one;
    total += one;
  }
  if (loss.reduction != REDUCTION_NONE) *result = (float)(loss.reduction == REDUCTION_MEAN ? total / (double)loss.counted : total);
  return NULL;
}

VECTORIZED static void differentiate_rows(void *opaque, int64_t begin, int64_t end) {
  const Loss loss = *(Loss *)opaque;
  for (int64_t row = begin; row < end; row++) {
    const float *x = loss.logits + row * loss.classes, peak = loss.statistics[2 * row], log_sum = loss.statistics[2 * row + 1];
    float *result = loss.grad_logits + row * loss.classes;
    if (loss.labels[row] == loss.ignored) {
      memset(result, 0, (size_t)loss.classes * sizeof(float));
      continue;
    }
    float share = loss.grad[loss.reduction == REDUCTION_NONE ? row : 0];
    if (loss.reduction == REDUCTION_MEAN) share /= (float)loss.counted;
    SIMD for (int64_t i = 0; i < loss.classes; i++) result[i] = exp_of_negative(x[i] - peak - log_sum) * share;
    result[loss.labels[row]] -= share;
  }
}

const char *cross_entropy_grad_kernel(Call *call, const CrossEntropyGradArgs *args) {
  Loss loss;
  const char *problem = read_loss(&args->loss, &loss);
  if (problem) return problem;
  const Tensor *statistics = args->statistics, *grad = args->grad;
  if (statistics->size != 2 * loss.rows || grad->size != (loss.reduction == REDUCTION_NONE ? loss.rows : 1)) return BAD_SHAPES;
  loss.statistics = statistics->data;
  loss.grad = grad->data;
  if (!(loss.grad_logits = output_like(call, CROSS_ENTROPY_GRAD_GRAD_LOGITS, args->loss.logits))) return NO_MEMORY;
  for_ranges(call, loss.rows, rows_per_task(loss.classes), differentiate_rows, &loss);
  return NULL;
}
