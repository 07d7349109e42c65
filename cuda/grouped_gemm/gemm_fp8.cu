// The grouped GEMM on Hopper, in FP8. To all but the tensor cores two codes are one element, so a
// box has 128 steps along K. Only results in bf16 may take the deferred epilogue.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && defined(DTYPE_BF16)
#include "consumer.cuh"

// FP8 tensor cores keep only about 14 bits of a sum. So after this many boxes the sum is promoted.
constexpr int RUN = 8;

// There are no registers for a second set of f32 sums. Instead a sum's upper half moves out, two to
// a register, and the tensor cores go on from the exact remainder, which is under 1% of it.
struct UpperHalves {
  unsigned pairs[64] = {};

  DEVICE float operator[](int i) const {
    return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
  }

  DEVICE void promote(float (&sums)[128]) {
    repeat<64>([&](int pair) {
      const int even = 2 * pair, odd = even + 1;
      const float first = sums[even] + (*this)[even], second = sums[odd] + (*this)[odd];
      pairs[pair] = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
      sums[even] = first - (*this)[even], sums[odd] = second - (*this)[odd];
    });
  }
};

template <bool A_IS_E5M2>
struct Fp8 {
  static constexpr bool A_TRANSPOSED = false, B_TRANSPOSED = false, ALONG_K = true;

  static DEVICE int first_run(int steps) { return min(steps, RUN); }

  static DEVICE void start_box(float (&d)[128], const char* a, const char* b, bool adds) {
#define START(types)                                                          \
  asm volatile(                                                               \
      "{ .reg .pred adds; setp.ne.b32 adds, %130, 0;"                         \
      "wgmma.mma_async.sync.aligned.m64n256k32.f32" types " {" NAMES_128      \
      "}, %128, %129, adds, 1, 1; }"                                          \
      : SUMS_128                                                              \
      : "l"(smem_descriptor<false>(a, k)), "l"(smem_descriptor<false>(b, k)), \
        "r"(int(adds || k > 0)))
    fence_registers(d);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BOX; k += 16) {
      if constexpr (A_IS_E5M2) {
        START(".e5m2.e4m3");
      } else {
        START(".e4m3.e4m3");
      }
    }
    wgmma_commit();
#undef START
  }

  template <class AddBox>
  static DEVICE void finish(const Job& job, float (&sums)[128], int steps, AddBox add_box) {
    const float scale = *job.scales[0] * *job.scales[1];
    UpperHalves upper;
#pragma unroll 1
    for (; steps > 0; steps -= RUN) {
      upper.promote(sums);
#pragma unroll 1
      for (int step = 0; step < min(steps, RUN); ++step) add_box();
    }
    repeat<128>([&](int i) { sums[i] = (sums[i] + upper[i]) * scale; });
  }
};

GROUPED_KERNELS(grouped_e4m3, Fp8<false>)
GROUPED_KERNELS(grouped_e5m2, Fp8<true>)
#endif
