// How a grouped GEMM is cut into tiles. src/kernels/grouped_gemm/cuda/mod.rs mirrors the structs.
//
// An item of work is two tiles of one group that need the same part of one operand: one above the
// other, or side by side in a last odd row of tiles.
#pragma once
#include "../common/element.cuh"

constexpr int TILE_ROWS = 128, MAX_GROUPS = 1024;

struct alignas(16) Slot {
  unsigned group, start, rows, first_item;
};

// What gemm_groups.cu makes of the groups' ends.
struct alignas(16) Plan {
  unsigned items;
  unsigned claimed;  // counts the items that blocks have asked for
  float vacancy;     // the result where no rows are: zero, or NaN after bad ends
  // In the order of work. The rows past the last group follow as a group of their own.
  Slot slots[MAX_GROUPS + 1];

  // The slot that holds `item`, found by a whole warp.
  DEVICE Slot find(unsigned item, int groups) const {
    const int lane = threadIdx.x % WARP;
    for (int first = 0, count = groups + 1;;) {
      const int step = (count + WARP - 1) / WARP;
      const Slot slot = slots[first + min(lane * step, count - 1)];
      const int last =
          __popc(__ballot_sync(~0u, lane * step < count && slot.first_item <= item)) - 1;
      const auto found = [&](unsigned field) { return __shfl_sync(~0u, field, last); };
      if (step == 1)
        return {found(slot.group), found(slot.start), found(slot.rows), found(slot.first_item)};
      first += last * step, count = min(step, count - last * step);
    }
  }
};

// The tiles of one group's result.
struct Grid {
  unsigned rows, columns;

  // Items that run at once cover a square of about this side, so that the L2 cache serves most.
  static constexpr unsigned BAND = 8;

  struct TileIndex {
    unsigned row, column;
    bool side_by_side;
  };

  DEVICE unsigned stacked_items() const { return rows / 2 * columns; }
  DEVICE unsigned items() const { return stacked_items() + rows % 2 * tiles_over(columns, 2); }

  // The second tile of the last item may lie outside.
  DEVICE TileIndex place(unsigned item, int half) const {
    if (item >= stacked_items()) return {rows - 1, 2 * (item - stacked_items()) + half, true};
    const unsigned above = item / (BAND * columns) * BAND, within = item - above * columns;
    const unsigned height = min(BAND, rows / 2 - above);
    return {2 * (above + within % height) + half, within / height, false};
  }
};
