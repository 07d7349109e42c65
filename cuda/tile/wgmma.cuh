// wgmma, a warpgroup's asynchronous matrix multiply, on Hopper alone.
#pragma once
#include "barrier.cuh"
#include "box.cuh"

constexpr int WARPGROUP = 4 * WARP;

// Each warpgroup needs a `barrier` of its own, from 1 on.
DEVICE void sync_warpgroup(int barrier) { sync_threads<WARPGROUP>(barrier); }

// The wgmma descriptor of 16 steps along K in adjacent boxes of ROWS.
template <bool TRANSPOSED, int ROWS = BOX>
DEVICE uint64_t smem_descriptor(const char* boxes, int k) {
  constexpr unsigned NEXT_BOX = ROWS * BOX_ROW_BYTES / 16;
  constexpr uint64_t NEXT_EIGHT_ROWS = BOX_ALIGNMENT / 16, SWIZZLED = 1;
  const unsigned start = shared_address(boxes) % (1 << 18) / 16;
  const unsigned skipped =
      TRANSPOSED ? k * BOX_ROW_BYTES / 16 : k / BOX * NEXT_BOX + k % BOX * sizeof(Element) / 16;
  return (start + (NEXT_BOX << 16) + skipped) | NEXT_EIGHT_ROWS << 32 | SWIZZLED << 62;
}

#define EIGHT_FROM(i)                                                                         \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define THIRTY_TWO_FROM(i) EIGHT_FROM(i), EIGHT_FROM(i + 8), EIGHT_FROM(i + 16), EIGHT_FROM(i + 24)
#define SUMS_32 THIRTY_TWO_FROM(0)
#define SUMS_64 SUMS_32, THIRTY_TWO_FROM(32)
#define SUMS_128 SUMS_64, THIRTY_TWO_FROM(64), THIRTY_TWO_FROM(96)
// clang-format off
#define TEN(tens)                                                       \
  "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, " \
  "%" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define NAMES_32 TEN() TEN(1) TEN(2) "%30, %31"
#define NAMES_64 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63"
#define NAMES_128                                                                     \
  TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
  "%120, %121, %122, %123, %124, %125, %126, %127"

// Defines two functions for 64 rows, `columns` and a K of 16. Each warp has 16 rows of `d`, as
// fragments from left to right. One starts `d = a b^T`, or `d += a b^T`. The other always adds, and
// takes `a` from registers. The last six arguments number the operands that follow `d`.
#define DEFINE_PRODUCTS(columns, N, n0, n1, n2, n3, n4, n5)                                  \
  template <bool A_TRANSPOSED, bool B_TRANSPOSED>                                            \
  DEVICE void start_wgmma(float (&d)[N], uint64_t a, uint64_t b, bool adds) {              \
    asm volatile(                                                                            \
        "{ .reg .pred adds; setp.ne.b32 adds, %" #n2 ", 0;"                                  \
        "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32" TENSOR_TYPES                  \
        " {" NAMES_##N "}, %" #n0 ", %" #n1 ", adds, 1, 1, %" #n3 ", %" #n4 "; }"            \
        : SUMS_##N                                                                           \
        : "l"(a), "l"(b), "r"(int(adds)), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)));   \
  }                                                                                          \
  template <bool B_TRANSPOSED>                                                               \
  DEVICE void start_wgmma(float (&d)[N], const Fragment& a, uint64_t b) {                  \
    const auto& w = a.words;                                                                 \
    asm volatile(                                                                            \
        "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32" TENSOR_TYPES " {" NAMES_##N   \
        "}, {%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", 1, 1, 1, %" #n5 ";"          \
        : SUMS_##N                                                                           \
        : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(b), "n"(int(B_TRANSPOSED)));       \
  }
// clang-format on

DEFINE_PRODUCTS(64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_PRODUCTS(128, 64, 64, 65, 66, 67, 68, 69)
DEFINE_PRODUCTS(256, 128, 128, 129, 130, 131, 132, 133)

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts the products of one box of `a` and four of `b`, as one batch.
template <bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void start_box_wgmma(float (&d)[128], const char* a, const char* b, bool adds) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < BOX; k += 16) {
    start_wgmma<A_TRANSPOSED, B_TRANSPOSED>(d, smem_descriptor<A_TRANSPOSED>(a, k),
                                            smem_descriptor<B_TRANSPOSED>(b, k), adds || k > 0);
  }
  wgmma_commit();
}

// Keeps the compiler from moving work on these registers past this point, either way.
template <int N>
DEVICE void fence_registers(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

DEVICE void fence_registers(unsigned (&words)[4]) {
  asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])::"memory");
}

// Waits for all wgmma groups but the latest few.
template <int UNFINISHED>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory");
}

// The same, after which `d` may be read.
template <int UNFINISHED = 0, int N>
DEVICE void wgmma_wait_for(float (&d)[N]) {
  wgmma_wait<UNFINISHED>();
  fence_registers(d);
}

// Producer warpgroups hand their registers to the consumers (setmaxnreg).
template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
