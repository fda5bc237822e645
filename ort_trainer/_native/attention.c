/* softmax(scale * q k' + mask), dropout, times v: one head at a time, a few rows of scores at a time.
 *
 * The gradient computes the scores again, so none are stored. Keys behind the last one that a row may see cost nothing,
 * and neither do the rows that do not matter. */
#include "dropout.h"
#include "tiles.h"

enum { BLOCK_ROWS = 8 * STRIP };

/* A mask this low hides its key from any row that sees another. Lowering's `live_rows.py` relies on that. */
static const float HIDDEN = -1e30f;

/* Four axes: batch, head, position, feature. A stride of 0 broadcasts. */
typedef struct {
  float *data;
  int64_t dims[4], strides[4];
} Heads;

typedef struct {
  Heads q, k, v, mask, factors, out, grad_q, grad_k, grad_v;
  const float *live_rows;
  int64_t heads, queries, keys, depth, width, stride, heads_per_task, head_count;
  int drops;
  Dropout dropout;
  float scale;
} Attention;

/* With `is_swapped`, the tensor has positions before heads. */
static Heads heads_of(const Tensor *tensor, int is_swapped) {
  Heads heads = {tensor->size ? tensor->data : NULL, {1, 1, 1, 1}};
  int64_t stride = 1;
  for (size_t at = 0; at < tensor->rank && at < 4; at++) {
    const size_t axis = is_swapped && (at == 1 || at == 2) ? at : 3 - at;
    heads.dims[axis] = tensor->dims[tensor->rank - 1 - at];
    heads.strides[axis] = heads.dims[axis] == 1 ? 0 : stride;
    stride *= heads.dims[axis];
  }
  return heads;
}

/* `index` counts q, k and v, for the case that they are joined. */
static Heads operand_of(const Tensor *tensor, int64_t layout, int index) {
  Heads heads = heads_of(tensor, layout != LAYOUT_HEADS_FIRST);
  if (layout == LAYOUT_JOINED) {
    heads.dims[1] /= 3;
    if (heads.data) heads.data += index * heads.dims[1] * heads.strides[1];
  }
  return heads;
}

INLINE Matrix one_head(const Attention *job, const Heads *x, int64_t head, const int64_t *picks) {
  if (!x->data) return (Matrix){0};
  return (Matrix){x->data + head / job->heads * x->strides[0] + head % job->heads * x->strides[1], x->strides[2], picks};
}

/* How many keys a row must look at. One that sees none looks at all, as softmax would. */
INLINE int64_t count_seen(const float *mask, int64_t keys) {
  int64_t end = keys;
  while (end && mask[end - 1] <= HIDDEN) end--;
  return end ? end : keys;
}

/* The rows of one head that matter, and how many keys each looks at. */
typedef struct {
  int64_t *picks, *seen, count, most_seen;
} Rows;

INLINE void add_row(const Attention *job, Rows *rows, Matrix mask, int64_t row) {
  const int repeats = rows->count && !mask.stride;
  const int64_t seen = repeats ? rows->seen[0] : mask.data ? count_seen(row_of(mask, row), job->keys) : job->keys;
  rows->picks[rows->count] = row;
  rows->seen[rows->count++] = seen;
  rows->most_seen = greatest(rows->most_seen, seen);
}

INLINE int64_t most_seen(const Rows *rows, int64_t first, int64_t count) {
  int64_t most = 0;
  for (int64_t at = first; at < first + count; at++) most = greatest(most, rows->seen[at]);
  return most;
}

/* Turns `seen` scores into probabilities, and those after them into zeros, up to a multiple of LANES. */
INLINE void softmax_row(float *row, const float *mask, float scale, int64_t seen, int64_t padded) {
  const int64_t count = round_up(seen, LANES);
  float peak, total;
  if (mask) SIMD for (int64_t i = 0; i < seen; i++) row[i] = row[i] * scale + mask[i];
  else SIMD for (int64_t i = 0; i < seen; i++) row[i] *= scale;
  SIMD for (int32_t i = (int32_t)count - LANES; i < (int32_t)count; i++) row[i] = i < (int32_t)seen ? row[i] : -INFINITY;
  FOLD(peak, -INFINITY, larger, i, count, row[i]);
  SIMD for (int64_t i = 0; i < count; i++) row[i] = exp_of_negative(row[i] - peak);
  SUM(total, i, count, row[i]);
  const float inverse = 1 / total;
  SIMD for (int64_t i = 0; i < count; i++) row[i] *= inverse;
  if (padded > count) memset(row + count, 0, (size_t)(padded - count) * sizeof(float));
}

/* The scores of `count` rows from `first` on, as probabilities. */
INLINE void weigh(const Attention *job, int64_t head, const Rows *rows, int64_t first, int64_t count, Panels keys, Matrix scores) {
  const Matrix q = one_head(job, &job->q, head, rows->picks + first), mask = one_head(job, &job->mask, head, rows->picks + first);
  const int64_t padded = round_up(most_seen(rows, first, count), LANES);
  for (int64_t at = 0; at < count; at += STRIP) {
    const int64_t strip = least(STRIP, count - at), width = round_up(most_seen(rows, first + at, strip), LANES);
    multiply(&(Block){part_of(q, at, 0), keys, part_of(scores, at, 0), {0}, strip, job->depth, width, 1});
  }
  for (int64_t at = 0; at < count; at++)
    softmax_row(row_of(scores, at), mask.data ? row_of(mask, at) : NULL, job->scale, rows->seen[first + at], padded);
}

/* What dropout and the row's own factor multiply a row's probabilities by, or NULL for ones. */
INLINE const float *draw_row(const Attention *job, int64_t head, int64_t row, int64_t count, float *room) {
  const Matrix factors = one_head(job, &job->factors, head, NULL);
  const float factor = factors.data ? *row_of(factors, row) : 1;
  if (!job->drops && factor == 1) return NULL;
  Dropout dropout = job->dropout;
  dropout.scale *= factor;
  return draw_factors(dropout, (head * job->queries + row) * job->keys, count, room);
}

INLINE Rows take_rows(float **scratch, const Attention *job) {
  Rows rows = {take_offsets(scratch, job->queries)};
  rows.seen = take_offsets(scratch, job->queries);
  return rows;
}
INLINE Panels take_panels(float **scratch, int64_t depth, int64_t width) {
  return panels_at(take(scratch, panels_size(depth, width)), depth);
}
INLINE void clear_rows(Matrix matrix, int64_t begin, int64_t end, int64_t width) {
  for (int64_t row = begin; row < end; row++) memset(row_of(matrix, row), 0, (size_t)width * sizeof(float));
}

VECTORIZED static void attend(const Attention *job, int64_t head, float *scratch) {
  Rows rows = take_rows(&scratch, job);
  const Matrix mask = one_head(job, &job->mask, head, NULL), out = one_head(job, &job->out, head, NULL);
  for (int64_t row = 0; row < job->queries; row++) {
    if (!job->live_rows || job->live_rows[head / job->heads * job->queries + row] != 0) add_row(job, &rows, mask, row);
    else clear_rows(out, row, row + 1, job->width);
  }
  const Panels keys = take_panels(&scratch, job->depth, job->keys), values = take_panels(&scratch, job->keys, job->width);
  const Matrix scores = {take(&scratch, STRIP * job->stride), job->stride};
  pack_transposed(keys, one_head(job, &job->k, head, NULL), job->depth, rows.most_seen);
  pack(values, one_head(job, &job->v, head, NULL), rows.most_seen, job->width);
  for (int64_t first = 0; first < rows.count; first += STRIP) {
    const int64_t count = least(STRIP, rows.count - first);
    weigh(job, head, &rows, first, count, keys, scores);
    for (int64_t at = 0; at < count; at++) {
      const int64_t seen = round_up(rows.seen[first + at], LANES);
      const float *factors = draw_row(job, head, rows.picks[first + at], seen, scratch);
      float *row = row_of(scores, at);
      if (factors) SIMD for (int64_t i = 0; i < seen; i++) row[i] *= factors[i];
    }
    const Matrix result = {out.data, out.stride, rows.picks + first};
    multiply(&(Block){scores, values, result, {0}, count, most_seen(&rows, first, count), job->width, 1});
  }
}

/* From the gradient of the weights that were applied to that of the scores. The probabilities become those weights. */
INLINE void differentiate_row(float *grad, float *weights, const float *factors, float scale, int64_t count) {
  float mean;
  if (factors) SIMD for (int64_t i = 0; i < count; i++) grad[i] *= factors[i];
  SUM(mean, i, count, grad[i] * weights[i]);
  SIMD for (int64_t i = 0; i < count; i++) grad[i] = (grad[i] - mean) * weights[i] * scale;
  if (factors) SIMD for (int64_t i = 0; i < count; i++) weights[i] *= factors[i];
}

VECTORIZED static void differentiate(const Attention *job, int64_t head, float *scratch) {
  Rows rows = take_rows(&scratch, job);
  const Matrix mask = one_head(job, &job->mask, head, NULL), grad_q = one_head(job, &job->grad_q, head, NULL);
  const Matrix grad_k = one_head(job, &job->grad_k, head, NULL), grad_v = one_head(job, &job->grad_v, head, NULL);
  for (int64_t row = 0; row < job->queries; row++) {
    if (!is_all_zero(row_of(one_head(job, &job->out, head, NULL), row), job->width)) add_row(job, &rows, mask, row);
    else clear_rows(grad_q, row, row + 1, job->depth);
  }
  clear_rows(grad_k, 0, job->keys, job->depth);
  clear_rows(grad_v, 0, job->keys, job->width);
  const Panels flipped_keys = take_panels(&scratch, job->depth, job->keys), keys = take_panels(&scratch, job->keys, job->depth);
  const Panels flipped_values = take_panels(&scratch, job->width, job->keys);
  const Panels queries = take_panels(&scratch, BLOCK_ROWS, job->depth), grads = take_panels(&scratch, BLOCK_ROWS, job->width);
  const Matrix weights = {take(&scratch, BLOCK_ROWS * job->stride), job->stride};
  const Matrix scores = {take(&scratch, BLOCK_ROWS * job->stride), job->stride};
  pack_transposed(flipped_keys, one_head(job, &job->k, head, NULL), job->depth, rows.most_seen);
  pack(keys, one_head(job, &job->k, head, NULL), rows.most_seen, job->depth);
  pack_transposed(flipped_values, one_head(job, &job->v, head, NULL), job->width, rows.most_seen);
  for (int64_t first = 0; first < rows.count; first += BLOCK_ROWS) {
    const int64_t count = least(BLOCK_ROWS, rows.count - first), seen = most_seen(&rows, first, count);
    const int64_t *picks = rows.picks + first, padded = round_up(seen, LANES);
    const Matrix grad = one_head(job, &job->out, head, picks), result = {grad_q.data, grad_q.stride, picks};
    weigh(job, head, &rows, first, count, flipped_keys, weights);
    for (int64_t at = 0; at < count; at += STRIP) {
      const int64_t strip = least(STRIP, count - at), depth = most_seen(&rows, first + at, strip), width = round_up(depth, LANES);
      multiply(&(Block){part_of(grad, at, 0), flipped_values, part_of(scores, at, 0), {0}, strip, job->width, width, 1});
      for (int64_t row = at; row < at + strip; row++) {
        const float *factors = draw_row(job, head, picks[row], width, scratch);
        differentiate_row(row_of(scores, row), row_of(weights, row), factors, job->scale, width);
      }
      if (padded > width) clear_rows(part_of(scores, at, width), 0, strip, padded - width);
      multiply(&(Block){part_of(scores, at, 0), keys, part_of(result, at, 0), {0}, strip, depth, job->depth, 1});
    }
    pack(queries, one_head(job, &job->q, head, picks), count, job->depth);
    pack(grads, grad, count, job->width);
    multiply(&(Block){{scores.data, 1}, queries, grad_k, grad_k, seen, count, job->depth, job->stride});
    multiply(&(Block){{weights.data, 1}, grads, grad_v, grad_v, seen, count, job->width, job->stride});
  }
}

static void run_heads(void *opaque, int64_t index, float *scratch) {
  const Attention *job = opaque;
  for (int64_t head = index * job->heads_per_task; head < least((index + 1) * job->heads_per_task, job->head_count); head++)
    (job->grad_q.data ? differentiate : attend)(job, head, scratch);
}

static void run(Call *call, Attention *job) {
  const int64_t features = greatest(job->depth, job->width), work = job->queries * job->keys * (features + 4 * LANES);
  const int64_t panels = 2 * panels_size(features, job->keys) + panels_size(job->keys, features) + 2 * panels_size(BLOCK_ROWS, features);
  const int64_t scratch = 2 * round_up(2 * job->queries, PANEL) + panels + (2 * BLOCK_ROWS + 1) * job->stride + FACTORS_SPARE;
  job->heads_per_task = count_ranges(THREAD_WORK, work + 1);
  for_tasks(call, count_ranges(job->head_count, job->heads_per_task), scratch, run_heads, job);
}

static int fits(const Heads *x, const int64_t *dims, int broadcasts) {
  for (int axis = 0; axis < 4; axis++)
    if (x->dims[axis] != dims[axis] && !(broadcasts && axis < 3 && x->dims[axis] == 1)) return 0;
  return 1;
}

static int has_dims_of(const Tensor *x, const Tensor *other) { return !memcmp(x->dims, other->dims, 4 * sizeof *x->dims); }

static const char *read_attention(const HeadsArgs *args, Attention *job) {
  const Tensor *q = args->q, *k = args->k, *v = args->v;
  if (q->rank != 4 || k->rank != 4 || v->rank != 4 || args->mask->rank > 4 || args->row_factors->rank > 4) return BAD_SHAPES;
  const int is_joined = args->q_layout == LAYOUT_JOINED;
  if (is_joined != (args->k_layout == LAYOUT_JOINED) || is_joined != (args->v_layout == LAYOUT_JOINED)) return BAD_ATTRIBUTES;
  if (is_joined && (q->dims[2] % 3 || !has_dims_of(k, q) || !has_dims_of(v, q))) return BAD_SHAPES;
  *job = (Attention){operand_of(q, args->q_layout, 0), operand_of(k, args->k_layout, 1), operand_of(v, args->v_layout, 2),
                     heads_of(args->mask, 0), heads_of(args->row_factors, 0), .scale = args->scale, .dropout.scale = 1};
  const int64_t batch = job->q.dims[0], heads = job->heads = job->q.dims[1], queries = job->queries = job->q.dims[2];
  const int64_t keys = job->keys = job->k.dims[2], depth = job->depth = job->q.dims[3], width = job->width = job->v.dims[3];
  job->head_count = batch * heads;
  job->stride = skewed(keys);
  job->drops = args->draws.noise_keys->size > 0;
  if (job->drops && !read_dropout(&args->draws, &job->dropout)) return BAD_ATTRIBUTES;
  if (!depth || !width || keys > INT32_MAX / 2 || !fits(&job->k, (int64_t[]){batch, heads, keys, depth}, 0) ||
      !fits(&job->v, (int64_t[]){batch, heads, keys, width}, 0) ||
      (job->mask.data && !fits(&job->mask, (int64_t[]){batch, heads, queries, keys}, 1)) ||
      (job->factors.data && !fits(&job->factors, (int64_t[]){batch, heads, queries, 1}, 1)))
    return BAD_SHAPES;
  return NULL;
}

static int fill_in_output(Call *call, size_t index, Tensor *shape, int clears) {
  if (!(shape->data = output_like(call, index, shape))) return 0;
  if (clears) memset(shape->data, 0, (size_t)shape->size * sizeof(float));
  return 1;
}

/* The result has positions before heads. It is zero at each position whose flag in `live_rows` is. */
const char *attention_kernel(Call *call, const AttentionArgs *args) {
  Attention job;
  const char *problem = read_attention(&args->heads, &job);
  if (problem) return problem;
  const int64_t batch = job.q.dims[0];
  if (!is_absent_or(args->live_rows, batch * job.queries)) return BAD_SHAPES;
  job.live_rows = optional(args->live_rows);
  Tensor result = {NULL, job.head_count * job.queries * job.width, 4, {batch, job.queries, job.heads, job.width}};
  if (!fill_in_output(call, ATTENTION_Y, &result, !job.keys)) return NO_MEMORY;
  job.out = heads_of(&result, 1);
  if (job.keys && job.queries) run(call, &job);
  return NULL;
}

/* If q, k and v are joined, so are their gradients, in the first output. */
const char *attention_grad_kernel(Call *call, const AttentionGradArgs *args) {
  Attention job;
  const char *problem = read_attention(&args->heads, &job);
  if (problem) return problem;
  job.out = heads_of(args->grad, 1);
  if (args->grad->rank != 4 || !fits(&job.out, (int64_t[]){job.q.dims[0], job.heads, job.queries, job.width}, 0)) return BAD_SHAPES;
  const int is_empty = !job.keys || !job.queries;
  const HeadsArgs *heads = &args->heads;
  Tensor grad_q = *heads->q, grad_k = *heads->k, grad_v = *heads->v;
  if (!fill_in_output(call, ATTENTION_GRAD_GRAD_Q, &grad_q, is_empty)) return NO_MEMORY;
  if (heads->q_layout == LAYOUT_JOINED) grad_k = grad_v = grad_q;
  else if (!fill_in_output(call, ATTENTION_GRAD_GRAD_K, &grad_k, is_empty) ||
           !fill_in_output(call, ATTENTION_GRAD_GRAD_V, &grad_v, is_empty))
    return NO_MEMORY;
  job.grad_q = operand_of(&grad_q, heads->q_layout, 0);
  job.grad_k = operand_of(&grad_k, heads->k_layout, 1);
  job.grad_v = operand_of(&grad_v, heads->v_layout, 2);
  if (!is_empty) run(call, &job);
  return NULL;
}

/* Flags each key of each sample that any row may give weight to */
const char *visible_keys_kernel(Call *call, const VisibleKeysArgs *args) {
  if (args->mask->rank > 4) return BAD_SHAPES;
  const Heads mask = heads_of(args->mask, 0);
  const int64_t batch = mask.dims[0], rows = mask.dims[1] * mask.dims[2], keys = mask.dims[3];
  float *flags = new_output(call, VISIBLE_KEYS_LIVE_ROWS, (int64_t[]){batch, keys}, 2);
  if (!flags) return NO_MEMORY;
  memset(flags, 0, (size_t)(batch * keys) * sizeof(float));
  for (int64_t row = 0; row < batch * rows && keys; row++) {
    const float *values = mask.data + row * keys;
    float *visible = flags + row / rows * keys, peak;
    FOLD(peak, -INFINITY, larger, i, keys, values[i]);
    SIMD for (int64_t i = 0; i < keys; i++) visible[i] = values[i] <= HIDDEN && peak > HIDDEN / 2 ? visible[i] : 1;
  }
  return NULL;
}
