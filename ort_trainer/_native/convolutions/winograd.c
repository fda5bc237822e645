/* A convolution or its adjoint by Winograd's algorithm, and the choice of its tiles. */
#include "convolutions/winograd.h"

#include "products/amx.h"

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

/* A task takes a share of the tiles to a share of one group's outputs, in chunks. The transformed weights would be four
 * times as many, so each block of them is made where it is used, a row of points at a time. */
enum { CHUNK = 96 };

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
      if (point % length == 0) transform_weights(job->tiling.side, point / length, points, taps, block.reads.count, block.writes.count);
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
