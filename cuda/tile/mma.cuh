// mma.sync, from capability 8.0 on, and for f16 at 7.5.
#pragma once
#include "box.cuh"

// Adds `a b^T` to eight `products`, which are in a fragment's order. `b` was loaded as RIGHT.
DEVICE void multiply_fragments(float* products, const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* d = products + 4 * half;
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32" TENSOR_TYPES
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]),
          "r"(b.words[2 * half]), "r"(b.words[2 * half + 1]));
#else
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32" TENSOR_TYPES
          ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a.words[2 * k]), "r"(a.words[2 * k + 1]), "r"(b.words[2 * half + k]));
    }
#endif
  }
}
