/* Convolution with one channel a group, and its gradients, a line of the target at a time.
 *
 * The lines of the source that it reads are kept in a ring, mapped and padded, so that each is fetched once. */
#include "convolutions/patches.h"

#define UNROLL_ALL _Pragma("GCC unroll 16")
enum { LONGEST_RUN = 10, MOST_NEIGHBOURS = 7, SEGMENT = 128, RING_FLOATS = 1 << 17, WIDEST_BLOCK = 512 };

/* A tap for one line: what its first position reads, and its weights or their sums. */
typedef struct {
  const float *pixels;
  float *weights;
} Link;

typedef struct {
  const Link *links;
  int64_t link_count, count, width, step;
  Matrix own; /* the sums of each position, or its gradient */
  int sums_weights;
  const uintptr_t *next, *last; /* cache lines that the loops ask for as they go */
  int64_t pace;                 /* so many for each that they finish */
} Line;

/* Cuts a line into runs of the lengths that have loops, with as few single pixels as may be. */
INLINE int64_t next_run(int64_t rest) {
  static const char firsts[2 * LONGEST_RUN] = {0, 1, 1, 1, 4, 5, 5, 7, 4, 5, 10, 7, 7, 5, 7, 10, 7, 10, 7, 7};
  return rest < 2 * LONGEST_RUN ? firsts[rest] : LONGEST_RUN;
}

/* Hides the sum from the compiler, which would give each pixel's offset a register of its own, and run out of them. */
INLINE const float *walked(const float *x, int64_t step) {
  x += step;
  __asm__("" : "+r"(x));
  return x;
}

#define LOOPS "convolutions/depthwise_loops.h"
#include "each_form.h"

/* A task takes a block of channels through a share of the lines. Long lines are cut into segments. */
typedef struct {
  const Pass *pass;
  int sums_weights;
  int64_t lowest[SPATIAL], extents[SPATIAL]; /* of the shifts */
  int64_t ring[2], ring_pixels;              /* how many lines it has along the outer axes, and their length */
  int64_t segment, segments, lines, shares, block_width, blocks;
  Matrix weights; /* a row for each kernel element; for their sums, as many for each share */
} Job;

typedef struct {
  const Job *job;
  Range channels;
  int64_t stride, *tags; /* which line each place of the ring has */
  float *ring;
  Link *links;
  int64_t sample, first, count; /* the segment, in positions */
} Work;

static const float *line_in_ring(const Work *work, int64_t depth, int64_t height) {
  const Job *job = work->job;
  const Pass *pass = job->pass;
  const int64_t *sizes = pass->from.sizes;
  if (depth < 0 || depth >= sizes[0] || height < 0 || height >= sizes[1]) return NULL;
  const int64_t place = depth % job->ring[0] * job->ring[1] + height % job->ring[1];
  const int64_t tag = ((work->first / job->segment * pass->from.batch + work->sample) * sizes[0] + depth) * sizes[1] + height;
  float *line = work->ring + place * job->ring_pixels * work->stride;
  if (work->tags[place] == tag) return line;
  work->tags[place] = tag;
  const int64_t start[SPATIAL] = {depth, height, work->first * pass->steps[2] + job->lowest[2]};
  const int64_t count = (work->count - 1) * pass->steps[2] + job->extents[2];
  read_line(pass, work->sample, start, 1, count, work->channels, (Matrix){line, work->stride});
  return line;
}

/* Leaves out the taps whose lines lie outside the image. */
static Line link_taps(const Work *work, const Phase *phase, const int64_t *position, Matrix weights) {
  const Job *job = work->job;
  const int64_t *steps = job->pass->steps;
  Line line = {work->links, .count = least(work->count, phase->counts[2] - work->first), .width = work->channels.count,
               .step = steps[2] * work->stride, .sums_weights = job->sums_weights};
  const float *pixels = NULL;
  for (const Tap *tap = phase->taps; tap < phase->taps + phase->tap_count; tap++) {
    if (tap == phase->taps || tap->shifts[1] != tap[-1].shifts[1] || tap->shifts[0] != tap[-1].shifts[0])
      pixels = line_in_ring(work, position[0] * steps[0] + tap->shifts[0], position[1] * steps[1] + tap->shifts[1]);
    if (pixels) work->links[line.link_count++] = (Link){pixels + (tap->shifts[2] - job->lowest[2]) * work->stride, row_of(weights, tap->element)};
  }
  return line;
}

/* Lists the pixels of the next line: those of the target, and those of the source that it will add to the ring. */
VECTORIZED static void plan_fetches(const Work *work, const int64_t *position, Range pixels, Ahead *ahead) {
  const Job *job = work->job;
  const Pass *pass = job->pass;
  const int64_t *sizes = pass->from.sizes, *steps = pass->steps, depth = position[0] * steps[0] + job->lowest[0] + job->extents[0] - 1;
  const int64_t left = greatest(0, work->first * steps[2] + job->lowest[2]), count = least(job->ring_pixels, sizes[2] - left);
  const int64_t height = position[1] * steps[1] + job->lowest[1] + job->extents[1];
  ahead->count = 0;
  ahead->room = MOST_LINES;
  fetch_rows(ahead, pass->target, pass->groups, moved(pixels, pixels.count), work->channels);
  for (int64_t line = height; line < least(height + steps[1], sizes[1]) && count > 0; line++)
    fetch_rows(ahead, pass->source, pass->groups, (Range){((work->sample * sizes[0] + depth) * sizes[1] + line) * sizes[2] + left, count}, work->channels);
}

/* How many taps at a time can share their inputs: an odd number that divides a line of the kernel. */
INLINE int64_t neighbours_of(const Pass *pass, const Phase *phase) {
  const int64_t row = phase->tap_count && pass->steps[2] == 1 ? count_neighbours(phase->taps, phase->taps + phase->tap_count) : 1;
  return row % 7 == 0 ? 7 : row % 5 == 0 ? 5 : row % 3 == 0 ? 3 : 1;
}

INLINE int64_t own_pixels(const Job *job) { return least(job->segment * job->pass->target_steps[2], job->pass->to.sizes[2]); }
INLINE int64_t ring_size(const Job *job) { return job->ring[0] * job->ring[1] * job->ring_pixels; }

static void take_lines(void *opaque, int64_t index, float *scratch) {
  const Job *job = opaque;
  const Pass *pass = job->pass;
  const int64_t share = index / job->blocks, *sizes = pass->to.sizes, *apart = pass->target_steps, places = job->ring[0] * job->ring[1];
  Work work = {job, block_of(pass->groups, job->block_width, index % job->blocks), pixel_stride(job->block_width)};
  work.tags = memset(take_offsets(&scratch, places), -1, (size_t)places * sizeof(int64_t));
  work.links = (Link *)take_offsets(&scratch, 2 * pass->elements);
  if (work.channels.count % LANES) memset(scratch, 0, (size_t)((ring_size(job) + own_pixels(job)) * work.stride) * sizeof(float));
  work.ring = take(&scratch, ring_size(job) * work.stride);
  const int is_in_place = work.channels.count % LANES == 0 && (job->sums_weights || !pass->bias);
  const Matrix weights = part_of(job->weights, job->sums_weights ? share * pass->elements : 0, work.channels.first);
  const Range all = share_of(job->segments * job->lines, 1, job->shares, share);
  Ahead ahead;
  for (int64_t unit = all.first; unit < end_of(all); unit++) {
    const int64_t number = unit % job->lines, height = number % sizes[1], depth = number / sizes[1] % sizes[0];
    work.sample = number / sizes[1] / sizes[0];
    work.first = unit / job->lines * job->segment;
    work.count = least(job->segment, pass->phases->counts[2] - work.first);
    const int64_t position[] = {depth / apart[0], height / apart[1]}, column = work.first * apart[2], pixel = number * sizes[2] + column;
    const Phase *phases = pass->phases + (depth % apart[0] * pass->phase_counts[1] + height % apart[1]) * pass->phase_counts[2];
    const Range pixels = {pixel, least(work.count * apart[2], sizes[2] - column)};
    const Matrix target = part_of((Matrix){pass->target, pass->groups}, pixel, work.channels.first);
    const Matrix own = is_in_place ? target : (Matrix){scratch, work.stride};
    if (job->sums_weights && !is_in_place) copy_pixels(own, target, pixels.count, work.channels.count);
    plan_fetches(&work, position, pixels, &ahead);
    for (int64_t phase = 0; phase < pass->phase_counts[2]; phase++) {
      Line line = link_taps(&work, &phases[phase], position, weights);
      line.own = (Matrix){row_of(own, phase), own.stride * apart[2]};
      const Range fetches = share_of(ahead.count, 1, pass->phase_counts[2], phase);
      line.next = ahead.lines + fetches.first;
      line.last = line.next + fetches.count;
      line.pace = count_ranges(fetches.count * LANES, greatest(1, line.count * line.width));
      CHOSEN(take_line)[neighbours_of(pass, &phases[phase]) / 2](line);
    }
    if (job->sums_weights) continue;
    if (is_in_place) finish_rows(pass, share, target, pixels.count, work.channels);
    else write_line(pass, share, pixels.first, pixels.count, work.channels, own);
  }
}

static void measure_shifts(Job *job) {
  const Pass *pass = job->pass;
  const Phase *last = &pass->phases[pass->phase_count - 1];
  for (int axis = 0; axis < SPATIAL; axis++) {
    int64_t lowest = 0, highest = 0;
    for (const Tap *tap = pass->phases->taps; tap < last->taps + last->tap_count; tap++) {
      lowest = tap == pass->phases->taps ? tap->shifts[axis] : least(lowest, tap->shifts[axis]);
      highest = tap == pass->phases->taps ? tap->shifts[axis] : greatest(highest, tap->shifts[axis]);
    }
    job->lowest[axis] = lowest;
    job->extents[axis] = highest - lowest + 1;
  }
}

static Job plan_lines(const Pass *pass, int sums_weights) {
  Job job = {pass, sums_weights, .lines = pass->to.batch * pass->to.sizes[0] * pass->to.sizes[1]};
  measure_shifts(&job);
  for (int axis = 0; axis < 2; axis++) job.ring[axis] = greatest(1, least(job.extents[axis], pass->from.sizes[axis]));
  job.segment = block_size(pass->phases->counts[2], 1, greatest(SEGMENT, 2 * job.extents[2]) / pass->steps[2]);
  job.segments = count_ranges(pass->phases->counts[2], job.segment);
  job.ring_pixels = (job.segment - 1) * pass->steps[2] + job.extents[2];
  job.block_width = block_size(pass->groups, LANES, greatest(4 * LANES, least(WIDEST_BLOCK, RING_FLOATS / ring_size(&job))));
  job.blocks = count_ranges(pass->groups, job.block_width);
  job.shares = least(job.segments * job.lines, count_ranges(count_tasks(pass, pass->to.batch * pass->to.plane / 512), job.blocks));
  if (job.shares * job.blocks % pass->threads) job.shares = least(job.segments * job.lines, round_up(job.shares, pass->threads));
  job.weights.stride = skewed(pass->groups);
  return job;
}

static float *new_weights(Call *call, const Job *job, int64_t copies) {
  const int64_t size = copies * job->pass->elements * job->weights.stride;
  float *weights = temporary(call, size, sizeof(float));
  return weights ? memset(weights, 0, (size_t)size * sizeof(float)) : NULL;
}

static void run_lines(Call *call, Job *job) {
  const int64_t tables = round_up(2 * job->ring[0] * job->ring[1], PANEL) + round_up(4 * job->pass->elements, PANEL);
  for_tasks(call, job->shares * job->blocks, tables + (ring_size(job) + own_pixels(job)) * pixel_stride(job->block_width), take_lines, job);
}

int convolve_depthwise(Call *call, Pass *pass) {
  Job job = plan_lines(pass, 0);
  if (!(job.weights.data = new_weights(call, &job, 1)) || !start_measuring(call, pass, job.shares)) return 0;
  transpose(job.weights, (Matrix){pass->weight, pass->elements}, pass->groups, pass->elements);
  run_lines(call, &job);
  return 1;
}

int sum_weights_depthwise(Call *call, Pass *pass) {
  Job job = plan_lines(pass, 1);
  if (!(job.weights.data = new_weights(call, &job, job.shares))) return 0;
  run_lines(call, &job);
  const int64_t size = pass->elements * job.weights.stride;
  for (int64_t share = 1; share < job.shares; share++) apply_epilogue((Epilogue){job.weights.data + share * size}, job.weights.data, 0, size);
  transpose((Matrix){pass->weight, pass->elements}, job.weights, pass->elements, pass->groups);
  return 1;
}
