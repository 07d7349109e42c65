// A warpgroup's asynchronous matrix product, on Hopper alone.
#pragma once
#include "box.cuh"

constexpr int WARPGROUP = 4 * WARP;

// Each warpgroup needs a `barrier` of its own, from 1 on.
DEVICE void sync_warpgroup(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(WARPGROUP) : "memory");
}

// How the tensor cores find 16 steps of the depth in adjacent boxes.
template <bool TRANSPOSED>
DEVICE uint64_t describe(const char* boxes, int depth) {
  constexpr uint64_t NEXT_BOX = BOX_BYTES / 16, NEXT_EIGHT_ROWS = BOX_ALIGNMENT / 16, SWIZZLED = 1;
  const unsigned start = shared_address(boxes) % (1 << 18) / 16;
  const unsigned skipped = depth * (TRANSPOSED ? BOX_ROW_BYTES : sizeof(Element)) / 16;
  return unsigned(start + (NEXT_BOX << 16) + skipped) | NEXT_EIGHT_ROWS << 32 | SWIZZLED << 62;
}

#define EIGHT_FROM(i)                                                                         \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define THIRTY_TWO_FROM(i) EIGHT_FROM(i), EIGHT_FROM(i + 8), EIGHT_FROM(i + 16), EIGHT_FROM(i + 24)

// Starts `d = a b^T`, or `d += a b^T`, for 64 x 256 products and a depth of 16. Each warp has 16
// rows of `d`, as fragments from left to right.
template <bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void start_product(float (&d)[128], uint64_t a, uint64_t b, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %130, 0;"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32" TENSOR_TYPES
      " {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, "
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, "
      "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, "
      "%104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "
      "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127 "
      "}, %128, %129, adds, 1, 1, %131, %132; }"
      : THIRTY_TWO_FROM(0), THIRTY_TWO_FROM(32), THIRTY_TWO_FROM(64), THIRTY_TWO_FROM(96)
      : "l"(a), "l"(b), "r"(int(adds)), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)));
}

#undef THIRTY_TWO_FROM
#undef EIGHT_FROM

// Starts the products of one box of `a` and four of `b`, as one batch.
template <bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void start_box_products(float (&d)[128], const char* a, const char* b, bool adds) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int depth = 0; depth < BOX; depth += 16) {
    start_product<A_TRANSPOSED, B_TRANSPOSED>(d, describe<A_TRANSPOSED>(a, depth),
                                              describe<B_TRANSPOSED>(b, depth), adds || depth > 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int N>
DEVICE void await_products(float (&d)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  // Otherwise the compiler could read them before the wait.
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// Warpgroups that only copy hand their registers to those that multiply.
template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
