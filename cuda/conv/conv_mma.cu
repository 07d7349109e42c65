// The implicit GEMMs on the tensor cores of capability 8.0 and later.
#if __CUDA_ARCH__ >= 800 && !defined(DTYPE_F32)
#include "../tile/mma.cuh"
#include "implicit_gemm.cuh"

template <int ROWS>
struct Engine : WarpTile<ROWS / 64, 4> {
  // Three stages fit the 99 KB of the smaller GPUs.
  static constexpr int STAGES = 3, DOWN = ROWS / 64;

  DEVICE Engine() {
    const int warp = threadIdx.x / WARP;
    this->first_row = warp / 2 * 16 * DOWN, this->first_column = warp % 2 * BOX;
  }

  template <bool A_TRANSPOSED, bool B_TRANSPOSED, class StartCopies>
  DEVICE void multiply(const char* a, const char* b, StartCopies start_copies) {
    __syncthreads();
    start_copies();
    a += this->first_row / BOX * BOX_BYTES, b += this->first_column / BOX * BOX_BYTES;
    repeat<BOX / 16>([&](int k) {
      Fragment lines[DOWN];
      repeat<DOWN>([&](int i) {
        lines[i] = load_fragment<A_TRANSPOSED>(a, this->first_row % BOX + 16 * i, 16 * k);
      });
      repeat<4>([&](int j) {
        const Fragment across = load_fragment<B_TRANSPOSED, true>(b, 16 * j, 16 * k);
        repeat<DOWN>(
            [&](int i) { multiply_fragments(this->products + 32 * i + 8 * j, lines[i], across); });
      });
    });
  }
};

IMPLICIT_GEMMS
#endif
