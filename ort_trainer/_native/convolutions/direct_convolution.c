/* A convolution or its adjoint as the product of its patches with its weights.
 *
 * A block of weights is packed and stays in the second-level cache, while the patches of a few positions at a time are
 * copied together and pass by. Meanwhile the product fetches what comes next. */
#include "convolutions/patches.h"

enum { BLOCK_WORDS = 1 << 16, BLOCK_DEPTH = 576, TILE_WIDTH = 4 * PANEL };

typedef struct {
  const Pass *pass;
  int64_t row_parts, column_parts;
  int64_t block_reads, block_writes, block_depth, chunk;
} Job;

/* One task. */
typedef struct {
  const Job *job;
  int64_t row_part;
  Range writes;
  Weights block, next;
  float *arranged, *panels;
  Matrix patches;
  int64_t *picks;
  Ahead *ahead;
} Work;

/* Goes along the depth first. The block behind the last writes nothing. */
static Weights block_after(const Work *work, Weights block) {
  const int64_t reads = work->job->pass->reads, is_last = end_of(block.reads) == reads;
  const int64_t read = is_last ? 0 : end_of(block.reads), write = is_last ? end_of(block.writes) : block.writes.first;
  block.reads = (Range){read, least(work->job->block_reads, reads - read)};
  block.writes = (Range){write, least(work->job->block_writes, end_of(work->writes) - write)};
  return block;
}

static void plan_fetches(const Work *work, Range all, Range chunk, Range reads, Range writes, int64_t depth) {
  const Pass *pass = work->job->pass;
  const Range next = {end_of(chunk), least(chunk.count, end_of(all) - end_of(chunk))};
  clear_ahead(work->ahead, format_for(pass->bfloat16), chunk.count, depth, writes.count);
  if (pass->phase_count == 1 && end_of(work->block.reads) == pass->reads) {
    fetch_rows(work->ahead, pass->epilogue.addend, pass->to.channels, chunk, writes);
    fetch_rows(work->ahead, pass->epilogue.gate, pass->to.channels, chunk, writes);
  }
  if (pass->is_pointwise) fetch_rows(work->ahead, pass->source, pass->from.channels, next, reads);
  if (pass->phase_count == 1) fetch_rows(work->ahead, pass->target, pass->to.channels, next, writes);
  if (work->next.writes.count)
    fetch_weights(pass, &work->next, count_ranges(all.count, work->job->chunk), (chunk.first - all.first) / work->job->chunk, work->ahead);
}

static void multiply_phase(const Work *work, const Phase *phase) {
  const Job *job = work->job;
  const Pass *pass = job->pass;
  const Weights *block = &work->block;
  const Range all = share_of(phase->positions, STRIP, job->row_parts, work->row_part);
  const Range reads = moved(block->reads, block->group * pass->reads), writes = moved(block->writes, block->group * pass->writes);
  const int64_t depth = phase->tap_count * reads.count, is_complete = end_of(block->reads) == pass->reads;
  if (!all.count || (!depth && !is_complete)) return;
  const Panels weights = pack_taps(pass, block, phase, pass->bfloat16, work->panels);
  const Matrix bias = {pass->bias ? (float *)pass->bias + writes.first : NULL};
  for (int64_t index = 0; index * job->chunk < all.count; index++) {
    const Range chunk = moved(block_of(all.count, job->chunk, index), all.first);
    const Matrix patches = read_patches(pass, phase, chunk, reads, work->patches);
    const Matrix result = target_rows(pass, phase, chunk, writes.first, work->picks);
    plan_fetches(work, all, chunk, reads, writes, depth);
    multiply(&(Block){patches, weights, result, block->reads.first && depth ? result : bias, chunk.count, depth, writes.count, 1,
                      .rounds_result = pass->bfloat16 && is_complete, .ahead = work->ahead});
    if (is_complete) finish_rows(pass, work->row_part, result, chunk.count, writes);
  }
}

static void convolve_part(void *opaque, int64_t index, float *scratch) {
  const Job *job = opaque;
  const Pass *pass = job->pass;
  const int64_t column_part = index % job->column_parts, rest = index / job->column_parts;
  Ahead ahead;
  Work work = {job, rest / pass->groups, share_of(pass->writes, PANEL, job->column_parts, column_part), .ahead = &ahead};
  work.arranged = take(&scratch, arranged_size(pass, job->block_reads, job->block_writes));
  work.panels = take(&scratch, panels_size(job->block_depth, job->block_writes));
  work.picks = take_offsets(&scratch, job->chunk);
  work.patches = (Matrix){scratch, skewed(job->block_depth)};
  work.next = block_after(&work, (Weights){rest % pass->groups, {pass->reads}, {work.writes.first}});
  while (work.next.writes.count) {
    work.block = work.next;
    work.next = block_after(&work, work.block);
    arrange_weights(pass, &work.block, work.arranged);
    for (int64_t phase = 0; phase < pass->phase_count; phase++) multiply_phase(&work, &pass->phases[phase]);
  }
}

/* Each part copies its own patches and packs its own weights. An element of each takes as long as so many products. */
enum { PATCH_COST = 12, WEIGHT_COST = 32 };

static void choose_parts(Job *job) {
  const Pass *pass = job->pass;
  const int64_t positions = pass->phases[0].positions, panels = count_ranges(pass->writes, PANEL);
  const int64_t parts = count_ranges(count_tasks(pass, positions / (24 * WEIGHT_COST)), pass->groups);
  int64_t lowest = INT64_MAX;
  for (int64_t across = 1; across <= least(parts, panels); across++) {
    const int64_t rows = count_ranges(positions, parts / across), width = round_up(count_ranges(pass->writes, across), TILE_WIDTH);
    const int64_t cost = rows * width + WEIGHT_COST * width + PATCH_COST * rows;
    if (cost < lowest) lowest = cost, job->row_parts = parts / across, job->column_parts = across;
  }
  /* Groups share cache lines and pages, so all of them take their turn on a few positions before the next. */
  if (pass->groups > 1) job->row_parts = greatest(job->row_parts, positions / (32 * WEIGHT_COST));
}

int convolve_directly(Call *call, Pass *pass) {
  const Format format = format_for(pass->bfloat16);
  Job job = {pass};
  choose_parts(&job);
  int64_t taps = 1;
  for (int64_t phase = 0; phase < pass->phase_count; phase++) taps = greatest(taps, pass->phases[phase].tap_count);
  job.block_reads = block_size(pass->reads, PANEL, greatest(PANEL, BLOCK_DEPTH / taps));
  job.block_depth = job.block_reads * taps;
  const int64_t fitting = BLOCK_WORDS / words_for(format, job.block_reads * pass->elements) / TILE_WIDTH * TILE_WIDTH;
  job.block_writes = block_size(round_up(count_ranges(pass->writes, job.column_parts), PANEL), TILE_WIDTH, greatest(TILE_WIDTH, fitting));
  job.chunk = rows_at_once(format);
  if (!start_measuring(call, pass, job.row_parts)) return 0;
  const int64_t scratch = arranged_size(pass, job.block_reads, job.block_writes) + panels_size(job.block_depth, job.block_writes) +
                          round_up(2 * job.chunk, PANEL) + job.chunk * skewed(job.block_depth);
  for_tasks(call, job.row_parts * pass->groups * job.column_parts, scratch, convolve_part, &job);
  return 1;
}
