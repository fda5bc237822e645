/* Brings blocks of a convolution's weight, which is [outputs, inputs, kernel elements], into panels. */
#include "convolutions/patches.h"

/* The block as it is stored: a row for each output. */
typedef struct {
  Matrix rows;
  int64_t count, width;
} Stored;

static Stored stored(const Pass *pass, const Weights *block) {
  const Range outputs = pass->is_adjoint ? block->reads : block->writes, inputs = pass->is_adjoint ? block->writes : block->reads;
  const int64_t first = block->group * (pass->is_adjoint ? pass->reads : pass->writes) + outputs.first;
  const Matrix all = {pass->weight, (pass->is_adjoint ? pass->writes : pass->reads) * pass->elements};
  return (Stored){part_of(all, first, inputs.first * pass->elements), outputs.count, inputs.count * pass->elements};
}

int64_t arranged_size(const Pass *pass, int64_t reads, int64_t writes) {
  if (pass->elements == 1) return 0;
  return round_up(pass->elements * (pass->is_adjoint ? writes * skewed(reads) : reads * skewed(writes)), PANEL);
}

/* With several elements, it gives a row for each element of each input. */
void arrange_weights(const Pass *pass, Weights *block, float *room) {
  const Stored from = stored(pass, block);
  block->arranged = pass->elements == 1 ? from.rows : (Matrix){room, skewed(from.count)};
  if (pass->elements > 1) transpose(block->arranged, from.rows, from.count, from.width);
}

Panels pack_taps(const Pass *pass, const Weights *block, const Phase *phase, int bfloat16, float *room) {
  const int64_t reads = block->reads.count, writes = block->writes.count, depth = phase->tap_count * reads;
  if (pass->elements == 1) {
    const Panels panels = panels_as(room, depth, bfloat16);
    if (depth) (pass->is_adjoint ? pack : pack_transposed)(panels, block->arranged, depth, writes);
    return panels;
  }
  const Panels panels = panels_at(room, depth);
  for (int64_t tap = 0; tap < phase->tap_count; tap++) {
    const Matrix inputs = {row_of(block->arranged, phase->taps[tap].element), pass->elements * block->arranged.stride};
    (pass->is_adjoint ? pack_transposed : pack)(panels_from(panels, tap * reads, 0), inputs, reads, writes);
  }
  return round_panels(panels, depth, writes, bfloat16);
}

void fetch_weights(const Pass *pass, const Weights *block, int64_t shares, int64_t index, Ahead *ahead) {
  const Stored from = stored(pass, block);
  const Range rows = share_of(from.count, 1, shares, index);
  for (int64_t row = rows.first; row < end_of(rows); row++) add_ahead(ahead, row_of(from.rows, row), from.width * sizeof(float));
}
