/* The gradient of a 3 x 3 weight by Winograd's algorithm. Each point's product is over the tiles, for a few outputs at a time. */
#include "convolutions/weight_sums.h"
#include "convolutions/winograd.h"

enum { CHUNK = 64, BLOCK_WRITES = 256, OUTPUTS_AT_ONCE = 4 * STRIP };

typedef struct {
  WeightSums sums;
  Tiling tiling;
  int64_t chunk;
} Job;

static void sum_block(void *opaque, int64_t index, float *scratch) {
  const Job *job = opaque;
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
      transform(turn ? ONTO_WEIGHTS : TO_WEIGHTS, tiling.side, taps, products, outputs.count, width);
      if (is_last && pass->bfloat16 && job->sums.shares == 1) round_rows((Matrix){taps.data, stride}, 9 * outputs.count, width);
      if (is_last) store_weight_sums(pass, part_of(block.result, outputs.first, 0), (Matrix){taps.data, taps.next}, outputs.count, block.reads.count, stride);
    }
  }
}

int sum_weights_by_winograd(Call *call, Pass *pass) {
  Job job = {{pass, block_size(pass->reads, TILE_WIDTH, BLOCK_READS), block_size(pass->writes, PANEL, BLOCK_WRITES)}, tiling_of(pass, winograd_side(pass))};
  const Tiling tiling = job.tiling;
  if (!plan_weight_sums(call, &job.sums, pass->phases->positions)) return 0;
  const int64_t reads = job.sums.block_reads, writes = job.sums.block_writes;
  job.chunk = block_size(count_ranges(tiling.count, job.sums.shares), 1, CHUNK);
  const int64_t scratch = pixels_size(reads) + pixels_size(writes) + tiling.points * point_panels_size(job.chunk, reads) +
                          matrices_size(tiling, job.chunk, writes) + matrices_size(tiling, OUTPUTS_AT_ONCE, reads) + 9 * writes * skewed(reads);
  for_tasks(call, job.sums.tasks, scratch, sum_block, &job);
  add_weight_shares(call, &job.sums);
  return 1;
}
