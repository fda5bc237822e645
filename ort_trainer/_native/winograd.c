/* Winograd's algorithm for 3 x 3 kernels, which takes 36 products for a tile of 4 x 4 results instead of 144.
 *
 * Tiles of inputs and the weights are transformed to a square of points, each point has a matrix product over the
 * channels, and the sums are transformed back. With tiles of 2 x 2, a result depends on its own patch alone. With 4 x 4,
 * it gets rounding errors from the whole tile, so a patch of zeros need not give the exact zero at which a ReLU is shut.
 *
 * For bfloat16, the inputs, weights and results are rounded, and all between them is float32. */
#include "amx.h"
#include "weight_sums.h"

enum { POINTS = 6, FROM_INPUTS = 0, FROM_OUTPUTS, TO_OUTPUTS, TO_WEIGHTS, ONTO_WEIGHTS };

/* These points lose fewer digits than the usual 1 and 2. The shares are those of Lagrange's polynomials. */
#define A 0.625f
#define B 1.5f
#define SHARE_0 (1 / (A * A * B * B))
#define SHARE_A (1 / (2 * A * A * (A * A - B * B)))
#define SHARE_B (1 / (2 * B * B * (B * B - A * A)))
#define AT_POINT(point, share) {share, share * (point), share * (point) * (point)}
static const float WEIGHT_FACTORS_2[][3] = {AT_POINT(0, 1), AT_POINT(1, 0.5f), AT_POINT(-1, 0.5f), {0, 0, 1}};
static const float WEIGHT_FACTORS_4[][3] = {AT_POINT(0, SHARE_0), AT_POINT(A, SHARE_A),  AT_POINT(-A, SHARE_A),
                                            AT_POINT(B, SHARE_B), AT_POINT(-B, SHARE_B), {0, 0, 1}};

/* Squares of pixels, points or taps, by the strides between two squares, their rows and columns, and panels of channels. */
typedef struct {
  float *data;
  int64_t next, row, column, panel;
} Squares;

INLINE float *place_of(Squares squares, int64_t index, int64_t channel) {
  return squares.data + index * squares.next + (uint64_t)channel / PANEL * squares.panel + (uint64_t)channel % PANEL;
}

#define LOOPS "winograd_loops.h"
#include "each_form.h"

enum { TILE_WIDTH = 4 * PANEL, RUN = 8 }; /* so many tiles are copied at once */

typedef struct {
  int side, points; /* along one axis, and in all */
  int64_t down, across, count;
} Tiling;

static Tiling tiling_of(const Pass *pass, int side) {
  Tiling tiling = {side, (side + 2) * (side + 2), count_ranges(pass->to.sizes[1], side), count_ranges(pass->to.sizes[2], side)};
  tiling.count = pass->to.batch * tiling.down * tiling.across;
  return tiling;
}

/* In multiplications for each pair of channels. */
static double cost_of(const Pass *pass, int side) {
  enum { WEIGHT_COST = 20, PIXEL_COST = 20 };
  const Tiling tiling = tiling_of(pass, side);
  const double transforms = PIXEL_COST * (1.0 / (double)pass->reads + 1.0 / (double)round_up(pass->writes, PANEL));
  return tiling.points * ((double)tiling.count * (1 + transforms) + WEIGHT_COST);
}

int winograd_side(const Pass *pass) {
  const Phase *phase = pass->phases;
  if (pass->elements != 9 || phase->tap_count != 9 || pass->reads < PANEL / 2) return 0;
  if (pass->from.sizes[0] != 1 || pass->to.sizes[0] != 1 || pass->phase_count != 1 || pass->steps[1] != 1 || pass->steps[2] != 1) return 0;
  for (int tap = 0; tap < 9; tap++) {
    const int64_t *shifts = phase->taps[tap].shifts, *first = phase->taps->shifts;
    if (shifts[0] || shifts[1] != first[1] + tap / 3 || shifts[2] != first[2] + tap % 3) return 0;
  }
  const int has_pairs = format_for(pass->bfloat16) == PAIRS;
  if (has_pairs && amx_is_usable()) return 0;
  const double direct = 9 * (double)phase->positions * ((has_pairs ? 0.625 : 1) + 4 / (double)round_up(pass->writes, PANEL));
  const int side = pass->keeps_zeros || cost_of(pass, 2) <= cost_of(pass, 4) ? 2 : 4;
  return cost_of(pass, side) < direct ? side : 0;
}

/* A matrix for each point, with a row for each tile. */
INLINE int64_t matrices_size(Tiling tiling, int64_t rows, int64_t width) { return tiling.points * skewed(rows * skewed(width)); }
INLINE Squares matrices_at(float *data, Tiling tiling, int64_t rows, int64_t width) {
  const int64_t size = skewed(rows * skewed(width));
  return (Squares){data, skewed(width), (tiling.side + 2) * size, size, PANEL};
}
INLINE Matrix matrix_of(Squares squares, int point) { return (Matrix){squares.data + point * squares.column, squares.next}; }

/* The same as the right factors of products. */
INLINE int64_t point_panels_size(int64_t depth, int64_t width) { return skewed(panels_size(depth, width)); }
INLINE Squares point_panels_at(float *data, Tiling tiling, int64_t depth, int64_t width) {
  const int64_t size = point_panels_size(depth, width);
  return (Squares){data, PANEL, (tiling.side + 2) * size, size, panels_at(data, depth).stride};
}
INLINE Panels panels_of(Squares squares, int point) { return (Panels){squares.data + point * squares.column, squares.panel}; }

/* Neighbouring tiles in one row of them. */
typedef struct {
  int64_t sample, top, left, count;
} TileRun;

static TileRun run_at(Tiling tiling, int64_t index, int64_t end) {
  const int64_t row = index / tiling.across, column = index % tiling.across;
  return (TileRun){row / tiling.down, row % tiling.down * tiling.side, column * tiling.side, least(least(RUN, end - index), tiling.across - column)};
}

/* A task's copy of the pixels of a run. Channels that fill up a vector stay zero. */
INLINE int64_t pixels_size(int64_t width) { return POINTS * (4 * RUN + 2) * pixel_stride(width); }
static Squares take_pixels(float **scratch, const Pass *pass, Tiling tiling, int64_t width) {
  const int64_t stride = pixel_stride(width);
  float *data = take(scratch, pixels_size(width));
  if (pass->reads % PANEL || pass->writes % PANEL) memset(data, 0, (size_t)pixels_size(width) * sizeof(float));
  return (Squares){data, tiling.side * stride, (tiling.side * RUN + 2) * stride, stride, PANEL};
}

/* Transforms tiles of the source, which for FROM_OUTPUTS do not overlap. */
static void read_tiles(const Pass *pass, Tiling tiling, int kind, Range tiles, Range channels, Squares pixels, Squares to) {
  const int64_t overlap = kind == FROM_INPUTS ? 2 : 0, *shifts = kind == FROM_INPUTS ? pass->phases->taps->shifts : (int64_t[SPATIAL]){0};
  for (int64_t index = tiles.first; index < end_of(tiles);) {
    const TileRun run = run_at(tiling, index, end_of(tiles));
    for (int64_t row = 0; row < tiling.side + overlap; row++) {
      const int64_t start[SPATIAL] = {0, run.top + row + shifts[1], run.left + shifts[2]};
      const Matrix line = {pixels.data + row * pixels.row, pixels.column};
      read_line(pass, run.sample, start, 1, run.count * tiling.side + overlap, channels, line);
      if (pass->bfloat16) round_rows(line, run.count * tiling.side + overlap, channels.count);
    }
    CHOSEN(transform)(kind, tiling.side, &to, &pixels, run.count, round_up(channels.count, PANEL));
    to.data += run.count * to.next;
    index += run.count;
  }
}

static void write_tiles(const Pass *pass, Tiling tiling, int64_t slot, Range tiles, Range channels, Squares pixels, Squares from) {
  const int64_t height = pass->to.sizes[1], width = pass->to.sizes[2];
  for (int64_t index = tiles.first; index < end_of(tiles);) {
    const TileRun run = run_at(tiling, index, end_of(tiles));
    CHOSEN(transform)(TO_OUTPUTS, tiling.side, &pixels, &from, run.count, channels.count);
    for (int64_t row = 0; row < least(tiling.side, height - run.top); row++)
      write_line(pass, slot, (run.sample * height + run.top + row) * width + run.left, least(run.count * tiling.side, width - run.left),
                 channels, (Matrix){pixels.data + row * pixels.row, pixels.column});
    from.data += run.count * from.next;
    index += run.count;
  }
}

/* A task takes a share of the tiles to a share of one group's outputs, in chunks. The transformed weights would be four
 * times as many, so each block of them is made where it is used, a row of points at a time. */
enum { CHUNK = 96, BLOCK_READS = 128 };

typedef struct {
  const Pass *pass;
  Tiling tiling;
  int64_t row_parts, column_parts, chunk, block_reads, block_writes;
} Job;

INLINE int64_t taps_size(const Job *job) {
  return arranged_size(job->pass, job->block_reads, job->block_writes) + panels_size(9 * job->block_reads, job->block_writes);
}

static Squares read_taps(const Job *job, Weights *block, float *room) {
  arrange_weights(job->pass, block, take(&room, arranged_size(job->pass, job->block_reads, job->block_writes)));
  const Panels taps = pack_taps(job->pass, block, job->pass->phases, 0, room);
  if (job->pass->bfloat16) round_rows((Matrix){taps.data, taps.stride}, count_ranges(block->writes.count, PANEL), 9 * block->reads.count * PANEL);
  return (Squares){taps.data, PANEL, 3 * block->reads.count * PANEL, block->reads.count * PANEL, taps.stride};
}

static void transform_and_multiply(const Job *job, Weights block, int64_t end, Squares inputs, Squares sums, int64_t tiles, float *scratch) {
  const Pass *pass = job->pass;
  const int length = job->tiling.side + 2;
  float *room = take(&scratch, taps_size(job));
  const Squares points = point_panels_at(scratch, job->tiling, job->block_reads, job->block_writes);
  Ahead ahead;
  for (int64_t index = 0; index * job->block_reads < pass->reads; index++) {
    block.reads = block_of(pass->reads, job->block_reads, index);
    const int is_last = end_of(block.reads) == pass->reads;
    const Weights next = {block.group, block_of(pass->reads, job->block_reads, is_last ? 0 : index + 1),
                          is_last ? (Range){end_of(block.writes), least(job->block_writes, end - end_of(block.writes))} : block.writes};
    const Squares taps = read_taps(job, &block, room);
    for (int point = 0; point < job->tiling.points; point++) {
      if (point % length == 0) CHOSEN(transform_weights)(job->tiling.side, point / length, &points, &taps, block.reads.count, block.writes.count);
      const Matrix result = matrix_of(sums, point);
      clear_ahead(&ahead, FLOAT32, tiles, block.reads.count, block.writes.count);
      fetch_weights(pass, &next, job->tiling.points, point, &ahead);
      multiply(&(Block){part_of(matrix_of(inputs, point), 0, block.reads.first), panels_of(points, point % length), result,
                        index ? result : (Matrix){0}, tiles, block.reads.count, round_up(block.writes.count, PANEL), 1, .ahead = &ahead});
    }
  }
}

static void convolve_part(void *opaque, int64_t index, float *scratch) {
  const Job *job = opaque;
  const Pass *pass = job->pass;
  const Tiling tiling = job->tiling;
  const int64_t group = index / job->column_parts % pass->groups, row_part = index / job->column_parts / pass->groups;
  const Range all = share_of(tiling.count, 1, job->row_parts, row_part);
  const Range writes = share_of(pass->writes, PANEL, job->column_parts, index % job->column_parts);
  const Squares read = take_pixels(&scratch, pass, tiling, pass->reads);
  const Squares written = take_pixels(&scratch, pass, tiling, job->block_writes);
  const Squares inputs = matrices_at(take(&scratch, matrices_size(tiling, job->chunk, pass->reads)), tiling, job->chunk, pass->reads);
  const Squares sums = matrices_at(take(&scratch, matrices_size(tiling, job->chunk, job->block_writes)), tiling, job->chunk, job->block_writes);
  for (int64_t turn = 0; turn * job->chunk < all.count; turn++) {
    const Range tiles = moved(block_of(all.count, job->chunk, turn), all.first);
    read_tiles(pass, tiling, FROM_INPUTS, tiles, (Range){group * pass->reads, pass->reads}, read, inputs);
    for (int64_t column = 0; column * job->block_writes < writes.count; column++) {
      const Weights block = {group, .writes = moved(block_of(writes.count, job->block_writes, column), writes.first)};
      transform_and_multiply(job, block, end_of(writes), inputs, sums, tiles.count, scratch);
      write_tiles(pass, tiling, row_part, tiles, moved(block.writes, group * pass->writes), written, sums);
    }
  }
}

int convolve_by_winograd(Call *call, Pass *pass) {
  Job job = {pass, tiling_of(pass, winograd_side(pass))};
  const Tiling tiling = job.tiling;
  const int64_t parts = count_ranges(count_tasks(pass, tiling.count / CHUNK), pass->groups);
  job.block_reads = block_size(pass->reads, PANEL, BLOCK_READS);
  job.block_writes = block_size(pass->writes, PANEL, TILE_WIDTH);
  job.column_parts = least(count_ranges(parts, count_ranges(tiling.count, CHUNK)), count_ranges(pass->writes, 2 * PANEL));
  job.row_parts = least(count_ranges(parts, job.column_parts), tiling.count);
  if (pass->groups > 1) job.row_parts = greatest(job.row_parts, tiling.count / (2 * CHUNK));
  job.chunk = block_size(count_ranges(tiling.count, job.row_parts), STRIP, CHUNK);
  if (!start_measuring(call, pass, job.row_parts)) return 0;
  const int64_t weights = taps_size(&job) + POINTS * point_panels_size(job.block_reads, job.block_writes);
  const int64_t scratch = pixels_size(pass->reads) + pixels_size(job.block_writes) + matrices_size(tiling, job.chunk, pass->reads) +
                          matrices_size(tiling, job.chunk, job.block_writes) + weights;
  for_tasks(call, job.row_parts * pass->groups * job.column_parts, scratch, convolve_part, &job);
  return 1;
}

/* For the weight's gradient, each point's product is over the tiles, for a few outputs at a time. */
enum { GRAD_CHUNK = 64, BLOCK_WRITES = 256, OUTPUTS_AT_ONCE = 4 * STRIP };

typedef struct {
  WeightSums sums;
  Tiling tiling;
  int64_t chunk;
} GradJob;

static void sum_block(void *opaque, int64_t index, float *scratch) {
  const GradJob *job = opaque;
  const Pass *pass = job->sums.pass, of_grad = {pass->to, .source = pass->target, .bfloat16 = pass->bfloat16};
  const Tiling tiling = job->tiling;
  const WeightBlock block = weight_block(&job->sums, index);
  const Range all = share_of(tiling.count, 1, job->sums.shares, block.share);
  const int64_t reads = job->sums.block_reads, writes = job->sums.block_writes, width = round_up(block.reads.count, PANEL);
  const Squares read = take_pixels(&scratch, pass, tiling, reads), read_grad = take_pixels(&scratch, pass, tiling, writes);
  const Squares inputs = point_panels_at(take(&scratch, tiling.points * point_panels_size(job->chunk, reads)), tiling, job->chunk, reads);
  const Squares grads = matrices_at(take(&scratch, matrices_size(tiling, job->chunk, writes)), tiling, job->chunk, writes);
  const Squares products = matrices_at(take(&scratch, matrices_size(tiling, OUTPUTS_AT_ONCE, reads)), tiling, OUTPUTS_AT_ONCE, reads);
  for (int64_t turn = 0; turn * job->chunk < all.count; turn++) {
    const Range tiles = moved(block_of(all.count, job->chunk, turn), all.first);
    const int is_last = end_of(tiles) == end_of(all);
    read_tiles(pass, tiling, FROM_INPUTS, tiles, block.reads, read, inputs);
    read_tiles(&of_grad, tiling, FROM_OUTPUTS, tiles, block.writes, read_grad, grads);
    for (int64_t part = 0; part * OUTPUTS_AT_ONCE < block.writes.count; part++) {
      const Range outputs = block_of(block.writes.count, OUTPUTS_AT_ONCE, part);
      for (int point = 0; point < tiling.points; point++) {
        const Matrix flipped = {matrix_of(grads, point).data + outputs.first, 1};
        multiply(&(Block){flipped, panels_of(inputs, point), matrix_of(products, point), {0}, outputs.count, tiles.count, width, grads.next});
      }
      const int64_t stride = skewed(width), kept = all.count > job->chunk ? outputs.first : 0;
      const Squares taps = {scratch + kept * 9 * stride, 9 * stride, 3 * stride, stride, PANEL};
      CHOSEN(transform)(turn ? ONTO_WEIGHTS : TO_WEIGHTS, tiling.side, &taps, &products, outputs.count, width);
      if (is_last && pass->bfloat16 && job->sums.shares == 1) round_rows((Matrix){taps.data, stride}, 9 * outputs.count, width);
      if (is_last) store_weight_sums(pass, part_of(block.result, outputs.first, 0), (Matrix){taps.data, taps.next}, outputs.count, block.reads.count, stride);
    }
  }
}

int sum_weights_by_winograd(Call *call, Pass *pass) {
  GradJob job = {{pass, block_size(pass->reads, TILE_WIDTH, BLOCK_READS), block_size(pass->writes, PANEL, BLOCK_WRITES)}, tiling_of(pass, winograd_side(pass))};
  const Tiling tiling = job.tiling;
  if (!plan_weight_sums(call, &job.sums, pass->phases->positions)) return 0;
  const int64_t reads = job.sums.block_reads, writes = job.sums.block_writes;
  job.chunk = block_size(count_ranges(tiling.count, job.sums.shares), 1, GRAD_CHUNK);
  const int64_t scratch = pixels_size(reads) + pixels_size(writes) + tiling.points * point_panels_size(job.chunk, reads) +
                          matrices_size(tiling, job.chunk, writes) + matrices_size(tiling, OUTPUTS_AT_ONCE, reads) + 9 * writes * skewed(reads);
  for_tasks(call, job.sums.tasks, scratch, sum_block, &job);
  add_weight_shares(call, &job.sums);
  return 1;
}
