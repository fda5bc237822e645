/* The gradient of a ChannelMap, and through the statistics of its input. It computes the activation's input again.
 *
 * With h the gradient before the activation, it is h * gain + (x - center) * slope + drift. The last two factors come
 * from the sums of h and of h * (x - center), so that there are two passes if the statistics are the input's own. */
#include "channel_map.h"

typedef struct {
  ChannelMap map;
  Periods periods;
  const float *grad, *x;
  float *result, *slope, *drift;
  float *partial; /* for each part, a period of each sum */
  int sums, writes;
  Epilogue epilogue;
} Job;

INLINE void sum_loop(int kind, const Job *job, int64_t first, int64_t at, int64_t width, float *plain, float *weighted) {
  const float *center = job->map.center + first, *gain = job->map.gain + first, *offset = job->map.offset + first;
  const float *x = job->x + at, *grad = job->grad + at;
  const Activation activation = job->map.activation;
  SIMD for (int64_t i = 0; i < width; i++) {
    const float centered = x[i] - center[i], inner = pass_back(kind, activation, centered * gain[i] + offset[i], grad[i]);
    plain[i] += inner;
    weighted[i] += inner * centered;
  }
}

INLINE void write_loop(int kind, const Job *job, int64_t first, int64_t at, int64_t width) {
  const float *center = job->map.center + first, *gain = job->map.gain + first, *offset = job->map.offset + first;
  const float *x = job->x + at, *grad = job->grad + at, *slope = job->slope + first, *drift = job->drift + first;
  const Activation activation = job->map.activation;
  float *result = job->result + at;
  SIMD for (int64_t i = 0; i < width; i++) {
    const float centered = x[i] - center[i], inner = pass_back(kind, activation, centered * gain[i] + offset[i], grad[i]);
    result[i] = inner * gain[i] + (centered * slope[i] + drift[i]);
  }
}

VECTORIZED static void pass_over_part(void *opaque, int64_t index, int64_t _) {
  const Job *job = opaque;
  const int64_t period = job->periods.period, first = index / job->periods.parts * period;
  const int64_t begin = part_begin(job->periods, index), end = begin + part_size(job->periods, index);
  float *sums = job->partial + index * 2 * period;
  if (job->sums) memset(sums, 0, 2 * (size_t)period * sizeof(float));
  for (int64_t at = begin; at < end; at += period) {
    const int64_t width = least(period, end - at);
    fetch_run(job->x + at + FETCH_DISTANCE, width);
    fetch_run(job->grad + at + FETCH_DISTANCE, width);
    if (job->sums) WITH_ACTIVATION(job->map.activation.kind, sum_loop, job, first, at, width, sums, sums + period)
    if (!job->writes) continue;
    fetch_run(job->result + at + FETCH_DISTANCE, width);
    fetch_epilogue(job->epilogue, at + FETCH_DISTANCE, width);
    WITH_ACTIVATION(job->map.activation.kind, write_loop, job, first, at, width)
    apply_epilogue(job->epilogue, job->result, at, width);
  }
}

/* Gives both sums for each channel of one sample. `totals` has room for two periods. */
VECTORIZED static void add_parts(const Job *job, int64_t sample, double *totals) {
  const int64_t period = job->periods.period, channels = job->map.channels;
  memset(totals, 0, 2 * (size_t)period * sizeof(double));
  for (int64_t part = 0; part < job->periods.parts; part++) {
    const float *sums = job->partial + (sample * job->periods.parts + part) * 2 * period;
    SIMD for (int64_t i = 0; i < 2 * period; i++) totals[i] += sums[i];
  }
  for (int64_t i = period - 1; i >= channels; i--) totals[i - channels] += totals[i], totals[period + i - channels] += totals[period + i];
}

/* Adds up the gradients of the scale and the shift, and for each statistic both sums times the scale. */
static void gather_sums(const Job *job, const NormArgs *norm, double *totals, float *grad_scale, float *grad_shift, double *scaled) {
  const int64_t channels = job->map.channels;
  const float *scale = optional(norm->scale), *variance = optional(norm->variance);
  memset(grad_scale, 0, (size_t)norm->scale->size * sizeof(float));
  memset(grad_shift, 0, (size_t)norm->shift->size * sizeof(float));
  memset(scaled, 0, 2 * (size_t)norm->mean->size * sizeof(double));
  for (int64_t sample = 0; sample < job->map.samples && job->map.pixels; sample++) {
    add_parts(job, sample, totals);
    for (int64_t channel = 0; channel < channels; channel++) {
      const int64_t place = place_in(norm->scale, channels, sample, channel), statistic = statistic_of(norm, channels, sample, channel);
      const double plain = totals[channel], weighted = totals[job->periods.period + channel];
      if (scale) grad_scale[place] += variance ? (float)weighted / sqrtf(variance[statistic] + norm->epsilon) : (float)weighted;
      if (norm->shift->size) grad_shift[place_in(norm->shift, channels, sample, channel)] += (float)plain;
      if (!variance) continue;
      scaled[2 * statistic] += plain * (scale ? scale[place] : 1);
      scaled[2 * statistic + 1] += weighted * (scale ? scale[place] : 1);
    }
  }
}

static void fill_corrections(const Job *job, const NormArgs *norm, const double *scaled, double share) {
  const int64_t channels = job->map.channels, period = job->periods.period;
  const float *variance = norm->variance->data;
  for (int64_t sample = 0; sample < job->map.samples; sample++) {
    float *slope = job->slope + sample * period, *drift = job->drift + sample * period;
    for (int64_t channel = 0; channel < channels; channel++) {
      const int64_t statistic = statistic_of(norm, channels, sample, channel);
      const double inverse = 1 / sqrtf(variance[statistic] + norm->epsilon);
      drift[channel] = (float)(-scaled[2 * statistic] * inverse * share);
      slope[channel] = (float)(-scaled[2 * statistic + 1] * inverse * inverse * inverse * share);
    }
    for (int64_t i = channels; i < period; i++) slope[i] = slope[i - channels], drift[i] = drift[i - channels];
  }
}

const char *normalize_grad_kernel(Call *call, const NormalizeGradArgs *args) {
  const NormArgs *norm = &args->norm;
  const Tensor *x = args->x;
  Job job = {.grad = args->grad->data, .x = x->data};
  const ChannelMap *map = &job.map;
  const char *problem = read_channel_map(call, norm, x, &job.map);
  if (problem) return problem;
  if (args->grad->size != x->size || !read_epilogue(&args->epilogue, x->size, &job.epilogue)) return BAD_SHAPES;
  if (x->size && (!map->center || (args->own_statistics && !norm->mean->size))) return BAD_ATTRIBUTES;
  job.periods = plan_periods(call, map->samples, map->pixels * map->channels, map->period);
  job.sums = args->own_statistics || args->sums_factors;
  job.writes = !args->own_statistics;
  const int64_t tasks = map->samples * job.periods.parts, factors = round_up(map->samples * map->period, LANES);
  double *totals = temporary(call, 2 * (map->period + norm->mean->size), sizeof(double));
  if (!totals || !(job.result = output_like(call, NORMALIZE_GRAD_GRAD_X, x)) ||
      !(job.slope = temporary(call, 2 * factors + tasks * 2 * map->period, sizeof(float))))
    return NO_MEMORY;
  job.drift = job.slope + factors;
  job.partial = job.drift + factors;
  memset(job.slope, 0, 2 * (size_t)factors * sizeof(float));
  for_ranges(call, tasks, 1, pass_over_part, &job);
  if (!job.sums) return NULL;
  float *grad_scale = output_like(call, NORMALIZE_GRAD_GRAD_SCALE, norm->scale);
  float *grad_shift = output_like(call, NORMALIZE_GRAD_GRAD_SHIFT, norm->shift);
  if (!grad_scale || !grad_shift) return NO_MEMORY;
  double *scaled = totals + 2 * map->period;
  gather_sums(&job, norm, totals, grad_scale, grad_shift, scaled);
  if (job.writes || !x->size) return NULL;
  fill_corrections(&job, norm, scaled, (double)norm->mean->size / (double)x->size);
  job.sums = 0;
  job.writes = 1;
  for_ranges(call, tasks, 1, pass_over_part, &job);
  return NULL;
}
