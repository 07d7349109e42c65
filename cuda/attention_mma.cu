// Attention on the tensor cores of capability 8.0 and later.
#if __CUDA_ARCH__ >= 800 && !defined(DTYPE_F32)
#include "attention/blocks.cuh"

struct Engine {
  using Weights = Fragment;

  static DEVICE Weights weights_of(const float* eight) { return round_fragment(eight); }

  template <int WIDTH, int STRIPS, int N, int ROWS>
  static DEVICE void find_scores(float (&scores)[STRIPS][N], RowTile<ROWS> held, int row,
                                 RowTile<2 * N> streamed, int) {
    repeat<WIDTH / 16>([&](int k) {
      Fragment own[STRIPS];
      repeat<STRIPS>([&](int s) {
        own[s] = load_fragment<false>(held.box(16 * k), row + STRIP * s, 16 * k % BOX);
      });
      repeat<N / 8>([&](int j) {
        const Fragment across = load_fragment<false>(streamed.box(16 * k), 16 * j, 16 * k % BOX);
        repeat<STRIPS>([&](int s) { multiply_fragments(scores[s] + 8 * j, own[s], across); });
      });
    });
  }

  template <int STRIPS, int N, int FRAGMENTS>
  static DEVICE void add_weighted(float (&sums)[STRIPS][N],
                                  const Weights (&weights)[STRIPS][FRAGMENTS],
                                  RowTile<16 * FRAGMENTS> streamed, int column) {
    streamed.memory = streamed.box(column);
    repeat<FRAGMENTS>([&](int k) {
      repeat<N / 8>([&](int j) {
        const Fragment across = load_fragment<true>(streamed.box(16 * j), 16 * j % BOX, 16 * k);
        repeat<STRIPS>([&](int s) { multiply_fragments(sums[s] + 8 * j, weights[s][k], across); });
      });
    });
  }
};

// Warps, strips, step and stages. All fit the 99 KB of the smaller GPUs.
PASS_KERNEL(forward, 64, 4, 2, 64, 2)
PASS_KERNEL(forward, 128, 4, 2, 32, 2)
PASS_KERNEL(forward, 256, 8, 1, 16, 2)
PASS_KERNEL(dq, 64, 4, 2, 32, 2)
PASS_KERNEL(dq, 128, 4, 1, 32, 2)
PASS_KERNEL(dq, 256, 4, 1, 16, 2)
PASS_KERNEL(dkv, 64, 4, 1, 64, 2)
PASS_KERNEL(dkv, 128, 4, 1, 32, 2)
PASS_KERNEL(dkv, 256, 4, 1, 16, 2)
#endif
