// A convolution's three passes as implicit GEMMs. A block takes one tile of the result, and feeds
// it through a cp.async pipeline. The rows are always channels, so results leave in NCHW.
//
//   fprop   y  [outputs, pixels]       = filter    x  windows of x
//   dgrad   dx [inputs, pixels]        = filter^T  x  windows of dy, one phase of the stride
//   wgrad   dw [outputs, taps, inputs] = dy^T      x  windows of x, with split-K
//
// Each instruction set supplies an `Engine<ROWS>` with STAGES and `multiply`.
// src/kernels/conv/cuda/gemms.rs mirrors the structs.
#pragma once
#include "../common/kernel.cuh"
#include "../common/layout.cuh"
#include "operands.cuh"

constexpr int TILE_COLUMNS = 128;

// A warp's share of a tile, as fragments of 16 x 16 from left to right.
template <int DOWN, int ACROSS>
struct WarpTile {
  static constexpr int FRAGMENTS_DOWN = DOWN, FRAGMENTS_ACROSS = ACROSS;

  int first_row, first_column;
  float products[8 * DOWN * ACROSS] = {};

  // Calls `take(column, two)` with the products at `column` and the next, for each pair in the
  // thread's `nth` row.
  template <class Take>
  DEVICE void for_pairs_of(int nth, Take take) const {
    repeat<2 * ACROSS>([&](int j) {
      const float* two = products + nth / 2 * 8 * ACROSS + 4 * j + nth % 2 * 2;
      take(first_column + threadIdx.x % 4 * 2 + 8 * j, make_float2(two[0], two[1]));
    });
  }

  DEVICE int row(int nth) const { return first_row + threadIdx.x % WARP / 4 + 8 * nth; }
};

struct Tiling {
  Divisor row_tiles, column_tiles, groups;
  int rows, columns;
  int steps, steps_per_split;
};

struct Place {
  int row, column, group, split;
};

// Writes `[sample, group, row, pixel]`, with the bias.
struct ToPlanes {
  Element* data;
  Parameter bias;
  size_t sample_stride, row_stride;
  Divisor plane, rows_per_bias;
  int vector;  // the elements of a store, which planes and the address are a multiple of

  template <int ROWS, class Tile>
  DEVICE void store(const Tile& tile, const Tiling& tiling, const Place& at, char* memory) const {
    Element* const staged = reinterpret_cast<Element*>(memory);
    __syncthreads();
    repeat<2 * Tile::FRAGMENTS_DOWN>([&](int nth) {
      const int row = tile.row(nth), channel = at.group * tiling.rows + at.row + row;
      const bool is_biased = bias.data && at.row + row < tiling.rows;
      const float shift = is_biased ? bias[rows_per_bias.quotient(channel)] : 0.f;
      tile.for_pairs_of(nth, [&](int column, float2 two) {
        store_elements(staged + row * PITCH + column,
                       rounded<2>([&](int i) { return (i ? two.y : two.x) + shift; }));
      });
    });
    __syncthreads();
    const int rows = min(ROWS, tiling.rows - at.row);
    with_vector(vector, [&](auto unit) { copy_out<decltype(unit)>(staged, rows, tiling, at); });
  }

 private:
  // The padding spreads a fragment's rows over the banks. In f32 the stages have no room for it.
  static constexpr int PITCH = TILE_COLUMNS + (sizeof(Element) == 2 ? 8 : 0);

  template <class Unit>
  DEVICE void copy_out(const Element* staged, int rows, const Tiling& tiling,
                       const Place& at) const {
    constexpr int ACROSS = TILE_COLUMNS / Unit::COUNT, DOWN = GEMM_THREADS / ACROSS;
    const int column = threadIdx.x % ACROSS * Unit::COUNT, first = threadIdx.x / ACROSS;
    if (at.column + column >= tiling.columns) return;
    const auto [sample, pixel] = plane.divide(at.column + column);
    Element* to = data + sample * sample_stride + pixel +
                  (at.group * tiling.rows + at.row + first) * row_stride;
#pragma unroll 4
    for (int row = first; row < rows; row += DOWN, to += DOWN * row_stride) {
      store_elements(to, load_elements<Unit::COUNT>(staged + row * PITCH + column));
    }
  }
};

// Writes f32 partial sums, `[split, group, row, column]`. The columns are whole packs.
struct ToPartials {
  float* data;
  int accumulates;

  template <int ROWS, class Tile>
  DEVICE void store(const Tile& tile, const Tiling& tiling, const Place& at, char*) const {
    const size_t matrix = size_t(at.split) * tiling.groups.value + at.group;
    repeat<2 * Tile::FRAGMENTS_DOWN>([&](int nth) {
      const int row = at.row + tile.row(nth);
      if (row >= tiling.rows) return;
      float* const line = data + (matrix * tiling.rows + row) * tiling.columns + at.column;
      tile.for_pairs_of(nth, [&](int column, float2 two) {
        if (at.column + column >= tiling.columns) return;
        float2& sums = *reinterpret_cast<float2*>(line + column);
        sums = accumulates ? make_float2(sums.x + two.x, sums.y + two.y) : two;
      });
    });
  }
};

template <class A, class B, class Result>
struct Product {
  A a;
  B b;
  Result result;
};

template <template <int> class Engine, int ROWS, bool A_TRANSPOSED, bool B_TRANSPOSED, class A,
          class B, class Result>
DEVICE void implicit_gemm(const Product<A, B, Result>& product, const Tiling& tiling) {
  constexpr int STAGES = Engine<ROWS>::STAGES, A_BYTES = ROWS * BOX_ROW_BYTES;
  constexpr int STAGE_BYTES = A_BYTES + TILE_COLUMNS * BOX_ROW_BYTES;
  extern __shared__ __align__(BOX_ALIGNMENT) char memory[];

  // Blocks that run together share their columns, which are the larger operand, through L2.
  const auto [after_row, row_tile] = tiling.row_tiles.divide(blockIdx.x);
  const auto [after_column, column_tile] = tiling.column_tiles.divide(after_row);
  const auto [split, group] = tiling.groups.divide(after_column);
  const Place at{row_tile * ROWS, column_tile * TILE_COLUMNS, group, split};
  const int first = split * tiling.steps_per_split;
  const int steps = min(tiling.steps_per_split, tiling.steps - first);

  Loader<A, A_TRANSPOSED, ROWS> a(product.a, group, at.row);
  Loader<B, B_TRANSPOSED, TILE_COLUMNS> b(product.b, group, at.column);
  const auto start_copies = [&](int step, int stage) {
    if (step < steps) {
      b.start_copies(memory + stage * STAGE_BYTES + A_BYTES, (first + step) * STEP);
      a.start_copies(memory + stage * STAGE_BYTES, (first + step) * STEP);
    }
    commit_copies();
  };

  Engine<ROWS> engine;
  repeat<STAGES - 1>([&](int step) { start_copies(step, step); });
#pragma unroll 1
  for (int step = 0, stage = 0, vacant = STAGES - 1; step < steps; ++step) {
    await_copy_batches<STAGES - 2>();
    const char* tiles = memory + stage * STAGE_BYTES;
    engine.template multiply<A_TRANSPOSED, B_TRANSPOSED>(
        tiles, tiles + A_BYTES, [&] { start_copies(step + STAGES - 1, vacant); });
    vacant = stage, stage = stage + 1 < STAGES ? stage + 1 : 0;
  }
  product.result.template store<ROWS>(engine, tiling, at, memory);
}

using FpropWindows = Product<Matrix, Windows, ToPlanes>;
using FpropPlanes = Product<Matrix, Planes, ToPlanes>;
using DgradWindows = Product<TransposedFilter, Windows, ToPlanes>;
using DgradPlanes = Product<TransposedFilter, Planes, ToPlanes>;
using WgradWindows = Product<Matrix, Windows, ToPartials>;
using WgradMixed = Product<Planes, Windows, ToPartials>;
using WgradPlanes = Product<Planes, Planes, ToPartials>;

#define IMPLICIT_GEMM(name, Arguments, ...)                                                 \
  MIN_BLOCKS_KERNEL(name##_128, GEMM_THREADS, 2, (implicit_gemm<Engine, 128, __VA_ARGS__>), \
                    Arguments, Tiling)                                                      \
  MIN_BLOCKS_KERNEL(name##_64, GEMM_THREADS, 3, (implicit_gemm<Engine, 64, __VA_ARGS__>),   \
                    Arguments, Tiling)

// Defines every pass on the including file's `Engine`, with tiles of 128 rows and of 64.
#define IMPLICIT_GEMMS                                     \
  IMPLICIT_GEMM(fprop_windows, FpropWindows, false, false) \
  IMPLICIT_GEMM(fprop_planes, FpropPlanes, false, true)    \
  IMPLICIT_GEMM(dgrad_windows, DgradWindows, true, false)  \
  IMPLICIT_GEMM(dgrad_planes, DgradPlanes, true, true)     \
  IMPLICIT_GEMM(wgrad_windows, WgradWindows, true, true)   \
  IMPLICIT_GEMM(wgrad_mixed, WgradMixed, false, true)      \
  IMPLICIT_GEMM(wgrad_planes, WgradPlanes, false, false)
