// The implicit GEMMs on Hopper. Two warpgroups share a tile, and two blocks share an SM, so that
// one multiplies while the other waits at its barrier or stores.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(DTYPE_F32)
#include "../tile/wgmma.cuh"
#include "implicit_gemm.cuh"

template <int ROWS>
struct Engine : WarpTile<1, ROWS / 16> {
  static constexpr int STAGES = 3;

  DEVICE Engine() {
    const int warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
    this->first_row = warp * 16 % ROWS, this->first_column = warp * 16 / ROWS * BOX;
  }

  template <bool A_TRANSPOSED, bool B_TRANSPOSED, class StartCopies>
  DEVICE void multiply(const char* a, const char* b, StartCopies start_copies) {
    // wgmma reads through the async proxy what cp.async wrote through the generic one.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    a += this->first_row / BOX * BOX_BYTES, b += this->first_column / BOX * BOX_BYTES;
    wgmma_fence();
    repeat<BOX / 16>([&](int i) {
      start_wgmma<A_TRANSPOSED, B_TRANSPOSED>(this->products,
                                              smem_descriptor<A_TRANSPOSED>(a, 16 * i),
                                              smem_descriptor<B_TRANSPOSED>(b, 16 * i), true);
    });
    wgmma_commit();
    start_copies();
    wgmma_wait_for(this->products);
  }
};

IMPLICIT_GEMMS
#endif
