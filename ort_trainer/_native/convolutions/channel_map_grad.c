/* The gradient of a ChannelMap, and through the statistics of its input. It computes the activation's input again.
 *
 * With h the gradient before the activation, it is h * gain + (x - center) * slope + drift. The last two factors come
 * from the sums of h and of h * (x - center), so that there are two passes if the statistics are the input's own. */
#include "convolutions/channel_map.h"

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

enum { PIECE = 1024 }; /* of a plane, which is summed in float32 */

INLINE void inner_loop(int kind, const ChannelMap *map, int64_t place, float *inner, const float *x, const float *grad, int64_t count) {
  const float center = map->center[place], gain = map->gain[place], offset = map->offset[place];
  const Activation activation = map->activation;
  SIMD for (int64_t i = 0; i < count; i++) inner[i] = pass_back(kind, activation, (x[i] - center) * gain + offset, grad[i]);
}

INLINE void plane_loop(const Job *job, Plane plane) {
  const int64_t place = factors_of_plane(&job->map, plane), size = job->map.plane, channels = job->map.channels;
  const float center = job->map.center[place], gain = job->map.gain[place], slope = job->slope[place], drift = job->drift[place];
  float room[PIECE];
  double plain = 0, weighted = 0;
  for (int64_t at = plane.index * size, end = at + size; at < end; at += PIECE) {
    const int64_t count = least(PIECE, end - at);
    const float *x = job->x + at, *inner = job->map.activation.kind ? room : job->grad + at;
    float *result = job->result + at;
    if (inner == room) WITH_ACTIVATION(job->map.activation.kind, inner_loop, &job->map, place, room, x, job->grad + at, count)
    if (job->sums) {
      float sum = 0, products = 0;
      _Pragma("omp simd reduction(+:sum, products)") for (int64_t i = 0; i < count; i++) sum += inner[i], products += inner[i] * (x[i] - center);
      plain += sum;
      weighted += products;
    }
    if (!job->writes) continue;
    SIMD for (int64_t i = 0; i < count; i++) result[i] = inner[i] * gain + ((x[i] - center) * slope + drift);
    apply_epilogue(job->epilogue, job->result, at, count);
  }
  float *sums = job->partial + 2 * plane.index - plane.channel;
  if (job->sums) sums[0] = (float)plain, sums[channels] = (float)weighted;
}

VECTORIZED static void pass_over_planes(void *opaque, int64_t begin, int64_t end) {
  const Job job = *(Job *)opaque;
  for (Plane plane = plane_at(&job.map, begin); plane.index < end; plane = next_plane(&job.map, plane)) plane_loop(&job, plane);
}

static void pass_over(Call *call, Job *job) {
  const int64_t parts = job->map.samples * job->periods.parts;
  if (job->map.plane > 1) for_ranges(call, parts * job->map.channels, rows_per_task(job->map.plane), pass_over_planes, job);
  else for_ranges(call, parts, 1, pass_over_part, job);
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

typedef struct {
  float *grad_scale, *grad_shift;
  double *scaled; /* two for each statistic */
} Sums;

/* The channels of one statistic lie side by side. Without statistics, all count as one group. */
INLINE int64_t count_groups(const Job *job, const NormArgs *norm) {
  return !norm->mean->size ? 1 : norm->norm_groups ? norm->norm_groups : job->map.channels;
}

/* Adds one sample's sums to the gradients of the scale and the shift, and times the scale to those of each statistic. */
VECTORIZED static void add_sample(const Job *job, const NormArgs *norm, int64_t sample, double *totals, const Sums *sums) {
  const int64_t channels = job->map.channels, groups = count_groups(job, norm), width = channels / groups;
  const int64_t first = norm->norm_groups ? sample * groups : 0, place = place_in(norm->scale, channels, sample, 0);
  const float *scale = optional(norm->scale), *variance = optional(norm->variance);
  double *plain = totals, *weighted = totals + job->periods.period;
  float *grad_shift = sums->grad_shift + place_in(norm->shift, channels, sample, 0);
  if (norm->shift->size) SIMD for (int64_t i = 0; i < channels; i++) grad_shift[i] += (float)plain[i];
  for (int64_t group = 0; group < groups; group++) {
    const float inverse = variance ? 1 / sqrtf(variance[first + group] + norm->epsilon) : 1;
    double scaled_plain = 0, scaled_weighted = 0;
    for (int64_t i = group * width; i < (group + 1) * width; i++) {
      if (scale) sums->grad_scale[place + i] += (float)weighted[i] * inverse;
      scaled_plain += plain[i] * (scale ? scale[place + i] : 1);
      scaled_weighted += weighted[i] * (scale ? scale[place + i] : 1);
    }
    if (!variance) continue;
    sums->scaled[2 * (first + group)] += scaled_plain * inverse;
    sums->scaled[2 * (first + group) + 1] += scaled_weighted * inverse * inverse * inverse;
  }
}

static void gather_sums(const Job *job, const NormArgs *norm, double *totals, const Sums *sums) {
  memset(sums->grad_scale, 0, (size_t)norm->scale->size * sizeof(float));
  memset(sums->grad_shift, 0, (size_t)norm->shift->size * sizeof(float));
  memset(sums->scaled, 0, 2 * (size_t)norm->mean->size * sizeof(double));
  for (int64_t sample = 0; sample < job->map.samples && job->map.pixels; sample++) {
    add_parts(job, sample, totals);
    add_sample(job, norm, sample, totals, sums);
  }
}

static void fill_corrections(const Job *job, const NormArgs *norm, const double *scaled, double share) {
  const int64_t channels = job->map.channels, period = job->periods.period, groups = count_groups(job, norm), width = channels / groups;
  for (int64_t sample = 0; sample < job->map.samples; sample++, scaled += norm->norm_groups ? 2 * groups : 0) {
    float *slope = job->slope + sample * period, *drift = job->drift + sample * period;
    for (int64_t group = 0; group < groups; group++)
      for (int64_t i = group * width; i < (group + 1) * width; i++)
        drift[i] = (float)(-scaled[2 * group] * share), slope[i] = (float)(-scaled[2 * group + 1] * share);
    for (int64_t i = channels; i < period; i++) slope[i] = slope[i - channels], drift[i] = drift[i - channels];
  }
}

const char *normalize_grad_kernel(Call *call, const NormalizeGradArgs *args) {
  const NormArgs *norm = &args->norm;
  const Tensor *x = args->x;
  Job job = {.grad = args->grad->data, .x = x->data};
  const ChannelMap *map = &job.map;
  const char *problem = read_channel_map(call, norm, x, args->channels_first != 0, &job.map);
  if (problem) return problem;
  if (args->grad->size != x->size || !read_epilogue(&args->epilogue, x->size, &job.epilogue)) return BAD_SHAPES;
  if (x->size && (!map->center || (args->own_statistics && !norm->mean->size))) return BAD_ATTRIBUTES;
  job.periods = plan_map(call, map);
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
  pass_over(call, &job);
  if (!job.sums) return NULL;
  const Sums sums = {output_like(call, NORMALIZE_GRAD_GRAD_SCALE, norm->scale), output_like(call, NORMALIZE_GRAD_GRAD_SHIFT, norm->shift),
                     totals + 2 * map->period};
  if (!sums.grad_scale || !sums.grad_shift) return NO_MEMORY;
  gather_sums(&job, norm, totals, &sums);
  if (job.writes || !x->size) return NULL;
  fill_corrections(&job, norm, sums.scaled, (double)norm->mean->size / (double)x->size);
  job.sums = 0;
  job.writes = 1;
  pass_over(call, &job);
  return NULL;
}
