/* Reads an attention mask once for all the layers and heads that apply it. */
#include "attention/attention.h"

/* A mask this low hides its key from any row that sees another. So does a fill this low, which no score can offset. */
static const float HIDDEN = -1e30f, HIDING_FILL = -1e8f;

typedef struct {
  const float *mask;
  float *ranges;
  int32_t keys;
  int skips_blind_rows;
  float hidden, hidden_marker;
} Ranges;

VECTORIZED static void find_ranges(void *opaque, int64_t first_row, int64_t end_row) {
  const Ranges job = *(Ranges *)opaque;
  for (int64_t row = first_row; row < end_row; row++) {
    const float *mask = job.mask + row * job.keys;
    int32_t begin = job.keys, end = 0, zeros = 0, infinities = 0;
    _Pragma("omp simd reduction(min:begin) reduction(max:end) reduction(+:zeros,infinities)") for (int32_t key = 0; key < job.keys; key++) {
      const int32_t is_hidden = (mask[key] <= job.hidden) | (mask[key] == job.hidden_marker);
      const int32_t from = is_hidden ? job.keys : key, to = is_hidden ? 0 : key + 1;
      begin = from < begin ? from : begin;
      end = to > end ? to : end;
      zeros += mask[key] == 0;
      infinities += mask[key] == -INFINITY;
    }
    if (!end) { /* a row that sees none looks at all, as softmax would */
      begin = 0;
      end = job.skips_blind_rows && infinities == job.keys ? 0 : job.keys;
    }
    float *range = job.ranges + row * RANGE_FIELDS;
    range[RANGE_BEGIN] = (float)begin;
    range[RANGE_END] = (float)end;
    range[RANGE_IS_PLAIN] = zeros == end - begin;
  }
}

/* With `skips_blind_rows`, a row that is all minus infinity gets an empty range, and so a result of zeros. */
const char *key_ranges_kernel(Call *call, const KeyRangesArgs *args) {
  const Heads mask = heads_of(args->mask, LAYOUT_HEADS_FIRST);
  const int64_t *dims = mask.dims;
  if (args->mask->rank > 4 || dims[3] > MOST_KEYS) return BAD_SHAPES;
  float *ranges = new_output(call, KEY_RANGES_KEY_RANGES, (int64_t[]){dims[0], dims[1], dims[2], RANGE_FIELDS}, 4);
  if (!ranges) return NO_MEMORY;
  Ranges job = {args->mask->data, ranges, (int32_t)dims[3], args->skips_blind_rows != 0, HIDDEN, NAN};
  if (args->fill <= HIDING_FILL) job.hidden = larger(HIDDEN, args->fill), job.hidden_marker = FILLED;
  for_ranges(call, dims[0] * dims[1] * dims[2], rows_per_task(dims[3]), find_ranges, &job);
  return NULL;
}

/* Flags each key that lies in the range of a live query. `sizes` are those of the batch, the queries and the keys. */
const char *visible_keys_kernel(Call *call, const VisibleKeysArgs *args) {
  if (args->key_ranges->rank != 4 || args->sizes->size != 3) return BAD_SHAPES;
  const Heads ranges = heads_of(args->key_ranges, LAYOUT_HEADS_FIRST);
  const int64_t *sizes = args->sizes->data, batch = sizes[0], queries = sizes[1], keys = sizes[2], count = batch * keys;
  const float *live = optional(args->live_queries);
  if (batch < 0 || queries < 0 || keys < 0 || keys > MOST_KEYS || !is_absent_or(args->live_queries, batch * queries) ||
      !fits(&ranges, (int64_t[]){batch, ranges.dims[1], queries, RANGE_FIELDS}, 1))
    return BAD_SHAPES;
  float *flags = new_output(call, VISIBLE_KEYS_LIVE_ROWS, &count, 1);
  int32_t *ends = temporary(call, keys + 1, sizeof *ends); /* of the longest range that begins at each key */
  if (!flags || !ends) return NO_MEMORY;
  for (int64_t sample = 0; sample < batch; sample++) {
    memset(ends, 0, (size_t)(keys + 1) * sizeof *ends);
    for (int64_t head = 0; head < ranges.dims[1]; head++)
      for (int64_t query = 0; query < queries; query++) {
        if (live && live[sample * queries + query] == 0) continue;
        const float *range = row_in(&ranges, sample, head, query);
        int32_t *end = ends + key_at(range[RANGE_BEGIN], keys);
        *end = (int32_t)greatest(*end, key_at(range[RANGE_END], keys));
      }
    for (int64_t key = 0, end = 0; key < keys; key++) flags[sample * keys + key] = key < (end = greatest(end, ends[key]));
  }
  return NULL;
}
