// The grouped GEMM on Hopper, in half precision.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(DTYPE_F32)
#include "consumer.cuh"

template <bool A_IS_TRANSPOSED, bool B_IS_TRANSPOSED>
struct HalfPrecision {
  static constexpr bool A_TRANSPOSED = A_IS_TRANSPOSED, B_TRANSPOSED = B_IS_TRANSPOSED;
  static constexpr bool ALONG_K = false;

  static DEVICE int first_run(int steps) { return steps; }

  static DEVICE void start_box(float (&d)[128], const char* a, const char* b, bool adds) {
    start_box_wgmma<A_TRANSPOSED, B_TRANSPOSED>(d, a, b, adds);
  }

  template <class AddBox>
  static DEVICE void finish(const Job&, float (&)[128], int, AddBox) {}
};

#define PRODUCT(name, ...) GROUPED_KERNELS(name, HalfPrecision<__VA_ARGS__>)

PRODUCT(neither_transposed, false, false)
PRODUCT(b_transposed, false, true)
PRODUCT(both_transposed, true, true)
#ifdef DTYPE_BF16
CLUSTER_KERNEL(powers, THREADS, BLOCKS, prepare, (run<HalfPrecision<false, false>, EXP>), Job, Maps)
#endif
#endif
