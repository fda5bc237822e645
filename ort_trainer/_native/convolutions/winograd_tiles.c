/* The transforms between pixels or taps and the points of Winograd's algorithm. */
#include "convolutions/winograd.h"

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

#define LOOPS "convolutions/winograd_loops.h"
#include "each_form.h"

void transform(int kind, int side, Squares to, Squares from, int64_t count, int64_t width) {
  CHOSEN(transform)(kind, side, &to, &from, count, width);
}

void transform_weights(int side, int row, Squares to, Squares from, int64_t depth, int64_t width) {
  CHOSEN(transform_weights)(side, row, &to, &from, depth, width);
}

/* Neighbouring tiles in one row of them. */
typedef struct {
  int64_t sample, top, left, count;
} TileRun;

static TileRun run_at(Tiling tiling, int64_t index, int64_t end) {
  const int64_t row = index / tiling.across, column = index % tiling.across;
  return (TileRun){row / tiling.down, row % tiling.down * tiling.side, column * tiling.side, least(least(RUN, end - index), tiling.across - column)};
}

void read_tiles(const Pass *pass, Tiling tiling, int kind, Range tiles, Range channels, Squares pixels, Squares to) {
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

void write_tiles(const Pass *pass, Tiling tiling, int64_t slot, Range tiles, Range channels, Squares pixels, Squares from) {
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
