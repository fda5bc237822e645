/* What attention does to a panel of scores before softmax, and the dropout after it. */
#include "attention/attention.h"

INLINE float hyperbolic_tangent(float x) {
  const float square = x * x, decayed = exp_of_negative(-2 * fabsf(x));
  const float series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835))));
  return square < 1.0f / 16 ? series : copysignf((1 - decayed) / (1 + decayed), x);
}

VECTORIZED static void cap_scores(float *scores, float *slopes, int64_t keys, float scale, float cap) {
  for (int64_t key = 0; key < keys; key++, scores += SCORES_STRIDE, slopes += PANEL) EACH_LANE {
    const float curve = hyperbolic_tangent(scores[lane] * scale);
    scores[lane] = cap * curve;
    slopes[lane] = 1 - curve * curve;
  }
}

VECTORIZED static void add_mask(float *restrict scores, const float *restrict mask, int64_t keys, float scale, float fill, float *restrict peaks) {
  const float marker = fill ? FILLED : NAN;
  float peak[PANEL];
  EACH_LANE peak[lane] = peaks[lane];
  for (int64_t key = 0; key < keys; key++, scores += SCORES_STRIDE, mask += PANEL) EACH_LANE {
    const float score = scores[lane] * scale + mask[lane];
    peak[lane] = larger(scores[lane] = mask[lane] == marker ? fill : score, peak[lane]);
  }
  EACH_LANE peaks[lane] = peak[lane];
}

VECTORIZED static void hide_outside(float *restrict scores, const Queries *restrict block, Area panel, float scale, float *restrict peaks) {
  float peak[PANEL];
  uint32_t offset[PANEL], length[PANEL];
  EACH_LANE {
    peak[lane] = peaks[lane];
    offset[lane] = (uint32_t)panel.key - (uint32_t)block->lane_begin[panel.query + lane];
    length[lane] = (uint32_t)(block->lane_end[panel.query + lane] - block->lane_begin[panel.query + lane]);
  }
  for (uint32_t key = 0; key < panel.keys; key++, scores += SCORES_STRIDE) EACH_LANE {
    const float score = scores[lane] * scale;
    peak[lane] = larger(scores[lane] = offset[lane] + key < length[lane] ? score : -INFINITY, peak[lane]);
  }
  EACH_LANE peaks[lane] = peak[lane];
}

VECTORIZED static void raise_peaks(const float *restrict scores, int64_t keys, float *restrict peaks) {
  float peak[PANEL];
  EACH_LANE peak[lane] = peaks[lane];
  for (int64_t key = 0; key < keys; key++, scores += SCORES_STRIDE) EACH_LANE peak[lane] = larger(scores[lane], peak[lane]);
  EACH_LANE peaks[lane] = peak[lane];
}

/* The keys of a panel that all its queries see. */
static Area open_part(const Queries *block, Area panel) {
  int64_t begin = panel.key, end = panel.key + panel.keys;
  for (int64_t at = panel.query; at < panel.query + PANEL; at++) begin = greatest(begin, block->lane_begin[at]), end = least(end, block->lane_end[at]);
  return (Area){begin < end ? begin : panel.key, greatest(0, end - begin), panel.query, panel.queries};
}

void finish_scores(const Attention *job, const Queries *block, Area panel, float *scores, Room *room, float *wanted_peaks) {
  const float scale = job->cap ? 1 : job->score_scale;
  float unwanted[PANEL] = {0}, *peaks = wanted_peaks ? wanted_peaks : unwanted;
  if (job->cap) cap_scores(scores, room->slopes, panel.keys, job->score_scale / job->cap, job->cap);
  if (block->is_plain) {
    const Area open = scale == 1 ? open_part(block, panel) : (Area){panel.key};
    const int64_t before = open.key - panel.key, after = before + open.keys;
    if (before) hide_outside(scores, block, (Area){panel.key, before, panel.query}, scale, peaks);
    if (wanted_peaks) raise_peaks(scores + before * SCORES_STRIDE, open.keys, peaks);
    if (after < panel.keys) hide_outside(scores + after * SCORES_STRIDE, block, (Area){panel.key + after, panel.keys - after, panel.query}, scale, peaks);
    return;
  }
  const Matrix rows = {row_in(&job->mask, block->sample, 0, 0) + panel.key, 1, block->mask_rows + panel.query};
  transpose((Matrix){room->mask, PANEL}, rows, PANEL, panel.keys);
  add_mask(scores, room->mask, panel.keys, scale, job->fill, peaks);
}

/* A word has the draws of two keys. A row that starts in the middle of one takes a half from each of two. */
VECTORIZED static void draw_panel(Dropout dropout, const Queries *restrict block, Area panel, float *restrict factors) {
  uint32_t position[PANEL], word[PANEL], is_odd[PANEL];
  float kept[PANEL];
  EACH_LANE {
    position[lane] = block->first_word[panel.query + lane] + (uint32_t)(panel.key / 2);
    word[lane] = random_word(dropout, position[lane]);
    is_odd[lane] = block->starts_odd[panel.query + lane];
    kept[lane] = dropout.scale * block->factors[panel.query + lane];
  }
  for (uint32_t pairs = 1; 2 * pairs < panel.keys + 2; pairs++, factors += 2 * PANEL) EACH_LANE {
    const uint32_t now = word[lane], next = word[lane] = random_word(dropout, position[lane] + pairs);
    const uint32_t pair = is_odd[lane] ? now >> 16 | next << 16 : now;
    const float factor = kept[lane];
    factors[lane] = (int32_t)(pair & 0xFFFF) < dropout.threshold ? 0 : factor;
    factors[PANEL + lane] = (int32_t)(pair >> 16) < dropout.threshold ? 0 : factor;
  }
}

Lanes weight_factors(const Attention *job, const Queries *block, Area panel, Room *room) {
  if (!job->drops) return (Lanes){block->factors + panel.query, 0};
  draw_panel(job->dropout, block, panel, room->factors);
  return (Lanes){room->factors, PANEL};
}
