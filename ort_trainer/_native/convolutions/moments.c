/* The statistics of BatchNorm and GroupNorm. */
#include "convolutions/moments.h"

#include "convolutions/channel_map.h"

Moments new_moments(Call *call, int64_t slots, int64_t width) {
  const Moments moments = {temporary(call, greatest(1, slots) * 2 * width, sizeof(double)), slots, width};
  if (moments.sums) memset(moments.sums, 0, (size_t)(greatest(1, slots) * 2 * width) * sizeof(double));
  return moments;
}

VECTORIZED static void add_rows(double *sums, double *squares, const float *x, int64_t stride, int64_t count, int64_t width) {
  for (; count >= 4; count -= 4, x += 4 * stride)
    SIMD for (int64_t i = 0; i < width; i++) {
      const double a = x[i], b = x[i + stride], c = x[i + 2 * stride], d = x[i + 3 * stride];
      sums[i] += (a + b) + (c + d);
      squares[i] += (a * a + b * b) + (c * c + d * d);
    }
  for (; count; count--, x += stride)
    SIMD for (int64_t i = 0; i < width; i++) sums[i] += x[i], squares[i] += (double)x[i] * x[i];
}

void add_moments(Moments moments, int64_t slot, int64_t column, Matrix rows, int64_t count, int64_t width) {
  double *sums = moments.sums + slot * 2 * moments.width + column;
  add_rows(sums, sums + moments.width, rows.data, rows.stride, count, width);
}

VECTORIZED static void add_slots(Moments moments) {
  for (int64_t slot = 1; slot < moments.slots; slot++)
    SIMD for (int64_t i = 0; i < 2 * moments.width; i++) moments.sums[i] += moments.sums[slot * 2 * moments.width + i];
}

void finish_moments(Moments moments, int64_t channels, int64_t groups, int64_t count, float *mean, float *variance) {
  const int64_t width = channels / groups;
  const double share = 1 / (double)count;
  add_slots(moments);
  for (int64_t group = 0; group < groups; group++) {
    double sum = 0, squares = 0;
    for (int64_t first = group * width; first < moments.width; first += channels)
      for (int64_t i = first; i < first + width; i++) sum += moments.sums[i], squares += moments.sums[moments.width + i];
    const double spread = squares * share - sum * share * sum * share;
    mean[group] = (float)(sum * share);
    variance[group] = spread < 0 ? 0 : (float)spread;
  }
}

typedef struct {
  Periods periods;
  Moments moments;
  float *x;
} Statistics;

static void measure_part(void *opaque, int64_t index, int64_t _) {
  const Statistics *job = opaque;
  const int64_t period = job->periods.period, size = part_size(job->periods, index), rest = size % period;
  float *x = job->x + part_begin(job->periods, index);
  for (int64_t row = 0; row < size / period; row += 4) {
    fetch_run(x + (row + 4) * period, 4 * period);
    add_moments(job->moments, index, 0, (Matrix){x + row * period, period}, least(4, size / period - row), period);
  }
  add_moments(job->moments, index, 0, (Matrix){x + size - rest}, 1, rest);
}

VECTORIZED static void measure_planes(void *opaque, int64_t begin, int64_t end) {
  const Statistics *job = opaque;
  const int64_t size = job->periods.rows, channels = job->periods.period;
  for (int64_t plane = begin; plane < end; plane++) {
    const float *x = job->x + plane * size;
    double sum = 0, squares = 0, *sums = job->moments.sums + plane / channels * 2 * channels + plane % channels;
    _Pragma("omp simd reduction(+:sum, squares)") for (int64_t i = 0; i < size; i++) sum += x[i], squares += (double)x[i] * x[i];
    sums[0] = sum;
    sums[channels] = squares;
  }
}

/* For each channel over the whole batch, or with groups for each group of each sample. */
const char *channel_statistics_kernel(Call *call, const ChannelStatisticsArgs *args) {
  const Tensor *x = args->x;
  const int64_t groups = args->norm_groups;
  if (groups < 0) return BAD_ATTRIBUTES;
  int64_t channels = channels_of(x, args->channels_first != 0);
  if (!channels || (groups && channels % groups)) return BAD_SHAPES;
  const int64_t samples = groups ? x->dims[0] : 1, count = groups ? groups : channels, size = x->size / greatest(1, samples);
  const Tensor shape = groups ? (Tensor){.rank = 2, .dims = {samples, groups}} : (Tensor){.rank = 1, .dims = {channels}};
  float *mean = output_like(call, CHANNEL_STATISTICS_MEAN, &shape), *variance = output_like(call, CHANNEL_STATISTICS_VARIANCE, &shape);
  int64_t plane = plane_of(x, args->channels_first != 0);
  if (plane > 1 && groups) plane *= channels / groups, channels = groups; /* a group lies in one piece */
  Statistics job = {plane > 1 ? plan_planes(size, channels, plane) : plan_periods(call, samples, size, period_of(channels, 1)), .x = x->data};
  const int64_t parts = job.periods.parts, period = job.periods.period;
  job.moments = new_moments(call, samples * parts, period);
  if (!mean || !variance || !job.moments.sums) return NO_MEMORY;
  if (plane > 1) for_ranges(call, x->size / plane, rows_per_task(plane), measure_planes, &job);
  else for_ranges(call, samples * parts, 1, measure_part, &job);
  for (int64_t sample = 0; sample < samples; sample++) {
    const Moments own = {job.moments.sums + sample * parts * 2 * period, parts, period};
    finish_moments(own, channels, count, size / count, mean + sample * count, variance + sample * count);
  }
  return NULL;
}
