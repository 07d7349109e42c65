// Attention on the tensor cores of capability 8.0 and later.
#if __CUDA_ARCH__ >= 800 && !defined(DTYPE_F32)
#include "../tile/mma.cuh"
#include "blocks.cuh"

struct Engine {
  using Weights = Fragment;

  static DEVICE Weights weights_of(const float* eight) { return round_fragment(eight); }

  template <int WIDTH, int N, int ROWS>
  static DEVICE void find_scores(float (&scores)[N], RowTile<ROWS> held, int row,
                                 RowTile<2 * N> streamed, int) {
    repeat<WIDTH / 16>([&](int k) {
      const Fragment own = load_fragment<false>(held.box(16 * k), row, 16 * k % BOX);
      repeat<N / 8>([&](int j) {
        multiply_fragments(scores + 8 * j, own,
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

// Width, warps, step and stages. All fit the 99 KB of the smaller GPUs, and up to a width of 128
// two blocks fit an A100's SM.
PASS_KERNEL(forward, 64, 4, 64, 2)
PASS_KERNEL(forward, 128, 4, 64, 2)
PASS_KERNEL(forward, 256, 4, 32, 2)
PASS_KERNEL(dq, 64, 4, 64, 2)
PASS_KERNEL(dq, 128, 4, 32, 2)
PASS_KERNEL(dq, 256, 4, 16, 2)
PASS_KERNEL(dkv, 64, 4, 64, 2)
PASS_KERNEL(dkv, 128, 4, 32, 2)
PASS_KERNEL(dkv, 256, 4, 16, 2)
#endif
