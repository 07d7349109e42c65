// The tile scheduler. A work item holds some rows of the scores, and walks along their columns in
// steps. The rows are queries, or in the pass BY_KEYS they are keys.
#pragma once
#include "job.cuh"

// Which columns each row sees. Both count from the start of their sequence.
struct MaskBounds {
  Range diagonals;  // of column - row
  Range rows, columns;
  const unsigned char* holes;  // the padding, if it hides keys within those ranges

  DEVICE Range seen_by(int row) const {
    return columns.within({row + diagonals.from, row + diagonals.to});
  }

  // Empty ones come as {0, 0}.
  DEVICE Range seen_by_any(Range some) const {
    some = some.within(rows);
    const Range seen{seen_by(some.from).from, seen_by(some.to - 1).to};
    return some.length() > 0 && diagonals.length() > 0 && seen.length() > 0 ? seen : Range{};
  }

  DEVICE MaskBounds transposed() const {
    return {{1 - diagonals.to, 1 - diagonals.from}, columns, rows, holes};
  }
};

// An item is a slot of one line, which is one or several heads of a sample. Mirrored in
// src/kernels/attention/cuda/shapes.rs.
//
// Items of a line that start together read the same columns together, and the L2 cache serves all
// but one. So most lines go whole. The last ones go abreast, their longest slots first, so that no
// long item is left to the end: a `band` of each line at a time, and then singly. Where an item
// waits for the one before it in its line, a `bundle` of whole lines take turns, which keeps them
// apart.
struct Schedule {
  unsigned items, lines, slots;
  int rows, heads;  // of an item; by keys, `heads` counts those that it walks through
  unsigned whole_lines, bundle, band, banded_slots;

  DEVICE uint2 line_and_slot(unsigned item) const {
    if (item < whole_lines * slots)
      return {item / bundle / slots * bundle + item % bundle, item / bundle % slots};
    const unsigned rest = item - whole_lines * slots, abreast = lines - whole_lines;
    const unsigned width = rest < banded_slots * abreast ? band : 1, bunch = rest / width;
    return {whole_lines + bunch % abreast, bunch / abreast * width + rest % width};
  }
};

struct Work {
  int sample, head, key_head;  // `head` is the first of the queries'
  Range queries, keys;         // the sequence's tokens
  int first_row;
  int first_column, steps;
  int first_stats;  // the sequence's, in each head
  MaskBounds bounds;

  // By keys the steps go backwards, so that the items of a line all start at the same end.
  template <bool BY_KEYS, int STEP>
  DEVICE int column(int step) const {
    return first_column + (BY_KEYS ? steps - 1 - step : step) * STEP;
  }

  DEVICE size_t stats_index(const Job& job, int of_head, unsigned query) const {
    return job.stats_index(sample, of_head, first_stats + query / RowStats::ROWS);
  }
};

// False for a slot without a tile. A step has STEP columns.
template <bool BY_KEYS, int STEP>
DEVICE bool find_work(const Job& job, const Schedule& schedule, unsigned item, Work& work) {
  const uint2 place = schedule.line_and_slot(item);
  const unsigned lines_of_sample = job.queries.heads / schedule.heads;
  const int slot = BY_KEYS ? place.y : schedule.slots - 1 - place.y, segments = job.segments();
  const Tokens& rows = BY_KEYS ? job.keys : job.queries;
  const int segment = rows.segment_of(slot, segments, schedule.rows);
  work.sample = place.x / lines_of_sample;
  work.head = place.x % lines_of_sample * schedule.heads;
  work.key_head = work.head / job.group();
  work.queries = job.queries.range(segment, segments);
  work.keys = job.keys.range(segment, segments);
  work.first_stats = job.queries.first_slot(segment, segments, RowStats::PADDED_ROWS) *
                     (RowStats::PADDED_ROWS / RowStats::ROWS);
  const unsigned tile = slot - rows.first_slot(segment, segments, schedule.rows);
  if (tile >= tiles_over((BY_KEYS ? work.keys : work.queries).length(), schedule.rows))
    return false;
  work.first_row = tile * schedule.rows;

  const int shift = work.keys.length() - work.queries.length();
  MaskBounds bounds{{shift - job.before, shift + job.after + 1},
                    {0, work.queries.length()},
                    {0, work.keys.length()},
                    nullptr};
  if (job.queries.offsets && (segment == 0 || segment == segments - 1)) bounds.columns = {};
  if (job.padding) {
    const KeptKeys kept = job.plan->kept[work.sample];
    const int start = work.keys.from;
    bounds.columns = bounds.columns.within({kept.range.from - start, kept.range.to - start});
    if (kept.has_holes) bounds.holes = job.padding + size_t(work.sample) * job.keys.count + start;
  }
  work.bounds = bounds = BY_KEYS ? bounds.transposed() : bounds;
  const Range seen = bounds.seen_by_any({work.first_row, work.first_row + schedule.rows});
  // Steps over queries keep to the tiles of their statistics.
  work.first_column = BY_KEYS ? seen.from / STEP * STEP : seen.from;
  work.steps = tiles_over(seen.to - work.first_column, STEP);
  return true;
}
