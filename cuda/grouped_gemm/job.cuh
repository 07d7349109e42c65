// What the kernels of a grouped GEMM are told. src/kernels/grouped_gemm/cuda/mod.rs mirrors the
// structs.
//
// Each group's result is `a b^T`. The groups divide either the rows of `a` and of the result, or,
// for a weight gradient, K of both operands.
#pragma once
#include "../activation/formulas.cuh"
#include "plan.cuh"
#include "values.cuh"

// A matrix for each group. Strides count elements. Both pointers are null when it is absent.
struct Matrices {
  char* data;
  char* const* table;  // each group's address, if they are listed
  size_t group_stride, start_stride, stride;
  Kind kind;

  DEVICE bool exists() const { return data || table; }

  DEVICE char* at(const Slot& slot, size_t row, size_t column) const {
    if (!exists()) return nullptr;
    const size_t skipped = slot.group * group_stride + slot.start * start_stride;
    return (table ? table[slot.group] : data) + (skipped + row * stride + column) * bytes_of(kind);
  }
};

enum class Gelu : int { NONE, TANH, ERF };

// Without the derivative, the value takes half the instructions. Both tails stay accurate.
struct LeanGeluTanh : GeluTanh {
  DEVICE float value(float x) const {
    return x * reciprocal(1.f + power_of_two(x * fmaf(x * x, -LOG2_E * CUBIC, -LOG2_E * LINEAR)));
  }
};

template <class Body>
DEVICE void with_gelu(Gelu gelu, Body body) {
  if (gelu == Gelu::TANH) {
    body(LeanGeluTanh{});
  } else {
    body(GeluErf{});
  }
}

// The rows that a warp finishes together, and whose sum is one term of a bias gradient.
constexpr int STRIP_ROWS = 16;

// Where a group's strips start among all.
DEVICE size_t first_strip(const Slot& slot) { return slot.start / STRIP_ROWS + slot.group; }

// One block's work. The pointers lead to its first element.
struct alignas(16) Tile {
  const Element *a, *b;
  char *result, *before_gelu;
  const char* bias;
  char* sums;
  int rows, columns, k;
  bool vacant;  // it belongs to no rows, or to no group
  bool side_by_side;
};

// The epilogue of linear_cross_entropy, on Hopper and with one group. All are null otherwise.
struct ExpEpilogue {
  const float* shifts;  // the result is e^(product - shift), with a shift for each row
  float* sums;          // of that, [tiles across, rows]
  const int* gate;      // nothing happens while it is 0
};

struct Job {
  Plan* plan;
  Matrices a, b, result;
  Matrices before_gelu;  // written, or with `differentiates` read
  Matrices bias;
  // Where the groups divide K, the sums of `a` along it. Otherwise the result's sums over each
  // strip of rows, in f32.
  Matrices sums;
  ExpEpilogue exp_epilogue;
  int groups;
  int rows, columns, k;  // of each product, but for the one that the groups divide
  int a_transposed;      // and so the groups divide K
  int b_transposed;
  Gelu gelu;
  int differentiates, accumulates;
  const float* scales[2];  // of FP8 operands

  // One of the two tiles of `item`, which lies in `slot`. If ALONG_K, both operands are stored with
  // K as their lines, whatever the groups divide.
  template <int TILE_COLUMNS, bool ALONG_K = false>
  DEVICE Tile tile(const Slot& slot, unsigned item, int half) const {
    const int height = a_transposed ? rows : slot.rows;
    const Grid grid{tiles_over(height, TILE_ROWS), tiles_over(columns, TILE_COLUMNS)};
    const Grid::TileIndex place = grid.place(item - slot.first_item, half);
    const int row = place.row * TILE_ROWS, column = place.column * TILE_COLUMNS;

    Tile tile{};
    tile.rows = min(height - row, TILE_ROWS), tile.columns = min(columns - column, TILE_COLUMNS);
    tile.vacant = slot.rows == 0 || slot.group == groups, tile.side_by_side = place.side_by_side;
    tile.result = result.at(slot, row, column);
    tile.before_gelu = before_gelu.at(slot, row, column);
    if (a_transposed && column == 0) tile.sums = sums.at(slot, 0, row);
    if (tile.vacant) return tile;

    tile.k = a_transposed ? slot.rows : k;
    tile.a = reinterpret_cast<Element*>(a_transposed && !ALONG_K ? a.at(slot, 0, row)
                                                                 : a.at(slot, row, 0));
    tile.b = reinterpret_cast<Element*>(b_transposed && !ALONG_K ? b.at(slot, 0, column)
                                                                 : b.at(slot, column, 0));
    tile.bias = bias.at(slot, 0, column);
    if (!a_transposed) tile.sums = sums.at({}, first_strip(slot) + row / STRIP_ROWS, column);
    if (exp_epilogue.shifts) {
      tile.bias = reinterpret_cast<const char*>(exp_epilogue.shifts + row);
      tile.sums = reinterpret_cast<char*>(exp_epilogue.sums + size_t(place.column) * height + row);
    }
    return tile;
  }

  // For kernels with a block for each tile. A whole warp calls it.
  template <int TILE_COLUMNS>
  DEVICE Tile tile_of_block() const {
    const unsigned item = blockIdx.x / 2;
    return item < plan->items ? tile<TILE_COLUMNS>(plan->find(item, groups), item, blockIdx.x % 2)
                              : Tile{};
  }

  // What a tile with a K of 0 holds.
  DEVICE float empty_product(const Tile& tile) const { return tile.vacant ? plan->vacancy : 0.f; }

  // Finishes the sum of one line of `a` along K.
  DEVICE void store_line_sum(const Tile& tile, int row, float sum) const {
    if (row >= tile.rows || (tile.vacant && accumulates)) return;
    const float start = accumulates ? load_value(tile.sums, sums.kind, row) : empty_product(tile);
    store_value(tile.sums, sums.kind, row, start + sum);
  }
};
