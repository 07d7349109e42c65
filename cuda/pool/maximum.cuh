// The order of max pooling.
#pragma once
#include "../common/element.cuh"

// As in PyTorch, the first of the largest values wins, or else the last NaN.
DEVICE bool beats(float later, float earlier) { return (later > earlier) | (later != later); }

// The winner's value.
DEVICE float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return beats(b, a) ? b : a;
#endif
}
