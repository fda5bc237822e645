/* Cuts a product into parts for the threads, and each part into blocks for the caches.
 *
 * A block of the right factor is packed, and stays in the second-level cache while groups of rows pass by. Meanwhile the
 * product fetches what comes next, so that packing never waits for memory. */
#include "products/gemm.h"
#include "products/packing.h"

/* A packed block of the right factor shares the cache with the source of the next, and with the left factor. */
enum { BLOCK_WORDS = 48 << 10, WIDEST_BLOCK = 512 };

/* Memory is slow to give short runs. So a block is deep only if its source lies that way, or it is wide all the same. */
enum { BLOCK_DEPTH = 384, DEEP_BLOCK = 768 };

/* A part keeps so much of the left factor packed. A block of it up to the second size stays in cache by itself. */
enum { PACKED_LEFT_WORDS = 1 << 19, CACHED_WORDS = 1 << 16 };

enum { TILE_WIDTH = 4 * PANEL, AHEAD_FLOATS = sizeof(Ahead) / sizeof(float) };

typedef struct {
  int64_t row, rows, k, depth, column, width;
} Extent;

INLINE int fetches(const Gemm *job) { return job->rows * (job->depth + job->width) + job->depth * job->width > CACHED_WORDS; }
INLINE int packs_left(const Gemm *job) { return job->flips_left || job->bfloat16; }
INLINE int64_t packed_stride(const Gemm *job) { return skewed(words_for(format_for(job->bfloat16), job->block_depth)); }

/* Where part `index` of `parts` begins, when `count` is shared out in multiples of `unit`. */
INLINE int64_t part_start(int64_t count, int64_t unit, int64_t index, int64_t parts) {
  return least(count, count_ranges(count, unit) * index / parts * unit);
}

static Extent block_at(const Gemm *job, Extent part, int64_t row, int64_t k, int64_t column) {
  return (Extent){row,    least(job->block_rows, part.row + part.rows - row),
                  k,      least(job->block_depth, job->depth - k),
                  column, least(job->block_width, part.column + part.width - column)};
}

/* Goes along the columns first, then the depth, then the rows. The block behind the last has no rows. */
static Extent next_block(const Gemm *job, Extent part, Extent block) {
  if (block.column + block.width < part.column + part.width) return block_at(job, part, block.row, block.k, block.column + block.width);
  if (block.k + block.depth < job->depth) return block_at(job, part, block.row, block.k + block.depth, part.column);
  return block_at(job, part, block.row + block.rows, 0, part.column);
}

static Source left_of(const Gemm *job, Extent at) {
  return job->flips_left ? source_part(source_of(job->left), at.k, at.row) : source_part(source_of(job->left), at.row, at.k);
}

static Source right_of(const Gemm *job, Extent at) {
  const Source right = {job->right.data, job->right.stride, job->right.picks, job->right_is_bfloat16};
  return job->flips_right ? source_part(right, at.column, at.k) : source_part(right, at.k, at.column);
}

VECTORIZED static void add_rows(Ahead *ahead, Source source, int64_t begin, int64_t end, int64_t width) {
  for (int64_t row = begin; row < end && ahead->count < ahead->room; row++) add_ahead(ahead, source_row(source, row), bytes_of(source, width));
}

/* One task. */
typedef struct {
  const Gemm *job;
  Extent part;
  Panels right;
  Matrix packed_left;
  float *rounded_bias;
  Ahead *ahead;
} Work;

/* With one block across, no packed row is needed twice. */
static Matrix packed_rows(const Work *work, Extent block, int64_t row) {
  return part_of(work->packed_left, work->part.width > work->job->block_width ? row - block.row : 0, 0);
}

/* Asks for the rows of the left factor that a group within this block reads. */
static void fetch_left(const Work *work, Extent block, Extent group) {
  const Gemm *job = work->job;
  const int64_t words = words_for(work->right.format, group.depth);
  const int is_first = block.column == work->part.column;
  if (!is_first && block.rows * words <= CACHED_WORDS) return;
  if (!is_first && packs_left(job)) add_rows(work->ahead, source_of(packed_rows(work, block, group.row)), 0, group.rows, words);
  else if (job->flips_left) add_rows(work->ahead, left_of(job, group), 0, group.depth, group.rows);
  else add_rows(work->ahead, left_of(job, group), 0, group.rows, group.depth);
}

/* Asks for the share of the next block's right factor that falls to this group. */
static void fetch_right(const Work *work, Extent block, Extent group, Extent next) {
  const Gemm *job = work->job;
  const int64_t rows = job->flips_right ? next.width : next.depth, done = group.row - block.row;
  add_rows(work->ahead, right_of(job, next), rows * done / block.rows, rows * (done + group.rows) / block.rows,
           job->flips_right ? next.depth : next.width);
}

static void fetch_like_result(const Work *work, const float *data, Extent group) {
  const Source like = {data, work->job->result.stride, work->job->result.picks};
  if (data) add_rows(work->ahead, source_part(like, group.row, group.column), 0, group.rows, group.width);
}

static Extent group_at(const Work *work, Extent block, int64_t row) {
  block.rows = least(rows_at_once(work->right.format), block.row + block.rows - row);
  block.row = row;
  return block;
}

static void plan_fetches(const Work *work, Extent block, Extent group, Extent next) {
  const Gemm *job = work->job;
  const int is_last = group.row + group.rows == block.row + block.rows;
  const Extent next_group = is_last ? group_at(work, next, next.row) : group_at(work, block, group.row + group.rows);
  clear_ahead(work->ahead, work->right.format, group.rows, group.depth, group.width);
  if (block.k + block.depth == job->depth) {
    fetch_like_result(work, job->epilogue.addend, group);
    fetch_like_result(work, job->epilogue.gate, group);
  }
  if (next.rows) fetch_right(work, block, group, next);
  if (next_group.rows) fetch_left(work, is_last ? next : block, next_group);
}

VECTORIZED static void epilogue_of_rows(const Gemm *job, Matrix part, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; row++)
    apply_epilogue(job->epilogue, job->result.data, row_of(part, row) - job->result.data, width);
}

INLINE int rounds_sums(const Gemm *job) { return job->bfloat16 && !job->keeps_sums && !job->accumulates; }
INLINE int adds_bias_last(const Gemm *job) { return job->bias && rounds_sums(job) && !job->rounds_bias; }

VECTORIZED static void add_to_rows(Matrix part, const float *bias, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; row++) {
    float *sums = row_of(part, row);
    SIMD for (int64_t i = 0; i < width; i++) sums[i] += bias[i];
  }
}

/* What the sums of a block start from. */
static Matrix bias_of(const Work *work, Extent block) {
  const Gemm *job = work->job;
  if (!job->bias || adds_bias_last(job)) return (Matrix){0};
  if (!rounds_sums(job)) return (Matrix){(float *)job->bias + block.column};
  for (int64_t i = 0; i < block.width; i++) work->rounded_bias[i] = to_bfloat16(job->bias[block.column + i]);
  return (Matrix){work->rounded_bias};
}

static void multiply_block(const Work *work, Extent block, Extent next) {
  const Gemm *job = work->job;
  const int is_complete = block.k + block.depth == job->depth;
  const Matrix bias = bias_of(work, block);
  pack_right(work->right, right_of(job, block), block.depth, block.width, job->flips_right);
  for (Extent group = group_at(work, block, block.row); group.rows; group = group_at(work, block, group.row + group.rows)) {
    const Matrix left = packs_left(job) ? packed_rows(work, block, group.row) : part_of(job->left, group.row, group.k);
    const Matrix result = part_of(job->result, group.row, group.column);
    if (packs_left(job) && block.column == work->part.column)
      pack_left(left, left_of(job, group), group.rows, group.depth, job->flips_left, work->right.format);
    if (work->ahead) plan_fetches(work, block, group, next);
    multiply_packed(&(Block){left, work->right, result, block.k || job->accumulates ? result : bias, group.rows, group.depth,
                             group.width, 1, .rounds_result = rounds_sums(job) && is_complete,
                             .ahead = work->ahead});
    if (is_complete && adds_bias_last(job)) add_to_rows(result, job->bias + group.column, group.rows, group.width);
    if (is_complete) epilogue_of_rows(job, result, group.rows, group.width);
  }
}

static int64_t right_size(const Gemm *job) { return panels_size(words_for(format_for(job->bfloat16), job->block_depth), job->block_width); }

static void multiply_blocks(const Gemm *job, Extent part, float *scratch) {
  Work work = {job, part, .ahead = fetches(job) ? (Ahead *)take(&scratch, AHEAD_FLOATS) : NULL};
  work.right = panels_as(take(&scratch, right_size(job)), words_for(format_for(job->bfloat16), job->block_depth), job->bfloat16);
  work.rounded_bias = take(&scratch, job->block_width);
  work.packed_left = (Matrix){scratch, packed_stride(job)};
  for (Extent block = block_at(job, part, part.row, 0, part.column), next; block.rows; block = next)
    multiply_block(&work, block, next = next_block(job, part, block));
}

void multiply_part(void *opaque, int64_t index, float *scratch) {
  const Gemm *job = opaque;
  const int64_t row_part = index / job->column_parts, column_part = index % job->column_parts;
  Extent part = {.row = part_start(job->rows, STRIP, row_part, job->row_parts),
                 .column = part_start(job->width, PANEL, column_part, job->column_parts)};
  part.rows = part_start(job->rows, STRIP, row_part + 1, job->row_parts) - part.row;
  part.width = part_start(job->width, PANEL, column_part + 1, job->column_parts) - part.column;
  if (job->thin_form) {
    job->thin_form(job, part.row, part.rows, part.column, part.width);
    epilogue_of_rows(job, part_of(job->result, part.row, part.column), part.rows, part.width);
  } else {
    multiply_blocks(job, part, scratch);
  }
  const int64_t skipped = job->accumulates ? 0 : job->skipped, end = job->rows + part_start(skipped, 1, row_part + 1, job->row_parts);
  for (int64_t row = job->rows + part_start(skipped, 1, row_part, job->row_parts); row < end; row++) {
    memset(row_of(job->result, row) + part.column, 0, (size_t)part.width * sizeof(float));
    epilogue_of_rows(job, part_of(job->result, row, part.column), 1, part.width);
  }
}

INLINE int64_t largest_part(int64_t count, int64_t unit, int64_t parts) { return count_ranges(count_ranges(count, unit), parts) * unit; }

/* The size of equal blocks of at most about `most`. */
INLINE int64_t even_blocks(int64_t count, int64_t unit, int64_t most) {
  return greatest(unit, largest_part(count, unit, greatest(1, count_ranges(count, most))));
}

/* To read and pack an element takes as long as so many multiplications. */
enum { RIGHT_COST = 24, LEFT_COST = 8, PACKED_LEFT_COST = 24 };

typedef struct {
  int64_t down, across, cost;
} Cut;

/* Each part reads its own rows of the left factor, and packs its own columns of the right one. */
static Cut cheapest_cut(const Gemm *job, int64_t parts) {
  Cut best = {parts, 1, INT64_MAX};
  for (int64_t across = 1; across <= least(parts, count_ranges(job->width, PANEL)); across++) {
    const int64_t rows = largest_part(job->rows, STRIP, parts / across), width = largest_part(job->width, PANEL, across);
    const int64_t cost = parts * (rows * width + RIGHT_COST * width + (packs_left(job) ? PACKED_LEFT_COST : LEFT_COST) * rows);
    if (cost < best.cost) best = (Cut){parts / across, across, cost};
  }
  return best;
}

/* Where that costs little, a thread gets several parts of at least so many multiplications. A quicker one then takes more. */
enum { PART_WORK = 1 << 26, MOST_PARTS_EACH = 8 };

static Cut choose_cut(const Gemm *job, int64_t available) {
  const int64_t work = (job->rows + STRIP) * job->depth * job->width + job->skipped * job->width * LANES;
  const int64_t threads = least(available, 1 + work / THREAD_WORK);
  if (threads == 1) return (Cut){1, 1};
  const Cut coarse = cheapest_cut(job, threads);
  for (int64_t each = least(MOST_PARTS_EACH, work / threads / PART_WORK); each > 1; each--) {
    const Cut fine = cheapest_cut(job, threads * each);
    if (fine.cost <= coarse.cost + coarse.cost / 50) return fine;
  }
  return coarse;
}

int64_t plan_parts(Gemm *job, int64_t threads) {
  const Cut cut = choose_cut(job, threads);
  job->row_parts = cut.down;
  job->column_parts = cut.across;
  if (job->thin_form) return 0;
  const Format format = format_for(job->bfloat16);
  const int64_t rows = largest_part(job->rows, STRIP, job->row_parts), width = largest_part(job->width, PANEL, job->column_parts);
  const int64_t group = rows_at_once(format);
  const int64_t deepest = job->flips_right || format == PAIRS ? DEEP_BLOCK : BLOCK_DEPTH;
  job->block_depth = least(greatest(1, job->depth), even_blocks(job->depth, 2 * PANEL, deepest));
  const int64_t fitting = BLOCK_WORDS / words_for(format, job->block_depth) / TILE_WIDTH * TILE_WIDTH;
  job->block_width = least(width, even_blocks(width, TILE_WIDTH, least(WIDEST_BLOCK, greatest(TILE_WIDTH, fitting))));
  const int keeps_left = packs_left(job) && width > job->block_width;
  job->block_rows = keeps_left ? even_blocks(rows, group, PACKED_LEFT_WORDS / packed_stride(job)) : rows;
  const int64_t packed = keeps_left ? job->block_rows : packs_left(job) ? group : 0;
  return (fetches(job) ? round_up(AHEAD_FLOATS, PANEL) : 0) + right_size(job) + round_up(job->block_width, PANEL) + packed * packed_stride(job);
}

void run_gemm(Call *call, Gemm *job) {
  const int64_t scratch = plan_parts(job, call->threads);
  for_tasks(call, job->row_parts * job->column_parts, scratch, multiply_part, job);
}
