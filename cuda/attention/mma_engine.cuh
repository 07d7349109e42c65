// Attention's products on mma.sync.
#pragma once
#include "../tile/mma.cuh"
#include "../tile/row_tile.cuh"

// For blocks.cuh.
struct Engine {
  using Weights = Fragment;

  static DEVICE Weights weights_of(const float* eight) { return round_fragment(eight); }

  template <int WIDTH, int N, int ROWS>
  static DEVICE void find_scores(float (&scores)[N], RowTile<ROWS> held, int row,
                                 RowTile<2 * N> streamed, int) {
    repeat<WIDTH / 16>([&](int k) {
      const Fragment left = load_fragment<false>(held.box(16 * k), row, 16 * k % BOX);
      repeat<N / 8>([&](int j) {
        multiply_fragments(scores + 8 * j, left,
                           load_fragment<false, true>(streamed.box(16 * k), 16 * j, 16 * k % BOX));
      });
    });
  }

  template <int N, int FRAGMENTS>
  static DEVICE void add_weighted(float (&sums)[N], const Weights (&weights)[FRAGMENTS],
                                  RowTile<16 * FRAGMENTS> streamed, int column) {
    streamed.memory = streamed.box(column);
    repeat<FRAGMENTS>([&](int k) {
      repeat<N / 8>([&](int j) {
        multiply_fragments(sums + 8 * j, weights[k],
                           load_fragment<true, true>(streamed.box(16 * j), 16 * j % BOX, 16 * k));
      });
    });
  }
};

// For a warp with two strips, in which each streamed fragment feeds twice the products.
// `left_of(i, strip)` gives a strip's fragments in turn.
struct TallEngine {
  static constexpr int STRIPS = 2;

  template <int ROWS>
  static DEVICE Fragment fragment_of(RowTile<ROWS> tile, int row, int i) {
    return load_fragment<false>(tile.box(16 * i), row, 16 * i % BOX);
  }

  template <int WIDTH, int N, class Left>
  static DEVICE void find_scores(float (&scores)[STRIPS][N], RowTile<2 * N> streamed,
                                 Left left_of) {
    multiply<WIDTH / 16>(scores, left_of, [&](int i, int j) {
      return load_fragment<false, true>(streamed.box(16 * i), 16 * j, 16 * i % BOX);
    });
  }

  template <int N, int ROWS, class Left>
  static DEVICE void add_weighted(float (&sums)[STRIPS][N], RowTile<ROWS> streamed, Left left_of) {
    multiply<ROWS / 16>(sums, left_of, [&](int i, int j) {
      return load_fragment<true, true>(streamed.box(16 * j), 16 * j % BOX, 16 * i);
    });
  }

 private:
  template <int DEPTH, int N, class Left, class Right>
  static DEVICE void multiply(float (&sums)[STRIPS][N], Left left_of, Right right_of) {
    repeat<DEPTH>([&](int i) {
      Fragment left[STRIPS];
      repeat<STRIPS>([&](int s) { left[s] = left_of(i, s); });
      repeat<N / 8>([&](int j) {
        const Fragment right = right_of(i, j);
        repeat<STRIPS>([&](int s) { multiply_fragments(sums[s] + 8 * j, left[s], right); });
      });
    });
  }
};
