// The `Engine` of blocks.cuh for mma.sync.
#pragma once
#include "../tile/mma.cuh"
#include "row_tile.cuh"

struct Engine {
  using Weights = Fragment;

  static DEVICE Weights weights_of(const float* eight) { return round_fragment(eight); }

  template <int WIDTH, int N, int ROWS>
  static DEVICE void find_scores(float (&scores)[N], RowTile<ROWS> held, int row,
                                 RowTile<2 * N> streamed, int) {
    repeat<WIDTH / 16>([&](int k) {
      add_scores(scores, load_fragment<false>(held.box(16 * k), row, 16 * k % BOX), streamed,
                 16 * k);
    });
  }

  // The part of `find_scores` for the 16 columns from `column` on.
  template <int N>
  static DEVICE void add_scores(float (&scores)[N], const Fragment& held, RowTile<2 * N> streamed,
                                int column) {
    repeat<N / 8>([&](int j) {
      multiply_fragments(scores + 8 * j, held,
                         load_fragment<false, true>(streamed.box(column), 16 * j, column % BOX));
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
